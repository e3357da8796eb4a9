"""Tests of the interface that every model family implements, run on tiny models."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from diffusers import DiffusionPipeline
from PIL import Image
from torch.nn.modules.module import register_module_forward_pre_hook

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models import attention
from fastvideo_core.models.conditions import FIRST_FRAME_FEATURES, FIRST_FRAME_LATENTS
from fastvideo_core.models.denoiser import Conditions, DenoiserBlock
from fastvideo_core.models.families import TINY_MODELS, open_model
from fastvideo_core.models.loading import WeightFiles, empty_transformer, load_module
from fastvideo_core.models.racing import Racer
from fastvideo_core.models.velocities import random_video
from fastvideo_core.sampling.loop import sample_with_scheduler
from fastvideo_core.sampling.schedule import Stepping
from fastvideo_core.sampling.settings import Guidance
from tests.support import reference
from tests.support.extensions import installed
from tests.support.ltx2 import write_ltx2
from tests.support.published import edit_json

PROJECT = Path(__file__).parents[4]
CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=[*TINY_MODELS, "2", "2.3"])
def model(request, tmp_path_factory):
    if request.param in TINY_MODELS:
        return open_model(request.param, Cache())
    return open_model(str(write_ltx2(tmp_path_factory.mktemp("ltx2") / "model", request.param)), Cache())


def clip_for(model):
    """Return a random clip that encodes to three latent frames of 2 x 3 tokens."""
    geometry = model.geometry
    shape = 2 * geometry.temporal + 1, 3, 2 * geometry.multiple, 3 * geometry.multiple
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


_ANOTHER_FAMILY = """
from fastvideo_core.models.families.wan import Wan

class Another(Wan):
    classes = Wan.classes | {"transformer": "AnotherTransformer"}
    tiny_models = {"tiny-another": "models/families/another/tiny"}

FAMILY = Another()
"""
_DRIVER_SCRIPT = """
import pickle, sys
from fastvideo_core.models.families import TINY_MODELS, open_model
from fastvideo_core.models.families.settings import ModelSettings
from fastvideo_core.models.model import host_bytes
for name in [*TINY_MODELS, *sys.argv[1:]]:
    settings = ModelSettings(model_path=name)
    model = pickle.loads(pickle.dumps(open_model(settings.model_path, settings.cache)))
    family = model.family
    family.check_trainable(model, model.expert_at(1))
    family.defaults(model), family.parts(model, model.geometry.task), host_bytes(model, "bf16")
    family.text_encoder_weights(model), family.decoding_bytes(model, 1)
    print(name, type(family).__name__)
print("torch" in sys.modules)
"""


def test_family_added_as_a_folder_is_discovered_and_no_family_imports_torch_on_the_driver(tmp_path):
    package = shutil.copytree(PROJECT / "fastvideo_core", tmp_path / "fastvideo_core")
    index = shutil.copytree(reference.T2V, package / "models/families/another/tiny") / "model_index.json"
    index.write_text(index.read_text().replace("WanTransformer3DModel", "AnotherTransformer"))
    (package / "models/families/another/__init__.py").write_text(_ANOTHER_FAMILY)
    lines = subprocess.check_output(
        [sys.executable, "-c", _DRIVER_SCRIPT, write_ltx2(tmp_path / "ltx2")], cwd=tmp_path, text=True
    ).splitlines()
    assert {"tiny-another Another", "tiny Wan"} < set(lines)
    assert len(lines) == len(TINY_MODELS) + 3
    assert lines[-1] == "False"


_PLUGIN_FAMILY = """
from fastvideo_core.models.families.ltx2 import Ltx2

class Mine(Ltx2):
    name, classes = "Mine", Ltx2.classes | {"text_encoder": "Gemma3Model"}

