"""SSIM, and the gate on it."""

import numpy as np
import pytest
from skimage.metrics import structural_similarity

from fastvideo_core.sampling.results import VideoResult, gate_videos
from fastvideo_core.sampling.ssim import ssim_by_frame
from tests.support.media import textured


def test_ssim_is_scikit_images_for_each_frame():
    first = textured(0, 3, 48, 64)
    second = (first + np.random.default_rng(0).normal(0, 20, first.shape)).clip(0, 255).astype(np.uint8)
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1, "channel_axis": 2}
    expected = [structural_similarity(a / 255, b / 255, **options) for a, b in zip(first, second, strict=True)]
    assert ssim_by_frame(first, second) == pytest.approx(expected, abs=1e-4)
    assert ssim_by_frame(first, second, multiscale=True) == []


def test_ms_ssim_of_two_flat_frames_is_their_luminance_term_to_the_last_scales_weight():
    dark, light = (np.full((1, 176, 176, 3), level, np.uint8) for level in (51, 153))
    luminance = (2 * 0.2 * 0.6 + 1e-4) / (0.2**2 + 0.6**2 + 1e-4)
    assert ssim_by_frame(dark, light, multiscale=True) == pytest.approx([luminance**0.1333], abs=2e-3)


def test_the_gate_is_on_the_mean_and_not_on_the_best_frame():
    videos = [
        {"ssim_mean": 0.25, "ssim_min": 0.1, "ssim_max": 0.99},
        {"ssim_mean": 0.75, "ssim_min": 0.7, "ssim_max": 0.8},
        {},
    ]
    videos = [VideoResult(caption="a", video="a.mp4", tiled=False, **scores) for scores in videos]
    assert [gate_videos(videos, bar).passed for bar in (None, 0.5, 0.51)] == [True, True, False]
    assert gate_videos(videos, None).ssim_min == 0.1
    assert gate_videos(videos, None).ssim_max == 0.99
