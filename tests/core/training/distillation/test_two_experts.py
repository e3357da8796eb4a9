"""Tests of students of two experts, which are distilled as a pair of runs."""

import json
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file

from fastvideo_core import generate_from_prompts, judge_student
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.models.families.wan.denoiser import WanDenoiser
from fastvideo_core.training.memory.planner import Planner
from fastvideo_core.training.memory.step import MemoryPlan
from fastvideo_core.training.methods.dmd.trainer import Distiller
from fastvideo_core.training.run import train_model
from tests.support.sharing import Exported
from tests.support.training import on_ranks, settings_for, weights

DMD = {"objective": "dmd", "student_every": 1, "max_train_steps": 2}
LORA = {"lora_rank": 2}
QUERY = "blocks.0.attn1.to_q.weight"


@pytest.fixture(scope="module")
def distil(data, two_experts):
    def run(output, **options):
        return train_model(settings_for(data / "text", output, **DMD | {"model_path": two_experts} | options))

    return run


@pytest.fixture(scope="module")
def lora_pair(distil, tmp_path_factory):
    """Return a finished pair of LoRAs, and each call of a transformer in it: who made it, and at which timestep."""
    calls = []
    velocities = Distiller.velocities
    forward = WanDenoiser.forward

    def scoring(self, examples, network):
        calls.append((f"scoring {self.settings.expert}", float(examples[0].video.timesteps)))
        return velocities(self, examples, network)

    def any_call(self, videos, *arguments, **options):
        if torch.is_grad_enabled():
            calls.append(("learning", float(videos[0].timesteps)))
        return forward(self, videos, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Distiller, "velocities", scoring)
        patch.setattr(WanDenoiser, "forward", any_call)
        distil(run := tmp_path_factory.mktemp("pair"), **LORA, max_train_steps=4, checkpointing_steps=2)
    return run, calls


@pytest.fixture(scope="module")
def full_pair(distil, tmp_path_factory):
    distil(run := tmp_path_factory.mktemp("full"), validation_prompts="a red disc")
    return run


def test_each_expert_is_scored_on_its_own_side_of_the_boundary(lora_pair):
    _, calls = lora_pair
    assert min(timestep for who, timestep in calls if who == "scoring high") >= 875
    assert max(timestep for who, timestep in calls if who == "scoring low") < 875


def test_each_expert_learns_only_its_own_steps(lora_pair):
    _, calls = lora_pair
    change = next(number for number, (who, _) in enumerate(calls) if who == "scoring low")
    assert min(timestep for who, timestep in calls[:change] if who == "learning") >= 875
    assert max(timestep for who, timestep in calls[change:] if who == "learning") < 875


def test_teacher_has_the_guidance_that_is_published_for_each_expert(lora_pair):
    teacher = json.loads((lora_pair[0] / "export/fvflow.json").read_text())["teacher"]
    assert teacher["guidance_scale"] == 4
    assert teacher["guidance_scale_2"] == 3


def test_pair_that_crashed_in_its_second_run_resumes_bit_for_bit(distil, lora_pair, tmp_path):
    options = LORA | {"max_train_steps": 4, "checkpointing_steps": 2}
    take_step = Distiller.step

    def step(self, number, batches):
        if self.settings.expert == "low" and number == 4:
            raise ZeroDivisionError
        return take_step(self, number, batches)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Distiller, "step", step)
        with pytest.raises(ZeroDivisionError):
            distil(tmp_path, **options)
    assert distil(tmp_path, **options).resumed_from == 2
    resumed, straight = (load_file(run / "low/export/comfyui_lora.safetensors") for run in (tmp_path, lora_pair[0]))
    torch.testing.assert_close(resumed, straight, atol=0, rtol=0)


@pytest.mark.parametrize("kind", [LORA, {}], ids=["lora", "full"])
def test_low_noise_student_learns_from_what_the_trained_high_noise_one_gives(distil, tmp_path, kind):
    losses = []
    for rate in (0, 0.01):
        distil(tmp_path / f"{rate}/high", **kind, expert="high", learning_rate=rate, max_train_steps=1)
        losses.append(distil(tmp_path / f"{rate}/low", **kind, expert="low", max_train_steps=1).train_loss)
    assert losses[0] != losses[1]


