"""Tests that sampling follows Wan's official code. Expected numbers come from the Wan2.1 and Wan2.2 repositories."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.published import write_configs
from fastvideo_core import generate_from_prompts
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.command_settings import JudgingSettings
from fastvideo_core.evaluation.judging import plan_judging
from fastvideo_core.evaluation.validation import plan_validation
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.defaults import ENGLISH_NEGATIVE_PROMPT
from fastvideo_core.models.exports import ExportMetadata
from fastvideo_core.models.families import open_model
from fastvideo_core.sampling.case_planner import plan_cases
from fastvideo_core.sampling.loop import scheduler_for
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.sampler import Sampler
from fastvideo_core.sampling.schedule import Stepping
from fastvideo_core.sampling.video_settings import PromptSettings, ValidationSettings
from fastvideo_core.sampling.video_store import key_of_video, reproduction_settings
from tests.support import reference
from tests.support.datasets import build
from tests.support.media import sidecar_folder
from tests.support.published import edit_json
from tests.support.training import trained

NOISE = torch.zeros(16, 1, 2, 2)
SMALL = {"height": 16, "width": 16, "num_frames": 1}
STUDENT = {"student": {"timesteps": [1000, 500], "flow_shift": 5.0}}
SHA256_OF_THE_NEGATIVE_PROMPT = "ce96e0324e4b54ce4b6e867f669ca520952e1a34cc116543516b1897f0d3c47e"


def published_model(name, folder):
    return open_model(str(write_configs(name, folder / "model")), Cache())


def tiny_model(**changes):
    return replace(open_model("tiny", Cache()), **changes)


def settings_and_case(model, **flags):
    settings = PromptSettings.parse({"model_path": model.name, "prompt": "a red disc"} | flags)
    return settings, prompt_cases(settings, model)[0]


def default_scheduler(model, height, width):
    settings = PromptSettings.parse({"model_path": model.name})
    return scheduler_for(model, settings.stepping(model, settings.steps_for(model), height, width), NOISE)


def sample_latents(model, **flags):
    settings, case = settings_and_case(model, **SMALL | flags)
    return Sampler(settings, model, [case]).latents(case)


@pytest.mark.parametrize(
    ("name", "size", "steps", "first_middle_and_last"),
    [
        ("Wan2.1-T2V-1.3B", (480, 832), 50, [0.999875, 0.888691, 0.140228]),
        ("Wan2.1-T2V-14B", (480, 832), 50, [0.9998, 0.833055, 0.092507]),
        ("Wan2.1-I2V-14B-480P", (832, 480), 40, [0.999666, 0.749625, 0.071361]),
        ("Wan2.1-I2V-14B-720P", (480, 832), 40, [0.999666, 0.749625, 0.071361]),
        ("Wan2.1-I2V-14B-720P", (720, 1280), 40, [0.9998, 0.833055, 0.113533]),
        ("Wan2.1-FLF2V-14B-720P", (720, 1280), 50, [0.999937, 0.941066, 0.245964]),
        ("Wan2.2-T2V-A14B", (720, 1280), 40, [0.999917, 0.922935, 0.23511]),
        ("Wan2.2-I2V-A14B", (480, 832), 40, [0.9998, 0.833055, 0.113533]),
        ("Wan2.2-TI2V-5B", (704, 1280), 50, [0.9998, 0.833055, 0.092507]),
    ],
)
def test_default_sigmas_match_the_official_code(tmp_path, name, size, steps, first_middle_and_last):
    sigmas = default_scheduler(published_model(name, tmp_path), *size).sigmas
    assert len(sigmas) == steps + 1
    assert sigmas[[0, steps // 2, steps - 1]].tolist() == pytest.approx(first_middle_and_last, abs=1e-6)


@pytest.mark.parametrize(("name", "expected"), [("Wan2.2-T2V-A14B", 26), ("Wan2.2-I2V-A14B", 15)])
def test_high_noise_expert_step_count_matches_the_official_code(tmp_path, name, expected):
    model = published_model(name, tmp_path)
    experts = [model.expert_at(timestep / 1000) for timestep in default_scheduler(model, 720, 1280).timesteps.tolist()]
    assert experts.count("transformer") == expected


def solve_toy_problem(stepping):
    """Integrate an arbitrary velocity field from a fixed starting point and return the final state."""
    scheduler = scheduler_for(tiny_model(), stepping, NOISE)
    state = torch.tensor([1.0, -0.5, 0.25]).view(1, 1, 1, 1, 3)
    for timestep in scheduler.timesteps:
        state = scheduler.step(torch.sin(3 * state) + timestep / 1000 * state, timestep, state).prev_sample
    return state.flatten().tolist()


@pytest.mark.parametrize(
    ("solver", "expected"),
    [("unipc", [-0.1690294, 0.0715438, -0.0350612]), ("dpm++", [-0.1698584, 0.0680889, -0.0333086])],
)
def test_solver_result_matches_the_official_code(solver, expected):
    assert solve_toy_problem(Stepping(solver, 6, 5.0)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("solver", "expected"), [("euler", -(0.4 + 0.6 * 0.6)), ("multistep", -(0.4 + 0.6 * 0.3))])
def test_explicit_sigmas_are_used_without_shifting(solver, expected):
    """The velocity equals sigma. Euler's second step uses its value at 0.6; multistep extrapolates it to 0.3."""
    scheduler = scheduler_for(tiny_model(), Stepping(solver, 2, sigmas=(1.0, 0.6)), NOISE)
    state = torch.zeros(1)
    for timestep in scheduler.timesteps:
        state = scheduler.step(timestep[None] / 1000, timestep, state).prev_sample
    assert float(state) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "addition"),
    [
        ("Wan2.1-T2V-1.3B", ""),
        ("Wan2.1-I2V-14B-480P", "镜头晃动，"),
        ("Wan2.1-FLF2V-14B-720P", "镜头切换，镜头晃动，"),
        ("Wan2.2-I2V-A14B", ""),
    ],
)
def test_default_negative_prompt_matches_the_official_code(tmp_path, name, addition):
    model = published_model(name, tmp_path)
    text = PromptSettings.parse({"model_path": model.name}).negative_prompt_for(model)
    assert text.startswith(addition)
    assert hashlib.sha256(text.removeprefix(addition).encode()).hexdigest() == SHA256_OF_THE_NEGATIVE_PROMPT


