"""The part of `fvflow init` that gives folders their own settings: large photos, masks, and another trainer's."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from fastvideo_core.files.locations import is_within
from fastvideo_core.inputs.entry import Entry, is_image
from fastvideo_core.inputs.samples.file_info import FileInfoCache
from fastvideo_core.inputs.samples.folder_settings import FolderSettings
from fastvideo_core.inputs.samples.folders import Treatments
from fastvideo_core.inputs.samples.masks import STRAY_MASK, Masks, folder_of_stray_mask, with_stray_masks_unused
from fastvideo_core.inputs.samples.settings import ScreeningSettings
from fastvideo_core.inputs.trainers.settings import TrainerSettings
from fastvideo_core.media.probe import Probe
from fastvideo_core.models.families import open_model
from fastvideo_core.models.geometry import Geometry, Shape

_MAX_PHOTO_SIDE = 1024  # of the square with the same area
_MIN_GAIN = 1.5  # photos get a size of their own only if it has this many times the videos' area


def find_mask_path(entries: Sequence[Entry], file_info: FileInfoCache) -> str | None:
    """Return the input's one folder of masks, if it has such a folder. One that also holds a clip is none."""
    entries = with_stray_masks_unused(entries, file_info)
    files = (entry.file for entry in entries if entry.problem == STRAY_MASK and folder_of_stray_mask(entry.file_name))
    urls = (file.url for file in files if file and file.offset is None and not file.archive)
    folders = set(filter(None, map(folder_of_stray_mask, urls)))
    outermost = min(folders, key=len, default=None)
    if not outermost or not all(is_within(folder, outermost) for folder in folders):
        return None
    holds_clips = any(is_within(entry.file.url, outermost) for entry in entries if entry.file and not entry.problem)
    return None if holds_clips else outermost


def split_clips(entries: Sequence[Entry], reading: ScreeningSettings) -> tuple[list[Entry], list[Entry]]:
    """Return the usable clips, without any masks, and those of them that are not for regularisation."""
    geometry = open_model(reading.model_path, reading.cache).geometry  # any model serves, since no size is used
    treatments = Treatments(TrainerSettings.of(entries, reading, geometry).applied_to(reading), geometry)
    masks = Masks(treatments, FileInfoCache(reading.cache))
    masks.check(entries)
    clips = [entry for entry in masks.without_masks(entries) if entry.file and not entry.problem]
    return clips, [clip for clip in clips if not treatments.of(clip)[0].is_reg]


def photo_folder(probes: Sequence[Probe], shape: Shape, geometry: Geometry) -> FolderSettings | None:
    """Give photos the largest size that they fill, within the memory of a video whose latents have this `shape`."""
    areas = [probe.width * probe.height for probe in probes if probe.is_image]
    if not areas or len(areas) == len(probes):
        return None
    _, frames, height, width = shape
    video_area = height * width * geometry.spatial**2
    side = geometry.side_within(min(_MAX_PHOTO_SIDE, math.isqrt(int(min(median(areas), frames * video_area)))))
    if side**2 < _MIN_GAIN * video_area:
        return None
    return FolderSettings(only="photos", resolutions=(str(side),), aspect_buckets=(), bucket_no_upscale=True)


def largest_shape(
    values: Mapping[str, Any], reading: ScreeningSettings, clips: Sequence[Entry], geometry: Geometry
) -> Shape:
    """Return the latents' shape in the largest bucket that a clip can get under these settings of `preprocess`."""
    treatments = Treatments(ScreeningSettings.parse({"model_path": "tiny", "input": reading.input, **values}), geometry)
    uses = {(treatment, is_image(clip.file_name)) for clip in clips for treatment in treatments.of(clip)}
    shapes = []
    for treatment, is_photo in uses:
        framing = treatment.framing
        for height, width in framing.sizes or [(framing.height, framing.width)]:
            shapes.append(geometry.latent_shape(1 if is_photo else framing.frames, height, width))
    return max(shapes, key=lambda shape: (math.prod(shape), shape))


def as_items(folders: Sequence[FolderSettings]) -> list[dict[str, Any]]:
    """Return the folders as a config holds them."""
    return [folder.model_dump(mode="json", exclude_none=True) for folder in folders]
