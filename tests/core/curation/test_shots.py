"""Tests the detection of cuts, fades and black bars, and the quality scores, on synthetic and real footage."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter

from tests.support.datasets import screened
from tests.support.footage import blend, curate, film, ranges_of, rows_of, shot
from tests.support.media import write_video

BLACK = np.zeros((8, 64, 96, 3), np.uint8)


def test_each_shot_gets_a_row_and_shots_under_a_second_are_too_short(tmp_path):
    film(tmp_path / "in/a.mp4", shot(1, 16), shot(2, 15), shot(3, 3), BLACK, shot(4, 30))
    summary = curate(tmp_path / "in", tmp_path / "out")
    assert ranges_of(tmp_path / "out") == [(0, 16), (16, 31), (31, 34), (42, 72)]
    assert [row["reason"] for row in rows_of(tmp_path / "out")] == ["", "too_short", "too_short", ""]
    assert summary.videos == 1
    assert summary.clips == 4
    assert summary.kept == 2
    assert summary.dropped == 2
    assert summary.decoded == 1


@pytest.mark.parametrize("between", ["black", "white", "nothing"])
def test_fades_and_dissolves_are_trimmed_off(tmp_path, between):
    first = shot(1, 48, 128, 192)
    second = shot(2, 48, 128, 192)
    flat = np.full_like(first[:8], 255 * (between == "white"))
    middle = [blend(first[40:], second[:8])]
    if between != "nothing":
        middle = [blend(first[40:], flat), flat[:2], blend(flat, second[:8])]
    film(tmp_path / "in/a.mp4", first[:40], *middle, second[8:])
    curate(tmp_path / "in", tmp_path / "out")
    (start, before), (after, end) = ranges_of(tmp_path / "out")
    transition_end = 40 + sum(map(len, middle))
    assert start == 0
    assert end == transition_end + 40
    assert 34 <= before <= 41, (before, after)
    assert transition_end - 1 <= after <= transition_end + 6, (before, after)


def test_flash_fast_pan_and_repeated_frames_are_not_cuts(tmp_path):
    flashed = shot(1, 40).copy()
    flashed[20] = np.clip(flashed[20] * 1.0 + 100, 0, 255)
    for name, frames in {
        "flash": flashed,
        "pan": shot(2, 40, speed=12),
        "held": shot(3, 8, speed=8).repeat(5, 0),
    }.items():
        film(tmp_path / f"in/{name}.mp4", frames)
    curate(tmp_path / "in", tmp_path / "out")
    assert ranges_of(tmp_path / "out") == [(0, 40)] * 3


@pytest.mark.parametrize(("fps", "name"), [("30000/1001", "a.mp4"), (24, "a.mkv"), (25, "a.ts"), (None, "uneven.mp4")])
def test_preprocess_reads_only_the_frames_of_each_shot(tmp_path, decoders, fps, name):
    from fastvideo_core.media.pixels import read_window

    # Each shot has its own brightness, so a frame from a neighbouring shot stands out.
    shots = [shot(seed, 41) // 3 + 80 * seed for seed in range(3)]
    times = None if fps else np.cumsum([0, *np.random.default_rng(0).choice([0.02, 0.04, 0.05], 123)]).tolist()
    write_video(tmp_path / "in" / name, np.concatenate(shots), fps or 30, times=times)
    (tmp_path / "in" / name).with_suffix(".txt").write_text("a pan")
    curate(tmp_path / "in", tmp_path / "out")
    options = {"max_height": 64, "max_width": 96, "train_fps": 120, "num_frames": 241, "drop_short_ratio": 0}
    clips = [each.clip for each in screened(tmp_path / "out/clips.csv", tmp_path / "data", **options).screened.samples]
    assert len(clips) == 3
    for seed, clip in enumerate(sorted(clips, key=lambda each: each.window.origin)):
        levels = read_window(decoders, clip.file, clip.window, is_image=False).float().mean(dim=(1, 2, 3))
        assert (levels - shots[seed].mean()).abs().max() < 20


def test_black_bars_are_cropped_per_shot_even_when_the_shot_is_dark(tmp_path):
    dark = shot(2, 40, 48).copy()
    dark[:, :15] = 5
    boxed = np.pad(np.concatenate([shot(1, 160, 48), dark]), ((0, 0), (8, 8), (0, 0), (0, 0)))
    film(tmp_path / "in/a.mp4", shot(3, 16), boxed)
    film(tmp_path / "in/b.mp4", np.pad(shot(4, 24, 64, 36), ((0, 0), (0, 0), (30, 30), (0, 0))))
    curate(tmp_path / "in", tmp_path / "out")
    assert [row["crop"] for row in rows_of(tmp_path / "out")] == ["", "96x48+0+8", "96x48+0+8", "36x64+30+0"]


def test_quality_filters_drop_bad_clips_and_new_thresholds_reuse_the_cached_scores(tmp_path):
    blurred = [
        np.asarray(Image.fromarray(each).resize((384, 256)).filter(ImageFilter.GaussianBlur(8))) for each in shot(3)
    ]
    noisy = shot(2, speed=0) + np.random.default_rng(0).normal(0, 3, (24, 64, 96, 3))
    clips = {"blurry": blurred, "dark": shot(1) // 8, "good": shot(4), "static": noisy.clip(0, 255).astype(np.uint8)}
    for name, frames in clips.items():
        film(tmp_path / f"in/{name}.mp4", np.stack(frames))
    curate(tmp_path / "in", out := tmp_path / "out")
    assert [row["reason"] for row in rows_of(out)] == ["blurry", "dark", "", "static"]
    assert float(rows_of(out)[2]["motion"]) == pytest.approx(4 * 256 / 64, rel=0.2)

    # Lenient thresholds keep everything without decoding again, even with an empty local cache.
    lenient = {"min_motion": 0, "min_sharpness": 0, "min_brightness": 0, "cut_threshold": 4, "max_seconds": 1}
    summary = curate(tmp_path / "in", out, **lenient, min_seconds=0.5, cache_dir=tmp_path / "another machine")
    assert summary.kept == 8
    assert summary.decoded == 0
    assert ranges_of(out)[:2] == [(0, 12), (12, 24)]


def test_cuts_stage_alone_skips_cropping_and_scoring(tmp_path):
    film(tmp_path / "in/a.mp4", np.pad(np.concatenate([shot(1, speed=0), shot(2)]), ((0, 0), (8, 8), (0, 0), (0, 0))))
    assert curate(tmp_path / "in", out := tmp_path / "out", stages="cuts").kept == 2
    assert "motion" not in rows_of(out)[0]
    assert rows_of(out)[0]["crop"] == ""
    assert [curate(tmp_path / "in", out, **each).decoded for each in ({}, {"stages": "cuts"})] == [1, 0]


def test_cuts_and_bars_are_detected_in_real_footage(tmp_path, real_footage):
    """The frames were labelled by a model."""
    (tmp_path / "in").mkdir()
    shutil.copy(real_footage / "sintel-30s.mp4", tmp_path / "in")
    curate(tmp_path / "in", tmp_path / "out")
    ranges = ranges_of(tmp_path / "out", 24)
    cuts = {176, 286, 348, 356, 372, 523, 573, 610, 624}
    assert cuts <= {end for each in ranges for end in each}
    transitions = cuts | {73, 232, 340, 380, 473, 627}
    assert [each for each in ranges if any(each[0] < frame < each[1] for frame in transitions)] == []
    assert any(start < 668 and end > 692 for start, end in ranges)
    assert {row["crop"] for row in rows_of(tmp_path / "out")} == {"854x364+0+58"}
