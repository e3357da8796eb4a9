"""Tests screening: which samples are kept or rejected, and which windows of frames are taken from each clip."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.inputs.samples.settings import WindowSettings
from fastvideo_core.inputs.samples.windows import Framing
from fastvideo_core.media.probe import Probe
from fastvideo_core.models.families import open_model
from fastvideo_core.preprocess.plan_checks import summarise_plan
from tasks.ui.terminal import plain_lines
from tests.support import reference
from tests.support.datasets import NOTHING, build, forecast_of, raw_rows, screened, verdicts_of
from tests.support.media import BLUE, GREEN, RED, sidecar_folder, solid, textured, write_sample, write_video


def framing(seed=0, **settings):
    return Framing(WindowSettings(**settings), open_model("tiny", Cache()).geometry, seed)


def video_probe(seconds, width=832, height=480, fps=16):
    return Probe(width, height, round(seconds * fps), seconds, fps)


def reasons_by_file(verdicts):
    return {name: line["reason"] for name, line in verdicts.items()}


def test_rejecting_a_clip_does_not_shift_the_captions_of_other_clips(tmp_path):
    for name, colour, count in (("red", RED, 9), ("green", GREEN, 5), ("blue", BLUE, 9)):
        write_video(tmp_path / f"{name}.mp4", solid(colour, count))
    overstated = [
        {"path": f"{name}.mp4", "cap": [name], "duration": 60, "fps": 16} for name in ("red", "green", "blue")
    ]
    (tmp_path / "v.json").write_text(json.dumps(overstated))
    (tmp_path / "merge.txt").write_text(f"{tmp_path},v.json")
    assert build(tmp_path / "merge.txt", tmp_path / "out")["rejections"] == {"too_short": 1}
    rows = raw_rows(tmp_path / "out")
    assert sorted(row["caption"] for row in rows) == ["blue", "red"]
    for row in rows:
        expected = reference.posterior(reference.frames(tmp_path / f"{row['caption']}.mp4", 9)).mean[0]
        reference.assert_close(row["vae_latent"], expected)


def test_too_short_error_gives_the_frame_counts_and_the_longest_length_that_fits():
    with pytest.raises(
        RejectedError,
        match=r"101 frames at 24 fps give 68 at 16 fps, and 81 are needed\. The longest length that fits is 65",
    ):
        framing().windows(video_probe(101 / 24, fps=24), "id")


def test_drop_short_ratio_drops_that_share_of_short_clips_and_trims_the_rest():
    chosen = framing(drop_short_ratio=0.25)
    lengths = []
    for number in range(400):
        try:
            lengths += [window.frames for window in chosen.windows(video_probe(2), str(number))]
        except RejectedError:
            continue

    # Two seconds are 32 frames, and the longest valid length (4n + 1) is 29. About 75% of 400 clips are kept.
    assert set(lengths) == {29}
    assert 270 < len(lengths) < 330


@pytest.mark.parametrize(
    ("settings", "probe", "reason"),
    [
        ({}, video_probe(6, 480, 832), "aspect"),
        ({"aspect_tolerance": 1.01}, video_probe(6, 1920, 1080), "aspect"),
        ({"video_length_tolerance_range": 2, "speed_factor": 1.5}, video_probe(15.25), "too_long"),
        ({"min_resolution": 481}, video_probe(6), "low_resolution"),
    ],
)
def test_aspect_length_and_resolution_filters_reject_only_clips_outside_their_limits(settings, probe, reason):
    with pytest.raises(RejectedError, match=reason):
        framing(**settings).windows(probe, "id")
    assert framing(video_length_tolerance_range=3, min_resolution=480).windows(video_probe(15.125, 1920, 1080), "id")
    assert framing().windows(video_probe(6000), "id")[0].start == 0


def test_aspect_filter_uses_the_size_after_rotation(tmp_path):
    write_video(tmp_path / "in/a.mp4", textured(0, 9, 32, 64), prepare=lambda stream: stream.set_display_rotation(90))
    (tmp_path / "in/a.txt").write_text("a")
    assert reasons_by_file(verdicts_of(tmp_path / "in", tmp_path / "out", max_width=64)) == {"a.mp4": "aspect"}
    assert reasons_by_file(verdicts_of(tmp_path / "in", tmp_path / "out", max_height=64)) == {"a.mp4": "ok"}


def test_random_windows_stay_inside_the_clip_and_do_not_overlap():
    starts = set()
    for seed in range(30):
        first, second, third = framing(seed, clips_per_video=3, do_temporal_sample=True).windows(video_probe(20), "id")

        # The clip has 320 frames, and each window has 81.
        assert 0 <= first.start <= second.start - 81 <= third.start - 162 <= 320 - 243
        starts.add(first.start)
    assert len(starts) > 10


def test_each_window_of_a_long_video_becomes_a_row_with_its_own_frames(tmp_path):
    path = write_sample(tmp_path / "in", "a.mp4", "a", count=30)
    summary = build(tmp_path / "in", tmp_path / "out", clips_per_video=5)
    assert summary["inputs"] == 3
    assert summary["encoded"]["vae"] == 3
    assert summary["encoded"]["text"] == 1
    for start, row in zip((0, 9, 18), raw_rows(tmp_path / "out"), strict=True):
        reference.assert_close(
            row["vae_latent"], reference.posterior(reference.frames(path, 27)[start : start + 9]).mean[0]
        )


def test_buckets_let_portrait_landscape_short_and_still_samples_share_a_dataset(tmp_path):
    write_sample(tmp_path / "in", "wide.mp4", "wide", height=32, width=64)
    write_sample(tmp_path / "in", "tall.mp4", "tall", count=7, height=64, width=32)
    Image.fromarray(textured(0, 1, 50, 50)[0]).save(tmp_path / "in/still.png")
    (tmp_path / "in/still.txt").write_text("still")
    options = {"max_width": 64, "aspect_buckets": "auto", "frame_buckets": "5", "preprocess_video_batch_size": 4}
    assert screened(tmp_path / "in", tmp_path / "out", **options).summary().buckets == {
        "64x32x9": 1,
        "32x64x5": 1,
        "48x48x1": 1,
    }
    build(tmp_path / "in", tmp_path / "out", **options)
    shapes = {row["caption"]: (row["media_type"], *row["vae_latent"].shape) for row in raw_rows(tmp_path / "out")}
    assert shapes == {"wide": ("video", 16, 3, 4, 8), "tall": ("video", 16, 2, 8, 4), "still": ("image", 16, 1, 6, 6)}


def test_similar_file_names_get_distinct_ids_that_survive_a_folder_move(tmp_path):
    names = ["a/1.mp4", "b/1.mp4", "1.mov", "x.v1.mp4", "x.v2.mp4", "猫 1.MP4"]
    for name in names:
        write_sample(tmp_path / "in", name, f"about {name}")
    verdicts = verdicts_of(tmp_path / "in", tmp_path / "out")
    assert {name: line["caption"] for name, line in verdicts.items()} == {name: f"about {name}" for name in names}
    assert len({line["id"] for line in verdicts.values()}) == 6
    assert verdicts_of(shutil.move(tmp_path / "in", tmp_path / "moved [2]"), tmp_path / "out") == verdicts


def test_empty_missing_or_too_long_caption_rejects_the_sample(tmp_path):
    folder = sidecar_folder(tmp_path / "in", 4)
    (folder / "1.txt").write_text(" \r\n")
    (folder / "2.txt").unlink()
    (folder / "3.txt").write_text("x" * 100_001)
    expected = {"0.mp4": "ok", "1.mp4": "no_caption", "2.mp4": "no_caption", "3.mp4": "caption_too_long"}
    assert reasons_by_file(verdicts_of(folder, tmp_path / "out")) == expected


def test_duplicate_needs_both_the_same_bytes_and_the_same_caption(tmp_path):
    for name, caption in (("a.mp4", "one"), ("b.mp4", "one"), ("c.mp4", "two")):
        write_sample(tmp_path / "in", name, caption, seed=0)
    assert reasons_by_file(verdicts_of(tmp_path / "in", tmp_path / "out")) == {
        "a.mp4": "ok",
        "b.mp4": "duplicate",
        "c.mp4": "ok",
    }


def test_plan_summarises_hundreds_of_absent_clips_in_one_line(tmp_path):
    folder = sidecar_folder(tmp_path / "in", 10)
    (folder / "metadata.csv").write_text("path,text\n" + "".join(f"{number}.mp4,x\n" for number in range(1000)))
    plan = summarise_plan(screened(folder, tmp_path / "out"))
    assert plan.kept == 10
    assert plan.rejections == {"missing": 990}
    assert len([line for line in plain_lines(plan.describe()) if "missing" in line]) == 1


def test_adding_a_caption_never_switches_a_sample_to_another_old_caption(tmp_path):
    def chosen(captions):
        (tmp_path / "t.json").write_text(
            json.dumps([{"path": f"{number}.mp4", "cap": captions} for number in range(60)])
        )
        return {name: line["caption"] for name, line in verdicts_of(tmp_path / "t.json", tmp_path / "out").items()}

    before = chosen(["a", "b", "c"])
    after = chosen(["d", "c", "b", "a"])
    assert set(before.values()) == {"a", "b", "c"}
    assert all(after[name] in (caption, "d") for name, caption in before.items())


def test_blank_and_static_clips_are_rejected_only_on_request(tmp_path):
    folder = sidecar_folder(tmp_path / "in", 4)
    for name, frames in {
        "black": solid((0, 0, 0)),
        "white": solid((255, 255, 255)),
        "frozen": np.repeat(textured(0, 1), 9, 0),
    }.items():
        write_video(folder / f"{name}.mp4", frames).with_suffix(".txt").write_text(name)

    # With the filters on, the verdict is provisional until the build decodes the clips.
    filters = {"reject_blank": True, "reject_static": True}
    assert verdicts_of(folder, tmp_path / "out", **filters)["black.mp4"]["provisional"]
    assert build(folder, tmp_path / "fresh", **filters)["rejections"] == {"blank": 2, "static": 1}

    # Without the filters, black and white clips are encoded with the right pixel range.
    assert build(folder, tmp_path / "out")["rows"] == 7
    latents = {row["caption"]: row["vae_latent"] for row in raw_rows(tmp_path / "out")}
    for name, level in (("black", 0.0), ("white", 255.0)):
        reference.assert_close(latents[name], reference.posterior(torch.full((9, 3, 32, 32), level)).mean[0])

    # Turning the filters on later rejects the clips without encoding anything.
    later = build(folder, tmp_path / "out", **filters)
    assert later["rejections"] == {"blank": 2, "static": 1}
    assert later["encoded"] == NOTHING


def test_corruption_found_while_decoding_rejects_the_clip_and_is_remembered(tmp_path):
    folder = sidecar_folder(tmp_path / "in", 3)
    data = bytearray((folder / "1.mp4").read_bytes())
    end = data.index(b"moov") - 4
    data[end - 150 : end] = b"\xff" * 150
    (folder / "1.mp4").write_bytes(data)
    summary = build(folder, tmp_path / "out")
    assert summary["written"] == 2
    assert summary["rejections"] == {"corrupt": 1}
    assert summary["encoded"]["text"] == 2
    with open(summary["verdicts"]) as stored:
        assert [(line["file_name"], line["reason"]) for line in map(json.loads, stored)] == [("1.mp4", "corrupt")]

    # The stored rejection still applies to a moved input with an empty cache.
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert forecast_of(moved, tmp_path / "out", cache_dir=tmp_path / "cache")["shards_to_write"] == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_frames": 80}, "Use 77 or 81"),
        ({"max_height": 100}, "Use 96 or 112"),
        ({"frame_buckets": "17"}, "longer than --num-frames"),
        (
            {"preprocess_task": "ode_trajectory", "num_inference_steps": 50},
            "misses the student's timesteps 750, 250. Use --num-inference-steps 48 or 52",
        ),
        ({"preprocess_task": "ode_trajectory", "num_frames": 77}, "blocks of 3. Use --num-frames 69 or 81"),
        ({"preprocess_task": "ode_trajectory", "model_path": "tiny-i2v"}, "needs a first frame"),
        ({"preprocess_task": "t2v"}, "use --preprocess-task ode_trajectory.* text_only"),
        ({"num_frame": 9}, "Did you mean 'num_frames'"),
    ],
)
def test_invalid_settings_are_rejected_with_valid_alternatives(tmp_path, settings, message):
    (tmp_path / "p.txt").write_text("a prompt")
    with pytest.raises(RequestError, match=message):
        screened(tmp_path / "p.txt", tmp_path / "out", **settings)
