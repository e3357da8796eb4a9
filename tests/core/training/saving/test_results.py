"""Tests that a run's results are discarded only by an explicit `--on-change restart`."""

import shutil
from pathlib import Path

import pytest
import torch

from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.trainer import Trainer
from tests.support.training import (
    assert_identical,
    crashed_in_step,
    results,
    summary,
    trained,
    weights,
)

EXPORTING = {"weight_only_checkpointing_steps": 2}
REFUSAL = r"no checkpoint could bring back, and {}.*Give --on-change restart .* or another --output-dir"


def test_finished_run_without_checkpoints_is_not_trained_again(data, output, monkeypatch):
    trained(data / "t2v", output, **EXPORTING)
    RunFolder(output).remove("checkpoints")
    before = results(output)
    loss = summary(output)["train_loss"]
    monkeypatch.delattr(Trainer, "step")
    for on_change in ("stop", "restart"):
        trained(data / "t2v", output, **EXPORTING, on_change=on_change)
    assert results(output) == before
    assert summary(output)["resumed_from"] == 3
    assert summary(output)["train_loss"] == loss


@pytest.mark.slow
@pytest.mark.parametrize("records", [[], ["beginning.json"]], ids=["ours", "first release"])
def test_changed_settings_without_checkpoints_require_a_restart(data, tmp_path, records):
    trained(data / "t2v", run := tmp_path / "run", max_train_steps=4, **EXPORTING)
    shutil.rmtree(run / "checkpoints")
    for name in records:
        (run / name).unlink(missing_ok=True)
    before = results(run)
    trained(data / "t2v", run, max_train_steps=4)
    changes = [
        ("t2v", {"learning_rate": 0.5}, "--learning-rate"),
        ("t2v", {"learning_rate": 0.5, "on_change": "continue"}, "--learning-rate"),
        ("t2v", {"max_train_steps": 5}, "--max-train-steps was 4"),
        ("one", {}, "(the dataset was|--data-path)"),
    ]
    for dataset, change, cause in changes:
        with pytest.raises(RequestError, match=REFUSAL.format(cause)):
            trained(data / dataset, run, **{"max_train_steps": 4} | change)
    assert results(run) == before
    trained(data / "one", tmp_path / "another")
    trained(data / "one", run, on_change="restart")
    assert_identical(tmp_path / "another", run)
    assert [path.name for path in run.glob("export*")] == ["export"]


@pytest.mark.parametrize("lost", ["summary.json", "export/fvflow.json"])
def test_export_is_not_replaced_when_its_metadata_or_summary_is_missing(data, finished, tmp_path, lost):
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / lost).unlink()
    before = results(tmp_path)
    with pytest.raises(RequestError, match=REFUSAL.format("the export or the summary is missing")):
        trained(data / "t2v", tmp_path)
    assert results(tmp_path) == before


@pytest.mark.slow
def test_snapshot_made_before_the_first_checkpoint_survives_a_retry(data, tmp_path):
    with crashed_in_step(3):
        trained(data / "t2v", tmp_path, **EXPORTING)
    before = weights(tmp_path / "export-2")
    with pytest.raises(RequestError, match=REFUSAL.format("--seed")):
        trained(data / "t2v", tmp_path, **EXPORTING, seed=7)
    with crashed_in_step(1):
        trained(data / "t2v", tmp_path, **EXPORTING)
    torch.testing.assert_close(weights(tmp_path / "export-2"), before, atol=0, rtol=0)
    assert len(trained(data / "t2v", tmp_path, **EXPORTING)) == 3


def test_shorter_run_from_an_older_checkpoint_does_not_replace_a_longer_export(data, tmp_path):
    trained(data / "t2v", tmp_path, max_train_steps=4, checkpointing_steps=2)
    shutil.rmtree(tmp_path / "checkpoints/checkpoint-4")
    with pytest.raises(RequestError, match=REFUSAL.format("the export has had 4 steps")):
        trained(data / "t2v", tmp_path)


def test_numbered_export_folder_not_written_by_fvflow_is_never_replaced(data, tmp_path):
    (tmp_path / "export-2").mkdir()
    (tmp_path / "export-2/theirs").touch()
    with pytest.raises(RequestError, match="export-2 was not written by fvflow"):
        trained(data / "t2v", tmp_path, **EXPORTING)


def test_turning_off_ema_exports_the_raw_trained_weights(data, plain, tmp_path):
    trained(data / "t2v", tmp_path / "run", ema_decay=0.9)
    trained(data / "t2v", tmp_path / "run", ema_decay=0, on_change="continue")
    torch.testing.assert_close(weights(tmp_path / "run/export"), weights(plain / "export"), atol=0, rtol=0)


def test_interrupted_export_replacement_leaves_a_complete_export(data, output, monkeypatch):
    """On a local disk the replacement is interrupted between two renames, and on S3 between object moves."""
    trained(data / "t2v", output)
    old = weights(f"{output}/export")
    (owner, name) = (Path, "rename") if Storage(output).local else (Storage, "move")
    original = getattr(owner, name)

    def exit_before_completion(self, *paths):
        if str(paths[-1]).endswith(("/export", "export/model_index.json")):
            raise SystemExit
        return original(self, *paths)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(owner, name, exit_before_completion)
        trained(data / "t2v", output, max_train_steps=4)
    RunFolder(output).remove("checkpoints")
    with pytest.raises(RequestError, match="--on-change restart"):
        trained(data / "t2v", output, max_train_steps=5)
    steps = RunFolder(output).read_json("export/fvflow.json")["steps"]
    assert Storage(output).size("export/model_index.json")
    assert weights(f"{output}/export")["proj_out.weight"].equal(old["proj_out.weight"]) == (steps == 3)
