"""What the video and picture readers have in common."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.files import limits
from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.media.probe import Probe

Pixels = NDArray[np.uint8]

_MOST_STRETCH = 1.03  # a call that lowers its resolution rounds each side


class FrameReader(Protocol):
    """An open clip, from which frames can be read by time."""

    def probe(self) -> Probe: ...

    def frame_times(self) -> list[Fraction]:
        """List when each frame begins, and then when the last ends."""

    def frames(self, start: Fraction) -> Iterator[tuple[Fraction, Fraction, Any]]:
        """Yield (time, duration, frame), from one that is on screen no later than `start`."""

    def rgb(self, frame: Any) -> Pixels:
        """Convert a frame to [H, W, 3], as a player shows it."""

    def thumbnail(self, frame: Any, side: int) -> Pixels:
        """Squeeze a frame into a small square. It is upright, but its colours may be rough."""


def check_frame_size(width: int, height: int) -> None:
    if width * height > limits.MAX_FRAME_PIXELS:
        raise RejectedError(
            Reason.FRAME_TOO_LARGE,
            f"Its frames are {width}x{height}, past the limit of {limits.MAX_FRAME_PIXELS:,} pixels. Scale it down.",
        )


def check_same_shape(first: tuple[int, int], later: tuple[int, int]) -> None:
    """Refuse a frame, given as width and height, that would have to be stretched to the first one's size."""
    if not 1 / _MOST_STRETCH < (first[0] * later[1]) / (first[1] * later[0]) < _MOST_STRETCH:
        raise RejectedError(
            Reason.SHAPE_CHANGES,
            "Its frames change from {}x{} to {}x{}. Cut it into one file for each shape.".format(*first, *later),
        )


def over_black(rgba: Pixels) -> Pixels:
    """Blend RGBA over black. Transparent pixels often hide leftover colour, which a player does not show."""
    blended: Pixels = ((rgba[..., :3].astype(np.uint16) * rgba[..., 3:] + 127) // 255).astype(np.uint8)
    return blended
