"""Tests edits from the served contact sheet: that they are edits of clips.csv, and that none is lost to another."""

import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from fastvideo_core.curation import run
from fastvideo_core.curation.sheet import CaptionConflictError, Sheet
from fastvideo_core.errors import RequestError
from fastvideo_core.report.curation import ServedSheet
from tests.support.datasets import build, raw_rows
from tests.support.footage import curate, edit, endpoint, film, rows_of, save, shot


@pytest.fixture(scope="module")
def curated(tmp_path_factory):
    root = tmp_path_factory.mktemp("sheet")
    film(root / "in/a.mp4", shot(1), shot(2), shot(3))
    (root / "in/a.txt").write_text("a pan")
    curate(root / "in", root / "out")
    return root


@pytest.fixture
def footage(curated):
    return curated / "in"


@pytest.fixture
def out(curated, tmp_path):
    return shutil.copytree(curated / "out", tmp_path / "out")


def column(out, name):
    return [row[name] for row in rows_of(out)]


def judge(out, number, name, value, seen="a pan"):
    """Edit a row as another user of the sheet would, who shares nothing with the others but the folder."""
    sheet = Sheet(str(out))
    sheet.edit(sheet.content().keys[number], name, value, seen)


def without_marks(out):
    return [row | {"as_written": row["as_written"].partition("/s")[0]} for row in rows_of(out)]


def test_edits_give_the_table_that_the_same_edits_in_a_spreadsheet_give(footage, out, tmp_path):
    by_hand = shutil.copytree(out, tmp_path / "by_hand")
    edit(by_hand, 0, keep="false")
    edit(by_hand, 1, caption='a "red",\nhill 山')
    judge(out, 0, "keep", "false")
    judge(out, 1, "caption", 'a "red",\nhill 山')
    for folder in (out, by_hand):
        curate(footage, folder)
    assert without_marks(out) == rows_of(by_hand)


def test_preprocess_takes_the_edits_without_another_curation(out, tmp_path):
    judge(out, 0, "keep", "false")
    judge(out, 1, "caption", "=1+1")
    build(out / "clips.csv", tmp_path / "data")
    assert sorted(row["caption"] for row in raw_rows(tmp_path / "data")) == ["=1+1", "a pan"]


def test_caption_that_looks_like_a_formula_is_stored_as_text(out):
    judge(out, 0, "caption", "=1+1")
    assert column(out, "caption")[0] == "'=1+1"


def test_dropping_and_keeping_again_is_no_edit(footage, out):
    judge(out, 0, "keep", "false")
    judge(out, 0, "keep", "true")
    assert curate(footage, out).edited == 0


def test_table_from_another_locale_keeps_its_columns_and_a_copy(out):
    save(out, [row | {"note": "schön; gut"} for row in rows_of(out)], delimiter=";")
    saved = (out / "clips.csv").read_bytes()
    sheet = Sheet(str(out))
    sheet.edit(sheet.content().keys[0], "keep", "false")
    assert column(out, "note") == ["schön; gut"] * 3
    assert [file.read_bytes() for file in (out / "_fvflow/edited").iterdir()] == [saved]


def test_edit_keeps_what_a_spreadsheet_has_saved_since_the_sheet_was_read(out):
    sheet = Sheet(str(out))
    first, *_ = sheet.content().keys
    edit(out, 1, caption="by hand")
    sheet.edit(first, "caption", "on the sheet", "a pan")
    assert column(out, "caption") == ["on the sheet", "by hand", "a pan"]


def test_simultaneous_edits_are_all_kept(out):
    changes = [(number, *change) for number in range(3) for change in (("keep", "false"), ("caption", f"no {number}"))]
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda change: judge(out, *change), changes))
    assert column(out, "keep") == ["false"] * 3
    assert column(out, "caption") == ["no 0", "no 1", "no 2"]


def test_second_correction_of_a_caption_is_refused_until_its_author_has_seen_the_first(out):
    judge(out, 0, "caption", "first")
    with pytest.raises(CaptionConflictError, match="first"):
        judge(out, 0, "caption", "second")
    assert column(out, "caption")[0] == "first"
    judge(out, 0, "caption", "second", seen="first")
    assert column(out, "caption")[0] == "second"


def test_edit_of_a_clip_that_is_gone_is_refused(out):
    with pytest.raises(RequestError, match="no longer has this clip"):
        Sheet(str(out)).edit("clip-000000000000", "keep", "false")


@pytest.fixture
def two_videos(tmp_path):
    """Curate two videos of one shot each, and of the same length. Return the input and the output."""
    for number in (1, 2):
        film(tmp_path / f"in/{number}.mp4", shot(number))
    curate(tmp_path / "in", tmp_path / "out")
    return tmp_path / "in", tmp_path / "out"


def swap_names(footage):
    for old, new in ("13", "21", "32"):
        (footage / f"{old}.mp4").rename(footage / f"{new}.mp4")


def test_edit_from_a_page_that_shows_other_footage_under_that_name_is_refused(two_videos):
    footage, out = two_videos
    sheet = Sheet(str(out))
    shown, _ = sheet.content().keys
    swap_names(footage)
    curate(footage, out)
    with pytest.raises(RequestError, match="no longer has this clip"):
        sheet.edit(shown, "caption", "of the first video")


def test_curation_does_not_start_over_for_each_edit_of_a_user_who_keeps_judging(footage, out, monkeypatch):
    def count_while_the_user_judges(*arguments, **options):
        edits.append(threads.submit(judge, out, len(edits) % 3, "keep", "false"))
        wait(edits, timeout=0.5)
        assert len(edits) < 3
        return count(*arguments, **options)

    edits = []
    count = run.CurationSummary.of
    monkeypatch.setattr(run.CurationSummary, "of", count_while_the_user_judges)
    with ThreadPoolExecutor(1) as threads:
        curate(footage, out)
    assert column(out, "keep") == ["false", "true", "true"]


