"""Compares our LTX-2 and LTX-2.3 with Lightricks' ltx-core and ltx-pipelines, on the same small weights."""

import importlib
import json
import re
import shutil
import sys
from dataclasses import replace
from functools import partial
from types import ModuleType

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, pre_tokenizers
from torch.testing import assert_close

from fastvideo_core import open_dataset
from fastvideo_core.files.cache import Cache
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.models.denoiser import Conditions
from fastvideo_core.models.families import FAMILIES, open_model
from fastvideo_core.models.loading import load_module
from fastvideo_core.models.lora.files import COMFYUI_FILE, DIFFUSERS_FILE, open_loras
from fastvideo_core.models.velocities import DenoiserVelocities
from fastvideo_core.sampling.case_planner import plan_cases
from fastvideo_core.sampling.inputs import noise_for
from fastvideo_core.sampling.loop import scheduler_for
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.sampler import Sampler
from fastvideo_core.sampling.video_settings import PromptSettings, ValidationSettings
from fastvideo_core.training.data.datasets import TrainingData
from tests.support import comfyui
from tests.support.datasets import build
from tests.support.ltx2 import write_ltx2
from tests.support.manual import PROJECT, code_below
from tests.support.media import textured, window_of, write_sample
from tests.support.sharing import Exported
from tests.support.training import settings_for, trained

CPU = torch.device("cpu")
TOLERANCE = {"atol": 1e-4, "rtol": 0}
MESSY_PROMPT = " \ta  red disc &amp; a \u201cblue\u201d disc\n moves \n"


@pytest.fixture(scope="module")
def lightricks():
    """Import the module that wraps Lightricks' code, with an empty stand-in for torchaudio."""
    importlib.import_module("transformers.models.gemma3.processing_gemma3")  # before it could see the empty torchaudio
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(PROJECT / ".venv/peer-packages")
        sys.modules["torchaudio"] = ModuleType("torchaudio")  # which only their audio VAE calls
        try:
            return importlib.import_module("tests.support.lightricks")
        finally:
            del sys.modules["torchaudio"]


@pytest.fixture(scope="module", params=["2", "2.3"])
def version(request):
    return request.param


def write_model(folder, version, layers):
    write_ltx2(folder, version, layers)

    # Norms begin as ones, which would hide a mix-up. Their loader adds a LoRA only to weights in bfloat16.
    file = folder / "transformer/diffusion_pytorch_model.safetensors"
    random = torch.Generator().manual_seed(0)
    weights = {name: each + 0.05 * torch.randn(each.shape, generator=random) for name, each in load_file(file).items()}
    save_file({name: each.bfloat16().float() for name, each in weights.items()}, file, {"format": "pt"})

    # Like Gemma's tokenizer, this one makes a token of every space and punctuation mark.
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer/tokenizer.json"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\W"), "isolated")
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory, version):
    root = tmp_path_factory.mktemp("ltx2")
    folder = write_model(root / "model", version, layers=2)
    write_sample(root / "clips", "clip.mp4", "a red disc moves", count=9, height=64, width=96)
    build(root / "clips", root / "data", model_path=folder, max_height=64, max_width=96, num_frames=9, train_fps=16)
    return root


@pytest.fixture(scope="module")
def model(root):
    return open_model(str(root / "model"), Cache())


@pytest.fixture(scope="module")
def theirs(lightricks, root, version):
    """Lightricks' implementation, with the weights of our model."""
    return lightricks.Lightricks(root / "model", version)


@pytest.fixture(scope="module")
def row(root):
    return open_dataset(root / "data")[0]


@pytest.fixture(scope="module")
def video(model, row):
    latents = torch.randn(8, 3, 2, 3, generator=torch.Generator().manual_seed(1))
    return model.family.condition(model, latents, torch.tensor([637.5]), Conditions(row["text_embedding"], fps=20))


@pytest.fixture(scope="module")
def base_velocity(theirs, video):
    return theirs.velocity(theirs.transformer(), video)


