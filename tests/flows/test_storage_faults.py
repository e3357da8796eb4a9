"""Tests how the commands recover from a damaged manifest and from failing storage."""

import shlex

import pytest

from tests.support.datasets import NOTHING, build, raw_rows
from tests.support.media import sidecar_folder
from tests.support.processes import fvflow, preprocess
from tests.support.strict_s3 import strict as strict


def advised_arguments(error):
    """Return the arguments of the fvflow command at the end of an error message."""
    return shlex.split(error.rpartition("fvflow ")[2])


@pytest.mark.slow
def test_advised_repair_of_a_damaged_manifest_keeps_every_row_through_gc(tmp_path, prefect_url):
    output = tmp_path / "my data"
    build(sidecar_folder(tmp_path / "in", 3), output, samples_per_file=2)
    max((output / "_fvflow/manifests").iterdir()).write_text("{")
    error = fvflow("gc", output, "--json", status=2).json["error"]
    summary = fvflow(*advised_arguments(error), "--json", env={"PREFECT_API_URL": prefect_url}).json
    assert summary["reused"] == 3
    assert summary["encoded"] == NOTHING
    fvflow("gc", output)
    assert len(raw_rows(output)) == 3


@pytest.mark.slow
def test_run_stops_after_three_consecutive_failed_shard_uploads(tmp_path, strict, services):
    (tmp_path / "p.txt").write_text("".join(f"prompt {number}\n" for number in range(9)))
    flags = ["--preprocess-task", "text_only", "--samples-per-file", 1, "--retries", 0]
    strict.break_transfers("PUT", "staged/shards/", after=1, status=403)
    summary = fvflow(*preprocess(tmp_path / "p.txt", strict.url, *flags), env=services, status=1).json
    assert "3 shards in a row failed alike (WorkError: PermissionError" in summary["error"]
    assert summary["written"] == 1
    assert summary["failed"] == 8
    assert len(raw_rows(strict.url)) == 1
    assert len(strict.refused("broken")) <= 5  # with the two that were under way

    # Once the store works again, the advised command builds the remaining shards.
    strict.mend()
    summary = fvflow(*advised_arguments(summary["error"]), "--json", env=services).json
    assert summary["rows"] == 9
    assert summary["encoded"] == NOTHING | {"text": 8}
