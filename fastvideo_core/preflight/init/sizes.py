"""The part of `fvflow init` that derives sizes, lengths and buckets from the clips' headers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from fastvideo_core.inputs.trainers.buckets import ratio_text
from fastvideo_core.media.probe import Probe, retimed_count
from fastvideo_core.models.geometry import Geometry

_MIN_FRAMES = 17  # to fit the GPUs, videos are shortened down to this length, and then their resolution is lowered
_PLANNED_UPSCALE = 1.25  # the resolution is chosen so that small clips' sides grow by at most this factor
_MAX_UPSCALE = 1.5  # a clip is left out if its sides would grow by more than this factor
_SMALL_CLIPS_DIVISOR = 5  # the smallest fifth of the clips does not lower the size of the rest


@dataclass(frozen=True)
class ClipSize:
    frames: int
    height: int
    width: int


PRACTICE_SIZE = ClipSize(17, 64, 96)  # a tiny model trains on it in minutes on a CPU, and at Wan's size for a day


def candidate_sizes(probes: Sequence[Probe], geometry: Geometry, limit: ClipSize | None) -> Iterator[ClipSize]:
    """Yield ever smaller sizes, from the largest that the videos fill. Photos count only where there is no video.

    No size has a larger area or more frames than `limit`, which defaults to the model's own size.
    """
    height, width, frames, fps = geometry.native
    if limit:
        height, width, frames = limit.height, limit.width, limit.frames
    videos = [probe for probe in probes if not probe.is_image]
    lengths = sorted(retimed_count(probe.duration, fps) for probe in videos) or [1]
    frames = geometry.max_valid_frames(max(1, min(frames, lengths[len(lengths) // 2])))
    aspects = sorted(probe.width / probe.height for probe in videos or probes)
    aspect = aspects[len(aspects) // 2]
    area = min(height * width, _filled_area(probes))
    min_area = geometry.least_side**2 * max(aspect, 1 / aspect)
    while True:
        area = max(area, min_area)
        sides = math.sqrt(area / aspect), math.sqrt(area * aspect)
        size = ClipSize(frames, _round_side(sides[0], geometry), _round_side(sides[1], geometry))
        yield size
        if frames > _MIN_FRAMES:
            frames = max(_MIN_FRAMES, frames - 4 * geometry.temporal)
        elif min(size.height, size.width) < min(height, width) / 2 or area == min_area:
            return
        else:
            area *= 0.7


def _round_side(pixels: float, geometry: Geometry) -> int:
    return max(1, round(pixels / geometry.multiple)) * geometry.multiple


def _filled_area(probes: Sequence[Probe]) -> float:
    """Return the largest area, in pixels, that the median clip has and small clips reach with little upscaling."""
    videos = [probe for probe in probes if not probe.is_image]
    areas = sorted(probe.height * probe.width for probe in videos or probes)
    return min(median(areas), areas[len(areas) // _SMALL_CLIPS_DIVISOR] * _PLANNED_UPSCALE**2)


def find_small_clips(probes: Sequence[Probe], size: ClipSize) -> tuple[list[Probe], int]:
    """Return the clips that `size` would upscale much, and the `min_resolution` that leaves out only such clips."""
    min_area = min(size.height * size.width, _filled_area(probes)) / _MAX_UPSCALE**2
    shortest_kept = min(short_side(probe) for probe in probes if probe.height * probe.width >= min_area)
    small = [probe for probe in probes if short_side(probe) < shortest_kept]
    return small, 1 + max(map(short_side, small), default=0)


def short_side(probe: Probe) -> int:
    return min(probe.height, probe.width)


def extra_aspect_buckets(probes: Sequence[Probe], size: ClipSize, tolerance: float) -> list[str]:
    """List the extra aspect buckets that are needed for every clip to be within a factor of `tolerance` of a bucket."""
    ratios = [size.width / size.height]
    for probe in sorted(probes, key=lambda probe: probe.is_image):  # the videos get their exact shapes
        ratio = probe.width / probe.height
        if all(max(ratio / other, other / ratio) > tolerance for other in ratios):
            ratios.append(ratio)
    return list(dict.fromkeys(map(ratio_text, ratios[1:])))


def short_frame_buckets(probes: Sequence[Probe], frames: int, geometry: Geometry) -> list[int]:
    """Choose frame buckets for the videos shorter than `frames`: their shortest and their median length."""
    counts = [retimed_count(probe.duration, geometry.native_fps) for probe in probes if not probe.is_image]
    short = sorted(geometry.max_valid_frames(count) for count in counts if 0 < count < frames)
    return sorted({short[0], short[len(short) // 2]}) if short else []
