"""Which windows a clip gives, from its header alone: a row's range and crop, the filters, and the buckets."""

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from fastvideo_core.errors import RequestError
from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.inputs.entry import ClipDetails, Span
from fastvideo_core.inputs.samples.settings import WindowSettings
from fastvideo_core.keys import uniform
from fastvideo_core.media.probe import Correction, Crop, Probe, Window, exact_rate, retimed_count
from fastvideo_core.models.conditions import FIRST_FRAME
from fastvideo_core.models.geometry import Geometry

_ROUNDING = Fraction(1, 1000)  # tables write a frame's time in milliseconds, rounded either way
_OVERSHOOT_SECONDS = 1  # a range may end with the audio
_CUT_WITHIN_SECONDS = 0.5


class Framing:
    """The window settings, completed with the model's defaults and checked against its geometry."""

    def __init__(self, settings: WindowSettings, geometry: Geometry, seed: int) -> None:
        self._settings, self._geometry, self._seed = WindowSettings.extract_from(settings), geometry, seed
        height, width, frames, fps = geometry.native
        self.height, self.width = settings.max_height or height, settings.max_width or width
        self.frames = settings.num_frames or max(settings.frame_buckets, default=frames)
        self.fps = float(settings.train_fps or fps)
        geometry.check_side("--max-height", self.height)
        geometry.check_side("--max-width", self.width)
        for length in settings.frame_buckets:
            geometry.check_frames("One of --frame-buckets", length)
            if length > self.frames:
                raise RequestError(f"The frame bucket {length} is longer than --num-frames {self.frames}. Raise that.")
        geometry.check_frames("--num-frames", self.frames)
        self.lengths = sorted({self.frames, *settings.frame_buckets})
        self.sizes = sorted({size for aspect in settings.aspect_buckets for size in self._sizes_of(aspect)})

    def _sizes_of(self, aspect: str) -> list[tuple[int, int]]:
        if aspect == "auto":
            common = (size for ratio in ("1:1", "4:3", "3:4") for size in self._sizes_of(ratio))
            return [(self.height, self.width), (self.width, self.height), *common]
        across, down = map(int, aspect.split(":"))
        scale, multiple = math.sqrt(self.height * self.width / (across * down)), self._geometry.multiple
        least = max(multiple, self._geometry.least_side)
        height, width = (max(least, round(side * scale / multiple) * multiple) for side in (down, across))
        return [(height, width)]

    def needs_video(self, task: str) -> bool:
        """Say whether the model is always given a row's first frame, so that a still would be its own answer."""
        if task in ("i2v", "flf2v"):
            return not self._geometry.conditions.optional
        return task == "ode_trajectory" and self._geometry.conditions.requires(FIRST_FRAME)

    def size(self, probe: Probe) -> tuple[int, int]:
        """Height and width."""
        return min(self.sizes, key=lambda size: _aspect_factor(probe, *size), default=(self.height, self.width))

    def corrections(self, probe: Probe) -> tuple[str, ...]:
        """Return those that the user has asked for, and that apply to the clip."""
        return (Correction.BT709.value,) if probe.is_untagged_hd and self._settings.untagged_hd == "bt709" else ()

    def windows(self, probe: Probe, clip_id: str, origin: Fraction | int = 0, crop: Crop | None = None) -> list[Window]:
        """`probe` is of the excerpt that begins at `origin` and has that `crop`."""
        settings = self._settings
        if min(probe.width, probe.height) < (settings.min_resolution or 0):
            detail = f"It is {probe.width}x{probe.height}, below --min-resolution {settings.min_resolution}."
            raise RejectedError(Reason.LOW_RESOLUTION, f"{detail} Lower that, or find a larger copy.")
        if probe.is_image:
            return [Window(0, 1, *self.size(probe), self.fps, crop=crop)]
        self._check_aspect(probe)
        self._check_not_too_long(probe)
        available = retimed_count(probe.duration, self.fps)
        frames = self._length(probe, available, clip_id)
        count = min(settings.clips_per_video, available // frames)
        starts = [number * frames for number in range(count)]
        if settings.do_temporal_sample:
            stretch = available // count
            draws = (uniform(self._seed, clip_id, f"window {number}") for number in range(count))
            starts = [number * stretch + int(draw * (stretch - frames + 1)) for number, draw in enumerate(draws)]
        return [
            Window(start, frames, *self.size(probe), self.fps, origin, crop, self.corrections(probe))
            for start in starts
        ]

    def _check_aspect(self, probe: Probe) -> None:
        factor, tolerance = _aspect_factor(probe, self.height, self.width), self._settings.aspect_tolerance
        if not self.sizes and factor > tolerance + 1e-9:
            raise RejectedError(
                Reason.ASPECT,
                f"It is {probe.width}x{probe.height}, a factor of {factor:.2f} from the shape of {self.width}x"
                f"{self.height}, and the limit is {tolerance:g}. "
                "Use --aspect-buckets auto or raise --aspect-tolerance.",
            )

    def _check_not_too_long(self, probe: Probe) -> None:
        if (tolerance := self._settings.video_length_tolerance_range) is None:
            return
        if probe.duration > (limit := tolerance * self._settings.speed_factor * self.frames / self.fps) + 1e-9:
            raise RejectedError(
                Reason.TOO_LONG,
                f"It lasts {probe.duration:.2f} s and the limit is {limit:.2f} s. "
                "Raise --video-length-tolerance-range or leave it out.",
            )

    def _length(self, probe: Probe, available: int, clip_id: str) -> int:
        if fitting := [length for length in self.lengths if length <= available]:
            return fitting[-1]
        if not available:
            raise RejectedError(Reason.TOO_SHORT, "No frame begins within its range. Mend the row.")
        longest = self._geometry.max_valid_frames(available)
        if uniform(self._seed, clip_id, "drop short") >= self._settings.drop_short_ratio:
            return longest
        raise RejectedError(
            Reason.TOO_SHORT,
            f"Its {probe.frames} frames at {probe.fps:.4g} fps give {available} at {self.fps:g} fps, and "
            f"{self.lengths[0]} are needed. The longest length that fits is {longest}: use it as --num-frames or in "
            "--frame-buckets, or keep short clips with --drop-short-ratio 0.",
        )


def _aspect_factor(probe: Probe, height: int, width: int) -> float:
    ratio = (probe.height * width) / (probe.width * height)
    return max(ratio, 1 / ratio)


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


def excerpt_of(probe: Probe, details: ClipDetails, times: Mapping[int, Fraction]) -> Excerpt:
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
    rate, duration = exact_rate(probe.fps), Fraction(probe.duration)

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
