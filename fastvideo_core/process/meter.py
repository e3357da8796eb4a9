"""Measuring progress: a counter with a rate and an ETA, and a stopwatch for named steps."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple


def format_rate(per_second: float) -> str:
    """Format a rate per second, minute or hour, whichever is the first to give at least 1."""
    units = (("s", per_second), ("min", per_second * 60), ("h", per_second * 3600))
    unit, count = next(((name, rate) for name, rate in units if rate >= 1), units[-1])
    return f"{count:,.0f}/{unit}" if count >= 100 else f"{count:.3g}/{unit}"


class MeterReading(NamedTuple):
    done: int
    total: int | None
    seconds: float
    per_second: float | None

    @property
    def seconds_left(self) -> float | None:
        return (self.total - self.done) / self.per_second if self.total and self.per_second else None

    def __str__(self) -> str:
        count = f"{self.done}/{self.total} in " if self.total else ""
        rate = f", {format_rate(self.per_second)}" if self.per_second else ""
        eta = f", ETA {timedelta(seconds=int(self.seconds_left))}" if self.seconds_left else ""
        return f"{count}{timedelta(seconds=int(self.seconds))}{rate}{eta}"


class Meter:
    """Counts a step's items, from any thread. The rate is measured from the first item, since models load before it."""

    def __init__(
        self,
        label: str,
        total: int | None = None,
        under_way: Callable[[], int] = lambda: 0,
        on_advance: Callable[[str, int, int], None] | None = None,
    ) -> None:
        """`under_way` returns the items that running jobs have finished, and that `advance` has not counted yet.

        `on_advance` is given the label, the items that are done and their total, whenever some are counted.
        """
        self.label = label
        self._under_way = under_way
        self._on_advance = on_advance
        self._lock = threading.RLock()
        self._reset(total)

    def _reset(self, total: int | None) -> None:
        self._total = total
        self._started = time.monotonic()
        self.start_at(0)

    def start_at(self, done: int) -> None:
        """Count on from the items that an earlier run has done. They do not enter the rate."""
        with self._lock:
            self._done = self._done_earlier = done
            self._first = self._last = (self._started, done)  # (time, count) at the first and the latest increase

    def expect(self, total: int) -> None:
        self._total = total

    def advance(self, count: int) -> None:
        with self._lock:
            self._done += count
            self.reading()  # called for its side effect: it notes the time of this increase, for the rate
            if self._on_advance and self._total:
                self._on_advance(self.label, self._done, self._total)

    def tick(self, total: int) -> None:
        """Count one more of `total`. After the last, another tick begins a new round."""
        with self._lock:
            if self._total is None or self._done >= self._total:
                self._reset(total)
            self.advance(1)

    def reading(self) -> MeterReading:
        with self._lock:
            now = time.monotonic()
            done = self._done + self._under_way()
            done = min(done, self._total or done)
            if done > self._last[1]:  # the count has increased
                self._last = (now, done)
                if self._first[1] == self._done_earlier:  # for the first time
                    self._first = self._last
            first_time, first_count = self._first
            last_time, last_count = self._last
            rate = (last_count - first_count) / (last_time - first_time) if last_time - first_time >= 1 else None
            return MeterReading(min(last_count, self._total or last_count), self._total, now - self._started, rate)


@contextmanager
def timed(seconds: dict[str, float], name: str) -> Iterator[None]:
    """Add the block's duration to `seconds[name]`."""
    started = time.perf_counter()
    yield
    seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - started
