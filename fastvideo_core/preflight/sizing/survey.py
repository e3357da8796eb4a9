"""What `fvflow init` learns of its input, from the listing and some of the clips' headers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from fastvideo_core.downsample import spaced
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache, Facts
from fastvideo_core.files.file import File
from fastvideo_core.files.folder import Folder
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import join, name_of
from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.entry import IMAGE_SUFFIXES, Document, Entry, Reader, suffix_of
from fastvideo_core.inputs.layouts.trainer_configs import is_dataset_file
from fastvideo_core.inputs.samples.file_info import FileInfoCache
from fastvideo_core.inputs.samples.settings import ScreeningSettings
from fastvideo_core.inputs.samples.windows import excerpt_of
from fastvideo_core.inputs.trainer_settings import TrainerConfig
from fastvideo_core.media.decoder import DEFAULT_TIMEOUT
from fastvideo_core.media.probe import Probe

_PROBED = 200  # videos, and as many photos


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
    chosen = [(each, each.file) for each in spaced(videos, _PROBED) + spaced(photos, _PROBED) if each.file]
    file_info = FileInfoCache(cache, Facts(), decode_timeout=DEFAULT_TIMEOUT, retries=2)
    headers = file_info.probes([file for _, file in chosen], lambda _: None)
    probed = []
    for (entry, file), probe in zip(chosen, headers, strict=True):
        if isinstance(probe, Probe):
            with suppress(RejectedError):
                probed.append((entry, file, excerpt_of(probe, entry.details, {}).probe))
    if not probed:
        raise RequestError(f"{location} holds no video or picture that can be read. `fvflow plan` says why.")
    return Survey(reading, configs, clips, probed, is_complete=len(chosen) == len(clips))


def _dataset_file_among(entries: Sequence[Entry], folder: str, reading: ScreeningSettings, cache: Cache) -> str | None:
    """Find another trainer's dataset file at the top of a folder that was read without it."""
    reader = Reader(reading, cache)
    names = [
        each.file_name
        for each in entries
        if each.file and "/" not in each.file_name and suffix_of(each.file_name) == ".toml"
        if is_dataset_file(Document(each.file_name, each.file, Folder(folder)), reader)
    ]
    if len(names) > 1:
        raise RequestError(f"{name_of(folder)} holds several dataset files ({', '.join(names[:5])}). Give init one.")
    if names and stat(folder):
        raise RequestError(f"{name_of(folder)} holds the dataset file {names[0]}. Unpack it, and give init that file.")
    return join(folder, names[0]) if names else None
