"""The part of a clip that a row names by a range and a crop, as if it had been cut into a file of its own."""

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.inputs.entry import Details, Span
from fastvideo_core.media.probe import Crop, Probe
from fastvideo_core.media.timing import exact

_ROUNDING = Fraction(1, 1000)  # tables write a frame's time in milliseconds, rounded either way
_OVERSHOOT_SECONDS = 1  # a range may end with the audio
_CUT_WITHIN_SECONDS = 0.5


class Excerpt(NamedTuple):
    """What is read of a clip. It has no `span` or `crop` where the row's would leave all of it."""

    probe: Probe  # with the excerpt's own size and length
    span: Span | None = None
    origin: Fraction | int = 0
    crop: Crop | None = None
    is_cut_already: bool = False


def at_rate(probe: Probe, file: File, fps: float) -> Probe:
    """Give a folder of frames the rate at which each picture makes one output frame."""
    return replace(probe, duration=probe.frames / fps, fps=fps) if file.pictures else probe


def frames_to_time(probe: Probe, span: Span | None) -> list[int]:
    """List the frame numbers whose times only the file itself can tell."""
    if not span or not span.in_frames or probe.is_steady:
        return []
    return [int(number) for number in (span.start, span.end) if number is not None]


def excerpt_of(probe: Probe, details: Details, times: Mapping[int, Fraction]) -> Excerpt:
    """`times` has those of `frames_to_time` that the video has."""
    excerpt = Excerpt(probe)
    if details.span and not probe.is_image:
        excerpt = _in_time(probe, details.span, times)
    if (crop := details.crop) is None or crop[2:] == (probe.width, probe.height):
        return excerpt
    if min(crop) < 0 or min(crop[2:]) < 1 or crop.x + crop.width > probe.width or crop.y + crop.height > probe.height:
        raise RejectedError(
            Reason.BAD_CROP,
            f"Its crop of {crop.width}x{crop.height} at x {crop.x}, y {crop.y} does not lie within its {probe.width}x"
            f"{probe.height}. Mend the row, or give the order of its numbers with --crops, or --crops ignore.",
        )
    return excerpt._replace(probe=replace(excerpt.probe, width=crop.width, height=crop.height), crop=crop)


def _in_time(probe: Probe, span: Span, times: Mapping[int, Fraction]) -> Excerpt:
    rate, duration = exact(probe.fps), Fraction(probe.duration)

    def second(value: Fraction) -> Fraction:
        """Return when the first frame at or after the value begins."""
        if span.in_frames:
            return times.get(int(value), value / rate)
        if probe.is_steady is False:  # no frame's time is known, so take the one on screen
            return value and value + _ROUNDING
        return math.ceil((value - _ROUNDING) * rate) / rate

    start, end = second(span.start), duration if span.end is None else second(span.end)
    if probe.is_steady is False and not span.in_frames and span.end is not None:
        end = span.end - _ROUNDING
    if span.end is not None and span.end <= span.start:
        raise RejectedError(Reason.BAD_RANGE, f"Its range, {span}, does not end after its start. Mend the row.")
    if end > duration + 2 / rate and start and abs(end - start - duration) <= _CUT_WITHIN_SECONDS:
        return Excerpt(probe, is_cut_already=True)
    if start >= duration - _ROUNDING or end > duration + _OVERSHOOT_SECONDS:
        raise RejectedError(
            Reason.BAD_RANGE,
            f"Its range, {span}, lies past its {probe.duration:.2f} s ({probe.frames} frames). If the numbers mean "
            "something else, give --ranges frames, seconds or milliseconds; for clips that are cut already, "
            "--ranges ignore.",
        )
    if not start and end >= duration - 2 * _ROUNDING:
        return Excerpt(probe)
    length = max(Fraction(0), min(end, duration) - start)
    return Excerpt(replace(probe, duration=float(length), frames=round(length * rate)), span, start)
