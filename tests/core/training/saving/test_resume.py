"""Tests of resuming from checkpoints: exactness, damaged checkpoints and changed settings."""

import json
import os
import pickle
import shutil

import pytest

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.storage import Storage
from fastvideo_core.training.run_folder import RunFolder
from tests.support import reference
from tests.support.datasets import build
from tests.support.s3 import WEED
from tests.support.training import assert_identical, column, interrupted_in_step, slow, summary, trained, weights

STATEFUL_OPTIONS = {"train_batch_size": 3, "ema_decay": 0.5, "lr_warmup_steps": 4, "cfg": 0.5}


def checkpoint_names(run):
    storage = Storage(str(run))
    names = storage.children("checkpoints")
    if WEED and not storage.local:  # SeaweedFS goes on listing an emptied folder
        return [name for name in names if storage.sizes(f"checkpoints/{name}")]
    return names


def test_extended_run_resumes_bit_for_bit_and_prunes_old_checkpoints(data, tmp_path, output):
    trained(data / "mixed", tmp_path / "straight", max_train_steps=6, **STATEFUL_OPTIONS)
    trained(data / "mixed", output, max_train_steps=3, **STATEFUL_OPTIONS)
    trained(data / "mixed", output, max_train_steps=6, checkpointing_steps=1, **STATEFUL_OPTIONS)
    assert_identical(tmp_path / "straight", output)
    assert summary(output)["resumed_from"] == 3
    assert checkpoint_names(output) == ["checkpoint-5", "checkpoint-6"]


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        ("mixed", {"pack_tokens": 40, "gradient_accumulation_steps": 2}),
        slow("mixed", {"lora_rank": 2, "mixed_precision": "bf16", "loader": "streaming", "train_batch_size": 3}),
    ],
    ids=["packed", "lora"],
)
def test_packed_and_lora_runs_resume_bit_for_bit(data, tmp_path, dataset, options):
    trained(data / dataset, tmp_path / "straight", max_train_steps=5, **options)
    for steps in (2, 5):
        trained(data / dataset, tmp_path / "resumed", max_train_steps=steps, **options)
    assert_identical(tmp_path / "straight", tmp_path / "resumed")


def test_rerunning_a_finished_run_changes_nothing(data, tmp_path):
    before = trained(data / "t2v", tmp_path), (tmp_path / "export").stat().st_ino
    moved = shutil.copytree(reference.T2V, tmp_path / "moved")
    assert (trained(data / "t2v", tmp_path), (tmp_path / "export").stat().st_ino) == before
    assert trained(shutil.copytree(data / "t2v", tmp_path / "data"), tmp_path, model_path=moved) == before[0]


def flip_a_bit(folder):
    (path,) = folder.glob("*.distcp")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def write_malicious_pickle(folder):
    """Replace the checkpoint's index with a pickle that creates a folder named `ran` if it is loaded."""

    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(folder.parent.parent / "ran"),)

    index = folder / ".metadata"
    index.write_bytes(pickle.dumps(Planted()).ljust(index.stat().st_size))


DAMAGE = {
    "unfinished": lambda folder: (folder / "checkpoint.json").unlink(),
    "cut short": lambda folder: os.truncate(next(folder.glob("*.distcp")), 100),
    "one bit": flip_a_bit,
    "foreign pickle": write_malicious_pickle,
}


@pytest.mark.parametrize("damage", ["one bit", "foreign pickle", slow("unfinished"), slow("cut short")])
def test_damaged_checkpoint_is_skipped_for_the_previous_checkpoint(data, plain, tmp_path, damage):
    trained(data / "t2v", tmp_path / "run", max_train_steps=2, checkpointing_steps=1)
    DAMAGE[damage](tmp_path / "run/checkpoints/checkpoint-2")
    trained(data / "t2v", tmp_path / "run")
    assert_identical(plain, tmp_path / "run")
    assert summary(tmp_path / "run")["resumed_from"] == 1
    assert not (tmp_path / "run/ran").exists()


