"""The manual's first job, exactly as it is printed, and the README's commands."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest

from tests.support.media import write_sample
from tests.support.processes import EMBEDDED, FVFLOW, Run, fvflow
from tests.support.training import column, metrics

GUIDE = Path(__file__).parents[2] / "docs/first-job.md"


@pytest.mark.slow
def test_the_first_job_does_what_its_guide_says(tmp_path, bucket, services):
    clips = tmp_path / "clips"
    for name in "ab":
        write_sample(clips, f"{name}.mp4", name, count=17, height=64, width=112)
    write_sample(clips, "upright and short.mp4", "another", height=112, width=64)
    script = "".join(re.findall(r"```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL)).replace("s3://my-bucket", bucket)
    env = services | {"PATH": f"{FVFLOW.parent}:{os.environ['PATH']}"}
    result = Run(script, program=("bash", "-euc"), cwd=tmp_path, env=env).finish()
    assert result.status == 0, result.stderr
    assert re.findall(r"Encoded: (vae \d, text \d)", result.stdout) == ["vae 3, text 3", "vae 0, text 1"]
    assert len(json.loads((tmp_path / "run/videos/ssim.json").read_text())["videos"]) == 3
    for name in ("dataset.html", "run/report.html", "run/export/pytorch_lora_weights.safetensors"):
        assert (tmp_path / name).stat().st_size


@pytest.mark.slow
def test_the_readmes_commands_reach_a_validated_model_through_a_sigterm(tmp_path, real_clips):
    """With the tiny model, smaller videos and fewer steps."""
    readme = (GUIDE.parents[1] / "README.md").read_text().replace("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "tiny")
    commands = {line.split()[0]: shlex.split(line, comments=True) for line in re.findall(r"(?m)^fvflow (.*)", readme)}
    (tmp_path / "clips").symlink_to(real_clips)
    here, small = {"cwd": tmp_path, "env": EMBEDDED}, ["--max-height", 96, "--max-width", 160, "--num-frames", 17]
    assert fvflow(*commands["doctor"], "--variants", "stock", "--json", **here).json["passed"]
    assert fvflow(*commands["plan"], *small, "--json", **here).json["kept"] == 3
    fvflow(*commands["preprocess"], *small, **here)

    run, log = Run(*(train := [*commands["train"], "--max-train-steps", 200, "--json"]), **here), tmp_path / "run"
    run.wait_for(lambda: (log / "metrics.jsonl").exists() and (log / "metrics.jsonl").read_text().count("\n") > 2)
    run.signal_everything()
    assert run.finish().status == 130
    run.assert_nothing_is_left()
    reached = metrics(log)[-1]["step"]
    assert fvflow(*train, **here).json["resumed_from"] == reached < 200
    assert column(metrics(log), "step") == list(range(1, 201))

    validated = fvflow(*commands["validate"], "--num-inference-steps", 4, "--json", **here).json
    assert (validated["passed"], len(validated["videos"]), 0 < validated["ssim_mean"] < 1) == (True, 3, True)
    fvflow(*commands["report"], **here)
    assert (tmp_path / "data/processed/report.html").stat().st_size
