"""Finding hard cuts, fades, dissolves and wipes in a scan's frames, and so the shots between them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fastvideo_core.curation.scan import LAGS

Frames = NDArray[Any]  # of `scan.FRAME`

_BRIGHTEST_BLANK = 60
_LONGEST_FADE = 150  # frames
_FADE_SLOPE = 0.4  # a fade has ended where the level climbs at less than this share of its slope so far
_FADE_DEPTH = 0.4  # a ramp that meets no blank frame is a fade if it comes from under this share of its top
_MOST_OFF_BLEND = 0.25


def shots(frames: Frames, threshold: float) -> list[tuple[int, int]]:
    """Return each shot's first frame and the one after its last, without transitions and blank frames."""
    if not len(frames):
        return []
    cuts, usable = hard_cuts(frames, threshold), ~_blank(frames)
    for first, stop in list(_runs(frames["is_passing"], np.zeros_like(usable))):
        usable[first:stop] |= not _dips(frames[max(0, first - 1) : stop])  # a flash or a hand may blank some frames
    is_passing = _passing_apart_from_fades(frames, usable)
    level = frames["luma"].astype(np.float32) + frames["contrast"]
    for first, stop in list(_runs(usable, cuts)):
        for edge, beyond, direction in ((first, first - 1, 1), (stop - 1, stop, -1)):
            meets_blank = 0 <= beyond < len(frames) and not cuts[max(edge, beyond)]
            ramp = np.arange(first, stop)[::direction][:_LONGEST_FADE]
            usable[ramp[: _fade_length(level[ramp], level[beyond] if meets_blank else None)]] = False
    for first, stop in list(_runs(usable, cuts)):
        usable[first:stop] &= ~_dissolving(frames[first:stop], is_passing[first:stop])
    return list(_runs(usable & ~frames["is_wipe"], cuts))


def hard_cuts(frames: Frames, threshold: float) -> NDArray[np.bool_]:
    """Mark each frame that begins another picture: its pixels, colours or layout jump, and that does not pass."""
    change, unlikeness = frames["change"].astype(np.float32), 1 - frames["likeness"].astype(np.float32)
    is_held = _usual(change, 3) < 0.5  # as in animation and screen recordings, which repeat their frames

    def jumps(signal: NDArray[Any], floor: float) -> Any:
        return signal >= threshold * (np.where(is_held, _usual(signal, 12), _usual(signal, 3)) + floor)

    is_other = (unlikeness >= 0.15) & (change >= 3)
    cuts = (jumps(change, 0.5) & (is_other | (change >= 10))) | is_other & (
        jumps(unlikeness, 0.02) | jumps(frames["colour_change"].astype(np.float32), 0.01)
    )
    across = frames["span"][np.minimum(np.arange(len(frames)) + 2, len(frames) - 1), LAGS.index(2)]
    earlier = frames["span"][np.minimum(np.arange(len(frames)) + 1, len(frames) - 1), LAGS.index(2)]
    blank, peak = _blank(frames), frames["peak"].astype(int)
    begins_a_fade = (blank | np.roll(blank, 1)) & (change < 10) & (abs(peak - np.roll(peak, 1)) < _BRIGHTEST_BLANK)
    marked: NDArray[np.bool_] = cuts & (np.minimum(across, earlier) > change / 3) & ~begins_a_fade
    is_passing: NDArray[np.bool_] = frames["is_passing"]
    return marked & ~is_passing


def _dips(frames: Frames) -> bool:
    """Say whether these frames begin or end blank, or fade evenly to a blank one."""
    blank = _blank(frames)
    contrast = frames["contrast"][: int(np.argmax(blank)) + 1]
    return bool(blank[0] or blank[-1] or (len(contrast) > 3 and (np.diff(contrast) < 0).all()))


