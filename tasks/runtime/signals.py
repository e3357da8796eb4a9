"""SIGTERM and Ctrl-C in the driver. The first ends things in order, and a second cuts that short."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from fastvideo_core.process.lifetime import REPEAT_SECONDS, STOP_SIGNALS


class _Handler:
    """Passes signals on, except the repeats of one."""

    def __init__(self, handler: Any, last: float | None = None) -> None:
        self._handler, self._last = handler, last

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._last is None or time.monotonic() - self._last > REPEAT_SECONDS:
            self._last = time.monotonic()
            self._handler(number, frame)

    def send_again(self, number: int) -> None:
        """Signal the main thread in a moment, and do not take that for a repeat."""
        self._last = None
        threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, number)).start()


_of_command: list[_Handler] = []


def interrupt_on_signals() -> None:
    """From now on both raise KeyboardInterrupt. A job that was started with Ctrl-C ignored goes on ignoring it."""
    _of_command[:] = [_Handler(signal.default_int_handler)]
    for number in STOP_SIGNALS:
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _of_command[0])
    sys.unraisablehook = _interrupt_again_if_dropped


def _interrupt_again_if_dropped(dropped: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that is raised within a `__del__`, and the command would run on."""
    if isinstance(dropped.exc_value, KeyboardInterrupt):
        _of_command[0].send_again(signal.SIGTERM)
    else:
        sys.__unraisablehook__(dropped)


@contextmanager
def command_signal_handler() -> Iterator[None]:
    """Within a flow Prefect has taken over SIGTERM. A command takes it back; under a worker it stays Prefect's."""
    if not _of_command or threading.current_thread() is not threading.main_thread():
        yield
        return
    prefects = signal.signal(signal.SIGTERM, _of_command[0])
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, prefects)


def ignore_repeats() -> None:
    """Of the SIGTERM that Prefect has just raised, which a worker's processes pass on to each other."""
    handler = signal.getsignal(signal.SIGTERM)
    if not _of_command and callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _Handler(handler, time.monotonic()))
