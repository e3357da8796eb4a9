"""Tests the input layouts of public datasets and other trainers, and the reporting of unused files."""

import io
import json
import shutil

import pyarrow as pa
import pytest
from PIL import Image

from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import filesystem
from fastvideo_core.inputs.prompts.prompt_file import read_validation_file
from tests.core.inputs.inputs import parquet, read, tar, unused, write
from tests.support.datasets import forecast_of, screened
from tests.support.media import numbered, numbers_in
from tests.support.numbered_clips import clip, frames_of, shown, warnings_of

KITE_CAPTIONS = ("a kite",)
ONE_ROW_CSV = "file_name,text\na.mp4,a kite"


def arrow_bytes(rows):
    stream = io.BytesIO()
    one_row_input = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(stream, one_row_input.schema) as writer:
        writer.write_table(one_row_input)
    return stream.getvalue()


def embedded_clip_rows(data=b"A", caption="a kite"):
    return [{"video": {"bytes": data, "path": "a.mp4"}, "text": caption}]


def one_row_input(**row):
    """Return the files of an input with one clip and a JSON table of this one row."""
    return {"metadata.json": json.dumps([row]), "videos/a.mp4": b"A"}


# Each holds one clip, whose bytes are A, with the caption "a kite".
INPUTS = {
    "file_path": (one_row_input(file_path="videos/a.mp4", text="a kite"), "videos/a.mp4"),
    "file": (one_row_input(file="videos/a.mp4", text="a kite"), "videos/a.mp4"),
    "the only column of media": (one_row_input(footage="videos/a.mp4", text="a kite"), "videos/a.mp4"),
    "a bare name beside the whole path": (
        one_row_input(filename="x.mp4", file_path="videos/a.mp4", text="a kite"),
        "videos/a.mp4",
    ),
    "the only column of captions": (one_row_input(path="videos/a.mp4", dense_caption="a kite"), "videos/a.mp4"),
    "a first frame": (
        one_row_input(path="videos/a.mp4", image_path="a.png", text="a kite") | {"a.png": b"P"},
        "videos/a.mp4",
    ),
    "ids": ({"t.csv": "video,caption\n1053,a kite", "1053.mp4": b"A"}, "1053.mp4"),
    "WebVid": ({"t.csv": "videoid,name,contentUrl\n7,a kite,https://a.example/7.mp4", "01/7.mp4": b"A"}, "01/7.mp4"),
    "numbers as ids": ({"t.parquet": parquet([{"video_id": 0, "text": "a kite"}]), "0.MOV": b"A"}, "0.MOV"),
    "clips in a subfolder": ({"metadata.csv": ONE_ROW_CSV, "train/a.mp4": b"A"}, "train/a.mp4"),
    "captions.json beside a tar": (
        {"captions.json": '{"a.mp4": ["a kite"]}', "c.tar": tar({"a.mp4": b"A"})},
        "c.tar/a.mp4",
    ),
    "a table beside a tar": ({"list.csv": ONE_ROW_CSV, "c.tar": tar({"part/a.mp4": b"A"})}, "c.tar/part/a.mp4"),
    "Hub parquet": (
        {"data/train-00000-of-00001.parquet": parquet(embedded_clip_rows()), "README.md": ""},
        "data/train-00000-of-00001.parquet/a.mp4",
    ),
    "bare bytes": ({"t.parquet": parquet([{"video": b"A", "text": "a kite"}])}, "t.parquet/0"),
    "a feature without bytes": ({"t.parquet": parquet(embedded_clip_rows(None)), "a.mp4": b"A"}, "a.mp4"),
    "save_to_disk": (
        {"data-00000-of-00001.arrow": arrow_bytes(embedded_clip_rows()), "state.json": "{}", "dataset_info.json": "{}"},
        "data-00000-of-00001.arrow/a.mp4",
    ),
    "kohya's suffix": ({"a.mp4": b"A", "a.caption": "a kite"}, "a.mp4"),
    "a caption beside other JSON": ({"a.mp4": b"A", "a.json": '{"fps": 16}', "a.caption": "a kite"}, "a.mp4"),
    "Cosmos": ({"videos/x/a.mp4": b"A", "metas/x/a.txt": "a kite"}, "videos/x/a.mp4"),
    "captions in a subfolder": ({"a.mp4": b"A", "captions/a.txt": "a kite"}, "a.mp4"),
    "dotted fields": ({"s.tar": tar({"1.video.mp4": b"A", "1.caption.txt": b"a kite"})}, "s.tar/1.video.mp4"),
    "a dotted caption": ({"1.mp4": b"A", "1.json": "{}", "1.text.txt": "a kite"}, "1.mp4"),
    "a thumbnail": ({"a.mp4": b"A", "a.webp": b"P", "a.txt": "a kite"}, "a.mp4"),
    "an unknown suffix": ({"a.xyz": b"A", "a.npz": b"", "a.txt": "a kite"}, "a.xyz"),
    "pandas' columns": ({"t.json": '{"path": {"0": "a.mp4"}, "text": {"0": "a kite"}}', "a.mp4": b"A"}, "a.mp4"),
    "pandas' index": ({"t.json": '{"0": {"path": "a.mp4", "text": "a kite"}}', "a.mp4": b"A"}, "a.mp4"),
    "pandas' split": (
        {"t.json": '{"columns": ["path", "text"], "data": [["a.mp4", "a kite"]]}', "a.mp4": b"A"},
        "a.mp4",
    ),
    "columns of lists": ({"t.json": '{"path": ["a.mp4"], "text": ["a kite"]}', "a.mp4": b"A"}, "a.mp4"),
    "a caption with its model": (
        one_row_input(path="videos/a.mp4", caption={"text": "a kite", "model": "m"}),
        "videos/a.mp4",
    ),
    "a last comma": ({"t.json": '[{"path": "a.mp4", "text": "a kite",},\n]', "a.mp4": b"A"}, "a.mp4"),
}


