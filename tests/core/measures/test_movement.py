"""Tests of motion, smoothness and flicker, on a texture that moves by known amounts."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from fastvideo_core.measures.movement import movement_of

SIDE = 256
_NOISE = gaussian_filter(np.random.default_rng(0).normal(size=(SIDE, 2 * SIDE)), 4)
TEXTURE = np.dstack([(128 + 25 * _NOISE / _NOISE.std()).clip(30, 225).astype(np.uint8)] * 3)


def panned(offsets):
    return np.stack([TEXTURE[:, offset : offset + SIDE] for offset in offsets])


def test_motion_is_the_speed_in_percent_of_the_shorter_side_per_second():
    assert movement_of(panned(range(0, 32, 4)), 16).motion == pytest.approx(100 * 4 * 16 / SIDE, rel=0.05)


def test_motion_does_not_depend_on_the_size():
    assert movement_of(panned(range(0, 32, 4))[:, ::4, ::4], 16).motion == pytest.approx(25, rel=0.05)


def test_motion_does_not_depend_on_the_frame_rate():
    assert movement_of(panned(range(0, 32, 2)), 32).motion == pytest.approx(25, rel=0.05)


def test_flashing_still_has_flicker_but_no_motion():
    frames = panned([0] * 6)
    frames[1::2] += 20
    measured = movement_of(frames, 16)
    assert measured.flicker == pytest.approx(20, rel=0.02)
    assert measured.motion < 0.1


def test_steady_pan_has_no_flicker():
    assert movement_of(panned(range(0, 32, 4)), 16).flicker < 0.5


def test_steady_pan_is_smooth():
    assert movement_of(panned(range(0, 32, 4)), 16).smoothness > 0.95


def test_shaking_is_not_smooth():
    assert movement_of(panned([0, 4] * 4), 16).smoothness < 0.05


def test_black_video_has_no_motion():
    assert movement_of(np.zeros((3, 16, 16, 3), np.uint8), 16).motion == 0


def test_single_frame_has_no_movement():
    assert movement_of(panned([0]), 16) is None
