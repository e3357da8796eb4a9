"""Reads a run's events with TensorBoard's own reader."""

import shutil

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from fastvideo_core.files.storage import Storage
from fastvideo_core.training.monitoring.tracking import Tracker
from fastvideo_core.training.run_folder import RunFolder
from tests.support.datasets import build
from tests.support.media import sidecar_folder
from tests.support.training import settings_for, trained


def curve(reader, name):
    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in reader.Reload().Tensors(name)]


def attempt(run, checkpoint, losses):
    """Log an attempt that starts from a checkpoint's step, and takes one step for each loss."""
    tracker = Tracker(settings_for("unused", run), RunFolder(str(run)), checkpoint)
    for step, loss in enumerate(losses, checkpoint + 1):
        tracker.log({"step": step, "train_loss": loss})
    tracker.log_validation(step, {}, ssim=loss / 8)
    tracker.close(failed=False)


def test_extended_run_has_the_losses_of_metrics_jsonl(tmp_path):
    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "data")
    trained(tmp_path / "data", tmp_path / "run", max_train_steps=2)
    lines = trained(tmp_path / "data", tmp_path / "run", max_train_steps=3)
    reader = EventAccumulator(str(tmp_path / "run/tensorboard"))
    assert curve(reader, "train_loss") == [(step, pytest.approx(lines[step - 1]["train_loss"])) for step in (1, 2, 3)]
    assert set(reader.Tags()["tensors"]) == lines[-1].keys() - {"step"}


def test_resumed_run_replaces_the_steps_that_were_lost(output, tmp_path):
    attempt(output, 0, [1, 2, 3, 4])
    attempt(output, 2, [7])
    storage = Storage(f"{output}/tensorboard")
    for name in storage.children():
        Storage(str(tmp_path / "copy")).write(name, storage.read(name))
    reader = EventAccumulator(str(tmp_path / "copy"))
    assert curve(reader, "train_loss") == [(1, 1), (2, 2), (3, 7)]
    assert curve(reader, "validation_ssim") == [(3, 0.875)]


@pytest.mark.parametrize("is_open", [True, False])
def test_restart_replaces_the_curves(tmp_path, is_open):
    attempt(tmp_path, 0, [1, 2, 3])
    reader = EventAccumulator(str(tmp_path / "tensorboard"))
    if is_open:
        reader.Reload()
    attempt(tmp_path, 0, [5])
    assert curve(reader, "train_loss") == [(1, 5)]


def test_training_goes_on_when_the_user_deletes_the_events(tmp_path):
    tracker = Tracker(settings_for("unused", tmp_path), RunFolder(str(tmp_path)), 0)
    shutil.rmtree(tmp_path / "tensorboard")
    tracker.log({"step": 1, "train_loss": 2})
    assert curve(EventAccumulator(str(tmp_path / "tensorboard")), "train_loss") == [(1, 2)]
