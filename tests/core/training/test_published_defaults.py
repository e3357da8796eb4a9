"""Tests that each method defaults to its published hyperparameters, and that resumed runs keep their old defaults."""

import json

import pytest
import torch

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families import open_model
from fastvideo_core.training.objective import encode_text
from fastvideo_core.training.run import train_model
from fastvideo_core.training.settings import TrainSettings
from tests.support.datasets import build
from tests.support.published import write_published
from tests.support.released_runs import as_released
from tests.support.training import column, metrics, settings_for, slow, trained

LORA = {"lora_rank": 2, "export_adapter_only": True}
DEFAULT_RATE = {"learning_rate": None}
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
def test_each_method_defaults_to_its_published_optimiser_settings(objective, published):
    assert optimiser_of(defaults_of(objective=objective)) == published


@pytest.mark.parametrize("objective", ["flow_matching", "ode_init", "dmd", "self_forcing"])
def test_lora_learning_rate_defaults_to_1e_4(objective):
    assert defaults_of(objective=objective, lora_rank=32).learning_rate == 1e-4


@pytest.mark.parametrize(("objective", "as_their_scripts_say"), [("dmd", 3.5), ("self_forcing", 3.0)])
def test_teacher_guidance_defaults_to_the_published_value(objective, as_their_scripts_say):
    theirs = defaults_of(objective=objective, real_score_guidance_scale=as_their_scripts_say)
    assert defaults_of(objective=objective).guidance_scale == theirs.guidance_scale


@pytest.mark.parametrize(("rate", "critics"), [(None, 4e-7), (1e-5, 2e-6)])
def test_self_forcing_critic_learning_rate_is_a_fifth_of_the_students(rate, critics):
    assert defaults_of(objective="self_forcing", learning_rate=rate).critic_learning_rate == pytest.approx(critics)


def test_explicit_zero_overrides_a_default():
    settings = defaults_of(objective="self_forcing", learning_rate=0, weight_decay=0, betas="0.5,0.5")
    assert optimiser_of(settings) == (0, (0.5, 0.5), 0, 10)


def test_stored_train_settings_parse_as_a_config(plain):
    assert TrainSettings.parse(json.loads((plain / "train_settings.json").read_text())).weight_decay == 1e-4


def start_legacy_run(dataset, run, release=2, **options):
    """Train one step as an earlier release did, with its default learning rate of 1e-5."""
    trained(dataset, run, max_train_steps=1, learning_rate=1e-5, **options)
    as_released(run, release)


def learning_rates(run):
    return column(metrics(run), "learning_rate")


@pytest.mark.parametrize("release", [slow(1), 2])
def test_legacy_lora_run_keeps_its_learning_rate_when_extended(data, tmp_path, release, caplog):
    start_legacy_run(data / "one", tmp_path, release, **LORA)
    for steps in (2, 3):
        trained(data / "one", tmp_path, max_train_steps=steps, **LORA, **DEFAULT_RATE)
    assert learning_rates(tmp_path) == [1e-5] * 3
    assert "This run keeps the --learning-rate that" in caplog.text


@pytest.mark.slow
def test_legacy_student_run_keeps_its_optimiser_and_teacher_settings(data, tmp_path):
    old_defaults = {"betas": "0.9,0.999", "critic_betas": "0.9,0.999", "critic_learning_rate": 0, "weight_decay": 1e-4}
    old_defaults |= {"max_grad_norm": 1, "guidance_scale": 6, "negative_prompt": "green waves", "flow_shift": 3}
    start_legacy_run(data / "text", tmp_path / "run", **STUDENT, **old_defaults)
    extended = trained(data / "text", tmp_path / "run", max_train_steps=2, **STUDENT, **DEFAULT_RATE)
    uninterrupted = trained(
        data / "text", tmp_path / "straight", max_train_steps=2, learning_rate=1e-5, **STUDENT, **old_defaults
    )
    for name in ("learning_rate", "student_learning_rate", "student_grad_norm", "train_loss"):
        assert column(extended, name) == column(uninterrupted, name)


@pytest.mark.slow
def test_legacy_student_run_keeps_its_negative_prompt_uncleaned(data, tmp_path, monkeypatch):
    options = STUDENT | {"negative_prompt": "red &amp; blue"}
    encoded = []

    def encode(text, *_):
        encoded.append(text)
        return torch.zeros(1, 32)

    monkeypatch.setattr("fastvideo_core.training.methods.dmd.trainer.encode_text", encode)
    start_legacy_run(data / "text", tmp_path, **options)
    for steps in (2, 3):
        trained(data / "text", tmp_path, max_train_steps=steps, **options, **DEFAULT_RATE)
    assert encoded == ["red & blue", "red &amp; blue", "red &amp; blue"]


def test_uncleaned_text_does_not_take_the_cached_embedding_of_the_cleaned_text(tmp_path):
    def encode(text, cache):
        return encode_text(text, open_model("tiny", Cache()), torch.device("cpu"), Cache(str(tmp_path / cache)))

    cleaned = encode("red & blue", "shared")
    uncleaned = encode("red &amp; blue", "shared")
    assert torch.equal(uncleaned, encode("red &amp; blue", "empty"))
    assert not torch.equal(uncleaned, cleaned)


@pytest.mark.slow
def test_new_student_and_critic_use_separate_default_learning_rates(data, tmp_path):
    (line,) = trained(data / "text", tmp_path, max_train_steps=1, **STUDENT, **DEFAULT_RATE)
    assert [line["student_learning_rate"], line["learning_rate"]] == pytest.approx([1e-4, 2e-5])


@pytest.mark.slow
def test_restart_uses_the_current_default_learning_rate(data, tmp_path, caplog):
    start_legacy_run(data / "one", tmp_path, **LORA)
    trained(data / "one", tmp_path, max_train_steps=1, seed=1, on_change="restart", **LORA, **DEFAULT_RATE)
    assert learning_rates(tmp_path) == [1e-4]
    assert "This run keeps" not in caplog.text


@pytest.mark.slow
def test_omitting_a_previously_explicit_learning_rate_counts_as_a_change(data, tmp_path):
    trained(data / "one", tmp_path, max_train_steps=1, learning_rate=1e-5, **LORA)
    with pytest.raises(RequestError, match=r"--learning-rate was 1e-05 and is 0\.0001"):
        trained(data / "one", tmp_path, max_train_steps=2, **LORA, **DEFAULT_RATE)


@pytest.mark.slow
def test_legacy_two_expert_run_uses_the_old_learning_rate_for_the_second_expert(data, tmp_path):
    write_published(tmp_path / "model", "2.2-t2v")
    options = LORA | {"model_path": tmp_path / "model"}
    build(data / "one-in", tmp_path / "data", model_path=tmp_path / "model")
    start_legacy_run(tmp_path / "data", tmp_path / "run/high", expert="high", **options)
    train_model(settings_for(tmp_path / "data", tmp_path / "run", max_train_steps=1, **options, **DEFAULT_RATE))
    assert learning_rates(tmp_path / "run/low") == [1e-5]
