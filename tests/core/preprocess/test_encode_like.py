"""Tests `encode_like`: captions and images are prepared as in Wan's own code or as in FastVideo, per dataset."""

import json
from unittest import mock

import pytest
import torch
from PIL import Image

from fastvideo_core import open_dataset
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.defaults import ENGLISH_NEGATIVE_PROMPT
from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.wan.configs import cleaned, needs_cleaning
from fastvideo_core.sampling.inputs import ConditionEncoder
from tests.support import reference
from tests.support.datasets import NOTHING, build
from tests.support.media import sidecar_folder, textured
from tests.support.published import write_published

RAW_CAPTION = "a \u201cred\u201d disc &amp; a blue disc"
CLEANED_CAPTION = 'a "red" disc & a blue disc'
TEXT_ONLY = {"preprocess_task": "text_only"}
ROLLOUT = {"preprocess_task": "ode_trajectory", "num_inference_steps": 4}
LIKE_FASTVIDEO = {"encode_like": "fastvideo"}

# What `HuggingfaceTokenizer(clean="whitespace")` of Wan2.1 and Wan2.2 makes of each.
CLEANED_BY_WAN = {
    RAW_CAPTION: CLEANED_CAPTION,
    "色调艳丽\uff0c过曝\u3002": "色调艳丽,过曝\u3002",
    " a\tdisc \n moves\u00a0up ": "a disc moves up",
    "two  spaces": "two spaces",
    "<b>salt &amp;amp; pepper": "<b>salt & pepper",
    "salt &amp pepper": "salt & pepper",
    "a cafÃ©": "a café",
    "a cafe\u0301": "a café",
    "a \ufb01sh\x07": "a fish",
    "a café \u2014 at night": "a café \u2014 at night",
    "salt & pepper; R&D": "salt & pepper; R&D",
    "A Red_Disc!": "A Red_Disc!",
    "": "",
}


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text(f"{RAW_CAPTION}\na red disc\na café\n")
    return tmp_path / "prompts.txt"


@pytest.fixture(scope="module")
def wan22_model(tmp_path_factory):
    """Return a Wan 2.2 model. Unlike the tiny model, it has the Chinese default negative prompt."""
    return write_published(tmp_path_factory.mktemp("model") / "experts", "2.2-t2v")


def embedding_of(caption, dataset):
    return next(row["text_embedding"] for row in open_dataset(dataset) if row["caption"] == caption)


@pytest.mark.parametrize(("text", "expected"), CLEANED_BY_WAN.items())
def test_text_cleaning_matches_the_wan_tokenizer(text, expected):
    assert cleaned(text) == expected
    assert needs_cleaning(text) == (text != expected)


def test_common_captions_are_checked_without_calling_ftfy():
    with mock.patch("ftfy.fix_text", side_effect=AssertionError):
        assert not needs_cleaning("A red disc moves left, slowly.")
        assert not needs_cleaning("A naïve disc \u2014 in red.")
        assert needs_cleaning("the disc\u2019s edge")
        assert needs_cleaning("静态\uff0c字幕")


def test_row_stores_the_raw_caption_and_the_embedding_of_the_cleaned_caption(prompts, tmp_path):
    build(prompts, tmp_path / "out", **TEXT_ONLY)
    reference.assert_close(embedding_of(RAW_CAPTION, tmp_path / "out"), reference.text(CLEANED_CAPTION))


def test_prompt_is_cleaned_for_sampling():
    encoder = ConditionEncoder(open_model("tiny", Cache()), torch.device("cpu"), Cache())
    reference.assert_close(encoder.texts([RAW_CAPTION], "fp32")[RAW_CAPTION], reference.text(CLEANED_CAPTION))


def test_fastvideo_mode_encodes_the_caption_without_cleaning(prompts, tmp_path):
    build(prompts, tmp_path / "out", **TEXT_ONLY, **LIKE_FASTVIDEO)
    reference.assert_close(embedding_of(RAW_CAPTION, tmp_path / "out"), reference.text(RAW_CAPTION))


