"""Tests of `Racer`, which benchmarks kernel variants and picks the fastest that agrees with the default ("stock")."""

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
LONG_JOB_FLOPS = 1e20
SHORT_JOB_FLOPS = 1e9


@pytest.fixture
def make_candidates(monkeypatch):
    """Return a factory of candidates on a fake clock. Each is (seconds, output), and stock is (10, 1.0)."""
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


def choose_variant(folder, make_candidates, *overrides, flops=LONG_JOB_FLOPS, shape=(1,)):
    return Racer(overrides, Cache(str(folder)), CPU).choose("training", "a model", shape, flops, make_candidates)


def test_fastest_accurate_variant_wins_and_a_near_tie_goes_to_the_simpler(tmp_path, make_candidates):
    racer = Racer((), Cache(str(tmp_path)), CPU)
    entries = make_candidates(close=(5, 1.002), tied=(4.95, 1.0), wrong=(1, 1.01), infinite=(1, float("nan")))
    assert racer.choose("training", "a model", [1], LONG_JOB_FLOPS, entries) == "close"
    results = {each.variant: each for each in racer.races[0].variants}
    assert (results["close"].speed, results["close"].error) == pytest.approx((2, 0.002), rel=1e-3)
    assert [name for name, each in results.items() if each.dropped] == ["wrong", "infinite"]


def test_winner_is_cached_per_shape_until_a_new_race_is_requested(tmp_path, make_candidates):
    first = make_candidates(compiled=(5, 1.0))
    second = make_candidates(compiled=(20, 1.0))
    assert choose_variant(tmp_path, first) == choose_variant(tmp_path, second) == "compiled"
    assert choose_variant(tmp_path, second, shape=(2,)) == "stock"
    assert choose_variant(tmp_path, second, "race") == choose_variant(tmp_path, first) == "stock"


def test_short_job_or_pinned_variant_skips_the_race(tmp_path):
    def must_not_be_called():
        raise AssertionError

    assert (
        choose_variant(tmp_path, must_not_be_called, flops=SHORT_JOB_FLOPS)
        == choose_variant(tmp_path, must_not_be_called, "stock")
        == "stock"
    )
    assert choose_variant(tmp_path, must_not_be_called, "stock", "training=compiled") == "compiled"


def test_out_of_memory_race_falls_back_to_stock_and_is_not_cached(tmp_path, make_candidates, caplog):
    assert choose_variant(tmp_path, lambda: torch.empty(1 << 60, dtype=torch.uint8)) == "stock"
    assert "The race of training could not be held" in caplog.text
    assert choose_variant(tmp_path, make_candidates(compiled=(5, 1.0))) == "compiled"


@pytest.mark.parametrize("trains", [True, False])
def test_attention_kernel_that_the_device_lacks_is_dropped(tmp_path, monkeypatch, trains):
    monkeypatch.setattr(
        attention, "available_attention_kernels", lambda _: ["cudnn", "flash"]
    )  # a CPU has only the second
    racer = Racer(["race"], Cache(str(tmp_path)), CPU)
    with torch.inference_mode(not trains):
        attention.choose_attention(racer, (64, 2, 16), torch.bfloat16, LONG_JOB_FLOPS, trains=trains)
    (race,) = racer.races
    assert [each.variant for each in race.variants if each.speed] == ["stock", "flash"]
    assert 1e-3 < race.rounding < 1e-2


@pytest.mark.parametrize(("wish", "told"), [("fast", "not stock, race or PATH=VARIANT"), ("vae=flash", "winograd-16")])
def test_unknown_variant_is_refused_with_the_valid_choices(wish, told):
    with pytest.raises(RequestError, match=told):
        ModelSettings.parse({"model_path": "tiny", "variants": wish})


def test_variant_that_kills_the_process_is_dropped_on_the_next_attempt(tmp_path, caplog):
    def attempt(trial):
        return choose_variant(
            tmp_path, lambda: RaceCandidates({"stock": lambda: [torch.ones(1)], "compiled": trial}, 0)
        )

    first = multiprocessing.get_context("fork").Process(target=attempt, args=[lambda: os._exit(9)], daemon=True)
    first.start()
    first.join(60)
    assert first.exitcode == 9
    assert attempt(lambda: pytest.fail("it was tried again")) == "stock"
    assert "it ended the process that tried it" in caplog.text
