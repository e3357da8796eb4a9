"""Temporary folders that only their user can open, and that a later process removes if their owner was killed.

The owner holds a lock on a file in the folder, which the kernel releases however the owner ends.
"""

import fcntl
import functools
import os
import shutil
import socket
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

SHORT_PARENT = "/tmp"  # for a folder whose path must be shorter than $TMPDIR allows

_PREFIX = "fvflow-"


class ScratchFolder:
    """A folder for the length of a `with` block, in `parent` or else in $TMPDIR."""

    lock: int
    """A file descriptor. A child process that inherits it keeps the folder in place after its parent is killed."""

    def __init__(self, parent: str | None = None) -> None:
        self._parent = parent or tempfile.gettempdir()

    def __enter__(self) -> Path:
        _remove_abandoned_once(self._parent)
        self._folder = tempfile.TemporaryDirectory(prefix=_PREFIX, dir=self._parent, ignore_cleanup_errors=True)
        path = Path(self._folder.name)
        # The file gets its name only once it is locked, so that no other process finds it free.
        self.lock, unnamed = tempfile.mkstemp(dir=path, prefix=".")
        with suppress(OSError):  # on a filesystem without locks the folder stays unmarked, and others leave it alone
            fcntl.flock(self.lock, fcntl.LOCK_EX)
            os.rename(unnamed, _lock_file(path))
        return path

    def __exit__(self, *error: object) -> None:
        os.close(self.lock)  # first, because NFS cannot remove a folder that holds an open file
        self._folder.cleanup()


def remove_abandoned_folders() -> None:
    """Remove this user's scratch folders whose owners have died."""
    for parent in {tempfile.gettempdir(), SHORT_PARENT}:
        _remove_abandoned(parent)


def _remove_abandoned(parent: str) -> None:
    for folder in Path(parent).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it has no lock file, its owner lives, or another process has just removed it
            status = folder.lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid():
                with _lock_file(folder).open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)


_remove_abandoned_once = functools.cache(_remove_abandoned)


def _lock_file(folder: Path) -> Path:
    """Name the lock file after this host, since a shared filesystem may not show one machine's locks to another."""
    return folder / f".owner-on-{socket.gethostname()}.lock"
