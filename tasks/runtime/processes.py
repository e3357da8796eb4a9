"""Starts child processes that never outlive their run, opens loopback ports for them, and turns off telemetry."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.process.lifetime import end_with_parent

GRACE_SECONDS = 15
_STARTUP_SECONDS = 300
_TAIL_LINES = 12
LOOPBACK = "127.0.0.1"
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

# Despite its name, on Linux too this binds Ray to 127.0.0.1. It would break a real cluster.
RAY_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def python_child(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    log: Path,
    grace: float = GRACE_SECONDS,
    pass_fds: Sequence[int] = (),
) -> Iterator[subprocess.Popen[bytes]]:
    """Run Python for the length of the block, which must stay on one thread.

    The child has its own session, so Ctrl-C reaches only us and we end things in order. `-P` keeps a `tasks.py` or
    `flows/` in the working directory from shadowing ours.

    After the block the child has `grace` seconds between SIGTERM and SIGKILL.
    """
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", *arguments],
            env={**environment, "PYTHONSAFEPATH": "1"},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=pass_fds,
            start_new_session=True,
            preexec_fn=end_with_parent,
        )
    with process:
        try:
            yield process
        finally:
            _end_tree(process, grace)


def wait_until_ready(
    process: subprocess.Popen[bytes], is_ready: Callable[[], bool], failure: str, log: Path, interval: float = 0.1
) -> None:
    """Wait for a child to start. If it ends or takes too long, raise `failure` with the end of its log."""
    deadline = time.monotonic() + _STARTUP_SECONDS
    while process.poll() is not None or not is_ready():
        if process.poll() is not None or time.monotonic() > deadline:
            raise WorkError(f"{failure}:\n{tail(log)}")
        time.sleep(interval)


def _end_tree(process: subprocess.Popen[bytes], grace: float) -> None:
    if process.poll() is not None:
        return
    descendants = psutil.Process(process.pid).children(recursive=True)
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace)
    finally:
        process.kill()
        kill_each(descendants)


def kill_each(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def tail(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-_TAIL_LINES:])


def listen_on(port: int = 0, host: str = LOOPBACK, remedy: str = "Choose another --port.") -> socket.socket:
    """Listen on a port, or on any free one for 0. No other user can take it until the socket is closed."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise RequestError(f"Cannot listen on port {port} of {host} ({cause}). {remedy}") from None


def turn_off_telemetry() -> None:
    """Keep Prefect, Ray and Hugging Face from reporting usage. Call it before importing them. User values are kept."""
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
