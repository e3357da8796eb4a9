"""Tests of what `fvflow distill --dry-run` checks and plans."""

import pytest

from fastvideo_core.errors import RequestError
from flows.checks import forecast_distillation
from flows.distill_settings import DistillSettings

CONFIG = {
    "model_path": "tiny",
    "output_dir": "out",
    "prompts": ["a red disc"],
    "preprocess": {"max_height": 32, "max_width": 32, "num_frames": 9},
    "train": {"objective": "self_forcing"},
}


def dry_run(**changes):
    return forecast_distillation(DistillSettings.parse(CONFIG | changes)).as_dict()


def test_each_stage_is_planned_for_the_size_of_its_own_dataset(caplog):
    plan = dry_run(rollouts={"max_height": 64})
    assert plan["ode_init"]["longest_tokens"] == 2 * plan["train"]["longest_tokens"]
    assert "does not start from" not in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"judge": {"height": 50}}, "height is 50"),
        ({"judge": {"guidance_scale_2": 3}}, "has one transformer"),
        ({"preprocess": {"num_frames": 5}, "rollouts": {"num_frames": 9}}, "no whole number of blocks"),
        ({"preprocess": {"name": "mine"}}, "'name'"),
    ],
)
def test_invalid_settings_for_a_later_stage_are_refused_up_front(changes, message):
    with pytest.raises(RequestError, match=message):
        dry_run(**changes)
