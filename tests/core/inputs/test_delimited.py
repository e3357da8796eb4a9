"""Tests reading CSV and similar tables, whatever their delimiter, quoting and encoding."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastvideo_core.files.text import decode_text
from fastvideo_core.inputs.tables.columns import captions_in
from fastvideo_core.inputs.tables.formats import read_delimited

CAPTIONS = st.text("ab é猫,;\t|\"'\n#=\u2028", min_size=1, max_size=12).map(str.strip).filter(bool)


@given(
    captions=st.lists(CAPTIONS, min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    header=st.sampled_from([["file_name", "caption"], ["File Name", " CAPTION "]]),
    titles=st.sampled_from([[], [["My clips"], []], [["caption"]]]),
    padding=st.integers(0, 2),
    empty_rows=st.booleans(),
)
def test_table_round_trips_in_any_csv_dialect_and_encoding(
    captions, delimiter, quoting, line_end, encoding, header, titles, padding, empty_rows
):
    rows = [[f"{number}.mp4", caption] for number, caption in enumerate(captions)]
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=delimiter, quoting=quoting, lineterminator=line_end)
    for row in (*titles, header, *rows):
        writer.writerows([row + [""] * padding] + [["", ""]] * empty_rows)
    read = read_delimited(decode_text(stream.getvalue().encode(encoding), "t.csv"), "t.csv", ("file_name", "caption"))
    assert [[row["file_name"], row["caption"]] for row in read] == rows


@pytest.mark.parametrize(
    ("text", "caption"),
    [
        ("sep=;\npath;text\na.mp4;one, two", "one, two"),
        ('path, text\na.mp4, "one, two" ', "one, two"),
        ('path\ttext\na.mp4\t"Stop", he says', '"Stop", he says'),
        ("```csv\npath,text\na.mp4,one\n```", "one"),
        ('path,text\na.mp4,a 5" disc', 'a 5" disc'),
        (",path,text\n0,a.mp4,NA\n,path,text\n", "NA"),
    ],
)
def test_irregular_and_concatenated_tables_are_parsed(text, caption):
    assert [(row["path"], row["text"]) for row in read_delimited(text, "t.csv", ("path", "text"))] == [
        ("a.mp4", caption)
    ]


def test_printed_python_list_is_split_into_captions():
    assert captions_in("['one', \"it's two\"]", "t.csv") == ("one", "it's two")


def test_caption_with_brackets_is_not_parsed_as_a_list():
    assert captions_in("['50s style] a diner [colour]", "t.csv") == ("['50s style] a diner [colour]",)
