"""Tests of the clean tokens in LTX-2's sequence: a first frame, keyframes and references."""

import pytest
import torch
from diffusers import LTX2ConditionPipeline
from torch.testing import assert_close

from fastvideo_core.files.cache import Cache
from fastvideo_core.models.conditions import CLEAN_FIRST_FRAME
from fastvideo_core.models.denoiser import CleanLatents, Conditions
from fastvideo_core.models.families import open_model
from fastvideo_core.models.loading import load_module
from tests.support.ltx2 import write_ltx2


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