@pytest.mark.parametrize("damage", ["cut short", slow("one bit")])
def test_run_whose_only_checkpoint_is_damaged_requires_an_explicit_restart(data, finished, tmp_path, damage):
    DAMAGE[damage](tmp_path / "checkpoints/checkpoint-3")
    with pytest.raises(WorkError, match=r"checkpoint-3 is damaged.*give --on-change restart"):
        trained(data / "t2v", tmp_path, max_train_steps=4)
    assert list(tmp_path.glob("checkpoints/checkpoint-3/*.distcp"))
    trained(data / "t2v", tmp_path, max_train_steps=4, on_change="restart")
    assert summary(tmp_path)["resumed_from"] == 0
    assert checkpoint_names(tmp_path) == ["checkpoint-4"]


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["unfinished", "one bit"])
def test_skipped_checkpoint_is_kept_until_the_run_passes_its_step(data, tmp_path, damage):
    trained(data / "t2v", tmp_path, max_train_steps=4, checkpointing_steps=2)
    DAMAGE[damage](tmp_path / "checkpoints/checkpoint-4")
    with interrupted_in_step(3):
        trained(data / "t2v", tmp_path, max_train_steps=5)
    assert checkpoint_names(tmp_path) == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]
    trained(data / "t2v", tmp_path, max_train_steps=5)
    assert summary(tmp_path)["resumed_from"] == 3
    assert checkpoint_names(tmp_path) == ["checkpoint-3", "checkpoint-5"]


def test_changed_setting_or_dataset_blocks_resuming_and_is_named(data, tmp_path):
    clips = shutil.copytree(data / "in", tmp_path / "in")
    build(clips, tmp_path / "data")
    before = trained(tmp_path / "data", tmp_path / "run")
    changes = {
        "--learning-rate was 0.001 and is 0.002. Give --on-change continue": {"learning_rate": 2e-3},
        "global batch was 1 and is 2": {"train_batch_size": 2},
        "base model's weights": {"model_path": reference.altered(reference.T2V, tmp_path / "model", "transformer")},
        "--lora-training was False and is True.*Give --on-change restart": {"lora_rank": 2, "on_change": "continue"},
        "3 steps, more than --max-train-steps": {"max_train_steps": 2},
    }
    for message, change in changes.items():
        with pytest.raises(RequestError, match=message):
            trained(tmp_path / "data", tmp_path / "run", **change)

    # Gradient checkpointing does not affect the result, so it may change.
    assert trained(tmp_path / "data", tmp_path / "run", gradient_checkpointing=True) == before

    # An edited caption changes the dataset.
    (clips / "0.txt").write_text("a corrected caption")
    build(clips, tmp_path / "data")
    with pytest.raises(RequestError, match=r"dataset was .*version 2.* and is .*version 4"):
        trained(tmp_path / "data", tmp_path / "run")


def test_setting_missing_from_a_checkpoint_counts_as_its_default(data, finished, tmp_path):
    path = tmp_path / "checkpoints/checkpoint-3/checkpoint.json"
    metadata = json.loads(path.read_text())
    for name in ("weight_decay", "loader"):
        del metadata["identity"][name]
    path.write_text(json.dumps(metadata))
    with pytest.raises(RequestError, match=r"--weight-decay was 0\.0001 and is 0\.5"):
        trained(data / "t2v", tmp_path, weight_decay=0.5)
    trained(data / "t2v", tmp_path)
    assert summary(tmp_path)["resumed_from"] == 3


@pytest.mark.slow
def test_restart_equals_a_fresh_run_and_is_not_repeated_on_resume(data, tmp_path):
    trained(data / "t2v", tmp_path / "run", max_train_steps=4, weight_only_checkpointing_steps=4)
    trained(data / "mixed", tmp_path / "fresh", max_train_steps=3)
    for steps in (2, 3):
        trained(data / "mixed", tmp_path / "run", max_train_steps=steps, on_change="restart")
    assert_identical(tmp_path / "fresh", tmp_path / "run")
    assert summary(tmp_path / "run")["resumed_from"] == 2
    assert checkpoint_names(tmp_path / "run") == ["checkpoint-2", "checkpoint-3"]
    assert not (tmp_path / "run/export-4").exists()


