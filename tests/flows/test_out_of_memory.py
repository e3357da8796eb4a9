"""Tests `fvflow train` when memory runs out, and its dry run for a GPU of a given size."""

import os

import pytest

from benchmarks.published import write_configs
from tests.support import reference
from tests.support.datasets import build
from tests.support.media import sidecar_folder
from tests.support.processes import as_flags, fvflow
from tests.support.training import QUICK, assert_same_update, trained

# Simulates a small GPU: a rank runs out of memory once autograd has saved more than 60 tensors, which happens
# without gradient checkpointing.
SMALL_GPU_SITECUSTOMIZE = """
import os
if "LOCAL_RANK" in os.environ:
    import torch
    kept = []
    def keep(tensor):
        kept.append(None)
        if len(kept) > 60:
            torch.empty(1 << 60, dtype=torch.uint8)
        return tensor
    torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: kept.clear() or tensor).__enter__()
"""


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    build(sidecar_folder(root / "in", 1), root / "data", max_height=128, max_width=128)
    return root / "data"


@pytest.fixture
def small_gpu_env(tmp_path, services):
    (tmp_path / "sitecustomize.py").write_text(SMALL_GPU_SITECUSTOMIZE)
    return services | {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}


@pytest.mark.slow
def test_out_of_memory_retries_training_with_gradient_checkpointing(dataset, tmp_path, small_gpu_env):
    flags = as_flags(QUICK | {"data_path": dataset, "output_dir": tmp_path / "run"})
    result = fvflow("train", *flags, "--train-batch-size", "8", "--json", env=small_gpu_env)
    assert result.json["plan"]["checkpointing"]
    assert (tmp_path / "run/train.log").read_text().count("ran out of memory") == 1
    trained(dataset, tmp_path / "roomy", train_batch_size=8)
    assert_same_update(tmp_path / "run", tmp_path / "roomy", reference.T2V)


@pytest.mark.slow
def test_out_of_memory_is_not_retried_when_the_user_chose_the_memory_settings(dataset, tmp_path, small_gpu_env):
    flags = as_flags(QUICK | {"data_path": dataset, "output_dir": tmp_path / "run"})
    result = fvflow(
        "train", *flags, "--train-batch-size", "8", "--gradient-checkpointing", "false", env=small_gpu_env, status=1
    )
    assert "leaving out the flags" in " ".join(result.stderr.split())
    assert (tmp_path / "run/train.log").read_text().count("ran out of memory") == 1


@pytest.mark.slow
def test_dry_run_plans_for_a_given_gpu_size_from_model_configs_alone(tmp_path, services):
    model = write_configs("Wan2.1-T2V-14B", tmp_path / "model")
    flags = as_flags({"model_path": model, "data_path": tmp_path / "data", "output_dir": tmp_path / "run"})
    summary = fvflow("train", *flags, "--dry-run", "--gpu-memory", "12", "--json", env=services).json
    assert summary["fits"] is False
    assert summary["memory_bytes"] > 12 * 2**30
    shown = fvflow("train", *flags, "--dry-run", "--gpu-memory", "80", "--lora-rank", "32", env=services).stdout
    assert "the fastest that fits" in " ".join(shown.split())
    assert not (tmp_path / "run").exists()
