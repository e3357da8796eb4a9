"""Tests of the clean tokens in LTX-2's sequence: a first frame, keyframes and references."""

import pytest
import torch
from diffusers import LTX2ConditionPipeline
from torch.testing import assert_close

from fastvideo_core.files.cache import Cache
from fastvideo_core.models.audio import split_audio
from fastvideo_core.models.conditions import CLEAN_FIRST_FRAME
from fastvideo_core.models.denoiser import CleanLatents, Conditions, DenoiserInput
from fastvideo_core.models.families import open_model
from fastvideo_core.models.loading import load_module
from tests.support.ltx2 import scale_for_audio_by_token, write_ltx2


@pytest.mark.parametrize("version", ["2", "2.3"])
@torch.no_grad()
def test_clean_tokens_are_laid_out_as_in_diffusers_pipelines(tmp_path, version):
    model = open_model(str(write_ltx2(tmp_path, version)), Cache())
    pipeline = LTX2ConditionPipeline.from_pretrained(tmp_path)
    random = torch.Generator().manual_seed(0)
    noisy, first, keyframe, reference = (
        torch.randn(8, *sides, generator=random) for sides in ((3, 2, 4), (1, 2, 4), (1, 2, 4), (3, 1, 2))
    )
    text = torch.randn(5, model.geometry.text_dim, generator=random)
    appended = (CleanLatents(keyframe, frame=13), CleanLatents(reference, scale=2))
    conditions = Conditions(text, tensors={CLEAN_FIRST_FRAME: first}, fps=10, appended=appended)
    video = model.family.condition(model, noisy, torch.tensor([700.0]), conditions)
    (ours,) = model.family.denoiser(load_module(model, "transformer", "fp32", torch.device("cpu")))([video])

    rope = pipeline.transformer.rope
    positions = [
        rope.prepare_video_coords(1, 3, 2, 4, "cpu", fps=10),
        pipeline._prepare_keyframe_coords(1, 2, 4, 13, 1, 10, "cpu"),
        rope.prepare_video_coords(1, 3, 1, 2, "cpu", fps=10) * torch.tensor([1, 2, 2]).view(3, 1, 1),
    ]
    pieces = (first, noisy[:, 1:], keyframe, reference)
    expected = pipeline.transformer(
        torch.cat([pipeline._pack_latents(piece[None]) for piece in pieces], dim=1),
        torch.zeros(1, 1, 4),
        text[None],
        torch.zeros(1, 1, 16 if version == "2" else 8),
        torch.tensor([[0.0] * 8 + [700.0] * 16 + [0.0] * 14]),
        audio_timestep=torch.tensor([700.0]),
        sigma=torch.tensor([700.0]),
        video_coords=torch.cat(positions, dim=2),
        audio_num_frames=1,
        isolate_modalities=True,
    ).sample
    assert_close(ours, pipeline._unpack_latents(expected[:, :24], 3, 2, 4)[0])


@torch.no_grad()
def test_sound_hears_a_clean_frame_at_its_own_timestep_through_a_gate_at_sigma(tmp_path):
    model = open_model(str(write_ltx2(tmp_path, "2.3")), Cache()).with_audio(True)
    random = torch.Generator().manual_seed(0)
    latents, audio, text = (torch.randn(shape, generator=random) for shape in ((8, 2, 2, 2), (5, 4), (3, 32)))
    video = DenoiserInput(latents, torch.tensor([0.0, 700.0]), text, fps=24, audio=audio)
    (ours,) = model.family.denoiser(load_module(model, "transformer", "fp32", torch.device("cpu")))([video])

    transformer = load_module(model, "transformer", "fp32", torch.device("cpu"))
    scale_for_audio_by_token(transformer.time_embed, transformer.av_cross_attn_video_scale_shift)
    sizes = {"num_frames": 2, "height": 2, "width": 2, "audio_num_frames": 5}
    sigma = torch.tensor([700.0])
    timesteps = {"timestep": torch.tensor([[0.0] * 4 + [700.0] * 4]), "audio_timestep": sigma, "sigma": sigma}
    inputs = latents.flatten(1).T[None], audio[None], text[None, :, :24], text[None, :, 24:]
    expected = transformer(*inputs, **timesteps, **sizes, use_cross_timestep=True).audio_sample
    assert_close(split_audio(ours, latents.shape)[1], expected.flatten())
