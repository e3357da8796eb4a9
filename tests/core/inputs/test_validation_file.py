"""Tests reading validation prompts and their options, in our formats and those of other trainers."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.inputs.prompts.prompt_file import read_validation_file
from tests.support.web import serve

ROWS = [
    {"caption": "one", "video_path": "v/a.mp4", "height": 64},
    {"caption": "two", "video_path": None, "height": None},
]


def write_arrow(path):
    table = pa.Table.from_pylist(ROWS)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


FORMATS = {
    "bare.json": lambda path: path.write_text(json.dumps(ROWS)),
    "data.json": lambda path: path.write_text(json.dumps({"data": ROWS}, indent=1)),
    "sheet.csv": lambda path: path.write_text("Caption;Video Path;Height\none;v\\a.mp4;6,40E+01\ntwo;;NaN\n"),
    "t.parquet": lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path),
    "t.arrow": write_arrow,
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "v").mkdir()
    (tmp_path / "v/a.mp4").write_bytes(b"A")
    return tmp_path


@pytest.mark.parametrize("name", FORMATS)
def test_every_file_format_gives_the_same_rows(folder, name):
    FORMATS[name](folder / name)
    rows = read_validation_file(str(folder / name), Cache())
    read = [(row.caption, row.video_path and row.video_path.file.url, row.height) for row in rows]
    assert read == [("one", str(folder / "v/a.mp4"), 64), ("two", None, None)]


def test_url_signature_is_excluded_from_the_file_name(folder):
    with serve(folder) as server:
        (folder / "t.json").write_text(
            json.dumps([{"caption": "one", "image_path": f"{server.url}/v/a.mp4?sig=secret"}])
        )
        (row,) = read_validation_file(str(folder / "t.json"), Cache())
    assert row.image_path.file_name == f"{server.url}/v/a.mp4"
    assert row.image_path.file.size == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image_path": "v/a.mp4"}, "both an image_path and a video_path"),
        ({"video_path": "gone.mp4"}, "gone.mp4 does not exist"),
        ({"caption": " "}, "no caption"),
        ({"height": "1,024"}, "height is '1,024'"),
    ],
)
def test_invalid_row_is_reported_with_its_number(folder, row, message):
    (folder / "t.json").write_text(json.dumps([ROWS[1], ROWS[0] | row]))
    with pytest.raises(RequestError, match=f"row 2.*{message}"):
        read_validation_file(str(folder / "t.json"), Cache())


def read(folder, name, text):
    """Write a validation file and read its rows."""
    (folder / name).write_text(text)
    return read_validation_file(str(folder / name), Cache())


FIELDS = {"width": 64, "height": 32, "num_frames": 9, "seed": 0, "num_inference_steps": 3, "guidance_scale": 4.5}
FIELDS |= {"flow_shift": 7, "negative_prompt": "a dog", "image_path": "v/a.mp4", "last_image_path": "v/a.mp4"}
MUSUBI_LINE = "a cat --w 64 --h 32 --f 9 --d 0 --s 3 --g 1.0 --l 4.5 --fs 7 --n a dog --i v/a.mp4 --ei v/a.mp4"
TRAINERS_FILES = {
    "musubi.txt": f"# prompt\n\n  # another --w 1\n{MUSUBI_LINE}\n",
    "musubi.json": json.dumps([MUSUBI_LINE]),
    "musubi.toml": """
        [prompt]
        width = 64
        height = 16
        sample_steps = 3
        negative_prompt = "a dog"
        [[prompt.subset]]
        prompt = "a cat"
        height = 32
        frame_count = 9
        seed = 0
        cfg_scale = 4.5
        discrete_flow_shift = 7.0
        image_path = "v/a.mp4"
        end_image_path = "v/a.mp4"
    """,
    "ai-toolkit.yaml": """
        sample:
          width: 64
          height: 32
          neg: a dog
          network_multiplier: 1
          samples:
            - prompt: a cat --seed 0 --cfg 4.5 --steps 3 --frames 9 --fs 7 --ctrl_img v/a.mp4 --ei v/a.mp4
    """,
    "fastvideo.json": json.dumps({"data": [{"caption": "a cat", "id": 1, "control_video_path": None} | FIELDS]}),
    "rows.jsonl": "# a comment\n" + json.dumps({"prompt": "a cat", "name": "x"} | FIELDS),
    "sheet.csv": f"caption,notes,{','.join(FIELDS)}\n# a comment\na cat,fine,{','.join(map(str, FIELDS.values()))}",
}


@pytest.mark.parametrize("name", TRAINERS_FILES)
def test_every_option_is_read_from_the_format_of_each_trainer(folder, name):
    (row,) = read(folder, name, TRAINERS_FILES[name])
    found = vars(row) | vars(row.options)
    found |= {"image_path": row.image_path.file_name, "last_image_path": row.last_image_path.file_name}
    assert row.caption == "a cat"
    assert {field: found[field] for field in FIELDS} == FIELDS


@pytest.mark.parametrize("prompt", ["a cat -- asleep -- on #3", "a well--known cat - no. 1", "text, and a logo"])
def test_dashes_and_hashes_inside_a_prompt_are_preserved(tmp_path, prompt):
    assert [row.caption for row in read(tmp_path, "p.txt", prompt)] == [prompt]


def test_large_seed_is_read_without_rounding(tmp_path):
    """The seed is 2**53 + 1, which a float cannot represent."""
    assert read(tmp_path, "p.txt", "a --d 9007199254740993")[0].seed == 9007199254740993


def test_blank_negative_prompt_cell_means_unset(tmp_path):
    assert read(tmp_path, "p.csv", "caption,negative_prompt\na,\n")[0].options.negative_prompt is None


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.txt", "# one\na --ar 16:9", "line 2 has the unknown option --ar"),
        ("p.txt", "a --cim mask.png", "has --cim, but a control has no mask"),
        ("p.txt", "a --m 0.5", "has --m, but a LoRA has one strength"),
        ("p.txt", "a --w wide", "--w is 'wide'"),
        ("p.txt", "a --w 32 --width 64", "both --w and --width"),
        ("p.txt", "a --g 6 --l 4", "Remove --g"),
        ("p.txt", "a --s 1000000", "past the limit"),
        ("p.csv", "caption,control_video_path\na,depth.mp4", "depth.mp4 does not exist"),
        ("p.csv", "caption,seed\na,1.23E+15", "with all its digits"),
        ("p.json", '[{"caption": "a", "action_path": "a.npy"}]', "unknown field 'action_path'"),
        ("p.json", '{"eta": 1, "data": [{"caption": "a"}]}', "unknown field 'eta'"),
    ],
)
def test_unsupported_or_invalid_option_is_rejected_by_name(tmp_path, name, text, message):
    with pytest.raises(RequestError, match=message):
        read(tmp_path, name, text)


def test_unknown_parquet_column_is_rejected(tmp_path):
    pq.write_table(pa.table({"caption": ["a"], "eta": [0.5]}), tmp_path / "p.parquet")
    with pytest.raises(RequestError, match="unknown field 'eta'"):
        read_validation_file(str(tmp_path / "p.parquet"), Cache())
