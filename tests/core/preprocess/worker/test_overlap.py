"""Tests what a worker carries from one shard to the next: background uploads and cached text embeddings."""

from contextlib import closing

import pytest

from fastvideo_core import open_dataset
from fastvideo_core.dataset import paths
from fastvideo_core.files.storage import Storage
from fastvideo_core.preprocess.worker import missing_parts
from fastvideo_core.preprocess.worker.builder import ShardBuilder, Uploads
from tests.support import reference
from tests.support.datasets import build, plan_of, raw_rows
from tests.support.media import sidecar_folder, write_sample
from tests.support.s3 import WEED, wait_until


def test_shard_uploads_in_the_background_while_the_worker_continues(tmp_path, bucket, s3_relay):
    plan = plan_of(sidecar_folder(tmp_path, 2), bucket, samples_per_file=1)
    with closing(ShardBuilder(plan.settings)) as builder:
        s3_relay.cut(600)
        first = builder.build(plan.jobs[0], overlap=True).shard
        assert not builder.has_uploaded(first.file)
        s3_relay.cut(0)
        second = builder.build(plan.jobs[1], overlap=True).shard
        assert builder.has_uploaded(first.file)  # or uploads could pile up
        wait_until(lambda: builder.has_uploaded(second.file))
    assert Storage(bucket).sizes(paths.STAGED_SHARDS) == {f"{each.file}.data": each.size for each in (first, second)}


def test_failed_upload_is_reported_and_its_local_file_is_removed(bucket):
    uploads = Uploads(Storage("s3://No_Such_Bucket"))  # SeaweedFS would create a bucket whose name is valid
    with uploads.writing("a") as path:
        path.write_bytes(b"a")
    uploads.wait()
    with pytest.raises(OSError if WEED else FileNotFoundError, match="bucket"):
        uploads.has_ended("a")
    assert not path.exists()


def test_repeated_captions_are_encoded_once_across_shards(tmp_path):
    captions = ["a red disc", "a blue disc " * 30, "a red disc", "a disc", "a red disc"]
    for number, caption in enumerate(captions):
        write_sample(tmp_path / "in", f"{number}.mp4", caption)
    assert build(tmp_path / "in", tmp_path / "out", samples_per_file=2)["encoded"]["text"] == 3
    for row in raw_rows(tmp_path / "out"):
        reference.assert_close(row["text_embedding"], reference.text(row["caption"]))


@pytest.mark.parametrize(("room", "encoded"), [(2.5, 3), (1.5, 5), (0.5, 5)])
def test_text_cache_evicts_the_least_recently_used_entry_at_its_byte_limit(tmp_path, monkeypatch, room, encoded):
    """`room` is the cache's size, in embeddings of one word."""
    (tmp_path / "p.txt").write_text("red\nblue\nred\ngreen\nred\n")
    assert len({reference.text(word).nbytes for word in ("red", "blue", "green")}) == 1
    monkeypatch.setattr(missing_parts, "_RECENT_TEXT_BYTES", room * reference.text("red").nbytes)
    summary = build(tmp_path / "p.txt", tmp_path / "out", preprocess_task="text_only", samples_per_file=1)
    assert summary["encoded"]["text"] == encoded


@pytest.mark.parametrize(
    ("options", "used"),
    [
        ({}, "winograd"),
        ({"variants": ["vae=stock"]}, "stock"),
        ({"vae_precision": "bf16"}, "stock"),
        ({"variants": ["vae=winograd-64"], "vae_precision": "bf16"}, "stock"),
    ],
)
def test_vae_convolution_variant_is_recorded(tmp_path, caplog, options, used):
    summary = build(sidecar_folder(tmp_path / "in", 1), tmp_path / "out", **options)
    assert summary["vae_convolutions"] == [open_dataset(tmp_path / "out").recipe["vae_convolutions"]] == [used]
    assert ("cannot run here" in caplog.text) == (options.keys() == {"variants", "vae_precision"})
