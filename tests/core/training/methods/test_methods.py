"""Tests of the training method interface: the contract for every method, and methods installed as plugins."""

import json
import pickle
import shutil
import subprocess
import sys

import jsonschema
import pytest
import torch
from diffusers import WanTransformer3DModel
from torch.distributed.checkpoint import FileSystemReader

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families import open_model
from fastvideo_core.training.__main__ import settings_from
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.method import METHODS
from fastvideo_core.training.settings import TrainSettings
from flows.cli import main
from flows.settings import PipelineSettings, TrainFlowSettings
from tests.support import reference
from tests.support.commands import parsed_settings
from tests.support.extensions import example, installed
from tests.support.training import (
    assert_identical,
    assert_same_update,
    column,
    forecast,
    metrics,
    on_ranks,
    settings_for,
    slow,
    steps_of,
    trained,
    weights,
)

DATASETS = {"t2v": "t2v", "ode_trajectory_text_only": "ode", "text_only": "text"}  # by schema
CRITIC_PLUGIN_SOURCE = '''
import torch

from fastvideo_core import FlowMatching, Method, Settings, Trainer


class OwnSeed(Settings):
    seed: int = 0


class Alternating(Trainer):
    """A critic learns the flow in each step. In every second, the student learns the critic's and teacher's mean."""

    def step(self, step, batches):
        metrics = self.update(step, batches, self.critics_losses, "critic")
        if step % 2 == 0:
            metrics["student_loss"] = self.update(step, batches, self.students_losses)["train_loss"]
        return metrics

    def critics_losses(self, examples):
        return torch.stack(list(map(self.objective.loss, self.velocities(examples, "critic"), examples)))

    def students_losses(self, examples):
        with torch.no_grad():
            critics, teachers = self.velocities(examples, "critic"), self.velocities(examples, "teacher")
        answers = zip(self.velocities(examples), critics, teachers)
        return torch.stack([(ours - (critic + teacher) / 2).square().mean() for ours, critic, teacher in answers])


ALTERNATING = Method(FlowMatching, Alternating, {"critic": "trained", "teacher": "frozen"})
CLASHING = Method(FlowMatching, settings=OwnSeed)
MISSPELT = Method(FlowMatching, "critic_methods:Alternatin")
'''
REQUIRED_FLAGS = "--model-path tiny --data-path a --output-dir b".split()
ALTERNATING = {"objective": "alternating", "max_train_steps": 6}


@pytest.fixture(scope="module")
def critic_plugin(tmp_path_factory):
    entry_points = {name: f"critic_methods:{name.upper()}" for name in ("alternating", "misspelt", "clashing")}
    with installed(tmp_path_factory.mktemp("site"), CRITIC_PLUGIN_SOURCE, {"fvflow.methods": entry_points}):
        yield


@pytest.fixture(scope="module")
def alternating_run(data, critic_plugin, tmp_path_factory):
    trained(data / "t2v", run := tmp_path_factory.mktemp("alternated"), **ALTERNATING)
    return run


@pytest.fixture(scope="module")
def huber_plugin(tmp_path_factory):
    """Install the manual's example method, which has a Huber loss and a `delta` setting."""
    with installed(tmp_path_factory.mktemp("site"), *example("A training method")):
        yield


@pytest.fixture(scope="module")
def huber_run(data, huber_plugin, tmp_path_factory):
    trained(data / "t2v", run := tmp_path_factory.mktemp("huber"), objective="huber", delta=0.25)
    return run


def diffusers_transformer():
    return WanTransformer3DModel.from_pretrained(reference.T2V / "transformer")


def velocity(model, example):
    return model(example.video.latents[None], example.video.timesteps, example.video.text[None]).sample[0]


def optimiser_step(model, adam, loss):
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    adam.step()
    adam.zero_grad()
    return loss.item()


def adam_for(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=1e-4)


@pytest.mark.parametrize("name", METHODS.names)
def test_every_method_satisfies_the_method_contract(data, tmp_path, name):
    method = METHODS.load(name)
    model = open_model("tiny", Cache())
    dataset = data / DATASETS[method.schemas(model.geometry)[0]]
    options = {"objective": name, "held_out_samples": 1}
    options |= {"student_every": 2} if "student_every" in method.settings.model_fields else {}
    settings = settings_for(dataset, tmp_path / "straight", **options)
    loaded = TrainingData(settings.with_model_defaults(model), model)
    objective = loaded.objective
    row = loaded.sources[0].dataset[0]

    # Examples depend only on the given generator, even after the objective is pickled.
    state = torch.get_rng_state()
    first, again = (
        each.example(row, torch.Generator().manual_seed(1))
        for each in (objective, pickle.loads(pickle.dumps(objective)))
    )
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close((vars(first.video), first.target), (vars(again.video), again.target), atol=0, rtol=0)
    assert method.few_step or first.target.shape == row[method.latents_column].shape[-4:]
    assert (objective.student is not None) == method.makes_student

    # Training changes the weights, and the checkpoint has the forecast size.
    expected = forecast(settings)["disk"]["checkpoint"]
    assert trained(dataset, tmp_path / "straight", **options)[-1]["held_out_loss"] > 0
    stored = sum(path.stat().st_size for path in tmp_path.glob("straight/checkpoints/*/*"))
    assert stored <= expected < 1.15 * stored
    assert not weights(tmp_path / "straight/export")["proj_out.weight"].equal(weights(reference.T2V)["proj_out.weight"])

    # A resumed run equals an uninterrupted run.
    for steps in (1, 3):
        trained(dataset, tmp_path / "resumed", max_train_steps=steps, **options)
    assert_identical(tmp_path / "straight", tmp_path / "resumed")


