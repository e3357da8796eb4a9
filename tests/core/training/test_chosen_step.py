"""Tests of how a step is written, and of the stored choice of `fvflow compare`."""

import json
import shutil

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.training.chosen_step import Steps, read_chosen_step, write_chosen_step


def write_snapshot(folder, step, checksum):
    (folder / f"export-{step}").mkdir(parents=True, exist_ok=True)
    (folder / "train_settings.json").write_text("{}")
    (folder / f"export-{step}/fvflow.json").write_text(json.dumps({"steps": step, "weights_checksum": checksum}))


@pytest.fixture
def pipeline(tmp_path):
    """Return the folder of a pipeline that trained a pair, of which high=1,low=2 was chosen."""
    for expert in ("high", "low"):
        for step in (1, 2):
            write_snapshot(tmp_path / "run/train" / expert, step, checksum=step)
    write_chosen_step(str(tmp_path / "run/train"), Steps(high=1, low=2))
    return tmp_path / "run"


@pytest.mark.parametrize("value", ["high=5,low=10", "low=10, HIGH=5", {"low": 10, "high": 5}])
def test_a_pairs_steps_are_read_by_name(value):
    assert Steps.parse(value) == (5, 10)


def test_one_number_is_the_step_of_both_experts():
    assert Steps.parse(7) == (7, 7)


@pytest.mark.parametrize("value", ["5,10", "high=5", "high=5,high=6", "high=5,low=6,low=7", "-1", ""])
def test_an_unclear_step_is_refused(value):
    with pytest.raises(ValueError, match="high=500,low=1000"):
        Steps.parse(value)


def test_the_choice_moves_with_the_run(pipeline, tmp_path):
    assert read_chosen_step(str(pipeline.rename(tmp_path / "moved"))) == (1, 2)


def test_the_choice_is_void_once_its_snapshot_is_trained_anew(pipeline):
    write_snapshot(pipeline / "train/low", 2, checksum=99)
    assert read_chosen_step(str(pipeline)) is None


def test_the_choice_is_void_once_its_snapshot_is_deleted(pipeline):
    shutil.rmtree(pipeline / "train/high/export-1")
    assert read_chosen_step(str(pipeline)) is None


def test_a_choice_from_before_the_latest_snapshots_is_refused(pipeline):
    write_snapshot(pipeline / "train/low", 3, checksum=3)
    with pytest.raises(RequestError, match="as in --step high=1,low=2"):
        read_chosen_step(str(pipeline))
