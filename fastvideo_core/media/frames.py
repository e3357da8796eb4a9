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


class FrameReader(Protocol):
    """An open clip, from which frames can be read by time."""

    def probe(self) -> Probe: ...

    def frames(self, start: Fraction) -> Iterator[tuple[Fraction, Fraction, Any]]:
        """Yield (time, duration, frame), from one that is on screen no later than `start`."""

    def rgb(self, frame: Any) -> Pixels:
        """Convert a frame to [H, W, 3], as a player shows it."""


def check_frame_size(width: int, height: int) -> None:
    if width * height > limits.MAX_FRAME_PIXELS:
        raise RejectedError(
            Reason.FRAME_TOO_LARGE,
            f"Its frames are {width}x{height}, past the limit of {limits.MAX_FRAME_PIXELS:,} pixels. Scale it down.",
        )


def over_black(rgba: Pixels) -> Pixels:
    """Blend RGBA over black. Transparent pixels often hide leftover colour, which a player does not show."""
    blended: Pixels = ((rgba[..., :3].astype(np.uint16) * rgba[..., 3:] + 127) // 255).astype(np.uint8)
    return blended
