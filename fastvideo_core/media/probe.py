"""What is known about a clip: from its header, and from the frames of a window."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from enum import StrEnum
from fractions import Fraction
from typing import Any, NamedTuple, Self, TypeVar

READER_VERSION = 2  # of the code that makes probes and measures. What an earlier one said is checked again


class Correction(StrEnum):
    """A way in which a clip is read that release 0.1.0 lacked. Its value enters the keys, so it never changes."""

    DEINTERLACED = "deinterlaced"
    TONE_MAPPED = "tone_mapped"
    APERTURE = "clean_aperture"
    MATRIX = "colour_matrix"
    BT709 = "untagged_bt709"
    FALLBACK_PICTURE = "fallback_picture"
    CLOCK = "clock_jump"
    SEEK = "seek"
    FLOAT_LEVELS = "float_levels"


class Crop(NamedTuple):
    """A rectangle of the picture as it is displayed, in pixels."""

    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class Probe:
    """A clip's size, length and rate, from its header."""

    width: int  # as a player shows it, after rotation and pixel aspect
    height: int
    frames: int = 1
    duration: float = 0.0
    fps: float = 0.0
    is_steady: bool | None = True  # whether its frames are evenly spaced; None where the container does not tell
    corrections: tuple[str, ...] = ()  # those that apply to all of its frames
    is_untagged_hd: bool = False
    has_clock_jumps: bool = False

    @property
    def is_image(self) -> bool:
        return self.fps == 0

    def as_metadata(self) -> dict[str, Any]:
        """Leave out the defaults, since a dataset stores one for each file."""
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default}

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        return cls(**stored | {"corrections": tuple(stored["corrections"])} if "corrections" in stored else stored)


@dataclass(frozen=True, slots=True)
class Window:
    """The part of a clip that makes one sample, in output frames and output pixels."""

    start: int
    frames: int
    height: int
    width: int
    fps: float
    origin: Fraction | int = 0  # the second of the source at which output frame 0 lies
    crop: Crop | None = None
    corrections: tuple[str, ...] = ()

    @property
    def start_seconds(self) -> float:
        return float(self.origin + self.start / Fraction(self.fps)) if self.origin else self.start / self.fps


@dataclass(frozen=True, slots=True)
class Measures:
    """How much a window's frames vary, in 8-bit levels."""

    contrast: float  # the largest standard deviation within a frame's colour channel
    motion: float  # the largest mean absolute difference from the first frame
    reader_version: int = 1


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


def exact_rate(rate: float) -> Fraction:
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
    position = start
    stop = start + count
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
