"""Identifying a process, so that another process on the same machine can tell whether it has ended."""

import os
import socket
from contextlib import suppress
from typing import Any

import psutil
from pydantic import BaseModel


class ProcessIdentity(BaseModel):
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
