"""Ties a process's life to its parent's, so that a killed run leaves nothing behind."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def end_with_parent(how: signal.Signals = signal.SIGTERM) -> None:
    """On Linux, receive `how` when the thread that started this process ends."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, int(how))
