"""Translates the dataset files of other trainers into settings.

Their sizes, lengths, repeats and masks become fvflow's own settings, unless the user gave those. The main dataset's
become those of the whole input, and each dataset's differences go into `folders`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.entry import Entry
from fastvideo_core.inputs.samples.folder_settings import FolderSettings, parse_resolution
from fastvideo_core.inputs.samples.settings import ScreeningSettings
from fastvideo_core.inputs.trainers.buckets import (
    Values,
    aspect_settings,
    frame_sizes,
    length_settings,
    window_settings,
)
from fastvideo_core.inputs.trainers.keys import DatasetOptions, TrainerConfig, TrainerDataset
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.summary import format_list

AnySettings = TypeVar("AnySettings", bound=ScreeningSettings)

_SETTINGS_FROM_FILES = (
    "max_height max_width aspect_buckets aspect_tolerance bucket_no_upscale num_frames frame_buckets all_frame_buckets "
    "clips_per_video do_temporal_sample drop_short_ratio num_repeats trigger_word folders with_audio"
).split()


@dataclass(frozen=True)
class TrainerSettings:
    """The settings that an input's dataset files ask for. `preprocess` leaves out those that the user gave."""

    preprocess: Values = field(default_factory=dict)
    train: Values = field(default_factory=dict)
    left_to_input: Sequence[str] = ()  # settings that the user did not give, so a rerun takes them from the files
    datasets: Sequence[TrainerDataset] = ()
    given_folders: Sequence[FolderSettings] = ()  # the user's, to which `preprocess` has added
    notices: Sequence[Entry] = ()

    @classmethod
    def of(cls, entries: Iterable[Entry], settings: ScreeningSettings, geometry: Geometry) -> "TrainerSettings":
        configs = [entry.problem for entry in entries if isinstance(entry.problem, TrainerConfig)]
        if not configs:
            return cls()
        datasets = {dataset: dataset.options() for config in configs for dataset in config.datasets}
        groups = {dataset: _groups_of(dataset, options, settings, geometry) for dataset, options in datasets.items()}
        main = min(datasets, key=lambda dataset: (datasets[dataset].is_reg, not dataset.has_videos))
        common = dict(groups[main])
        if len(settings.input) > len(configs):  # an input without a dataset file is not repeated
            common.pop("repeats", None)
        if sizes := common.get("size"):
            common["size"] = {"resolutions": sizes["resolutions"][:1]}
        folders = [_folder_of(dataset, datasets[dataset], groups[dataset], common, settings) for dataset in datasets]

        values = {name: value for group in common.values() for name, value in group.items()}
        if sizes:
            values["max_width"], values["max_height"] = parse_resolution(values.pop("resolutions")[0])
        values |= _trigger_word(datasets, settings) | _with_audio(datasets, geometry)
        left_to_input = [name for name in _SETTINGS_FROM_FILES if not settings.is_given(name)]
        values = {name: values[name] for name in left_to_input if values.get(name, _default(name)) != _default(name)}
        repeats_clips = len({dataset.clips for dataset in datasets}) < len(datasets)
        if repeats_clips or any(folder.overrides or folder.is_reg for folder in folders):
            values["folders"] = _with_given_folders(folders, settings.folders)
        train, notices = _training_settings(datasets)
        return cls(values, train, left_to_input, list(datasets), settings.folders, notices)

    def applied_to(self, settings: AnySettings) -> AnySettings:
        return settings.model_copy(update=self.preprocess) if self.preprocess else settings


def override_notices(entries: Sequence[Entry], settings: ScreeningSettings, geometry: Geometry) -> list[Entry]:
    """Name the given settings that differ from the dataset files', since an edit of those keys has no effect."""
    given = [name for name in _SETTINGS_FROM_FILES if settings.is_given(name)]
    without_given = settings.model_copy(update={name: ScreeningSettings.model_fields[name].default for name in given})
    without_given.model_fields_set.difference_update(given)
    try:
        files = TrainerSettings.of(entries, without_given, geometry)
    except RequestError:  # the given settings stand in for keys that cannot be translated
        return []
    names = [name for name in given if name in files.preprocess and files.preprocess[name] != getattr(settings, name)]
    if "folders" in names and not _overrides_a_folder(settings.folders, files.preprocess["folders"]):
        names.remove("folders")
    if not names:
        return []
    notice = f"the flags or the config override what it says of {format_list(names)}. Remove theirs to use the file's."
    return [Entry.notice(files.datasets[0].config_name, notice)]


def _overrides_a_folder(given: Sequence[FolderSettings], from_files: Sequence[FolderSettings]) -> bool:
    merged = [folder.model_dump() for folder in _with_given_folders(from_files, given)]
    wanted = (folder.model_dump(exclude_none=True) for folder in from_files)
    return not all(any(keys.items() <= folder.items() for folder in merged) for keys in wanted)


def _default(name: str) -> Any:
    return 1 if name == "num_repeats" else ScreeningSettings.model_fields[name].default


