"""Tests of the exponential moving average (EMA) of the weights."""

import pytest
import torch

from fastvideo_core.training.optimiser import Optimiser
from tests.support.training import settings_for, trained, weights


def single_weight_optimiser(**options):
    """Return an optimiser for a single weight, which Adam raises by 1 in each step of a constant gradient."""
    settings = settings_for("data", "run", learning_rate=1, weight_decay=0, **options)
    return Optimiser({"height": torch.nn.Parameter(torch.zeros(()))}, settings.with_method_defaults())


def take_steps(optimiser, steps):
    for step in steps:
        optimiser.weights["height"].grad = torch.tensor(-1.0)
        optimiser.step(step)


def ema_value(optimiser):
    with optimiser.averaged():
        return optimiser.weights["height"].item()


@pytest.mark.parametrize(
    ("steps", "start"), [(range(1, 201), 0), (range(5, 1001, 5), 0), (range(5001, 5201), 5000)], ids=str
)
def test_ema_with_a_high_decay_still_tracks_a_200_step_run(steps, start):
    optimiser = single_weight_optimiser(ema_decay=0.9999, ema_start_step=start)
    take_steps(optimiser, steps)
    assert 175 < ema_value(optimiser) < 190


def test_ema_lag_after_warm_up_matches_its_decay():
    optimiser = single_weight_optimiser(ema_decay=0.9)
    take_steps(optimiser, range(1, 301))
    assert ema_value(optimiser) == pytest.approx(300 - 0.9 / (1 - 0.9), abs=0.01)


@pytest.mark.parametrize(("decay", "expected"), [(0.9999, 100), (0.9, 60)])
def test_ema_from_an_earlier_release_resets_only_if_dominated_by_initial_weights(decay, expected):
    optimiser = single_weight_optimiser(ema_decay=decay, max_train_steps=100)
    optimiser.tensors()["weight.height"].fill_(100)
    optimiser.tensors()["ema.height"].fill_(60)
    optimiser.restored(100, with_average=True)
    optimiser.resume_average(None, 100)
    assert ema_value(optimiser) == expected


@pytest.mark.slow
def test_ema_reflects_a_short_continuation_on_different_data(data, tmp_path):
    trained(data / "t2v", tmp_path / "run", ema_decay=0.999, max_train_steps=20)
    before = weights(tmp_path / "run/export")["proj_out.weight"]
    changed = {"max_train_steps": 21, "learning_rate": 0.1, "on_change": "continue"}
    trained(data / "one", tmp_path / "run", ema_decay=0.999, **changed)
    averaged = weights(tmp_path / "run/export")["proj_out.weight"]
    trained(data / "one", tmp_path / "run", ema_decay=0, **changed)
    learned = weights(tmp_path / "run/export")["proj_out.weight"]
    assert ((averaged - before).norm() / (learned - before).norm()).item() == pytest.approx(0.9, abs=0.01)
