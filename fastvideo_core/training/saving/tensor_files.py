"""Writing safetensors files."""

import os
import re
from pathlib import Path

import safetensors.torch
from torch import Tensor


def save_file(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Write tensors as any other file. safetensors alone ignores the umask, and hides a full disk's errno."""
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(tensors, path, metadata)
    except safetensors.SafetensorError as error:
        if number := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from error
        raise
    if path.stat().st_mode != mode:  # mounts without modes refuse the call
        path.chmod(mode)