@pytest.mark.parametrize("place", ["disk", "zip", pytest.param("s3", marks=[pytest.mark.s3, pytest.mark.slow])])
@pytest.mark.parametrize("layout", INPUTS)
def test_each_public_layout_yields_its_single_clip(tmp_path, request, layout, place):
    files, name = INPUTS[layout]
    root = str(write(tmp_path / "set", files))
    if place == "s3":
        fs, path = filesystem(root := request.getfixturevalue("bucket"))
        fs.put(f"{tmp_path}/set/", path, recursive=True)
    elif place == "zip":
        root = shutil.make_archive(str(tmp_path / "packed"), place, tmp_path, "set")
    assert read(root) == [(name, KITE_CAPTIONS, b"A")]


@pytest.mark.parametrize(
    "cell", ["['a kite' \"it's red\"]", "['a kite'\n \"it's red\"]", "array(['a kite', \"it's red\"], dtype=object)"]
)
def test_printed_numpy_array_is_split_into_captions(tmp_path, cell):
    write(tmp_path, one_row_input(path="videos/a.mp4", caption=cell))
    assert read(tmp_path)[0][1] == ("a kite", "it's red")


@pytest.mark.parametrize("printed", [False, True])
def test_dotted_caption_column_selects_a_nested_field(tmp_path, printed):
    lengths = {"short": "a kite", "Long": "a red kite"}
    write(tmp_path, one_row_input(path="videos/a.mp4", caption=str(lengths) if printed else lengths))
    assert read(tmp_path, caption_column="caption.long")[0][1] == ("a red kite",)
    assert read(tmp_path)[0][1] == ((str(lengths),) if printed else ("a kite", "a red kite"))


def test_embedding_columns_do_not_count_against_the_table_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 1000)
    row = {"path": "a.mp4", "text": "a kite"} | dict.fromkeys(["video_features", "caption_vector"], [0.5] * 1000)
    assert read(write(tmp_path, {"t.parquet": parquet([row]), "a.mp4": b"A"})) == [("a.mp4", KITE_CAPTIONS, b"A")]


def test_trailing_comma_removal_leaves_json_strings_unchanged(tmp_path):
    write(tmp_path, {"v.json": '{"data": [{"caption": "a ,} b \\" ,] c",},]}'})
    assert [row.caption for row in read_validation_file(f"{tmp_path}/v.json", Cache())] == ['a ,} b " ,] c']


