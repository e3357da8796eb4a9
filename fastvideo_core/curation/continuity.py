"""Tells sudden changes within a shot from cuts and wipes, by following the picture across them.

A subtitle, a flash, a lamp or a hand before the lens changes many pixels at once, as a cut does. But after such a
"passing" change, the details of the picture are where they were. This runs during the scan, and only at sudden changes.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fastvideo_core.media.frames import Pixels

_SUDDEN_FACTOR = 2  # times the usual change; a cut takes 3 by default
_MIN_CHANGE = 3  # in 8-bit grey levels
_FLASH_CHANGE = 20
_MAX_CHANGE_SECONDS = 1.5
_MAX_HIDDEN_SECONDS = 0.3
_MIN_WIPE_FRAMES = 4

_BLACK = 8
_SIDE = 96
_ROWS, _COLUMNS = np.indices((_SIDE, _SIDE), np.float32)
_BLOCKS = 8  # along each side
_MIN_DETAIL = 0.5  # in 8-bit grey levels
_MIN_CORRELATION = 0.7
_MAX_SPEED = 4  # pixels a frame
_MAX_SHIFT_IN_WIPE = 12  # pixels; a quick pan moves the picture further

# Fractions of the blocks that have detail, for deciding whether two thumbnails show the same picture.
_NEARLY_ALL = 0.9
_SOME = 0.3
_MAX_REPLACED = 0.4


class _Thumbnail:
    """A frame's grey thumbnail without its bars, and measures of its detail in a grid of blocks."""

    def __init__(self, grey: Pixels) -> None:
        self.levels = cv2.resize(grey, (_SIDE, _SIDE)).astype(np.float32)
        self.detail = cv2.GaussianBlur(self.levels, (0, 0), 0.7) - cv2.GaussianBlur(self.levels, (0, 0), 2)
        self.strength = np.sqrt(_block_means(self.detail**2))  # how much detail each block has
        self.contrast = self.strength / (_block_means(self.levels) + _BLACK)  # that detail, as a share of brightness

    @cached_property
    def pattern(self) -> Any:
        """The detail at one contrast everywhere, so that neither the light nor a bright edge decides a comparison."""
        return self.detail / (cv2.blur(np.abs(self.detail), (7, 7)) + _MIN_DETAIL / 2)


@dataclass
class _SuddenChange:
    """A sudden change of the picture that is still being followed."""

    first_frame: int
    start: float
    before: Pixels
    usual_change: float
    largest_change: float
    last_change: float
    hidden_since: float | None = None  # the second from which the picture has been too washed out or dark to compare
    frames: list[Pixels] = field(default_factory=list)  # since it began


class FrameDifference(NamedTuple):
    """How much a frame differs from the one before."""

    pixels: float = 0
    layout: float = 0
    colours: float = 0


_NOISE_FLOOR = FrameDifference(pixels=0.5, layout=0.02, colours=0.01)  # noise changes a still picture this much


