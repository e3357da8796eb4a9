"""Tests `build_dataset`, the library function that builds a dataset without Prefect or Ray."""

import json
import subprocess
import sys

import pytest

from fastvideo_core import DatasetSettings, build_dataset, open_dataset
from fastvideo_core.preprocess.worker.builder import ShardBuilder
from tests.support.datasets import NOTHING, SMALL
from tests.support.media import sidecar_folder


@pytest.fixture
def settings(tmp_path):
    return SMALL | {"input": sidecar_folder(tmp_path / "in", 3), "output-dir": tmp_path / "out", "samples_per_file": 2}


def test_build_dataset_reports_progress_and_reuses_rows_on_a_second_call(settings, tmp_path):
    reports = []
    summary = build_dataset(settings, on_progress=lambda *report: reports.append(report))
    assert summary.rows == 3
    assert summary.written == 3
    assert summary.encoded == NOTHING | {"vae": 3, "text": 3}
    assert reports[:3] == [("filter", 1, 3), ("filter", 2, 3), ("filter", 3, 3)]
    assert reports[-2:] == [("encode", 2, 3), ("encode", 3, 3)]

    # The second call passes a settings object instead of a mapping.
    again = build_dataset(DatasetSettings.parse(settings))
    assert again.reused == 3
    assert again.encoded == NOTHING
    assert again.version == summary.version
    assert len(open_dataset(tmp_path / "out")) == 3


def test_build_dataset_rolls_out_and_decodes_trajectories(settings, tmp_path):
    stages = []
    settings |= {"preprocess_task": "ode_trajectory", "num_inference_steps": 4, "save_trajectory_videos": True}
    summary = build_dataset(settings, on_progress=lambda stage, *_: stages.append(stage))
    assert summary.encoded["rollout"] == 3
    assert list(dict.fromkeys(stages)) == ["filter", "encode", "rollout", "decode"]

    # Three rollouts of four steps have five states each.
    assert len(list((tmp_path / "out").glob("trajectory_videos/*/*.mp4"))) == 3 * 5


def test_transient_error_is_retried_and_a_persistent_error_fails_only_its_shard(settings, tmp_path, monkeypatch):
    failures_left = {"shard-00000": 1, "shard-00001": 9}
    build = ShardBuilder.build

    def unreliable(self, job, overlap=False):
        failures_left[job.name] -= 1
        if failures_left[job.name] >= 0:
            raise ConnectionError("the store went away")
        return build(self, job, overlap)

    monkeypatch.setattr(ShardBuilder, "build", unreliable)
    monkeypatch.setattr("fastvideo_core.executor.RETRY_DELAYS", [0])
    with pytest.raises(RuntimeError, match=r"1 sample failed .*the store went away.* fvflow rerun") as failure:
        build_dataset(settings)
    assert failure.value.summary["rows"] == 2
    assert list(failure.value.summary["failed_shards"]) == ["shard-00001"]

    # The first shard succeeded on its second attempt. The other was tried three times.
    assert failures_left == {"shard-00000": -1, "shard-00001": 9 - 3}


def test_interrupt_keeps_the_finished_shards(settings, tmp_path):
    def interrupt(stage, *_):
        if stage == "encode":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_dataset(settings, on_progress=interrupt)
    assert len(open_dataset(tmp_path / "out")) == 2
    assert build_dataset(settings).encoded == NOTHING | {"vae": 1, "text": 1}


def test_misspelt_setting_raises_value_error_with_a_suggestion(settings):
    with pytest.raises(ValueError, match="Did you mean 'num_frames'"):
        build_dataset(settings | {"num_frame": 9})


@pytest.mark.slow
def test_build_dataset_imports_neither_prefect_nor_ray(settings):
    program = """if True:
        import json, sys, fastvideo_core
        print(fastvideo_core.build_dataset(json.loads(sys.argv[1])).rows, {"prefect", "ray", "tasks"} & {*sys.modules})
    """
    command = [sys.executable, "-c", program, json.dumps(settings, default=str)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "3 set()\n"
