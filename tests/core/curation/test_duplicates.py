"""Tests duplicate detection: only the best copy of a clip is kept, and different clips are not merged."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastvideo_core.curation import crops, duplicates
from fastvideo_core.curation.miniatures import ClipMiniatures, are_mirror_images
from tests.support.footage import curate, edit, film, rows_of, shot
from tests.support.vision import picture_model


def kept_names(output):
    return [Path(row["file_name"]).stem for row in rows_of(output) if row["keep"] == "true"]


def test_reencoded_resized_and_trimmed_copies_are_dropped_as_duplicates_of_the_original(tmp_path):
    original = shot(1, 64, 128, 192, speed=3)
    folder = tmp_path / "in"
    film(folder / "the original.mp4", original)
    film(folder / "coarse.mp4", original, options={"crf": "30"})
    film(folder / "half.mp4", np.stack([np.asarray(Image.fromarray(each).resize((96, 64))) for each in original]))
    film(folder / "trimmed.mp4", original[21:50])
    film(folder / "slower rate.mp4", original[::2], fps=8)
    film(folder / "boxed.mp4", np.pad(original[:-9], ((0, 0), (16, 16), (0, 0), (0, 0))))
    film(folder / "other.mp4", shot(2, 64, 128, 192, speed=3))
    curate(folder, out := tmp_path / "out")
    assert kept_names(out) == ["other", "the original"]
    rows = rows_of(out)
    assert {row["duplicate_of"] for row in rows if row["reason"] == "duplicate"} == {rows[-2]["id"]}

    # Dropping the original (row 5) does not bring a copy back.
    edit(out, 5, keep="false")
    curate(folder, out)
    assert kept_names(out) == ["other"]

    # The user can still keep a copy (row 2) explicitly.
    edit(out, 2, keep="true")
    curate(folder, out)
    assert kept_names(out) == ["half", "other"]


def test_different_takes_with_the_same_background_are_all_kept(tmp_path):
    for take in range(3):
        frames = shot(1, 48, speed=0).copy()
        random = np.random.default_rng(take)
        for frame, (top, left) in zip(
            frames, 20 + random.integers(-2, 3, (48, 2)).cumsum(axis=0).clip(-15, 20), strict=True
        ):
            frame[top : top + 20, left + 10 : left + 30] = 230
        film(tmp_path / f"in/{take}.mp4", frames)
    assert curate(tmp_path / "in", tmp_path / "out").kept == 3


def flip_random_bits(random, codes, bits):
    noise = np.uint64(1) << random.integers(0, 64, (len(codes), bits), np.uint64)
    return codes ^ np.bitwise_xor.reduce(noise, axis=1)


def test_hash_search_finds_exactly_the_planted_copies():
    random = np.random.default_rng(0)
    hashes = list(random.integers(0, 2**64, (2000, 30), np.uint64))
    hashes += [flip_random_bits(random, each[5:25], 3) for each in hashes[:200]]
    assert duplicates.find_originals(hashes, [len(each) / 10 for each in hashes], 6) == {
        2000 + at: at for at in range(200)
    }


@pytest.mark.parametrize("all_pairs_up_to", [10_000, 10])
def test_embedding_search_finds_exactly_the_planted_pairs(monkeypatch, all_pairs_up_to):
    monkeypatch.setattr(duplicates, "_ALL_PAIRS_UP_TO", all_pairs_up_to)
    random = np.random.default_rng(0)
    vectors = random.standard_normal((2000, 384))
    vectors = np.concatenate([vectors, vectors[:100] + 0.5 * random.standard_normal((100, 384))])
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float16)
    assert duplicates.similar_pairs(vectors, 0.5) == [[at, 2000 + at] for at in range(100)]


def test_takes_that_share_only_a_moving_figure_are_not_mirror_images():
    frames = np.full((8, 24, 24), 30, np.uint8)
    frames[:, 10:14, 10:14] = np.linspace(60, 250, 8)[:, None, None]
    with_title = frames.copy()
    with_title[:, 2:4, 4:20] = 200
    assert are_mirror_images(ClipMiniatures(frames, 1), ClipMiniatures(frames[:, :, ::-1], 1))
    assert not are_mirror_images(ClipMiniatures(frames, 1), ClipMiniatures(with_title, 1))


@pytest.fixture
def with_crop(tmp_path):
    """Return a function that curates a clip and its crop, which is the first row."""
    original = shot(1, 32, 128, 192, speed=3)
    film(tmp_path / "in/crop.mp4", original[:, 20:110, 30:160])
    film(tmp_path / "in/whole.mp4", original)
    options = {
        "picture_model": picture_model(tmp_path / "model"),
        "duplicate_cosine": 0,
        "cache_dir": tmp_path / "cache",
    }
    return lambda **changes: curate(tmp_path / "in", tmp_path / "out", **options | changes)


def test_crop_with_the_users_caption_is_not_dropped(with_crop, tmp_path):
    with_crop(picture_model=None)
    edit(tmp_path / "out", 0, caption="a close-up")
    with_crop()
    assert kept_names(tmp_path / "out") == ["crop", "whole"]


def test_dropping_a_crop_leaves_the_whole_clip(with_crop, tmp_path):
    with_crop(picture_model=None)
    edit(tmp_path / "out", 0, keep="false")
    with_crop()
    assert kept_names(tmp_path / "out") == ["whole"]


def test_pair_is_compared_only_once(with_crop, tmp_path, monkeypatch):
    with_crop()
    monkeypatch.delattr(crops, "is_crop_of")
    with_crop()
    assert kept_names(tmp_path / "out") == ["whole"]
