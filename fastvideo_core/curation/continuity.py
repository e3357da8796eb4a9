"""Following the picture across sudden changes, to tell those that pass within a shot from cuts and wipes.

A subtitle, a flash, a lamp or a hand before the lens changes many pixels at once, as a cut does. But when the change
is over, the details of the picture are where they were. This runs during the scan, and only at such changes.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fastvideo_core.media.frames import Pixels

_SUDDEN = 2  # times the usual change; a cut takes 3 by default
_LEAST_CHANGE = 3  # in levels
_FLASH = 20
_LONGEST_SECONDS = 1.5
_LONGEST_HIDDEN_SECONDS = 0.3
_SHORTEST_WIPE = 4  # frames

_BLACK = 8
_SIDE = 96
_ROWS, _COLUMNS = np.indices((_SIDE, _SIDE), np.float32)
_BLOCKS = 8  # along each side
_LEAST_DETAIL = 0.5  # in levels
_LEAST_CORRELATION = 0.7
_FASTEST = 4  # pixels a frame
_FARTHEST_IN_A_WIPE = 12  # pixels; a quick pan moves the picture further

# Shares of the blocks that have detail.
_NEARLY_ALL = 0.9
_SOME = 0.3
_MOST_REPLACED = 0.4


class _Picture:
    """A frame's grey thumbnail, without its bars."""

    def __init__(self, grey: Pixels) -> None:
        self._grey = grey

    @cached_property
    def levels(self) -> Any:
        return cv2.resize(self._grey, (_SIDE, _SIDE)).astype(np.float32)

    @cached_property
    def detail(self) -> Any:
        return cv2.GaussianBlur(self.levels, (0, 0), 0.7) - cv2.GaussianBlur(self.levels, (0, 0), 2)

    @cached_property
    def strength(self) -> Any:
        """How much detail each block has."""
        return np.sqrt(_block_means(self.detail**2))

    @cached_property
    def contrast(self) -> Any:
        """Each block's detail as a share of its brightness."""
        return self.strength / (_block_means(self.levels) + _BLACK)

    @cached_property
    def pattern(self) -> Any:
        """The detail at one contrast everywhere, so that neither the light nor a bright edge decides a comparison."""
        return self.detail / (cv2.blur(np.abs(self.detail), (7, 7)) + _LEAST_DETAIL / 2)

    def hides(self, other: "_Picture") -> bool:
        """Say whether this one is too washed out, dark or blurred to show the other."""
        return bool(np.median(self.strength) < 0.4 * np.median(other.strength))


@dataclass
class _Disturbance:
    """A sudden change, which is not known to be over."""

    first_frame: int
    start: float
    before: Pixels
    usual_change: float
    largest_change: float
    last_change: float
    hidden_since: float | None = None
    frames: list[Pixels] = field(default_factory=list)  # since it began


class Changes(NamedTuple):
    """How much a frame differs from the one before."""

    pixels: float = 0
    layout: float = 0
    colours: float = 0


_FLOORS = Changes(pixels=0.5, layout=0.02, colours=0.01)  # noise changes a still picture this much


