"""Tests the screening of corrupted captions, trigger placeholders and still images."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.listing import stat
from fastvideo_core.inputs.captions.destroyed import why_destroyed
from fastvideo_core.inputs.samples.selection import fill_trigger_placeholder
from tests.core.inputs.inputs import write
from tests.support.datasets import screened, verdicts_of
from tests.support.media import textured, window_of, write_sample

TEXT_ONLY = {"preprocess_task": "text_only"}


@pytest.mark.parametrize(
    "caption",
    [
        "一只猫在跑",
        "кот бежит",
        "猫",
        "ohwx, 一只猫",
        "ohwx, 女孩, 微笑, 室内",
        "a cat 在草地上 running",
        "a street in Łódź",
        "4K画质的一只猫在草地上跑",
    ],
)
def test_caption_reduced_to_question_marks_by_cp1252_is_detected(caption):
    assert "question marks" in why_destroyed(caption.encode("cp1252", "replace").decode("cp1252"))


@pytest.mark.parametrize(
    "caption",
    [
        "café".encode("cp1252").decode("utf-8", "replace"),
        "一只猫".encode().decode("latin-1"),
        "un été à Paris".encode().decode("cp1252"),
        "#NAME?",
        "ohwx, #REF!",
        "#WERT!",
        "Err:509",
        "########",
    ],
)
def test_mojibake_and_spreadsheet_errors_are_detected(caption):
    assert why_destroyed(caption)


@pytest.mark.parametrize(
    "caption",
    [
        "Who? What? Why?",
        "Really???",
        "What?! No way????",
        'a sign that says "???" in red',
        "Qu'est-ce que c'est ? Où ??",
        "这是什么??猫吗?",
        "a slide with https://a.example/watch?v=1",
        "a spreadsheet that shows #REF! in red",
        "#WOW!",
        "1girl, solo, ?, spoken question mark, smile",
        "1boy, confused, ??, ?, indoors",
        "ein „Fuß“ im Café, « l'été\xa0», IRMÃ”",
    ],
)
def test_valid_caption_with_unusual_punctuation_is_not_flagged(caption):
    assert why_destroyed(caption) is None


def test_corrupted_caption_is_rejected_despite_a_trigger_word_and_a_default_caption(tmp_path):
    write_sample(tmp_path / "in", "a.mp4", "?????")
    verdicts = verdicts_of(tmp_path / "in", tmp_path / "out", trigger_word="ohwx", default_caption="a video")
    assert verdicts["a.mp4"]["reason"] == "caption_destroyed"


def test_intact_caption_is_chosen_over_corrupted_alternatives(tmp_path):
    rows = [{"caption": [*("?" * length for length in range(2, 9)), f"kite {number}"]} for number in range(3)]
    screening = screened(write(tmp_path, {"t.json": json.dumps(rows)}) / "t.json", tmp_path / "out", **TEXT_ONLY)
    assert [sample.caption for sample in screening.screened.samples] == ["kite 0", "kite 1", "kite 2"]


@pytest.mark.parametrize("placeholder", ["[trigger]", "[Trigger Word]", "{trigger}", "{{trigger_word}}", "<TRIGGER>"])
def test_every_spelling_of_the_trigger_placeholder_is_replaced(placeholder):
    assert fill_trigger_placeholder(f"{placeholder} pulls a trigger", r"ohwx\1") == r"ohwx\1 pulls a trigger"


def test_trigger_placeholder_without_a_trigger_word_is_an_error(tmp_path):
    with pytest.raises(RequestError, match=r"\[trigger\].*--trigger-word"):
        screened(write(tmp_path, {"p.txt": "[trigger] waves"}) / "p.txt", tmp_path / "out", **TEXT_ONLY)


def test_row_with_several_clips_is_rejected_as_ambiguous(tmp_path):
    write_sample(tmp_path, "a.mp4", "")
    write(tmp_path, {"t.jsonl": '{"video": ["a.mp4", "b.mp4"], "caption": "a kite"}'})
    assert verdicts_of(tmp_path / "t.jsonl", tmp_path / "out")["a.mp4"]["reason"] == "ambiguous"


def image_bytes(format, pixels=None, **options):
    stream = io.BytesIO()
    Image.fromarray(textured(0)[0] if pixels is None else pixels).save(stream, format, **options)
    return stream.getvalue()


@pytest.mark.parametrize(("task", "reason"), [("i2v", "still"), ("t2v", "ok")])
def test_stills_and_single_frame_clips_are_rejected_for_i2v_but_not_t2v(tmp_path, task, reason):
    write_sample(tmp_path / "in", "video.mp4", "a")
    write_sample(tmp_path / "in", "short.mp4", "b", count=2)
    write(tmp_path / "in", {"photo.png": image_bytes("PNG"), "photo.txt": "c"})
    options = {"model_path": "tiny-i2v", "preprocess_task": task, "drop_short_ratio": 0}
    reasons = {name: line["reason"] for name, line in verdicts_of(tmp_path / "in", tmp_path / "out", **options).items()}
    assert reasons == {"video.mp4": "ok", "short.mp4": reason, "photo.png": reason}


@pytest.mark.parametrize(
    ("format", "options"), [("TIFF", {"big_tiff": True}), ("JPEG2000", {"no_jp2": True}), ("QOI", {}), ("TGA", {})]
)
def test_uncommon_image_formats_decode_exactly(tmp_path, decoders, format, options):
    frames = window_of(decoders, write(tmp_path, {"a": image_bytes(format, **options)}) / "a")
    assert np.array_equal(frames[0].permute(1, 2, 0), textured(0)[0])


def test_floating_point_image_is_scaled_to_8_bits(tmp_path, decoders):
    write(tmp_path, {"a.tif": image_bytes("TIFF", np.full((32, 32), 0.2, np.float32))})

    # 0.2 * 255 = 51
    assert window_of(decoders, tmp_path / "a.tif").unique().tolist() == [51]


def test_not_media_result_cached_by_an_older_probe_version_is_ignored(tmp_path):
    folder = write(tmp_path / "in", {"a.tif": image_bytes("TIFF", big_tiff=True), "a.txt": "a kite"})
    remembered = {"reason": "not_media", "detail": "It is not a video or image in a known format."}
    Cache(str(tmp_path / "cache")).remember({f"probe:2:{stat(str(folder / 'a.tif')).fingerprint}": remembered})
    assert verdicts_of(folder, tmp_path / "out", cache_dir=tmp_path / "cache")["a.tif"]["reason"] == "ok"


def test_captioner_refusal_in_a_table_does_not_become_a_prompt(tmp_path):
    table = "file_name,caption,caption_by,keep\na.mp4,A cat.,model:seer,true\n"
    table += "b.mp4,I cannot describe these images.,model:seer,true\n"
    write(tmp_path / "in", {"clips.csv": table, "a.mp4": b"A", "b.mp4": b"B"})
    samples = screened(tmp_path / "in/clips.csv", tmp_path / "out", preprocess_task="text_only").screened.samples
    assert [sample.caption for sample in samples] == ["A cat."]
