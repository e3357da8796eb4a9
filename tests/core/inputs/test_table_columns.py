"""Tests that each column of an input table is either interpreted correctly or rejected by name."""

import json

import pytest

from fastvideo_core.errors import RequestError
from tests.core.inputs.inputs import parquet, read, unused, write

CLIPS = {"a.mp4": "A", "b.mp4": "B"}
BOTH_SAMPLES = [("a.mp4", ("a kite",), b"A"), ("b.mp4", ("a boat",), b"B")]


def table_with_column(folder, column, first, second):
    """Write two clips and a table with one extra column, whose values are `first` and `second`."""
    rows = [
        {"path": "a.mp4", "caption": "a kite", column: first},
        {"path": "b.mp4", "caption": "a boat", column: second},
    ]
    return write(folder, CLIPS | {"t.parquet": parquet(rows)}) / "t.parquet"


@pytest.mark.parametrize("column", ["caption_by", "caption_style", "audio_caption", "system_prompt", "has_caption"])
def test_column_is_not_used_as_the_caption_just_because_its_name_has_a_caption_word(tmp_path, column):
    write(tmp_path, CLIPS | {"t.csv": f"path,{column}\na.mp4,input"})
    with pytest.raises(RequestError, match="has no caption column"):
        read(tmp_path / "t.csv")


def test_status_fields_of_a_nested_caption_are_not_captions(tmp_path):
    row = {"path": "a.mp4", "caption": {"long": "a kite", "status": "ok", "error": "none"}}
    assert read(write(tmp_path, CLIPS | {"t.json": json.dumps([row])}) / "t.json") == BOTH_SAMPLES[:1]


@pytest.mark.parametrize("total", ["Total,,12.5", ",Grand Total,12", "Summe:,2,", "合计,,", "Average,,6.25"])
def test_totals_row_is_skipped(tmp_path, total):
    write(tmp_path, CLIPS | {"t.csv": f"path,caption,score\na.mp4,a kite,5\nb.mp4,a boat,7.5\n{total}\n"})
    assert read(tmp_path / "t.csv") == BOTH_SAMPLES


def test_caption_starting_with_total_is_not_mistaken_for_a_totals_row(tmp_path):
    write(tmp_path, {"t.csv": "caption,score\nTotal eclipse,5\nTotal,5\n"})
    assert [captions for _, captions, _ in read(tmp_path / "t.csv")] == [("Total eclipse",)]


UNSUPPORTED_COLUMNS = [
    ("num_repeats", 1, 10),
    ("loss_weight", 1.0, 0.5),
    ("trigger_word", "ohwx", "ohwx"),
    ("flip", False, True),
    ("skip", "no", "yes"),
    ("enabled", True, False),
    ("is_valid", True, False),
    ("control_video", "depth.mp4", None),
    ("reference_audio", "voice.wav", None),
    ("mask_path", "a_mask.png", "b_mask.png"),
    ("start", "00:00:01:12", "00:00:02:00"),
    ("crop", "0,0,16,16", None),
]


@pytest.mark.parametrize(("column", "first", "second"), UNSUPPORTED_COLUMNS)
def test_unsupported_column_that_would_affect_training_is_rejected_by_name(tmp_path, column, first, second):
    with pytest.raises(RequestError, match=rf"The column '{column}' of t\.parquet .* --ignore-columns {column}\."):
        read(table_with_column(tmp_path, column, first, second))


@pytest.mark.parametrize(("column", "first", "second"), UNSUPPORTED_COLUMNS)
def test_ignore_columns_makes_a_table_with_an_unsupported_column_readable(tmp_path, column, first, second):
    assert read(table_with_column(tmp_path, column, first, second), ignore_columns=column) == BOTH_SAMPLES


@pytest.mark.parametrize(
    ("column", "first", "second"),
    [
        ("num_repeats", 1, 1),
        ("skip", False, None),
        ("weather_condition", "rain", "sun"),
        ("start", "2024-05-01", "2024-05-02"),
        ("from", "camera 1", "camera 2"),
    ],
)
def test_column_with_neutral_or_descriptive_values_is_accepted(tmp_path, column, first, second):
    assert read(table_with_column(tmp_path, column, first, second)) == BOTH_SAMPLES


@pytest.mark.parametrize(("column", "first", "second"), [("is_test", False, True), ("is_train", 1, 0)])
def test_boolean_split_column_holds_rows_out(tmp_path, column, first, second):
    assert unused(table_with_column(tmp_path, column, first, second)) == {"held_out": ["b.mp4"]}


@pytest.mark.parametrize(
    "table",
    [
        {"captions.json": json.dumps({"a": "a kite", "b": ["a boat"]})},
        {"metadata.jsonl": '{"video": ["a.mp4"], "cap": "a kite"}\n{"video": [], "path": ["b.mp4"], "cap": "a boat"}'},
        {"metadata.csv": "video,text,keep\n['a.mp4'],a kite,[True]\n['b'],a boat,[True]"},
        {"t.parquet": parquet([{"videos": ["a.mp4"], "text": "a kite"}, {"videos": ["b.mp4"], "text": "a boat"}])},
    ],
    ids=["keyed by stem", "lists of one", "printed lists", "parquet"],
)
def test_clip_is_found_when_named_by_stem_or_by_a_one_item_list(tmp_path, table):
    assert read(write(tmp_path, CLIPS | table)) == BOTH_SAMPLES


def test_captions_can_be_keyed_by_a_relative_path_without_its_extension(tmp_path):
    write(tmp_path, {"day/take.1.mp4": "A", "captions.json": json.dumps({"day\\take.1": "a kite"})})
    assert read(tmp_path) == [("day/take.1.mp4", ("a kite",), b"A")]


def test_stem_shared_by_two_clips_is_ambiguous(tmp_path):
    write(tmp_path, {"a.mp4": "A", "a.mov": "B", "captions.json": '{"a": "a kite"}'})
    assert read(tmp_path) == [("a", ("a kite",), "ambiguous")]


def test_comment_in_a_prompt_file_is_skipped(tmp_path):
    write(tmp_path, {"p.txt": "# for the first run\na kite\n"})
    assert read(tmp_path / "p.txt") == [("p.txt", ("a kite",), None)]


def test_prompt_line_with_inline_options_is_rejected(tmp_path):
    write(tmp_path, {"p.txt": "a kite\na boat --w 64 --d 7\n"})
    with pytest.raises(RequestError, match=r"p\.txt, line 2 has options"):
        read(tmp_path / "p.txt")


def test_numbered_row_with_the_caption_max_is_not_mistaken_for_a_totals_row(tmp_path):
    write(tmp_path, {"001.mp4": "A", "t.csv": "path,caption\n001,Max\n"})
    assert read(tmp_path / "t.csv") == [("001.mp4", ("Max",), b"A")]


@pytest.mark.parametrize("column", ["llava_caption", "caption_qwen2_vl", "gpt4o_caption", "generated_caption"])
def test_sole_caption_column_can_be_named_after_its_captioning_model(tmp_path, column):
    write(tmp_path, CLIPS | {"t.csv": f"path,{column}\na.mp4,a kite\nb.mp4,a boat"})
    assert read(tmp_path / "t.csv") == BOTH_SAMPLES
