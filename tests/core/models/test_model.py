"""Tests of opening a model from a folder, a bucket, a URL or the Hub, and of its identity (a hash of its weights)."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import filesystem
from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.settings import ModelSettings
from fastvideo_core.models.loading import load_module
from fastvideo_core.models.tiny.demo import DEMO_SCENES, PRETRAINING_TEXTURES
from tests.support import reference
from tests.support.processes import SMALL_FLAGS, fvflow
from tests.support.web import COMMIT, serve


def identity(location, component="vae"):
    return open_model(str(location), Cache()).identity(component)


def test_tiny_models_total_under_10_mb():
    assert sum(path.stat().st_size for path in reference.WEIGHTS.rglob("*") if path.is_file()) < 10e6


def test_tiny_models_were_not_pretrained_on_the_demo_textures():
    assert not {scene.texture for scene in DEMO_SCENES} & set(PRETRAINING_TEXTURES)


def test_model_identity_depends_on_weights_and_not_on_location(tmp_path, bucket):
    fs, path = filesystem(bucket)
    fs.put(f"{reference.T2V}/", path, recursive=True)
    with serve(tmp_path) as server:
        shutil.make_archive(str(tmp_path / "model"), "zip", reference.WEIGHTS, "t2v")
        assert identity("tiny") == identity(bucket) == identity(f"{server.url}/model.zip")
    other = reference.altered(reference.T2V, tmp_path / "other", "text_encoder")
    assert identity(other) == identity("tiny")
    assert identity(other, "text_encoder") != identity("tiny", "text_encoder")


@pytest.mark.slow
def test_hub_model_is_pinned_and_only_the_needed_weights_are_fetched_once(tmp_path, prefect_url):
    (tmp_path / "p.txt").write_text("one\ntwo")
    flags = [
        *SMALL_FLAGS[2:],
        "--model-path",
        "owner/name",
        "--input",
        tmp_path / "p.txt",
        "--output-dir",
        tmp_path / "out",
    ]
    flags += [
        "--preprocess-task",
        "text",
        "--cache-dir",
        tmp_path / "cache",
        "--samples-per-file",
        1,
        "--workers",
        2,
        "--json",
    ]
    with serve(reference.T2V, hub=True) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "PREFECT_API_URL": prefect_url}
        assert fvflow("preprocess", *flags, env=env).json["written"] == 2
        assert (
            "Hugging Face Hub"
            in fvflow("plan", *flags[:7], "owner/missing", *flags[8:], env=env, status=2).json["error"]
        )
    assert [name for name, _ in hub.served if name.endswith(".safetensors")] == ["text_encoder/model.safetensors"]
    recipe = fvflow("status", tmp_path / "out", "--json").json["recipe"]
    assert recipe["model"] == f"owner/name@{COMMIT}"
    assert recipe["weights"]["text"] == open_model("tiny", Cache()).identity("tokenizer", "text_encoder")
    assert fvflow("plan", *flags, env={"HF_HUB_OFFLINE": "1"}).json["reused"] == 2


def test_mistyped_relative_folder_is_not_treated_as_a_hub_id(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    assert ModelSettings(model_path="models/wna").model_path == str(tmp_path / "models/wna")
    assert ModelSettings(model_path="Wan-AI/Wan2.1-T2V-1.3B-Diffusers").model_path == "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"


def test_folder_without_a_supported_model_is_refused(tmp_path):
    with pytest.raises(RequestError, match="not in diffusers format"):
        open_model(str(tmp_path), Cache())
    (tmp_path / "model_index.json").write_text(json.dumps({"vae": ["diffusers", "AutoencoderKL"]}))
    with pytest.raises(RequestError, match="its vae is AutoencoderKL, not AutoencoderKLWan"):
        open_model(str(tmp_path), Cache())


@pytest.mark.parametrize("component", ["vae", "text_encoder"])
def test_missing_weights_are_refused_rather_than_left_random(tmp_path, component):
    shutil.copytree(reference.T2V, tmp_path / "model")
    (path,) = (tmp_path / "model" / component).glob("*.safetensors")
    save_file(
        {name: weight for name, weight in load_file(path).items() if "norm" not in name},
        path,
        metadata={"format": "pt"},
    )
    with pytest.raises(RequestError, match="Download the model again"):
        load_module(open_model(str(tmp_path / "model"), Cache()), component, "fp32", torch.device("cpu"))


def test_text_encoder_loads_its_shared_embedding_despite_an_untied_config(tmp_path):
    """UMT5's published config says that embeddings are not tied, which is meant for its decoder's output."""
    model = shutil.copytree(reference.T2V, tmp_path / "model")
    config = json.loads((model / "text_encoder/config.json").read_text())
    (model / "text_encoder/config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    stored = load_file(model / "text_encoder/model.safetensors")
    assert "encoder.embed_tokens.weight" not in stored
    module = load_module(open_model(str(model), Cache()), "text_encoder", "fp32", torch.device("cpu"))
    assert torch.equal(module.encoder.embed_tokens.weight, stored["shared.weight"])
