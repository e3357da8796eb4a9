"""Reads the headers of a folder's clips for `fvflow init`, and chooses a size, a length and buckets that suit them."""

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

_PROBED = 200  # the number of videos whose headers are read, and of photos
_MIN_FRAMES = 17  # frames, below which the size is lowered instead
_PLANNED_UPSCALE = 1.25  # of a side, for the small clips that the size is fitted to
_MAX_UPSCALE = 1.5  # of a side, past which a clip is left out
_SMALLEST_SHARE = 5  # the smallest fifth of the clips does not lower the size of the rest


@dataclass(frozen=True)
class Survey:
    """An input's clips, and the headers (probes) of an evenly spaced selection of them."""

    reading: ScreeningSettings  # how the input is read: through the folder's dataset file, if the folder has one
    configs: Sequence[Entry]  # other trainers' dataset files
    clips: Sequence[Entry]
    probed: Sequence[tuple[Entry, File, Probe]]  # each probe has the range and the crop of its row
    is_complete: bool  # whether every clip was looked at

    @property
    def probes(self) -> list[Probe]:
        return [probe for _, _, probe in self.probed]


def survey_clips(location: str, cache: Cache, ignore_columns: Sequence[str]) -> Survey:
    """List the clips at `location` and probe some. If another trainer's dataset file is there, follow that file."""
    reading = ScreeningSettings.parse(
        {"model_path": "tiny", "input": location, "default_caption": "any", "ignore_columns": ignore_columns}
    )
    entries = read_entries(reading, cache)
    configs = [entry for entry in entries if isinstance(entry.problem, TrainerConfig)]
    dataset_file = None if configs else _find_dataset_file(entries, location, reading, cache)
    if dataset_file:
        return survey_clips(dataset_file, cache, ignore_columns)

    clips = [entry for entry in entries if entry.file and not entry.problem and not entry.details.copy]
    photos = [entry for entry in clips if suffix_of(entry.file_name) in IMAGE_SUFFIXES]
    videos = [entry for entry in clips if suffix_of(entry.file_name) not in IMAGE_SUFFIXES]
    chosen = [
        (entry, entry.file) for entry in evenly_spaced(videos, _PROBED) + evenly_spaced(photos, _PROBED) if entry.file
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


def _find_dataset_file(entries: Sequence[Entry], folder: str, reading: ScreeningSettings, cache: Cache) -> str | None:
    """Find another trainer's dataset file at the top of a folder that was read without it."""
    reader = InputReader(reading, cache)
    names = []
    for entry in entries:
        is_toml = "/" not in entry.file_name and suffix_of(entry.file_name) == ".toml"
        if is_toml and entry.file and is_dataset_file(InputFile(entry.file_name, entry.file, Folder(folder)), reader):
            names.append(entry.file_name)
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


def candidate_sizes(probes: Sequence[Probe], geometry: Geometry) -> Iterator[ClipSize]:
    """Yield ever smaller sizes, from the largest that the videos fill. Photos count only where there is no video."""
    height, width, frames, fps = geometry.native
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
    return min(median(areas), areas[len(areas) // _SMALLEST_SHARE] * _PLANNED_UPSCALE**2)


def find_small_clips(probes: Sequence[Probe], size: ClipSize) -> tuple[list[Probe], int]:
    """Return the clips that `size` would upscale much, and the `min_resolution` that leaves out only such clips."""
    min_area = min(size.height * size.width, _filled_area(probes)) / _MAX_UPSCALE**2
    shortest_kept = min(_short_side(probe) for probe in probes if probe.height * probe.width >= min_area)
    small = [probe for probe in probes if _short_side(probe) < shortest_kept]
    return small, 1 + max(map(_short_side, small), default=0)


def _short_side(probe: Probe) -> int:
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
    """Choose frame buckets for the videos that cannot fill `frames`."""
    counts = [retimed_count(probe.duration, geometry.native[3]) for probe in probes if not probe.is_image]
    short = sorted(geometry.max_valid_frames(count) for count in counts if 0 < count < frames)
    return sorted({short[0], short[len(short) // 2]}) if short else []
