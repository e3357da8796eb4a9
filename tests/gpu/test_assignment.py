"""Tests which GPUs are assigned to Ray actors and training ranks."""

import json

import pytest

from fastvideo_core.dataset.manifest import existing_manifest
from fastvideo_core.files.storage import Storage
from tests.support import cuda, reference
from tests.support.datasets import build, raw_rows
from tests.support.media import sidecar_folder
from tests.support.processes import fvflow, preprocess, ray_node

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpu_count():
    return cuda.needs_gpus(1)


@pytest.fixture(scope="module")
def gpu_services(gpu_count, request):
    """The environment under which `fvflow` uses a Ray that has this machine's GPUs."""
    prefect_url, report_sink = map(request.getfixturevalue, ("prefect_url", "report_sink"))
    with ray_node("--num-cpus=2", f"--num-gpus={gpu_count}", env=report_sink) as head:
        yield {"PREFECT_API_URL": prefect_url, "RAY_ADDRESS": head.address}


@pytest.mark.parametrize("share", [1, 0.5, 0])
def test_actors_use_a_gpu_only_when_one_is_requested(gpu_services, tmp_path, share):
    folder = sidecar_folder(tmp_path / "in", 4)
    fvflow(*preprocess(folder, tmp_path / "out", "--gpus-per-worker", share, "--samples-per-file", 1), env=gpu_services)
    rows = raw_rows(tmp_path / "out")
    assert len(rows) == 4
    for row in rows:
        reference.assert_close(
            row["vae_latent"], reference.posterior(reference.frames(folder / row["file_name"], 9)).mean[0]
        )
    assert existing_manifest(Storage(str(tmp_path / "out"))).request.recipe["on_cuda"] == bool(share)


def test_training_takes_one_rank_for_each_gpu(gpu_count, gpu_services, tmp_path):
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "data")
    flags = ["--model-path", "tiny", "--max-train-steps", 2, "--wandb-mode", "disabled"]
    fvflow("train", "--data-path", tmp_path / "data", "--output-dir", tmp_path / "run", *flags, env=gpu_services)
    assert json.loads((tmp_path / "run/summary.json").read_text())["ranks"] == gpu_count
