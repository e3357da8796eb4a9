"""Tests preprocessing runs that are interrupted, run out of disk space, or fail repeatedly."""

import errno
import os
import shutil
import tempfile

import pytest

from fastvideo_core import open_dataset
from fastvideo_core.dataset import paths
from fastvideo_core.dataset.cleanup import collect_garbage
from fastvideo_core.dataset.status import dataset_status
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.file import download
from fastvideo_core.files.listing import stat
from fastvideo_core.files.storage import Storage
from fastvideo_core.preprocess.stage import FailureStreak
from fastvideo_core.preprocess.worker.missing_parts import LoadedModels
from tests.support.datasets import NOTHING, advised_rerun, assert_same_rows, begun, build, raw_rows, rerun
from tests.support.media import sidecar_folder


def build_and_interrupt(source, output, *, after, **options):
    """Start a build with one sample per shard, and interrupt it once `after` shards are done."""
    with pytest.raises(KeyboardInterrupt), begun(source, output, samples_per_file=1, **options) as (version, builder):  # noqa: PT012
        for job in version.plan.jobs[:after]:
            version.record(builder.build(job))
        raise KeyboardInterrupt


@pytest.fixture
def clips(tmp_path):
    return sidecar_folder(tmp_path / "in", 3)


def test_interrupted_run_commits_finished_shards_and_rerun_completes_the_rest(clips, tmp_path):
    output = str(tmp_path / "out")
    for rows in (1, 2):
        build_and_interrupt(clips, output, after=1)
        status = dataset_status(output)
        assert status.state == "incomplete"
        assert status.rows == rows
        assert len(raw_rows(output)) == rows
        assert not open_dataset(output).manifest.is_whole
        assert not verify_dataset(output).passed
        collect_garbage(output, force=True)
    assert rerun(output, cache_dir=tmp_path / "empty")["encoded"] == NOTHING | {"vae": 1, "text": 1}
    assert verify_dataset(output).passed
    build(clips, tmp_path / "fresh")
    assert_same_rows(output, tmp_path / "fresh")


def test_interrupt_just_after_a_receipt_is_written_still_commits_that_shard(clips, tmp_path, monkeypatch):
    write = Storage.write

    def interrupted(self, name, data):
        write(self, name, data)
        if name.startswith(paths.RECEIPTS):
            raise KeyboardInterrupt

    monkeypatch.setattr(Storage, "write", interrupted)
    build_and_interrupt(clips, str(tmp_path / "out"), after=3)
    assert len(raw_rows(tmp_path / "out")) == 1


def test_interrupted_update_keeps_the_rows_that_it_did_not_reach(clips, tmp_path):
    output = str(tmp_path / "out")
    build(clips, output, samples_per_file=1)
    for number in (0, 1):
        (clips / f"{number}.txt").write_text(f"new {number}")
    build_and_interrupt(clips, output, after=1)
    collect_garbage(output, force=True)
    dataset = open_dataset(output)
    assert dataset.column("caption") == ["new 0", "clip number 1", "clip number 2"]
    assert dataset.manifest.is_whole
    assert rerun(output)["encoded"] == NOTHING | {"text": 1}


def test_rows_with_new_settings_are_not_published_until_all_are_built(clips, tmp_path):
    output = str(tmp_path / "out")
    build(clips, output, samples_per_file=1)
    build_and_interrupt(clips, output, after=2, num_frames=5, force=True)
    collect_garbage(output)

    # The `num_frames` column counts latent frames: 3 for 9 video frames, and 2 for 5.
    assert open_dataset(output).column("num_frames") == [3] * 3
    assert rerun(output)["encoded"] == NOTHING | {"vae": 1}
    assert open_dataset(output).column("num_frames") == [2] * 3


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "p.txt").write_text("".join(f"prompt {number}\n" for number in range(7)))
    return tmp_path / "p.txt"


def run_with_faults(prompts, output, faults, **options):
    """Run a build in which each shard fails with its entry in `faults`, or succeeds if that is None."""
    with begun(prompts, output, preprocess_task="text_only", samples_per_file=1, **options) as (version, builder):
        streak = FailureStreak(version, len(version.plan.jobs))
        for job, fault in zip(version.plan.jobs, faults, strict=True):
            if fault:
                version.fail(job, str(fault))
            else:
                version.record(built := builder.build(job))
            streak.record(job, fault or built)
        return version.commit({}).model_dump()


def disk_full_error(number):
    return OSError(errno.ENOSPC, "No space left on device", f"/tmp/fvflow-{number}")


def test_three_similar_failures_in_a_row_stop_the_run_and_rerun_completes_it(prompts, tmp_path):
    with pytest.raises(WorkError, match=r"3 shards in a row .*No space left.* 3 still to do") as stop:
        run_with_faults(prompts, tmp_path / "out", [None, *map(disk_full_error, range(6))])
    assert [stop.value.summary[name] for name in ("inputs", "written", "failed", "rows")] == [7, 1, 6, 1]
    summary = rerun(advised_rerun(stop.value))
    assert summary["rows"] == 7
    assert summary["encoded"] == NOTHING | {"text": 6}


def test_suggested_max_failed_lets_the_run_continue_past_failing_samples(prompts, tmp_path):
    faults = [*map(disk_full_error, range(3)), *[None] * 4]
    with pytest.raises(WorkError, match="--max-failed 3 or more"):
        run_with_faults(prompts, tmp_path / "out", faults)
    assert run_with_faults(prompts, tmp_path / "out", faults, max_failed=3)["rows"] == 4


def test_scattered_or_different_failures_do_not_stop_the_run(prompts, tmp_path):
    faults = [
        disk_full_error(0),
        disk_full_error(1),
        None,
        disk_full_error(2),
        disk_full_error(3),
        TimeoutError("no answer"),
        None,
    ]
    assert run_with_faults(prompts, tmp_path / "out", faults)["rows"] == 2


@pytest.fixture
def small_scratch(tmp_path, monkeypatch):
    """Make $TMPDIR report 20 kB free, which is enough for one row but not for three."""
    (scratch := tmp_path / "scratch").mkdir()
    usage = shutil.disk_usage
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(
        shutil,
        "disk_usage",
        lambda path: usage(path)._replace(free=20_000) if os.path.samefile(path, scratch) else usage(path),
    )
    return scratch


@pytest.mark.slow
@pytest.mark.parametrize("remedy", ["TMPDIR", "--max-shard-mb"])
def test_insufficient_scratch_space_is_reported_before_a_model_is_loaded(
    clips, bucket, small_scratch, monkeypatch, remedy
):
    size = {"max_height": 48, "max_width": 48}
    with monkeypatch.context() as patch, pytest.raises(RequestError, match=f"in {small_scratch} .*{remedy}"):  # noqa: PT012
        patch.setattr(LoadedModels, "vae", property(lambda _: pytest.fail("the VAE was loaded")))
        build(clips, bucket, **size)

    # Each remedy that the error suggests works.
    if remedy == "TMPDIR":
        monkeypatch.setattr(tempfile, "tempdir", str(clips.parent))
    assert build(clips, bucket, **size, **{"max_shard_mb": 0.015} if remedy != "TMPDIR" else {})["rows"] == 3


def test_download_larger_than_the_free_space_does_not_start(bucket, small_scratch):
    Storage(bucket).write("large", bytes(30_000))
    with pytest.raises(OSError, match=r"No space left .* 30,000 bytes, and 20,000 are free"):
        download(stat(f"{bucket}/large"), small_scratch / "copy")
    assert (small_scratch / "copy").stat().st_size == 0
