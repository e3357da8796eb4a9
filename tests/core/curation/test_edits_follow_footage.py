"""Tests that edits in clips.csv follow a video's content when it is renamed, moved or cut into other clips."""

import json
import os
import shutil
from pathlib import Path

import pytest

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.keys import key_of
from tests.support.datasets import screened
from tests.support.footage import curate, edit, film, rows_of, save, shot


class Project:
    """A footage folder and its curation output."""

    def __init__(self, root):
        self.footage = root / "in"
        self.out = root / "out"

    def curate(self, **options):
        return curate(self.footage, self.out, **options)

    def rename(self, old, new):
        (self.footage / old).rename(self.footage / new)

    def kept(self, *columns):
        """Return the file's name and these cells, for each kept row."""
        rows = [row for row in rows_of(self.out) if row["keep"] == "true"]
        return [(Path(row["file_name"]).name, *(row[column] for column in columns)) for row in rows]

    def delete_row(self, number):
        rows = rows_of(self.out)
        del rows[number]
        save(self.out, rows)


@pytest.fixture
def two_videos(tmp_path):
    project = Project(tmp_path)
    film(project.footage / "1.mp4", shot(1))
    film(project.footage / "2.mp4", shot(2))
    project.curate()
    return project


@pytest.fixture
def long_shot(tmp_path):
    """Return a project with one eight-second shot, curated into two-second clips."""
    project = Project(tmp_path)
    film(project.footage / "a.mp4", shot(1, 128))
    project.curate(max_seconds=2)
    return project


@pytest.fixture
def with_small_copy(tmp_path):
    """Return a project with full.mp4, which is kept, and half.mp4, its smaller duplicate."""
    project = Project(tmp_path)
    frames = shot(1, height=128, width=192, speed=2)
    film(project.footage / "full.mp4", frames)
    film(project.footage / "half.mp4", frames[:, ::2, ::2])
    project.curate()
    assert project.kept() == [("full.mp4",)]
    return project


def test_edits_follow_renumbered_videos(two_videos):
    edit(two_videos.out, 0, caption="mine")
    edit(two_videos.out, 1, keep="false")
    two_videos.rename("2.mp4", "3.mp4")
    two_videos.rename("1.mp4", "2.mp4")
    film(two_videos.footage / "1.mp4", shot(3))
    two_videos.curate()
    assert two_videos.kept("caption") == [("1.mp4", ""), ("2.mp4", "mine")]


def test_edits_follow_renumbered_videos_in_a_table_without_the_bookkeeping_columns(two_videos):
    rows = [{name: row[name] for name in ("file_name", "start", "end", "caption")} for row in rows_of(two_videos.out)]
    rows[0]["caption"] = "mine"
    save(two_videos.out, rows)
    two_videos.rename("2.mp4", "3.mp4")
    two_videos.rename("1.mp4", "2.mp4")
    two_videos.curate()
    assert two_videos.kept("caption") == [("2.mp4", "mine"), ("3.mp4", "")]


def test_edits_of_a_replaced_video_apply_again_only_when_its_content_returns(two_videos):
    edit(two_videos.out, 0, caption="mine")
    edit(two_videos.out, 0, keep="false")
    two_videos.curate()
    edit(two_videos.out, 0, keep="true")

    # Other footage under the same name does not inherit the edits.
    original = (two_videos.footage / "1.mp4").read_bytes()
    film(two_videos.footage / "1.mp4", shot(3))
    for _ in range(2):
        two_videos.curate()
        assert two_videos.kept("caption") == [("1.mp4", ""), ("2.mp4", "")]

    # The original returns under a new name. Its `keep` edit overrides the length filter.
    (two_videos.footage / "back.mp4").write_bytes(original)
    two_videos.curate(min_seconds=9)
    assert two_videos.kept("caption") == [("back.mp4", "mine")]


def test_changing_the_file_name_of_a_row_moves_its_edits_to_that_video(two_videos):
    film(two_videos.footage / "better.mp4", shot(3))
    (two_videos.footage / "1.mp4").unlink()
    edit(two_videos.out, 0, caption="mine", file_name=str(two_videos.footage / "better.mp4"))
    two_videos.curate()
    assert two_videos.kept("caption") == [("2.mp4", ""), ("better.mp4", "mine")]


