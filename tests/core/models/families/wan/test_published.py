"""Tests with tiny models that have the same file layout as Wan's repositories on the Hugging Face Hub."""

import hashlib
import re
import shutil
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from diffusers import DiffusionPipeline, WanTransformer3DModel
from diffusers.pipelines.wan.pipeline_wan import whitespace_clean
from huggingface_hub import constants
from safetensors.torch import save_file
from tokenizers import Tokenizer

from fastvideo_core.api import generate_videos
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.wan.encoders import load_tokenizer
from fastvideo_core.models.loading import WeightFiles
from fastvideo_core.models.repositories import open_repository
from fastvideo_core.training.forecast import forecast_training
from tests.support import reference
from tests.support.datasets import build, raw_rows
from tests.support.media import sidecar_folder
from tests.support.published import UNUSED, edit_json, stored_weights, write_published
from tests.support.training import assert_same_update, on_ranks, settings_for, trained
from tests.support.web import serve


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Return a function that writes a model in a given layout. Models are shared, so tests must not modify them."""
    return cache(lambda *options: write_published(tmp_path_factory.mktemp("published") / "model", *options))


@contextmanager
def fake_hub(model):
    """Serve `model` from a local fake Hub and point huggingface_hub at it."""
    with serve(model, hub=True) as hub, pytest.MonkeyPatch.context() as patch:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub


def components_downloaded(hub):
    return {name.partition("/")[0] for name, _ in hub.served if name.endswith(".safetensors")}


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("layout", "dtype", "options"),
    [
        ("2.1-i2v", torch.bfloat16, {"lora_rank": 2}),
        slow("2.2-ti2v", torch.float32, {}),
        slow("2.1-t2v", torch.float32, {}),
        slow("2.1-t2v", torch.bfloat16, {"mixed_precision": "bf16", "log_validation": True}),
        slow("2.1-i2v", torch.float32, {"log_validation": True}),
        slow("2.2-t2v", torch.float32, {"expert": "high", "lora_rank": 2, "log_validation": True}),
        slow("2.2-i2v", torch.float32, {"expert": "low", "log_validation": True}),
        slow("2.2-ti2v", torch.bfloat16, {"log_validation": True}),
    ],
)
def test_hub_model_from_download_through_training_to_generation(published, tmp_path, layout, dtype, options):
    model = published(layout, dtype)
    data = tmp_path / "data"
    export = tmp_path / "run/export"
    clips = sidecar_folder(tmp_path / "in", 1)
    task = "i2v" if layout.endswith("-i2v") else "t2v"
    component = "transformer_2" if options.get("expert") == "low" else "transformer"
    encoders = {"vae", "text_encoder", *(["image_encoder"] if layout == "2.1-i2v" else [])}
    model_and_cache = {"model_path": "Wan-AI/Wan-Diffusers", "cache_dir": tmp_path / "cache"}
    options = model_and_cache | {"max_train_steps": 1, "validation_sampling_steps": "2"} | options

    # Preprocessing downloads only the encoders, and no file is downloaded twice.
    with fake_hub(model) as hub:
        build(clips, data, preprocess_task=task, train_fps=16, **model_and_cache)
        assert forecast_training(settings_for(data, tmp_path / "run", **options)).samples == 1
        assert components_downloaded(hub) == encoders
        trained(data, tmp_path / "run", **options)
    served = [name for name, _ in hub.served]
    assert len(served) == len(set(served) - set(UNUSED))

    # The export is self-contained and differs from the base only in the trained transformer.
    shutil.rmtree(tmp_path / "cache")

    for name in files_in(model) - set(UNUSED):
        if not name.startswith(f"{component}/diffusion_pytorch_model"):
            assert (export / name).read_bytes() == (model / name).read_bytes()
    pipeline = DiffusionPipeline.from_pretrained(export, dtype=torch.float32)
    base = stored_weights(model / component)
    changes = [(weight - base[name]).abs().max() for name, weight in getattr(pipeline, component).state_dict().items()]
    assert 0 < max(changes) < 2e-3  # one step of Adam

    # The stored latents and embeddings match the reference encoders.
    (row,) = raw_rows(data)
    video = reference.frames(clips / "0.mp4", 9)
    reference.assert_close(row["vae_latent"], reference.posterior(video, model).mean[0])
    embedding = stored_weights(model / "text_encoder")["shared.weight"].float()
    assert torch.equal(pipeline.text_encoder.encoder.embed_tokens.weight, embedding)
    ids = Tokenizer.from_file(str(model / "tokenizer/tokenizer.json")).encode(row["caption"]).ids
    reference.assert_close(row["text_embedding"], pipeline.text_encoder(torch.tensor([ids])).last_hidden_state[0])
    if "image_encoder" in encoders:
        reference.assert_close(row["clip_feature"], reference.clip_feature(video))

    # The export generates a video.
    (generated,) = generate_videos(
        {"model_path": export, "output_dir": tmp_path / "videos", "num_inference_steps": 2}
    ).videos
    assert reference.frames(generated.video, 99).shape == video.shape


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["2.1-t2v", "2.1-i2v", "2.2-t2v", "2.2-i2v", "2.2-ti2v"])
def test_rollout_matches_the_models_diffusers_pipeline(published, tmp_path, layout):
    model = published(layout)
    clips = sidecar_folder(tmp_path / "in", 1)
    options = {"num_inference_steps": 4, "guidance_scale": 1, "solver": "euler", "keep_states": "all", "flow_shift": 5}
    build(clips, tmp_path / "out", model_path=model, preprocess_task="ode_trajectory", **options)
    (row,) = raw_rows(tmp_path / "out")
    states = row["trajectory_latents"][0]
    pipeline = DiffusionPipeline.from_pretrained(model, dtype=torch.float32)
    pipeline.scheduler = reference._EvenEuler(shift=5.0)
    image = {"image": reference.picture(reference.frames(clips / "0.mp4", 1))} if layout.endswith("-i2v") else {}
    text = torch.nn.functional.pad(row["text_embedding"], (0, 0, 0, 512 - len(row["text_embedding"])))
    size = {"height": 32, "width": 32, "num_frames": 9, "num_inference_steps": 4, "guidance_scale": 1}
    clean = pipeline(**image, **size, prompt_embeds=text[None], latents=states[:1], output_type="latent").frames[0]
    reference.assert_close(states[-1], clean)


@pytest.mark.parametrize("caption", ["a red disc", "a 🦙 moves", "色调，disc", " two  spaces\nand a line ", ""])
def test_token_ids_match_the_tokenizer_json_file(published, caption):
    model = published("2.1-t2v")
    expected = Tokenizer.from_file(str(model / "tokenizer/tokenizer.json")).encode(whitespace_clean(caption)).ids
    assert load_tokenizer(open_model(str(model), Cache()))(caption).input_ids == expected


def test_vace_model_is_refused_with_a_list_of_supported_models(published, tmp_path):
    model = shutil.copytree(published("2.1-t2v"), tmp_path / "model")
    edit_json(model / "model_index.json", transformer=["diffusers", "WanVACETransformer3DModel"])
    with pytest.raises(RequestError, match=r"its transformer is WanVACETransformer3DModel.* Use a Wan T2V"):
        open_model(str(model), Cache())


@pytest.mark.parametrize("lost", ["model-00002-of-00003.safetensors", "model.safetensors.index.json"])
def test_incomplete_download_is_reported_before_hashing_weights(published, tmp_path, lost):
    model = shutil.copytree(published("2.1-t2v"), tmp_path / "model")
    (model / "text_encoder" / lost).unlink()
    with pytest.raises(RequestError, match=f"lacks text_encoder/{lost}. Finish downloading"):
        open_model(str(model), Cache()).identity("text_encoder")


def test_model_with_missing_files_is_refused_before_training_starts(published, tmp_path):
    model = shutil.copytree(published("2.2-t2v"), tmp_path / "model")
    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "data", model_path=model)
    (model / "transformer_2/diffusion_pytorch_model-00003-of-00003.safetensors").unlink()
    with pytest.raises(RequestError, match=r"lacks transformer_2/.*00003-of-00003"):
        trained(tmp_path / "data", tmp_path / "run", model_path=model, expert="high")
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_trainer_ignores_stray_weight_files_as_diffusers_does(published, tmp_path):
    model = shutil.copytree(published("2.1-t2v"), tmp_path / "model")
    zeros = {name: torch.zeros_like(weight) for name, weight in stored_weights(model / "transformer").items()}
    for name in ("diffusion_pytorch_model", "ema", "merged", "old"):
        save_file(zeros, model / f"transformer/{name}.safetensors")
    files = WeightFiles(open_model(str(model), Cache()), "transformer")
    expected = WanTransformer3DModel.from_pretrained(model / "transformer").state_dict()
    torch.testing.assert_close({name: files.read(name) for name in expected}, expected, atol=0, rtol=0)


@pytest.mark.slow
def test_real_hub_pins_a_commit_and_downloads_only_the_requested_files(tmp_path, monkeypatch):
    """Wan's own repositories are too large for a test, so this takes T5's sentencepiece tokenizer."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    try:
        repository = open_repository("google/flan-t5-small", Cache(str(tmp_path)))
    except RequestError as error:
        pytest.skip(str(error))
    names = ["spiece.model", "tokenizer.json"]
    folder = repository.fetch(names)
    assert re.fullmatch(r"google/flan-t5-small@[0-9a-f]{40}", repository.pinned)
    assert "model.safetensors" in repository.names()
    assert files_in(folder) == set(names)
    assert repository.digests(names) == [hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in names]


@pytest.mark.slow
def test_two_ranks_loading_sharded_weights_match_one_rank_loading_a_single_file(published, tmp_path):
    model = published("2.1-t2v")
    whole = shutil.copytree(model, tmp_path / "whole", ignore=shutil.ignore_patterns("transformer"))
    shutil.copytree(reference.T2V / "transformer", whole / "transformer")
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "data", model_path=model)
    trained(tmp_path / "data", tmp_path / "one", model_path=whole, train_batch_size=2)
    on_ranks(2, settings_for(tmp_path / "data", tmp_path / "two", model_path=model))
    assert_same_update(tmp_path / "one", tmp_path / "two", whole)
