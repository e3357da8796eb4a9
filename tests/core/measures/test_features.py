"""Tests of computing and storing features, with tiny models whose vectors transformers computes independently."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.measures.extraction import FeatureExtractor
from fastvideo_core.measures.features import FeatureStore
from fastvideo_core.measures.settings import MeasureSettings
from fastvideo_core.models.vision import PictureTextEncoder, mean_direction
from tests.support import vision

FRAMES = np.random.default_rng(0).integers(0, 256, (16, 4, 4, 3), np.uint8).repeat(8, 1).repeat(8, 2)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {"picture_model": vision.picture_model(folder / "dino"), "text_model": vision.text_model(folder / "siglip")}


def open_store(folder, **models):
    return FeatureStore.open(str(folder / "features"), MeasureSettings(**models), Cache(str(folder / "cache")))


@pytest.fixture
def store(tmp_path, models):
    store = open_store(tmp_path, **models)
    extractor = FeatureExtractor(store)
    extractor.add_frames("video", FRAMES, 16)
    extractor.add_captions(["A Cat"])
    return store


def test_pictures_are_the_models_vectors_of_evenly_spaced_frames(store, models):
    folder = models["picture_model"]
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(list(FRAMES[1::2]), return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(folder)(**inputs).pooler_output
    assert np.allclose(store.read("video").pictures, torch.nn.functional.normalize(expected).detach(), atol=0.02)


def test_subject_at_the_side_of_a_wide_frame_is_seen(store):
    wide = FRAMES.repeat(3, axis=2)
    changed = wide.copy()
    changed[:, :, :24] = 255 - wide[:, :, :24]
    for key, frames in (("wide", wide), ("changed", changed)):
        FeatureExtractor(store).add_frames(key, frames, 16, ["pictures"])
    assert not np.allclose(store.read("wide").pictures, store.read("changed").pictures, atol=0.02)


def test_caption_and_frames_are_in_the_space_of_the_models_own_forward_pass(store, models):
    folder = models["text_model"]
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(list(FRAMES[1::2]), return_tensors="pt")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(["a cat"], padding="max_length", max_length=vision.MAX_TOKENS, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(folder)(input_ids=tokens["input_ids"], **pixels)
    features = store.read("video", "A Cat")
    assert np.allclose(features.pictures_for_text, expected.image_embeds.detach(), atol=0.02)
    assert np.allclose(features.caption, expected.text_embeds[0].detach(), atol=0.02)


def test_text_too_long_for_the_model_is_the_mean_of_its_sentences(store):
    sentences = ["a cat walks slowly along the top of a wall.", "then it jumps down into the long grass."]
    whole, *parts = PictureTextEncoder(store.model("caption")).embed_texts([" ".join(sentences), *sentences])
    assert np.allclose(whole, mean_direction(np.stack(parts)), atol=0.01)


def test_another_model_lacks_only_its_own_features(store, tmp_path, models):
    other = vision.picture_model(tmp_path / "other", seed=1)
    assert open_store(tmp_path, **models | {"picture_model": other}).missing("video") == ["pictures"]


def test_damaged_feature_counts_as_missing(store):
    (file,) = Path(store.root).glob("movement-*/*")
    file.write_bytes(file.read_bytes()[:-3])
    assert store.missing("video") == ["movement"]


def test_without_a_network_the_store_says_why_models_are_unavailable(tmp_path):
    store = open_store(tmp_path, text_model="someone/model")
    assert store.kinds == ["movement"]
    assert "HF_HUB_OFFLINE" in store.unavailable["text_model"]


def test_folder_that_is_no_model_is_refused(tmp_path):
    with pytest.raises(RequestError, match=r"no config\.json"):
        open_store(tmp_path, picture_model=tmp_path)


def test_picture_model_is_refused_as_the_text_model(tmp_path, models):
    store = open_store(tmp_path, text_model=models["picture_model"])
    with pytest.raises(RequestError, match="does not read text"):
        FeatureExtractor(store).add_captions(["a cat"])