def test_published_model_ignores_the_flow_shift_in_its_scheduler_config(tmp_path):
    edit_json(write_configs("Wan2.1-T2V-14B", tmp_path / "m") / "scheduler/scheduler_config.json", flow_shift=1.5)
    sigmas = default_scheduler(open_model(str(tmp_path / "m"), Cache()), 480, 832).sigmas
    assert float(sigmas[25]) == pytest.approx(0.833055, abs=1e-6)


@pytest.mark.parametrize("solver", ["unipc", "dpm++", "euler", "multistep"])
@pytest.mark.slow
def test_paired_sampling_loop_matches_the_diffusers_pipeline_for_each_solver(two_experts, solver):
    model = open_model(str(two_experts), Cache())
    flags = {"solver": solver, "sigmas": "1,0.875,0.5,0.2"}
    ours = sample_latents(model, variants="sampling=paired", **flags)
    torch.testing.assert_close(ours, sample_latents(model, variants="stock", **flags), atol=1e-3, rtol=0)


def test_explicit_sigmas_override_a_students_timesteps():
    expected = sample_latents(
        tiny_model(metadata=ExportMetadata(student={"timesteps": [1000, 800, 300], "flow_shift": 1.0}))
    )
    torch.testing.assert_close(
        sample_latents(tiny_model(metadata=ExportMetadata(**STUDENT)), sigmas="1,0.8,0.3,0"), expected
    )


def test_each_sampling_setting_changes_the_video_cache_key(tmp_path):
    model = published_model("Wan2.1-T2V-14B", tmp_path)
    flag_sets = [
        {},
        {"flow_shift": 3},
        {"solver": "euler"},
        {"solver": "scheduler"},
        {"sigmas": "1,.5"},
        {"sigmas": "1,.6"},
    ]
    flag_sets.append({"negative_prompt": ENGLISH_NEGATIVE_PROMPT})
    keys = {
        key_of_video(settings, model, "", case)
        for settings, case in (settings_and_case(model, **flag_set) for flag_set in flag_sets)
    }
    assert len(keys) == len(flag_sets)


@pytest.mark.parametrize("flags", [{}, {"solver": "scheduler"}, {"sigmas": "1,0.5"}])
def test_reproduction_settings_give_the_same_video_cache_key(tmp_path, flags):
    model = published_model("Wan2.1-T2V-14B", tmp_path)
    settings, case = settings_and_case(model, **flags)
    description = reproduction_settings(settings, model, case)
    del description["lora"], description["seed"]
    new_settings, same_case = settings_and_case(model, **description)
    assert key_of_video(new_settings, model, "", same_case) == key_of_video(settings, model, "", case)