@pytest.fixture(scope="module")
def export(root):
    options = {"lora_rank": 2, "lora_alpha": 6, "max_train_steps": 2, "learning_rate": 1e-2, "variants": "stock"}
    trained(root / "data", root / "run", model_path=root / "model", **options)
    return root / "run/export"


@pytest.fixture(scope="module")
def merged_velocity(export, video):
    """The velocity predicted by the merged export, which does not depend on any LoRA file."""
    return our_velocity(open_model(str(export), Cache()), video)


@torch.no_grad()
def our_velocity(model, video, *loras):
    model = replace(model, loras=tuple(open_loras(list(map(str, loras)), Cache())))
    return DenoiserVelocities(model, "fp32", CPU)("transformer", [video])[0]


def validation_settings(root, model, **options):
    places = {"model_path": model.name, "data_path": root / "data", "output_dir": root / "unused"}
    return ValidationSettings.parse(places | options)


def assert_differs(one, other):
    assert (one - other).abs().max() > 100 * TOLERANCE["atol"]


@pytest.mark.parametrize("prompt", [MESSY_PROMPT, "", "a red disc " * 200], ids=["untidy", "empty", "too long"])
def test_prompt_embedding_matches_lightricks(model, theirs, prompt):
    (ours,) = model.family.text_encoder(model, "fp32", CPU).encode([prompt])
    assert_close(ours, theirs.embedding(prompt), **TOLERANCE)


@pytest.mark.parametrize("cleaned", [MESSY_PROMPT.replace("&amp;", "&"), " ".join(MESSY_PROMPT.split())])
def test_extra_prompt_cleaning_would_change_the_lightricks_embedding(theirs, cleaned):
    assert_differs(theirs.embedding(cleaned), theirs.embedding(MESSY_PROMPT))


def test_stored_latents_match_lightricks(root, theirs, row):
    with Decoders() as decoders:
        frames = window_of(decoders, root / "clips/clip.mp4", frames=9)
    assert_close(row["vae_latent"], theirs.latents(frames), **TOLERANCE)


def test_decoded_frames_match_lightricks(model, theirs, video):
    ours = model.family.vae(model, "fp32", CPU).decode(video.latents)
    assert ours.float().std() > 10
    assert_close(ours.int(), theirs.frames(video.latents).int(), atol=1, rtol=0)  # they round down


def test_forward_pass_matches_lightricks(model, video, base_velocity):
    assert_close(our_velocity(model, video), base_velocity, **TOLERANCE)


def test_training_target_matches_the_lightricks_velocity(root, model, theirs, row):
    data = TrainingData(settings_for(root / "data", "unused", model_path=model.name), model)
    example = data.objective.example(row, torch.Generator().manual_seed(0))
    assert_close(example.target, theirs.target(example.video, row["vae_latent"]), **TOLERANCE)


@pytest.mark.parametrize("size", [(1, 64, 64), (121, 512, 768), (241, 1088, 1920), (481, 2176, 3840)], ids=str)
def test_default_noise_levels_match_lightricks_at_any_size(root, model, theirs, size):
    settings = validation_settings(root, model)
    stepping = settings.stepping(model, model.defaults.steps, *size[1:])
    noise = torch.zeros(()).expand(model.geometry.latent_shape(*size))
    assert_close(scheduler_for(model, stepping, noise).sigmas.float(), theirs.levels(), atol=1e-5, rtol=0)


def test_default_negative_prompt_matches_lightricks(model, theirs):
    assert model.family.negative_prompt == theirs.negative_prompt


def test_sampling_with_the_defaults_matches_lightricks(lightricks, root, version):
    folder = write_model(root / "deep", version, layers=30)  # their guidance perturbs block 28 or 29
    model = open_model(str(folder), Cache())
    theirs = lightricks.Lightricks(folder, version)
    settings = validation_settings(root, model, num_inference_steps=3)
    (case,) = plan_cases(settings, model)
    expected = theirs.sampled(case.caption, noise_for(case, model.geometry, settings.seed), steps=3, fps=16)
    assert_close(Sampler(settings, model, [case]).latents(case), expected, atol=1e-3, rtol=0)


