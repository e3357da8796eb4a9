"""A real disk that is small enough to fill."""

import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def small_disk(path, size=4 << 20):
    path.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)
