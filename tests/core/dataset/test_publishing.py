"""Tests atomic publishing of dataset versions: the writer's lease, takeovers, and readers during an update."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastvideo_core import open_dataset
from fastvideo_core.dataset import paths
from fastvideo_core.dataset.cleanup import collect_garbage
from fastvideo_core.dataset.lease import LeaseHolder, current_holder
from fastvideo_core.dataset.manifest import read_manifest
from fastvideo_core.dataset.status import dataset_status
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.dataset.writer import DatasetWriter, open_writer
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.storage import Storage
from tests.support.datasets import NOTHING, build_prompts, live_files, words_in
from tests.support.s3 import wait_until

LEASE_HOLDER_SCRIPT = """
import sys
from fastvideo_core.files.storage import Storage
from fastvideo_core.dataset.writer import open_writer
with open_writer(Storage(sys.argv[1]), float(sys.argv[2])) as writer:
    print("holding", flush=True)
    input()
    writer.commit(writer.manifest)
"""


def start_lease_holder(output, seconds):
    """Start a process that takes the writer's lease, and commits once it reads a line from stdin."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([sys.executable, "-c", LEASE_HOLDER_SCRIPT, output, str(seconds)], text=True, **pipes)
    assert process.stdout.readline() == "holding\n"
    return process


def test_exactly_one_concurrent_create_succeeds(output):
    storage = Storage(output)
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: storage.create("a/b", b"%d" % number), range(8)))
    assert won.count(True) == 1
    assert storage.read("a/b") == b"%d" % won.index(True)


def test_write_that_fails_halfway_publishes_nothing(output):
    storage = Storage(output)

    def fail_half_way():
        with storage.writing("a") as path:
            path.write_bytes(b"half")
            raise OSError

    with pytest.raises(OSError):  # noqa: PT011
        fail_half_way()
    assert storage.sizes("") == {}


def test_lease_blocks_a_second_writer_until_its_holder_is_killed(tmp_path, output):
    with start_lease_holder(output, 3600) as first:
        with pytest.raises(RequestError, match=f"Another run .process {first.pid}"):
            build_prompts(tmp_path, output, "old")
        first.kill()
    assert build_prompts(tmp_path, output, "old")["rows"] == 4


def test_lease_from_another_host_is_taken_over_only_after_it_expires(tmp_path):
    storage = Storage(str(tmp_path / "out"))
    name = paths.numbered_path(paths.LEASES, 1)
    storage.write(name, LeaseHolder(host="elsewhere", pid=2**30, expires=time.time() + 3600).model_dump_json().encode())
    with pytest.raises(RequestError, match="on elsewhere"):
        build_prompts(tmp_path, storage.root, "old")
    storage.write(name, LeaseHolder(host="elsewhere", pid=2**30, expires=time.time() - 1).model_dump_json().encode())
    assert build_prompts(tmp_path, storage.root, "old")["rows"] == 4


def test_heartbeat_extends_the_lease(tmp_path):
    storage = Storage(str(tmp_path))
    with open_writer(storage, 1):
        first = current_holder(storage)[1].expires
        assert wait_until(lambda: current_holder(storage)[1].expires > first + 1)


def test_paused_writer_cannot_commit_after_a_takeover(tmp_path, output):
    with start_lease_holder(output, 1) as paused:
        paused.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: not current_holder(Storage(output))[1].is_active)
            version = build_prompts(tmp_path, output, "new")["version"]
        finally:
            paused.send_signal(signal.SIGCONT)
        assert "took over" in paused.communicate("\n")[1]
    assert read_manifest(Storage(output)).version == version


def test_writer_paused_after_its_lease_check_cannot_commit_after_a_takeover(output):
    storage = Storage(output)
    with open_writer(storage, 3600) as paused:
        paused.lease.is_held = lambda: True
        storage.write(paused.lease.name, LeaseHolder(expires=0).model_dump_json().encode())
        with open_writer(storage), pytest.raises(WorkError, match="took over"):
            paused.commit(paused.manifest)


def test_open_reader_keeps_its_version_through_an_update_until_gc(tmp_path, output):
    build_prompts(tmp_path, output, "old")
    opened = open_dataset(output)
    unread = open_dataset(output)
    assert words_in(opened) == ["old"] * 4

    # After an update, only a newly opened reader sees the new rows.
    build_prompts(tmp_path, output, "new")
    assert words_in(opened) == ["old"] * 4
    assert words_in(open_dataset(output)) == ["new"] * 4

    # After gc, a reader that had not yet opened the old files gets an error that explains why.
    assert collect_garbage(output).removed_bytes > 0
    with pytest.raises(FileNotFoundError, match="fvflow gc"):
        unread[3]
    assert verify_dataset(output).passed
    assert collect_garbage(output).removed_files == 0


def test_readers_never_see_mixed_versions_during_updates(tmp_path, output):
    build_prompts(tmp_path, output, "v0")
    seen = set()
    with ThreadPoolExecutor(1) as pool:
        updates = pool.submit(lambda: [build_prompts(tmp_path, output, f"v{number}") for number in range(1, 4)])
        while not updates.done():
            seen.add(tuple(words_in(open_dataset(output))))
        updates.result()
    assert seen <= {(f"v{number}",) * 4 for number in range(4)}
    assert len(seen) > 1


def test_crash_between_commit_and_publish_leaves_the_dataset_readable_but_not_fastvideo_ready(
    tmp_path, output, monkeypatch
):
    build_prompts(tmp_path, output, "old")
    with monkeypatch.context() as patch:
        patch.setattr(DatasetWriter, "_publish", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            build_prompts(tmp_path, output, "new")
    assert words_in(open_dataset(output)) == ["new"] * 4
    assert not dataset_status(output).fastvideo_ready

    # The next run finishes publishing without encoding anything.
    assert build_prompts(tmp_path, output, "new")["encoded"] == NOTHING
    assert dataset_status(output).fastvideo_ready
    assert len(live_files(output)) == 4


@pytest.mark.slow
def test_write_is_retried_through_a_storage_outage(bucket, s3_relay):
    storage = Storage(bucket)
    s3_relay.cut(2)
    storage.write("a", b"data")
    assert storage.read("a") == b"data"


def test_missing_bucket_is_named_in_the_error(tmp_path, bucket):
    with pytest.raises(RequestError, match="The bucket of s3://no-such-bucket/out does not exist"):
        build_prompts(tmp_path, "s3://no-such-bucket/out", "a")
