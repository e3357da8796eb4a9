"""Compares an in-context LoRA that fvflow has trained in fvflow, in diffusers' pipeline and in Lightricks' code."""

import pytest
import torch
import torch.nn.functional as F
from diffusers.pipelines.ltx2 import pipeline_ltx2_ic_lora
from PIL import Image
from torch.testing import assert_close

from fastvideo_core import GenerationSettings
from fastvideo_core.evaluation.generation import plan_generation
from fastvideo_core.models.audio import split_audio
from fastvideo_core.models.denoiser import Conditions
from fastvideo_core.models.lora.files import COMFYUI_FILE
from fastvideo_core.sampling.inputs import noise_for, with_audio_noise
from fastvideo_core.sampling.sampler import Sampler
from tests.peers import test_ltx2_with_lightricks as from_text
from tests.support.controls import SIZE, paired_folder, write_lossless
from tests.support.datasets import build
from tests.support.folders import write_picture
from tests.support.ltx2 import scale_for_audio_by_token
from tests.support.media import textured
from tests.support.training import trained

PROMPT = "a red disc moves"
CONTROL = textured(5, 9, 64, 96)  # half the size of the video
UNGUIDED = {"guidance_scale": 1, "stg_scale": 0, "modality_scale": 1, "guidance_rescale": 0}
UNGUIDED |= {f"audio_{name}": value for name, value in UNGUIDED.items()}

lightricks = from_text.lightricks
version = from_text.version


def write_lora(root, version, layers):
    """Write a model, a control, and a LoRA that has been trained on controls of half the size."""
    folder = from_text.write_model(root / "model", version, layers)
    size = SIZE | {"max_height": 128, "max_width": 128}
    build(paired_folder(root / "in", 1, side=128), root / "data", model_path=folder, control_downscale=2, **size)
    options = {"lora_rank": 2, "max_train_steps": 1, "learning_rate": 3e-2, "variants": "stock"}
    trained(root / "data", root / "run", model_path=folder, export_adapter_only=True, **options)
    write_lossless(root / "control.mkv", CONTROL)
    return root / "run/export" / COMFYUI_FILE


def our_request(root, control, **options):
    """Plan the video as `fvflow generate` does, and return its request and its latents."""
    places = {"model_path": root / "run", "control": root / control, "output_dir": root / "unused"}
    settings = GenerationSettings.parse(places | {"prompt": PROMPT, "height": 128, "width": 192} | options)
    (request,) = plan_generation(settings).requests
    return request, Sampler(settings, request.model, [request.case]).latents(request.case)


@pytest.fixture(scope="module")
def root(tmp_path_factory, version):
    root = tmp_path_factory.mktemp("in_context")
    write_lora(root, version, layers=2)
    write_picture(root / "control.png", CONTROL[0])
    return root


@pytest.mark.parametrize("control", ["control.mkv", "control.png"])
def test_video_with_sound_matches_diffusers_in_context_pipeline(root, control, monkeypatch):
    """There is no guidance, since diffusers rescales it by its predictions for the control, unlike Lightricks."""
    request, latents = our_request(root, control, num_inference_steps=3, solver="scheduler", guidance_scale=1)
    noise = noise_for(request.case, request.model.geometry, seed=0)
    audio_noise = with_audio_noise(Conditions(torch.zeros(0)), request.case, request.model, seed=0).audio

    def our_noise(shape, **_):
        """Return the noise of the packed video with its control, or else that of the audio."""
        if shape[-1] == len(noise):
            return F.pad(noise.flatten(1).T, (0, 0, 0, shape[1] - noise[0].numel()))[None]
        return audio_noise[None]

    monkeypatch.setattr(pipeline_ltx2_ic_lora, "randn_tensor", our_noise)
    pipeline = pipeline_ltx2_ic_lora.LTX2InContextPipeline.from_pretrained(root / "model")
    pipeline.tokenizer_padding_side = "left"  # as Gemma's own tokenizer says
    pipeline.load_lora_weights(root / "run/export", weight_name=COMFYUI_FILE)
    scale_for_audio_by_token(pipeline.transformer.time_embed, pipeline.transformer.av_cross_attn_video_scale_shift)

    def theirs(frames):
        reference = pipeline_ltx2_ic_lora.LTX2ReferenceCondition(list(map(Image.fromarray, frames)))
        size = {"height": 128, "width": 192, "num_frames": 9, "frame_rate": 16, "reference_downscale_factor": 2}
        raw = pipeline(PROMPT, None, reference, **size, **UNGUIDED, num_inference_steps=3, output_type="latent").frames
        return pipeline._normalize_latents(raw, pipeline.vae.latents_mean, pipeline.vae.latents_std)[0]

    ours, _ = split_audio(latents, noise.shape)
    frames = CONTROL if control.endswith(".mkv") else CONTROL[:1]
    assert_close(ours, theirs(frames), atol=1e-4, rtol=0)
    assert (ours - theirs(255 - frames)).abs().max() > 1e-2


def test_video_matches_lightricks_with_its_guidance_and_the_factor_in_the_header(lightricks, tmp_path):
    lora = write_lora(tmp_path, "2.3", layers=30)  # their guidance perturbs block 28
    request, ours = our_request(tmp_path, "control.mkv", num_inference_steps=2, with_audio=False)
    noise = noise_for(request.case, request.model.geometry, seed=0)
    control = torch.from_numpy(CONTROL).permute(0, 3, 1, 2)
    theirs = lightricks.Lightricks(tmp_path / "model", "2.3")
    assert_close(ours, theirs.sampled(PROMPT, noise, steps=2, fps=16, control=control, lora=lora), atol=1e-3, rtol=0)
