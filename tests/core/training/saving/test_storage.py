"""Tests of checkpoints and exports on small disks and on strict or failing S3 servers."""

import shutil
import tempfile

import pytest
import torch

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.families import open_model
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.saving.checkpoints import Checkpoints, load_checkpoint
from fastvideo_core.training.saving.disk import forecast_disk
from fastvideo_core.training.saving.history import CheckpointMetadata, read_checkpoint
from tests.support import reference
from tests.support.disks import small_disk
from tests.support.published import edit_json
from tests.support.strict_s3 import strict as strict
from tests.support.training import (
    CPU,
    assert_identical,
    crashed_in_step,
    forecast,
    in_step,
    settings_for,
    slow,
    summary,
    trained,
)

CHECKPOINT_METADATA = CheckpointMetadata(step=1, origin=None, identity={}, datasets=[], data_ranks=1, order_state={})
MB = 10**6


def size_of(folder):
    return sum(Storage(str(folder)).sizes("").values())


@pytest.mark.parametrize(
    "options", [{"ema_decay": 0.5}, slow({"lora_rank": 64, "export_adapter_only": True})], ids=["full", "lora"]
)
def test_dry_run_disk_estimate_matches_what_the_run_stores(data, tmp_path, options):
    options = options | {"checkpointing_steps": 1, "checkpoints_total_limit": 1, "weight_only_checkpointing_steps": 2}
    options["model_path"] = shutil.copytree(reference.T2V, tmp_path / "model")
    expected = forecast(settings_for(data / "t2v", tmp_path / "run", **options))
    trained(data / "t2v", tmp_path / "run", **options)
    checkpoint = size_of(tmp_path / "run/checkpoints")
    export = sum(path.stat().st_size for path in tmp_path.glob("run/export/**/*.safetensors"))
    assert checkpoint <= expected["disk"]["checkpoint"] < 1.15 * checkpoint
    exports = len(list(tmp_path.glob("run/export*")))  # a LoRA's snapshots among them
    assert expected["disk_bytes"] == pytest.approx(2 * checkpoint + exports * export, rel=0.15)


def test_disk_estimate_for_a_published_model_needs_only_its_configs(tmp_path):
    folder = shutil.copytree(reference.T2V, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"attention_head_dim": 128, "num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40}
    edit_json(folder / "transformer/config.json", **sizes, text_dim=4096, freq_dim=256)
    model = open_model(str(folder), Cache())
    disk = forecast_disk(settings_for("unused", tmp_path / "run", max_train_steps=2000), model, "transformer")["disk"]
    weights = 14.288e9  # of Wan2.1-T2V-14B

    # Bytes per weight: 4 for the float32 weight, and 8 more for Adam's two moments in a checkpoint.
    expected = {"checkpoint": 12 * weights, "checkpoints": 3, "export": 4 * weights, "exports": 1}
    assert vars(disk) == pytest.approx(expected | {"snapshot": 0, "snapshots": 0}, rel=0.002)


@pytest.mark.parametrize(
    ("megabytes", "options", "remedy"),
    [
        (18, {"checkpointing_steps": 1}, {"checkpoints_total_limit": 1}),
        slow(12, {"weight_only_checkpointing_steps": 1}, {"weight_only_checkpointing_steps": 0}),
        slow(2, {"lora_rank": 2}, {"export_adapter_only": True}),
    ],
    ids=["checkpoints", "exports", "adapter"],
)
def test_small_disk_is_refused_before_training_and_the_suggested_remedy_fits(
    data, tmp_path, megabytes, options, remedy
):
    ((name, value),) = remedy.items()
    advice = f"--{name.replace('_', '-')} {'' if value is True else f'{value} '}or another --output-dir"
    with small_disk(tmp_path / "disk", megabytes * MB) as disk:
        with pytest.raises(RequestError, match=f"The run needs .* more in .*Free some space, or give {advice}"):
            trained(data / "t2v", disk, **options)
        assert not (disk / "metrics.jsonl").exists()
        assert len(trained(data / "t2v", disk, **options | remedy)) == 3


@pytest.mark.slow
def test_export_to_s3_needs_free_space_in_tmpdir(data, tmp_path, bucket, monkeypatch):
    with small_disk(tmp_path / "disk", MB) as disk, monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(disk))
        with pytest.raises(RequestError, match=f"through {disk}, which has .* free. Set TMPDIR"):
            trained(data / "t2v", bucket)
    assert len(trained(data / "t2v", bucket)) == 3


