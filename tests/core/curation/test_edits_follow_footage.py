"""An edit belongs to seconds of a video's content, whatever its name, its place and its cuts."""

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
    """Eight seconds, in clips of two."""
    project = Project(tmp_path)
    film(project.footage / "a.mp4", shot(1, 128))
    project.curate(max_seconds=2)
    return project


@pytest.fixture
def with_small_copy(tmp_path):
    project = Project(tmp_path)
    frames = shot(1, height=128, width=192, speed=2)
    film(project.footage / "full.mp4", frames)
    film(project.footage / "half.mp4", frames[:, ::2, ::2])
    project.curate()
    assert project.kept() == [("full.mp4",)]
    return project


def test_edits_follow_videos_that_are_renumbered(two_videos):
    edit(two_videos.out, 0, caption="mine")
    edit(two_videos.out, 1, keep="false")
    two_videos.rename("2.mp4", "3.mp4")
    two_videos.rename("1.mp4", "2.mp4")
    film(two_videos.footage / "1.mp4", shot(3))
    two_videos.curate()
    assert two_videos.kept("caption") == [("1.mp4", ""), ("2.mp4", "mine")]


def test_edits_follow_renumbered_videos_in_a_table_without_our_last_columns(two_videos):
    rows = [{name: row[name] for name in ("file_name", "start", "end", "caption")} for row in rows_of(two_videos.out)]
    rows[0]["caption"] = "mine"
    save(two_videos.out, rows)
    two_videos.rename("2.mp4", "3.mp4")
    two_videos.rename("1.mp4", "2.mp4")
    two_videos.curate()
    assert two_videos.kept("caption") == [("2.mp4", "mine"), ("3.mp4", "")]


def test_the_edits_of_a_replaced_video_wait_for_it_and_keep_nothing_meanwhile(two_videos):
    edit(two_videos.out, 0, caption="mine")
    edit(two_videos.out, 0, keep="false")
    two_videos.curate()
    edit(two_videos.out, 0, keep="true")
    original = (two_videos.footage / "1.mp4").read_bytes()
    film(two_videos.footage / "1.mp4", shot(3))
    for _ in range(2):
        two_videos.curate()
        assert two_videos.kept("caption") == [("1.mp4", ""), ("2.mp4", "")]
    (two_videos.footage / "back.mp4").write_bytes(original)
    two_videos.curate(min_seconds=9)
    assert two_videos.kept("caption") == [("back.mp4", "mine")]


def test_a_row_that_is_given_another_videos_name_takes_its_edits_there(two_videos):
    film(two_videos.footage / "better.mp4", shot(3))
    (two_videos.footage / "1.mp4").unlink()
    edit(two_videos.out, 0, caption="mine", file_name=str(two_videos.footage / "better.mp4"))
    two_videos.curate()
    assert two_videos.kept("caption") == [("2.mp4", ""), ("better.mp4", "mine")]


def test_a_deleted_row_stays_out_when_its_folder_moves(two_videos):
    two_videos.delete_row(1)
    two_videos.footage = two_videos.footage.rename(two_videos.footage.with_name("moved"))
    two_videos.curate()
    assert two_videos.kept() == [("1.mp4",)]


def test_a_deleted_row_stays_out_after_its_video_was_away(two_videos):
    two_videos.delete_row(1)
    two_videos.rename("2.mp4", "../away.mp4")
    two_videos.curate()
    assert two_videos.curate().clips == 1
    two_videos.rename("../away.mp4", "back.mp4")
    two_videos.curate()
    assert two_videos.kept() == [("1.mp4",)]


def test_a_row_that_was_deleted_under_format_2_stays_out_when_its_folder_moves(two_videos):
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


def test_the_users_own_column_outlasts_a_video_that_was_away(two_videos):
    edit(two_videos.out, 1, licence="CC-BY")
    two_videos.rename("2.mp4", "../away.mp4")
    two_videos.curate()
    two_videos.rename("../away.mp4", "2.mp4")
    two_videos.curate()
    assert two_videos.kept("licence") == [("1.mp4", ""), ("2.mp4", "CC-BY")]


def test_the_users_own_column_follows_its_seconds_into_other_clips(long_shot):
    for number, note in enumerate(("sun", "rain", "", "snow")):
        edit(long_shot.out, number, weather=note)
    long_shot.curate(max_seconds=4)
    assert long_shot.kept("weather") == [("a.mp4", "sun; rain"), ("a.mp4", "snow")]