def test_deleted_row_stays_excluded_when_the_footage_folder_moves(two_videos):
    two_videos.delete_row(1)
    two_videos.footage = two_videos.footage.rename(two_videos.footage.with_name("moved"))
    two_videos.curate()
    assert two_videos.kept() == [("1.mp4",)]


def test_deleted_row_stays_excluded_after_its_video_disappears_and_returns(two_videos):
    two_videos.delete_row(1)
    two_videos.rename("2.mp4", "../away.mp4")
    two_videos.curate()
    assert two_videos.curate().clips == 1
    two_videos.rename("../away.mp4", "back.mp4")
    two_videos.curate()
    assert two_videos.kept() == [("1.mp4",)]


def test_row_deleted_under_format_2_stays_excluded_when_the_footage_folder_moves(two_videos):
    # Make the output look like format 2, which keyed rows by file name and had no editions folder.
    record = two_videos.out / "_fvflow/curation.json"
    rows = {key_of(row["file_name"], (0, 1500)): 1 for row in rows_of(two_videos.out)}
    record.write_text(json.dumps(json.loads(record.read_text()) | {"rows": rows}))
    shutil.rmtree(two_videos.out / "_fvflow/editions")
    two_videos.delete_row(1)
    still_open = rows_of(two_videos.out)
    two_videos.footage = two_videos.footage.rename(two_videos.footage.with_name("moved"))
    film(two_videos.footage / "new.mp4", shot(3))
    for _ in range(2):
        save(two_videos.out, still_open)
        two_videos.curate()
        assert two_videos.kept() == [("1.mp4",), ("new.mp4",)]


def test_custom_column_survives_a_temporarily_missing_video(two_videos):
    edit(two_videos.out, 1, licence="CC-BY")
    two_videos.rename("2.mp4", "../away.mp4")
    two_videos.curate()
    two_videos.rename("../away.mp4", "2.mp4")
    two_videos.curate()
    assert two_videos.kept("licence") == [("1.mp4", ""), ("2.mp4", "CC-BY")]


def test_custom_column_values_are_merged_when_clips_are_recut(long_shot):
    for number, note in enumerate(("sun", "rain", "", "snow")):
        edit(long_shot.out, number, weather=note)
    long_shot.curate(max_seconds=4)
    assert long_shot.kept("weather") == [("a.mp4", "sun; rain"), ("a.mp4", "snow")]


@pytest.mark.parametrize("way", ["keep", "delete", "copy"])
def test_dropped_time_range_is_excluded_from_recut_clips(long_shot, way):
    rows = rows_of(long_shot.out)
    if way == "copy":
        rows.append(rows[0] | {"start": "2", "end": "4", "keep": "false"})
    elif way == "delete":
        del rows[1]
    else:
        rows[1]["keep"] = "false"
    save(long_shot.out, rows)
    for _ in range(2):
        long_shot.curate()
        assert long_shot.kept("start", "end") == [("a.mp4", "0.000", "2.000"), ("a.mp4", "4.000", "8.000")]


def test_time_range_trimmed_by_the_user_is_excluded_from_recut_clips(long_shot):
    edit(long_shot.out, 0, end="1.25")
    long_shot.curate()
    assert long_shot.kept("start", "end") == [("a.mp4", "0.000", "1.250"), ("a.mp4", "2.000", "8.000")]


def test_row_extended_over_a_deleted_row_keeps_its_whole_range(long_shot):
    edit(long_shot.out, 0, end="4")
    long_shot.delete_row(1)
    long_shot.curate(max_seconds=2)
    assert long_shot.kept("start", "end")[0] == ("a.mp4", "0.000", "4.000")


def test_captioning_a_dropped_duplicate_does_not_drop_its_original(with_small_copy):
    edit(with_small_copy.out, 1, caption="mine")
    with_small_copy.curate()
    assert with_small_copy.kept() == [("full.mp4",)]


