"""Describes clips without decoding them: the header's values, the window that makes a sample, and frame timing.

When a clip is retimed, output frame k is the source frame that is on screen k / fps seconds after the first appears.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from enum import StrEnum
from fractions import Fraction
from itertools import chain, pairwise
from typing import Any, NamedTuple, Self, TypeVar

READER_VERSION = 2  # the version of the probing and measuring code. Cached results of an older one are checked again

Frame = TypeVar("Frame")

_MAX_ROUNDING_SECONDS = Fraction(1, 200)


class Correction(StrEnum):
    """A fix to decoding made since release 0.1.0. Its value is part of content keys, so it must never change."""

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
    corrections: tuple[str, ...] = ()  # the `Correction` values that apply to all of its frames
    is_untagged_hd: bool = False  # HD without a colour matrix tag; see --untagged-hd
    has_clock_jumps: bool = False  # whether its timestamps jump, as where recordings were joined

    @property
    def is_image(self) -> bool:
        return self.fps == 0

    def as_metadata(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, to save space: a dataset stores a probe for each file."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        if "corrections" in stored:
            stored = stored | {"corrections": tuple(stored["corrections"])}
        return cls(**stored)


@dataclass(frozen=True, slots=True)
class Window:
    """The part of a clip that makes one sample, in output frames and output pixels."""

    start: int  # the first output frame, counted from `origin`
    frames: int
    height: int
    width: int
    fps: float
    origin: Fraction | int = 0  # the second of the source at which output frame 0 lies
    crop: Crop | None = None
    corrections: tuple[str, ...] = ()  # `Correction` values beyond those of the clip's `Probe`
    source_times: tuple[float, ...] = ()  # the second that each output frame shows, if not those of `fps`

    @property
    def start_seconds(self) -> float:
        return float(self.origin + self.start / Fraction(self.fps)) if self.origin else self.start / self.fps


@dataclass(frozen=True, slots=True)
class Measures:
    """How much a window's frames vary, in 8-bit levels."""

    contrast: float  # the largest standard deviation within a frame's colour channel
    motion: float  # the largest mean absolute difference from the first frame
    reader_version: int = 1  # the `READER_VERSION` that measured them


@dataclass(frozen=True)
class Clock:
    """Undoes the rounding of a container's timestamps, which are whole multiples of `tick` seconds."""

    tick: Fraction
    rate: Fraction  # the nominal frame rate

    def true_time(self, timestamp: Fraction) -> Fraction:
        """Undo the rounding: snap to a nominal frame time within a tick, or else move back by up to half a tick."""
        on_grid = round(timestamp * self.rate) / self.rate
        if abs(on_grid - timestamp) <= min(self.tick, 1 / (4 * self.rate)):
            return on_grid
        return timestamp - min(self.tick / 2, _MAX_ROUNDING_SECONDS)


def exact_rate(rate: float) -> Fraction:
    """Recover the fraction behind a frame rate, such as 30000/1001."""
    return Fraction(rate).limit_denominator(100_000)


def retimed_count(duration: float, fps: float) -> int:
    """Count how many output frames a clip of this duration fills."""
    return math.ceil(duration * fps - 1e-6)


def on_screen(
    frames: Iterable[tuple[Fraction, Fraction, Frame]], fps: Fraction, start: int, count: int
) -> Iterator[tuple[Frame, int]]:
    """Retime (time, duration, frame) tuples: yield each frame that `count` output frames show, and how often.

    At most one frame past the last one needed is read. Too few frames are yielded if the source ends early.
    """
    position = start
    stop = start + count
    padded: Iterable[Any] = chain(frames, [None])
    for (time, duration, frame), following in pairwise(padded):
        end = following[0] if following else time + duration
        repeats = min(math.ceil(end * fps), stop) - position
        if repeats > 0:
            yield frame, repeats
            position += repeats
            if position == stop:
                return
