"""Tests that the user's edits to clips.csv survive later curation runs and reach preprocessing."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastvideo_core import open_dataset
from fastvideo_core.curation.scan import Scan
from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.tables.columns import escape_cell, unescape_cell
from tests.support.datasets import build, screened
from tests.support.footage import curate, edit, film, ranges_of, rows_of, save, shot

SIZE = {"max_height": 32, "max_width": 48}


@pytest.fixture
def out(tmp_path):
    """Curate one video of three shots, the last too short to keep, and return the output folder."""
    film(tmp_path / "in/a.mp4", shot(1), shot(2), shot(3, 10))
    (tmp_path / "in/a.txt").write_text("café 猫")
    curate(tmp_path / "in", tmp_path / "out")
    return tmp_path / "out"


def curate_again(out, **options):
    return curate(out.with_name("in"), out, **options)


def cells(out, *names):
    """Return the named columns of each row of the clip table."""
    return [tuple(row[name] for name in names) for row in rows_of(out)]


def test_edits_survive_reruns_and_a_video_rename_and_reach_the_dataset(out):
    edit(out, 0, caption="=mine", end="1.25", notes="check this")
    edit(out, 1, keep="FALSE")
    edit(out, 2, keep="TRUE", crop="48x32+0+0")
    expected = [
        ("'=mine", "true", "1.250", "check this"),
        ("café 猫", "false", "3.000", ""),
        ("café 猫", "true", "3.625", ""),
    ]

    # The edits survive runs with other thresholds.
    for options in ({}, {"min_seconds": 0}, {"max_seconds": 1}, {"min_seconds": 1.2}):
        assert curate_again(out, **options).decoded == 0
        assert cells(out, "caption", "keep", "end", "notes") == expected

    # The edits survive renaming the video.
    for suffix in ("mp4", "txt"):
        (out.parent / f"in/a.{suffix}").rename(out.parent / f"in/b.{suffix}")
    assert curate_again(out).decoded == 0
    assert cells(out, "caption", "keep", "end", "notes") == expected

    # Preprocessing uses the edited table.
    summary = build(out / "clips.csv", out.with_name("data"), **SIZE)
    assert summary["rows"] == 2
    assert summary["unused"] == {"not_kept": 1}
    assert sorted(row["caption"] for row in open_dataset(str(out.with_name("data")))) == ["=mine", "café 猫"]


@pytest.mark.parametrize(("encoding", "delimiter"), [("cp1252", ";"), ("utf-16", "\t"), ("utf-8-sig", ",")])
def test_resaving_the_table_in_a_spreadsheet_format_is_not_an_edit(out, encoding, delimiter):
    edit(out, 0, caption="我的")
    curate_again(out)
    before = (out / "clips.csv").read_bytes()

    # Save as a German spreadsheet would, with decimal commas and WAHR/FALSCH, and reverse the rows and columns.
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
    usable = 0 if encoding == "cp1252" else 2  # cp1252 turns both captions' Chinese into "?" until the next run
    assert len(screened(out / "clips.csv", out.with_name("data"), **SIZE).screened.samples) == usable

    # The only edit is the earlier caption, and the run restores the table byte for byte.
    assert curate_again(out).edited == 1
    assert (out / "clips.csv").read_bytes() == before


def test_saving_a_stale_copy_of_the_table_applies_only_its_edits(out):
    opened = rows_of(out)
    film(out.parent / "in/new.mp4", shot(9))
    curate_again(out, min_seconds=0)
    opened[0]["caption"] = "mine"
    save(out, opened)
    assert curate_again(out, min_seconds=0).edited == 1
    assert cells(out, "keep") == [("true",)] * 4


def test_deleting_a_row_copying_a_row_and_undoing_an_edit(out):
    rows = rows_of(out)

    # Delete the second row, and add a copy of the first with another start.
    save(out, [rows[0], rows[0] | {"start": "0.25", "keep": "1"}, rows[2]])
    assert "1 rows that you deleted" in curate_again(out).warnings[0]
    assert cells(out, "start", "edited") == [("0.000", ""), ("0.250", "range"), ("1.500", "keep"), ("3.000", "")]
    assert cells(out, "keep")[1:3] == [("true",), ("false",)]

    # Clearing the `edited` cell undoes the deletion.
    edit(out, 2, edited="")
    curate_again(out)
    assert cells(out, "keep", "edited")[2] == ("true", "")


def test_edits_are_detected_in_a_table_without_the_bookkeeping_columns(out):
    rows = [{name: row[name] for name in ("file_name", "start", "end", "caption", "keep")} for row in rows_of(out)]
    rows[1]["caption"] = "mine"

    # The same caption in another Unicode normal form is not an edit.
    rows[0]["caption"] = "cafe\u0301 猫"
    save(out, [*rows, {"file_name": "Total", "start": "4.5", "end": "8"}])
    curate_again(out)
    assert cells(out, "edited")[:3] == [("",), ("caption",), ("",)]
    assert ranges_of(out)[:3] == [(0, 24), (24, 48), (48, 58)]
    assert cells(out, "reason")[3] == ("not_in_input",)


def test_kept_seconds_are_summed_without_scores_and_skip_rows_with_a_blank_end(out):
    assert curate_again(out, stages="cuts").kept_seconds == 3
    edit(out, 1, end="")
    assert curate_again(out).kept_seconds == 1.5


@pytest.mark.parametrize("end", ["", "600"])
def test_row_with_a_blank_or_too_late_end_still_marks_its_copy_as_a_duplicate(tmp_path, end):
    film(tmp_path / "in/a.mp4", shot(1, 48))
    film(tmp_path / "in/b.mp4", shot(1, 48)[8:40])
    curate(tmp_path / "in", out := tmp_path / "out")
    edit(out, 0, end=end)
    curate_again(out)
    assert cells(out, "keep", "reason") == [("true", ""), ("false", "duplicate")]


def test_edited_row_is_preserved_while_its_video_is_missing(out):
    edit(out, 0, caption="mine")
    video = (out.parent / "in/a.mp4").rename(out.parent / "a.mp4")
    film(out.parent / "in/b.mp4", shot(9))
    curate_again(out)
    assert cells(out, "caption", "reason") == [("mine", "not_in_input"), ("", "")]
    video.rename(out.parent / "in/a.mp4")
    curate_again(out)
    assert cells(out, "caption", "keep")[0] == ("mine", "true")


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"keep": "maybe"}, "row 2, has 'maybe'"), ({"end": "soon"}, "row 2, 'soon' is no time"), ({"end": "0"}, "row 2")],
)
def test_invalid_cell_is_reported_by_row_and_the_table_is_not_modified(out, wrong, message):
    edit(out, 1, **wrong)
    before = (out / "clips.csv").read_bytes()
    with pytest.raises(RequestError, match=message):
        curate_again(out)
    assert (out / "clips.csv").read_bytes() == before


def test_edits_survive_a_corrupt_curation_record(out):
    edit(out, 0, caption="mine")
    saved = (out / "clips.csv").read_bytes()
    (out / "_fvflow/curation.json").write_text("{")
    assert curate_again(out).decoded == 0
    assert cells(out, "caption")[0] == ("mine",)

    # The edited table was also backed up.
    assert [path.read_bytes() for path in (out / "_fvflow/edited").iterdir()] == [saved]

    # A record from a newer release is refused, and not treated as corrupt.
    (out / "_fvflow/curation.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(RequestError, match="Upgrade"):
        curate_again(out)


@pytest.mark.parametrize(
    "text", ["=1+1", "+a", "-a cat", "@SUM(A1)", "\t=1", "007", "1/2", "1e5", "3 March", "TRUE", "'=1"]
)
def test_text_that_a_spreadsheet_would_convert_is_escaped(text):
    assert escape_cell(text) == f"'{text}"


@given(st.text("'=1a é\t"))
def test_cell_escaping_round_trips_any_text(text):
    assert unescape_cell(escape_cell(text)) == text


def test_ordinary_text_is_not_escaped():
    assert [escape_cell(each) for each in ("2 cats", "'tis a cat", "猫")] == ["2 cats", "'tis a cat", "猫"]


def test_leading_apostrophe_is_kept_in_a_table_that_curation_did_not_write(tmp_path):
    film(tmp_path / "a.mp4", shot(1))
    Path(tmp_path / "t.csv").write_text("path,caption\na.mp4,'90\n")
    assert screened(tmp_path / "t.csv", tmp_path / "data", **SIZE).screened.samples[0].caption == "'90"


def test_scan_is_read_once_for_all_edited_ranges_of_a_video(out, monkeypatch):
    edit(out, 0, end="1.25")
    edit(out, 1, end="2.75")
    reads = []
    read_scan = Scan.from_bytes
    monkeypatch.setattr(Scan, "from_bytes", lambda data: reads.append(data) or read_scan(data))
    curate_again(out)
    assert len(reads) == 2  # one finds the shots, and one measures the edits
