"""The race between variants."""

import multiprocessing
import os

import pytest
import torch

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models import attention, racing
from fastvideo_core.models.families.settings import ModelSettings
from fastvideo_core.models.racing import RaceCandidates, Racer

CPU = torch.device("cpu")
LONG = 1e20
SHORT = 1e9


@pytest.fixture
def contestants(monkeypatch):
    """Variants that take so many seconds of a clock of their own."""
    now = [0.0]
    monkeypatch.setattr(racing, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))

    def trial(seconds, value):
        now[0] += seconds
        return [torch.tensor([value])]

    def make(**variants):
        given = {"stock": (10, 1.0)} | variants
        return lambda: RaceCandidates(
            {name: lambda each=each: trial(*each) for name, each in given.items()}, rounding=1e-3
        )

    return make


def chosen(folder, contestants, *wishes, flops=LONG, shape=(1,)):
    return Racer(wishes, Cache(str(folder)), CPU).choose("training", "a model", shape, flops, contestants)


def test_the_fastest_within_stocks_own_rounding_wins_and_a_tie_goes_to_the_simpler(tmp_path, contestants):
    racer = Racer((), Cache(str(tmp_path)), CPU)
    entries = contestants(close=(5, 1.002), tied=(4.95, 1.0), wrong=(1, 1.01), infinite=(1, float("nan")))
    assert racer.choose("training", "a model", [1], LONG, entries) == "close"
    results = {each.variant: each for each in racer.races[0].variants}
    assert (results["close"].speed, results["close"].error) == pytest.approx((2, 0.002), rel=1e-3)
    assert [name for name, each in results.items() if each.dropped] == ["wrong", "infinite"]


def test_a_winner_is_remembered_for_its_shape_until_a_race_is_asked_for(tmp_path, contestants):
    first = contestants(compiled=(5, 1.0))
    second = contestants(compiled=(20, 1.0))
    assert chosen(tmp_path, first) == chosen(tmp_path, second) == "compiled"
    assert chosen(tmp_path, second, shape=(2,)) == "stock"
    assert chosen(tmp_path, second, "race") == chosen(tmp_path, first) == "stock"


def test_a_short_job_and_a_pin_try_nothing(tmp_path):
    def never():
        raise AssertionError

    assert chosen(tmp_path, never, flops=SHORT) == chosen(tmp_path, never, "stock") == "stock"
    assert chosen(tmp_path, never, "stock", "training=compiled") == "compiled"


def test_a_race_that_runs_out_of_memory_itself_leaves_stock_and_is_not_remembered(tmp_path, contestants, caplog):
    assert chosen(tmp_path, lambda: torch.empty(1 << 60, dtype=torch.uint8)) == "stock"
    assert "The race of training could not be held" in caplog.text
    assert chosen(tmp_path, contestants(compiled=(5, 1.0))) == "compiled"


@pytest.mark.parametrize("trains", [True, False])
def test_an_attention_kernel_that_the_device_lacks_is_dropped(tmp_path, monkeypatch, trains):
    monkeypatch.setattr(
        attention, "available_attention_kernels", lambda _: ["cudnn", "flash"]
    )  # a CPU has only the second
    racer = Racer(["race"], Cache(str(tmp_path)), CPU)
    with torch.inference_mode(not trains):
        attention.choose_attention(racer, (64, 2, 16), torch.bfloat16, LONG, trains=trains)
    (race,) = racer.races
    assert [each.variant for each in race.variants if each.speed] == ["stock", "flash"]
    assert 1e-3 < race.rounding < 1e-2


@pytest.mark.parametrize(("wish", "told"), [("fast", "not stock, race or PATH=VARIANT"), ("vae=flash", "winograd-16")])
def test_an_unknown_variant_is_refused_with_the_known_ones(wish, told):
    with pytest.raises(RequestError, match=told):
        ModelSettings.parse({"model_path": "tiny", "variants": wish})


def test_a_variant_that_ends_the_process_is_dropped_by_the_next_attempt(tmp_path, caplog):
    def attempt(trial):
        return chosen(tmp_path, lambda: RaceCandidates({"stock": lambda: [torch.ones(1)], "compiled": trial}, 0))

    first = multiprocessing.get_context("fork").Process(target=attempt, args=[lambda: os._exit(9)], daemon=True)
    first.start()
    first.join(60)
    assert first.exitcode == 9
    assert attempt(lambda: pytest.fail("it was tried again")) == "stock"
    assert "it ended the process that tried it" in caplog.text
