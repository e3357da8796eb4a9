"""Tests of `python -m fastvideo_core.training` under a user's own torchrun or srun."""

import os
import sys

import pytest

from tests.support import reference
from tests.support.datasets import build
from tests.support.media import sidecar_folder, write_sample
from tests.support.processes import Run, as_flags
from tests.support.s3 import free_port
from tests.support.training import ENDLESS, OWN_NETWORK, QUICK, assert_same_update, metrics, needs_own_network, trained

MODULE = ["-m", "fastvideo_core.training"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Return a dataset with two clip lengths, so that ranks get batches of different shapes."""
    root = tmp_path_factory.mktemp("launcher")
    write_sample(sidecar_folder(root / "in", 2), "short.mp4", "short", count=5)
    build(root / "in", root / "data", frame_buckets="5")
    return root / "data"


def flags(dataset, output, **options):
    return as_flags(QUICK | {"data_path": dataset, "output_dir": output} | options)


@pytest.mark.parametrize("launcher", ["srun", "torchrun"])
def test_training_module_runs_under_srun_and_torchrun_without_prefect_or_ray(tmp_path, dataset, launcher):
    needs_own_network()
    for name in ("prefect", "ray"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('it was imported')")
    port = free_port()
    path = f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"
    script = {
        "torchrun": f'"$0" -m torch.distributed.run --nproc-per-node 2 --master-port {port} "$@"',
        # What `srun -n 2` gives each task.
        "srun": f"export SLURM_STEP_NUM_TASKS=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}; "
        'SLURM_PROCID=1 SLURM_LOCALID=1 "$0" "$@" & SLURM_PROCID=0 SLURM_LOCALID=0 "$0" "$@" && wait $!',
    }[launcher]
    program = [*OWN_NETWORK, "sh", "-c", script, sys.executable]
    result = Run(
        *MODULE,
        *flags(dataset, tmp_path / "two"),
        program=program,
        env={"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"},
    ).finish()
    assert result.status == 0, result.stdout + result.stderr
    assert "step: 3/3" in result.stdout, result.stdout + result.stderr
    trained(dataset, tmp_path / "one", train_batch_size=2)
    assert_same_update(tmp_path / "one", tmp_path / "two", reference.T2V)


def test_signalled_ranks_save_a_checkpoint_under_torchrun(dataset, tmp_path):
    needs_own_network()
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    endless_run_flags = flags(dataset, tmp_path, **ENDLESS, checkpointing_steps=0, ema_decay=0.5)
    run = Run(
        *torchrun, *MODULE, *endless_run_flags, program=[*OWN_NETWORK, sys.executable], env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    run.wait_for(lambda: (log := tmp_path / "metrics.jsonl").exists() and log.read_text().count("\n") > 2)
    run.signal_everything()
    result = run.finish()
    last = metrics(tmp_path)[-1]["step"]
    assert result.status != 0, result.stderr
    assert f"checkpoint at step {last}." in result.stdout, result.stderr
    assert (tmp_path / f"checkpoints/checkpoint-{last}/checkpoint.json").exists()
    run.assert_nothing_is_left()
