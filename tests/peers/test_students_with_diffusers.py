"""Samples students of I2V, TI2V and two experts with diffusers' pipelines, as the manual says to."""

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanImageToVideoPipeline, WanPipeline

from fastvideo_core import GenerationSettings, train_model
from fastvideo_core.files.cache import Cache
from fastvideo_core.sampling import student
from fastvideo_core.sampling.origins import open_trained
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.sampler import Sampler
from tests.support import reference
from tests.support.datasets import build
from tests.support.manual import code_below
from tests.support.media import sidecar_folder
from tests.support.published import write_published
from tests.support.training import settings_for

PROMPT = "a red disc moves left over blue and white dots"
SIZE = {"height": 32, "width": 32, "num_frames": 9}
DMD = {"objective": "dmd", "student_every": 1, "max_train_steps": 1, "student_timesteps": "1000,750,250"}


def distilled(root, layout, **options):
    """Distil a student, and return its base model and its export."""
    base = write_published(root / "base", layout)
    task = "text_only" if layout.endswith("-t2v") else "i2v"
    build(sidecar_folder(root / "clips", 1), root / "data", model_path=base, preprocess_task=task)
    train_model(settings_for(root / "data", root / "run", model_path=base, **DMD, **options))
    return base, root / "run/export"


def assert_pipeline_agrees(pipeline, export, monkeypatch):
    """Sample the same video with the pipeline and with fvflow, from the same noise at each step."""
    root = export.parents[1]
    image = {}
    if isinstance(pipeline, WanImageToVideoPipeline):
        image = {"image": reference.picture(reference.frames(root / "clips/0.mp4", 1, 32, 32))}
        image["image"].save(root / "image.png")
    request = {"model_path": export, "output_dir": root, "prompt": PROMPT, **SIZE}
    settings = GenerationSettings.parse(request | dict.fromkeys(image, root / "image.png"))
    model = open_trained(str(export), Cache())
    (case,) = prompt_cases(settings, model)
    start, *fresh = torch.randn(4, *model.geometry.latent_shape(9, 32, 32), generator=torch.Generator().manual_seed(0))
    our_noises = iter(fresh)
    their_noises = iter(fresh)
    monkeypatch.setattr("fastvideo_core.sampling.sampler.noise_for", lambda *_: start)
    monkeypatch.setattr(student, "add_noise", lambda clean, sigma, _: torch.lerp(clean, next(our_noises), sigma))
    scheduler = FlowMatchEulerDiscreteScheduler.__module__
    monkeypatch.setattr(f"{scheduler}.randn_tensor", lambda *_, **__: next(their_noises)[None])

    ours = Sampler(settings, model, [case]).latents(case)
    options = {"num_inference_steps": 3, "guidance_scale": 1, "latents": start[None], "output_type": "latent"}
    theirs = pipeline(prompt=PROMPT, **image, **SIZE, **options).frames[0]
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


@pytest.mark.parametrize("layout", ["2.1-i2v", "2.2-ti2v", "2.2-t2v"])
def test_diffusers_samples_the_same_video_from_a_full_student(tmp_path, monkeypatch, layout):
    _, export = distilled(tmp_path, layout)
    kind = WanPipeline if layout == "2.2-t2v" else WanImageToVideoPipeline
    assert_pipeline_agrees(kind.from_pretrained(export, dtype=torch.float32), export, monkeypatch)


def test_diffusers_samples_the_same_video_from_a_students_pair_of_loras(tmp_path, monkeypatch):
    base, export = distilled(tmp_path, "2.2-i2v", lora_rank=2, learning_rate=0.01)
    pipeline = WanImageToVideoPipeline.from_pretrained(base, dtype=torch.float32)
    names = {"pipeline": pipeline, "export": export}
    exec(code_below("docs/reference/distillation.md", "A student in diffusers", "python"), names)
    assert_pipeline_agrees(pipeline, export, monkeypatch)
