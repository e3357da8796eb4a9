import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.sources.validation_file import read_validation_file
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
def test_each_format_gives_the_same_rows(folder, name):
    FORMATS[name](folder / name)
    rows = read_validation_file(str(folder / name), Cache())
    read = [(row.caption, row.video_path and row.video_path.file.url, row.height) for row in rows]
    assert read == [("one", str(folder / "v/a.mp4"), 64), ("two", None, None)]


def test_a_url_keeps_its_signature_out_of_the_name(folder):
    with serve(folder) as server:
        (folder / "t.json").write_text(
            json.dumps([{"caption": "one", "image_path": f"{server.url}/v/a.mp4?sig=secret"}])
        )
        (row,) = read_validation_file(str(folder / "t.json"), Cache())
    assert (row.image_path.file_name, row.image_path.file.size) == (f"{server.url}/v/a.mp4", 1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image_path": "v/a.mp4"}, "both an image_path and a video_path"),
        ({"video_path": "gone.mp4"}, "gone.mp4 does not exist"),
        ({"caption": " "}, "no caption"),
        ({"height": "1,024"}, "height is '1,024'"),
    ],
)
def test_a_faulty_row_is_named(folder, row, message):
    (folder / "t.json").write_text(json.dumps([ROWS[1], ROWS[0] | row]))
    with pytest.raises(RequestError, match=f"row 2.*{message}"):
        read_validation_file(str(folder / "t.json"), Cache())
