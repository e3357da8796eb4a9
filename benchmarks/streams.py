"""Stand-ins for CUDA's streams and pinned memory, so that the code around them can run without a GPU."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import diffusers.models.transformers  # noqa: F401 - its annotations name classes that `immediate_streams` replaces
import torch

from fastvideo_core.models.offloading import streaming


class _WithoutThread:
    """Runs each job in the caller's thread. Fake tensors cannot be shared between threads."""

    def __init__(self, *_: object) -> None:
        pass

    def submit(self, job: Callable[..., None], *arguments: object) -> Future[None]:
        done = Future[None]()
        done.set_result(job(*arguments))
        return done


@contextmanager
def immediate_streams(device: torch.device | None = None) -> Iterator[None]:
    """Every copy happens at once, so this cannot show a missing wait. `device` is what the streams report."""
    stream = SimpleNamespace(device=device, wait_stream=lambda _: None, synchronize=lambda: None)
    streams = {"Stream": lambda *_: stream, "current_stream": lambda *_: stream, "stream": lambda _: nullcontext()}
    with (
        mock.patch.multiple(torch.cuda, **streams),
        mock.patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone),
        mock.patch.object(streaming, "ThreadPoolExecutor", _WithoutThread),
    ):
        yield
