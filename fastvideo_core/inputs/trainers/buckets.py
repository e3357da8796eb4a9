"""Translates another trainer's sizes, aspect buckets, lengths and windows into settings."""

import math
from fractions import Fraction
from typing import Any

from fastvideo_core.inputs.samples.windows import COMMON_SHAPES
from fastvideo_core.inputs.trainers.keys import DatasetOptions
from fastvideo_core.models.geometry import Geometry

Values = dict[str, Any]
_SAME_SHAPE_FACTOR = 1.06  # aspect ratios within this factor share a bucket
_SAME_AREA_FACTOR = 1.25  # buckets within this factor are one resolution in several shapes
_EVERY_WINDOW = 100_000  # a clips_per_video so high that it sets no limit
_ANY_SHAPE = 100.0  # an aspect_tolerance so high that it rejects no clip


def ratio_text(ratio: float) -> str:
    """Write a width over a height in small whole numbers, as in 16:9."""
    wide = Fraction(max(ratio, 1 / ratio)).limit_denominator(16)
    return f"{wide.numerator}:{wide.denominator}" if ratio >= 1 else f"{wide.denominator}:{wide.numerator}"


def frame_sizes(options: DatasetOptions, geometry: Geometry) -> list[tuple[int, int]]:
    """Return each width and height at which every clip is trained."""
    resolutions = options.resolutions or ([options.resolution] if options.resolution else [])
    sizes = [(size, size) if isinstance(size, int) else size for size in resolutions]
    if buckets := _pixel_buckets(options):
        areas = [width * height for width, height in buckets]
        if max(areas) > _SAME_AREA_FACTOR * min(areas):
            raise ValueError("the buckets differ in area, and a clip's bucket would decide its size. Keep one area")
        sizes = buckets[:1]
    return [(geometry.side_within(width), geometry.side_within(height)) for width, height in sizes]


def length_settings(options: DatasetOptions, geometry: Geometry) -> Values:
    if options.frame_extraction == "full":
        return {"num_frames": geometry.max_valid_frames(options.max_frames)}
    if options.num_frames and options.num_frames > 1 and not options.auto_frame_count:
        return {"num_frames": geometry.max_valid_frames(options.num_frames)}
    # diffusion-pipe's bucket of one frame is for pictures, which need no bucket here.
    buckets = [*(options.frame_buckets or []), *(frames for _, _, frames in options.size_buckets or [])]
    listed = [frames for frames in buckets if frames > 1]
    listed += options.target_frames or []
    listed += [frames for frames, _, _ in options.video_resolution_buckets or []]
    lengths = sorted({geometry.max_valid_frames(frames) for frames in listed})
    if len(lengths) > 1 and options.target_frames:  # musubi-tuner uses every length that a video fills
        return {"num_frames": lengths[-1], "frame_buckets": tuple(lengths[:-1]), "all_frame_buckets": True}
    if len(lengths) > 1:
        return {"num_frames": lengths[-1], "frame_buckets": tuple(lengths[:-1])}
    return {"num_frames": lengths[0]} if lengths else {}


def _pixel_buckets(options: DatasetOptions) -> list[tuple[int, int]]:
    sizes = [(width, height) for width, height, _ in options.size_buckets or []]
    sizes += [(width, height) for _, height, width in options.video_resolution_buckets or []]
    sizes += [(width, height) for height, width in options.image_resolution_buckets or []]
    return list(dict.fromkeys(sizes))


def aspect_settings(options: DatasetOptions, height: int, width: int) -> Values:
    if listed := _pixel_buckets(options):
        shapes = [f"{ratio_width}:{ratio_height}" for ratio_width, ratio_height in listed]
    elif options.enable_ar_bucket and (options.ar_buckets or options.num_ar_buckets):
        shapes = [ratio_text(ratio) for ratio in _bucket_ratios(options)]
    elif options.enable_bucket or options.enable_ar_bucket:
        shapes = _common_shapes(options, height, width)
    elif False in (options.enable_bucket, options.enable_ar_bucket):
        return {"aspect_tolerance": _ANY_SHAPE}  # the other trainer crops every clip to the one size
    else:
        return {}
    values: Values = {"aspect_buckets": tuple(dict.fromkeys(shapes))}
    return values | {"bucket_no_upscale": True} if options.bucket_no_upscale else values


def _bucket_ratios(options: DatasetOptions) -> list[float]:
    """Return diffusion-pipe's aspect ratios: those listed, or else a geometric series from min_ar to max_ar."""
    if options.ar_buckets:
        return [value[0] / value[1] if isinstance(value, tuple) else value for value in options.ar_buckets]
    count = options.num_ar_buckets or 1
    step = (options.max_ar / options.min_ar) ** (1 / max(1, count - 1))
    return [options.min_ar * step**number for number in range(count)]


def _common_shapes(options: DatasetOptions, height: int, width: int) -> list[str]:
    """List the resolution's aspect ratio and the usual ones, wide and tall, within the file's limits on a side."""
    factor = math.gcd(width, height)
    shapes = [(width // factor, height // factor)]
    portrait_shapes = [(ratio_height, ratio_width) for ratio_width, ratio_height in COMMON_SHAPES]
    for ratio_width, ratio_height in [shapes[0][::-1], *COMMON_SHAPES, *portrait_shapes]:
        scale = math.sqrt(height * width / (ratio_width * ratio_height))
        is_too_narrow = min(ratio_width, ratio_height) * scale < (options.min_bucket_reso or 0)
        is_too_long = max(ratio_width, ratio_height) * scale > (options.max_bucket_reso or math.inf)
        is_new = all(  # not within `_SAME_SHAPE_FACTOR` of a ratio that is listed already
            abs(math.log(ratio_width / ratio_height * y / x)) > math.log(_SAME_SHAPE_FACTOR) for x, y in shapes
        )
        if is_new and not is_too_narrow and not is_too_long:
            shapes.append((ratio_width, ratio_height))
    return [f"{ratio_width}:{ratio_height}" for ratio_width, ratio_height in shapes]


def window_settings(options: DatasetOptions) -> Values:
    """Translate musubi-tuner's and ai-toolkit's ways of taking windows from a video."""
    if options.auto_frame_count or (options.num_frames or 1) > 1:  # ai-toolkit keeps short videos too
        is_random = not options.shrink_video_to_frames and not options.auto_frame_count
        return {"drop_short_ratio": 0.0} | ({"do_temporal_sample": True} if is_random else {})
    extraction = options.frame_extraction or ("head" if options.target_frames else None)
    if extraction is None:
        return {}
    if extraction == "full":
        return {"drop_short_ratio": 0.0}
    if extraction == "slide" and options.frame_stride != max(options.target_frames or [1]):
        raise ValueError(
            'frame_extraction = "slide" takes a window every frame_stride frames, and fvflow takes them end to end. '
            'Write "chunk" in the file'
        )
    if extraction in ("chunk", "slide"):
        return {"clips_per_video": _EVERY_WINDOW}
    if extraction == "uniform" and options.frame_sample > 1:
        return {"clips_per_video": options.frame_sample, "do_temporal_sample": True}
    return {"clips_per_video": 1}