def sampled_from_pictures(model, folder, frames, **options):
    """Return our latents of 17 frames, their noise, and the file of the picture that each of `frames` was given."""
    pictures = {frame: folder / f"{frame}.png" for frame in frames}
    for frame, file in pictures.items():
        Image.fromarray(textured(frame, count=1, height=64, width=96)[0]).save(file)
    flags = {"image": pictures.get(0), "last_image": pictures.get(16)}
    flags["keyframe"] = [f"{file}:{frame}" for frame, file in pictures.items() if 0 < frame < 16]
    size = {"height": 64, "width": 96, "num_frames": 17, "fps": 16}
    settings = PromptSettings.parse({"model_path": model.name, "prompt": "a red disc"} | flags | size | options)
    (case,) = prompt_cases(settings, model)
    return Sampler(settings, model, [case]).latents(case), noise_for(case, model.geometry, settings.seed), pictures


@pytest.mark.parametrize("frames", [(0,), (0, 5, 16), (16,)], ids=str)
def test_guided_sampling_from_pictures_matches_lightricks(model, theirs, tmp_path, frames):
    ours, noise, pictures = sampled_from_pictures(model, tmp_path, frames, num_inference_steps=2)
    assert_close(ours, theirs.sampled("a red disc", noise, steps=2, fps=16, pictures=pictures), atol=1e-3, rtol=0)


@pytest.mark.parametrize("frames", [(0,), (0, 9)], ids=["LTX2ImageToVideoPipeline", "LTX2ConditionPipeline"])
def test_sampling_from_pictures_matches_diffusers(model, tmp_path, monkeypatch, frames):
    """Without guidance, since diffusers rescales by a prediction for the given tokens, where Lightricks takes them."""
    sigmas = [1, 0.7, 0.3]
    ours, noise, pictures = sampled_from_pictures(model, tmp_path, frames, sigmas=sigmas, guidance_scale=1)
    images = list(map(Image.open, pictures.values()))
    kind = diffusers.LTX2ImageToVideoPipeline
    given = {"image": images[0]}
    start = noise[None]
    if len(images) > 1:  # its index counts latent frames, and the third of those begins at frame 9
        kind = diffusers.LTX2ConditionPipeline
        given = {"conditions": [LTX2VideoCondition(images[0], index=0), LTX2VideoCondition(images[1], index=2)]}
        start = torch.cat([noise.flatten(1).T, torch.zeros(6, 8)])[None]
    monkeypatch.setattr(
        f"{kind.__module__}.randn_tensor",
        lambda shape, **_: start if tuple(shape) == start.shape else torch.zeros(shape),
    )
    pipeline = kind.from_pretrained(model.name, scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    pipeline.tokenizer_padding_side = "left"  # as Gemma's real tokenizer pads
    pipeline.transformer.forward = partial(without_audio, pipeline.transformer.forward)
    unguided = {"guidance_scale": 1, "stg_scale": 0, "modality_scale": 1, "guidance_rescale": 0}
    unguided |= {f"audio_{name}": value for name, value in unguided.items()}
    size = {"height": 64, "width": 96, "num_frames": 17, "frame_rate": 16}
    raw = pipeline(prompt="a red disc", sigmas=sigmas, output_type="latent", **given, **unguided, **size).frames
    expected = pipeline._normalize_latents(raw, pipeline.vae.latents_mean, pipeline.vae.latents_std)[0]
    assert_close(ours, expected, atol=1e-3, rtol=0)


def without_audio(forward, **inputs):
    return forward(**inputs | {"isolate_modalities": True})


def test_shared_file_in_the_lightricks_loader_matches_the_merged_weights(
    theirs, video, base_velocity, export, merged_velocity
):
    (file,) = Exported(export.parent).weights
    error = theirs.velocity(theirs.transformer(file), video) - merged_velocity
    assert error.norm() < 0.01 * (merged_velocity - base_velocity).norm()


@pytest.mark.parametrize("file", [COMFYUI_FILE, DIFFUSERS_FILE])
def test_our_lora_in_the_lightricks_loader_matches_the_merged_weights(
    theirs, video, base_velocity, export, merged_velocity, file
):
    assert_differs(merged_velocity, base_velocity)
    assert_close(theirs.velocity(theirs.transformer(export / file), video), merged_velocity, **TOLERANCE)


def test_our_comfyui_lora_in_diffusers_matches_the_merged_weights(model, video, export, merged_velocity):
    pipeline = diffusers.LTX2Pipeline.from_pretrained(model.name)
    pipeline.load_lora_weights(export, weight_name=COMFYUI_FILE)
    assert_close(model.family.stock_velocities(pipeline.transformer, [video])[0], merged_velocity, **TOLERANCE)


def test_lightricks_lora_has_the_same_effect_in_our_loader_as_in_theirs(model, theirs, video, base_velocity, tmp_path):
    """The LoRA is saved as their trainer saves it. Like their distillation LoRA, it changes every linear layer."""
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules="all-linear")
    adapted = peft.get_peft_model(theirs.transformer(), config)
    random = torch.Generator().manual_seed(2)
    tensors = {
        name.replace("base_model.model.", "diffusion_model."): 0.1 * torch.randn(each.shape, generator=random)
        for name, each in peft.get_peft_model_state_dict(adapted).items()
    }
    file = tmp_path / "theirs.safetensors"
    save_file(tensors, file)
    expected = theirs.velocity(theirs.transformer(file, strength=0.7), video)
    assert_differs(expected, base_velocity)
    assert_close(our_velocity(model, video, f"{file}:0.7"), expected, **TOLERANCE)