@pytest.mark.parametrize(("before", "after"), [(0, 0.5), slow(0.5, 0)])
def test_on_change_continue_keeps_the_weights_and_the_metrics(data, plain, tmp_path, before, after):
    first = trained(data / "t2v", tmp_path / "run", ema_decay=before)
    lines = trained(
        data / "one", tmp_path / "run", max_train_steps=5, learning_rate=0, ema_decay=after, on_change="continue"
    )
    assert lines[:3] == first
    assert column(lines, "step") == [1, 2, 3, 4, 5]
    ours = weights(tmp_path / "run/export")
    expected = weights(plain / "export")
    assert all(ours[name].equal(expected[name]) for name in expected)


@pytest.mark.slow
def test_resume_from_checkpoint_starts_a_run_that_then_uses_its_own_checkpoints(data, tmp_path):
    trained(data / "t2v", tmp_path / "first", max_train_steps=4, checkpointing_steps=2)
    origin = tmp_path / "first/checkpoints/checkpoint-2"
    for steps, resumed_from in ((3, 2), (4, 3)):
        trained(data / "t2v", tmp_path / "second", max_train_steps=steps, resume_from_checkpoint=origin)
        assert summary(tmp_path / "second")["resumed_from"] == resumed_from
    first = weights(tmp_path / "first/export")
    second = weights(tmp_path / "second/export")
    assert all(first[name].equal(second[name]) for name in first)

    # A folder with later checkpoints, and a path that is not a checkpoint, are refused.
    with pytest.raises(RequestError, match="checkpoint of its own, at step 4"):
        trained(data / "t2v", tmp_path / "first", max_train_steps=4, resume_from_checkpoint=origin)
    with pytest.raises(RequestError, match="not a whole fvflow checkpoint"):
        trained(data / "t2v", tmp_path / "third", resume_from_checkpoint=tmp_path / "first")

    # A damaged checkpoint is refused and left in place, and another can be given instead.
    flip_a_bit(origin)
    with pytest.raises(WorkError, match=r"checkpoint-2 is damaged.*give another --resume-from-checkpoint"):
        trained(data / "t2v", tmp_path / "third", resume_from_checkpoint=origin)
    assert (origin / "checkpoint.json").exists()
    trained(
        data / "t2v", tmp_path / "third", max_train_steps=5, resume_from_checkpoint=origin.with_name("checkpoint-4")
    )


@pytest.mark.slow
def test_concurrent_run_in_the_same_folder_is_refused(data, tmp_path):
    with RunFolder(str(tmp_path)).held(), pytest.raises(RequestError, match="Another run"):
        trained(data / "t2v", tmp_path)


@pytest.mark.slow
def test_wandb_defaults_to_offline_and_logs_every_attempt(data, tmp_path, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    for steps in (1, 2):
        trained(
            data / "t2v",
            tmp_path,
            max_train_steps=steps,
            wandb_mode=None,
            log_validation=True,
            validation_sampling_steps="2",
        )
    logs = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in logs}) == 2  # syncing a second part of one id would replace the first
    assert all((tmp_path / "wandb_id.txt").read_bytes() in path.read_bytes() for path in logs)
    logged = b"".join(path.read_bytes() for path in logs)
    for name in (b"train_loss", b"learning_rate", b"grad_norm", b"avg_step_time", b"validation_videos_2_steps"):
        assert name in logged
    assert len(list(tmp_path.glob("wandb/offline-run-*/files/media/videos/*.mp4"))) == 9
    assert json.loads((tmp_path / "summary.json").read_text())["resumed_from"] == 1


def test_run_cannot_overwrite_the_export_it_starts_from(data, tmp_path):
    with pytest.raises(RequestError, match="this run's own export"):
        trained(data / "t2v", tmp_path, model_path=tmp_path / "export", on_change="restart")


@pytest.mark.slow
def test_restart_does_not_silently_drop_resume_from_checkpoint(data, tmp_path):
    trained(data / "t2v", tmp_path / "first", max_train_steps=1)
    origin = {"resume_from_checkpoint": tmp_path / "first/checkpoints/checkpoint-1", "max_train_steps": 2}
    trained(data / "t2v", tmp_path / "second", **origin)
    with pytest.raises(RequestError, match=r"first/checkpoints/checkpoint-1 is from another run: --learning-rate"):
        trained(data / "t2v", tmp_path / "second", **origin, learning_rate=0.5, on_change="restart")
    assert (tmp_path / "second/checkpoints/checkpoint-2/checkpoint.json").exists()
