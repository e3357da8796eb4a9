"""Finds cuts, fades, dissolves and wipes in the per-frame measurements of a scan, and so the shots between them."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fastvideo_core.curation.scan import BLEND_LAGS

Frames = NDArray[Any]  # of `scan.FRAME`

_MAX_BLANK_PEAK = 60
_MAX_FADE_FRAMES = 150
_FADE_SLOPE = 0.4  # a fade has ended where the level climbs at less than this share of its slope so far
_FADE_DEPTH = 0.4  # a ramp that meets no blank frame is a fade if it comes from under this share of its top
_MAX_BLEND_ERROR = 0.25


def find_shots(frames: Frames, threshold: float) -> list[tuple[int, int]]:
    """Return each shot's first frame and the one after its last, without transitions and blank frames."""
    if not len(frames):
        return []
    cuts = hard_cuts(frames, threshold)
    usable = ~_blank_frames(frames)
    for first, stop in _runs(frames["is_passing"]):
        # Keep the blank frames within a passing change, such as a flash or a hand before the lens.
        usable[first:stop] |= not _is_dip_to_blank(frames[max(0, first - 1) : stop])
    is_passing = _passing_except_fades(frames, usable)
    level = frames["luma"].astype(np.float32) + frames["contrast"]
    for first, stop in _runs(usable, cuts):  # remove any fade from each end of each shot
        for edge, beyond, direction in ((first, first - 1, 1), (stop - 1, stop, -1)):
            meets_blank = 0 <= beyond < len(frames) and not cuts[max(edge, beyond)]
            ramp = np.arange(first, stop)[::direction][:_MAX_FADE_FRAMES]
            usable[ramp[: _fade_length(level[ramp], level[beyond] if meets_blank else None)]] = False
    for first, stop in _runs(usable, cuts):
        usable[first:stop] &= ~_dissolve_frames(frames[first:stop], is_passing[first:stop])
    return _runs(usable & ~frames["is_wipe"], cuts)


def hard_cuts(frames: Frames, threshold: float) -> Any:
    """Mark each frame that begins another picture: its pixels, colours or layout jump, and stay changed."""
    change = frames["change"].astype(np.float32)
    layout_change = 1 - frames["likeness"].astype(np.float32)
    colour_change = frames["colour_change"].astype(np.float32)
    repeats_frames = _usual_level(change, 3) < 0.5  # as animation and screen recordings do

    def jumps(signal: NDArray[Any], noise: float) -> Any:
        usual = np.where(repeats_frames, _usual_level(signal, 12), _usual_level(signal, 3))
        return signal >= threshold * (usual + noise)

    is_other_picture = (layout_change >= 0.15) & (change >= 3)
    cuts = jumps(change, 0.5) & (is_other_picture | (change >= 10))
    cuts |= is_other_picture & (jumps(layout_change, 0.02) | jumps(colour_change, 0.01))

    # Frames on either side of a real cut differ too, unlike those around a single odd frame.
    span = frames["span"][:, BLEND_LAGS.index(2)]
    numbers = np.arange(len(frames))
    change_across = np.minimum(span.take(numbers + 1, mode="clip"), span.take(numbers + 2, mode="clip"))
    blank = _blank_frames(frames)
    peak = frames["peak"].astype(int)
    begins_a_fade = (blank | np.roll(blank, 1)) & (change < 10) & (abs(peak - np.roll(peak, 1)) < _MAX_BLANK_PEAK)
    return cuts & (change_across > change / 3) & ~begins_a_fade & ~frames["is_passing"]


def _is_dip_to_blank(frames: Frames) -> bool:
    """Say whether these frames begin or end blank, or fade evenly to a blank one."""
    blank = _blank_frames(frames)
    contrast = frames["contrast"][: int(np.argmax(blank)) + 1]
    return bool(blank[0] or blank[-1] or (len(contrast) > 3 and (np.diff(contrast) < 0).all()))


