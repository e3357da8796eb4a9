"""The train node: launches torchrun on this machine and follows it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.settings import TrainSettings
from tasks.node import node
from tasks.processes import python_child, tail
from tasks.progress import Bar


@node(name="train")
def launch_training(settings: TrainSettings) -> dict[str, Any]:
    folder = RunFolder(Path(settings.output_dir))
    folder.check_ours()
    folder.root.mkdir(parents=True, exist_ok=True)
    folder.settings.write_text(settings.model_dump_json(indent=2))
    folder.error.unlink(missing_ok=True)
    earlier = folder.last_metrics()

    ranks = settings.nproc_per_node or _gpu_count() or 1
    with _torchrun(ranks, folder) as torchrun:
        _follow(torchrun, folder, settings.max_train_steps, earlier)
    if folder.error.exists():
        error = json.loads(folder.error.read_text())
        raise (RequestError if error["exit_status"] == RequestError.exit_status else WorkError)(error["message"])
    if torchrun.returncode:
        raise WorkError(f"Training ended with status {torchrun.returncode}. {_cause(folder.log)} See {folder.log}.")
    last = folder.last_metrics()
    return {
        "steps": last["step"],
        "train_loss": last["train_loss"],
        "avg_step_time": last["avg_step_time"],
        "ranks": ranks,
        "export": str(folder.export),
        "metrics": str(folder.metrics),
    }


@contextmanager
def _torchrun(ranks: int, folder: RunFolder) -> Iterator[subprocess.Popen[bytes]]:
    """The ranks meet through files. torch's TCP store would listen on every interface and send DNS queries."""
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    loopback = "lo" if sys.platform == "linux" else "lo0"
    defaults = {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": str(cpus // ranks or 1),
    }
    defaults["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning threads make a busy machine several times slower
    environment = defaults | dict(os.environ) | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with tempfile.TemporaryDirectory(prefix="fvflow-") as meeting:
        arguments = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
        arguments += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={meeting}/agent"]
        arguments += [
            f"--log-dir={meeting}",
            "-m",
            "fastvideo_core.training",
            str(folder.settings),
            f"file://{meeting}/ranks",
        ]
        with python_child(arguments, environment, folder.log) as process:
            yield process


def _follow(torchrun: subprocess.Popen[bytes], folder: RunFolder, steps: int, earlier: dict[str, Any]) -> None:
    done, running = 0, True
    with Bar("train", steps) as bar:
        while running:
            with suppress(subprocess.TimeoutExpired):
                running = torchrun.wait(0.5) is None
            if (metrics := folder.last_metrics()) and metrics != earlier:
                bar.advance(metrics["step"] - done, f"loss {metrics['train_loss']:.4f}")
                done = metrics["step"]


def _gpu_count() -> int:
    """Asked in a child, so that the driver never loads torch."""
    if not shutil.which("nvidia-smi"):
        return 0
    program = "import torch; print(torch.cuda.device_count())"
    return int(
        subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, check=True).stdout.split()[-1]
    )


def _cause(log: Path) -> str:
    """A rank's own exception comes before torchrun's report of it."""
    lines = tail(log, 400).splitlines()
    return next((line.strip() for line in lines if "Error: " in line and "ChildFailedError" not in line), "")