def test_edit_made_during_captioning_is_kept_beside_the_models_captions(tmp_path):
    film(tmp_path / "in/a.mp4", shot(1), shot(2))
    out = tmp_path / "out"

    def answer(frames):
        judge(out, 0, "caption", "mine", seen="")
        return "A hill."

    with endpoint(answer) as server:
        curate(tmp_path / "in", out, captioner=server.url)
    assert column(out, "caption") == ["mine", "A hill."]


def test_caption_replaces_one_that_a_model_wrote_after_the_user_began_to_type(tmp_path):
    film(tmp_path / "in/a.mp4", shot(1))
    with endpoint(lambda frames: "A hill.") as server:
        curate(tmp_path / "in", tmp_path / "out", captioner=server.url)
    judge(tmp_path / "out", 0, "caption", "mine", seen="")
    assert column(tmp_path / "out", "caption") == ["mine"]


@pytest.fixture
def overwritten(out):
    """A spreadsheet has saved the table that it had read before two edits on the sheet, with an edit of its own."""
    rows = rows_of(out)
    judge(out, 0, "keep", "false")
    judge(out, 1, "caption", "on the sheet")
    rows[2]["caption"] = "by hand"
    save(out, rows)
    return out


@pytest.mark.parametrize("reader", ["curate", "sheet"])
def test_edits_that_a_spreadsheet_has_overwritten_are_restored_beside_its_own(footage, overwritten, reader):
    curate(footage, overwritten) if reader == "curate" else Sheet(str(overwritten)).content()
    assert column(overwritten, "keep") == ["false", "true", "true"]
    assert column(overwritten, "caption") == ["a pan", "on the sheet", "by hand"]


@pytest.mark.parametrize("is_sheet_open", [False, True])
def test_edits_of_a_clip_that_is_newer_than_the_spreadsheets_copy_are_restored(two_videos, is_sheet_open):
    footage, out = two_videos
    older_copy = rows_of(out)
    film(footage / "3.mp4", shot(3), shot(4))
    curate(footage, out)
    judge(out, 2, "keep", "false")
    judge(out, 2, "caption", "on the sheet", seen="")
    save(out, older_copy)
    if is_sheet_open:
        Sheet(str(out)).content()
    curate(footage, out)
    assert column(out, "keep") == ["true", "true", "false", "true"]
    assert column(out, "caption") == ["", "", "on the sheet", ""]


def test_restored_edit_follows_its_footage_if_the_spreadsheets_copy_has_older_names(two_videos):
    footage, out = two_videos
    older_copy = rows_of(out)
    swap_names(footage)
    curate(footage, out)
    judge(out, 0, "caption", "on the sheet", seen="")
    save(out, older_copy)
    curate(footage, out)
    assert column(out, "caption") == ["on the sheet", ""]


def test_clip_that_was_kept_against_a_later_verdict_stays_kept(two_videos):
    footage, out = two_videos
    older_copy = rows_of(out)
    curate(footage, out, min_seconds=100)
    judge(out, 0, "keep", "true")
    save(out, older_copy)
    curate(footage, out, min_seconds=100)
    assert column(out, "keep") == ["true", "false"]


def test_row_that_the_spreadsheet_has_deleted_is_dropped_and_has_the_sheets_caption(footage, out):
    older_copy = rows_of(out)
    judge(out, 0, "caption", "on the sheet")
    save(out, older_copy[1:])
    curate(footage, out)
    assert column(out, "keep") == ["false", "true", "true"]
    assert column(out, "caption")[0] == "on the sheet"


def test_preprocess_refuses_a_table_that_lacks_edits_of_the_sheet(footage, overwritten, tmp_path):
    with pytest.raises(RequestError, match=r"lacks 2 of the edits.*fvflow curate"):
        build(overwritten / "clips.csv", tmp_path / "data")
    curate(footage, overwritten)
    build(overwritten / "clips.csv", tmp_path / "data")
    assert sorted(row["caption"] for row in raw_rows(tmp_path / "data")) == ["by hand", "on the sheet"]


def test_caption_changed_in_both_places_is_the_tables_and_the_sheet_shows_its_own_too(out):
    rows = rows_of(out)
    judge(out, 0, "caption", "on the sheet")
    rows[0]["caption"] = "by hand"
    save(out, rows)
    page = ServedSheet(str(out)).page("kept", 1)
    assert column(out, "caption")[0] == "by hand"
    assert list(page["replaced_captions"].values()) == ["on the sheet"]


def test_edit_that_is_undone_in_the_table_stays_undone(footage, out):
    judge(out, 0, "keep", "false")
    curate(footage, out)
    edit(out, 0, keep="true")
    assert curate(footage, out).kept == 3


def test_deleting_the_table_discards_the_sheets_edits_too(footage, out):
    judge(out, 0, "keep", "false")
    (out / "clips.csv").unlink()
    curate(footage, out)
    assert curate(footage, out).edited == 0


def test_judged_clip_stays_in_its_group_until_the_next_curation(footage, out):
    judge(out, 0, "keep", "false")
    assert ServedSheet(str(out)).page("kept", 1)["groups"] == {"kept": 3}
    curate(footage, out)
    assert ServedSheet(str(out)).page("kept", 1)["groups"] == {"kept": 2, "dropped by you": 1}


@pytest.mark.s3
def test_table_in_an_object_store_is_edited_too(footage, bucket):
    curate(footage, bucket)
    sheet = Sheet(bucket)
    sheet.edit(sheet.content().keys[0], "keep", "false")
    assert curate(footage, bucket).kept == 2