@pytest.mark.parametrize(
    ("files", "rivals"),
    [
        ({"t.csv": "video,caption\n7,x", "7.mp4": b"A", "7.mov": b"B"}, "7.mov or 7.mp4"),
        ({"metadata.csv": ONE_ROW_CSV, "left/a.mp4": b"A", "right/a.mp4": b"B"}, "left/a.mp4 or right/a.mp4"),
    ],
)
def test_row_matching_two_files_is_rejected_as_ambiguous_with_both_names(tmp_path, files, rivals):
    (verdict,) = screened(write(tmp_path, files), "/nowhere").screened.left_out
    assert verdict.reason == "ambiguous"
    assert rivals in verdict.detail


def test_clip_found_in_another_folder_gives_a_warning(tmp_path):
    assert "a.mp4: taken to be masks/a.mp4" in warnings_of(
        write(tmp_path, {"t.csv": ONE_ROW_CSV, "masks/a.mp4": clip()})
    )


def test_missing_clip_is_not_replaced_by_a_same_named_file_or_its_first_frame(tmp_path):
    rows = "path,image_path,text\na.mp4,,a\nb.mp4,b.png,b"
    write(tmp_path, {"t.csv": rows, "a.mp4": b"A", "masks/b.mp4": b"M", "b.png": b"P"})
    assert read(tmp_path) == [("a.mp4", ("a",), b"A"), ("b.mp4", ("b",), "missing")]


def test_sidecar_caption_is_matched_only_to_its_own_clip(tmp_path):
    names = "x.v1.mp4 x.v2.mp4 y.mp4 y.mask.mp4 1.video.mp4 1.depth.mp4 videos/z.mp4 depth/z.mp4".split()
    captions = {"x.v1.txt": "v1", "y.txt": "y", "1.caption.txt": "1", "metas/z.txt": "z"}
    write(tmp_path, dict.fromkeys(names, b"A") | captions)
    captioned = {name: own for name, own, _ in read(tmp_path) if own}
    assert captioned == {"x.v1.mp4": ("v1",), "y.mp4": ("y",), "1.video.mp4": ("1",), "videos/z.mp4": ("z",)}


def test_ambiguous_caption_columns_are_named_in_the_error(tmp_path):
    with pytest.raises(RequestError, match=r"short_caption or dense_caption\. Name it with --caption-column"):
        read(write(tmp_path, one_row_input(path="videos/a.mp4", short_caption="a", dense_caption="b")))


def test_rollout_treats_a_table_as_prompts_despite_a_file_path_column(tmp_path):
    write(tmp_path, one_row_input(file_path="videos/a.mp4", text="a kite"))
    assert forecast_of(tmp_path, "/nowhere", preprocess_task="ode_trajectory")["schema"] == "ode_trajectory_text_only"


SPLIT_INPUTS = {
    "folders": {
        f"{split}/{name}": content
        for split in ("train", "test")
        for name, content in (("a.mp4", b"A"), ("a.txt", split))
    },
    "videofolder": {
        f"{split}/{name}": content
        for split in ("train", "val")
        for name, content in (("a.mp4", b"A"), ("metadata.csv", f"file_name,text\na.mp4,{split}"))
    },
    "a folder beside the rest": {
        "a.mp4": b"A",
        "a.txt": "train",
        "Validation_set/a.mp4": b"A",
        "Validation_set/a.txt": "val",
    },
    "a column": {"a.mp4": b"A", "t.csv": "path,text,Split\na.mp4,train,TRAIN\na.mp4,test,test"},
    "tables": {"a.mp4": b"A", "set_train.csv": "path,text\na.mp4,train", "set_test.csv": "path,text\na.mp4,test"},
    "parquet": {
        f"data/{split}-00000-of-00001.parquet": parquet(embedded_clip_rows(caption=split))
        for split in ("train", "validation")
    },
    "tars": {f"{split}-000.tar": tar({"a.mp4": b"A", "a.txt": split.encode()}) for split in ("train", "test")},
}


@pytest.mark.parametrize("layout", SPLIT_INPUTS)
def test_only_the_train_split_is_read_by_default(tmp_path, layout):
    write(tmp_path, SPLIT_INPUTS[layout])
    assert [each[1] for each in read(tmp_path)] == [("train",)]
    assert list(unused(tmp_path)) == ["held_out"]
    assert len(read(tmp_path, splits="train,validation,test")) == len(read(tmp_path, splits="all")) == 2
    assert [each[1] == ("train",) for each in read(tmp_path, splits="validation,test")] == [False]


