"""`fvflow demo` from an installed package, on the Prefect and Ray that it starts itself."""

import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from fastvideo_core.models.tiny import demo
from tests.support import reference
from tests.support.processes import EMBEDDED, Run

PROJECT = Path(__file__).parents[2]
WATCH = ["strace", "-fqq", "--seccomp-bpf", "-e", "trace=connect,bind,sendto,sendmmsg", "-s0", "-o", "trace"]

# The end of an installed copy of the demo's settings. Without the pipeline's gate, the demo reaches its own.
CUT_SHORT = """
_whole = config


def config(clips):
    values = _whole(clips)
    values["train"] |= {"max_train_steps": 2, "lr_warmup_steps": 0}
    values["validation"] |= {"num_inference_steps": 2, "min_ssim": None}
    return values
"""


def install(source, folder):
    """Make an environment that borrows only the dependencies of this one, and return its site-packages."""
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", source]
    for command in ([sys.executable, "-m", "venv", "--without-pip", folder], pip):
        subprocess.run(command, check=True, capture_output=True, cwd=folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    return packages


def run_demo(environment, folder):
    """Run it beside modules with the names of ours. It must stay on loopback, write its videos and leave no process."""
    (folder / "flows").mkdir()
    for name in ("tasks.py", "flows/__init__.py", "fastvideo_core.py"):
        (folder / name).write_text("raise SystemExit('the wrong module was imported')")
    watch = WATCH * bool(shutil.which("strace"))
    program = (*watch, environment / "bin/fvflow")
    run = Run("demo", "--json", env=EMBEDDED | {"PYTHONPATH": None}, cwd=folder, program=program)
    result = run.finish()
    run.assert_nothing_is_left()
    assert "videos" in result.stdout, result.stderr
    assert [reference.frames(video["video"], 99).shape for video in result.json["videos"]] == [(17, 3, 64, 64)] * 4
    if watch:
        addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]*)"', (folder / "trace").read_text()))
        assert "127.0.0.1" in addresses
        assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    return result


def test_the_installed_demo_runs_every_stage_offline_and_fails_if_its_training_is_cut_short(tmp_path, tmp_path_factory):
    """pip builds a wheel of the working tree, and installs that."""
    packages = install(PROJECT, environment := tmp_path_factory.mktemp("env"))
    settings = packages / Path(demo.__file__).relative_to(PROJECT)
    settings.write_text(settings.read_text() + CUT_SHORT)
    result = run_demo(environment, tmp_path)
    scores = result.json
    assert (result.status, scores["passed"], "Traceback" in result.stderr) == (1, False, False), result.stderr
    assert (scores["preprocess"]["written"], scores["train"]["steps"]) == (4, 2)
    controls = [scores[f"ssim_{name}"] for name in ("mean", "untrained", "wrong_clip", "flat")]
    assert scores["ssim_reconstruction"] > max(controls) + 0.4


@pytest.mark.slow
def test_the_installed_demo_learns_its_clips_offline_beside_a_tasks_py_and_cleans_up(tmp_path, tmp_path_factory):
    """pip builds a wheel of the last commit, and installs that."""
    install(f"git+{PROJECT.as_uri()}", environment := tmp_path_factory.mktemp("env"))
    result = run_demo(environment, tmp_path)
    assert result.status == 0, result.stderr
    scores = result.json
    assert scores["passed"]
    assert scores["ssim_mean"] >= max(scores["ssim_untrained"], scores["ssim_wrong_clip"]) + 0.2
    assert scores["ssim_reconstruction"] > scores["ssim_mean"] > scores["ssim_flat"] + 0.2
