"""Tests the status of datasets and training runs: damage, verification, progress and cost."""

import shutil
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import pytest

from fastvideo_core import open_dataset
from fastvideo_core.dataset.manifest import read_manifest
from fastvideo_core.dataset.status import dataset_status
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.files.storage import Storage
from fastvideo_core.process.meter import Meter
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ModelFreeReportSettings
from fastvideo_core.report.status import folder_status
from flows.cli import main
from tests.support.datasets import NOTHING, assert_same_rows, begun, build, live_files
from tests.support.media import write_sample
from tests.support.s3 import wait_until
from tests.support.training import trained


@pytest.fixture
def dataset(dataset):
    """Override the shared fixture to return the path as a string."""
    return str(dataset)


@pytest.mark.parametrize(
    ("damage", "cause"), [(Path.unlink, "its file is missing"), (lambda path: path.write_text("x"), "has 1 bytes")]
)
def test_status_and_report_show_a_missing_or_resized_file(dataset, damage, cause, capsys):
    damage(Path(live_files(dataset)[1]))
    status = dataset_status(dataset)
    assert status.state == "incomplete"
    assert status.rows == 2
    assert status.damaged_rows == 2
    assert status.fastvideo_ready is False
    assert main(["status", dataset]) == 0
    for text in (capsys.readouterr().out, Path(write_report(dataset, ModelFreeReportSettings()).report).read_text()):
        assert [each for each in ("incomplete", "shard-00001", cause, "never been verified") if each not in text] == []


def test_status_and_report_show_the_last_verification_and_shards_added_since(intact, dataset, tmp_path):
    before = datetime.now(UTC).replace(microsecond=0)
    verify_dataset(dataset)
    status = dataset_status(dataset)
    assert datetime.fromisoformat(status.verified_at) >= before
    assert status.unverified_shards == 0
    write_sample(clips := shutil.copytree(intact / "in", tmp_path / "in"), "new.mp4", "new")
    build(clips, dataset)
    page = Path(write_report(dataset, ModelFreeReportSettings()).report).read_text()
    assert f"last verified at {status.verified_at}. 1 of its shards" in page


def test_named_shard_is_checked_and_rebuilt_without_running_verify(intact, dataset):
    first, second = map(Path, live_files(dataset))
    first.write_bytes(first.read_bytes()[:1000] + b"\xff" * 4 + first.read_bytes()[1004:])
    summary = build(intact / "in", dataset, only=["shard-00000", "shard-00001"])
    assert summary["checked_shards"] == {"shard-00000": "its file does not match its checksum", "shard-00001": "sound"}
    assert summary["written"] == 2
    assert summary["encoded"] == NOTHING | {"vae": 1}
    assert second.exists()
    assert_same_rows(dataset, intact / "out")


def test_running_build_reports_progress_and_its_finished_rows_can_be_trained_on(intact, tmp_path):
    output = str(tmp_path / "dataset")
    meter = Meter("encode", 4)
    with begun(intact / "in", output, samples_per_file=1, commit_seconds=0) as (version, builder):
        # Finish one of the four shards, and read the status while the stage is still running.
        with version.usage.charging_for(meter, 2, 0.5):
            version.record(builder.build(version.plan.jobs[0]))
            meter.advance(1)
            wait_until(lambda: (now := dataset_status(output)).rows and now.activity and now.activity.done, 60)
            status = folder_status(str(tmp_path))
        assert status.state == "running"
        assert status.rows == 1
        assert status.activity.step == "encode"
        assert status.activity.total == 4
        assert status.spent.gpu_hours == status.spent.worker_hours / 2 > 0
        assert open_dataset(output).column("file_name") == ["0.mp4"]

        # Training on the partial dataset needs an explicit flag.
        with pytest.raises(ValueError, match="--allow-failed-shards"):
            trained(output, tmp_path / "train", max_train_steps=1)
        assert len(trained(output, tmp_path / "train", max_train_steps=1, allow_failed_shards=True)) == 1

        # Finish the build.
        for job in version.plan.jobs[1:]:
            version.record(builder.build(job))
        version.commit({})
    assert verify_dataset(output).problems == []
    assert_same_rows(output, intact / "out")


def test_time_saved_by_reuse_equals_the_original_encoding_time(intact, dataset, tmp_path):
    first = read_manifest(Storage(dataset))
    write_sample(clips := shutil.copytree(intact / "in", tmp_path / "in"), "new.mp4", "new")
    build(clips, dataset)
    status = dataset_status(dataset)
    assert status.saved.worker_hours == pytest.approx(sum(first.timing.models.values()) / 3600)
    assert status.spent_in_all.worker_hours == pytest.approx(first.usage.spent.worker_hours + status.spent.worker_hours)
    assert first.usage.saved.worker_hours == 0
    assert status.spent.gpu_hours == 0


def test_training_status_shows_the_step_and_the_time_saved_by_resuming(dataset, tmp_path, capsys):
    run = str(tmp_path / "run")
    trained(dataset, run, max_train_steps=2)
    first = folder_status(run)
    seconds = [line["step_time"] for line in trained(dataset, run, max_train_steps=3)]
    status = folder_status(run)
    assert status.state == "complete"
    assert status.step == 3
    assert status.checkpoint_step == 3
    assert status.export == f"{run}/export"
    assert status.saved.worker_hours == pytest.approx(sum(seconds[:2]) / 3600)
    assert status.spent.worker_hours > seconds[2] / 3600
    assert status.spent_in_all.worker_hours == pytest.approx(first.spent.worker_hours + status.spent.worker_hours)
    assert main(["status", run, "--watch"]) == 0
    assert "is complete, at step 3 of 3" in capsys.readouterr().out


def test_meter_rate_starts_at_the_first_item_and_counts_work_in_progress():
    with mock.patch("time.monotonic", return_value=0) as clock:
        meter = Meter("encode", 100, in_progress := mock.Mock(return_value=0))
        clock.return_value = 600
        meter.advance(10)
        clock.return_value = 660
        in_progress.return_value = 30
        assert str(meter.reading()) == "40/100 in 0:11:00, 30/min, ETA 0:02:00"

        # The count never goes backwards.
        in_progress.return_value = 0
        assert meter.reading().done == 40