@pytest.mark.parametrize("way", ["keep", "delete", "copy"])
def test_dropped_seconds_are_cut_out_of_clips_that_are_found_later(long_shot, way):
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


def test_seconds_that_the_user_trimmed_off_do_not_come_back(long_shot):
    edit(long_shot.out, 0, end="1.25")
    long_shot.curate()
    assert long_shot.kept("start", "end") == [("a.mp4", "0.000", "1.250"), ("a.mp4", "2.000", "8.000")]


def test_a_row_that_is_extended_over_a_deleted_one_keeps_both(long_shot):
    edit(long_shot.out, 0, end="4")
    long_shot.delete_row(1)
    long_shot.curate(max_seconds=2)
    assert long_shot.kept("start", "end")[0] == ("a.mp4", "0.000", "4.000")


def test_a_caption_on_a_dropped_copy_does_not_drop_its_original(with_small_copy):
    edit(with_small_copy.out, 1, caption="mine")
    with_small_copy.curate()
    assert with_small_copy.kept() == [("full.mp4",)]


def test_to_keep_a_copy_keeps_both(with_small_copy):
    edit(with_small_copy.out, 1, keep="true")
    for _ in range(2):
        with_small_copy.curate()
        assert with_small_copy.kept() == [("full.mp4",), ("half.mp4",)]


def test_to_keep_a_copy_and_drop_its_original_swaps_them(with_small_copy):
    edit(with_small_copy.out, 0, keep="false")
    edit(with_small_copy.out, 1, keep="true")
    with_small_copy.curate()
    assert with_small_copy.kept() == [("half.mp4",)]


def test_a_deleted_copy_does_not_drop_an_original_that_was_away(with_small_copy):
    with_small_copy.delete_row(1)
    with_small_copy.rename("full.mp4", "../away.mp4")
    with_small_copy.curate()
    with_small_copy.rename("../away.mp4", "full.mp4")
    with_small_copy.curate()
    assert with_small_copy.kept() == [("full.mp4",)]


def test_a_better_copy_of_dropped_footage_stays_out(two_videos):
    edit(two_videos.out, 1, keep="false")
    film(two_videos.footage / "large.mp4", shot(2).repeat(2, axis=1).repeat(2, axis=2))
    two_videos.curate()
    assert two_videos.kept() == [("1.mp4",)]


def test_a_copy_of_dropped_footage_stays_out_when_the_original_is_removed(with_small_copy):
    edit(with_small_copy.out, 0, keep="false")
    (with_small_copy.footage / "full.mp4").unlink()
    for _ in range(2):
        with_small_copy.curate()
        assert with_small_copy.kept() == []


def test_an_identical_file_of_dropped_footage_stays_out_without_the_search_for_duplicates(two_videos):
    edit(two_videos.out, 1, keep="false")
    shutil.copy(two_videos.footage / "2.mp4", two_videos.footage / "again.mp4")
    two_videos.curate(stages="cuts")
    assert two_videos.kept() == [("1.mp4",)]


def test_edits_pass_to_an_identical_file_when_theirs_is_removed(two_videos):
    shutil.copy(two_videos.footage / "2.mp4", two_videos.footage / "again.mp4")
    two_videos.curate()
    edit(two_videos.out, 1, caption="mine")
    (two_videos.footage / "2.mp4").unlink()
    two_videos.curate()
    assert two_videos.kept("caption") == [("1.mp4", ""), ("again.mp4", "mine")]


def test_a_table_of_gigabytes_is_refused_unread(two_videos):
    os.truncate(two_videos.out / "clips.csv", 5 << 30)
    with pytest.raises(RequestError, match="past the limit"):
        two_videos.curate()


def test_preprocess_refuses_a_table_whose_videos_were_renumbered_until_it_is_curated_again(two_videos):
    edit(two_videos.out, 0, caption="first")
    edit(two_videos.out, 1, caption="second")
    two_videos.rename("1.mp4", "3.mp4")
    two_videos.rename("2.mp4", "1.mp4")
    places = two_videos.out / "clips.csv", two_videos.out.with_name("data")
    with pytest.raises(RequestError, match=r"1\.mp4 holds other footage"):
        screened(*places, max_height=32, max_width=48)
    two_videos.curate()
    samples = screened(*places, max_height=32, max_width=48).screened.samples
    assert {Path(each.file_name).name: each.caption for each in samples} == {"1.mp4": "second", "3.mp4": "first"}


def test_a_caption_returns_to_its_clip_after_a_run_that_could_not_read_its_video(two_videos, monkeypatch):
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
