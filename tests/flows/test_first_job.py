"""The manual's first job, exactly as it is printed."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.support.media import write_sample
from tests.support.processes import FVFLOW, Run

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
