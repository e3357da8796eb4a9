"""Tests datasets on a local S3 server that imitates R2, a narrow IAM policy, an old S3 clone or a bad network."""

import itertools
import os
import time

import pytest
import tenacity

from fastvideo_core import open_dataset
from fastvideo_core.dataset.cleanup import collect_garbage
from fastvideo_core.dataset.lease import pin
from fastvideo_core.dataset.status import dataset_status
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import with_backoff
from fastvideo_core.files.locations import filesystem
from fastvideo_core.files.storage import Storage
from tests.support.datasets import NOTHING, assert_same_rows, build, build_prompts, rerun, words_in
from tests.support.media import sidecar_folder
from tests.support.strict_s3 import strict as strict


@pytest.mark.parametrize("folder", ["", pytest.param("/out", marks=pytest.mark.slow)])
def test_dataset_lifecycle_needs_no_access_outside_its_prefix(tmp_path, strict, folder):
    strict.enforce(only_prefix=True, equal_parts=True)
    output = strict.url + folder
    pin(output, build_prompts(tmp_path, output, "old", 1)["version"], "/runs/a")
    build_prompts(tmp_path, output, "new", 1)
    collect_garbage(output)
    assert verify_dataset(output).passed is True
    assert dataset_status(output).state == "complete"
    assert words_in(open_dataset(output)) == ["new"]


@pytest.mark.slow
def test_multipart_upload_and_move_work_under_r2_rules(tmp_path, strict):
    strict.enforce(only_prefix=True, equal_parts=True)
    (tmp_path / "file").write_bytes(data := os.urandom(1 << 20) * 110)
    storage = Storage(strict.url)
    storage.upload(tmp_path / "file", "a")
    storage.move("a", "b")
    assert storage.read("b") == data
    assert storage.children() == ["b"]


@pytest.mark.parametrize(("behaviour", "flaw"), [("ignored", "ignores"), ("unimplemented", "does not implement")])
def test_store_without_conditional_writes_rejects_a_build_but_can_hold_a_copy(tmp_path, strict, behaviour, flaw):
    strict.enforce(if_none_match=behaviour)
    with pytest.raises(RequestError, match=f"{flaw} conditional writes .* write to a disk and copy the result there"):
        build_prompts(tmp_path, strict.url, "a", 1)
    assert Storage(strict.url).sizes("") == {}

    # Follow the error's advice: build on disk, then copy the dataset to the store.
    build_prompts(tmp_path, tmp_path / "out", "a", 1)
    fs, path = filesystem(strict.url)
    fs.put(f"{tmp_path}/out/", path, recursive=True)
    assert words_in(open_dataset(strict.url)) == ["a"]
    assert verify_dataset(strict.url).passed is True


def test_pinning_a_read_only_dataset_warns_and_the_dataset_still_opens(tmp_path, strict, caplog, monkeypatch):
    monkeypatch.setattr("logging.Logger.callHandlers", lambda _, record: caplog.handler.handle(record))
    version = build_prompts(tmp_path, strict.url, "a", 1)["version"]
    strict.enforce(read_only=True)
    pin(strict.url, version, "/runs/a")
    assert "Could not pin" in caplog.text
    assert words_in(open_dataset(strict.url, version=version)) == ["a"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "pattern", "status"),
    [
        ("GET", "parquet$", 400),
        ("GET", "mp4$", None),
        ("PUT", "data$", 400),
    ],
    ids=["stored rows", "clip", "upload"],
)
def test_broken_transfer_is_retried_without_losing_rows_or_reencoding(tmp_path, strict, method, pattern, status):
    clips = sidecar_folder(tmp_path / "in", 1)
    output = f"{strict.url}/out"
    build(clips, output)
    (clips / "0.txt").write_text("another caption")
    fs, path = filesystem(f"{strict.url}/in")
    fs.put(f"{clips}/", path, recursive=True)
    strict.break_transfers(method, pattern, times=2, status=status)
    summary = build(f"{strict.url}/in", output, cache_dir=tmp_path / "empty")
    assert summary["encoded"] == NOTHING | {"text": 1}
    assert len(strict.refused("broken")) == 2
    build(clips, tmp_path / "fresh")
    assert_same_rows(output, tmp_path / "fresh")


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["manifests/", "notes/", r"\.parquet$"])
def test_permission_error_is_not_treated_as_a_missing_file(tmp_path, strict, pattern):
    build_prompts(tmp_path, strict.url, "a", 1)
    storage = Storage(strict.url)
    storage.delete("_fvflow/last_result.json")  # otherwise the rerun would skip reading the metadata
    if "parquet" in pattern:
        storage.delete("_fvflow/manifests/00000002.json")
    before = storage.sizes("")
    strict.break_transfers("GET", pattern, status=403)
    with pytest.raises(PermissionError):
        rerun(strict.url)
    assert storage.sizes("") == before


def test_transfer_that_fails_after_ten_minutes_is_retried(monkeypatch):
    attempts = itertools.count(1)
    clock = [time.monotonic()]

    def transfer():
        clock[0] += 600
        if (attempt := next(attempts)) == 1:
            raise ConnectionResetError
        return attempt

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    assert with_backoff(transfer)() == 2


def test_retries_stop_after_seven_attempts_when_the_store_stays_down(monkeypatch):
    attempts = itertools.count()

    def transfer():
        next(attempts)
        raise ConnectionResetError

    monkeypatch.setattr(tenacity.nap.time, "sleep", lambda _: None)
    with pytest.raises(ConnectionResetError):
        with_backoff(transfer)()
    assert next(attempts) == 7
