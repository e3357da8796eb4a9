"""Tests reading the built-in input layouts from disk, archives and S3."""

import json
import shutil
import unicodedata

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import filesystem
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.settings import SourceSettings
from tests.core.inputs.inputs import parquet, read, tar, write

CLIPS = {"videos/a.mp4": b"A", "videos/b.png": b"B"}
EXPECTED = [("videos/a.mp4", ("a café",), b"A"), ("videos/b.png", ("b, too",), b"B")]
PAIRS = [(name, captions[0]) for name, captions, _ in EXPECTED]
FASTVIDEO_ANNOTATIONS = json.dumps([{"path": name[7:], "cap": [caption], "duration": 99} for name, caption in PAIRS])


def table_rows(path, caption):
    """Return the two samples as rows, with the given names for the path and caption columns."""
    return [{path: name, caption: text, "score": 1} for name, text in PAIRS]


# For each layout: the files to write beside the clips, and the path to give as input ("" for the folder).
LAYOUTS = {
    "sidecar": ({"videos/a.txt": "a café\n", "videos/b.TXT": "b, too"}, ""),
    "sidecar with a description": (
        {"videos/a.txt": "a café", "videos/b.txt": "b, too", "metadata.json": '{"version": 1}'},
        "",
    ),
    "videofolder": ({"metadata.csv": 'file_name,text\nvideos/a.mp4,a café\nvideos/b.png,"b, too"\n'}, ""),
    "videofolder split": ({"videos/metadata.csv": 'file_name,text\na.mp4,a café\nb.png,"b, too"\n'}, ""),
    "tsv": ({"t.tsv": "video\tprompt\nvideos/a.mp4\ta café\nvideos/b.png\tb, too\n"}, "t.tsv"),
    "excel unicode text": (
        {"t.txt": "Video\tPrompt\r\nvideos\\a.mp4\ta café\r\nvideos\\b.png\tb, too".encode("utf-16")},
        "t.txt",
    ),
    "json": ({"t.json": json.dumps(table_rows("path", "cap"), indent=2)}, "t.json"),
    "json under a key": ({"t.json": json.dumps({"version": 1, "data": table_rows("video", "caption")})}, ""),
    "musubi": (
        {
            "t.jsonl": '{"video_path":"videos/a.mp4","caption":"a café"}\n\n'
            '{"image_path":"./videos/b.png","caption":"b, too"}'
        },
        "t.jsonl",
    ),
    "parquet": ({"metadata.parquet": parquet(table_rows("file_name", "caption"))}, ""),
    "merge.txt": ({"list.txt": "videos,notes/v.json\r\n", "notes/v.json": FASTVIDEO_ANNOTATIONS}, "list.txt"),
    "fastvideo folder": ({"videos2caption.json": FASTVIDEO_ANNOTATIONS}, ""),
    "paired lists": ({"videos.txt": "videos/a.mp4\nvideos/b.png\n\n", "prompt.txt": "a café\nb, too"}, ""),
    "captions.json": ({"captions.json": json.dumps({name: [caption] for name, caption in PAIRS})}, ""),
}


