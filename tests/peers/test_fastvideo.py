"""Compares our training and sampling with FastVideo's own trainers and pipelines, on our datasets and students.

FastVideo computes in bfloat16 whatever it is asked, and we compute in float32 here. That sets the tolerances.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from diffusers import AutoencoderKLWan
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

from benchmarks.fastvideo_launcher import as_arguments, model_for_fastvideo, run_beside_fastvideo
from fastvideo_core import GenerationSettings, open_dataset
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families import open_model
from fastvideo_core.sampling import student
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.sampler import Sampler
from fastvideo_core.training.data.loader import Batch
from fastvideo_core.training.methods.dmd import trainer as distillation
from tests.support import reference
from tests.support.datasets import build
from tests.support.manual import code_below
from tests.support.media import textured, write_video
from tests.support.published import edit_json, write_published
from tests.support.trainers import trainer_of
from tests.support.training import trained

PROMPT = "a red disc moves left over blue and white dots"
HEIGHT = 32
WIDTH = 48
FRAMES = 21
TRAINERS = {
    "t2v": "wan_training_pipeline:WanTrainingPipeline",
    "i2v": "wan_i2v_training_pipeline:WanI2VTrainingPipeline",
    "ode_trajectory": "ode_causal_pipeline:ODEInitTrainingPipeline",
    "text_only": "wan_distillation_pipeline:WanDistillationPipeline",
    "i2v_student": "wan_i2v_distillation_pipeline:WanI2VDistillationPipeline",
}
FINE_TUNED = ("t2v", "i2v")
COMMON_FLAGS = {"inference_mode": False, "dit_precision": "fp32", "seed": 3}
COMMON_FLAGS |= {"num_height": HEIGHT, "num_width": WIDTH, "num_frames": FRAMES, "num_latent_t": 6}
COMMON_FLAGS |= {"train_batch_size": 1, "train_sp_batch_size": 1, "gradient_accumulation_steps": 1}
COMMON_FLAGS |= {"num_gpus": 1, "sp_size": 1, "tp_size": 1, "hsdp_replicate_dim": 1, "hsdp_shard_dim": 1}
COMMON_FLAGS |= {"dataloader_num_workers": 0, "max_train_steps": 1, "learning_rate": 0, "training_cfg_rate": 0}
COMMON_FLAGS |= {"weight_decay": 0, "max_grad_norm": 1, "ema_start_step": 0}


def write_models(root):
    """Write both models. FastVideo expects 257 image tokens, so the I2V model gets a CLIP that produces as many."""
    shutil.copytree(reference.T2V, root / "t2v-model")
    model = write_published(root / "i2v-model", "2.1-i2v")
    config = CLIPVisionConfig.from_pretrained(model / "image_encoder", image_size=224)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        CLIPVisionModelWithProjection(config).save_pretrained(model / "image_encoder")
    edit_json(model / "image_processor/preprocessor_config.json", size={"height": 224, "width": 224})


def write_rows(root):
    """Build a one-row dataset for each of FastVideo's trainers."""
    (root / "clips").mkdir()
    write_video(root / "clips/a.mp4", textured(0, FRAMES, HEIGHT, WIDTH), 16)
    (root / "clips/a.txt").write_text(PROMPT)
    (root / "prompts.txt").write_text(PROMPT)
    size = {"max_height": HEIGHT, "max_width": WIDTH, "num_frames": FRAMES}
    for task in FINE_TUNED:
        build(root / "clips", root / task, preprocess_task=task, model_path=root / f"{task}-model", **size)
    build(root / "prompts.txt", root / "text_only", preprocess_task="text_only", **size)
    # Its trainer takes states 0, 12, 24 and 36, whatever their timesteps are.
    rollout = {"preprocess_task": "ode_trajectory", "num_inference_steps": 48, "keep_states": "all", "flow_shift": 5}
    build(root / "prompts.txt", root / "ode_trajectory", guidance_scale=1, **rollout, **size)


def training_jobs(root):
    """Return the trainer class and flags for each FastVideo training job."""
    t2v = model_for_fastvideo(reference.T2V, root, "t2v")
    # The I2V trainer starts from an export of ours, which must have every weight that FastVideo insists on.
    trained(root / "i2v", root / "i2v-run", model_path=root / "i2v-model", max_train_steps=1, learning_rate=0)
    i2v = root / "i2v-run/export"
    common = COMMON_FLAGS | {"output_dir": root / "unused"}
    task_flags = {
        "ode_trajectory": {"flow_shift": 5, "override_transformer_cls_name": "CausalWanTransformer3DModel"},
        "text_only": {"real_score_model_path": t2v, "fake_score_model_path": t2v, "generator_update_interval": 1}
        | {"flow_shift": 8, "dmd_denoising_steps": "1000,757,522", "real_score_guidance_scale": 3.5},  # FastWan's
    }
    switches = {"ode_trajectory": ["--warp_denoising_step"], "text_only": ["--simulate_generator_forward"]}
    task_flags["i2v_student"] = task_flags["text_only"] | {"real_score_model_path": i2v, "fake_score_model_path": i2v}
    switches["i2v_student"] = switches["text_only"]
    jobs = {}
    for task, trainer in TRAINERS.items():
        rows = task.removesuffix("_student")
        flags = dict.fromkeys(["model_path", "pretrained_model_name_or_path"], i2v if rows == "i2v" else t2v)
        flags |= common | task_flags.get(task, {}) | {"data_path": root / rows / "combined_parquet_dataset"}
        jobs[task] = {"trainer": trainer, "flags": as_arguments(flags) + switches.get(task, [])}
    return jobs


