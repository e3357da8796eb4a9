"""The part of `fvflow init` that lists an input's clips, and reads the headers of some."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.listing import Folder, stat
from fastvideo_core.files.locations import join, name_of
from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.entry import IMAGE_SUFFIXES, Entry, InputFile, InputReader, suffix_of
from fastvideo_core.inputs.layouts.trainer_configs import DATASET_FILE_SUFFIXES, is_dataset_file
from fastvideo_core.inputs.samples.file_info import FileInfoCache
from fastvideo_core.inputs.samples.settings import ScreeningSettings
from fastvideo_core.inputs.samples.windows import clip_region
from fastvideo_core.inputs.trainers.keys import TrainerConfig
from fastvideo_core.media.probe import Probe
from fastvideo_core.preflight.init.folders import find_mask_path, split_clips
from fastvideo_core.preflight.settings import InitSettings

_RAW_FOOTAGE_SECONDS = 30  # longer videos are taken for raw footage, since most of them have cuts
_PROBED = 200  # the number of videos whose headers are read, and of photos


@dataclass(frozen=True)
class Survey:
    """An input's clips, and the headers (probes) of an evenly spaced selection of them."""

    reading: ScreeningSettings  # how the input is read: through the folder's dataset file, if the folder has one
    configs: Sequence[Entry]  # other trainers' dataset files: the configs that describe their data
    clips: Sequence[Entry]
    subject_clips: Sequence[Entry]  # the clips that are not for regularisation
    probes: Sequence[Probe]  # each has the range and the crop of its row
    is_complete: bool  # whether every clip was probed
    has_sound: bool  # whether any of the probed clips has a sound track

    @property
    def median_seconds(self) -> float:
        return median([probe.duration for probe in self.probes if not probe.is_image] or [0])

    @property
    def is_raw_footage(self) -> bool:
        is_prepared = (
            self.configs
            or self.reading.mask_path
            or any(clip.details.span or clip.details.control for clip in self.clips)
        )
        return self.median_seconds > _RAW_FOOTAGE_SECONDS and not is_prepared


def survey_clips(location: str, cache: Cache, settings: InitSettings) -> Survey:
    """List the clips at `location` and probe some. If another trainer's dataset file is there, follow that file."""
    given = settings.model_dump(include={"ignore_columns", "trigger_word", "compute_control"})
    reading = ScreeningSettings.parse({"model_path": "tiny", "input": location, "default_caption": "any"} | given)
    entries = read_entries(reading, cache)
    configs = [entry for entry in entries if isinstance(entry.problem, TrainerConfig)]
    dataset_file = None if configs else _find_dataset_file(entries, location, reading, cache)
    if dataset_file:
        return survey_clips(dataset_file, cache, settings)

    file_info = FileInfoCache(cache)
    if mask_path := None if configs else find_mask_path(entries, file_info):
        reading = reading.model_copy(update={"mask_path": mask_path})
    clips, subject_clips = split_clips(entries, reading)
    photos = [entry for entry in clips if suffix_of(entry.file_name) in IMAGE_SUFFIXES]
    videos = [entry for entry in clips if suffix_of(entry.file_name) not in IMAGE_SUFFIXES]
    to_probe = [
        (entry, entry.file) for entry in evenly_spaced(videos, _PROBED) + evenly_spaced(photos, _PROBED) if entry.file
    ]
    headers = file_info.probes([file for _, file in to_probe], lambda _: None)
    probed = []
    for (entry, _), probe in zip(to_probe, headers, strict=True):
        if isinstance(probe, Probe):
            with suppress(RejectedError):
                probed.append(clip_region(probe, entry.details, {}).probe)
    if not probed:
        raise RequestError(f"{location} holds no video or picture that can be read. `fvflow plan` says why.")
    tracks = file_info.sound_tracks((file for _, file in to_probe), lambda _: None)
    is_complete = len(to_probe) == len(clips)
    return Survey(reading, configs, clips, subject_clips, probed, is_complete, has_sound=True in tracks.values())


def _find_dataset_file(entries: Sequence[Entry], folder: str, reading: ScreeningSettings, cache: Cache) -> str | None:
    """Find another trainer's dataset file at the top of a folder that was read without it."""
    reader = InputReader(reading, cache)
    names = []
    for entry in entries:
        is_config = "/" not in entry.file_name and suffix_of(entry.file_name) in DATASET_FILE_SUFFIXES
        if is_config and entry.file and is_dataset_file(InputFile(entry.file_name, entry.file, Folder(folder)), reader):
            names.append(entry.file_name)
    if len(names) > 1:
        raise RequestError(f"{name_of(folder)} holds several dataset files ({', '.join(names[:5])}). Give init one.")
    if names and stat(folder):
        raise RequestError(f"{name_of(folder)} holds the dataset file {names[0]}. Unpack it, and give init that file.")
    return join(folder, names[0]) if names else None