def test_keeping_a_duplicate_also_keeps_its_original(with_small_copy):
    edit(with_small_copy.out, 1, keep="true")
    for _ in range(2):
        with_small_copy.curate()
        assert with_small_copy.kept() == [("full.mp4",), ("half.mp4",)]


def test_keeping_a_duplicate_and_dropping_its_original_swaps_them(with_small_copy):
    edit(with_small_copy.out, 0, keep="false")
    edit(with_small_copy.out, 1, keep="true")
    with_small_copy.curate()
    assert with_small_copy.kept() == [("half.mp4",)]


def test_deleted_duplicate_does_not_drop_a_temporarily_missing_original(with_small_copy):
    with_small_copy.delete_row(1)
    with_small_copy.rename("full.mp4", "../away.mp4")
    with_small_copy.curate()
    with_small_copy.rename("../away.mp4", "full.mp4")
    with_small_copy.curate()
    assert with_small_copy.kept() == [("full.mp4",)]


def test_higher_resolution_copy_of_dropped_footage_stays_excluded(two_videos):
    edit(two_videos.out, 1, keep="false")
    film(two_videos.footage / "large.mp4", shot(2).repeat(2, axis=1).repeat(2, axis=2))
    two_videos.curate()
    assert two_videos.kept() == [("1.mp4",)]


def test_copy_of_dropped_footage_stays_excluded_when_the_original_is_removed(with_small_copy):
    edit(with_small_copy.out, 0, keep="false")
    (with_small_copy.footage / "full.mp4").unlink()
    for _ in range(2):
        with_small_copy.curate()
        assert with_small_copy.kept() == []


def test_identical_copy_of_dropped_footage_stays_excluded_without_duplicate_detection(two_videos):
    edit(two_videos.out, 1, keep="false")
    shutil.copy(two_videos.footage / "2.mp4", two_videos.footage / "again.mp4")
    two_videos.curate(stages="cuts")
    assert two_videos.kept() == [("1.mp4",)]


def test_edits_move_to_an_identical_file_when_the_edited_video_is_removed(two_videos):
    shutil.copy(two_videos.footage / "2.mp4", two_videos.footage / "again.mp4")
    two_videos.curate()
    edit(two_videos.out, 1, caption="mine")
    (two_videos.footage / "2.mp4").unlink()
    two_videos.curate()
    assert two_videos.kept("caption") == [("1.mp4", ""), ("again.mp4", "mine")]


def test_multi_gigabyte_table_is_rejected_by_the_size_limit(two_videos):
    os.truncate(two_videos.out / "clips.csv", 5 << 30)
    with pytest.raises(RequestError, match="past the limit"):
        two_videos.curate()


def test_preprocess_rejects_a_table_with_renumbered_videos_until_it_is_curated_again(two_videos):
    edit(two_videos.out, 0, caption="first")
    edit(two_videos.out, 1, caption="second")
    two_videos.rename("1.mp4", "3.mp4")
    two_videos.rename("2.mp4", "1.mp4")
    table_and_output = two_videos.out / "clips.csv", two_videos.out.with_name("data")
    with pytest.raises(RequestError, match=r"1\.mp4 holds other footage"):
        screened(*table_and_output, max_height=32, max_width=48)
    two_videos.curate()
    samples = screened(*table_and_output, max_height=32, max_width=48).screened.samples
    assert {Path(each.file_name).name: each.caption for each in samples} == {"1.mp4": "second", "3.mp4": "first"}


def test_caption_survives_a_run_that_failed_to_read_its_video(two_videos, monkeypatch):
    def fail(file, cache):
        raise WorkError("The disk is away.")

    edit(two_videos.out, 0, caption="mine")
    os.utime(two_videos.footage / "1.mp4", (1, 1))  # so that it is read again
    with monkeypatch.context() as patch:
        patch.setattr("fastvideo_core.curation.worker.content_digest", fail)
        with pytest.raises(WorkError, match="1 clips failed"):
            two_videos.curate()
    two_videos.curate()
    assert [(row["caption"], row["keep"]) for row in rows_of(two_videos.out)] == [("mine", "true"), ("", "true")]
