"""Paths that were written for Windows. Here a backslash is an ordinary character, so they would name the wrong file."""

import os
import re

from fastvideo_core.errors import RequestError

# A shell takes the backslashes out of D:\loras\cat, so anything may follow the colon. A file:// URL gives /D:/loras.
# But a:2 is a dataset with its repeat count.
_DRIVE = re.compile(r"/?(?![a-z]:\d)(?P<letter>[A-Za-z]):")
_NETWORK_SHARE = re.compile(r"[\\/]{2}[^\\/]+")


def is_on_a_windows_drive(path: str) -> bool:
    """Say whether a path begins with a drive letter or a server's name, and no file here is named so."""
    if not _DRIVE.match(path) and not _NETWORK_SHARE.match(path):
        return False
    first_part = re.match(r"/*[^/]*", path)
    return not (first_part and os.path.lexists(first_part[0]))


def refuse_windows_path(path: str) -> None:
    """Refuse a drive letter, a network share or backslashes, unless a file or folder really has that name."""
    with_slashes = path.replace("\\", "/")
    if is_on_a_windows_drive(path):
        remedy = "Mount the share, and give the path that it has on this machine."
        if drive := _DRIVE.match(with_slashes):
            in_wsl = f"/mnt/{drive['letter'].lower()}/{with_slashes[drive.end() :].lstrip('/')}"
            remedy = f"Give the path that it has on this machine. In WSL, that is {in_wsl}"
        raise RequestError(f"{path} is a Windows path. {remedy}")
    up_to_last_backslash = re.match(r".*\\[^/]*", path, re.DOTALL)
    if up_to_last_backslash and not os.path.lexists(up_to_last_backslash[0]):
        raise RequestError(f"{path} is a Windows path. Write it with forward slashes: {with_slashes}")