class Continuity:
    """Takes a video's frames in turn, and lists the ranges of frames that are passing changes or wipes."""

    def __init__(self) -> None:
        self.passing: list[slice] = []
        self.wipes: list[slice] = []
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._flow.setFinestScale(1)
        self._flow.setVariationalRefinementIterations(0)
        self._recent = deque([Changes()] * 12, maxlen=12)
        self._open: list[_Disturbance] = []
        self._previous: Pixels | None = None

    def take(self, number: int, start: float, grey: Pixels, changes: Changes) -> None:
        previous = self._previous
        self._previous = grey
        if previous is None:
            return
        self._open = [each for each in self._open if not self._has_ended(each, number, start, previous, changes.pixels)]
        if changes.pixels >= _LEAST_CHANGE:
            usual = self._usual()
            if any(own >= _SUDDEN * (other + floor) for own, other, floor in zip(changes, usual, _FLOORS, strict=True)):
                self._open.append(_Disturbance(number, start, previous, usual.pixels, changes.pixels, changes.pixels))
        self._recent.append(changes)

    def finish(self, frames: int, end: float) -> None:
        """Judge a change in the last frames."""
        if self._previous is not None:
            self.take(frames, end, self._previous, Changes())

    def _usual(self) -> Changes:
        """Return the second largest of the last changes. It looks further back where frames are repeated."""
        recent = list(self._recent)
        is_held = sorted(each.pixels for each in recent[-3:])[-2] < _FLOORS.pixels
        return Changes(*(sorted(each)[-2] for each in zip(*(recent if is_held else recent[-3:]), strict=True)))

    def _has_ended(self, disturbance: _Disturbance, number: int, start: float, previous: Pixels, change: float) -> bool:
        """Once the picture is calm again, compare it with that before the change."""
        is_calm = change <= 1.5 * disturbance.usual_change + _FLOORS.pixels
        is_dying_away = change < 0.9 * disturbance.last_change  # as the glow after a flash does
        disturbance.frames.append(previous)
        disturbance.last_change = change
        disturbance.largest_change = max(disturbance.largest_change, change)
        if start - disturbance.start > _LONGEST_SECONDS:
            return True
        if not is_calm and change > disturbance.largest_change / 3:
            return False
        if not is_calm and is_dying_away and number > disturbance.first_frame + 1:
            return False
        inside = _inside_bars(np.maximum(disturbance.before, previous))
        before = _Picture(disturbance.before[inside])
        after = _Picture(previous[inside])
        if self._is_same_picture(before, after, number - disturbance.first_frame):
            self._pass(disturbance, number)
            return is_calm or not is_dying_away
        if not after.hides(before):
            middle = _Picture(disturbance.frames[len(disturbance.frames) // 2 - 1][inside])
            if len(disturbance.frames) >= _SHORTEST_WIPE and self._is_wipe(before, middle, after):
                self.wipes.append(slice(disturbance.first_frame, number))
            return True
        if disturbance.hidden_since is None:
            disturbance.hidden_since = start
        return start - disturbance.hidden_since > _LONGEST_HIDDEN_SECONDS

    def _pass(self, disturbance: _Disturbance, number: int) -> None:
        self.passing.append(slice(disturbance.first_frame, number))
        if disturbance.largest_change >= _FLASH:  # or the next flash would seem usual
            for back in range(1, min(number - disturbance.first_frame, len(self._recent)) + 1):
                self._recent[-back] = Changes(pixels=disturbance.usual_change)

    def _is_same_picture(self, before: _Picture, after: _Picture, frames: int) -> bool:
        """`frames` is how far apart they are."""
        has_detail = np.maximum(before.strength, after.strength) >= _LEAST_DETAIL
        if min(before.strength.max(), after.strength.max()) < _LEAST_DETAIL / 4 or not has_detail.any():
            return False
        is_in_place = _are_alike(before.pattern, after.pattern)
        if is_in_place[has_detail].mean() < _NEARLY_ALL:
            is_in_place |= self._has_moved_a_little(before, after, _FASTEST * frames)
        share = is_in_place[has_detail].mean()
        if share >= _NEARLY_ALL or share < _SOME:
            return bool(share >= _NEARLY_ALL)
        if frames > 1:  # by then things have moved, which explains the rest
            return True
        # Graphics may stay across a cut. Beside them, one picture then replaces another of similar contrast.
        contrasts = before.contrast, after.contrast
        is_replaced = ~is_in_place & (np.maximum(*contrasts) < 3 * np.minimum(*contrasts))
        return is_replaced[has_detail].mean() < _MOST_REPLACED and not _is_jump_cut(after.levels - before.levels)

    def _is_wipe(self, before: _Picture, middle: _Picture, after: _Picture) -> bool:
        """Say whether the middle frame is made of the two others, side by side."""
        is_old = self._has_moved_a_little(middle, before, _FARTHEST_IN_A_WIPE)
        is_new = self._has_moved_a_little(middle, after, _FARTHEST_IN_A_WIPE)
        has_detail = middle.strength >= _LEAST_DETAIL
        if not has_detail.any():
            return False
        old = (is_old & ~is_new)[has_detail].mean()
        new = (is_new & ~is_old)[has_detail].mean()
        return bool(min(old, new) >= 0.1 and old + new >= 0.5)

    def _has_moved_a_little(self, before: _Picture, after: _Picture, farthest: int) -> Any:
        """Say for each block whether its detail is found within this many pixels."""
        flow = self._flow.calc(_as_bytes(before.pattern), _as_bytes(after.pattern), None)
        across, down = cv2.split(flow)
        followed = cv2.remap(after.pattern, _COLUMNS + across, _ROWS + down, cv2.INTER_LINEAR)
        is_near = _block_means(cv2.magnitude(across, down)) <= farthest
        return is_near & _are_alike(before.pattern, followed)


def _inside_bars(grey: Pixels) -> tuple[slice, slice]:
    """Leave out the outer lines that are mostly black. Bars and the text in them stay in place across a cut too."""
    lit = grey > _BLACK
    inside = []
    for counts in (lit.sum(axis=1), lit.sum(axis=0)):
        full = np.flatnonzero(counts >= 0.7 * np.sort(counts)[len(counts) * 3 // 4])
        is_large = full[-1] - full[0] >= len(counts) // 4
        inside.append(slice(full[0] + 1, full[-1]) if is_large else slice(None))
    return inside[0], inside[1]


def _is_jump_cut(difference: NDArray[Any]) -> bool:
    """Say whether a change before the same background is a subject that is suddenly elsewhere.

    That makes some pixels lighter and others darker, near the middle, and is no wider than it is tall. Light changes
    them one way, a logo keeps to the edge, and text is wide.
    """
    energy = difference**2
    total = energy.sum() + 1
    lighter = energy[difference > 0].sum() / total
    middle = slice(_SIDE // 4, -_SIDE // 4)
    height = _extent(energy.sum(axis=1))
    width = _extent(energy.sum(axis=0))
    return bool(0.15 < lighter < 0.85 and energy[middle].sum() > total / 4 and width < 1.5 * height)


def _extent(energy: NDArray[Any]) -> int:
    """Count the lines that hold nine tenths of the energy."""
    sums = np.sort(energy)[::-1].cumsum()
    return int(np.searchsorted(sums, 0.9 * sums[-1])) + 1


def _are_alike(first: NDArray[Any], second: NDArray[Any]) -> Any:
    """Say for each block whether two patterns are correlated."""
    return _block_means(first * second) > _LEAST_CORRELATION * np.sqrt(_block_means(first**2) * _block_means(second**2))


def _block_means(values: NDArray[Any]) -> Any:
    return cv2.resize(values, (_BLOCKS, _BLOCKS), interpolation=cv2.INTER_AREA)


def _as_bytes(pattern: NDArray[Any]) -> Any:
    return (128 + 40 * pattern).clip(0, 255).astype(np.uint8)
