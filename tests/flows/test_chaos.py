"""Kills real runs at seeded points or breaks their storage.

The next run must produce exactly the rows of an undisturbed build.
"""

import os
import random
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.files.storage import Storage
from tests.support.datasets import assert_same_rows, build
from tests.support.media import sidecar_folder, write_sample
from tests.support.processes import Run, as_flags, fvflow, preprocess

SHARDS = 6
TASKS = {"t2v": {}, "ode": {"preprocess_task": "ode_trajectory", "num_inference_steps": 4, "guidance_scale": 2}}
LEASES = "_fvflow/leases"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Write the input folders and, for each task, the expected dataset of `new`.

    `old` differs from `new` in one sample of every shard, and `fewer` lacks one caption.
    """
    root = tmp_path_factory.mktemp("chaos")
    new = shutil.copytree(sidecar_folder(root / "old", 2 * SHARDS), root / "new")
    for number, clip in enumerate(sorted(new.glob("*.mp4"))[::2]):
        if number % 2:
            clip.with_suffix(".txt").write_text(f"edited {number}")
        else:
            write_sample(new, clip.name, clip.with_suffix(".txt").read_text(), seed=number)
    (shutil.copytree(new, root / "fewer") / "0.txt").unlink()
    for task, options in TASKS.items():
        build(new, root / task, **options)
    return root


class Scenario:
    """A running `fvflow preprocess` for a test to disturb."""

    def __init__(self, inputs, output, services, task="t2v", update=False, merges=False):
        """Start a run that commits after every shard.

        With `update`, the run updates a dataset built from `old`. With `merges`, it adds a clip to eleven one-row
        shards, and merges those.
        """
        if merges:
            build(inputs / "fewer", output, samples_per_file=1, **TASKS[task])
        elif update:
            build(inputs / "old", output, samples_per_file=2, **TASKS[task])
        flags = as_flags(TASKS[task])
        self._arguments = preprocess(inputs / "new", output, "--samples-per-file", 2, "--commit-seconds", 0, *flags)
        self._expected = inputs / task
        self._output = str(output)
        self._services = services
        self._storage = Storage(self._output)
        self._before = set(self._storage.sizes(""))
        self.run = Run(*self._arguments, env=services)

    def reach(self, folder, count):
        """Wait until the run has put `count` files into the folder, or has ended."""
        if folder != LEASES:  # fast polling costs a core, so poll slowly until the lease, which is written first
            self._watch(LEASES, 1, interval=0.2)
        self._watch(folder, count, interval=0.005)

    def _watch(self, folder, count, interval):
        seen = set()
        while len(seen) < count and self.run.process.poll() is None:
            seen |= {f"{folder}/{name}" for name in self._storage.children(folder) if name[0] != "."} - self._before
            time.sleep(interval)

    def check_the_next_run(self):
        """Run the same command again, and assert that it produces the expected, valid dataset."""
        self.run.assert_nothing_is_left()
        assert fvflow(*self._arguments, env=self._services).json["rows"] == 2 * SHARDS
        assert_same_rows(self._output, self._expected)
        assert verify_dataset(self._output).problems == []


def random_point(rng, task, victim, merges):
    """Choose when to kill: return a folder, and how many files the run must have written there.

    A run that merges stages the parts of only one clip.
    """
    points = [("_fvflow/manifests", 1)]
    points += [(f"_fvflow/staged/{folder}", rng.randint(1, SHARDS - 3)) for folder in ("shards", "receipts")]
    parts = rng.randint(1, SHARDS + 2)
    points += [("_fvflow/staged/parts", min(parts, 2) if merges else parts)] * (2 if task == "ode" else 0)
    if victim == "driver":
        points += [(LEASES, 1), ("_fvflow/staged/receipts", SHARDS), ("_fvflow/manifests", 2)]
        points += [("combined_parquet_dataset", 1), ("_fvflow/manifests", 3), ("combined_parquet_dataset", 2)]
    return rng.choice(points)


@pytest.mark.slow
@pytest.mark.parametrize("point", range(50))
def test_sigkill_at_a_random_point_loses_and_duplicates_no_rows(request, tmp_path, inputs, services, head, point):
    rng = random.Random(point)
    output = request.getfixturevalue("bucket") if point % 2 else tmp_path / "out"
    victim = "actor" if point % 5 > 2 else "driver"
    task = "ode" if point % 4 == 2 or point % 8 == 5 else "t2v"
    scenario = Scenario(inputs, output, services, task, update=rng.random() < 0.5, merges=point % 3 == 0)
    scenario.reach(*random_point(rng, task, victim, merges=point % 3 == 0))
    time.sleep(rng.random() * 0.02)
    if victim == "driver":
        scenario.run.process.kill()
    else:
        with suppress(psutil.NoSuchProcess):  # its stage may have just ended
            scenario.run.wait_for(head.actors)[0].kill()
    result = scenario.run.finish()
    assert result.status == (-signal.SIGKILL if victim == "driver" else 0), result.stderr
    scenario.check_the_next_run()


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True])
def test_storage_outage_during_a_run_loses_no_rows(inputs, bucket, s3_relay, services, killed):
    scenario = Scenario(inputs, bucket, services, update=True)
    scenario.reach("_fvflow/staged/shards", 2)
    s3_relay.cut(8)
    if killed:
        time.sleep(2)
        scenario.run.process.kill()
    result = scenario.run.finish()
    assert result.status == (-signal.SIGKILL if killed else 0), result.stderr
    scenario.check_the_next_run()


@contextmanager
def small_disk(path):
    path.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", path], capture_output=True, check=False
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


@pytest.mark.slow
def test_full_disk_fails_the_run_cleanly_and_the_next_run_completes(inputs, tmp_path, services):
    with small_disk(tmp_path / "disk") as disk:
        scenario = Scenario(inputs, disk / "out", services, update=True)
        scenario.reach("_fvflow/staged/receipts", 2)
        with open(disk / "filler", "wb", buffering=0) as filler:
            while scenario.run.process.poll() is None:
                with suppress(OSError):
                    filler.write(bytes(4 << 20))
                time.sleep(0.02)
        result = scenario.run.finish()
        assert result.status == 1, result.stderr
        assert "No space left" in result.stderr, result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        assert verify_dataset(str(disk / "out")).damaged == []
        os.remove(disk / "filler")
        scenario.check_the_next_run()