def sampling_jobs(root):
    """Train two students, and give them to FastVideo as the manual says."""
    options = {"max_train_steps": 1, "student_every": 1, "guidance_scale": 2, "flow_shift": 5, "last_step_only": True}
    for objective in ("dmd", "self_forcing"):
        trained(root / "text_only", root / objective, objective=objective, **options)

    sigmas = json.loads((root / "dmd/export/fvflow.json").read_text())["sampling"]["sigmas"]
    dmd = {"model_path": str(root / "dmd/export"), "override_pipeline_cls_name": "WanDMDPipeline"}
    dmd["dmd_denoising_steps"] = [round(1000 * sigma) for sigma in sigmas]

    copy = shutil.copytree(root / "self_forcing/export", root / "causal")
    scheduler = code_below("docs/reference/distillation.md", "A student in FastVideo", "json")
    (copy / "scheduler/scheduler_config.json").write_text(scheduler)
    causal = {"model_path": str(copy), "override_pipeline_cls_name": "WanCausalDMDPipeline"}
    causal["override_transformer_cls_name"] = "CausalWanTransformer3DModel"
    causal["dmd_denoising_steps"] = [1000, 750, 500, 250]

    request = {"prompt": PROMPT, "height": HEIGHT, "width": WIDTH, "num_frames": FRAMES}
    return {"dmd": {"options": dmd, "request": request}, "self_forcing": {"options": causal, "request": request}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peer")
    write_models(folder)
    write_rows(folder)
    return folder


@pytest.fixture(scope="module")
def theirs(root):
    """What FastVideo computed in each job. One process runs them all, since it takes long to start."""
    (root / "jobs.json").write_text(json.dumps(training_jobs(root) | sampling_jobs(root)))
    files = [str(root / "jobs.json"), str(root / "results.pt")]
    run_beside_fastvideo(Path(__file__).with_name("fastvideo_jobs.py"), files)
    return torch.load(root / "results.pt")


def relative_error(ours, theirs):
    """Return the L2 norm of the difference, divided by the norm of FastVideo's tensor."""
    assert ours.shape == theirs.shape
    return float((ours.detach() - theirs).norm() / theirs.norm())


def channels_first(video):
    """From FastVideo's [1, t, C, h, w] to our [C, t, h, w]."""
    return video[0].transpose(0, 1).float()


def first_row(root, task):
    return open_dataset(str(root / task))[0]


def step_on(trainer, example):
    return trainer.step(1, [Batch([example], torch.ones(1))])


@pytest.fixture(params=FINE_TUNED)
def fine_tuning(request, root, theirs, monkeypatch):
    """Return our trainer, our example with FastVideo's noise and noise level, and FastVideo's recorded step."""
    step = theirs[request.param]
    trainer = trainer_of(model_path=root / f"{request.param}-model", training_cfg_rate=0)
    with monkeypatch.context() as patch:
        patch.setattr(trainer.objective, "_draw_sigma", lambda *_: step["sigma"].reshape(()))
        patch.setattr(torch, "randn", lambda *_, **__: step["noise"][0][0])
        example = trainer.objective.example(first_row(root, request.param), torch.Generator())
    return trainer, example, step


def test_fine_tuning_model_input_matches_fastvideo(fine_tuning):
    _, example, step = fine_tuning
    assert relative_error(example.video.latents, step["calls"][0]["hidden_states"][0]) < 0.01


def test_fine_tuning_target_matches_fastvideo(fine_tuning):
    _, example, step = fine_tuning
    assert relative_error(example.target, step["target"][0]) < 0.01


def test_fine_tuning_prediction_matches_fastvideo(fine_tuning):
    trainer, example, step = fine_tuning
    assert relative_error(trainer.velocities([example])[0], step["calls"][0]["output"][0]) < 0.02


def test_fine_tuning_loss_and_gradient_norm_match_fastvideo(fine_tuning):
    trainer, example, step = fine_tuning
    metrics = step_on(trainer, example)
    assert metrics["train_loss"] == pytest.approx(step["loss"], rel=0.01)
    assert metrics["grad_norm"] == pytest.approx(step["grad_norm"], rel=0.03)


def test_ode_initialisation_step_matches_fastvideo(root, theirs, monkeypatch):
    step = theirs["ode_trajectory"]
    (call,) = step["calls"]
    levels = torch.tensor([1000, 937.5, 833.3, 625, 0])
    drawn = (call["timestep"][0, ::3, None] - levels).abs().argmin(dim=1)
    assert len(set(drawn.tolist())) == 2  # or the blocks' own timesteps would go untested
    trainer = trainer_of(objective="ode_init", flow_shift=5)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "randint", lambda *_, **__: drawn)
        example = trainer.objective.example(first_row(root, "ode_trajectory"), torch.Generator())
    assert relative_error(example.video.latents, call["hidden_states"][0]) < 0.01
    metrics = step_on(trainer, example)
    assert metrics["train_loss"] == pytest.approx(step["loss"], rel=0.02)
    assert metrics["grad_norm"] == pytest.approx(step["grad_norm"], rel=0.03)