@pytest.mark.parametrize("first", [{}, LIKE_FASTVIDEO])
def test_dataset_keeps_its_original_encode_like_mode_on_update(prompts, tmp_path, first):
    build(prompts, tmp_path / "out", **TEXT_ONLY, **first)
    prompts.write_text(prompts.read_text() + "a blue disc\n")
    assert build(prompts, tmp_path / "out", **TEXT_ONLY)["encoded"] == NOTHING | {"text": 1}


def test_changing_encode_like_reencodes_only_captions_that_cleaning_changes(prompts, tmp_path):
    build(prompts, tmp_path / "out", **ROLLOUT, **LIKE_FASTVIDEO)
    changed = build(prompts, tmp_path / "out", **ROLLOUT, encode_like="makers")
    assert changed["encoded"] == NOTHING | {"text": 1, "rollout": 1}
    reference.assert_close(embedding_of(RAW_CAPTION, tmp_path / "out"), reference.text(CLEANED_CAPTION))


def test_rollout_uses_the_cleaned_negative_prompt(tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a red disc\n")
    build(prompts, tmp_path / "out", **ROLLOUT, negative_prompt=RAW_CAPTION, **LIKE_FASTVIDEO)
    build(prompts, tmp_path / "out", **ROLLOUT, negative_prompt=RAW_CAPTION, encode_like="makers", force=True)
    (row,) = open_dataset(tmp_path / "out")
    states, _ = reference.trajectory("a red disc", CLEANED_CAPTION, row["noise_seed"], steps=4)
    torch.testing.assert_close(row["trajectory_latents"][0], states, atol=1e-3, rtol=0)


def test_new_rollouts_use_the_original_wan_negative_prompt(prompts, tmp_path, wan22_model):
    build(prompts, tmp_path / "out", model_path=wan22_model, **ROLLOUT)
    assert open_dataset(tmp_path / "out").recipe["negative_prompt"].startswith("色调艳丽")


def test_existing_rollout_dataset_keeps_the_english_negative_prompt(prompts, tmp_path, wan22_model):
    options = ROLLOUT | {"model_path": wan22_model}
    build(prompts, tmp_path / "out", **options, negative_prompt=ENGLISH_NEGATIVE_PROMPT, **LIKE_FASTVIDEO)
    for added in ("dots\n", "stripes\n"):
        prompts.write_text(prompts.read_text() + added)
        assert build(prompts, tmp_path / "out", **options)["encoded"] == NOTHING | {"text": 1, "rollout": 1}


def test_existing_validation_rows_keep_the_english_negative_prompt(prompts, tmp_path, wan22_model):
    (file := tmp_path / "validation.json").write_text(json.dumps([{"caption": "a disc"}]))
    options = TEXT_ONLY | {"model_path": wan22_model, "validation_dataset_file": file}
    build(prompts, tmp_path / "out", **options, negative_prompt=ENGLISH_NEGATIVE_PROMPT)
    for added in ("dots\n", "stripes\n"):
        prompts.write_text(prompts.read_text() + added)
        build(prompts, tmp_path / "out", **options)
        assert open_dataset(tmp_path / "out/validation_parquet_dataset")[0]["caption"] == ENGLISH_NEGATIVE_PROMPT


def test_clip_encoder_input_is_resized_as_in_wan(tmp_path):
    model = open_model(str(write_published(tmp_path / "model", "2.1-flf2v")), Cache())
    picture = textured(0, count=1, height=96, width=160)
    features = model.family.image_encoder(model, "fp32", torch.device("cpu")).encode(
        torch.from_numpy(picture).permute(0, 3, 1, 2)
    )
    reference.assert_close(features[0], reference.wans_clip_feature(Image.fromarray(picture[0])))


def test_changing_encode_like_reencodes_clip_features_but_not_latents(tmp_path):
    clips = sidecar_folder(tmp_path / "in", 1, height=32, width=32)
    options = {"model_path": write_published(tmp_path / "model", "2.1-flf2v"), "preprocess_task": "flf2v"}
    build(clips, tmp_path / "out", **options, **LIKE_FASTVIDEO)
    assert build(clips, tmp_path / "out", **options, encode_like="makers")["encoded"] == NOTHING | {"clip": 1}
