"""`fvflow doctor`, and each way in which it finds that a run would not work."""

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
    return main(list(arguments)), json.loads(capsys.readouterr().out)


def as_a_command(_, *arguments):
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
def test_a_sound_machine_passes_with_its_races_and_nothing_is_left_in_the_store(bucket, capsys, run, flags, raced):
    status, found = run(capsys, "doctor", "--output-dir", bucket, *flags, "--json")
    assert status == 0
    assert found["passed"] is True
    names = ["torch", "collective", "disks", "shared memory", "store", "model", "encoding", "training", "sampling"]
    assert [check["name"] for check in found["checks"]] == names
    assert [race["path"] for race in found["races"]] == raced
    for race in found["races"]:
        speeds = {each["variant"]: each["speed"] for each in race["variants"] if each["error"] < 1e-4}
        assert speeds["stock"] == 1 <= speeds[race["chosen"]]
        assert race["path"] == "vae" or tuple(speeds) == VARIANTS[race["path"]]
    assert not Storage(bucket).sizes("")


@pytest.fixture
def doctor(capsys, monkeypatch):
    """The failed checks, and what was printed of them."""
    monkeypatch.setattr("fastvideo_core.preflight.doctor.check_collective", lambda _: "")

    def run(*flags):
        status = main(["doctor", "--variants", "stock", *map(str, flags)])
        lines = [line.removeprefix("FAILED ") for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
        assert status == bool(lines)
        return dict(line.split(": ", 1) for line in lines)

    return run


def test_a_file_of_the_model_that_is_cut_short_is_named(doctor, tmp_path):
    shutil.copytree(reference.I2V, tmp_path / "model")
    assert not doctor("--model-path", tmp_path / "model")
    (weights,) = (tmp_path / "model/image_encoder").glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-10])
    failed = doctor("--model-path", tmp_path / "model")
    assert list(failed) == ["model"]
    assert str(weights) in failed["model"]


def test_a_step_that_computes_wrongly_fails(doctor, two_experts, monkeypatch):
    assert not doctor("--model-path", two_experts)
    monkeypatch.setattr(denoiser, "_rotate", lambda heads, _: heads)
    assert list(doctor("--model-path", two_experts)) == ["training"]


def test_a_missing_bucket_fails_and_the_other_checks_still_run(doctor, s3_relay):
    assert "does not exist" in doctor("--output-dir", "s3://no-such-bucket/a")["store"]
