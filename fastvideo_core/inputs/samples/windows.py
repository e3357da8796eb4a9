"""Decides from a clip's header which windows it gives. A window is the run of frames that makes one sample.

A table row's range and crop are applied first, then the filters on size and length, then the buckets.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from fastvideo_core.errors import RequestError
from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.inputs.entry import ClipDetails, Span
from fastvideo_core.inputs.samples.folder_settings import parse_resolution
from fastvideo_core.inputs.samples.settings import WindowSettings
from fastvideo_core.keys import uniform
from fastvideo_core.media.probe import Correction, Crop, Probe, Window, exact_rate, retimed_count
from fastvideo_core.models.conditions import FIRST_FRAME
from fastvideo_core.models.geometry import Geometry

COMMON_SHAPES = ((1, 1), (4, 3), (3, 2), (16, 9), (2, 1), (21, 9))  # as width and height. Each may also be upright

_ROUNDING = Fraction(1, 1000)  # tables write a frame's time in milliseconds, rounded either way
_OVERSHOOT_SECONDS = 1  # a range may end with the audio, which can be longer than the video
_ALREADY_CUT_TOLERANCE_SECONDS = 0.5


class Framing:
    """Cuts clips into windows. The settings are completed with the model's defaults, and checked.

    Of several `resolutions`, only the first applies. `Treatments` has a framing for each.
    """

    def __init__(self, settings: WindowSettings, geometry: Geometry, seed: int) -> None:
        self._settings = WindowSettings.extract_from(settings)
        geometry = geometry.with_control_downscale(settings.control_downscale)
        self.geometry = geometry
        self._seed = seed
        height, width, frames, fps = geometry.native
        self.height = settings.max_height or height
        self.width = settings.max_width or width
        aspects = settings.aspect_buckets
        if settings.resolutions:
            self._set_resolution(settings.resolutions[0])
            if settings.resolutions[0].isdigit() and not aspects:
                aspects = tuple(f"{x}:{y}" for shape in COMMON_SHAPES for x, y in (shape, shape[::-1]))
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
        self.sizes = sorted({size for aspect in aspects for size in self._sizes_of(aspect)})

    def _set_resolution(self, resolution: str) -> None:
        self.width, self.height = parse_resolution(resolution)
        if resolution.isdigit():  # an area, which need not be met exactly
            self.width = self.height = self.geometry.scaled_side(self.width, 1)
        self.geometry.check_side(f"The width of the resolution {resolution}", self.width)
        self.geometry.check_side(f"The height of the resolution {resolution}", self.height)

    def _sizes_of(self, aspect: str) -> list[tuple[int, int]]:
        """Return the (height, width) of each bucket that one value of --aspect-buckets stands for."""
        if aspect == "auto":
            common = (size for ratio in ("1:1", "4:3", "3:4") for size in self._sizes_of(ratio))
            return [(self.height, self.width), (self.width, self.height), *common]
        ratio_width, ratio_height = map(int, aspect.split(":"))
        scale = math.sqrt(self.height * self.width / (ratio_width * ratio_height))
        return [(self.geometry.scaled_side(ratio_height, scale), self.geometry.scaled_side(ratio_width, scale))]

    def needs_video(self, task: str) -> bool:
        """Tell whether this task always gives the model a row's first frame, so that a still would teach it nothing."""
        if task in ("i2v", "flf2v"):
            return not self.geometry.conditions.optional
        return task == "ode_trajectory" and self.geometry.conditions.requires(FIRST_FRAME)

    def size(self, probe: Probe) -> tuple[int, int]:
        """Return the height and width of the bucket whose shape is nearest to the clip's."""
        default = self.height, self.width
        height, width = min(self.sizes, key=lambda size: _aspect_factor(probe, *size), default=default)
        if self._settings.bucket_no_upscale and probe.height * probe.width < height * width:
            return self.geometry.side_within(probe.height), self.geometry.side_within(probe.width)
        return height, width

    def corrections(self, probe: Probe) -> tuple[str, ...]:
        """Return the colour corrections that the user asked for and that apply to the clip."""
        return (Correction.BT709.value,) if probe.is_untagged_hd and self._settings.untagged_hd == "bt709" else ()

    def windows(self, probe: Probe, clip_id: str, origin: Fraction | int = 0, crop: Crop | None = None) -> list[Window]:
        """Return a clip's windows, or raise `RejectedError`. `probe`, `origin` and `crop` come from a `ClipRegion`."""
        settings = self._settings
        if min(probe.width, probe.height) < (settings.min_resolution or 0):
            detail = f"It is {probe.width}x{probe.height}, below --min-resolution {settings.min_resolution}."
            raise RejectedError(Reason.LOW_RESOLUTION, f"{detail} Lower that, or find a larger copy.")
        if probe.is_image:
            height, width = self.size(probe)
            return [Window(start=0, frames=1, height=height, width=width, fps=self.fps, crop=crop)]
        self._check_shape_and_length(probe)
        available = retimed_count(probe.duration, self.fps)
        lengths = [self._window_length(probe, available, clip_id)]
        if settings.all_frame_buckets:
            lengths += [length for length in reversed(self.lengths) if length < lengths[0]]
        size = self.size(probe)
        return [
            Window(start, frames, *size, self.fps, origin, crop, self.corrections(probe))
            for frames in lengths
            for start in self._starts(frames, available, clip_id)
        ]

    def _starts(self, frames: int, available: int, clip_id: str) -> list[int]:
        """Return the first frame of each window of this length."""
        settings = self._settings
        count = min(settings.clips_per_video, available // frames)
        starts = [number * frames for number in range(count)]
        if settings.do_temporal_sample:  # divide the clip evenly, and put one window at a random place in each part
            stride = available // count
            draws = (uniform(self._seed, clip_id, f"window {number}") for number in range(count))
            starts = [number * stride + int(draw * (stride - frames + 1)) for number, draw in enumerate(draws)]
        return starts

    def _check_shape_and_length(self, probe: Probe) -> None:
        factor = _aspect_factor(probe, self.height, self.width)
        tolerance = self._settings.aspect_tolerance
        if not self.sizes and factor > tolerance + 1e-9:
            raise RejectedError(
                Reason.ASPECT,
                f"It is {probe.width}x{probe.height}, a factor of {factor:.2f} from the shape of {self.width}x"
                f"{self.height}, and the limit is {tolerance:g}. "
                "Use --aspect-buckets auto or raise --aspect-tolerance.",
            )
        length_tolerance = self._settings.video_length_tolerance_range or math.inf
        limit = length_tolerance * self._settings.speed_factor * self.frames / self.fps
        if probe.duration > limit + 1e-9:
            raise RejectedError(
                Reason.TOO_LONG,
                f"It lasts {probe.duration:.2f} s and the limit is {limit:.2f} s. "
                "Raise --video-length-tolerance-range or leave it out.",
            )

    def _window_length(self, probe: Probe, available: int, clip_id: str) -> int:
        """Return the longest length that `available` output frames fill. If none fits, --drop-short-ratio decides."""
        if fitting := [length for length in self.lengths if length <= available]:
            return fitting[-1]
        if not available:
            raise RejectedError(Reason.TOO_SHORT, "No frame begins within its range. Fix the row.")
        longest = self.geometry.max_valid_frames(available)
        if uniform(self._seed, clip_id, "drop short") >= self._settings.drop_short_ratio:
            return longest
        raise RejectedError(
            Reason.TOO_SHORT,
            f"Its {probe.frames} frames at {probe.fps:.4g} fps give {available} at {self.fps:g} fps, and "
            f"{self.lengths[0]} are needed. The longest length that fits is {longest}: use it as --num-frames or in "
            "--frame-buckets, or keep short clips with --drop-short-ratio 0.",
        )


def _aspect_factor(probe: Probe, height: int, width: int) -> float:
    """Return the factor, at least 1, by which the clip's aspect ratio differs from that of this size."""
    ratio = (probe.height * width) / (probe.width * height)
    return max(ratio, 1 / ratio)


class ClipRegion(NamedTuple):
    """The range and crop of a clip that are read. `span` and `crop` are None where they would cover the whole clip."""

    probe: Probe  # with the region's own size and length
    span: Span | None = None
    origin: Fraction | int = 0  # when the region begins, in seconds
    crop: Crop | None = None
    is_cut_already: bool = False  # the range refers to a longer video that this clip was cut from


def with_frame_folder_rate(probe: Probe, file: File, fps: float) -> Probe:
    """For a folder of frames, set the probe's rate to `fps`, so that each image makes one output frame."""
    return replace(probe, duration=probe.frames / fps, fps=fps) if file.pictures else probe


def numbered_frames(span: Span | None, probe: Probe) -> list[int]:
    """List the frames whose times `clip_region` needs. At a variable rate, only the file knows when they begin."""
    if not span or not span.in_frames or probe.is_steady:
        return []
    return [int(number) for number in (span.start, span.end) if number is not None]


def clip_region(probe: Probe, details: ClipDetails, times: Mapping[int, Fraction]) -> ClipRegion:
    """Apply a row's range and crop to a clip. `times` has frames' start times, for a video of variable frame rate."""
    region = _time_region(probe, details.span, times) if details.span and not probe.is_image else ClipRegion(probe)
    crop = details.crop
    if crop is None or (crop.width, crop.height) == (probe.width, probe.height):
        return region
    if min(crop) < 0 or min(crop[2:]) < 1 or crop.x + crop.width > probe.width or crop.y + crop.height > probe.height:
        raise RejectedError(
            Reason.BAD_CROP,
            f"Its crop of {crop.width}x{crop.height} at x {crop.x}, y {crop.y} does not lie within its {probe.width}x"
            f"{probe.height}. Fix the row, or give the order of its numbers with --crops, or --crops ignore.",
        )
    return region._replace(probe=replace(region.probe, width=crop.width, height=crop.height), crop=crop)


def _time_region(probe: Probe, span: Span, times: Mapping[int, Fraction]) -> ClipRegion:
    rate = exact_rate(probe.fps)
    duration = Fraction(probe.duration)

    def frame_start(value: Fraction) -> Fraction:
        """Return when the first frame at or after the value begins."""
        if span.in_frames:
            return times.get(int(value), value / rate)
        if probe.is_steady is False:  # no frame's time is known, so take the one on screen
            return value + _ROUNDING if value else value
        return math.ceil((value - _ROUNDING) * rate) / rate

    start = frame_start(span.start)
    end = duration if span.end is None else frame_start(span.end)
    if probe.is_steady is False and not span.in_frames and span.end is not None:
        end = span.end - _ROUNDING
    if span.end is not None and span.end <= span.start:
        raise RejectedError(Reason.BAD_RANGE, f"Its range, {span}, does not end after its start. Fix the row.")
    # A range that ends past the clip, but is as long as the clip, describes where the clip was cut from.
    if end > duration + 2 / rate and start and abs(end - start - duration) <= _ALREADY_CUT_TOLERANCE_SECONDS:
        return ClipRegion(probe, is_cut_already=True)
    if start >= duration - _ROUNDING or end > duration + _OVERSHOOT_SECONDS:
        raise RejectedError(
            Reason.BAD_RANGE,
            f"Its range, {span}, lies past its {probe.duration:.2f} s ({probe.frames} frames). If the numbers mean "
            "something else, give --ranges frames, seconds or milliseconds; for clips that are cut already, "
            "--ranges ignore.",
        )
    if not start and end >= duration - 2 * _ROUNDING:  # the range covers the whole clip
        return ClipRegion(probe)
    length = max(Fraction(0), min(end, duration) - start)
    return ClipRegion(replace(probe, duration=float(length), frames=round(length * rate)), span, start)
