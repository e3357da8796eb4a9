"""What `fvflow init` learns of its clips from their headers, and the size, length and buckets that suit them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache, InputMetadata
from fastvideo_core.files.file import File
from fastvideo_core.files.listing import Folder, stat
from fastvideo_core.files.locations import join, name_of
from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.entry import IMAGE_SUFFIXES, Entry, InputFile, InputReader, suffix_of
from fastvideo_core.inputs.layouts.trainer_configs import is_dataset_file
from fastvideo_core.inputs.samples.file_info import FileInfoCache
from fastvideo_core.inputs.samples.settings import ScreeningSettings
from fastvideo_core.inputs.samples.windows import clip_region
from fastvideo_core.inputs.trainer_settings import TrainerConfig, ratio_text
from fastvideo_core.media.decoder import DEFAULT_TIMEOUT
from fastvideo_core.media.probe import Probe, retimed_count
from fastvideo_core.models.geometry import Geometry

_PROBED = 200  # videos, and as many photos
_SHORTEST = 17  # frames, below which the size is lowered instead
_PLANNED_UPSCALE = 1.25  # of a side, for the small clips that the size is fitted to
_MOST_UPSCALE = 1.5  # of a side, past which a clip is left out
_SMALLEST_SHARE = 5  # the smallest fifth of the clips does not lower the size of the rest


@dataclass(frozen=True)
class Survey:
    """An input's clips, and the headers of some."""

    reading: ScreeningSettings  # its input is the folder's dataset file, if that has one
    configs: Sequence[Entry]  # other trainers' dataset files
    clips: Sequence[Entry]
    probed: Sequence[tuple[Entry, File, Probe]]  # each probe has the range and the crop of its row
    is_complete: bool  # whether every clip was looked at

    @property
    def probes(self) -> list[Probe]:
        return [probe for _, _, probe in self.probed]


def survey(location: str, cache: Cache, ignore_columns: Sequence[str]) -> Survey:
    reading = ScreeningSettings.parse(
        {"model_path": "tiny", "input": location, "default_caption": "any", "ignore_columns": ignore_columns}
    )
    entries = read_entries(reading, cache)
    configs = [each for each in entries if isinstance(each.problem, TrainerConfig)]
    if not configs and (dataset_file := _dataset_file_among(entries, location, reading, cache)):
        return survey(dataset_file, cache, ignore_columns)

    clips = [each for each in entries if each.file and not each.problem and not each.details.copy]
    photos = [each for each in clips if suffix_of(each.file_name) in IMAGE_SUFFIXES]
    videos = [each for each in clips if suffix_of(each.file_name) not in IMAGE_SUFFIXES]
    chosen = [
        (each, each.file) for each in evenly_spaced(videos, _PROBED) + evenly_spaced(photos, _PROBED) if each.file
    ]
    file_info = FileInfoCache(cache, InputMetadata(), decode_timeout=DEFAULT_TIMEOUT, retries=2)
    headers = file_info.probes([file for _, file in chosen], lambda _: None)
    probed = []
    for (entry, file), probe in zip(chosen, headers, strict=True):
        if isinstance(probe, Probe):
            with suppress(RejectedError):
                probed.append((entry, file, clip_region(probe, entry.details, {}).probe))
    if not probed:
        raise RequestError(f"{location} holds no video or picture that can be read. `fvflow plan` says why.")
    return Survey(reading, configs, clips, probed, is_complete=len(chosen) == len(clips))


def _dataset_file_among(entries: Sequence[Entry], folder: str, reading: ScreeningSettings, cache: Cache) -> str | None:
    """Find another trainer's dataset file at the top of a folder that was read without it."""
    reader = InputReader(reading, cache)
    names = [
        each.file_name
        for each in entries
        if each.file and "/" not in each.file_name and suffix_of(each.file_name) == ".toml"
        if is_dataset_file(InputFile(each.file_name, each.file, Folder(folder)), reader)
    ]
    if len(names) > 1:
        raise RequestError(f"{name_of(folder)} holds several dataset files ({', '.join(names[:5])}). Give init one.")
    if names and stat(folder):
        raise RequestError(f"{name_of(folder)} holds the dataset file {names[0]}. Unpack it, and give init that file.")
    return join(folder, names[0]) if names else None


@dataclass(frozen=True)
class ClipSize:
    """The length and size of a sample."""

    frames: int
    height: int
    width: int


def sizes_for(probes: Sequence[Probe], geometry: Geometry) -> Iterator[ClipSize]:
    """Yield ever smaller sizes, from the largest that the videos fill. Photos count only where there is no video."""
    height, width, frames, fps = geometry.native
    videos = [each for each in probes if not each.is_image]
    lengths = sorted(retimed_count(each.duration, fps) for each in videos) or [1]
    frames = geometry.max_valid_frames(max(1, min(frames, lengths[len(lengths) // 2])))
    aspects = sorted(each.width / each.height for each in videos or probes)
    aspect = aspects[len(aspects) // 2]
    area = min(height * width, _filled_area(probes))
    least_area = geometry.least_side**2 * max(aspect, 1 / aspect)
    while True:
        area = max(area, least_area)
        size = ClipSize(frames, _side(math.sqrt(area / aspect), geometry), _side(math.sqrt(area * aspect), geometry))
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


def too_small(probes: Sequence[Probe], size: ClipSize) -> tuple[list[Probe], int]:
    """Return the clips that `size` would upscale much, and the `min_resolution` that leaves out only such clips."""
    least_area = min(size.height * size.width, _filled_area(probes)) / _MOST_UPSCALE**2
    shortest_kept = min(_short_side(each) for each in probes if each.height * each.width >= least_area)
    small = [each for each in probes if _short_side(each) < shortest_kept]
    return small, 1 + max(map(_short_side, small), default=0)


def _short_side(probe: Probe) -> int:
    return min(probe.height, probe.width)


def further_shapes(probes: Sequence[Probe], size: ClipSize, tolerance: float) -> list[str]:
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
    short = sorted(geometry.max_valid_frames(count) for count in counts if 0 < count < frames)
    return sorted({short[0], short[len(short) // 2]}) if short else []
