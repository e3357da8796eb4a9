"""The class of every Ray actor. This module imports little, so that a node can start an actor quickly."""

import logging
import os
import pkgutil
import sys
from collections import deque
from typing import Any

from fastvideo_core.errors import FvflowError
from fastvideo_core.process.hardware import has_cuda, machine_has_gpu
from fastvideo_core.process.identity import this_process
from fastvideo_core.process.lifetime import imports_without_gc, never_collect_imports
from fastvideo_core.startup import prefer_own_packages
from fastvideo_core.version import package_version


class WorkerActor:
    """Holds one worker, which its first `call` makes from `arguments`."""

    def __init__(self, home: str | None) -> None:
        if home:  # an embedded Ray runs under a private HOME, but ~/.aws and the model cache are in the real one
            os.environ["HOME"] = home
        self._worker: Any = None
        self._done_before = 0  # the worker's `samples_done` when its last call ended
        self._done_in_last_call = 0
        self._notices = _RecentWarnings()

    def describe(self, paths: list[str]) -> dict[str, Any]:
        """Describe this process and its node. "unseen" lists those of `paths` that do not exist here."""
        return {
            "version": package_version(),
            **this_process(),
            "unseen": [path for path in paths if not os.path.exists(path)],
            "has_gpu": machine_has_gpu(),
        }

    def hold(self, worker_class: str) -> None:
        """Import the worker's class. It may be in our `tasks`, which a project on this node's import path may hide."""
        prefer_own_packages()
        self._class = pkgutil.resolve_name(worker_class)

    def prepare(self, worker_class: str, threads: int, has_gpu: bool) -> bool:
        """Import the worker's libraries, which takes seconds, and say whether there is a usable GPU."""
        if not has_gpu:  # Ray leaves all of a node's GPUs visible to an actor that was granted none
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        logging.getLogger("fastvideo_core").addHandler(self._notices)
        never_collect_imports()
        with imports_without_gc():
            self.hold(worker_class)
            if not has_gpu and "torch" not in sys.modules:  # a worker that only decodes never needs it
                os.environ["OMP_NUM_THREADS"] = str(threads)  # torch reads this, if it is imported after all
                return False
            import torch
        torch.set_num_threads(threads)
        return has_cuda(granted=has_gpu)

    def call(self, arguments: tuple[Any, ...], method: str, *method_arguments: Any) -> Any:
        """Call a method of the worker. An expected error is returned, so that the user sees no Ray traceback."""
        try:
            self._worker = self._worker or self._class(*arguments)
            return getattr(self._worker, method)(*method_arguments)
        except FvflowError as error:
            return error
        finally:
            self._done_in_last_call = self.progress()
            self._done_before += self._done_in_last_call

    def progress(self) -> int:
        """Count the samples that the current call has finished, if the worker counts them. Runs concurrently."""
        return int(getattr(self._worker, "samples_done", 0)) - self._done_before

    def report(self) -> tuple[int, list[str]]:
        """Return how many samples the last call finished, and the library's new warnings. Nobody reads its own log."""
        return self._done_in_last_call, [self._notices.texts.popleft() for _ in range(len(self._notices.texts))]


class _RecentWarnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts = deque[str](maxlen=20)

    def emit(self, record: logging.LogRecord) -> None:
        self.texts.append(record.getMessage())
