"""An unchanged request is answered from listings alone, and any change takes the long way."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.files.storage import Storage
from fastvideo_core.preprocess import stage
from fastvideo_core.preprocess.next_version import NextVersion
from tests.support import reference
from tests.support.datasets import NOTHING, build, live_files
from tests.support.media import sidecar_folder, write_sample
from tests.support.web import serve


def is_found_up_to_date(source, output, **options):
    with mock.patch.object(stage, "list_input", side_effect=LookupError):
        try:
            return build(source, output, **options)
        except LookupError:
            return False


@pytest.fixture
def built(tmp_path):
    (sidecar_folder(tmp_path / "in", 2) / "empty.mp4").write_bytes(b"")
    (tmp_path / "in/0.txt").write_text("a long caption " * 300)
    (tmp_path / "prompts.csv").write_text("caption\na clip\n")
    options = {"validation_dataset_file": tmp_path / "prompts.csv"}
    options["model_path"] = shutil.copytree(reference.T2V, tmp_path / "model")
    build(tmp_path / "in", tmp_path / "out", **options)
    return options


def test_the_short_way_says_what_the_long_way_does(tmp_path, built):
    short = is_found_up_to_date(tmp_path / "in", tmp_path / "out", **built, cache_dir=tmp_path / "empty")
    assert short["reused"] == 2
    assert short["rejected"] == 1
    assert short["encoded"] == NOTHING
    assert any("were cut" in warning for warning in short["warnings"])
    (tmp_path / "out" / paths.LAST_RESULT).unlink()
    assert not is_found_up_to_date(tmp_path / "in", tmp_path / "out", **built)
    assert build(tmp_path / "in", tmp_path / "out", **built) == short
    assert is_found_up_to_date(tmp_path / "in", tmp_path / "out", **built)


def test_any_change_takes_the_long_way(tmp_path, built):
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
        "a setting": lambda: built.update(reject_static=True),
    }
    for name, change in changes.items():
        assert is_found_up_to_date(source, output, **built), name
        change()
        assert not is_found_up_to_date(source, output, **built), name
        build(source, output, **built)


def test_other_weights_with_the_same_size_and_time_are_a_change(tmp_path, built):
    weights = next((tmp_path / "model/vae").glob("*.safetensors"))
    assert is_found_up_to_date(tmp_path / "in", tmp_path / "out", **built)
    before = weights.stat()
    data = weights.read_bytes()
    weights.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not is_found_up_to_date(tmp_path / "in", tmp_path / "out", **built)


def test_a_file_that_is_lost_during_a_run_is_not_recorded_as_in_order(tmp_path):
    def remember(version, summary, as_it_is=NextVersion.remember):
        Path(live_files(tmp_path / "out")[0]).unlink()
        as_it_is(version, summary)

    with mock.patch.object(NextVersion, "remember", remember):
        build(sidecar_folder(tmp_path / "in", 1), tmp_path / "out")
    assert build(tmp_path / "in", tmp_path / "out")["written"] == 1


def test_what_verify_finds_is_mended_although_no_listing_shows_it(tmp_path, built):
    (tmp_path / "out/combined_parquet_dataset/stray.parquet").write_text("mine")
    build(tmp_path / "in", tmp_path / "out", **built)
    assert is_found_up_to_date(tmp_path / "in", tmp_path / "out", **built)
    assert not verify_dataset(str(tmp_path / "out")).passed
    assert not is_found_up_to_date(tmp_path / "in", tmp_path / "out", **built)


def test_a_signed_url_is_not_written_down(tmp_path):
    with serve(sidecar_folder(tmp_path / "in", 1)) as server:
        (tmp_path / "t.csv").write_text(f"path,caption\n{server.url}/0.mp4?token=hush,a clip\n")
        assert build(tmp_path / "t.csv", tmp_path / "out")["rows"] == 1
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file() and b"hush" in path.read_bytes()]


def test_a_dataset_within_its_input_is_no_change_to_that(bucket):
    Storage(bucket).write("prompts.txt", b"a disc")
    build(bucket, f"{bucket}/out", preprocess_task="text_only")
    assert is_found_up_to_date(bucket, f"{bucket}/out", preprocess_task="text_only")
