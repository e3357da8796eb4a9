"""Ends a rank that has stopped making progress, which makes its launcher end the others."""

import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Self, TypeVar

from torch.distributed.elastic.timer.file_based_local_timer import FileTimerClient

from fastvideo_core.training.messages import say

Item = TypeVar("Item")

TIMER_FILE = "TORCHELASTIC_TIMER_FILE"
_FROZEN_SECONDS = 20  # added to the limit for a rank whose threads do not run at all


class Watchdog:
    """A rank that is frozen cannot end itself, so where torchrun has a timer, the watchdog keeps putting it off."""

    def __init__(self, seconds: float, rank: int) -> None:
        self._seconds, self._rank = seconds, rank
        self._since: float | None = None
        self._stop = threading.Event()
        self._timer = FileTimerClient(os.environ[TIMER_FILE], signal.SIGKILL) if TIMER_FILE in os.environ else None
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._put_off_timer()  # now, since the rank may freeze before the thread first wakes
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Only within this is there a limit."""
        self._since = time.monotonic()
        try:
            yield
        finally:
            self._since = None

    def each(self, items: Iterable[Item]) -> Iterator[Item]:
        """Each item has the whole limit to itself."""
        for item in items:
            self._since = time.monotonic()
            yield item

    def _watch(self) -> None:
        while not self._stop.wait(1):
            if (since := self._since) and time.monotonic() - since > self._seconds:
                say("stalled", f"Rank {self._rank} made no progress for {self._seconds:g} s (--stall-seconds).")
                os._exit(1)
            self._put_off_timer()
        if self._timer:
            with suppress(OSError):
                self._timer.release("alive")

    def _put_off_timer(self) -> None:
        if self._timer:
            with suppress(OSError):
                self._timer.acquire("alive", time.time() + self._seconds + _FROZEN_SECONDS)
