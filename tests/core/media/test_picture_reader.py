"""Tests decoding still images and animations: colour modes, transparency, orientation and timing."""

import numpy as np
import pytest
from PIL import Image

from fastvideo_core.files.listing import stat
from fastvideo_core.media.pixels import read_window
from fastvideo_core.media.probe import Window
from tests.support.media import BLUE, GREEN, RED, numbered, numbers_in, solid, window_of


def pixel(frames, y, x):
    return frames[0, :, y, x].tolist()


def test_transparency_is_blended_over_black(tmp_path, decoders):
    Image.fromarray(np.array([[(*RED, 255), (*GREEN, 0), (200, 100, 0, 128)]], np.uint8)).save(tmp_path / "a.png")
    frames = window_of(decoders, tmp_path / "a.png")
    assert [pixel(frames, 0, x) for x in range(3)] == [[255, 0, 0], [0, 0, 0], [100, 50, 0]]


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.gif", "P"), ("a.jpg", "CMYK"), ("a.bmp", "RGB"), ("a.webp", "RGB"), ("a.tif", "RGB"), ("png.jpg", "P")],
)
def test_every_colour_mode_is_converted_to_rgb(tmp_path, decoders, name, mode):
    Image.fromarray(solid(BLUE, 1, 33, 65)[0]).convert(mode).save(
        tmp_path / name, format="PNG" if "png" in name else None
    )
    assert decoders.probe(stat(str(tmp_path / name))).is_image
    assert pixel(window_of(decoders, tmp_path / name), 32, 64) == pytest.approx(BLUE, abs=3)


def test_sixteen_bit_grey_is_scaled_and_not_clipped(tmp_path, decoders):
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save(tmp_path / "a.png")
    assert pixel(window_of(decoders, tmp_path / "a.png"), 0, 0) == [100, 100, 100]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_photo_is_rotated_by_its_exif_orientation(tmp_path, decoders, suffix):
    exif = Image.Exif()
    exif[274] = 6  # the stored left edge is the top
    Image.fromarray(np.concatenate([solid(RED, 1)[0], solid(BLUE, 1)[0]], axis=1)).save(
        tmp_path / f"a.{suffix}", exif=exif
    )
    frames = window_of(decoders, tmp_path / f"a.{suffix}")
    assert frames.shape[2:] == (64, 32)
    assert [pixel(frames, 4, 4), pixel(frames, 60, 4)] == [pytest.approx(RED, abs=6), pytest.approx(BLUE, abs=6)]


def test_still_image_is_cropped_from_the_top(tmp_path, decoders):
    Image.fromarray(np.concatenate([solid(colour, 1)[0] for colour in (RED, GREEN, BLUE)])).save(tmp_path / "a.png")
    frames = read_window(decoders, stat(str(tmp_path / "a.png")), Window(0, 1, 16, 16, 16), is_image=True)
    assert pixel(frames, 8, 8) == list(RED)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_animation_is_resampled_using_its_per_frame_delays(tmp_path, decoders, suffix):
    first, *rest = (Image.fromarray(frame) for frame in numbered(4))
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=rest, duration=[100, 300, 100, 500])
    assert decoders.probe(stat(str(tmp_path / f"a.{suffix}"))).duration == 1
    assert numbers_in(window_of(decoders, tmp_path / f"a.{suffix}", 10, fps=10)) == [0, 1, 1, 1, 2, 3, 3, 3, 3, 3]
