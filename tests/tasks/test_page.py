"""Tests the artifacts on a flow run's page for each kind of result. tests/flows checks them on a real server."""

from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import pytest

from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.preprocess.summaries import BuildSummary
from fastvideo_core.sampling.results import ScoredVideo, videos_panel
from fastvideo_core.summary import StagedSummary
from tasks.ui import failure, page, runs
from tasks.ui.failure import show_failure
from tests.support.datasets import build, live_files
from tests.support.deployments import markdown_table
from tests.support.media import sidecar_folder

FLOW_RUN = SimpleNamespace(parent_task_run_id=None, deployment_id=None)


@pytest.fixture
def artifacts(monkeypatch):
    """Capture published artifacts in a dict, by key, instead of sending them to Prefect."""
    published = {}
    monkeypatch.setattr(runs, "_open_runs", [runs.WatchedRun(uuid4(), shows_stages=False)])
    monkeypatch.setattr(runs, "_log", lambda *_: None)
    monkeypatch.setattr(runs.Artifact, "publish", lambda self, data, _: published.update({self._key: data}))
    monkeypatch.setattr(failure, "set_label", lambda *_: None)
    monkeypatch.setattr(failure, "deployment_url", lambda _: "http://127.0.0.1/rerun")
    monkeypatch.setattr("prefect.utilities.urls.url_for", lambda *_: "http://127.0.0.1/run")
    return published


@pytest.fixture
def build_summary(tmp_path):
    """The summary of a dataset built from one good clip and one empty file."""
    (sidecar_folder(tmp_path / "in", 1) / "empty.mp4").write_bytes(b"")
    (tmp_path / "in/empty.txt").write_text("a caption")
    return BuildSummary.model_validate(build(tmp_path / "in", tmp_path / "out/dataset"))


def test_a_datasets_page_has_its_counts_shards_and_rejections(build_summary, artifacts):
    page.show_summary(build_summary)
    assert "2 samples: 1 written, 0 reused, 1 rejected, 0 failed." in artifacts["summary"]
    assert [row["state"] for row in markdown_table(artifacts["shards"])] == ["done"]
    assert [row["reason"] for row in markdown_table(artifacts["rejections"])] == ["empty"]
    assert "- empty.mp4" in artifacts["left-out"]


def test_a_failed_verification_names_the_shard_to_rerun(build_summary, artifacts):
    with open(live_files(build_summary.output_dir)[0], "r+b") as stream:
        stream.write(b"rust")
    with pytest.raises(WorkError) as raised:
        verify_dataset(build_summary.output_dir).checked()
    show_failure(FLOW_RUN, raised.value)
    assert "NOT sound" in artifacts["verification"]
    assert "did not pass verification. shard-00000 is damaged" in artifacts["how-to-rerun"]
    assert '"shard": ["shard-00000"]' in artifacts["how-to-rerun"]


def test_a_file_that_is_not_ours_gets_no_advice_to_rerun(build_summary, artifacts):
    Path(live_files(build_summary.output_dir)[0]).with_name("mine.parquet").write_text("mine")
    with pytest.raises(WorkError) as raised:
        verify_dataset(build_summary.output_dir).checked()
    show_failure(FLOW_RUN, raised.value)
    assert "Move it away" in artifacts["how-to-rerun"]
    assert "rerun" not in artifacts["how-to-rerun"].replace(build_summary.output_dir, "")


def test_a_failed_form_is_told_how_to_change_its_settings(artifacts):
    show_failure(SimpleNamespace(parent_task_run_id=None, deployment_id=uuid4()), WorkError("The gate did not pass."))
    assert "Copy to new run" in artifacts["how-to-rerun"]


def test_failed_training_does_not_suggest_rerunning_the_shards_that_were_tolerated(build_summary, artifacts, tmp_path):
    tolerated = build_summary.model_copy(update={"failed_shards": {"shard-00000": "unreadable"}})
    so_far = StagedSummary(output_dir=str(tmp_path / "out"), stages={"preprocess": tolerated}, failed_stage="train")
    show_failure(FLOW_RUN, WorkError("Training ended early.", so_far))
    assert "fvflow rerun" not in artifacts["how-to-rerun"]


def test_a_pipeline_whose_preprocessing_failed_suggests_a_rerun(build_summary, artifacts, tmp_path):
    stages = {"preprocess": build_summary.model_copy(update={"failed_shards": {"shard-00000": "unreadable"}})}
    so_far = StagedSummary(output_dir=str(tmp_path / "out"), stages=stages, failed_stage="preprocess")
    show_failure(FLOW_RUN, WorkError("A sample failed.", so_far))
    assert "fvflow rerun" in artifacts["how-to-rerun"]


def test_failed_pipeline_shows_its_finished_and_unfinished_stages(build_summary, artifacts, tmp_path):
    runs.watched_runs()[0].stages = {"preprocess": uuid4(), "train": uuid4()}
    so_far = StagedSummary(output_dir=str(tmp_path / "out"), stages={"preprocess": build_summary})
    show_failure(FLOW_RUN, RequestError("No.", so_far))
    preprocess, train = artifacts["summary"].split("**[train]")
    assert "1 written" in preprocess
    assert "It did not finish" in train
    assert "out/report.html" in train
    assert "Correct the command" in artifacts["how-to-rerun"]


def test_a_stopped_run_is_not_called_failed_and_names_its_checkpoint(artifacts):
    interrupt = KeyboardInterrupt()
    interrupt.add_note("Interrupted with a checkpoint at step 7.")
    show_failure(FLOW_RUN, interrupt)
    assert artifacts["how-to-rerun"].startswith("### This run was stopped\n\nInterrupted with a checkpoint at step 7.")


def test_the_videos_panel_counts_all_videos_and_names_their_folder(tmp_path):
    videos = [ScoredVideo(caption="a", video=str(tmp_path / f"{number}.mp4")) for number in range(5)]
    assert videos_panel(videos, str(tmp_path)).description.startswith(f"Generated 5 videos, in {tmp_path}.")
