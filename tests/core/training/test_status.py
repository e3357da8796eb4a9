"""Tests what `fvflow status` knows of a training run that is starting or under way."""

import json

import pytest

from fastvideo_core.report.status import folder_status
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.status import AttemptTiming
from tests.support.datasets import build
from tests.support.media import sidecar_folder
from tests.support.pages import at_work, plan_steps
from tests.support.runs import write_training
from tests.support.training import trained


def write_validating_run(run, step):
    """Write a run of 250 steps of 2 s, which validates for 60 s every 100 steps and at its end."""
    write_training(run, [1.0] * step, step_time=2)
    plan_steps(run, 250, validation_steps=100)
    (run / "_fvflow/attempt.json").write_text(json.dumps({"validation_seconds": 60}))


@pytest.mark.parametrize(
    ("step", "activity", "seconds"),
    [(50, "train", 400 + 180), (100, "train", 300 + 120), (100, "validate", 300 + 180), (250, "export", 0)],
)
def test_time_left_includes_the_validations_to_come(tmp_path, step, activity, seconds):
    write_validating_run(tmp_path, step)
    with at_work(tmp_path, activity):
        assert folder_status(str(tmp_path)).activity.seconds_left == seconds


def test_time_left_of_a_pair_includes_the_second_experts_steps_and_validations(tmp_path):
    write_validating_run(tmp_path / "high", 200)
    with at_work(tmp_path / "high"):
        assert folder_status(str(tmp_path)).activity.seconds_left == (100 + 60) + (500 + 180)


@pytest.mark.parametrize("subfolder", ["", "high"])
def test_run_is_known_while_its_ranks_are_starting(tmp_path, subfolder):
    with RunFolder(str(tmp_path / subfolder)).launching(400):
        status = folder_status(str(tmp_path))
    assert status.kind == "training"
    assert status.state == "running"


def test_run_started_from_python_is_known_while_it_loads(tmp_path):
    with at_work(tmp_path, "load"):
        assert folder_status(str(tmp_path)).kind == "training"


def test_finished_run_that_is_extended_is_running_from_its_launch(tmp_path):
    write_training(tmp_path, [1.0] * 3)
    (tmp_path / "summary.json").write_text("{}")
    with RunFolder(str(tmp_path)).launching(10):
        assert str(folder_status(str(tmp_path)).activity).startswith("start 3/10")


def test_run_has_stopped_once_its_ranks_have_released_the_folder(tmp_path):
    write_training(tmp_path, [1.0])
    with RunFolder(str(tmp_path)).launching(10):
        with at_work(tmp_path):
            pass
        assert folder_status(str(tmp_path)).state == "incomplete"


def test_run_records_how_long_its_validation_takes(tmp_path):
    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "data")
    validation = {"validation_prompts": ["a disc"], "validation_sampling_steps": 1}
    trained(tmp_path / "data", tmp_path / "run", max_train_steps=1, **validation)
    timing = AttemptTiming.read(RunFolder(str(tmp_path / "run")))
    assert 0 < timing.validation_seconds < timing.seconds
