"""Tests that curation turns each kind of input into a table that preprocessing reads, and caches its decoding."""

import shutil
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fastvideo_core.curation.worker import Annotator
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.storage import Storage
from fastvideo_core.report.status import folder_status
from tests.support.datasets import build, screened
from tests.support.extensions import example, installed
from tests.support.footage import curate, edit, film, ranges_of, rows_of, shot

SIZE = {"max_height": 32, "max_width": 48}


@pytest.fixture
def footage(tmp_path):
    """Return a folder with one captioned video of two shots."""
    film(tmp_path / "raw/day 1/a.mp4", shot(1), shot(2))
    (tmp_path / "raw/day 1/a.txt").write_text("a pan")
    return tmp_path / "raw"


def as_tar(folder):
    with tarfile.open(folder.with_suffix(".tar"), "w") as tar:
        tar.add(folder, ".")
    return folder.with_suffix(".tar")


def as_zip_in_a_tar(folder):
    shutil.make_archive(folder.with_name("outer") / "inner", "zip", folder)
    return as_tar(folder.with_name("outer"))


def as_parquet(folder):
    video = {"bytes": (folder / "day 1/a.mp4").read_bytes(), "path": "a.mp4"}
    pq.write_table(pa.Table.from_pylist([{"video": video, "caption": "a pan"}]), folder.with_suffix(".parquet"))
    return folder.with_suffix(".parquet")


@pytest.mark.parametrize("pack", [as_tar, as_zip_in_a_tar, as_parquet, lambda it: shutil.make_archive(it, "zip", it)])
def test_preprocess_finds_curated_clips_inside_an_archive(footage, tmp_path, pack):
    curate(pack(footage), tmp_path / "out")
    samples = screened(tmp_path / "out/clips.csv", tmp_path / "data", **SIZE).screened.samples
    assert sorted((each.caption, each.clip.window.origin) for each in samples) == [("a pan", 0), ("a pan", 1.5)]


def test_input_and_output_can_both_be_in_an_object_store(footage, bucket, tmp_path):
    for name in ("a.mp4", "a.txt"):
        Storage(bucket).upload(footage / "day 1" / name, name)
    for number, frame in enumerate(shot(5, 12)):
        Image.fromarray(frame).save(tmp_path / "frame.png")
        Storage(bucket).upload(tmp_path / "frame.png", f"frames/{number}.png")
    Storage(bucket).write("frames.txt", b"frames")
    assert [curate(bucket, f"{bucket}/out", cache_dir=tmp_path / name).decoded for name in "ab"] == [2, 0]
    assert build(f"{bucket}/out", tmp_path / "data", **SIZE)["rows"] == 3


def test_ranges_crops_and_columns_of_an_uncaptioned_input_table_are_preserved(footage, tmp_path):
    (footage / "t.csv").write_text(
        "path,start,end,crop,who\nday 1/a.mp4,0.25,2.75,64x48+2+4,me\nday 1/gone.mp4,0,1,,you\n"
    )
    curate(footage / "t.csv", out := tmp_path / "out", keep_columns="who")
    found = [tuple(row[name] for name in ("start", "end", "crop", "who", "reason")) for row in rows_of(out)]
    assert found == [
        ("0.250", "1.500", "64x48+2+4", "me", ""),
        ("1.500", "2.750", "64x48+2+4", "me", ""),
        ("", "", "", "you", "missing"),
    ]


def test_smaller_copy_of_an_image_is_marked_as_a_duplicate(tmp_path):
    (tmp_path / "in").mkdir()
    picture = Image.fromarray(shot(1, 1, 128, 192)[0])
    picture.save(tmp_path / "in/large.png")
    picture.resize((96, 64)).save(tmp_path / "in/small.jpg")
    curate(tmp_path / "in", tmp_path / "out")
    assert [(row["start"], row["reason"]) for row in rows_of(tmp_path / "out")] == [("", ""), ("", "duplicate")]


def test_only_a_new_video_or_one_with_a_corrupt_cached_scan_is_decoded(footage, tmp_path):
    curate(footage, out := tmp_path / "out")
    (scan,) = out.glob("_fvflow/annotations/*/scan-*")

    # Of two new files, only the one with new content is decoded.
    film(footage / "b.mp4", shot(3))
    shutil.copy(footage / "day 1/a.mp4", footage / "same bytes.mp4")
    assert curate(footage, out).decoded == 1

    # A corrupt scan is computed again, and gives the same table.
    table = (out / "clips.csv").read_bytes()
    scan.write_bytes(scan.read_bytes()[:200] + b"rust" + scan.read_bytes()[204:])
    assert curate(footage, out).decoded == 1
    assert (out / "clips.csv").read_bytes() == table


