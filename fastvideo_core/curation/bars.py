"""Black bars around the picture."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.media.probe import Crop

_THINNEST = 0.01  # of the frame, for two opposite bars together
_MOST_UNEVEN = 0.02
_LEAST_PICTURE = 0.28  # of a side: an upright 9:16 picture in a 16:9 frame has 0.32
_LEAST_AREA = 0.25


class Bars(NamedTuple):
    """How many pixels are black at each edge."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0

    def picture(self, width: int, height: int) -> Crop | None:
        """Return what lies between them. A dark scene has uneven bars or leaves too little, and is not cropped."""
        (top, bottom), (left, right) = _plausible(*self[:2], height), _plausible(*self[2:], width)
        crop = Crop(left, top, width - left - right, height - top - bottom)
        return crop if _LEAST_AREA <= crop.width * crop.height / (width * height) < 1 else None


def common_bars(measured: NDArray[Any], share: float = 1) -> Bars:
    """Pool [N, 4] measurements into the bars that this share of them has. Dark frames only ever show wider ones."""
    return Bars(*map(int, np.quantile(measured, 1 - share, axis=0, method="lower"))) if len(measured) else Bars()


def _plausible(first: int, second: int, side: int) -> tuple[int, int]:
    if abs(first - second) > _MOST_UNEVEN * side + 1:
        first = second = min(first, second)
    return (first, second) if _THINNEST * side <= first + second <= (1 - _LEAST_PICTURE) * side else (0, 0)
