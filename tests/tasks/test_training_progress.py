"""Tests the progress that training's launcher publishes, from lines as the ranks print them."""

import pytest

from fastvideo_core.errors import StoppedError
from fastvideo_core.training.messages import RankMessage
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.settings import TrainSettings
from tasks.training import _RankMonitor, report_checkpoint_on_signal
from tasks.ui.runs import Artifact


@pytest.fixture
def published(monkeypatch):
    """The descriptions of the published artifacts, in order."""
    descriptions = []
    monkeypatch.setattr(Artifact, "publish", lambda self, data, description: descriptions.append(description))
    return descriptions


def follow(folder, steps, **values):
    settings = TrainSettings(model_path="tiny", data_path="/data", output_dir=folder, max_train_steps=400, **values)
    lines = [RankMessage("step", "", {"step": step, "last_step": 400, "loss": 0.5}).line() for step in steps]
    with _RankMonitor(RunFolder(str(folder)), settings) as monitor:
        monitor.follow(lambda: [(0, "".join(lines))])


@pytest.fixture
def saved_at_300(tmp_path):
    (tmp_path / "checkpoints/checkpoint-300").mkdir(parents=True)
    (tmp_path / "checkpoints/checkpoint-300/checkpoint.json").write_text("{}")
    return tmp_path


def test_a_resumed_run_counts_on_from_its_checkpoint(saved_at_300, published):
    follow(saved_at_300, [301, 310])
    assert published[0].startswith("train: 300/400")
    assert published[-1].startswith("train: 310/400")


def test_a_restarted_run_counts_from_its_first_step(saved_at_300, published):
    follow(saved_at_300, [1, 7])
    assert published[-1].startswith("train: 7/400")


def test_progress_names_the_expert(tmp_path, published):
    follow(tmp_path, [1], expert="low")
    assert published[-1].startswith("train low-noise expert: 1/400")


def test_a_stopped_pair_says_whose_checkpoint_it_has(saved_at_300):
    settings = TrainSettings(model_path="tiny", data_path="/data", output_dir=saved_at_300, expert="low")
    with pytest.raises(StoppedError, match=r"low-noise expert.* step 300"), report_checkpoint_on_signal(settings):
        raise StoppedError("Interrupted.")