def _passing_except_fades(frames: Frames, usable: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Mark the passing changes, except those beside blank frames: part of a fade looks like a lamp turned up."""
    is_passing: NDArray[np.bool_] = frames["is_passing"].copy()
    for first, stop in _runs(is_passing):
        is_passing[first:stop] = usable[max(0, first - 4) : stop + 4].all()
    return is_passing


def _usual_level(signal: NDArray[Any], reach: int) -> Any:
    """Return the second largest value within `reach` of each frame. The largest may be another cut."""
    windows = sliding_window_view(np.pad(signal, reach), 2 * reach + 1)
    return np.partition(np.delete(windows, reach, axis=1), -2, axis=1)[:, -2]


def _blank_frames(frames: Frames) -> Any:
    """Mark black frames, which may have a faint watermark, and white ones."""
    luma = frames["luma"]
    contrast = frames["contrast"]
    return ((luma <= 4) & (frames["peak"] <= _MAX_BLANK_PEAK)) | ((contrast <= 1.5) & ((luma <= 20) | (luma >= 230)))


def _runs(mask: NDArray[np.bool_], cuts: NDArray[np.bool_] | None = None) -> list[tuple[int, int]]:
    """Return the (first, stop) of each run of marked frames. A cut begins a new run."""
    continues = np.concatenate([[False], mask[1:] & mask[:-1], [False]])
    if cuts is not None:
        continues[:-1] &= ~cuts
    firsts = np.flatnonzero(mask & ~continues[:-1])
    stops = np.flatnonzero(mask & ~continues[1:]) + 1
    return list(zip(firsts.tolist(), stops.tolist(), strict=True))


def _fade_length(level: NDArray[Any], blank: float | None) -> int:
    """Count the frames for which the level moves steadily away from the blank frame's, or else from black."""
    distance = np.abs(level - (blank or 0))
    reach = 3
    if len(distance) <= reach:
        return 0 if blank is None else len(distance)
    slope_ahead = (distance[reach:] - distance[:-reach]) / reach
    slope_so_far = (distance[:-reach] - distance[0]) / np.arange(len(distance) - reach).clip(1)
    has_ended = slope_ahead <= _FADE_SLOPE * slope_so_far
    length = int(np.argmax(has_ended)) + 1 if has_ended.any() else len(distance)
    is_fade = blank is not None or distance[0] < _FADE_DEPTH * distance[length - 1]
    return length + 1 if is_fade else 0


def _dissolve_frames(frames: Frames, is_passing: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Mark the dissolves in one shot: stretches whose middle frame is a blend of two different end frames."""
    marked = np.zeros(len(frames), bool)
    luma, contrast = (frames[name].astype(np.float32) for name in ("luma", "contrast"))
    passing_change = np.cumsum(frames["change"] * is_passing, dtype=np.float64)
    for column, lag in enumerate(BLEND_LAGS):
        span, blend_error, likeness = (
            frames[name][2 * lag :, column].astype(np.float32) for name in ("span", "off_blend", "span_likeness")
        )
        is_blend = blend_error <= _MAX_BLEND_ERROR * span
        if not is_blend.any():  # as in most shots
            continue
        before = contrast[: len(span)]
        middle = contrast[lag : lag + len(span)]
        after = contrast[2 * lag :]
        end_variance = (before**2 + after**2) / 2
        blend_variance = (before**2 + after**2 + 2 * likeness * before * after) / 4
        # A mix has less contrast than its ends, which a pan over soft shapes has not.
        loses_contrast = (span >= 20) & (likeness <= 0.6) & (middle**2 <= (end_variance + blend_variance) / 2)
        changes_brightness = (span >= 10 * lag + 20) & (abs(luma[2 * lag :] - luma[: len(span)]) >= span / 2)
        passing = passing_change[2 * lag :] - passing_change[: len(span)]
        is_transition = (loses_contrast & (passing < 0.75 * span)) | (changes_brightness & (passing == 0))
        for first in np.flatnonzero(is_transition & is_blend).tolist():
            marked[first : first + 2 * lag + 1] = True
    for first, stop in _runs(marked):  # unmark the still frames at both ends, which a long lag includes
        change = frames["change"][first:stop].astype(np.float32)
        moving = np.flatnonzero(change >= 0.3 * np.quantile(change, 0.9))
        marked[first : first + moving[0]] = marked[first + moving[-1] + 1 : stop] = False
    return marked
