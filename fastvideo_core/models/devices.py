"""The device that a network runs on: its name, its memory, its float32 arithmetic, and compiling for it."""

import gc
import math
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

Output = TypeVar("Output")

_GRAPHS = 24  # for one function: with and without gradients, alone and in pairs, for one size and for any
_must_compile = ContextVar("must_compile", default=False)


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    """Name a GPU, or a CPU with the instructions that torch uses on it, which decide its speed and rounding."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            name = match[1]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise torch's error, and also those of the CPU's allocator and of CUDA's libraries."""
    signs = ("can't allocate memory", "out of memory", "_STATUS_ALLOC_FAILED")
    is_told = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_told or isinstance(error, torch.OutOfMemoryError | MemoryError)


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


def free_bytes(device: torch.device) -> int:
    """Return what this process could still allocate on a GPU."""
    (free, total), share = torch.cuda.mem_get_info(device), torch.cuda.get_per_process_memory_fraction(device.index)
    allowed = min(free + torch.cuda.memory_reserved(device), share * total)
    return int(allowed) - torch.cuda.memory_allocated(device)


@contextmanager
def without_tf32(*, except_convolutions: bool = False) -> Iterator[None]:
    """Make float32 arithmetic exact within the block. By default, CUDA rounds a convolution's factors to 10 bits."""
    convolutions, products = torch.backends.cudnn, torch.backends.cuda.matmul
    before = convolutions.allow_tf32, products.allow_tf32
    convolutions.allow_tf32, products.allow_tf32 = except_convolutions, False
    try:
        yield
    finally:
        convolutions.allow_tf32, products.allow_tf32 = before


def relative_error(ours: Sequence[Tensor], reference: Sequence[Tensor]) -> float:
    """Return the largest relative distance among pairs of tensors, or infinity if a value is not finite."""
    found = [
        float((first.float() - second.float()).norm() / second.float().norm().clamp(min=1e-30))
        for first, second in zip(ours, reference, strict=True)
    ]
    return max(found) if all(map(math.isfinite, found)) else math.inf


def compile_with_fallback(function: Callable[..., Output]) -> Callable[..., Output]:
    """Compile a function. If that fails, as on resuming without a compiler, torch warns and runs it as it is."""
    graph = torch.compile(function)

    def call(*given: Any) -> Output:
        with torch._dynamo.config.patch(suppress_errors=not _must_compile.get(), recompile_limit=_GRAPHS):
            return graph(*given)

    return call


@contextmanager
def raise_compile_errors() -> Iterator[None]:
    """Raise a failure to compile, instead of warning of it."""
    before = _must_compile.set(True)
    try:
        yield
    finally:
        _must_compile.reset(before)