@pytest.mark.parametrize(("left", "resumed_from"), [(MB, 2), slow(7 * MB, 3)], ids=["checkpoint", "export"])
def test_full_disk_fails_cleanly_and_the_run_resumes_once_space_is_freed(data, plain, tmp_path, left, resumed_from):
    with small_disk(tmp_path / "disk", 30 * MB) as disk:
        run = disk / "run"
        filler = disk / "filler"
        with (
            in_step(3, lambda: filler.write_bytes(bytes(shutil.disk_usage(disk).free - left))),
            pytest.raises(WorkError, match=r"No space left on device.*Free some space, and run the same command again"),
        ):
            trained(data / "t2v", run, checkpointing_steps=2)
        assert shutil.disk_usage(disk).free > 0
        filler.unlink()
        trained(data / "t2v", run, checkpointing_steps=2)
        assert summary(run)["resumed_from"] == resumed_from
        assert_identical(plain, run)


def test_frozen_weights_are_copied_to_an_export_on_another_disk(data, tmp_path):
    model = shutil.copytree(reference.T2V, tmp_path / "model")
    encoder = "text_encoder/model.safetensors"
    with small_disk(tmp_path / "disk", 30 * MB) as disk:
        trained(data / "t2v", disk, model_path=model)
        assert not [path for path in disk.rglob("*") if path.is_symlink()]
        assert (disk / "export" / encoder).read_bytes() == (model / encoder).read_bytes()


@pytest.mark.slow
def test_multipart_checkpoint_uploads_to_a_store_that_requires_equal_part_sizes(strict):
    strict.enforce(equal_parts=True)
    tensors = {name: torch.rand(size << 18) for name, size in (("a", 51), ("b", 53), ("c", 54))}  # s3fs sends 50 MiB
    saved = Checkpoints(RunFolder(strict.url)).save(CHECKPOINT_METADATA, tensors, CPU, 1)
    assert read_checkpoint(saved.location).sizes["__0_0.distcp"] > 158 << 20
    assert not strict.refused()


@pytest.mark.slow
def test_run_works_under_an_s3_policy_limited_to_one_prefix(data, plain, strict):
    strict.enforce(only_prefix=True, equal_parts=True)
    for steps in (1, 3):
        trained(data / "t2v", f"{strict.url}/run", max_train_steps=steps, checkpoints_total_limit=1)
    assert_identical(plain, f"{strict.url}/run")
    assert Storage(strict.url).children("run/checkpoints") == ["checkpoint-3"]


@pytest.mark.slow
def test_store_that_rejects_checkpoints_is_detected_before_training(data, strict):
    strict.break_transfers("PUT", "/checkpoints/", status=403)
    with pytest.raises(RequestError, match=r"Checkpoints cannot be written .*Access ?Denied.*Allow"):
        trained(data / "t2v", strict.url)
    assert not Storage(strict.url).size("metrics.jsonl")
    strict.mend()
    assert len(trained(data / "t2v", strict.url, max_train_steps=1)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "pattern", "times"),
    [
        ("PUT", r"checkpoint-2/.*distcp", 2),
        ("PUT", r"checkpoint-2/\.metadata", 2),
        ("GET", r"checkpoint-1/.*distcp", 2),
    ],
    ids=["saving", "index", "loading"],
)
def test_failed_checkpoint_transfer_is_retried(data, strict, method, pattern, times):
    with crashed_in_step(2):
        trained(data / "t2v", strict.url, max_train_steps=2, checkpointing_steps=1)
    strict.break_transfers(method, pattern, times=times, status=400)
    trained(data / "t2v", strict.url, max_train_steps=2)
    assert len(strict.refused("broken")) == times
    assert summary(strict.url)["resumed_from"] == 1
    assert read_checkpoint(f"{strict.url}/checkpoints/checkpoint-2")


def test_checkpoint_save_retries_through_a_long_outage(strict, monkeypatch):
    monkeypatch.setattr("tenacity.nap.time.sleep", lambda _: None)
    strict.break_transfers("PUT", "distcp", times=20, status=400)
    tensors = {"a": torch.rand(9)}
    loaded = {"a": torch.zeros(9)}
    load_checkpoint(Checkpoints(RunFolder(strict.url)).save(CHECKPOINT_METADATA, tensors, CPU, 1), loaded, CPU)
    assert loaded["a"].equal(tensors["a"])
    assert len(strict.refused()) == 20