def _groups_of(
    dataset: TrainerDataset, options: DatasetOptions, settings: ScreeningSettings, geometry: Geometry
) -> dict[str, Values]:
    """Translate a dataset's keys into groups of settings that belong together. Skip a group that the user has set."""
    groups: dict[str, Values] = {}

    def advice(error: ValueError, flags: str) -> RequestError:
        return RequestError(f"In {dataset.config_name}, {error}, or give preprocess {flags}.")

    height, width, _, _ = geometry.native
    if settings.resolutions:
        width, height = parse_resolution(settings.resolutions[0])
    elif settings.max_height and settings.max_width:
        width, height = settings.max_width, settings.max_height
    else:
        try:
            sizes = [(settings.max_width or x, settings.max_height or y) for x, y in frame_sizes(options, geometry)]
        except ValueError as error:
            raise advice(error, "--max-height and --max-width") from None
        if sizes:
            width, height = sizes[0]
            groups["size"] = {"resolutions": tuple(dict.fromkeys(f"{x}x{y}" for x, y in sizes))}
    if not settings.aspect_buckets:
        groups["shape"] = aspect_settings(options, height, width)
    if not (settings.num_frames or settings.frame_buckets):
        groups["length"] = length_settings(options, geometry)
    if not settings.is_given("clips_per_video"):
        try:
            groups["windows"] = window_settings(options)
        except ValueError as error:
            raise advice(error, "--clips-per-video") from None
    if not settings.num_repeats:
        groups["repeats"] = {"num_repeats": options.num_repeats}
    return groups


def _folder_of(
    dataset: TrainerDataset,
    options: DatasetOptions,
    groups: Mapping[str, Values],
    common: Mapping[str, Values],
    settings: ScreeningSettings,
) -> FolderSettings:
    """Return the settings in which a dataset differs from the `common` ones."""
    values: Values = {}
    for name, own in groups.items():
        if own and own != common.get(name, {key: _default(key) for key in own}):
            values |= {key: _default(key) for key in common.get(name, ())} | own
    values = {name: value for name, value in values.items() if not settings.is_given(name)}
    if dataset.mask_path and not settings.mask_path:
        values["mask_path"] = dataset.mask_path
    if dataset.mask_path and options.mask_min_value and settings.mask_min_value is None:
        values["mask_min_value"] = options.mask_min_value
    if options.is_reg:
        values["is_reg"] = True
    return dataset.clips.model_copy(update=values)


def _with_given_folders(
    from_files: Sequence[FolderSettings], given: Sequence[FolderSettings]
) -> tuple[FolderSettings, ...]:
    """Put the user's folders in place of the files' folders of the same path. Keys that they lack are the files'."""
    unmatched = list(from_files)
    merged = []
    for folder in given:
        same = [other for other in unmatched if other.path == folder.path and folder.only in (None, other.only)]
        # Without `only`, it stands for the first dataset of the folder's photos and for the first of its videos.
        counterparts = {other.only: other for other in reversed(same)}.values()
        own = folder.model_dump(exclude_none=True)
        for other in counterparts:
            unmatched.remove(other)
            has_own_size = folder.max_height or folder.max_width
            merged.append(other.model_copy(update=({"resolutions": None} if has_own_size else {}) | own))
        if not counterparts:
            merged.append(folder)
    named = {(folder.path, folder.only) for folder in merged}
    return *merged, *(folder for folder in unmatched if (folder.path, folder.only) not in named)


def _with_audio(datasets: Mapping[TrainerDataset, DatasetOptions], geometry: Geometry) -> Values:
    """Follow ai-toolkit's do_audio. Its jobs say false for any model, which is left out for one without sound."""
    choices = {options.do_audio for dataset, options in datasets.items() if dataset.has_videos} - {None}
    if len(choices) > 1:
        raise RequestError(f"In {next(iter(datasets)).config_name}, do_audio differs between datasets. Make it equal.")
    return {"with_audio": True in choices} if True in choices or (choices and geometry.audio) else {}


def _trigger_word(datasets: Mapping[TrainerDataset, DatasetOptions], settings: ScreeningSettings) -> Values:
    words = {options.trigger_word or None for options in datasets.values() if not options.is_reg}
    if len(words) > 1 and not settings.trigger_word:
        raise RequestError(
            f"The datasets of {next(iter(datasets)).config_name} differ in trigger_word, and fvflow has one for all. "
            "Write each word into its captions and remove the keys, or give --trigger-word."
        )
    return {"trigger_word": words.pop()} if words else {}


def _training_settings(datasets: Mapping[TrainerDataset, DatasetOptions]) -> tuple[Values, list[Entry]]:
    """Return the settings of training, and notices of what is done differently. A run has one value for all rows."""
    values: Values = {}
    notices = []
    for key, name in (("batch_size", "train_batch_size"), ("caption_dropout_rate", "training_cfg_rate")):
        listed = {getattr(options, key) for options in datasets.values()} - {None}
        if listed:
            values[name] = min(listed)
        if len(listed) > 1:
            notices.append(f"its datasets differ in {key}, and all get the lowest, {min(listed):g}.")
    if any(
        dataset.has_videos and options.num_frames and options.shrink_video_to_frames
        for dataset, options in datasets.items()
    ):
        notices.append(
            "videos keep their speed and are cut to num_frames, where ai-toolkit would squeeze them into it."
        )
    return values, [Entry.notice(next(iter(datasets)).config_name, notice) for notice in notices]
