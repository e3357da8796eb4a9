"""Frame choice: output frame k is the source frame that is on screen k / fps after the first one appears."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

Frame = TypeVar("Frame")

_MOST_ROUNDING = Fraction(1, 200)


@dataclass(frozen=True)
class Clock:
    """A container's timestamps, which are rounded to its tick."""

    tick: Fraction
    rate: Fraction  # the nominal frame rate

    def true_time(self, stamped: Fraction) -> Fraction:
        """Return the time before rounding: on the nominal rate's grid if within a tick, else the earliest possible."""
        on_grid = round(stamped * self.rate) / self.rate
        if abs(on_grid - stamped) <= min(self.tick, 1 / (4 * self.rate)):
            return on_grid
        return stamped - min(self.tick / 2, _MOST_ROUNDING)


def exact(rate: float) -> Fraction:
    """Recover the fraction behind a frame rate, such as 30000/1001."""
    return Fraction(rate).limit_denominator(100_000)


def retimed_count(duration: float, fps: float) -> int:
    """Count how many output frames a clip of this duration fills."""
    return math.ceil(duration * fps - 1e-6)


def on_screen(
    frames: Iterable[tuple[Fraction, Fraction, Frame]], fps: Fraction, start: int, count: int
) -> Iterator[tuple[Frame, int]]:
    """From (time, duration, frame), yield each frame that output frames start..start+count show, and how often.

    Reads at most one frame past the last one needed. Yields too few if the source ends early.
    """
    position, stop = start, start + count
    shown: tuple[Fraction, Fraction, Frame] | None = None
    for timed in frames:
        if shown is not None and (repeats := min(math.ceil(timed[0] * fps), stop) - position) > 0:
            yield shown[2], repeats
            position += repeats
            if position == stop:
                return
        shown = timed
    if shown is not None and (repeats := min(math.ceil((shown[0] + shown[1]) * fps), stop) - position) > 0:
        yield shown[2], repeats