@pytest.mark.parametrize("place", ["disk", "zip", "gztar", "tar", pytest.param("s3", marks=pytest.mark.s3)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_samples_from_disk_archives_and_s3(tmp_path, request, layout, place):
    files, entry_point = LAYOUTS[layout]
    root = str(write(tmp_path / "set", CLIPS | files))
    if place == "s3":
        fs, path = filesystem(root := request.getfixturevalue("bucket"))
        fs.put(f"{tmp_path}/set/", path, recursive=True)
    elif place != "disk":
        if entry_point.endswith(".txt"):
            (tmp_path / "set" / entry_point).rename(
                tmp_path / "set" / ("merge.txt" if layout == "merge.txt" else "t.tsv")
            )
        root = shutil.make_archive(str(tmp_path / "packed"), place, tmp_path, "set")
        entry_point = ""
    assert read(f"{root}/{entry_point}") == EXPECTED


def test_webdataset_members_are_read_without_extraction(tmp_path):
    shards = {
        "s-000.tar": tar({"k1.mp4": b"one", "k1.txt": b"first"}),
        "s-001.tar": tar({"k1.mp4": b"two", "k1.json": b'{"caption": "second"}'}),
    }
    expected = [("s-000.tar/k1.mp4", ("first",), b"one"), ("s-001.tar/k1.mp4", ("second",), b"two")]
    write(tmp_path, shards)
    assert read(tmp_path) == read(tmp_path / "s-{000..001}.tar") == read(tmp_path / "*.tar") == expected
    assert {entry.file.url for entry in read_entries(SourceSettings(input=tmp_path), Cache())} == {
        str(tmp_path / name) for name in shards
    }


def test_prompts_can_come_from_several_files_or_a_glob(tmp_path):
    write(tmp_path, {"a.txt": "one\r\n\r\n two, three \r\n", "b.txt": "one"})
    expected = [("a.txt", ("one",), None), ("a.txt", ("two, three",), None), ("b.txt", ("one",), None)]
    assert read(tmp_path / "*.txt") == read([tmp_path / "a.txt", tmp_path / "b.txt"]) == expected


def test_merge_txt_paths_resolve_against_the_working_directory(tmp_path, monkeypatch):
    write(tmp_path / "data", CLIPS | {"v.json": FASTVIDEO_ANNOTATIONS, "merge.txt": "data/videos,data/v.json"})
    monkeypatch.chdir(tmp_path)
    assert read("data/merge.txt") == EXPECTED


def test_flags_override_the_column_names_and_media_root(tmp_path):
    write(tmp_path, {"media/videos/a.mp4": b"A", "lists/t.csv": "Clip,caption,Long Text\nvideos/a.mp4,short,a café"})
    options = {"path_column": "clip", "caption_column": "Long Text", "media_root": tmp_path / "media"}
    assert read(tmp_path / "lists/t.csv", **options) == EXPECTED[:1]


def test_absolute_paths_in_a_table_become_relative_sample_names(tmp_path):
    write(tmp_path, CLIPS | {"t.csv": f"path,text\n{tmp_path}/videos/a.mp4,a café"})
    assert read(tmp_path / "t.csv") == EXPECTED[:1]


def test_table_paths_match_files_that_differ_in_case_or_unicode_form(tmp_path):
    on_disk = unicodedata.normalize("NFD", "Videos/Café.MP4")
    write(tmp_path, {on_disk: b"A", "t.csv": "path,text\nvideos/café.mp4,x"})
    assert read(tmp_path / "t.csv") == [(on_disk, ("x",), b"A")]


def test_os_metadata_files_and_our_own_output_are_ignored(tmp_path):
    clutter = ["._a.mp4", ".DS_Store", "Thumbs.db", "__MACOSX/a.mp4", "out/_fvflow/x", "out/trajectory_videos/v.mp4"]
    write(tmp_path, {"a.mp4": b"A", "a.txt": "a"} | dict.fromkeys(clutter, b"x"))
    assert read(tmp_path) == [("a.mp4", ("a",), b"A")]


def test_symlinked_folders_are_followed_and_dangling_links_are_reported(tmp_path):
    write(tmp_path, {"elsewhere/a.mp4": b"A", "elsewhere/a.txt": "a", "in/b.txt": "b"})
    for name, target in {"linked": "elsewhere", "loop": "in", "b.mp4": "gone.mp4"}.items():
        (tmp_path / "in" / name).symlink_to(tmp_path / target)
    assert read(tmp_path / "in") == [("b.mp4", ("b",), "missing"), ("linked/a.mp4", ("a",), b"A")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "cp1252"])
def test_caption_is_read_in_any_common_encoding(tmp_path, encoding):
    write(tmp_path, {"a.mp4": b"A", "a.txt": "café – “déjà vu”\r\nagain\r\n".encode(encoding)})
    assert read(tmp_path) == [("a.mp4", ("café – “déjà vu”\nagain",), b"A")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("кошка спит", "cp1251"), ("猫が寝る", "shift_jis"), ("小猫在睡觉", "gbk")],
)
def test_non_western_legacy_encoding_needs_an_explicit_charset(tmp_path, text, encoding):
    write(tmp_path, {"a.mp4": b"A", "a.txt": text.encode(encoding)})
    assert read(tmp_path) == [("a.mp4", (), "caption_unreadable")]
    assert read(tmp_path, charset=encoding) == [("a.mp4", (text,), b"A")]


@pytest.mark.parametrize(
    ("files", "entry_point", "message"),
    [
        ({"videos.txt": "a.mp4\nb.mp4", "prompts.txt": "one"}, "", "videos.txt has 2 lines and prompts.txt has 1"),
        ({"metadata.csv": "", "metadata.jsonl": ""}, "", "both metadata.csv and metadata.jsonl"),
        ({"t.csv": "path,text\na.mp4,one, two"}, "t.csv", "line 2 has 3 cells but the header has 2"),
        ({"t.csv": 'path,text\na.mp4,"one\nb.mp4,two'}, "t.csv", "line 2 opens a quoted value"),
        ({"t.csv": "a.mp4,one"}, "t.csv", "no header row"),
        ({"t.csv": "path,notes\na.mp4,one"}, "t.csv", "--caption-column"),
        ({"t.jsonl": '{"text": "a"}\n{"text": b}'}, "t.jsonl", "line 2, column 10"),
        ({"t.xlsx": b"PK"}, "t.xlsx", "CSV UTF-8"),
        ({"t.parquet": b"PAR1 cut"}, "t.parquet", "not a whole parquet"),
        ({"merge.txt": "videos,gone.json"}, "merge.txt", "gone.json"),
        ({"a.zip": b"PK cut short"}, "a.zip", "fetch it again"),
        ({"a.tar": tar({"a.mp4": bytes(9000)})[:5000]}, "a.tar", "fetch it again"),
        ({}, "nowhere", "does not exist"),
    ],
)
def test_ambiguous_or_damaged_input_error_names_the_cause(tmp_path, files, entry_point, message):
    with pytest.raises(RequestError, match=message):
        read(write(tmp_path, files) / entry_point)


@pytest.mark.parametrize(
    "captions", [{"a.mp4.txt": "a cat"}, {"a.txt.txt": "a cat"}, {"a.json": '{"fps": 3}', "a.caption": "a cat"}]
)
@pytest.mark.parametrize("given", ["", "a.mp4", "*.mp4"])
def test_clip_finds_the_same_caption_in_a_folder_alone_or_by_glob(tmp_path, captions, given):
    write(tmp_path, {"a.mp4": b"A"} | captions)
    assert read(tmp_path / given) == [("a.mp4", ("a cat",), b"A")]
