"""Choosing the size, length and buckets that suit some clips."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from fastvideo_core.inputs.trainer_settings import ratio_text
from fastvideo_core.media.probe import Probe
from fastvideo_core.media.timing import retimed_count
from fastvideo_core.models.geometry import Geometry

_SHORTEST = 17  # frames, below which the size is lowered instead
_PLANNED_UPSCALE = 1.25  # of a side, for the small clips that the size is fitted to
_MOST_UPSCALE = 1.5  # of a side, past which a clip is left out
_SMALLEST_SHARE = 5  # the smallest fifth of the clips does not lower the size of the rest


@dataclass(frozen=True)
class Size:
    """The length and size of a sample."""

    frames: int
    height: int
    width: int


def sizes_for(probes: Sequence[Probe], geometry: Geometry) -> Iterator[Size]:
    """Yield ever smaller sizes, from the largest that the videos fill. Photos count only where there is no video."""
    height, width, frames, fps = geometry.native
    videos = [each for each in probes if not each.is_image]
    lengths = sorted(retimed_count(each.duration, fps) for each in videos) or [1]
    frames = geometry.longest_within(max(1, min(frames, lengths[len(lengths) // 2])))
    aspects = sorted(each.width / each.height for each in videos or probes)
    aspect = aspects[len(aspects) // 2]
    area = min(height * width, _filled_area(probes))
    least_area = geometry.least_side**2 * max(aspect, 1 / aspect)
    while True:
        area = max(area, least_area)
        size = Size(frames, _side(math.sqrt(area / aspect), geometry), _side(math.sqrt(area * aspect), geometry))
        yield size
        if frames > _SHORTEST:
            frames = max(_SHORTEST, frames - 4 * geometry.temporal)
        elif min(size.height, size.width) < min(height, width) / 2 or area == least_area:
            return
        else:
            area *= 0.7


def _side(pixels: float, geometry: Geometry) -> int:
    return max(1, round(pixels / geometry.multiple)) * geometry.multiple


def _filled_area(probes: Sequence[Probe]) -> float:
    """Return the most pixels that the median clip has, and that the small clips reach with little upscaling."""
    videos = [each for each in probes if not each.is_image]
    areas = sorted(each.height * each.width for each in videos or probes)
    return min(median(areas), areas[len(areas) // _SMALLEST_SHARE] * _PLANNED_UPSCALE**2)


def too_small(probes: Sequence[Probe], size: Size) -> tuple[list[Probe], int]:
    """Return the clips that `size` would upscale much, and the `min_resolution` that leaves out only such clips."""
    least_area = min(size.height * size.width, _filled_area(probes)) / _MOST_UPSCALE**2
    shortest_kept = min(_short_side(each) for each in probes if each.height * each.width >= least_area)
    small = [each for each in probes if _short_side(each) < shortest_kept]
    return small, 1 + max(map(_short_side, small), default=0)


def _short_side(probe: Probe) -> int:
    return min(probe.height, probe.width)


def further_shapes(probes: Sequence[Probe], size: Size, tolerance: float) -> list[str]:
    """List the aspect buckets, beside `size`'s own, that bring each clip within a factor of `tolerance` of one."""
    ratios = [size.width / size.height]
    for probe in sorted(probes, key=lambda each: each.is_image):  # the videos get their exact shapes
        ratio = probe.width / probe.height
        if all(max(ratio / other, other / ratio) > tolerance for other in ratios):
            ratios.append(ratio)
    return list(dict.fromkeys(map(ratio_text, ratios[1:])))


def shorter_lengths(probes: Sequence[Probe], frames: int, geometry: Geometry) -> list[int]:
    """Choose frame buckets for the videos that cannot fill `frames`."""
    counts = [retimed_count(each.duration, geometry.native[3]) for each in probes if not each.is_image]
    short = sorted(geometry.longest_within(count) for count in counts if 0 < count < frames)
    return sorted({short[0], short[len(short) // 2]}) if short else []
