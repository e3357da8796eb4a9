"""Ends a rank that has stopped making progress, which makes its launcher end the others."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Self, TypeVar

from torch.distributed.elastic.timer.file_based_local_timer import FileTimerClient

from fastvideo_core.training.messages import say

Item = TypeVar("Item")

TIMER_FILE = "TORCHELASTIC_TIMER_FILE"
_FROZEN_SECONDS = 20  # added to the limit for a rank whose threads do not run at all
_HURRIED_SECONDS, _HURRIED_FACTOR = 60, 5  # the least limit after a signal, and how many of the longest pass it allows


class _Watched(Iterable[Item]):
    def __init__(self, items: Iterable[Item], on_item: Callable[[], None]) -> None:
        self._items, self._on_item = items, on_item

    def __iter__(self) -> Iterator[Item]:
        for item in self._items:
            self._on_item()
            yield item


class Watchdog:
    """A thread that ends a stalled rank. A frozen one cannot end itself, so it also puts off torchrun's timer."""

    def __init__(self, seconds: float, rank: int) -> None:
        self._seconds, self._rank = seconds, rank
        self._since: float | None = None
        self._longest = 0.0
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
        """Apply the limit within this block only."""
        self._restart(time.monotonic())
        try:
            yield
        finally:
            self._restart(None)

    def each(self, items: Iterable[Item]) -> Iterable[Item]:
        """Return the items, of which each has the whole limit to itself whenever it is taken."""
        return _Watched(items, lambda: self._restart(time.monotonic()))

    def hurry(self) -> None:
        """Shorten the limit after a signal, which may mean that a node was lost. NCCL would wait for its ranks."""
        if self._longest:
            self._seconds = min(self._seconds, max(_HURRIED_SECONDS, round(_HURRIED_FACTOR * self._longest)))

    def _restart(self, since: float | None) -> None:
        if self._since:
            self._longest = max(self._longest, time.monotonic() - self._since)
        self._since = since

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
