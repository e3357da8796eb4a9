"""A run keeps its rows while the dataset is updated and collected."""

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
def straight(data, tmp_path_factory):
    trained(data / "normalised", run := tmp_path_factory.mktemp("straight"), **RUN)
    return run


@pytest.fixture
def dataset(data, tmp_path):
    return shutil.copytree(data / "normalised", tmp_path / "data")


@pytest.fixture
def update(data, dataset, tmp_path):
    """Renames a clip and adds one, and collects the garbage."""

    def run():
        clips = shutil.copytree(data / "in", tmp_path / "in")
        for suffix in (".mp4", ".txt"):
            (clips / f"2{suffix}").rename(clips / f"renamed{suffix}")
        write_sample(clips, "new.mp4", "a new clip")
        build(clips, dataset, normalize_latents=True, force=True)
        collect_garbage(str(dataset))

    return run


def retired(dataset):
    return list(dataset.glob("_fvflow/retired/*"))


def test_gc_spares_a_living_runs_rows_until_it_has_finished(dataset, update, straight, tmp_path):
    with in_step(1, update):
        trained(dataset, tmp_path / "run", **RUN)
    assert_identical(straight, tmp_path / "run")
    assert retired(dataset)
    collect_garbage(str(dataset))
    assert not retired(dataset)


@pytest.mark.parametrize(("step", "on_change"), [(4, "stop"), slow(4, "restart"), slow(2, "continue")])
def test_the_same_request_resumes_on_its_own_rows(dataset, update, straight, tmp_path, step, on_change):
    with crashed_in_step(step):
        trained(dataset, tmp_path / "run", **RUN, on_change=on_change)
    update()
    trained(dataset, tmp_path / "run", **RUN, on_change=on_change)
    assert summary(tmp_path / "run")["resumed_from"] == step - 2
    assert_identical(straight, tmp_path / "run")


@pytest.mark.slow
def test_the_notice_says_how_to_go_on_with_the_newest_rows(dataset, update, tmp_path, caplog):
    with crashed_in_step(3):
        trained(dataset, tmp_path / "run", **RUN)
    update()
    with crashed_in_step(3):
        trained(dataset, tmp_path / "run", **RUN)
    assert "stays on its version 2. Give --on-change continue to go on with the newest rows." in caplog.text
    with crashed_in_step(3):
        trained(dataset, tmp_path / "run", **RUN, on_change="continue")
    collect_garbage(str(dataset))
    assert not retired(dataset)
    trained(dataset, tmp_path / "run", **RUN, on_change="continue")
    assert summary(tmp_path / "run")["resumed_from"] == 2
    assert summary(tmp_path / "run")["samples"] == 4


def test_a_finished_run_is_extended_with_the_rows_that_were_added(dataset, update, tmp_path):
    trained(dataset, tmp_path / "run")
    update()
    trained(dataset, tmp_path / "run", max_train_steps=4)
    assert summary(tmp_path / "run")["resumed_from"] == 3
    assert summary(tmp_path / "run")["samples"] == 4


@pytest.mark.slow
def test_a_checkpoint_of_the_first_release_names_its_version_too(dataset, update, straight, tmp_path):
    with crashed_in_step(3):
        trained(dataset, tmp_path / "run", **RUN)
    (tmp_path / "run/beginning.json").unlink(missing_ok=True)
    note = tmp_path / "run/checkpoints/checkpoint-2/checkpoint.json"
    note.write_text(json.dumps({k: v for k, v in json.loads(note.read_text()).items() if k != "dataset_versions"}))
    update()
    trained(dataset, tmp_path / "run", **RUN)
    assert_identical(straight, tmp_path / "run")


@pytest.mark.slow
def test_validation_keeps_the_prompts_of_the_runs_version(data, tmp_path):
    dataset = shutil.copytree(data / "t2v", tmp_path / "data")
    watched = {"validation_sampling_steps": "1"}
    with crashed_in_step(1):
        trained(dataset, tmp_path / "run", max_train_steps=1)
    build(data / "in", dataset, force=True)
    assert not list(dataset.glob("validation_parquet_dataset/*.parquet"))
    trained(dataset, tmp_path / "run", max_train_steps=1, log_validation=True, **watched)
    assert len(list(tmp_path.glob("run/validation/validation_step_1_*_video_?.mp4"))) == 3


def test_an_update_under_way_does_not_block_training(dataset, straight, tmp_path):
    with open_writer(Storage(str(dataset))) as writer:
        writer.commit(writer.manifest.model_copy(update={"unfinished": writer.manifest.request}))
        trained(dataset, tmp_path / "run", **RUN)
    assert_identical(straight, tmp_path / "run")
