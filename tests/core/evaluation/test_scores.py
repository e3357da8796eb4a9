"""Tests of SSIM, MS-SSIM and the minimum-SSIM gate."""

import numpy as np
import pytest
from skimage.metrics import structural_similarity

from fastvideo_core.sampling.results import VideoResult, gate_videos
from fastvideo_core.sampling.ssim import ssim_by_frame
from tests.support.media import textured


def test_per_frame_ssim_matches_scikit_image():
    first = textured(0, 3, 48, 64)
    second = (first + np.random.default_rng(0).normal(0, 20, first.shape)).clip(0, 255).astype(np.uint8)
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1, "channel_axis": 2}
    expected = [structural_similarity(a / 255, b / 255, **options) for a, b in zip(first, second, strict=True)]
    assert ssim_by_frame(first, second) == pytest.approx(expected, abs=1e-4)
    assert ssim_by_frame(first, second, multiscale=True) == []


def test_ms_ssim_of_flat_frames_equals_the_weighted_luminance_term():
    dark, light = (np.full((1, 176, 176, 3), level, np.uint8) for level in (51, 153))

    # Levels 51 and 153 are 0.2 and 0.6 of 255. MS-SSIM weights its last scale by 0.1333.
    luminance = (2 * 0.2 * 0.6 + 1e-4) / (0.2**2 + 0.6**2 + 1e-4)
    assert ssim_by_frame(dark, light, multiscale=True) == pytest.approx([luminance**0.1333], abs=2e-3)


def test_ssim_gate_uses_the_mean_rather_than_the_best_frame():
    videos = [
        {"ssim_mean": 0.25, "ssim_min": 0.1, "ssim_max": 0.99},
        {"ssim_mean": 0.75, "ssim_min": 0.7, "ssim_max": 0.8},
        {},
    ]
    videos = [VideoResult(caption="a", video="a.mp4", tiled=False, **scores) for scores in videos]
    assert [gate_videos(videos, threshold).passed for threshold in (None, 0.5, 0.51)] == [True, True, False]
    assert gate_videos(videos, None).ssim_min == 0.1
    assert gate_videos(videos, None).ssim_max == 0.99
