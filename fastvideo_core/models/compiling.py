"""torch.compile, as every variant uses it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

Output = TypeVar("Output")

_GRAPHS = 24  # for one function: with and without gradients, alone and in pairs, for one size and for any
_must_compile = ContextVar("must_compile", default=False)


def compiled_function(function: Callable[..., Output]) -> Callable[..., Output]:
    """Compile a function. If that fails, as on resuming without a compiler, torch warns and runs it as it is."""
    graph = torch.compile(function)

    def call(*given: Any) -> Output:
        with torch._dynamo.config.patch(suppress_errors=not _must_compile.get(), recompile_limit=_GRAPHS):
            return graph(*given)

    return call


@contextmanager
def without_fallback() -> Iterator[None]:
    """Raise a failure to compile, instead of warning of it."""
    before = _must_compile.set(True)
    try:
        yield
    finally:
        _must_compile.reset(before)
