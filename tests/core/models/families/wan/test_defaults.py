"""Tests of each published Wan model's default flow shift and guidance. Expected values are from Wan's repositories."""

import json
from unittest import mock

import pytest

from benchmarks.published import write_configs
from fastvideo_core.api import generate_videos
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families import open_model
from tests.support import reference
from tests.support.datasets import NOTHING, build, raw_rows
from tests.support.media import sidecar_folder
from tests.support.training import assert_identical, trained

ROLLOUT = {"preprocess_task": "ode_trajectory", "num_inference_steps": 4, "negative_prompt": "dots"}


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("a red disc\n")
    return tmp_path / "prompts.txt"


@pytest.mark.parametrize(
    ("name", "shift", "high_noise", "low_noise"),
    [
        ("Wan2.1-T2V-1.3B", 5, 6, 6),
        ("Wan2.1-T2V-14B", 5, 5, 5),
        ("Wan2.1-I2V-14B-480P", 3, 5, 5),
        ("Wan2.1-I2V-14B-720P", 5, 5, 5),
        ("Wan2.2-T2V-A14B", 12, 4, 3),
        ("Wan2.2-I2V-A14B", 5, 3.5, 3.5),
        ("Wan2.2-TI2V-5B", 5, 5, 5),
    ],
)
def test_published_model_defaults_are_detected_from_its_configs(tmp_path, name, shift, high_noise, low_noise):
    model = open_model(str(write_configs(name, tmp_path / "any name")), Cache())
    defaults = model.family.defaults(model)
    assert defaults.sampling_shift == shift
    assert defaults.guidance == high_noise
    assert defaults.low_noise_guidance == low_noise


def test_two_expert_rollout_uses_the_default_shift_and_per_expert_guidance(two_experts, prompts, tmp_path):
    build(prompts, tmp_path / "out", model_path=two_experts, **ROLLOUT)
    (row,) = raw_rows(tmp_path / "out")
    options = {"steps": 4, "shift": 12, "guidance": 4, "guidance_scale_2": 3, "model": two_experts}
    states, _ = reference.trajectory("a red disc", "dots", row["noise_seed"], **options)
    reference.assert_close(row["trajectory_latents"][0], states)


def test_dataset_built_with_first_release_defaults_keeps_them_when_extended(two_experts, prompts, tmp_path):
    build(prompts, tmp_path / "out", model_path=two_experts, flow_shift=5, guidance_scale=6, **ROLLOUT)
    assert build(prompts, tmp_path / "out", model_path=two_experts, **ROLLOUT)["encoded"] == NOTHING

    # A new prompt is rolled out with the dataset's stored settings.
    prompts.write_text("a red disc\na blue disc\n")
    assert build(prompts, tmp_path / "out", model_path=two_experts, **ROLLOUT)["encoded"]["rollout"] == 1
    for row in raw_rows(tmp_path / "out"):
        states, _ = reference.trajectory(row["caption"], "dots", row["noise_seed"], steps=4, model=two_experts)
        reference.assert_close(row["trajectory_latents"][0], states)


def test_second_guidance_scale_is_refused_for_a_single_transformer(prompts, tmp_path):
    with pytest.raises(RequestError, match="--guidance-scale-2"):
        build(prompts, tmp_path / "out", guidance_scale_2=3, **ROLLOUT)


@pytest.mark.parametrize(("given", "expected"), [({}, (4, 3)), ({"guidance_scale": 2}, (2, 2))])
def test_validation_uses_each_experts_guidance_scale(two_experts, tmp_path, given, expected):
    (tmp_path / "v.json").write_text(json.dumps([{"caption": "a", "height": 16, "width": 16, "num_frames": 1}]))
    paths = {
        "model_path": two_experts,
        "output_dir": tmp_path / "videos",
        "validation_dataset_file": tmp_path / "v.json",
    }
    family = type(open_model(str(two_experts), Cache()).family)
    with mock.patch.object(family, "guided_velocity", autospec=True, side_effect=family.guided_velocity) as call:
        generate_videos(paths | {"num_inference_steps": 10} | given)
    scales = [each.args[-1] for each in call.call_args_list]
    assert (scales[0], scales[-1]) == expected


@pytest.mark.slow
def test_expert_trains_at_the_models_shift_unless_resuming_a_first_release_run(two_experts, tmp_path):
    build(sidecar_folder(tmp_path / "in", 1), data := tmp_path / "data")
    options = {"model_path": two_experts, "expert": "low", "lora_rank": 2, "max_train_steps": 2}

    # A new run defaults to the model's shift of 12.
    trained(data, tmp_path / "default", **options)
    trained(data, tmp_path / "twelve", flow_shift=12, **options)
    assert_identical(tmp_path / "default", tmp_path / "twelve")

    # A checkpoint from the first release resumes with that release's default of 3.
    trained(data, tmp_path / "three", flow_shift=3, **options)
    trained(data, tmp_path / "old", flow_shift=3, **options | {"max_train_steps": 1})
    (record,) = (tmp_path / "old").glob("checkpoints/*/*.json")
    stored = json.loads(record.read_text())
    stored["identity"]["flow_shift"] = None  # as the first release recorded its default
    record.write_text(json.dumps(stored))
    trained(data, tmp_path / "old", **options)
    assert_identical(tmp_path / "old", tmp_path / "three")

    # Restarting the run switches to the current default.
    trained(data, tmp_path / "old", on_change="restart", **options | {"lora_rank": 1})
    assert json.loads((tmp_path / "old/beginning.json").read_text())["identity"]["flow_shift"] == 12