def test_held_out_split_is_read_when_named_directly_but_not_through_a_glob(tmp_path):
    write(tmp_path, SPLIT_INPUTS["tars"] | SPLIT_INPUTS["folders"])
    assert [each[1] for each in read([tmp_path / "test", tmp_path / "test-000.tar", tmp_path / "train"])] == [
        ("test",),
        ("test",),
        ("train",),
    ]
    assert [each[1] for each in read(tmp_path / "*.tar")] == [("train",)]


def test_name_that_merely_contains_a_split_word_is_not_a_split(tmp_path):
    clips = ["test.mp4", "val_kilmer/a.mp4", "crash test/a.mp4", "dev/a.mp4"]
    write(tmp_path, dict.fromkeys(clips, b"A") | {name.replace("mp4", "txt"): "x" for name in clips})
    assert len(read(tmp_path)) == 4


def test_plan_accounts_for_every_input_file(tmp_path):
    files = {
        "a.mp4": clip(),
        "a.jpg": b"P",
        "a.txt": "a",
        "gone.txt": "g",
        "notes.odt": b"?",
        "README.md": "",
        "c.jxl": b"\xff\x0a",
        "c.txt": "c",
    }
    plan = forecast_of(write(tmp_path / "sidecars", files), tmp_path / "out")
    assert plan["unused_files"] == {"thumbnail": ["a.jpg"], "caption": ["gone.txt"], "unknown": ["notes.odt"]}
    assert plan["inputs"] == 2
    assert plan["rejections"] == {"unsupported": 1}
    assert set(plan["unused"].values()) == {1}
    assert [name in " ".join(plan["warnings"]) for name in ("a.jpg", "gone.txt", "notes.odt")] == [True] * 3


@pytest.mark.parametrize("given", ["", "metadata.csv"])
def test_unlisted_clips_are_reported_unless_another_input_lists_them(tmp_path, given):
    write(tmp_path, {"metadata.csv": ONE_ROW_CSV, "a.mp4": b"A", "b.mp4": b"B"})
    assert unused(tmp_path / given) == {"unlisted": ["b.mp4"]}
    write(tmp_path, {"more.csv": "path,text\nb.mp4,b"})
    assert unused([tmp_path / given, tmp_path / "more.csv"]) == {}


def test_validation_file_and_its_clips_are_not_reported_as_unused(tmp_path):
    write(
        tmp_path,
        {
            "metadata.csv": ONE_ROW_CSV,
            "a.mp4": clip(),
            "b.mp4": clip(),
            "v.json": '[{"text": "b", "video_path": "b.mp4"}]',
        },
    )
    assert warnings_of(tmp_path, validation_dataset_file=tmp_path / "v.json") == ""


def frame_files(folder, pattern="{}.png", count=12):
    """Return the PNG files of a folder of numbered frames, by path."""

    def png(frame):
        Image.fromarray(frame).save(stream := io.BytesIO(), "PNG")
        return stream.getvalue()

    return {f"{folder}/{pattern.format(number)}": png(frame) for number, frame in enumerate(numbered(count))}


FRAME_FOLDER_INPUTS = {
    "a table": frame_files("kite") | {"metadata.jsonl": '{"video_path": "kite/", "caption": "a kite"}'},
    "a caption beside it": frame_files("kite", "frame_{:04d}.png") | {"kite.txt": "a kite", "kite/cover.jpg": b""},
    "a caption within it": frame_files("kite") | {"kite/caption.txt": "a kite"},
}


@pytest.mark.parametrize("place", ["disk", "tar", "zip", pytest.param("s3", marks=[pytest.mark.s3, pytest.mark.slow])])
@pytest.mark.parametrize("layout", FRAME_FOLDER_INPUTS)
def test_frame_folder_is_read_as_one_video_in_numeric_order(tmp_path, request, decoders, layout, place):
    root = str(write(tmp_path / "set", FRAME_FOLDER_INPUTS[layout] | {"README.md": ""}))
    if place == "s3":
        fs, path = filesystem(root := request.getfixturevalue("bucket"))
        fs.put(f"{tmp_path}/set/", path, recursive=True)
    elif place != "disk":
        root = shutil.make_archive(str(tmp_path / "packed"), place, tmp_path, "set")
    (sample,) = screened(root, "/nowhere", train_fps=24, num_frames=5, clips_per_video=2).screened.samples[1:]
    assert sample.file_name == "kite"
    assert sample.caption == "a kite"
    assert numbers_in(frames_of(decoders, sample)) == [5, 6, 7, 8, 9]


