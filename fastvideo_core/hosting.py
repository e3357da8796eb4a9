"""What runs inside each actor. It is here, and light, so that a node imports nothing else of ours to start one."""

import hashlib
import importlib
import os
import socket
from functools import cache
from pathlib import Path
from typing import Any

from fastvideo_core import __version__
from fastvideo_core.errors import FvflowError, RequestError
from fastvideo_core.imports import lasting_imports


@cache
def package_version() -> str:
    """With a digest of the source: two commits with one version number can compute different rows."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:8]}"


def has_cuda() -> bool:
    """GPUs that torch counts but cannot start are an error: it would quietly leave their work to the CPU."""
    import torch

    if not torch.cuda.is_available() and torch.cuda.device_count():
        raise RequestError(
            f"torch {torch.__version__} cannot start CUDA on the GPUs of {socket.gethostname()}. Their driver may be "
            f"too old for CUDA {torch.version.cuda}: update it, or install a build of torch that suits it. To run on "
            "CPUs, export an empty CUDA_VISIBLE_DEVICES."
        )
    return torch.cuda.is_available()


class Host:
    """Holds one worker, which its first `call` makes from `arguments`."""

    def __init__(self, home: str | None) -> None:
        if home:  # an embedded Ray runs under a private HOME, but ~/.aws and the model cache are in the real one
            os.environ["HOME"] = home
        self._worker: Any = None

    def describe(self, paths: list[str]) -> dict[str, Any]:
        unseen = [path for path in paths if not os.path.exists(path)]
        return {"version": package_version(), "host": socket.gethostname(), "pid": os.getpid(), "unseen": unseen}

    def prepare(self, worker_class: str, threads: int, has_gpu: bool) -> bool:
        """Import the worker's libraries, which takes seconds, and say whether there is a usable GPU."""
        if not has_gpu:  # Ray shows an actor that has none all of its node's GPUs
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        module, _, name = worker_class.rpartition(".")
        with lasting_imports():
            import torch

            self._class = getattr(importlib.import_module(module), name)
        torch.set_num_threads(threads)
        return has_cuda()

    def call(self, arguments: tuple[Any, ...], method: str, *given: Any) -> Any:
        """An expected error is returned rather than raised, so that it reaches the user without Ray's traceback."""
        try:
            self._worker = self._worker or self._class(*arguments)
            return getattr(self._worker, method)(*given)
        except FvflowError as error:
            return error