def _passing_apart_from_fades(frames: Frames, usable: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Part of a fade looks like a light that is turned up. It is told by the blank frames beside it."""
    is_passing: NDArray[np.bool_] = frames["is_passing"].copy()
    for first, stop in list(_runs(is_passing, np.zeros_like(is_passing))):
        is_passing[first:stop] = usable[max(0, first - 4) : stop + 4].all()
    return is_passing


def _usual(signal: NDArray[Any], reach: int) -> Any:
    """Return the second largest of each frame's neighbours, so that one other cut among them hides nothing."""
    windows = sliding_window_view(np.pad(signal, reach), 2 * reach + 1)
    return np.partition(np.delete(windows, reach, axis=1), -2, axis=1)[:, -2]


def _blank(frames: Frames) -> Any:
    """Mark black frames, which may have a faint watermark, and white ones."""
    luma, contrast = frames["luma"], frames["contrast"]
    return ((luma <= 4) & (frames["peak"] <= _BRIGHTEST_BLANK)) | ((contrast <= 1.5) & ((luma <= 20) | (luma >= 230)))


def _runs(usable: NDArray[np.bool_], cuts: NDArray[np.bool_]) -> Iterator[tuple[int, int]]:
    goes_on = np.concatenate([[False], usable[1:] & usable[:-1] & ~cuts[1:], [False]])
    firsts, lasts = np.flatnonzero(usable & ~goes_on[:-1]), np.flatnonzero(usable & ~goes_on[1:])
    return zip(firsts.tolist(), (lasts + 1).tolist(), strict=True)


def _fade_length(level: NDArray[Any], blank: float | None) -> int:
    """Count the frames for which the level moves steadily away from the blank frame's, or else from black."""
    away, reach = np.abs(level - (blank or 0)), 3
    if len(away) <= reach:
        return 0 if blank is None else len(away)
    ahead = (away[reach:] - away[:-reach]) / reach
    so_far = (away[:-reach] - away[0]) / np.arange(len(away) - reach).clip(1)
    has_ended = ahead <= _FADE_SLOPE * so_far
    length = int(np.argmax(has_ended)) + 1 if has_ended.any() else len(away)
    is_fade = blank is not None or away[0] < _FADE_DEPTH * away[length - 1]
    return length + 1 if is_fade else 0


def _dissolving(frames: Frames, is_passing: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Mark the stretches of one shot whose middle is a mix of their ends, though those are different pictures."""
    marked = np.zeros(len(frames), bool)
    luma, contrast = (frames[name].astype(np.float32) for name in ("luma", "contrast"))
    passing_change = np.cumsum(frames["change"] * is_passing, dtype=np.float64)
    for at, lag in enumerate(LAGS):
        span, off, likeness = (
            frames[name][2 * lag :, at].astype(np.float32) for name in ("span", "off_blend", "span_likeness")
        )
        before, middle, after = contrast[: len(span)], contrast[lag : lag + len(span)], contrast[2 * lag :]
        ends, mixed = (before**2 + after**2) / 2, (before**2 + after**2 + 2 * likeness * before * after) / 4
        # A mix has less contrast than its ends, which a pan over soft shapes has not.
        pales = (span >= 20) & (likeness <= 0.6) & (middle**2 <= (ends + mixed) / 2)
        flares = (span >= 10 * lag + 20) & (abs(luma[2 * lag :] - luma[: len(span)]) >= span / 2)
        passing = passing_change[2 * lag :] - passing_change[: len(span)]
        is_transition = (pales & (passing < 0.75 * span)) | (flares & (passing == 0))
        for first in np.flatnonzero(is_transition & (off <= _MOST_OFF_BLEND * span)).tolist():
            marked[first : first + 2 * lag + 1] = True
    for first, stop in list(_runs(marked, np.zeros_like(marked))):  # a long lag reaches into the stillness around
        change = frames["change"][first:stop].astype(np.float32)
        moving = np.flatnonzero(change >= 0.3 * np.quantile(change, 0.9))
        marked[first : first + moving[0]] = marked[first + moving[-1] + 1 : stop] = False
    return marked
