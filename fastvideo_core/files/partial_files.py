"""The hidden files that become real ones by a rename, and removing those that a killed writer has left."""

import functools
import os
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path

import psutil

from fastvideo_core.keys import key_of
from fastvideo_core.process.identity import this_process

_NAME = re.compile(r"\.(?:(?P<machine>[0-9a-f]{8})-(?P<pid>\d{1,9})-)?[0-9a-f]{16}\.partial")
_ABANDONED_AFTER_SECONDS = 24 * 3600  # for a writer on another machine, which cannot be asked


def new_partial_name() -> str:
    """The name says which process writes the file."""
    return f".{_this_machine()}-{os.getpid()}-{secrets.token_hex(8)}.partial"


def is_partial_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def remove_abandoned_partials(folder: Path) -> None:
    with suppress(OSError):
        for name in os.listdir(folder):
            if match := _NAME.fullmatch(name):
                _remove_if_abandoned(folder / name, match["machine"], match["pid"])


def _remove_if_abandoned(path: Path, machine: str | None, pid: str | None) -> None:
    with suppress(OSError):  # its writer has just renamed it, or it is another user's
        writer_has_ended = machine == _this_machine() and not psutil.pid_exists(int(pid or 0))
        if writer_has_ended or time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
            path.unlink()


@functools.cache
def _this_machine() -> str:
    process = this_process()
    return key_of(process["host"], process["pid_space"])[:8]
