"""The moving average keeps what was learned, however long its horizon."""

import pytest
import torch

from fastvideo_core.training.optimiser import Optimiser
from tests.support.training import settings_for, trained, weights


def climbing(**options):
    """Under a constant gradient, Adam raises this weight by the learning rate, 1, in every step."""
    settings = settings_for("data", "run", learning_rate=1, weight_decay=0, **options)
    return Optimiser({"height": torch.nn.Parameter(torch.zeros(()))}, settings.with_method_defaults())


def climb(optimiser, steps):
    for step in steps:
        optimiser.weights["height"].grad = torch.tensor(-1.0)
        optimiser.step(step)


def average(optimiser):
    with optimiser.averaged():
        return optimiser.weights["height"].item()


@pytest.mark.parametrize(
    ("steps", "start"), [(range(1, 201), 0), (range(5, 1001, 5), 0), (range(5001, 5201), 5000)], ids=str
)
def test_a_long_horizon_keeps_most_of_200_updates(steps, start):
    optimiser = climbing(ema_decay=0.9999, ema_start_step=start)
    climb(optimiser, steps)
    assert 175 < average(optimiser) < 190


def test_after_its_warm_up_the_average_lags_as_its_decay_says():
    optimiser = climbing(ema_decay=0.9)
    climb(optimiser, range(1, 301))
    assert average(optimiser) == pytest.approx(300 - 0.9 / (1 - 0.9), abs=0.01)


@pytest.mark.parametrize(("decay", "expected"), [(0.9999, 100), (0.9, 60)])
def test_a_released_average_begins_anew_only_if_it_holds_much_of_the_untrained_weights(decay, expected):
    optimiser = climbing(ema_decay=decay, max_train_steps=100)
    optimiser.tensors()["weight.height"].fill_(100)
    optimiser.tensors()["ema.height"].fill_(60)
    optimiser.restored(100, with_average=True)
    optimiser.resume_average(None, 100)
    assert average(optimiser) == expected


@pytest.mark.slow
def test_the_average_does_not_hide_a_short_continuation_on_other_rows(data, tmp_path):
    trained(data / "t2v", tmp_path / "run", ema_decay=0.999, max_train_steps=20)
    before = weights(tmp_path / "run/export")["proj_out.weight"]
    changed = {"max_train_steps": 21, "learning_rate": 0.1, "on_change": "continue"}
    trained(data / "one", tmp_path / "run", ema_decay=0.999, **changed)
    averaged = weights(tmp_path / "run/export")["proj_out.weight"]
    trained(data / "one", tmp_path / "run", ema_decay=0, **changed)
    learned = weights(tmp_path / "run/export")["proj_out.weight"]
    assert ((averaged - before).norm() / (learned - before).norm()).item() == pytest.approx(0.9, abs=0.01)
