"""Black bars around the picture, which may hold subtitles, logos and timecodes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.media.probe import Crop

_THINNEST = 0.01  # of the frame, for two opposite bars together
_MOST_UNEVEN = 0.02
_LEAST_PICTURE = 0.28  # of a side: an upright 9:16 picture in a 16:9 frame has 0.32
_LEAST_AREA = 0.25
_SAME_PLACE = 2  # pixels
_FULL = 0.8  # a line of the picture has this share of the lit pixels that most of its lines have; text has fewer
_LEAST_STEP = 0.3  # in that share, across an edge of the picture
_LEAST_SHARE_WITH_EDGE = 0.2  # of a video's samples

UNKNOWN = -1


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


def picture_edges(black_bars: Bars, rows: NDArray[Any], columns: NDArray[Any]) -> Bars:
    """Find the straight edges of one frame's picture, past anything that is written in its bars.

    `rows` and `columns` have the share of each line's pixels that are lit. A dark picture may leave an edge `UNKNOWN`.
    """
    return Bars(*map(_edge, black_bars, (rows, rows[::-1], columns, columns[::-1])))


def _edge(black_bar: int, lit: NDArray[Any]) -> int:
    usual = np.partition(lit, len(lit) * 3 // 4)[len(lit) * 3 // 4]
    edge = int(np.argmax(lit >= _FULL * usual))
    outside = lit[max(0, edge - _SAME_PLACE - 1)]
    is_straight = lit[edge] - outside >= _LEAST_STEP * usual
    is_picture = usual >= _LEAST_PICTURE and np.mean(lit[edge : edge + len(lit) // 5] >= usual / 2) > 0.95
    if black_bar <= _THINNEST * len(lit) / 2:
        # What reaches the frame's border is the picture, unless a black line parts it from the rest.
        return edge if is_straight and is_picture and outside < 0.02 else black_bar
    if not is_straight or not is_picture:
        return UNKNOWN
    return black_bar if abs(edge - black_bar) <= _SAME_PLACE else edge


def with_their_text(black_bars: NDArray[Any], edges: NDArray[Any]) -> NDArray[Any]:
    """Widen a video's [N, 4] black bars to the picture's edge, on each side where that stays in one place."""
    bars = black_bars.copy()
    is_lit = black_bars[:, 0] >= 0
    for side, own in enumerate(edges.T):
        seen = own[own != UNKNOWN]
        if not len(seen):
            continue
        usual = int(np.quantile(seen, 0.5, method="lower"))
        if np.sum(abs(seen - usual) <= _SAME_PLACE) >= _LEAST_SHARE_WITH_EDGE * is_lit.sum():
            is_written_in = is_lit & (black_bars[:, side] < usual - _SAME_PLACE)
            bars[is_written_in, side] = np.where(own == UNKNOWN, usual, np.minimum(own, usual))[is_written_in]
    return bars


def _plausible(first: int, second: int, side: int) -> tuple[int, int]:
    if abs(first - second) > _MOST_UNEVEN * side + 1:
        first = second = min(first, second)
    return (first, second) if _THINNEST * side <= first + second <= (1 - _LEAST_PICTURE) * side else (0, 0)