def test_every_method_can_be_checked_and_planned_without_importing_torch():
    program = """
import sys
from fastvideo_core.models.families import open_model
from fastvideo_core.training.checks import task_for
from fastvideo_core.training.memory.estimate import estimate_memory
from fastvideo_core.training.memory.step import MemoryPlan, Workload
from fastvideo_core.training.method import METHODS
from fastvideo_core.training.settings import TrainSettings
for name in sys.argv[1:]:
    settings = TrainSettings(model_path="tiny", data_path="a", output_dir="b", objective=name)
    model = open_model("tiny", settings.cache)
    assert task_for(settings, model.geometry)
    assert estimate_memory(settings, model, Workload(9, 9, 1), MemoryPlan()).total
assert "torch" not in sys.modules
"""
    ours = [name for name in METHODS.names if name not in ("alternating", "misspelt", "clashing", "huber")]
    assert {"flow_matching", "ode_init"} <= set(ours)
    subprocess.run([sys.executable, "-c", program, *ours], check=True)


def test_huber_example_from_the_manual_matches_a_plain_training_loop(data, huber_run, tmp_path):
    lines = metrics(huber_run)
    model = diffusers_transformer()
    adam = adam_for(model)
    losses = []
    for (each,) in steps_of(settings_for(data / "t2v", tmp_path)):
        error = (velocity(model, each) - each.target).abs()
        losses.append(optimiser_step(model, adam, torch.where(error < 0.25, error**2 / 2, (error - 0.125) / 4).mean()))
    assert column(lines, "train_loss") == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(weights(huber_run / "export"), model.state_dict(), atol=3e-4, rtol=0)


def test_plugin_setting_has_its_default(huber_plugin):
    assert settings_for("a", "b", objective="huber").delta == 0.5


@pytest.mark.parametrize("parse", [settings_from, lambda tokens: parsed_settings(["train", *tokens])])
def test_plugin_setting_is_available_as_a_flag(huber_plugin, parse):
    settings = parse([*REQUIRED_FLAGS, "--delta", "0.1", "--objective", "huber"])
    assert pickle.loads(pickle.dumps(settings)).delta == 0.1
    with pytest.raises(RequestError, match=r"no flag --delta\. It is for --objective huber"):
        parse([*REQUIRED_FLAGS, "--delta", "0.1"])


def test_plugin_setting_appears_in_the_help(huber_plugin, capsys):
    main(["train", "--objective", "huber", "--help-all"])
    assert "The error above which" in capsys.readouterr().out


def test_plugin_setting_is_accepted_in_a_config_file(huber_plugin, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("model_path: tiny\noutput_dir: a\npreprocess: {input: b}\ntrain: {objective: huber, delta: 1e-1}")
    assert TrainSettings.extract_from(PipelineSettings.from_file(config).train).delta == 0.1


def test_plugin_setting_passes_through_deployment_parameters(huber_plugin):
    given = {"model_path": "tiny", "data_path": "/a", "output_dir": "/b", "more": {"objective": "huber"}, "delta": 0.1}
    jsonschema.validate(given, TrainFlowSettings.model_json_schema())
    serialised = TrainSettings.extract_from(TrainFlowSettings.model_validate(given)).model_dump_json()
    assert TrainSettings.model_validate_json(serialised).delta == 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "huber", "delta": -1}, "Invalid delta: Input should be greater than 0"),
        ({"objective": "huber", "deltas": 1}, "Did you mean 'delta'"),
        ({"objective": "dmd", "delta": 1}, r"no setting 'delta'\. It is for --objective huber"),
        ({"objective": "huber", "student_every": 2}, "--student-every is for --objective dmd or self_forcing"),
    ],
)
def test_invalid_plugin_setting_is_refused_by_name(huber_plugin, options, message):
    with pytest.raises(RequestError, match=message):
        settings_for("a", "b", **options)


def test_plugin_setting_cannot_reuse_a_built_in_name(critic_plugin):
    with pytest.raises(RequestError, match="OwnSeed has a setting 'seed', and fvflow uses that name"):
        settings_for("a", "b", objective="clashing")


def test_run_records_the_plugin_setting(huber_run):
    assert json.loads((huber_run / "train_settings.json").read_text())["delta"] == 0.25


def test_export_records_the_plugin_setting(huber_run):
    assert json.loads((huber_run / "export/fvflow.json").read_text())["method_settings"] == {"delta": 0.25}