class ContinuityTracker:
    """Receives a video's frames in order, and lists the ranges of frames that are passing changes or wipes."""

    def __init__(self) -> None:
        self.passing: list[slice] = []
        self.wipes: list[slice] = []
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._flow.setFinestScale(1)
        self._flow.setVariationalRefinementIterations(0)
        self._recent = deque([FrameDifference()] * 12, maxlen=12)
        self._unresolved: list[_SuddenChange] = []
        self._previous: Pixels | None = None

    def add_frame(self, number: int, start: float, grey: Pixels, difference: FrameDifference) -> None:
        previous = self._previous
        self._previous = grey
        if previous is None:
            return
        change = difference.pixels
        self._unresolved = [
            event for event in self._unresolved if not self._has_ended(event, number, start, previous, change)
        ]
        if change >= _MIN_CHANGE:
            usual = self._usual_difference()
            measures = zip(difference, usual, _NOISE_FLOOR, strict=True)
            if any(current >= _SUDDEN_FACTOR * (typical + noise) for current, typical, noise in measures):
                event = _SuddenChange(number, start, previous, usual.pixels, largest_change=change, last_change=change)
                self._unresolved.append(event)
        self._recent.append(difference)

    def finish(self, frames: int, end: float) -> None:
        """Resolve any change that was still under way in the video's last frames."""
        if self._previous is not None:
            self.add_frame(frames, end, self._previous, FrameDifference())

    def _usual_difference(self) -> FrameDifference:
        """Return the second largest of the last 3 differences, or of the last 12 if the video repeats its frames."""
        window = list(self._recent)[-3:]
        if sorted(difference.pixels for difference in window)[-2] < _NOISE_FLOOR.pixels:
            window = list(self._recent)
        return FrameDifference(*(sorted(values)[-2] for values in zip(*window, strict=True)))

    def _has_ended(self, event: _SuddenChange, number: int, start: float, previous: Pixels, change: float) -> bool:
        """Follow a change for one more frame. Once the picture is calm, compare it with the picture before."""
        is_calm = change <= 1.5 * event.usual_change + _NOISE_FLOOR.pixels
        is_dying_away = change < 0.9 * event.last_change  # as the glow after a flash does
        event.frames.append(previous)
        event.last_change = change
        event.largest_change = max(event.largest_change, change)
        if start - event.start > _MAX_CHANGE_SECONDS:
            return True
        if not is_calm and change > event.largest_change / 3:
            return False
        if not is_calm and is_dying_away and number > event.first_frame + 1:
            return False
        inside = _inside_bars(np.maximum(event.before, previous))
        before = _Thumbnail(event.before[inside])
        after = _Thumbnail(previous[inside])
        if self._is_same_picture(before, after, number - event.first_frame):
            self.passing.append(slice(event.first_frame, number))
            if event.largest_change >= _FLASH_CHANGE:  # forget this flash, or the next one would seem a usual change
                for back in range(1, min(number - event.first_frame, len(self._recent)) + 1):
                    self._recent[-back] = FrameDifference(pixels=event.usual_change)
            return is_calm or not is_dying_away
        is_hidden = np.median(after.strength) < 0.4 * np.median(before.strength)  # washed out, dark or blurred
        if not is_hidden:
            middle = event.frames[len(event.frames) // 2 - 1][inside]
            if len(event.frames) >= _MIN_WIPE_FRAMES and self._is_wipe(before, _Thumbnail(middle), after):
                self.wipes.append(slice(event.first_frame, number))
            return True
        if event.hidden_since is None:
            event.hidden_since = start
        return start - event.hidden_since > _MAX_HIDDEN_SECONDS

    def _is_same_picture(self, before: _Thumbnail, after: _Thumbnail, frames: int) -> bool:
        """Say whether two thumbnails that are `frames` frames apart show the same picture."""
        has_detail = np.maximum(before.strength, after.strength) >= _MIN_DETAIL
        if min(before.strength.max(), after.strength.max()) < _MIN_DETAIL / 4 or not has_detail.any():
            return False
        is_in_place = _correlated_blocks(before.pattern, after.pattern)
        if is_in_place[has_detail].mean() < _NEARLY_ALL:
            is_in_place |= self._blocks_found_nearby(before, after, _MAX_SPEED * frames)
        share = is_in_place[has_detail].mean()
        if share >= _NEARLY_ALL or share < _SOME:
            return bool(share >= _NEARLY_ALL)
        if frames > 1:  # by then things have moved, which explains the rest
            return True
        # Graphics may stay across a cut. Beside them, one picture then replaces another of similar contrast.
        contrasts = before.contrast, after.contrast
        is_replaced = ~is_in_place & (np.maximum(*contrasts) < 3 * np.minimum(*contrasts))
        return is_replaced[has_detail].mean() < _MAX_REPLACED and not _is_jump_cut(after.levels - before.levels)

    def _is_wipe(self, before: _Thumbnail, middle: _Thumbnail, after: _Thumbnail) -> bool:
        """Say whether the middle frame is made of the two others, side by side."""
        is_old = self._blocks_found_nearby(middle, before, _MAX_SHIFT_IN_WIPE)
        is_new = self._blocks_found_nearby(middle, after, _MAX_SHIFT_IN_WIPE)
        has_detail = middle.strength >= _MIN_DETAIL
        if not has_detail.any():
            return False
        old = (is_old & ~is_new)[has_detail].mean()
        new = (is_new & ~is_old)[has_detail].mean()
        return bool(min(old, new) >= 0.1 and old + new >= 0.5)

    def _blocks_found_nearby(self, before: _Thumbnail, after: _Thumbnail, max_shift: int) -> Any:
        """Say for each block whether its detail is found within this many pixels."""
        images = [(128 + 40 * thumbnail.pattern).clip(0, 255).astype(np.uint8) for thumbnail in (before, after)]
        across, down = cv2.split(self._flow.calc(*images, None))
        followed = cv2.remap(after.pattern, _COLUMNS + across, _ROWS + down, cv2.INTER_LINEAR)
        is_near = _block_means(cv2.magnitude(across, down)) <= max_shift
        return is_near & _correlated_blocks(before.pattern, followed)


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
    """Say whether a change in front of an unchanged background is a subject that is suddenly elsewhere.

    A jump cut makes some pixels lighter and others darker, near the middle, in a region not much wider than it is tall.
    In contrast, lighting changes all pixels one way, a logo keeps to the edge, and text is wide.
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


def _correlated_blocks(first: NDArray[Any], second: NDArray[Any]) -> Any:
    return _block_means(first * second) > _MIN_CORRELATION * np.sqrt(_block_means(first**2) * _block_means(second**2))


def _block_means(values: NDArray[Any]) -> Any:
    return cv2.resize(values, (_BLOCKS, _BLOCKS), interpolation=cv2.INTER_AREA)