def test_manuals_script_converts_a_diffusers_lora_for_the_lightricks_loader(
    theirs, video, export, merged_velocity, tmp_path, monkeypatch
):
    tensors = load_file(export / DIFFUSERS_FILE)
    renamed = {name.replace("diffusion_model.", "transformer."): each for name, each in tensors.items()}
    save_file(renamed, tmp_path / DIFFUSERS_FILE, {"format": "pt"})
    monkeypatch.chdir(tmp_path)
    exec(code_below("docs/reference/lora.md", "LTX-2's LoRAs"), {})
    assert_close(
        theirs.velocity(theirs.transformer(tmp_path / "ltx_lora.safetensors"), video), merged_velocity, **TOLERANCE
    )


def their_single_files(lightricks, folder, version):
    """Return a model's tensors by component under the names of Lightricks' checkpoints, and their metadata."""
    modules = []

    class Recording(lightricks.Lightricks):
        def _filled(self, module, component, diffusers_name):
            modules.append(super()._filled(module, component, diffusers_name))
            return modules[-1]

    theirs = Recording(folder, version)
    theirs.frames(theirs.latents(torch.zeros(1, 3, 64, 64, dtype=torch.uint8)))
    vae = {}
    for half, module in zip(("encoder", "decoder"), modules, strict=True):
        for name, weight in module.state_dict().items():
            vae[name if name.startswith("per_channel") else f"{half}.{name}"] = weight

    connectors = {}
    for name, weight in load_file(folder / "connectors" / lightricks.WEIGHTS).items():
        name = re.sub(r"^(\w*)text_proj_in", r"text_embedding_projection.\1aggregate_embed", name)
        name = re.sub(r"^(\w+)_connector", r"model.diffusion_model.\1_embeddings_connector", name)
        connectors[re.sub(r"norm_([qk])", r"\1_norm", name).replace("_blocks", "_1d_blocks")] = weight
    with safe_open(f"{folder}.safetensors", "pt") as file:
        config = json.loads(file.metadata()["config"])
    config["transformer"]["connector_attention_head_dim"] = 8 if version == "2" else 4
    config["vae"] = {"causal_decoder": version == "2"}
    return load_file(f"{folder}.safetensors"), vae, connectors, {"config": json.dumps(config)}


