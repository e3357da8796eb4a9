"""Tests that `fvflow doctor` passes a healthy machine and detects each kind of problem."""

import json
import shutil

import pytest

from fastvideo_core.files.storage import Storage
from fastvideo_core.models.families.wan import denoiser
from fastvideo_core.models.variants import VARIANTS
from flows.cli import main
from tests.support import reference
from tests.support.processes import Run


def in_this_process(capsys, *arguments):
    """Run fvflow in this process, and return its exit status and JSON output."""
    return main(list(arguments)), json.loads(capsys.readouterr().out)


def as_a_command(_, *arguments):
    """Run fvflow as a subprocess, and return its exit status and JSON output."""
    result = Run(*arguments).finish()
    return result.status, result.json


@pytest.mark.parametrize(
    ("run", "flags", "raced"),
    [
        (in_this_process, ["--variants", "race,training=stock,sampling=stock"], ["vae"]),
        pytest.param(as_a_command, [], ["vae", "training", "sampling"], marks=pytest.mark.slow),
    ],
    ids=["one race", "all"],
)
def test_doctor_passes_a_healthy_machine_and_leaves_nothing_in_the_bucket(bucket, capsys, run, flags, raced):
    status, diagnosis = run(capsys, "doctor", "--output-dir", bucket, *flags, "--json")
    assert status == 0
    assert diagnosis["passed"] is True
    names = ["torch", "collective", "disks", "shared memory", "store", "model", "encoding", "training", "sampling"]
    assert [check["name"] for check in diagnosis["checks"]] == names

    # A "race" times the implementation variants of one code path. The chosen one must be no slower than stock.
    assert [race["path"] for race in diagnosis["races"]] == raced
    for race in diagnosis["races"]:
        speeds = {each["variant"]: each["speed"] for each in race["variants"] if each["error"] < 1e-4}
        assert speeds["stock"] == 1 <= speeds[race["chosen"]]
        assert race["path"] == "vae" or tuple(speeds) == VARIANTS[race["path"]]
    assert not Storage(bucket).sizes("")


@pytest.fixture
def doctor(capsys, monkeypatch):
    """Return a function that runs `fvflow doctor` and returns the message of each failed check, by name."""
    monkeypatch.setattr("fastvideo_core.preflight.machine_checks.check_collective", lambda _: "")

    def run(*flags):
        status = main(["doctor", "--variants", "stock", *map(str, flags)])
        lines = [line.removeprefix("FAILED ") for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
        assert status == bool(lines)
        return dict(line.split(": ", 1) for line in lines)

    return run


def test_doctor_names_a_truncated_weights_file(doctor, tmp_path):
    shutil.copytree(reference.I2V, tmp_path / "model")
    assert not doctor("--model-path", tmp_path / "model")
    (weights,) = (tmp_path / "model/image_encoder").glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-10])
    failed = doctor("--model-path", tmp_path / "model")
    assert list(failed) == ["model"]
    assert str(weights) in failed["model"]


def test_doctor_fails_when_the_training_step_computes_wrong_values(doctor, two_experts, monkeypatch):
    assert not doctor("--model-path", two_experts)
    monkeypatch.setattr(denoiser, "_rotate", lambda heads, _: heads)
    assert list(doctor("--model-path", two_experts)) == ["training"]


def test_doctor_reports_a_missing_bucket_as_a_failed_store_check(doctor, s3_relay):
    assert "does not exist" in doctor("--output-dir", "s3://no-such-bucket/a")["store"]
