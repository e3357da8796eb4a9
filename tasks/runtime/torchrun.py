"""One node's torchrun: on this machine, or within a Ray actor."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fastvideo_core.process.hardware import machine_has_gpu, out_of_memory_kills
from fastvideo_core.process.lifetime import SAVING_SECONDS
from fastvideo_core.process.scratch import ScratchFolder
from fastvideo_core.training.messages import SUPERVISED, RankMessage
from tasks.runtime.processes import LOOPBACK, python_child

_OUT_OF_HOST_MEMORY = (
    "The kernel killed a rank for lack of host memory. The checkpoints are kept. Ask for more memory, or lower "
    "--nproc-per-node or --dataloader-num-workers; --dry-run shows what a node needs."
)
_SIGNALLED = re.compile(r"\] (failed \(exitcode: (130|-15|-2)\)|Received \S+ death signal)")


@dataclass(frozen=True)
class TcpMeeting:
    """Where the torchruns of several machines find each other. The store there has no authentication."""

    nodes: int
    host: str
    port: int


@dataclass(frozen=True)
class FileMeeting:
    """A private folder in which the torchruns of one machine find each other."""

    nodes: int
    folder: Path


Meeting = TcpMeeting | FileMeeting


class Torchrun:
    """A torchrun process with one node's ranks, and their output."""

    def __init__(self, home: str | None = None) -> None:
        """`home` replaces the private HOME of an embedded Ray."""
        self._environment = dict(os.environ) | ({"HOME": home} if home else {})
        self._cleanup = ExitStack()
        self._was_killed, self._earlier_kills = False, out_of_memory_kills()

    def start(
        self, settings: str, ranks: int, meeting: Meeting | None = None, node: int = 0, host: str = LOOPBACK
    ) -> None:
        """Start the ranks. `settings` is JSON, and `host` is this node's address."""
        scratch_folder = ScratchFolder()
        scratch = self._cleanup.enter_context(scratch_folder)
        (scratch / "settings.json").write_text(settings)
        cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        defaults = {
            "OMP_NUM_THREADS": str(cpus // ranks or 1),
            "OMP_WAIT_POLICY": "PASSIVE",  # spinning threads make a busy machine several times slower
            "TORCHELASTIC_ENABLE_FILE_TIMER": "1",
            "TORCHELASTIC_TIMER_FILE": str(scratch / "timer"),
            "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SAVING_SECONDS),
            SUPERVISED: "1",
        }
        for interface, addresses in psutil.net_if_addrs().items():  # left alone, gloo goes by the host's name
            if any(address.address == host for address in addresses):
                defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
        arguments = [
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            f"--local-addr={host}",
            f"--log-dir={scratch}",
        ]
        meeting = meeting or FileMeeting(1, scratch)
        arguments.append(f"--nnodes={meeting.nodes}")
        if isinstance(meeting, TcpMeeting):
            arguments += [f"--node-rank={node}", f"--master-addr={meeting.host}", f"--master-port={meeting.port}"]
        else:  # torch's TCP store would listen on every interface and send DNS queries
            arguments += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
            arguments.append(f"--rdzv-endpoint={meeting.folder}/agent")
            defaults["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
            defaults["FVFLOW_INIT_METHOD"] = f"file://{meeting.folder}/ranks"
        arguments += ["-m", "fastvideo_core.training", str(scratch / "settings.json")]
        (log := scratch / "log").touch()
        self._output, self._unread = self._cleanup.enter_context(log.open("rb")), b""
        self._cleanup.callback(self._read)
        # With the lock, torchrun keeps the folder while the ranks of a killed driver save their checkpoint.
        self._process = self._cleanup.enter_context(
            python_child(arguments, defaults | self._environment, log, SAVING_SECONDS, pass_fds=[scratch_folder.lock])
        )

    def poll(self) -> tuple[int | None, str]:
        """Wait briefly, and return the exit status if it has ended, and the whole lines that it has printed since."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        status, output = self._process.returncode, self._read()
        end = len(output) if status is not None else output.rfind(b"\n") + 1
        self._unread, lines = output[end:], output[:end].decode(errors="replace")
        self._was_killed |= status == -signal.SIGKILL or "failed (exitcode: -9)" in lines
        if self._was_killed and out_of_memory_kills() > self._earlier_kills:
            lines += RankMessage("failed", _OUT_OF_HOST_MEMORY).line()
        return status, lines

    def close(self) -> None:
        """Stop the ranks, which first end their step and save, within SAVING_SECONDS. `poll` still works."""
        self._cleanup.close()

    def _read(self) -> bytes:
        if not self._output.closed:
            self._unread += self._output.read()
        return self._unread


def was_signalled(output: str) -> bool:
    """Whether torchrun says that a signal reached it, or ended the first rank to go. It signals the others itself."""
    return bool(_SIGNALLED.search(output))


def gpu_count() -> int:
    """Count the GPUs in a child process, so that the driver never loads torch."""
    if not machine_has_gpu():
        return 0
    program = "import torch; print(torch.cuda.device_count())"
    return int(
        subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, check=True).stdout.split()[-1]
    )