def test_streaming_the_high_noise_student_leaves_the_result_the_same(distil, lora_pair, tmp_path, monkeypatch):
    monkeypatch.setattr(Planner, "plan", MemoryPlan(streams_other_expert=True))
    distil(tmp_path, **LORA, max_train_steps=4)
    streamed, held = (load_file(run / "low/export/comfyui_lora.safetensors") for run in (tmp_path, lora_pair[0]))
    torch.testing.assert_close(streamed, held)


def test_longer_pair_goes_on_from_its_checkpoints(distil, tmp_path):
    distil(tmp_path, **LORA, max_train_steps=1)
    summary = distil(tmp_path, **LORA, max_train_steps=2)
    assert [run["resumed_from"] for run in summary.experts.values()] == [1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"student_timesteps": "1000,750"}, "low-noise expert, which works below 0.875, would take none"),
        ({"max_timestep_ratio": 0.8}, "change over at noise level 0.875"),
        ({"teacher_path": "tiny"}, "another number of experts"),
        ({"expert": "low"}, "finished high-noise one"),
    ],
)
def test_request_that_leaves_an_expert_nothing_to_learn_is_refused(distil, tmp_path, options, message):
    with pytest.raises(RequestError, match=message):
        distil(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_low_noise_student_with_other_steps_than_the_high_noise_one_is_refused(distil, lora_pair):
    with pytest.raises(RequestError, match="other timesteps"):
        distil(lora_pair[0] / "low", **LORA, expert="low", student_timesteps="1000,500")


def test_full_export_has_both_trained_experts(full_pair, two_experts):
    for expert, component in (("high", "transformer"), ("low", "transformer_2")):
        exported = weights(full_pair / "export", component)[QUERY]
        assert exported.equal(weights(full_pair / expert / "export", component)[QUERY])
        assert not exported.equal(weights(two_experts, component)[QUERY])


def test_shared_files_of_a_full_pair_have_both_trained_experts(full_pair):
    for file, component in zip(Exported(full_pair).weights, ("transformer", "transformer_2"), strict=True):
        shared = load_file(file)["blocks.0.self_attn.q.weight"]
        assert shared.equal(weights(full_pair / "export", component)[QUERY].to(shared.dtype))


def test_workflow_has_the_students_steps_and_no_guidance(lora_pair):
    exported = Exported(lora_pair[0])
    assert exported.widgets("BasicScheduler") == [["simple", 4, 1]]
    assert exported.widgets("ModelSamplingSD3") == [[5], [5]]
    assert exported.widgets("SplitSigmas") == [[2]]
    assert exported.widgets("CFGGuider") == [[1], [1]]
    assert exported.widgets("KSamplerSelect") == [["lcm"], ["lcm"]]


def test_half_of_a_student_is_not_sampled(lora_pair, tmp_path):
    with pytest.raises(RequestError, match="Only the high-noise expert"):
        generate_from_prompts({"model_path": lora_pair[0] / "high", "prompt": "a", "output_dir": tmp_path})


def test_experts_of_students_with_different_steps_are_not_sampled_together(distil, lora_pair, two_experts, tmp_path):
    distil(tmp_path / "high", **LORA, expert="high", student_timesteps="1000,500", max_train_steps=1)
    loras = [tmp_path / "high/export", lora_pair[0] / "low/export"]
    with pytest.raises(RequestError, match="distilled for different steps"):
        generate_from_prompts({"model_path": two_experts, "lora": loras, "prompt": "a", "output_dir": tmp_path / "out"})


def test_judge_guides_the_teacher_except_where_it_is_to_be_unguided(lora_pair, tmp_path):
    request = {"model_path": lora_pair[0], "output_dir": tmp_path, "num_videos": 2, "max_prompts": 1}
    with suppress(WorkError):  # after four steps, the verdict is chance
        judge_student(request | {"num_inference_steps": 5})
    scores = json.loads((tmp_path / "judgement.json").read_text())["scores"]
    assert {name: each["passes"] for name, each in scores.items()} == {
        "teacher": 10,
        "guided": 8,
        "unguided": 4,
        "student": 4,
    }


@pytest.mark.slow
def test_full_pair_is_distilled_on_two_ranks_in_s3(data, two_experts, bucket):
    on_ranks(2, settings_for(data / "text", bucket, **DMD, model_path=two_experts, validation_prompts="a red disc"))
    exported = weights(f"{bucket}/export", "transformer_2")[QUERY]
    assert exported.equal(weights(f"{bucket}/low/export", "transformer_2")[QUERY])
