"""Tests of what `fvflow distill --dry-run` checks and plans."""

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families import open_model
from fastvideo_core.preflight.init.config import write_first_config
from fastvideo_core.preflight.settings import InitSettings
from flows.checks import check_distillation, forecast_distillation
from flows.distill_settings import DistillSettings
from tests.support.datasets import build
from tests.support.media import sidecar_folder
from tests.support.published import write_published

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


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distill")
    for layout in ("2.2-t2v", "2.2-i2v", "2.2-ti2v"):
        write_published(folder / layout, layout)
    sidecar_folder(folder / "clips", 2)
    (folder / "prompts.txt").write_text("a red disc\n")
    return folder


def task_of(root, layout, source, output="out", train=None, **dataset):
    dataset |= CONFIG["preprocess"] | {"input": str(root / source)}
    config = {"model_path": root / layout, "output_dir": root / output, "preprocess": dataset, "train": train or {}}
    checked = check_distillation(DistillSettings.parse(config), open_model(str(root / layout), Cache()))
    return checked.preprocess.preprocess_task


@pytest.mark.parametrize(
    ("layout", "source", "options", "task"),
    [
        ("2.2-i2v", "clips", {}, "i2v"),
        ("2.2-t2v", "clips", {}, "text_only"),
        ("2.2-ti2v", "clips", {}, "i2v"),
        ("2.2-ti2v", "prompts.txt", {}, "text_only"),
        ("2.2-ti2v", "clips", {"preprocess_task": "text_only"}, "text_only"),
        ("2.2-ti2v", "clips", {"train": {"first_frame_rate": 0}}, "text_only"),
    ],
)
def test_dataset_has_first_frames_if_the_student_can_learn_from_them(root, layout, source, options, task):
    assert task_of(root, layout, source, **options) == task


def test_ti2v_student_keeps_the_text_only_dataset_that_it_began_with(root):
    build(root / "clips", root / "begun/dataset", model_path=root / "2.2-ti2v", preprocess_task="text_only")
    assert task_of(root, "2.2-ti2v", "clips", output="begun") == "text_only"


@pytest.mark.parametrize(
    ("layout", "source", "options", "message"),
    [
        ("2.2-i2v", "prompts.txt", {}, "needs a clip for every sample"),
        ("2.2-i2v", "clips", {"preprocess_task": "text_only"}, "Set preprocess_task: i2v"),
        ("2.2-ti2v", "clips", {"preprocess_task": "text_only", "train": {"first_frame_rate": 1}}, "no first frames"),
    ],
)
def test_input_without_the_first_frames_that_the_student_needs_is_refused(root, layout, source, options, message):
    with pytest.raises(RequestError, match=message):
        task_of(root, layout, source, **options)


def test_listed_prompts_are_refused_for_an_i2v_student():
    with pytest.raises(RequestError, match="Replace prompts by clips"):
        dry_run(model_path="tiny-i2v", train={})


@pytest.mark.parametrize("layout", ["2.2-t2v", "2.2-i2v", "2.2-ti2v"])
def test_init_writes_a_students_config_that_distill_accepts(root, layout):
    options = {"output_file": root / f"{layout}.yaml", "model_path": root / layout, "objective": "dmd"}
    summary = write_first_config(str(root / "clips"), InitSettings.parse(options))
    assert summary.command == "distill"
    assert forecast_distillation(DistillSettings.from_file(root / f"{layout}.yaml")).train.steps == 4000
