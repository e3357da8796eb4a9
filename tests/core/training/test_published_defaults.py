"""Without flags a method trains as it was published, and a run that goes on keeps what it began with."""

import json

import pytest
import torch

from fastvideo_core.errors import RequestError
from fastvideo_core.models.families import open_model
from fastvideo_core.training.run import train_model
from fastvideo_core.training.settings import TrainSettings
from tests.support.datasets import build
from tests.support.published import write_published
from tests.support.released_runs import as_released
from tests.support.training import column, metrics, settings_for, slow, trained

LORA = {"lora_rank": 2, "export_adapter_only": True}
NO_RATE = {"learning_rate": None}
STUDENT = LORA | {"objective": "self_forcing", "student_timesteps": "1000", "student_every": 1, "block_frames": 3}


def defaults_of(**options):
    settings = TrainSettings.parse({"model_path": "tiny", "data_path": "data", "output_dir": "run"} | options)
    return settings.with_model_defaults(open_model("tiny", settings.cache)).with_method_defaults()


def optimiser_of(settings):
    return settings.learning_rate, settings.betas, settings.weight_decay, settings.max_grad_norm


@pytest.mark.parametrize(
    ("objective", "published"),
    [
        ("flow_matching", (1e-5, (0.9, 0.999), 1e-4, 1)),  # FastVideo's finetune_i2v.sh
        ("ode_init", (2e-6, (0.9, 0.999), 1e-4, 1)),  # FastVideo's finetune_ode_init_16k_vidprom.slurm
        ("dmd", (2e-6, (0.9, 0.999), 0.01, 1)),  # FastVideo's distill_dmd_t2v_1.3B.slurm
        ("self_forcing", (2e-6, (0, 0.999), 0.01, 10)),  # Self-Forcing's self_forcing_dmd.yaml
    ],
)
def test_a_method_has_its_published_optimiser(objective, published):
    assert optimiser_of(defaults_of(objective=objective)) == published


@pytest.mark.parametrize("objective", ["flow_matching", "ode_init", "dmd", "self_forcing"])
def test_a_lora_has_the_rate_of_other_trainers(objective):
    assert defaults_of(objective=objective, lora_rank=32).learning_rate == 1e-4


@pytest.mark.parametrize(("objective", "as_their_scripts_say"), [("dmd", 3.5), ("self_forcing", 3.0)])
def test_the_teacher_has_the_published_guidance(objective, as_their_scripts_say):
    theirs = defaults_of(objective=objective, real_score_guidance_scale=as_their_scripts_say)
    assert defaults_of(objective=objective).guidance_scale == theirs.guidance_scale


@pytest.mark.parametrize(("rate", "critics"), [(None, 4e-7), (1e-5, 2e-6)])
def test_self_forcings_critic_has_a_fifth_of_the_students_rate(rate, critics):
    assert defaults_of(objective="self_forcing", learning_rate=rate).critic_learning_rate == pytest.approx(critics)


def test_a_flag_of_zero_outranks_a_default():
    settings = defaults_of(objective="self_forcing", learning_rate=0, weight_decay=0, betas="0.5,0.5")
    assert optimiser_of(settings) == (0, (0.5, 0.5), 0, 10)


def test_the_settings_that_a_run_stored_serve_as_a_config(plain):
    assert TrainSettings.parse(json.loads((plain / "train_settings.json").read_text())).weight_decay == 1e-4


def begin_as_released(dataset, run, release=2, **options):
    """Take one step as that release did without a flag for its rate."""
    trained(dataset, run, max_train_steps=1, learning_rate=1e-5, **options)
    as_released(run, release)


def rates(run):
    return column(metrics(run), "learning_rate")


@pytest.mark.parametrize("release", [slow(1), 2])
def test_a_lora_of_a_release_keeps_its_rate_each_time_it_is_extended(data, tmp_path, release, caplog):
    begin_as_released(data / "one", tmp_path, release, **LORA)
    for steps in (2, 3):
        trained(data / "one", tmp_path, max_train_steps=steps, **LORA, **NO_RATE)
    assert rates(tmp_path) == [1e-5] * 3
    assert "This run keeps the --learning-rate that" in caplog.text


@pytest.mark.slow
def test_a_student_of_a_release_keeps_its_optimisers_and_its_teacher(data, tmp_path):
    then = {"betas": "0.9,0.999", "critic_betas": "0.9,0.999", "critic_learning_rate": 0, "weight_decay": 1e-4}
    then |= {"max_grad_norm": 1, "guidance_scale": 6, "negative_prompt": "green waves", "flow_shift": 3}
    begin_as_released(data / "text", tmp_path / "run", **STUDENT, **then)
    extended = trained(data / "text", tmp_path / "run", max_train_steps=2, **STUDENT, **NO_RATE)
    straight = trained(data / "text", tmp_path / "straight", max_train_steps=2, learning_rate=1e-5, **STUDENT, **then)
    for name in ("learning_rate", "student_learning_rate", "student_grad_norm", "train_loss"):
        assert column(extended, name) == column(straight, name)


@pytest.mark.slow
def test_a_student_of_a_release_goes_on_with_its_negative_prompt_uncleaned(data, tmp_path, monkeypatch):
    options = STUDENT | {"negative_prompt": "red &amp; blue"}
    encoded = []

    def encode(text, *_):
        encoded.append(text)
        return torch.zeros(1, 32)

    monkeypatch.setattr("fastvideo_core.training.methods.dmd.trainer.encode_text", encode)
    begin_as_released(data / "text", tmp_path, **options)
    for steps in (2, 3):
        trained(data / "text", tmp_path, max_train_steps=steps, **options, **NO_RATE)
    assert encoded == ["red & blue", "red &amp; blue", "red &amp; blue"]


@pytest.mark.slow
def test_a_new_student_and_its_critic_train_at_their_own_rates(data, tmp_path):
    (line,) = trained(data / "text", tmp_path, max_train_steps=1, **STUDENT, **NO_RATE)
    assert [line["student_learning_rate"], line["learning_rate"]] == pytest.approx([1e-4, 2e-5])


@pytest.mark.slow
def test_a_restart_takes_todays_rate(data, tmp_path, caplog):
    begin_as_released(data / "one", tmp_path, **LORA)
    trained(data / "one", tmp_path, max_train_steps=1, seed=1, on_change="restart", **LORA, **NO_RATE)
    assert rates(tmp_path) == [1e-4]
    assert "This run keeps" not in caplog.text


@pytest.mark.slow
def test_leaving_out_a_rate_that_was_given_is_a_change(data, tmp_path):
    trained(data / "one", tmp_path, max_train_steps=1, learning_rate=1e-5, **LORA)
    with pytest.raises(RequestError, match=r"--learning-rate was 1e-05 and is 0\.0001"):
        trained(data / "one", tmp_path, max_train_steps=2, **LORA, **NO_RATE)


@pytest.mark.slow
def test_a_pair_that_a_release_began_trains_its_second_expert_at_the_same_rate(data, tmp_path):
    write_published(tmp_path / "model", "2.2-t2v")
    options = LORA | {"model_path": tmp_path / "model"}
    build(data / "one-in", tmp_path / "data", model_path=tmp_path / "model")
    begin_as_released(tmp_path / "data", tmp_path / "run/high", expert="high", **options)
    train_model(settings_for(tmp_path / "data", tmp_path / "run", max_train_steps=1, **options, **NO_RATE))
    assert rates(tmp_path / "run/low") == [1e-5]
