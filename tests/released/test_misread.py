"""Tests that an update rebuilds exactly the rows whose videos release 0.1.0 decoded wrongly."""

import shutil
from pathlib import Path

import torch

from tests.support.datasets import NOTHING, assert_same_rows, build, forecast_of, raw_rows

INPUTS = ["input/files", "input/tables"]
OPTIONS = {"num_frames": 5, "train_fps": 4, "clips_per_video": 9, "aspect_buckets": "1:1"}


def is_same(old, row):
    return old["file_name"] == row["file_name"] and torch.allclose(old["vae_latent"], row["vae_latent"], atol=1e-4)


def test_only_rows_whose_pixels_change_are_rebuilt_and_the_plan_says_why(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1-misread"), tmp_path / "stored"))

    # Count the rows of a fresh build that the released dataset does not have.
    stored = raw_rows(tmp_path / "stored/dataset")
    fresh = build(INPUTS, "fresh", **OPTIONS, cache_dir=tmp_path / "another cache")
    fresh_rows = raw_rows(Path("fresh").resolve())
    changed_count = sum(not any(is_same(old, row) for old in stored) for row in fresh_rows)

    # The plan names each correction.
    plan = forecast_of(INPUTS, "dataset", **OPTIONS)
    assert plan["corrected"].keys() == {
        *("deinterlaced", "clean_aperture", "fallback_picture", "clock_jump", "seek", "shape_changes"),
        *("thumbnail", "held_out"),
    }
    assert "1 stored row is rebuilt or removed, because interlaced video is now deinterlaced." in plan["warnings"]

    # The update encodes only the changed rows.
    summary = build(INPUTS, "dataset", **OPTIONS)
    assert summary["encoded"] == plan["to_encode"] == NOTHING | {"vae": changed_count}
    assert 0 < changed_count < len(fresh_rows) / 2
    assert summary["rejections"] == fresh["rejections"] == {"shape_changes": 1}
    assert_same_rows(Path("dataset").resolve(), Path("fresh").resolve())

    # Nothing is left to correct, even with an empty cache.
    second_plan = forecast_of(INPUTS, "dataset", **OPTIONS, cache_dir=tmp_path / "a third cache")
    assert second_plan["to_write"] == 0
    assert second_plan["corrected"] == {}


def test_time_range_does_not_reuse_a_misread_window_with_the_same_start(tmp_path, monkeypatch):
    """The release decoded the window at 5 s wrongly, and the window at 0 s correctly."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1-misread"), tmp_path / "stored"))
    for start, encoded in ((5, 1), (0, 0)):
        Path("input/t.csv").write_text(f"video,start,duration,caption\nfiles/disc.mpg,{start},1.25,disc")
        plan = forecast_of("input/t.csv", "dataset", **OPTIONS, cache_dir=tmp_path / "cache")
        assert plan["kept"] == 1
        assert plan["to_encode"]["vae"] == encoded
