"""Tests of offloading transformer blocks to host memory during sampling."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks.published import write_configs
from fastvideo_core.files.cache import Cache
from fastvideo_core.models import velocities as offloading
from fastvideo_core.models.exports import ExportMetadata
from fastvideo_core.models.families import open_model
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.sampler import Sampler
from fastvideo_core.sampling.video_settings import PromptSettings
from tests.support.cuda import CUDA, simulated_cuda
from tests.support.ltx2 import write_ltx2

GIB = 2**30
TOKENS_AT_480P = 21 * 30 * 52
TOKENS_AT_720P = 21 * 45 * 80


def sampler_and_cases(model, **flags):
    settings = PromptSettings.parse({"model_path": model.name, "prompt": "a red disc"} | flags)
    cases = prompt_cases(settings, model)
    return Sampler(settings, model, cases), cases


@pytest.mark.parametrize(
    ("name", "gib", "tokens", "cached", "expected"),
    [
        ("Wan2.1-T2V-14B", 39, TOKENS_AT_480P, 0, False),
        ("Wan2.1-T2V-14B", 39, TOKENS_AT_720P, 0, True),
        ("Wan2.1-T2V-14B", 79, TOKENS_AT_720P, 0, False),
        ("Wan2.1-T2V-14B", 47, TOKENS_AT_480P, TOKENS_AT_480P, True),  # keys and values take 25 GiB
        ("Wan2.1-T2V-14B", 34, TOKENS_AT_480P, 0, True),  # room for the transformer's 33 GiB, but not for the VAE
        ("Wan2.1-I2V-14B-480P", 42, TOKENS_AT_480P, 0, True),  # room for all but CLIP's 2.3 GiB
        ("Wan2.1-T2V-1.3B", 23, TOKENS_AT_720P, 0, False),
    ],
)
def test_offloading_depends_on_model_size_video_size_and_free_gpu_memory(
    tmp_path, monkeypatch, name, gib, tokens, cached, expected
):
    model = open_model(str(write_configs(name, tmp_path / "model")), Cache())
    monkeypatch.setattr(offloading, "free_bytes", lambda _: gib * GIB)
    assert offloading.must_offload(model, "bf16", CUDA, tokens, cached) == expected


def test_offloading_is_decided_by_the_largest_video_of_the_job(tmp_path):
    (tmp_path / "p.txt").write_text("small --w 32 --h 32 --f 1\nlarge --w 1280 --h 720 --f 81")
    sampler, _ = sampler_and_cases(open_model("tiny", Cache()), prompt=(), prompt_file=tmp_path / "p.txt")
    with mock.patch("fastvideo_core.models.families.wan.velocities.must_offload", return_value=False) as decide:
        _ = sampler.velocities
    assert decide.call_args.args[3] == TOKENS_AT_720P


def assert_offloading_keeps_latents(model, monkeypatch, denoiser_of, **flags):
    flags |= {"transformer_precision": "fp32", "text_encoder_precision": "fp32"}
    sampler, (case,) = sampler_and_cases(model, **flags)
    expected = sampler.latents(case)
    monkeypatch.setattr(offloading, "free_bytes", lambda _: 0)
    with simulated_cuda():
        sampler, _ = sampler_and_cases(model, **flags)
        latents = sampler.latents(case).cpu()
    assert {weight.device.type for weight in denoiser_of(sampler).blocks.parameters()} == {"cpu"}
    torch.testing.assert_close(latents, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("block_frames", [pytest.param(None, marks=pytest.mark.slow), 1])
def test_offloading_does_not_change_a_students_output(monkeypatch, block_frames):
    student = {"timesteps": [1000, 500], "flow_shift": 5.0, "block_frames": block_frames}
    model = replace(open_model("tiny", Cache()), metadata=ExportMetadata(student=student))
    size = {"height": 16, "width": 16, "num_frames": 5}
    assert_offloading_keeps_latents(model, monkeypatch, lambda sampler: sampler._student_denoiser, **size)


@pytest.mark.slow
def test_offloading_does_not_change_ltx2_output(tmp_path, monkeypatch):
    model = open_model(str(write_ltx2(tmp_path / "model")), Cache())
    size = {"height": 64, "width": 64, "num_frames": 9, "num_inference_steps": 2}
    assert_offloading_keeps_latents(model, monkeypatch, lambda sampler: sampler.velocities._denoiser, **size)
