"""Tests that duplicate detection tells different takes from a fixed camera apart from true copies."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastvideo_core.curation.duplicates import find_originals
from tests.support.footage import curate, film, rows_of, shot
from tests.support.vision import picture_model

BACKGROUND = shot(1, 1, 144, 256)[0]
FIGURE = 255 - shot(2, 1, 20, 10)[0]  # a seventh of the frame's height, and half a percent of its area
# Each function maps a time in seconds to the figure's (left, top) position.
ACTIONS = {
    "walks right": lambda seconds: (110 + 6 * seconds, 80),
    "walks left": lambda seconds: (122 - 6 * seconds, 80),
    "jumps": lambda seconds: (116, 80 - 7 * abs(np.sin(4 * seconds))),
    "sways": lambda seconds: (116 + 4 * np.sin(5 * seconds), 80),
}


def frame_with_figure(left, top):
    frame = BACKGROUND.copy()
    frame[round(top) : round(top) + 20, round(left) : round(left) + 10] = FIGURE
    return frame


def frames_of_take(action):
    return np.stack([frame_with_figure(*ACTIONS[action](number / 16)) for number in range(32)])


def half_size(frame):
    return np.asarray(Image.fromarray(frame).reduce(2))


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Curate the takes, copies of the "sways" take, and three photos. Return the rows by file stem."""
    root = tmp_path_factory.mktemp("takes")
    for action in ACTIONS:
        film(root / f"in/{action}.mp4", frames_of_take(action))
    original = frames_of_take("sways")
    film(root / "in/re-encoded.mp4", original[1:], options={"crf": "26"})
    film(root / "in/resized.mp4", np.stack([half_size(frame) for frame in original]))
    film(root / "in/trimmed.mp4", original[5:27])
    film(root / "in/letterboxed.mp4", np.pad(original[:-2], ((0, 0), (24, 24), (0, 0), (0, 0))))
    film(root / "in/other rate.mp4", original[np.arange(45) * 16 // 24], fps=24)
    film(root / "in/mirrored.mp4", original[3:, :, ::-1])
    film(
        root / "in/mirror of another take.mp4",
        np.stack([frame_with_figure(140, 60 + at // 2) for at in range(32)])[:, :, ::-1],
    )
    Image.fromarray(frame_with_figure(100, 80)).save(root / "in/one pose.png")
    Image.fromarray(frame_with_figure(130, 70)).save(root / "in/another pose.png")
    Image.fromarray(half_size(frame_with_figure(130, 70))).save(root / "in/small photo.jpg")
    curate(root / "in", root / "out", cache_dir=root / "cache")
    return {Path(row["file_name"]).stem: row for row in rows_of(root / "out")}


@pytest.mark.parametrize("name", [*ACTIONS, "mirror of another take", "one pose", "another pose"])
def test_takes_that_differ_only_in_a_small_figure_are_all_kept(rows, name):
    assert rows[name]["reason"] == ""


@pytest.mark.parametrize("name", ["re-encoded", "resized", "trimmed", "letterboxed", "other rate", "mirrored"])
def test_copy_is_matched_to_the_take_it_was_made_from(rows, name):
    assert rows[name]["duplicate_of"] == rows["sways"]["id"]


def test_copy_of_a_photo_is_matched_to_the_same_pose(rows):
    assert rows["small photo"]["duplicate_of"] == rows["another pose"]["id"]


def miniatures_of_takes(count):
    """Return tiny videos with the same background. A different pixel flickers in each."""
    random = np.random.default_rng(0)
    takes = np.tile(random.integers(50, 150, (24, 24), np.uint8), (count, 8, 1, 1))
    for number, frames in enumerate(takes):
        frames[:, number // 8, number % 8] = random.integers(150, 256, 8)
    return list(takes)


def test_copy_is_found_among_many_takes_with_identical_hashes():
    takes = miniatures_of_takes(40)
    takes.append(takes[35])
    hashes = [np.zeros(8, np.uint64)] * 41
    assert find_originals(hashes, [1] * 41, 6, miniatures=takes.__getitem__) == {40: 35}


@pytest.fixture(scope="module")
def cropped_rows(tmp_path_factory):
    """Curate the "sways" take and a photo with their crops, and with crops of other takes and another pose."""
    root = tmp_path_factory.mktemp("crops")
    original = frames_of_take("sways")
    film(root / "in/sways.mp4", original)
    film(root / "in/cropped.mp4", original[4:, 30:130, 50:210])
    film(root / "in/cropped and mirrored.mp4", original[:, 10:140, 200:70:-1])
    film(root / "in/enlarged.mp4", original[:, 20:120, 40:200].repeat(2, axis=1).repeat(2, axis=2))
    film(root / "in/crop of jumps.mp4", frames_of_take("jumps")[:, 30:130, 50:210])
    film(root / "in/crop of walks left.mp4", frames_of_take("walks left")[:, 10:140, 200:70:-1])
    Image.fromarray(frame_with_figure(100, 80)).save(root / "in/photo.png")
    Image.fromarray(frame_with_figure(100, 80)[20:130, 30:200]).save(root / "in/cropped photo.png")
    Image.fromarray(frame_with_figure(108, 76)[20:130, 30:200]).save(root / "in/crop of another pose.png")
    # A random model's embeddings mean nothing, so every pair is compared.
    curate(root / "in", root / "out", picture_model=picture_model(root / "model"), duplicate_cosine=0)
    return {Path(row["file_name"]).stem: row for row in rows_of(root / "out")}


@pytest.mark.parametrize("name", ["cropped", "cropped and mirrored", "enlarged"])
def test_crop_is_dropped_for_the_clip_that_shows_more(cropped_rows, name):
    assert cropped_rows[name]["duplicate_of"] == cropped_rows["sways"]["id"]


def test_crop_of_a_photo_is_dropped(cropped_rows):
    assert cropped_rows["cropped photo"]["duplicate_of"] == cropped_rows["photo"]["id"]


@pytest.mark.parametrize("name", ["sways", "photo", "crop of jumps", "crop of walks left", "crop of another pose"])
def test_crop_of_another_take_is_kept(cropped_rows, name):
    assert cropped_rows[name]["reason"] == ""
