"""Tests that a run stays pinned to its dataset version while the dataset is updated and garbage-collected."""

import json
import shutil

import pytest

from fastvideo_core.dataset.cleanup import collect_garbage
from fastvideo_core.dataset.writer import open_writer
from fastvideo_core.files.storage import Storage
from tests.support.datasets import build
from tests.support.media import write_sample
from tests.support.training import assert_identical, crashed_in_step, in_step, slow, summary, trained

RUN = {"max_train_steps": 5, "checkpointing_steps": 2, "dataloader_num_workers": 0}


@pytest.fixture(scope="module")
def uninterrupted(data, tmp_path_factory):
    trained(data / "normalised", run := tmp_path_factory.mktemp("straight"), **RUN)
    return run


@pytest.fixture
def dataset(data, tmp_path):
    return shutil.copytree(data / "normalised", tmp_path / "data")


@pytest.fixture
def update(data, dataset, tmp_path):
    """Return a function that renames a clip, adds another, rebuilds the dataset and collects garbage."""

    def run():
        clips = shutil.copytree(data / "in", tmp_path / "in")
        for suffix in (".mp4", ".txt"):
            (clips / f"2{suffix}").rename(clips / f"renamed{suffix}")
        write_sample(clips, "new.mp4", "a new clip")
        build(clips, dataset, normalize_latents=True, force=True)
        collect_garbage(str(dataset))

    return run


def retired_files(dataset):
    return list(dataset.glob("_fvflow/retired/*"))


def test_gc_keeps_the_rows_of_an_active_run_until_it_finishes(dataset, update, uninterrupted, tmp_path):
    with in_step(1, update):
        trained(dataset, tmp_path / "run", **RUN)
    assert_identical(uninterrupted, tmp_path / "run")
    assert retired_files(dataset)
    collect_garbage(str(dataset))
    assert not retired_files(dataset)


@pytest.mark.parametrize(("step", "on_change"), [(4, "stop"), slow(4, "restart"), slow(2, "continue")])
def test_resumed_run_stays_on_its_dataset_version(dataset, update, uninterrupted, tmp_path, step, on_change):
    with crashed_in_step(step):
        trained(dataset, tmp_path / "run", **RUN, on_change=on_change)
    update()
    trained(dataset, tmp_path / "run", **RUN, on_change=on_change)
    assert summary(tmp_path / "run")["resumed_from"] == step - 2
    assert_identical(uninterrupted, tmp_path / "run")


@pytest.mark.slow
def test_warning_explains_how_to_switch_to_the_newest_dataset_version(dataset, update, tmp_path, caplog):
    # Crash after the first checkpoint, update the dataset and resume on the old version.
    with crashed_in_step(3):
        trained(dataset, tmp_path / "run", **RUN)
    update()
    with crashed_in_step(3):
        trained(dataset, tmp_path / "run", **RUN)
    assert "stays on its version 2. Give --on-change continue to go on with the newest rows." in caplog.text
    with crashed_in_step(3):
        trained(dataset, tmp_path / "run", **RUN, on_change="continue")

    # After the run has switched to the new version, the old rows can be collected.
    collect_garbage(str(dataset))
    assert not retired_files(dataset)
    trained(dataset, tmp_path / "run", **RUN, on_change="continue")
    assert summary(tmp_path / "run")["resumed_from"] == 2
    assert summary(tmp_path / "run")["samples"] == 4


def test_extending_a_finished_run_includes_newly_added_rows(dataset, update, tmp_path):
    trained(dataset, tmp_path / "run")
    update()
    trained(dataset, tmp_path / "run", max_train_steps=4)
    assert summary(tmp_path / "run")["resumed_from"] == 3
    assert summary(tmp_path / "run")["samples"] == 4


@pytest.mark.slow
def test_first_release_checkpoint_also_pins_its_dataset_version(dataset, update, uninterrupted, tmp_path):
    with crashed_in_step(3):
        trained(dataset, tmp_path / "run", **RUN)
    (tmp_path / "run/beginning.json").unlink(missing_ok=True)
    metadata_file = tmp_path / "run/checkpoints/checkpoint-2/checkpoint.json"
    metadata_file.write_text(
        json.dumps({k: v for k, v in json.loads(metadata_file.read_text()).items() if k != "dataset_versions"})
    )
    update()
    trained(dataset, tmp_path / "run", **RUN)
    assert_identical(uninterrupted, tmp_path / "run")


@pytest.mark.slow
def test_validation_uses_the_prompts_of_the_pinned_dataset_version(data, tmp_path):
    dataset = shutil.copytree(data / "t2v", tmp_path / "data")
    validation_options = {"validation_sampling_steps": "1"}
    with crashed_in_step(1):
        trained(dataset, tmp_path / "run", max_train_steps=1)
    build(data / "in", dataset, force=True)
    assert not list(dataset.glob("validation_parquet_dataset/*.parquet"))
    trained(dataset, tmp_path / "run", max_train_steps=1, log_validation=True, **validation_options)
    assert len(list(tmp_path.glob("run/validation/validation_step_1_*_video_?.mp4"))) == 3


def test_dataset_update_in_progress_does_not_block_training(dataset, uninterrupted, tmp_path):
    with open_writer(Storage(str(dataset))) as writer:
        writer.commit(writer.manifest.model_copy(update={"unfinished": writer.manifest.request}))
        trained(dataset, tmp_path / "run", **RUN)
    assert_identical(uninterrupted, tmp_path / "run")