@pytest.mark.parametrize(
    ("flags", "note", "message"),
    [
        ({"sigmas": "1,0.5", "num_inference_steps": 2}, {}, "Leave out --num-inference-steps"),
        ({"sigmas": "1,0.5", "flow_shift": 5}, {}, "Leave out --flow-shift"),
        ({"sigmas": "1,0.5", "solver": "scheduler"}, {}, "Leave out --sigmas"),
        ({"sigmas": "1000,500"}, {}, "Divide timesteps by 1000"),
        ({"sigmas": "1,0.5,0.5"}, {}, "lower than the one before"),
        ({"sigmas": "0.5,0.2"}, {}, "starts from pure noise"),
        ({"solver": "euler"}, STUDENT, "Leave out --solver"),
        ({"num_inference_steps": 30}, STUDENT, "takes 2 steps"),
    ],
)
def test_invalid_or_conflicting_sampling_flags_are_refused(flags, note, message):
    with pytest.raises(RequestError, match=message):
        settings_and_case(tiny_model(metadata=ExportMetadata(**note)), **flags)


def test_validation_refuses_a_solver_for_a_student(tmp_path):
    settings = ValidationSettings.parse({"model_path": "tiny", "output_dir": tmp_path, "solver": "euler"})
    with pytest.raises(RequestError, match="Leave out --solver"):
        plan_validation(settings, tiny_model(metadata=ExportMetadata(**STUDENT)))


def test_inline_flow_shift_is_refused_with_explicit_sigmas(tmp_path):
    (tmp_path / "p.txt").write_text("a disc --fs 5")
    paths = {"model_path": "tiny", "output_dir": tmp_path, "validation_dataset_file": tmp_path / "p.txt"}
    with pytest.raises(RequestError, match="has a flow_shift"):
        plan_cases(ValidationSettings.parse(paths | {"sigmas": "1,0.5"}), tiny_model())


def test_judge_applies_explicit_sigmas_only_to_the_teacher(tmp_path):
    student = reference.altered(reference.T2V, tmp_path / "student", "transformer")
    (student / "fvflow.json").write_text(json.dumps(STUDENT))
    paths = {"model_path": student, "teacher_path": "tiny", "output_dir": tmp_path / "out", "prompt": "a disc"}
    plan = plan_judging(JudgingSettings.parse(paths | SMALL | {"sigmas": "1,0.8,0.3", "solver": "euler"}))
    levels = {}
    for name, prompts in plan.requests.items():
        levels[name] = plan.settings.with_options(prompts[0][0].case.options).sigmas
    assert levels == {"teacher": (1, 0.8, 0.3), "guided": (), "unguided": (), "student": ()}


@pytest.fixture
def run_options(tmp_path):
    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "data")
    (tmp_path / "p.txt").write_text("a red disc --w 32 --h 32 --f 5 --d 1")
    return {"validation_dataset_file": tmp_path / "p.txt", "validation_steps": 1, "max_train_steps": 1}


@pytest.mark.slow
def test_training_samples_match_generate_with_the_same_solver_and_sigmas(tmp_path, run_options):
    trained(tmp_path / "data", tmp_path / "run", validation_solver="euler", validation_sigmas="1,0.7", **run_options)
    given = {"model_path": "tiny", "prompt_file": tmp_path / "p.txt", "output_dir": tmp_path / "videos"}
    (video,) = generate_from_prompts(given | {"solver": "euler", "sigmas": "1,0.7"}).videos
    sample = tmp_path / "run/validation/validation_step_0_inference_steps_2_video_0.mp4"
    ours, theirs = (reference.frames(path, 5).float() for path in (sample, Path(video.video)))
    assert (ours - theirs).abs().mean() < 0.5


@pytest.mark.slow
def test_resumed_run_from_an_earlier_release_keeps_its_validation_sampling_settings(two_experts, tmp_path, run_options):
    options = run_options | {"model_path": two_experts, "expert": "high", "lora_rank": 1}
    trained(tmp_path / "data", tmp_path / "run", validation_sampling_steps="3", **options)

    # Earlier releases did not record the solver.
    first = tmp_path / "run/validation/step_0.json"
    edit_json(first, "solver")
    trained(tmp_path / "data", tmp_path / "run", **options | {"max_train_steps": 2})
    scores = json.loads(first.with_name("step_2.json").read_text())
    assert scores["solver"] == "scheduler"
    assert scores["videos"][0]["inference_steps"] == 3
