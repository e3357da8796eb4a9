"""Tests of distillation runs: flags, initial weights, exports, and sampling from the exported student."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel

from fastvideo_core import generate_from_prompts
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.command_settings import GenerationSettings
from fastvideo_core.files.cache import Cache
from fastvideo_core.media.encoding import PreviewVideo
from fastvideo_core.models.denoiser import KVCache
from fastvideo_core.models.families import open_model
from fastvideo_core.models.velocities import random_video
from fastvideo_core.sampling import student as sampling
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.sampler import Sampler
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.training.__main__ import settings_from
from fastvideo_core.training.methods.dmd.trainer import Distillation
from fastvideo_core.training.saving.export import diffusers_sampling, write_scheduler
from tests.support import reference
from tests.support.training import assert_identical, forecast, metrics, settings_for, steps_of, trained, weights

DMD = {"objective": "dmd", "student_every": 1, "max_train_steps": 2}
PROMPT = "a red disc moves left over blue and white dots"


def export_metadata(run):
    return json.loads((run / "export/fvflow.json").read_text())


def from_flags(line):
    return settings_from(f"--model_path tiny --data_path a --output_dir b {line}".split())


@pytest.fixture(scope="module")
def ode_init_export(data, tmp_path_factory):
    options = {"objective": "ode_init", "block_frames": 2, "student_timesteps": "1000,500", "lora_rank": 2}
    trained(data / "ode", run := tmp_path_factory.mktemp("ode_init"), **options)
    return run / "export"


@pytest.mark.parametrize(
    ("line", "timesteps"),
    [
        ("--dmd_denoising_steps 1000,757,522 --flow_shift 8", [1000, 757, 522]),
        ("--dmd_denoising_steps 1000,750,500,250 --warp_denoising_step", [1000, 937.5, 833.33, 625]),
        ("--student-timesteps 500,1000 --flow-shift 3", [1000, 750]),
    ],
)
def test_dmd_denoising_steps_are_shifted_only_with_the_warp_flag(line, timesteps):
    model = open_model("tiny", Cache())
    student = Distillation(from_flags(f"--objective dmd {line}").with_model_defaults(model), model).student
    assert [1000 * sigma for sigma in student.sigmas] == pytest.approx(timesteps, abs=0.01)


def test_fastvideo_distillation_flags_map_to_settings():
    settings = from_flags("""--objective self_forcing --real_score_model_path /m/large --real_score_guidance_scale 3.0
        --init_weights_from_safetensors /r/export/transformer/diffusion_pytorch_model.safetensors --use_ema True
        --dfake_gen_update_ratio 4 --fake_score_learning_rate 8e-6 --fake_score_betas 0.0,0.99 --betas 0.0,0.999
        --min_timestep_ratio 0.02 --same_step_across_blocks True --simulate_generator_forward --context_noise 0
        --independent_first_frame False --enable_gradient_masking --gradient_mask_last_n_frames 21""")
    assert settings.model_path == "/r/export"
    assert settings.teacher_path == "/m/large"
    assert settings.critic_path == "tiny"
    assert settings.guidance_scale == 4
    assert settings.ema_decay == 0.999
    assert settings.student_every == 4
    assert settings.critic_learning_rate == 8e-6
    assert settings.critic_betas == (0, 0.99)
    assert settings.betas == (0, 0.999)
    assert type(settings).parse(settings.model_dump(mode="json")) == settings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "flow_matching"}, "--student-every is for --objective dmd"),
        ({"student_timesteps": "750,500"}, "need 1000"),
        ({"guidance_scale": 4, "real_score_guidance_scale": 3}, "only one of them"),
        ({"init_weights_from_safetensors": "/m/lone.safetensors"}, "takes the export"),
        ({"context_noise": 5}, "context_noise"),
        ({"simulate_generator_forward": False}, "no latents to start from"),
        ({"model_path": "tiny-i2v"}, "--preprocess-task i2v"),
        ({"guidance_scale_2": 2}, "has one transformer"),
        ({"teacher_path": "tiny-i2v"}, "Give another --teacher-path"),
        ({"objective": "self_forcing", "block_frames": 2}, "Give --num-latent-t 2, or another --block-frames"),
        ({"objective": "self_forcing", "pack_tokens": 100}, "leave out --pack-tokens"),
        ({"num_height": 40}, "--num-height is 40"),
    ],
)
def test_invalid_distillation_settings_are_refused_before_anything_is_written(data, tmp_path, options, message):
    with pytest.raises(RequestError, match=message):
        trained(data / "text", tmp_path / "run", **DMD | options)
    assert not (tmp_path / "run").exists()


def test_sample_size_comes_from_the_flags_or_else_from_the_rows(data):
    def sizes(dataset, **options):
        steps = steps_of(settings_for(data / dataset, "unused", **DMD | {"max_train_steps": 4} | options))
        return {tuple(each.target.shape[1:]) for step in steps for each in step}

    assert sizes("mixed") == {(1, 6, 6), (2, 6, 6), (3, 6, 6)}
    assert sizes("mixed", objective="self_forcing") == {(3, 6, 6)}
    assert sizes("text", num_frames=17, num_height=16, num_width=32, num_latent_t=4) == {(4, 2, 4)}


def test_simulate_generator_forward_changes_the_student_loss(data, tmp_path):
    runs = [trained(data / "t2v", tmp_path / str(each), **DMD, simulate_generator_forward=each) for each in (0, 1)]
    assert runs[0][-1]["student_loss"] != runs[1][-1]["student_loss"]


def test_larger_teacher_is_supported_and_changing_the_teacher_blocks_resuming(data, tmp_path):
    teacher = shutil.copytree(reference.T2V, tmp_path / "teacher")
    config = WanTransformer3DModel.load_config(teacher / "transformer") | {"num_layers": 4}
    WanTransformer3DModel.from_config(config).save_pretrained(teacher / "transformer")
    options = DMD | {"lora_rank": 2, "guidance_scale": 1, "teacher_path": teacher}
    assert trained(data / "text", tmp_path / "run", **options)[0]["student_loss"] > 0.01
    sizes = [forecast(settings_for(data / "text", "a", **options | each)) for each in ({}, {"teacher_path": None})]
    assert sizes[0]["memory"]["weights"] > 2 * sizes[1]["memory"]["weights"]

    # Moving the teacher is harmless, but another teacher or video size is refused.
    trained(data / "text", tmp_path / "run", **options | {"teacher_path": teacher.rename(tmp_path / "moved")})
    for change, message in (({}, "the teacher's"), ({"teacher_path": tmp_path / "moved", "num_frames": 5}, "size")):
        with pytest.raises(RequestError, match=message):
            trained(data / "text", tmp_path / "run", **options | {"teacher_path": None} | change)


@pytest.mark.parametrize("start", ["model_path", "init_lora"])
def test_self_forcing_inherits_its_initial_schedule_and_resumes_bit_for_bit(data, ode_init_export, tmp_path, start):
    options = DMD | {"objective": "self_forcing", start: ode_init_export, "num_frames": 13, "ema_decay": 0.5}
    options |= {"max_train_steps": 4, "student_every": 2, "guidance_scale": 1}
    trained(data / "text", tmp_path / "straight", **options)
    for steps in (3, 4):
        trained(data / "text", tmp_path / "resumed", **options | {"max_train_steps": steps})
    assert_identical(tmp_path / "straight", tmp_path / "resumed")
    exported = export_metadata(tmp_path / "straight")
    assert exported["student"] == {"timesteps": [1000, 500], "flow_shift": 5, "block_frames": 2, "window_frames": 4}
    assert exported["teacher"]["model_path"] == "tiny"
    assert ["student_loss" in line for line in metrics(tmp_path / "straight")] == [False, True, False, True]
    ours, before = (
        weights(each)["blocks.0.attn1.to_q.weight"] for each in (tmp_path / "straight/export", ode_init_export)
    )
    assert 0 < (ours - before).abs().max() < 0.005


def test_student_export_samples_the_same_in_diffusers(data, tmp_path, monkeypatch):
    trained(data / "text", tmp_path, **DMD, dmd_denoising_steps="1000,757,522")
    model = open_model(str(tmp_path / "export"), Cache())
    sampling_settings = export_metadata(tmp_path)["sampling"]
    settings = GenerationSettings(model_path=model.name, output_dir="unused", prompt=PROMPT)
    (case,) = prompt_cases(settings, model)
    noises = list(torch.randn(3, 1, 16, 3, case.window.height // 8, case.window.width // 8))
    our_noises = iter(noises)
    diffusers_noises = iter(noises)
    monkeypatch.setattr("fastvideo_core.sampling.sampler.noise_for", lambda *_: next(our_noises)[0])
    monkeypatch.setattr(
        sampling, "add_noise", lambda clean, sigma, _: (1 - sigma) * clean + sigma * next(our_noises)[0]
    )
    ours = Sampler(settings, model, [case]).latents(case)

    pipeline = WanPipeline.from_pretrained(tmp_path / "export")
    scheduler = FlowMatchEulerDiscreteScheduler.__module__
    monkeypatch.setattr(f"{scheduler}.randn_tensor", lambda *_, **__: next(diffusers_noises, noises[0]))
    size = {"height": case.window.height, "width": case.window.width, "num_frames": 9}
    options = {name: sampling_settings[name] for name in ("num_inference_steps", "guidance_scale")}
    theirs = pipeline(PROMPT, latents=next(diffusers_noises), output_type="latent", **size, **options).frames[0]
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


@pytest.mark.parametrize("timesteps", [(1000,), (1000, 500), (1000, 750, 500, 250), (1000, 875, 750, 500, 250)])
def test_exported_scheduler_error_matches_the_documented_bound(tmp_path, timesteps):
    student = Student(timesteps, 5)
    export = shutil.copytree(reference.T2V, tmp_path / "export")
    write_scheduler(export, student.sigmas)
    scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained(export / "scheduler")
    scheduler.set_timesteps(len(timesteps))
    error = float((scheduler.timesteps - 1000 * torch.tensor(student.sigmas)).abs().max())
    assert f"within {error:.1f} of" in diffusers_sampling(student).how
    assert error < 0.5 or len(timesteps) == 5


def test_base_model_with_the_student_lora_samples_like_the_student(data, tmp_path):
    trained(data / "text", tmp_path / "run", **DMD, lora_rank=2, num_frames=5, num_height=32, num_width=32)
    shared = {"prompt": PROMPT, "output_dir": tmp_path / "videos"}
    (merged,) = generate_from_prompts(shared | {"model_path": tmp_path / "run"}).videos
    file = shutil.copy(tmp_path / "run/export/comfyui_lora.safetensors", tmp_path / "fast.safetensors")
    size = {"num_frames": 5, "height": 32, "width": 32}
    (adapted,) = generate_from_prompts(shared | size | {"model_path": "tiny", "lora": file}).videos
    first, second = (PreviewVideo.from_mp4(Path(each.video).read_bytes()).frames for each in (merged, adapted))
    assert abs(first.astype(float) - second).mean() < 1


def test_causal_student_generates_beyond_its_training_length_and_position_limit(ode_init_export):
    model = open_model(str(ode_init_export), Cache())
    settings = GenerationSettings(model_path=model.name, output_dir="unused", prompt=PROMPT, height=16, width=16)
    videos = {}
    cached_layers = []
    for frames in (21, 77):
        (case,) = prompt_cases(settings.model_copy(update={"num_frames": frames}), model)
        sampler = Sampler(settings, model, [case])
        sampler._student_denoiser.register_forward_hook(
            lambda _, given, __: cached_layers.append(given[1].layers.get(0))
        )
        videos[frames] = sampler.latents(case)
    assert videos[77].shape[1] == 20
    assert max(each[0].shape[1] for each in cached_layers if each) == 4

    # The output is the same when the video starts 5,000 frames later.
    denoiser = sampler._student_denoiser
    outputs = []
    blocks = [random_video(model, (2, 4, 4), torch.device("cpu"), seed) for seed in range(2)]
    for first in (0, 5000):  # only differences of position count
        past = KVCache(2)
        past.frames = first
        outputs.append([denoiser([block], past, remember=True)[0] for block in blocks])
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)


def test_rolling_kv_cache_matches_a_sliding_window_mask_in_diffusers():
    stock = WanTransformer3DModel.from_pretrained(reference.T2V / "transformer")
    model = open_model("tiny", Cache())
    videos = [random_video(model, (5, 4, 4), torch.device("cpu"), seed) for seed in range(2)]
    denoiser = model.family.denoiser(stock)
    past = KVCache(2)
    frame = torch.arange(20) // 4
    cached = [
        denoiser([type(each)(each.latents[:, [at]], each.timesteps, each.text) for each in videos], past, remember=True)
        for at in range(5)
    ]
    mask = (frame[:, None] >= frame) & (frame[:, None] - frame <= 2)
    for block in stock.blocks:
        block.attn1.register_forward_pre_hook(lambda _, given: (given[0], given[1], mask, *given[3:]))
    for at, each in enumerate(videos):
        masked = stock(each.latents[None], each.timesteps, each.text[None]).sample[0]
        torch.testing.assert_close(torch.cat([block[at] for block in cached], dim=1), masked, atol=2e-5, rtol=0)