def distiller_at(root, job, timestep, noise, monkeypatch):
    """Return our DMD trainer, patched to use FastVideo's timestep and noise, and its example for the row."""
    rows, model = ("i2v", root / "i2v-model") if job == "i2v_student" else (job, "tiny")
    size = {"num_height": HEIGHT, "num_width": WIDTH, "num_frames": FRAMES}
    trainer = trainer_of(objective="dmd", model_path=model, flow_shift=1, **size)
    trainer.objective.negative_text = torch.zeros(512, 32)
    monkeypatch.setattr(distillation, "uniform", lambda *_: float(timestep) / 1000)
    monkeypatch.setattr(distillation, "add_noise", lambda *_: channels_first(noise))
    return trainer, trainer.objective.example(first_row(root, rows), torch.Generator())


@pytest.mark.parametrize("job", ["text_only", "i2v_student"])
def test_dmd_student_gradient_matches_fastvideo_at_the_published_guidance(root, theirs, job, monkeypatch):
    step = theirs[job]["student"]
    noise = theirs[job]["noise"][4]  # after one that is not used, and the three of the student's sample
    trainer, example = distiller_at(root, job, step["dmd_timestep"], noise, monkeypatch)
    (gradient,) = trainer.gradients([example], [channels_first(step["generator_pred_video"])])
    assert float(gradient.square().mean() / 2) == pytest.approx(step["loss"], rel=0.03)
    critic_minus_teacher = channels_first(step["faker_score_pred_video"]) - channels_first(
        step["real_score_pred_video"]
    )
    assert relative_error(gradient / gradient.norm(), critic_minus_teacher / critic_minus_teacher.norm()) < 0.05


@pytest.mark.parametrize("job", ["text_only", "i2v_student"])
def test_dmd_critic_loss_matches_fastvideo(root, theirs, job, monkeypatch):
    step = theirs[job]["critic"]
    trainer, example = distiller_at(root, job, step["fake_score_timestep"], theirs[job]["noise"][-1], monkeypatch)
    sample = student.Prediction(0, 1.0, [], [channels_first(step["generator_pred_video"])])
    monkeypatch.setattr(trainer, "_sample_videos", lambda *_: ([sample], None))
    assert trainer.losses([example]).item() == pytest.approx(step["loss"], rel=0.02)


def our_latents(export, draws, monkeypatch, **options):
    """Sample as `fvflow generate` does, but with FastVideo's noise."""
    size = {"height": HEIGHT, "width": WIDTH, "num_frames": FRAMES}
    settings = GenerationSettings(model_path=str(export), output_dir="unused", prompt=PROMPT, **size)
    model = open_model(str(export), Cache())
    (case,) = prompt_cases(settings, model)
    first, *later = draws
    start = first[0] if first.shape[1] == 16 else channels_first(first)  # its two pipelines differ in their layout
    fresh = map(channels_first, later)
    monkeypatch.setattr("fastvideo_core.sampling.sampler.noise_for", lambda *_: start)
    monkeypatch.setattr(student, "add_noise", lambda clean, sigma, _: torch.lerp(clean, next(fresh), sigma))
    latents = Sampler(settings.model_copy(update=options), model, [case]).latents(case)
    assert next(fresh, None) is None
    return latents


@pytest.mark.parametrize("objective", ["dmd", "self_forcing"])
def test_fastvideo_pipeline_samples_the_same_video_from_our_student(root, theirs, objective, monkeypatch):
    sampled = theirs[objective]
    latents = our_latents(root / objective / "export", sampled["noise"], monkeypatch)
    assert relative_error(latents, sampled["latents"][0]) < 0.03

    vae = AutoencoderKLWan.from_pretrained(reference.T2V / "vae").requires_grad_(False)
    mean = torch.tensor(vae.config.latents_mean).view(-1, 1, 1, 1)
    deviation = torch.tensor(vae.config.latents_std).view(-1, 1, 1, 1)
    video = (vae.decode((latents * deviation + mean)[None]).sample + 1) / 2
    assert relative_error(video, sampled["video"]) < 0.02


@pytest.mark.parametrize("objective", ["dmd", "self_forcing"])
def test_sampling_with_a_wrong_shift_differs_from_fastvideo(root, theirs, objective, monkeypatch):
    sampled = theirs[objective]
    latents = our_latents(root / objective / "export", sampled["noise"], monkeypatch, flow_shift=8.0)
    assert relative_error(latents, sampled["latents"][0]) > 0.06
