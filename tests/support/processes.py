"""Running the `fvflow` command and Ray nodes, and finding the processes that they start."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tasks.runtime.cluster import private_home
from tasks.runtime.processes import NO_TELEMETRY, RAY_ON_LOOPBACK, python_child
from tests.support import warm_workers
from tests.support.s3 import free_port, wait_until

FVFLOW = Path(sys.executable).with_name("fvflow")
SMALL_FLAGS = ["--model-path", "tiny", "--max-height", "32", "--max-width", "32", "--num-frames", "9"]
# A `python -c` program that runs fvflow, and then prints which of Prefect, Ray and torch were imported.
REPORT_IMPORTS = (
    "import sys; from flows.cli import main; status = main();"
    "print('imported:', *sorted({'prefect', 'ray', 'torch'} & set(sys.modules)), file=sys.stderr); sys.exit(status)"
)
ONLINE = {"HF_HUB_OFFLINE": "0", "HF_HOME": None}  # for a process that may download from the Hub
EMBEDDED = dict.fromkeys([*NO_TELEMETRY, *RAY_ON_LOOPBACK, "RAY_AUTH_MODE", "RAY_AUTH_TOKEN"])
"""Removes the suite's own precautions from a command's environment, so that the product must take them."""
_MARK = "TEST_PROCESS_MARK"


def preprocess(source, output, *flags, model="tiny"):
    """Return the arguments of an `fvflow preprocess` with small sizes and JSON output."""
    return [
        "preprocess",
        "--model-path",
        model,
        *SMALL_FLAGS[2:],
        "--input",
        source,
        "--output-dir",
        output,
        "--json",
        *flags,
    ]


def as_flags(options):
    return [token for name, value in options.items() for token in (f"--{name}", value)]


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def marked(mark):
    """The live processes that descend from one started with this mark, whoever their parent is now."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE and process.environ().get(_MARK) == mark:
                found.append(process)
    return found


def mark_environment():
    """Return environment variables that tag a process and its descendants, so that `marked` can find them.

    SPT_NOENV stops Ray's workers from overwriting their visible environment when they set their process title.
    """
    return {_MARK: secrets.token_hex(8), "SPT_NOENV": "1"}


class Run:
    """A running `fvflow` command, or another `program`. An `env` value of None removes that variable."""

    def __init__(self, *arguments, env=None, cwd=None, program=(FVFLOW,)):
        marks = mark_environment()
        self.mark = marks[_MARK]
        self._output = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115 - `finish` closes them
        self.process = subprocess.Popen(
            [*program, *map(str, arguments)],
            env={name: value for name, value in (os.environ | marks).items() if name not in (env or {})}
            | {name: value for name, value in (env or {}).items() if value is not None},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._output[0],
            stderr=self._output[1],
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
        )

    def stderr_so_far(self):
        descriptor = self._output[1].fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait_for(self, condition):
        """Wait until the condition is true and return its value. Fail if the command exits first."""

        def holds():
            assert self.process.poll() is None, self.finish()
            return condition()

        return wait_until(holds, interval=0.02)

    def signal_everything(self, how=signal.SIGTERM, others=()):
        """Signal every process of the command, as Slurm does. `others` are the marks of Ray nodes in the same job."""
        for process in [process for mark in (self.mark, *others) for process in marked(mark)]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(how)

    def finish(self):
        try:
            self.process.wait()  # until the test's own limit
        finally:
            self.process.kill()
        texts = []
        for stream in self._output:
            with stream:
                stream.seek(0)
                texts.append(stream.read())
        return Result(self.process.returncode, *texts)

    def assert_nothing_is_left(self):
        """Assert that all of the command's processes exit within 30 s, and kill any that do not."""
        with suppress(AssertionError):
            wait_until(lambda: not marked(self.mark), seconds=30)
        left = marked(self.mark)
        commands = [process.cmdline() for process in left]
        for process in left:
            process.kill()
        assert not commands, commands


def fvflow(*arguments, status=0, **options):
    """Run a command to its end, and assert that it exits with `status` and prints no traceback."""
    result = Run(*arguments, **options).finish()
    assert result.status == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


@dataclass
class Node:
    """A running Ray node."""

    address: str
    mark: str
    process: subprocess.Popen

    def actors(self, busy=False):
        """Return the processes of the node's worker actors. With `busy`, only those that are in a call."""

        def is_actor(process):
            with suppress(psutil.Error):
                return " ".join(process.cmdline()).startswith("ray::WorkerActor.call" if busy else "ray::WorkerActor")

        return [process for process in marked(self.mark) if is_actor(process)]

    def kill(self):
        for process in marked(self.mark):
            with suppress(psutil.NoSuchProcess):
                process.kill()


_START_HEAD = "import sys; from ray.scripts.scripts import main; sys.exit(main())"
_WITH_WARM_WORKERS = f"""
from functools import partial
from ray._private import parameter
parameter.RayParams = partial(parameter.RayParams, worker_path={warm_workers.__file__!r})
"""
# `ray start --address` needs Ray to leave loopback, so a second node starts the way ray.cluster_utils starts one.
_START_WORKER = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict.fromkeys(["min_worker_port", "max_worker_port", "dashboard_agent_listen_port"], 0)
Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=1, object_store_memory=10**8, **ports))
print("runtime started")
sys.stdin.read()
"""


@contextmanager
def ray_node(*options, head=None, env=None, warm=False):
    """Start a Ray node on loopback: a head with `ray start`'s options, or a one-CPU node that joins `head`.

    The actors of a `warm` head are forked with torch already imported, so psutil shows the node's environment in place
    of theirs.
    """
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as name,
        ExitStack() as stack,
    ):
        folder = Path(name)
        marks = mark_environment()
        port = free_port()
        address = head.address if head else f"127.0.0.1:{port}"
        environment = os.environ | private_home(folder) | marks | {"PYTHONUNBUFFERED": "1"} | (env or {})

        def start_and_wait(arguments, log, sign):
            process = stack.enter_context(python_child(arguments, environment, log))
            stack.callback(Node(address, marks[_MARK], process).kill)
            wait_until(lambda: sign in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            return process

        if warm:
            start_and_wait([warm_workers.__file__, warm_workers.SERVE], folder / "forks.log", warm_workers.READY)
        start = f"start --block --head --port={port} --include-dashboard=false --node-ip-address=127.0.0.1"
        start += (
            " --object-store-memory=100000000 --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0"
        )
        program = _WITH_WARM_WORKERS * warm + _START_HEAD
        arguments = ["-c", _START_WORKER, address] if head else ["-c", program, *start.split(), *options]
        yield Node(address, marks[_MARK], start_and_wait(arguments, folder / "log", "runtime started"))
