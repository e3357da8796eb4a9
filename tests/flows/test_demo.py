"""Tests `fvflow demo`, and the embedded Ray that a command starts for itself."""

import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from fastvideo_core.report.sections import find_sections
from tests.support import reference
from tests.support.processes import EMBEDDED, FVFLOW, Run, fvflow, preprocess

PROJECT = Path(__file__).parents[2]
STRACE_COMMAND = ["strace", "-fqq", "--seccomp-bpf", "-e", "trace=connect,bind,sendto,sendmmsg", "-s0", "-o", "trace"]

# The demo with two training steps. The pipeline's SSIM threshold is off, so that the demo's own check is reached.
UNDERTRAINED_DEMO_SCRIPT = """
from fastvideo_core.models.tiny import demo
from flows.cli import entry_point


def config(clips, whole=demo.config):
    values = whole(clips)
    values["train"] |= {"max_train_steps": 2, "lr_warmup_steps": 0}
    values["validation"] |= {"num_inference_steps": 2, "min_ssim": None, "max_samples": 2}
    values["preprocess"] |= {"previews": 0}
    return values


demo.config = config
entry_point()
"""


def install(source, folder):
    """Install the project into a new venv that borrows this venv's dependencies, and return its site-packages."""
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", source]
    for command in ([sys.executable, "-m", "venv", "--without-pip", folder], pip):
        subprocess.run(command, check=True, capture_output=True, cwd=folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    return packages


def run_offline(program, folder, *arguments):
    """Run the program, and assert that it stays on loopback and leaves no process.

    Its working directory holds decoy modules named like our packages, which it must not import.
    """
    (folder / "flows").mkdir()
    for name in ("tasks.py", "flows/__init__.py", "fastvideo_core.py"):
        (folder / name).write_text("raise SystemExit('the wrong module was imported')")
    watch = STRACE_COMMAND * bool(shutil.which("strace"))
    run = Run(*arguments, env=EMBEDDED | {"PYTHONPATH": None}, cwd=folder, program=(*watch, program))
    result = run.finish()
    run.assert_nothing_is_left()
    if watch:
        addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]*)"', (folder / "trace").read_text()))
        assert "127.0.0.1" in addresses
        assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    return result


def assert_videos(result, count):
    assert "videos" in result.stdout, result.stderr
    assert [reference.frames(video["video"], 99).shape for video in result.json["videos"]] == [(17, 3, 64, 64)] * count


def test_a_command_starts_its_own_ray_on_loopback(tmp_path):
    (tmp_path / "p.txt").write_text("a disc")
    result = run_offline(FVFLOW, tmp_path, *preprocess("p.txt", "out", "--preprocess-task", "text_only"))
    assert result.status == 0, result.stderr
    assert result.json["written"] == 1, result.stderr


def test_demo_runs_every_stage_and_fails_when_undertrained(tmp_path, services):
    result = fvflow(
        "demo", "--json", program=(sys.executable, "-c", UNDERTRAINED_DEMO_SCRIPT), cwd=tmp_path, env=services, status=1
    )
    assert_videos(result, 2)
    scores = result.json
    assert not scores["passed"]
    assert scores["preprocess"]["written"] == 4
    assert scores["train"]["steps"] == 2
    controls = [scores[f"ssim_{name}"] for name in ("mean", "untrained", "wrong_clip", "flat")]
    assert scores["ssim_reconstruction"] > max(controls) + 0.4


@pytest.mark.slow
def test_demo_installed_from_a_wheel_learns_its_clips_offline(tmp_path, tmp_path_factory):
    """The wheel is built from the last commit, so uncommitted changes are not tested."""
    install(f"git+{PROJECT.as_uri()}", environment := tmp_path_factory.mktemp("env"))
    assert_videos(result := run_offline(environment / "bin/fvflow", tmp_path, "demo", "--json"), 4)
    assert result.status == 0, result.stderr
    scores = result.json
    assert scores["passed"]
    assert scores["ssim_mean"] >= max(scores["ssim_untrained"], scores["ssim_wrong_clip"]) + 0.2
    assert scores["ssim_reconstruction"] > scores["ssim_mean"] > scores["ssim_flat"] + 0.2
    badges = {section.title: section.badge for section in find_sections(str(tmp_path / "fvflow-demo"))}
    assert badges["Validation"] == "passed"
    assert badges["Validation, untrained"] == "complete"  # a control has no gate to fail
