"""Copying a local file so that a change to either one never reaches the other."""

import fcntl
import shutil
from pathlib import Path

_FICLONE = 0x40049409  # Linux's request for a reflink


def reflink(source: Path, target: Path) -> bool:
    """Try to make a copy that takes no room until it is changed, as Btrfs and XFS can."""
    with source.open("rb") as original, target.open("wb") as copy:
        try:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
        except OSError:
            return False
    return True


def copy_file(source: Path, target: Path) -> None:
    if not reflink(source, target):
        shutil.copyfile(source, target)