MINE = Mine()
"""


def test_plugin_family_is_discovered_and_listed_in_the_unknown_model_error(tmp_path):
    folder = write_ltx2(tmp_path / "model")
    with installed(tmp_path / "site", _PLUGIN_FAMILY, {"fvflow.families": {"mine": "my_family:MINE"}}):
        edit_json(folder / "model_index.json", text_encoder=["transformers", "Gemma3Model"])
        assert open_model(str(folder), Cache()).family.name == "Mine"
        edit_json(folder / "model_index.json", transformer=["diffusers", "CogVideoXTransformer3DModel"])
        with pytest.raises(RequestError, match=r"is CogVideoXTransformer3DModel, .* families are LTX-2, Wan, Mine\."):
            open_model(str(folder), Cache())


def test_text_encoder_truncates_long_captions_and_detects_this_without_weights(model, tmp_path):
    geometry = model.geometry
    captions = ["a disc", "a disc " * model.geometry.text_length]
    short, long = model.family.text_encoder(model, "fp32", CPU).encode(captions)
    assert short.shape[1] == geometry.text_dim
    assert long.shape == (geometry.text_length, geometry.text_dim)
    folder = shutil.copytree(model.fetch([]), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    encoder = model.family.text_encoder(open_model(str(folder), Cache()), "fp32", CPU)
    assert list(map(encoder.is_truncated, captions)) == [False, True]


def test_vae_shapes_match_the_geometry_and_decoding_calls_the_declared_decoder_class(model):
    vae = model.family.vae(model, "fp32", CPU)
    clip = clip_for(model)
    called = set()
    mean, deviation = vae.encode(clip[None])
    assert mean.shape == deviation.shape == (1, *model.geometry.latent_shape(len(clip), *clip.shape[2:]))
    with register_module_forward_pre_hook(lambda module, _: called.add(type(module))):
        decoded = vae.decode(mean[0])
    assert decoded.shape == clip.shape
    assert decoded.dtype == torch.uint8
    assert model.family.decoder_class() in called


@torch.no_grad()
def test_denoiser_matches_the_diffusers_forward_pass(model):
    transformer = load_module(model, "transformer", "fp32", CPU)
    videos = [random_video(model, (3, 4, 6), CPU, seed) for seed in range(2)]
    expected = model.family.stock_velocities(transformer, videos)  # first: a denoiser may replace its processors
    velocities = model.family.denoiser(transformer)(videos)
    assert velocities[0].shape == (model.geometry.channels, 3, 4, 6)
    reference.assert_close(velocities, expected)


@torch.no_grad()
def test_all_denoiser_attention_goes_through_the_dispatch_function(model, monkeypatch):
    monkeypatch.setattr(attention, "dispatch_attention_fn", lambda query, key, value: torch.zeros_like(query))
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    denoiser = model.family.denoiser(load_module(model, "transformer", "fp32", CPU))
    (velocity,) = denoiser([random_video(model, (3, 4, 6), CPU)])
    assert velocity.isfinite().all()


def test_denoiser_parameters_match_the_weight_files_size_estimate_and_lora_layers(model):
    family = model.family
    size = model.family.transformer_size(model)
    denoiser = family.denoiser(empty_transformer(model, "transformer"))
    weights = {denoiser.stored_name(name): weight for name, weight in denoiser.named_parameters()}
    WeightFiles(model, "transformer").check(weights)
    assert [isinstance(block, DenoiserBlock) for block in denoiser.blocks] == [True] * size.layers
    assert (
        0 <= sum(weight.numel() for weight in weights.values()) - size.total <= (size.layers + 1) * size.block_vectors
    )

    layers = tuple(layer for kind in family.lora_layers.values() for layer in kind)
    adapted = {
        name: each for name, each in denoiser.named_modules() if name.endswith(tuple(f".{each}" for each in layers))
    }
    assert sum(3 * sum(layer.weight.shape) for layer in adapted.values()) == size.layers * size.lora_block(3)
    assert len(set(map(family.original_name, adapted))) == len(adapted)


@torch.inference_mode()
@pytest.mark.parametrize("name", TINY_MODELS)
def test_sampling_matches_the_diffusers_pipeline(name):
    model = open_model(name, Cache())
    family = model.family
    geometry = model.geometry
    clip = clip_for(model)
    vae = family.vae(model, "fp32", CPU)
    size = (len(clip), *clip.shape[2:])
    texts = tuple(family.text_encoder(model, "fp32", CPU).encode(["a red disc", "dots"]))
    tensors = {}
    if geometry.conditions.required:
        tensors[FIRST_FRAME_LATENTS] = vae.encode_condition(clip[:1], len(clip))[0]
        tensors[FIRST_FRAME_FEATURES] = family.image_encoder(model, "fp32", CPU).encode(clip[:1])[0]
    conditions = Conditions(*texts, tensors)
    generator = torch.Generator()

    velocities = family.velocity_model(model, "fp32", Racer((), Cache(), CPU))
    pipeline = DiffusionPipeline.from_pretrained(reference.I2V if tensors else reference.T2V)
    prompt, negative = (F.pad(text, (0, 0, 0, 512 - len(text)))[None] for text in texts)
    expected = pipeline(
        **({"image": Image.fromarray(clip[0].permute(1, 2, 0).numpy())} if tensors else {}),
        **dict(zip(("num_frames", "height", "width"), size, strict=True)),
        prompt_embeds=prompt,
        negative_prompt_embeds=negative,
        num_inference_steps=3,
        guidance_scale=2,
        generator=generator.manual_seed(0),
        output_type="latent",
    ).frames[0]
    noise = torch.randn(geometry.latent_shape(*size), generator=generator.manual_seed(0))
    ours = sample_with_scheduler(model, velocities, conditions, Guidance(2, 2), noise, Stepping("scheduler", 3))
    reference.assert_close(ours, expected)

    whole, later = (family.condition(model, noise[:, at:], torch.ones(1), conditions, at) for at in (0, 1))
    assert torch.equal(whole.latents[:, 1:], later.latents)
