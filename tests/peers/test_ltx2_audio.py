"""Compares LTX-2's sound with Lightricks' ltx-core and ltx-pipelines, and with diffusers' pipeline."""

import importlib
import json

import diffusers
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from fastvideo_core import generate_from_prompts, open_dataset
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.audio import join_audio, split_audio
from fastvideo_core.models.denoiser import Conditions
from fastvideo_core.models.families import open_model
from fastvideo_core.models.lora.files import COMFYUI_FILE, DIFFUSERS_FILE
from fastvideo_core.models.velocities import DenoiserVelocities
from fastvideo_core.sampling.case_planner import plan_cases
from fastvideo_core.sampling.inputs import noise_for, with_audio_noise
from fastvideo_core.sampling.loop import sample_with_scheduler
from fastvideo_core.sampling.sampler import Sampler
from fastvideo_core.sampling.schedule import Stepping
from fastvideo_core.sampling.settings import Guidance
from tests.peers import test_ltx2_with_lightricks as without_sound
from tests.support import comfyui
from tests.support.datasets import build
from tests.support.sharing import Exported
from tests.support.sound import sound_of, write_clip
from tests.support.training import trained

CPU = torch.device("cpu")
SIZE = {"max_height": 64, "max_width": 64, "num_frames": 9, "train_fps": 16}
PROMPT = "a red disc moves"

lightricks = without_sound.lightricks
version = without_sound.version


@pytest.fixture(scope="module")
def their_audio(lightricks):
    return importlib.import_module("tests.support.lightricks_audio")


@pytest.fixture(scope="module")
def root(tmp_path_factory, version):
    root = tmp_path_factory.mktemp("audio")
    without_sound.write_model(root / "model", version, layers=2)
    write_clip(root / "clips/clip.mp4", flash=0.25, caption=PROMPT)
    build(root / "clips", root / "data", model_path=root / "model", **SIZE)
    return root


@pytest.fixture(scope="module")
def pipeline(root):
    return diffusers.LTX2Pipeline.from_pretrained(root / "model")


@pytest.fixture(scope="module")
@torch.no_grad()
def texts(pipeline, lightricks):
    """The video's and the audio's embedding of the prompt and of the negative prompt, by diffusers."""
    prompts = [PROMPT, lightricks.Lightricks.negative_prompt]
    video, audio, _ = pipeline.connectors(*pipeline.encode_prompt(prompts, do_classifier_free_guidance=False)[:2])
    return list(zip(video, audio, strict=True))


def with_sound(folder):
    return open_model(str(folder), Cache()).with_audio(True)


def noises():
    random = torch.Generator().manual_seed(0)
    return torch.randn(8, 2, 2, 3, generator=random), torch.randn(11, 4, generator=random)  # 9 frames at 20 fps


def our_sample(model, texts, steps, first_frame=None):
    noise, audio_noise = noises()
    conditions = Conditions(*(torch.cat(pair, dim=1) for pair in texts), fps=20, audio=audio_noise)
    if first_frame is not None:
        conditions = conditions.with_clean_frames(first_frame.expand(-1, 2, -1, -1), model.geometry)
    stepping = Stepping("euler", steps, model.defaults.sampling_shift)
    velocities = DenoiserVelocities(model, "fp32", CPU)
    return sample_with_scheduler(model, velocities, conditions, Guidance(3, 3), noise, stepping)


def test_the_stored_audio_text_is_the_pipelines(root, texts):
    assert_close(open_dataset(root / "data")[0]["audio_text_embedding"], texts[0][1], atol=1e-4, rtol=0)


def test_a_video_and_its_sound_match_diffusers_pipeline_with_its_guidance(root, pipeline):
    model = with_sound(root / "model")
    options = {"num_inference_steps": 2, "solver": "scheduler", "negative_prompt": "a disc"}
    settings = without_sound.validation_settings(root, model, **options)
    (case,) = plan_cases(settings, model)
    sampler = Sampler(settings, model, [case])
    latents = sampler.latents(case)
    ours, _ = sampler.renderer().render(case, latents, tiled=False)

    audio_noise = with_audio_noise(Conditions(torch.zeros(0)), case, model, settings.seed).audio
    frames, sound = pipeline(
        PROMPT,
        "a disc",
        height=64,
        width=64,
        num_frames=9,
        frame_rate=16,
        num_inference_steps=2,
        latents=noise_for(case, model.geometry, settings.seed).flatten(1).T[None],
        audio_latents=(audio_noise * pipeline.audio_vae.latents_std + pipeline.audio_vae.latents_mean)[None],
        output_type="np",
        return_dict=False,
    )
    assert sound.std() > 0.01
    assert_close(torch.from_numpy(ours.sound.samples), sound[0], atol=1e-4, rtol=0)
    assert abs(ours.frames - 255 * frames[0]).max() < 1