def test_changed_plugin_setting_blocks_resuming(data, huber_run, tmp_path):
    run = shutil.copytree(huber_run, tmp_path / "run")
    with pytest.raises(RequestError, match=r"--delta was 0\.25 and is 0\.5"):
        trained(data / "t2v", run, objective="huber", max_train_steps=4)
    trained(data / "t2v", run, objective="huber", delta=0.25, max_train_steps=4)
    assert json.loads((run / "summary.json").read_text())["resumed_from"] == 3


def test_plugin_setting_missing_from_a_checkpoint_counts_as_its_default(data, huber_run, tmp_path):
    run = shutil.copytree(huber_run, tmp_path / "run")
    metadata_file = run / "checkpoints/checkpoint-3/checkpoint.json"
    stored = json.loads(metadata_file.read_text())
    del stored["identity"]["delta"]
    metadata_file.write_text(json.dumps(stored))
    with pytest.raises(RequestError, match=r"--delta was 0\.5 and is 0\.25"):
        trained(data / "t2v", run, objective="huber", delta=0.25, max_train_steps=4)


def test_unknown_or_unimportable_method_is_refused_before_training(data, tmp_path, critic_plugin):
    with pytest.raises(RequestError, match=r"no method 'ode'\. Did you mean 'ode_init'\? Installed: .*flow_matching"):
        settings_for("a", "b", objective="ode")
    with pytest.raises(RequestError, match="critic_methods:Alternatin cannot be imported"):
        trained(data / "t2v", tmp_path / "run", objective="misspelt")
    assert not (tmp_path / "run").exists()


def test_method_with_two_optimisers_matches_a_plain_training_loop(data, alternating_run):
    student = diffusers_transformer()
    critic = diffusers_transformer()
    teacher = diffusers_transformer()
    students_adam = adam_for(student)
    critics_adam = adam_for(critic)
    steps = steps_of(settings_for(data / "t2v", "unused", **ALTERNATING))
    for (each,), line in zip(steps, metrics(alternating_run), strict=True):
        loss = optimiser_step(critic, critics_adam, (velocity(critic, each) - each.target).square().mean())
        assert line["train_loss"] == pytest.approx(loss, rel=1e-3)
        if line["step"] % 2 == 0:
            target = (velocity(critic, each) + velocity(teacher, each)).detach() / 2
            loss = optimiser_step(student, students_adam, (velocity(student, each) - target).square().mean())
            assert line["student_loss"] == pytest.approx(loss, rel=1e-2)
    ours, theirs, base = (
        torch.cat([each[name].flatten().float() for name in sorted(each)])
        for each in (weights(alternating_run / "export"), student.state_dict(), weights(reference.T2V))
    )
    assert (ours - theirs).norm() < 0.01 * (theirs - base).norm()


def test_method_with_two_optimisers_checkpoints_both_and_resumes_bit_for_bit(data, alternating_run, tmp_path):
    for steps in (3, 6):
        trained(data / "t2v", tmp_path, **ALTERNATING | {"max_train_steps": steps})
    assert_identical(alternating_run, tmp_path)
    checkpoint = tmp_path / "checkpoints/checkpoint-3"
    assert json.loads((checkpoint / "checkpoint.json").read_text())["updates"] == {"": 1}
    assert FileSystemReader(checkpoint).read_metadata().state_dict_metadata.keys() == {
        f"{network}{kind}.{name}"
        for network in ("", "critic.")
        for kind in ("weight", "exp_avg", "exp_avg_sq")
        for name in weights(reference.T2V)
    }


@pytest.mark.parametrize(("before", "after"), [("flow_matching", "alternating"), slow("alternating", "flow_matching")])
def test_run_cannot_continue_with_a_different_set_of_networks(data, critic_plugin, tmp_path, before, after):
    trained(data / "t2v", tmp_path, objective=before, max_train_steps=1)
    with pytest.raises(RequestError, match=r"trains other networks\. Give --on-change restart"):
        trained(data / "t2v", tmp_path, objective=after, on_change="continue")


def test_forecast_counts_every_network_that_a_method_declares(data, alternating_run):
    plain, ours = (forecast(settings_for(data / "t2v", "unused", **options)) for options in ({}, ALTERNATING))
    ratios = [ours["memory"][part] / plain["memory"][part] for part in ("weights", "gradients", "optimiser")]
    assert ratios == [2.5, 2, 2]  # the teacher is in bf16
    stored = sum(path.stat().st_size for path in alternating_run.glob("checkpoints/*/*"))
    assert stored <= ours["disk"]["checkpoint"] < 1.15 * stored


@pytest.mark.slow
def test_two_sharded_networks_resume_and_match_a_single_process(data, critic_plugin, tmp_path):
    options = ALTERNATING | {"ema_decay": 0.5, "gradient_accumulation_steps": 2}
    on_ranks(2, *(settings_for(data / "t2v", tmp_path / "ranks", **options | {"max_train_steps": n}) for n in (3, 6)))
    trained(data / "t2v", tmp_path / "alone", **options, train_batch_size=2)
    assert_same_update(tmp_path / "ranks", tmp_path / "alone", reference.T2V, 3e-3)