def test_damaged_videos_get_a_reason_and_shots_before_the_damage_are_kept(footage, tmp_path):
    (footage / "empty.mp4").write_bytes(b"")
    film(footage / "black.mp4", np.zeros((20, 64, 96, 3), np.uint8))
    data = bytearray(film(footage / "rusty.mp4", shot(3), shot(4, 48), options={"g": "24"}).read_bytes())
    data[len(data) * 3 // 4 : len(data) * 3 // 4 + 600] = b"\xff" * 600
    (footage / "rusty.mp4").write_bytes(data)
    curate(footage, out := tmp_path / "out")
    found = [(Path(row["file_name"]).stem, row["reason"]) for row in rows_of(out)]
    assert found[:5] == [("black", "blank"), ("a", ""), ("a", ""), ("empty", "empty"), ("rusty", "")]
    assert found[-1] == ("rusty", "corrupt")
    assert curate(footage, out).decoded == 0


def test_interrupted_run_keeps_its_finished_scans(footage, tmp_path):
    def scan(self, item, original_scan=Annotator._scan):
        if self.samples_done:
            raise KeyboardInterrupt
        return original_scan(self, item)

    film(footage / "b.mp4", shot(3))
    out = tmp_path / "out"
    with mock.patch.object(Annotator, "_scan", scan), pytest.raises(KeyboardInterrupt):
        curate(footage, out)
    assert folder_status(str(out)).state == "incomplete"
    assert curate(footage, out).decoded == 1
    assert folder_status(str(out)).state == "complete"


def test_example_scorer_from_the_manual_adds_a_column_with_thresholds(footage, tmp_path):
    film(footage / "grey.mp4", shot(3).mean(axis=-1, keepdims=True).repeat(3, -1).astype(np.uint8))
    (code, entry_points) = example("A scorer")
    out = tmp_path / "out"

    # A lower bound drops the grey clip. An upper bound drops the two others, using the cached scores.
    with installed(tmp_path / "site", code, entry_points):
        assert curate(footage, out, scorers="colour:10").reasons == {"low_colour": 1}
        assert float(rows_of(out)[0]["colour"]) == pytest.approx(np.ptp(shot(1), axis=-1).mean(), rel=0.15)
        summary = curate(footage, out, scorers="colour::10")
        assert summary.reasons == {"high_colour": 2}
        assert summary.decoded == 0

    # A scorer that raises is named in the error.
    broken = code.replace("version = 1", "version = 2").replace("return ", "return 1 / 0 or ")
    with (
        installed(tmp_path / "site 2", broken, entry_points),
        pytest.raises(WorkError, match=r"'colour' failed \(ZeroDivision"),
    ):
        curate(footage, out, scorers="colour")

    # A run without the scorer removes its column.
    assert curate(footage, out).decoded == 0
    assert "colour" not in rows_of(out)[0]
    assert len(ranges_of(out)) == 3


def test_output_folder_with_unrelated_files_is_rejected(footage, tmp_path):
    with pytest.raises(RequestError, match="did not write"):
        curate(footage, footage)


def test_prompt_file_is_rejected_as_input_without_creating_the_output(footage, tmp_path):
    with pytest.raises(RequestError, match="nothing to curate"):
        curate(footage / "day 1/a.txt", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_edited_row_outlives_its_video_and_its_scorer(footage, tmp_path):
    film(footage / "gone.mp4", shot(3))
    out = tmp_path / "out"
    with installed(tmp_path / "site", *example("A scorer")):
        curate(footage, out, scorers="colour")
    (number,) = (number for number, row in enumerate(rows_of(out)) if "gone" in row["file_name"])
    edit(out, number, caption="my own words")
    (footage / "gone.mp4").unlink()
    curate(footage, out)
    assert "my own words" in [row["caption"] for row in rows_of(out)]


def test_preprocessing_does_not_warn_of_the_rows_that_curation_dropped(tmp_path):
    film(tmp_path / "in/a.mp4", shot(1))
    (tmp_path / "in/copy.mp4").write_bytes((tmp_path / "in/a.mp4").read_bytes())
    curate(tmp_path / "in", tmp_path / "out")
    result = screened(tmp_path / "out/clips.csv", tmp_path / "data", default_caption="any").screened
    assert result.unused_files.counts == {"not_kept": 1}
    assert not result.warnings