@pytest.mark.parametrize("is_repackaged", [False, True])
@torch.no_grad()
def test_single_files_compute_as_the_diffusers_folder_does(lightricks, version, tmp_path, is_repackaged):
    folder = write_model(tmp_path / "model", version, 2)
    transformer, vae, connectors, metadata = their_single_files(lightricks, folder, version)
    comfy = comfyui.ComfyUi(tmp_path)
    gemma = load_file(folder / "text_encoder/model.safetensors")
    gemma = {name.removeprefix("language_model."): each for name, each in gemma.items() if "language_model" in name}
    gemma["model.embed_tokens.weight"] = torch.randn(256 + 128, 16)
    save_file(
        {f"language_model.{name}": each for name, each in gemma.items()}, folder / "text_encoder/model.safetensors"
    )
    gemma_config = json.loads((folder / "text_encoder/config.json").read_text())
    gemma_config["text_config"]["vocab_size"] = 256 + 128
    (folder / "text_encoder/config.json").write_text(json.dumps(gemma_config))
    comfy.write("text_encoders/gemma_3_12B_it.safetensors", gemma, "fp32", comfyui.gemma_vocabulary())
    if is_repackaged:
        comfy.write("vae/LTX2_video_vae_bf16.safetensors", vae, "fp32", metadata=metadata)
        projection = {name: connectors.pop(name) for name in list(connectors) if name.startswith("text_")}
        comfy.write("text_encoders/ltx-2.3_text_projection_bf16.safetensors", projection, "fp32")
        vae = {}
    checkpoint = transformer | connectors | {f"vae.{name}": each for name, each in vae.items()}
    if is_repackaged:
        checkpoint = {name.removeprefix("model.diffusion_model."): each for name, each in checkpoint.items()}
        path = comfy.write("unet/ltx-2-dev-F32.gguf", checkpoint, "F32", metadata=metadata)
    else:
        path = comfy.write("checkpoints/ltx-2-dev.safetensors", checkpoint, "fp32", metadata=metadata)

    def results(model):
        encoder = model.family.vae(model, "fp32", CPU)
        latents, _ = encoder.encode(textured_frames)
        noisy = model.family.condition(model, latents[0], torch.tensor([700.0]), Conditions(text))
        (velocity,) = model.family.stock_velocities(load_module(model, "transformer", "fp32", CPU), [noisy])
        (embedding,) = model.family.text_encoder(model, "fp32", CPU).encode(["a red disc"])
        return latents, encoder.decode_to_floats(latents[0]), velocity, embedding

    expected = open_model(str(folder), Cache())
    textured_frames = torch.randint(256, (1, 9, 3, 64, 64), dtype=torch.uint8)
    text = torch.randn(8, expected.geometry.text_dim)
    found = open_model(str(path), Cache())
    tokenizer = expected.fetch(["tokenizer"]) / "tokenizer"
    shutil.rmtree(tokenizer)
    shutil.copytree(found.fetch(["tokenizer"]) / "tokenizer", tokenizer)
    torch.testing.assert_close(results(found), results(open_model(str(folder), Cache())))


def test_a_single_file_gemma_has_lightricks_config(lightricks, tmp_path):
    from ltx_core.text_encoders.gemma.config import GEMMA3_CONFIG_FOR_LTX

    expected = transformers.Gemma3Config.from_dict(GEMMA3_CONFIG_FOR_LTX.to_dict()).text_config
    with torch.device("meta"):
        weights = transformers.Gemma3TextModel(expected).state_dict()
    path = comfyui.write_header_only(
        tmp_path / "gemma.safetensors", {f"model.{name}": each for name, each in weights.items()}
    )
    formats = FAMILIES["ltx2"].single_files
    found = formats.format_of("text_encoder").config(formats.tensors("text_encoder", [path]))
    found = transformers.Gemma3Config.from_dict(found).text_config
    fields = ("rope_parameters", "layer_types", "sliding_window", "query_pre_attn_scalar", "rms_norm_eps", "head_dim")
    fields += ("num_attention_heads", "num_key_value_heads", "hidden_activation", "final_logit_softcapping")
    assert {name: getattr(found, name) for name in fields} == {name: getattr(expected, name) for name in fields}
