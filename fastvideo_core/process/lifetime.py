"""How a run's processes start quickly, how they end (on a signal, or with a parent), and how others can tell."""

import ctypes
import gc
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
from pydantic import BaseModel

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
REPEAT_SECONDS = 1  # a signal this soon after another is the same one, passed on by a wrapper that got it too
SAVING_SECONDS = 900  # how long training has, after a signal, to finish its step and save a checkpoint

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


@contextmanager
def imports_without_gc() -> Iterator[None]:
    """Speed up imports by pausing garbage collection. Use it only at start-up: existing objects are never freed."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def end_with_parent(signal_number: signal.Signals = signal.SIGTERM) -> None:
    """On Linux, receive `signal_number` when the thread that started this process ends."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, int(signal_number))


class ProcessIdentity(BaseModel):
    """Identifies a process, so that another process on the same machine can tell whether it has ended."""

    host: str = ""
    pid_space: str = ""  # the PID namespace, since containers can share a host name and not their process ids
    pid: int = 0
    started: float = 0.0  # the creation time, which tells this process from a later one with the same id

    @property
    def is_on_this_machine(self) -> bool:
        return (self.host, self.pid_space) == (socket.gethostname(), _pid_space())

    @property
    def has_ended(self) -> bool:
        """Whether the process is known to have ended. Always False for a process on another machine."""
        if not self.is_on_this_machine:
            return False
        try:
            process = psutil.Process(self.pid)
            return process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - self.started) >= 2
        except psutil.NoSuchProcess:
            return True


def this_process() -> dict[str, Any]:
    """Return the fields of the current process's `ProcessIdentity`."""
    started = psutil.Process().create_time()
    return {"host": socket.gethostname(), "pid_space": _pid_space(), "pid": os.getpid(), "started": started}


def _pid_space() -> str:
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""
