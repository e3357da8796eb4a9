"""Finds the black bars around a video's picture (letterboxing), which may contain subtitles, logos and timecodes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.media.probe import Crop

_MIN_BAR_SHARE = 0.01  # of the frame, for two opposite bars together
_MAX_ASYMMETRY = 0.02
_MIN_PICTURE_SHARE = 0.28  # of a side: an upright 9:16 picture in a 16:9 frame has 0.32
_MIN_AREA_SHARE = 0.25
_EDGE_TOLERANCE = 2  # pixels
_FULL_LINE = 0.8  # a row or column is picture if it has this fraction of a typical one's lit pixels; text has fewer
_MIN_EDGE_STEP = 0.3  # across the picture's edge, the lit pixels rise by this fraction of a typical line's
_MIN_SHARE_WITH_EDGE = 0.2  # of a video's sampled frames

UNKNOWN = -1  # an edge that a frame is too dark to show


class Bars(NamedTuple):
    """How many pixels are black at each edge."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0

    def picture(self, width: int, height: int) -> Crop | None:
        """Return the crop between the bars, or None. Uneven or very wide bars mean a dark scene, and are ignored."""
        top, bottom = _plausible_bars(self.top, self.bottom, height)
        left, right = _plausible_bars(self.left, self.right, width)
        crop = Crop(left, top, width - left - right, height - top - bottom)
        return crop if _MIN_AREA_SHARE <= crop.width * crop.height / (width * height) < 1 else None


def common_bars(measured: NDArray[Any], share: float = 1) -> Bars:
    """Return the widest bars that the fraction `share` of the [N, 4] measurements reach. Dark frames overstate bars."""
    return Bars(*map(int, np.quantile(measured, 1 - share, axis=0, method="lower"))) if len(measured) else Bars()


def find_edge(black_bar: int, lit: NDArray[Any]) -> int:
    """Return the index of the picture's first line. `lit` has each line's share of lit pixels, from the border in."""
    typical = np.partition(lit, len(lit) * 3 // 4)[len(lit) * 3 // 4]  # the 75th percentile
    edge = int(np.argmax(lit >= _FULL_LINE * typical))
    outside = lit[max(0, edge - _EDGE_TOLERANCE - 1)]
    is_straight = lit[edge] - outside >= _MIN_EDGE_STEP * typical
    is_picture = typical >= _MIN_PICTURE_SHARE and np.mean(lit[edge : edge + len(lit) // 5] >= typical / 2) > 0.95
    if black_bar <= _MIN_BAR_SHARE * len(lit) / 2:
        # What reaches the frame's border is the picture, unless a black line separates it from the rest.
        return edge if is_straight and is_picture and outside < 0.02 else black_bar
    if not is_straight or not is_picture:
        return UNKNOWN
    return black_bar if abs(edge - black_bar) <= _EDGE_TOLERANCE else edge


def extend_bars_over_text(black_bars: NDArray[Any], edges: NDArray[Any]) -> NDArray[Any]:
    """Widen a video's [N, 4] black bars to the picture's edge, on each side where the edge stays in one place."""
    bars = black_bars.copy()
    is_lit = black_bars[:, 0] >= 0
    for side, side_edges in enumerate(edges.T):
        visible = side_edges[side_edges != UNKNOWN]
        if not len(visible):
            continue
        median = int(np.quantile(visible, 0.5, method="lower"))
        if np.sum(abs(visible - median) <= _EDGE_TOLERANCE) >= _MIN_SHARE_WITH_EDGE * is_lit.sum():
            has_text = is_lit & (black_bars[:, side] < median - _EDGE_TOLERANCE)
            bars[has_text, side] = np.where(side_edges == UNKNOWN, median, np.minimum(side_edges, median))[has_text]
    return bars


def _plausible_bars(first: int, second: int, side: int) -> tuple[int, int]:
    """Make two opposite bars equal if they differ too much, and drop both if they are too thin or too wide."""
    if abs(first - second) > _MAX_ASYMMETRY * side + 1:
        first = second = min(first, second)
    return (first, second) if _MIN_BAR_SHARE * side <= first + second <= (1 - _MIN_PICTURE_SHARE) * side else (0, 0)
