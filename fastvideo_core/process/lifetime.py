"""How a run's processes end: on a signal, and with their parents, so that a killed run leaves nothing behind."""

import ctypes
import signal
import sys

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
REPEAT_SECONDS = 1  # a signal this soon after another is the same one, passed on by a wrapper that got it too
SAVING_SECONDS = 900  # the longest that training may take over its step and its checkpoint after a signal

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def end_with_parent(how: signal.Signals = signal.SIGTERM) -> None:
    """On Linux, receive `how` when the thread that started this process ends."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, int(how))