@pytest.mark.parametrize("has_first_frame", [False, True])
def test_sampling_matches_lightricks_with_all_of_its_guidance(
    lightricks, their_audio, root, version, texts, has_first_frame
):
    folder = root / "deep"
    if not folder.exists():
        without_sound.write_model(folder, version, layers=30)  # their guidance perturbs block 28 or 29
    short_texts = [[half[:16] for half in pair] for pair in texts]
    first_frame = torch.randn(8, 1, 2, 3, generator=torch.Generator().manual_seed(1)) if has_first_frame else None
    theirs = lightricks.Lightricks(folder, version)
    expected = their_audio.sampled(theirs, short_texts, *noises(), steps=2, fps=20, first_frame=first_frame)
    assert_close(our_sample(with_sound(folder), short_texts, 2, first_frame), join_audio(*expected), atol=1e-3, rtol=0)


def test_a_lora_with_sound_has_its_effect_in_the_lightricks_loader(lightricks, their_audio, root, version, texts):
    options = {"lora_rank": 2, "lora_alpha": 6, "max_train_steps": 2, "learning_rate": 3e-2, "variants": "stock"}
    trained(root / "data", root / "run", model_path=root / "model", **options)
    theirs = lightricks.Lightricks(root / "model", version)

    def their_audio_latents(lora):
        return their_audio.sampled(theirs, texts, *noises(), steps=1, fps=20, lora=lora)[1].flatten()

    theirs.levels = lambda steps: torch.tensor([1.0, 0.0])  # their scheduler cannot make one step
    _, merged = split_audio(our_sample(with_sound(root / "run/export"), texts, 1), noises()[0].shape)
    effect = (merged - their_audio_latents(None)).norm()
    assert effect > 0.1
    (shared,) = Exported(root / "run").weights
    for file in (root / "run/export" / DIFFUSERS_FILE, root / "run/export" / COMFYUI_FILE, shared):
        assert (their_audio_latents(file) - merged).norm() < 0.01 * effect


@pytest.fixture(scope="module")
def networks(their_audio, version):
    return their_audio.SoundNetworks(version)


def write_checkpoint(lightricks, root, version, networks, folder, *, is_repackaged):
    """Write the model as Lightricks' checkpoint, or with its audio in a file of its own, as Kijai publishes it."""
    transformer, vae, connectors, metadata = without_sound.their_single_files(lightricks, root / "model", version)
    metadata = {"config": json.dumps(json.loads(metadata["config"]) | networks.config)}
    checkpoint = transformer | connectors | {f"vae.{name}": each for name, each in vae.items()}
    comfy = comfyui.ComfyUi(folder)
    if is_repackaged:
        comfy.write("vae/LTX2_audio_vae_bf16.safetensors", networks.tensors(), "fp32", metadata=metadata)
    else:
        checkpoint |= networks.tensors()
    gemma = load_file(root / "model/text_encoder/model.safetensors")
    gemma = {name.removeprefix("language_model."): each for name, each in gemma.items() if "language_model" in name}
    gemma["model.embed_tokens.weight"] = torch.randn(256 + 128, 16)
    comfy.write("text_encoders/gemma_3_12B_it.safetensors", gemma, "fp32", comfyui.gemma_vocabulary())
    return comfy.write("checkpoints/ltx-2-dev.safetensors", checkpoint, "fp32", metadata=metadata)


@pytest.mark.parametrize("is_repackaged", [False, True])
def test_single_files_encode_and_decode_sound_as_lightricks_does(
    lightricks, root, version, networks, tmp_path, is_repackaged
):
    model = with_sound(write_checkpoint(lightricks, root, version, networks, tmp_path, is_repackaged=is_repackaged))
    codec = model.family.audio_codec(model, CPU)
    samples = 0.2 * torch.randn(2, 9000, generator=torch.Generator().manual_seed(0))
    latents = networks.latents(samples)
    assert_close(codec.encode(samples), latents, atol=1e-4, rtol=0)
    expected = networks.sound(latents)
    ours = codec.decode(latents)
    assert ours.rate == expected.sampling_rate
    assert expected.waveform.std() > 0.01
    assert_close(torch.from_numpy(ours.samples), expected.waveform, atol=1e-4, rtol=0)


def test_a_fine_tune_of_a_checkpoint_is_exported_with_its_sound(lightricks, root, version, networks, tmp_path):
    checkpoint = write_checkpoint(lightricks, root, version, networks, tmp_path, is_repackaged=False)
    build(root / "clips", tmp_path / "data", model_path=checkpoint, **SIZE)
    trained(tmp_path / "data", tmp_path / "run", model_path=checkpoint, max_train_steps=1)
    video = {"prompt": PROMPT, "height": 64, "width": 64, "num_frames": 9, "num_inference_steps": 1}
    (generated,) = generate_from_prompts(
        video | {"model_path": tmp_path / "run", "output_dir": tmp_path / "out"}
    ).videos
    assert sound_of(generated.video)[0].any()

    pipeline = diffusers.LTX2Pipeline.from_pretrained(tmp_path / "run/export")
    latents = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
    raw = pipeline._denormalize_audio_latents(
        latents[None], pipeline.audio_vae.latents_mean, pipeline.audio_vae.latents_std
    )
    with torch.no_grad():
        sound = pipeline.vocoder(pipeline.audio_vae.decode(pipeline._unpack_audio_latents(raw, 5, 2)).sample)
    assert_close(sound[0], networks.sound(latents).waveform, atol=1e-4, rtol=0)