def test_frame_folder_accepts_a_range_but_not_two_numbered_series(tmp_path, decoders):
    files = frame_files("kite") | frame_files("both") | frame_files("both", "{}_mask.png")
    write(tmp_path, files | {"t.csv": "video,start_frame,text\nkite,3,a kite\nboth,,x"})
    assert shown(decoders, tmp_path) == [("kite", "a kite", 3), ("both", "ambiguous")]


CLIPS = {"clips/a.mp4": b"A", "clips/a.txt": "a kite"}
# For each trainer: its dataset config, any extra files, and the expected caption.
TRAINER_CONFIGS = {
    "musubi": (
        '[general]\ncaption_extension = ".desc"\n[[datasets]]\nvideo_directory = "clips"',
        {"clips/a.desc": "its own", "clips/b.png": b"B"},
        "its own",
    ),
    "musubi's list": (
        '[[datasets]]\nvideo_jsonl_file = "lists/l.jsonl"',
        {"lists/l.jsonl": '{"video_path": "clips/a.mp4", "caption": "listed"}'},
        "listed",
    ),
    "diffusion-pipe": (
        "resolutions = [512]\n[[directory]]\npath = 'clips'\ncaption_prefix = 'ohwx, '",
        {},
        "ohwx, a kite",
    ),
    "diffusion-pipe's captions": (
        "[[directory]]\npath = './clips/'",
        {"clips/captions.json": '{"a.mp4": ["listed"]}'},
        "listed",
    ),
    "finetrainers": (
        '{"datasets": [{"data_root": "clips", "dataset_type": "video", "id_token": "TOK"}]}',
        {},
        "TOK a kite",
    ),
}


@pytest.mark.parametrize("trainer", TRAINER_CONFIGS)
def test_dataset_config_of_another_trainer_is_accepted_as_input(tmp_path, trainer):
    config, extra_files, caption = TRAINER_CONFIGS[trainer]
    name = "d.json" if config.startswith("{") else "d.toml"
    assert read(write(tmp_path, CLIPS | extra_files | {name: config}) / name) == [("clips/a.mp4", (caption,), b"A")]


def test_kohya_subset_paths_resolve_against_the_working_directory(tmp_path, monkeypatch):
    config = """[[datasets]]
        resolution = 512
        [[datasets.subsets]]
        image_dir = 'dog'
        class_tokens = 'sks dog'
        [[datasets.subsets]]
        image_dir = 'cat'
        metadata_file = 'cat.json'
        caption_suffix = 'at home'
    """
    files = {
        "dog/1.png": b"1",
        "dog/2.png": b"2",
        "dog/2.caption": "two",
        "cat/3.png": b"3",
        "cat.json": '{"3": {"caption": "three"}}',
    }
    monkeypatch.chdir(write(tmp_path, files | {"configs/d.toml": config}))
    expected = [
        ("../cat/3.png", ("three at home",), b"3"),
        ("../dog/1.png", ("sks dog",), b"1"),
        ("../dog/2.png", ("two",), b"2"),
    ]
    assert read("configs/d.toml") == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.toml", "epochs = 10", "is a config, but no dataset file"),
        ("d.yaml", "job: extension", "is a config, but no dataset file"),
        ("d.toml", '[[datasets]]\nvideo_directory = "C:\\Users\\x"', "not valid TOML"),
        ("d.toml", '[[datasets]]\nvideo_directory = "gone"', "names gone"),
        ("d.json", '{"datasets": [{"data_root": "owner/name"}]}', "hf://datasets/owner/name"),
    ],
)
def test_invalid_config_is_rejected_and_not_read_as_prompts(tmp_path, name, content, message):
    with pytest.raises(RequestError, match=message):
        screened(write(tmp_path, {name: content}) / name, "/nowhere", preprocess_task="text_only")
