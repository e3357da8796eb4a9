"""Tests the fast path that recognises an up-to-date dataset from file listings, and that any change disables it."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.files.storage import Storage
from fastvideo_core.preprocess import screened_input
from fastvideo_core.preprocess.next_version import NextVersion
from tests.support import reference
from tests.support.datasets import NOTHING, build, live_files
from tests.support.media import sidecar_folder, write_sample
from tests.support.web import serve


def try_fast_path(source, output, **options):
    """Return the build's summary if it took the fast path, or False if it began to read the input."""
    with mock.patch.object(screened_input, "list_input", side_effect=LookupError):
        try:
            return build(source, output, **options)
        except LookupError:
            return False


@pytest.fixture
def build_options(tmp_path):
    """Build a dataset from `in` to `out`, and return the options that were used."""
    (sidecar_folder(tmp_path / "in", 2) / "empty.mp4").write_bytes(b"")
    (tmp_path / "in/0.txt").write_text("a long caption " * 300)
    (tmp_path / "prompts.csv").write_text("caption\na clip\n")
    options = {"validation_dataset_file": tmp_path / "prompts.csv"}
    options["model_path"] = shutil.copytree(reference.T2V, tmp_path / "model")
    build(tmp_path / "in", tmp_path / "out", **options)
    return options


def test_fast_path_returns_the_same_summary_as_a_full_run(tmp_path, build_options):
    fast_summary = try_fast_path(tmp_path / "in", tmp_path / "out", **build_options, cache_dir=tmp_path / "empty")
    assert fast_summary["reused"] == 2
    assert fast_summary["rejected"] == 1
    assert fast_summary["encoded"] == NOTHING
    assert any("were cut" in warning for warning in fast_summary["warnings"])

    # Without the stored result, a full run gives the same summary and enables the fast path again.
    (tmp_path / "out" / paths.LAST_RESULT).unlink()
    assert not try_fast_path(tmp_path / "in", tmp_path / "out", **build_options)
    assert build(tmp_path / "in", tmp_path / "out", **build_options) == fast_summary
    assert try_fast_path(tmp_path / "in", tmp_path / "out", **build_options)


def test_any_change_disables_the_fast_path(tmp_path, build_options):
    def rewrite(path):
        path.write_bytes(path.read_bytes())

    source = tmp_path / "in"
    output = tmp_path / "out"
    record = tmp_path / "out" / paths.LAST_RESULT
    changes = {
        "a caption": lambda: rewrite(source / "1.txt"),
        "a new clip": lambda: write_sample(source, "more/2.mp4", "new"),
        "a removed file": (source / "empty.mp4").unlink,
        "the validation file": lambda: rewrite(tmp_path / "prompts.csv"),
        "the weights": lambda: rewrite(next((tmp_path / "model/vae").glob("*.safetensors"))),
        "a shard": lambda: rewrite(Path(live_files(output)[0])),
        "a note": lambda: rewrite(next((output / paths.METADATA).iterdir())),
        "the record": lambda: record.write_text(record.read_text().replace('"rows": 3', '"rows": 4')),
        "a setting": lambda: build_options.update(reject_static=True),
    }
    for name, change in changes.items():
        assert try_fast_path(source, output, **build_options), name
        change()
        assert not try_fast_path(source, output, **build_options), name
        build(source, output, **build_options)


def test_changed_weights_with_the_same_size_and_mtime_disable_the_fast_path(tmp_path, build_options):
    weights = next((tmp_path / "model/vae").glob("*.safetensors"))
    assert try_fast_path(tmp_path / "in", tmp_path / "out", **build_options)
    before = weights.stat()
    data = weights.read_bytes()
    weights.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not try_fast_path(tmp_path / "in", tmp_path / "out", **build_options)


def test_shard_lost_during_a_run_is_not_recorded_as_up_to_date(tmp_path):
    def lose_shard_and_save(version, summary, save=NextVersion.save_last_result):
        Path(live_files(tmp_path / "out")[0]).unlink()
        save(version, summary)

    with mock.patch.object(NextVersion, "save_last_result", lose_shard_and_save):
        build(sidecar_folder(tmp_path / "in", 1), tmp_path / "out")
    assert build(tmp_path / "in", tmp_path / "out")["written"] == 1


def test_failed_verification_disables_the_fast_path(tmp_path, build_options):
    (tmp_path / "out/combined_parquet_dataset/stray.parquet").write_text("mine")
    build(tmp_path / "in", tmp_path / "out", **build_options)
    assert try_fast_path(tmp_path / "in", tmp_path / "out", **build_options)
    assert not verify_dataset(str(tmp_path / "out")).passed
    assert not try_fast_path(tmp_path / "in", tmp_path / "out", **build_options)


def test_signed_url_is_not_stored(tmp_path):
    with serve(sidecar_folder(tmp_path / "in", 1)) as server:
        (tmp_path / "t.csv").write_text(f"path,caption\n{server.url}/0.mp4?token=hush,a clip\n")
        assert build(tmp_path / "t.csv", tmp_path / "out")["rows"] == 1
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file() and b"hush" in path.read_bytes()]


def test_output_inside_the_input_folder_does_not_disable_the_fast_path(bucket):
    Storage(bucket).write("prompts.txt", b"a disc")
    build(bucket, f"{bucket}/out", preprocess_task="text_only")
    assert try_fast_path(bucket, f"{bucket}/out", preprocess_task="text_only")
