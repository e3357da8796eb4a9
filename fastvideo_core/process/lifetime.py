"""How a run's processes start quickly, and how they end: on a signal, and with their parents."""

import ctypes
import gc
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
REPEAT_SECONDS = 1  # a signal this soon after another is the same one, passed on by a wrapper that got it too
SAVING_SECONDS = 900  # how long training has, after a signal, to finish its step and save a checkpoint

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


@contextmanager
def imports_without_gc() -> Iterator[None]:
    """Speed up imports by pausing garbage collection. Use it only at start-up: existing objects are never freed."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def end_with_parent(signal_number: signal.Signals = signal.SIGTERM) -> None:
    """On Linux, receive `signal_number` when the thread that started this process ends."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, int(signal_number))
