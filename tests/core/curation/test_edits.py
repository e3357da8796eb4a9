"""What the user changes in the table survives every later run, and preprocess reads it."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastvideo_core import open_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.tables.columns import escape_cell, unescape_cell
from tests.support.datasets import build, screened
from tests.support.footage import curate, edit, film, ranges_of, rows_of, save, shot

SIZE = {"max_height": 32, "max_width": 48}


@pytest.fixture
def out(tmp_path):
    film(tmp_path / "in/a.mp4", shot(1), shot(2), shot(3, 10))
    (tmp_path / "in/a.txt").write_text("café 猫")
    curate(tmp_path / "in", tmp_path / "out")
    return tmp_path / "out"


def again(out, **options):
    return curate(out.with_name("in"), out, **options)


def cells(out, *names):
    return [tuple(row[name] for name in names) for row in rows_of(out)]


def test_edits_outlast_runs_thresholds_and_a_renamed_video_and_reach_the_dataset(out):
    edit(out, 0, caption="=mine", end="1.25", notes="check this")
    edit(out, 1, keep="FALSE")
    edit(out, 2, keep="TRUE", crop="48x32+0+0")
    expected = [
        ("'=mine", "true", "1.250", "check this"),
        ("café 猫", "false", "3.000", ""),
        ("café 猫", "true", "3.625", ""),
    ]
    for options in ({}, {"min_seconds": 0}, {"max_seconds": 1}, {"min_seconds": 1.2}):
        assert again(out, **options).decoded == 0
        assert cells(out, "caption", "keep", "end", "notes") == expected
    for suffix in ("mp4", "txt"):
        (out.parent / f"in/a.{suffix}").rename(out.parent / f"in/b.{suffix}")
    assert again(out).decoded == 0
    assert cells(out, "caption", "keep", "end", "notes") == expected
    summary = build(out / "clips.csv", out.with_name("data"), **SIZE)
    assert summary["rows"] == 2
    assert summary["unused"] == {"not_kept": 1}
    assert sorted(row["caption"] for row in open_dataset(str(out.with_name("data")))) == ["=mine", "café 猫"]


@pytest.mark.parametrize(("encoding", "delimiter"), [("cp1252", ";"), ("utf-16", "\t"), ("utf-8-sig", ",")])
def test_a_spreadsheets_own_way_of_saving_is_no_edit(out, encoding, delimiter):
    edit(out, 0, caption="我的")
    again(out)
    before = (out / "clips.csv").read_bytes()
    rows = [
        row
        | {
            name: f"{float(row[name]):.2f}".rstrip("0").rstrip(".").replace(".", ",")
            for name in ("start", "end", "motion")
        }
        | {"keep": {"true": "WAHR", "false": "FALSCH"}[row["keep"]]}
        for row in reversed(rows_of(out))
    ]
    save(out, [dict(reversed(row.items())) for row in rows], encoding, delimiter)
    usable = 0 if encoding == "cp1252" else 2  # it leaves question marks in both captions, until the next run
    assert len(screened(out / "clips.csv", out.with_name("data"), **SIZE).screened.samples) == usable
    assert again(out).edited == 1
    assert (out / "clips.csv").read_bytes() == before


def test_a_table_that_was_open_during_a_run_brings_only_its_edits(out):
    opened = rows_of(out)
    film(out.parent / "in/new.mp4", shot(9))
    again(out, min_seconds=0)
    opened[0]["caption"] = "mine"
    save(out, opened)
    assert again(out, min_seconds=0).edited == 1
    assert cells(out, "keep") == [("true",)] * 4


def test_a_deleted_row_stays_out_a_copied_one_is_a_clip_and_an_edit_can_be_taken_back(out):
    rows = rows_of(out)
    save(out, [rows[0], rows[0] | {"start": "0.25", "keep": "1"}, rows[2]])
    assert "1 rows that you deleted" in again(out).warnings[0]
    assert cells(out, "start", "edited") == [("0.000", ""), ("0.250", "range"), ("1.500", "keep"), ("3.000", "")]
    assert cells(out, "keep")[1:3] == [("true",), ("false",)]
    edit(out, 2, edited="")
    again(out)
    assert cells(out, "keep", "edited")[2] == ("true", "")


def test_a_table_without_our_last_columns_still_has_its_edits(out):
    rows = [{name: row[name] for name in ("file_name", "start", "end", "caption", "keep")} for row in rows_of(out)]
    rows[1]["caption"] = "mine"
    rows[0]["caption"] = "cafe\u0301 猫"
    save(out, [*rows, {"file_name": "Total", "start": "4.5", "end": "8"}])
    again(out)
    assert cells(out, "edited")[:3] == [("",), ("caption",), ("",)]
    assert ranges_of(out)[:3] == [(0, 24), (24, 48), (48, 58)]
    assert cells(out, "reason")[3] == ("not_in_input",)


def test_the_kept_seconds_need_no_scores_and_a_blank_end_adds_none(out):
    assert again(out, stages="cuts").kept_seconds == 3
    edit(out, 1, end="")
    assert again(out).kept_seconds == 1.5


@pytest.mark.parametrize("end", ["", "600"])
def test_a_row_that_ends_past_its_video_still_stands_for_its_copy(tmp_path, end):
    film(tmp_path / "in/a.mp4", shot(1, 48))
    film(tmp_path / "in/b.mp4", shot(1, 48)[8:40])
    curate(tmp_path / "in", out := tmp_path / "out")
    edit(out, 0, end=end)
    again(out)
    assert cells(out, "keep", "reason") == [("true", ""), ("false", "duplicate")]


def test_an_edited_row_waits_for_a_video_that_has_gone(out):
    edit(out, 0, caption="mine")
    video = (out.parent / "in/a.mp4").rename(out.parent / "a.mp4")
    film(out.parent / "in/b.mp4", shot(9))
    again(out)
    assert cells(out, "caption", "reason") == [("mine", "not_in_input"), ("", "")]
    video.rename(out.parent / "in/a.mp4")
    again(out)
    assert cells(out, "caption", "keep")[0] == ("mine", "true")


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"keep": "maybe"}, "row 2, has 'maybe'"), ({"end": "soon"}, "row 2, 'soon' is no time"), ({"end": "0"}, "row 2")],
)
def test_a_cell_that_cannot_be_read_is_named_and_the_table_left_alone(out, wrong, message):
    edit(out, 1, **wrong)
    before = (out / "clips.csv").read_bytes()
    with pytest.raises(RequestError, match=message):
        again(out)
    assert (out / "clips.csv").read_bytes() == before


def test_an_edited_table_is_kept_and_a_lost_record_costs_no_edit(out):
    edit(out, 0, caption="mine")
    saved = (out / "clips.csv").read_bytes()
    (out / "_fvflow/curation.json").write_text("{")
    assert again(out).decoded == 0
    assert cells(out, "caption")[0] == ("mine",)
    assert [path.read_bytes() for path in (out / "_fvflow/edited").iterdir()] == [saved]
    (out / "_fvflow/curation.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(RequestError, match="Upgrade"):
        again(out)


@pytest.mark.parametrize(
    "text", ["=1+1", "+a", "-a cat", "@SUM(A1)", "\t=1", "007", "1/2", "1e5", "3 March", "TRUE", "'=1"]
)
def test_text_that_a_spreadsheet_would_convert_is_guarded(text):
    assert escape_cell(text) == f"'{text}"


@given(st.text("'=1a é\t"))
def test_any_text_comes_back_as_it_was(text):
    assert unescape_cell(escape_cell(text)) == text


def test_ordinary_text_and_another_tables_apostrophe_are_left_alone(tmp_path):
    assert [escape_cell(each) for each in ("2 cats", "'tis a cat", "猫")] == ["2 cats", "'tis a cat", "猫"]
    film(tmp_path / "a.mp4", shot(1))
    Path(tmp_path / "t.csv").write_text("path,caption\na.mp4,'90\n")
    assert screened(tmp_path / "t.csv", tmp_path / "data", **SIZE).screened.samples[0].caption == "'90"
