"""Translates the dataset files of other trainers into settings.

Their sizes, lengths, repeats and masks become fvflow's own settings, unless the user gave those. The main dataset's
become those of the whole input, and each dataset's differences go into `folders`. A key that fvflow cannot honour is
refused.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from fastvideo_core.config.settings import describe_validation_error, suggest_name
from fastvideo_core.downsample import shorten
from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.entry import Entry, Unused
from fastvideo_core.inputs.samples.folder_settings import FolderSettings, parse_resolution
from fastvideo_core.inputs.samples.settings import ScreeningSettings
from fastvideo_core.inputs.samples.windows import COMMON_SHAPES
from fastvideo_core.models.geometry import Geometry

TABLE_KEYS = ("video_jsonl_file", "image_jsonl_file", "metadata_file", "dataset_file")
FOLDER_KEYS = ("video_directory", "image_directory", "image_dir", "path", "folder_path", "data_root")

Count = Annotated[int, Field(gt=0, le=100_000)]
Pair = tuple[Count, Count]
Ratio = Annotated[float, Field(ge=0.01, le=100)]

# `layouts.trainer_configs` applies these keys as it lists the clips.
_LISTING_KEYS = {
    *TABLE_KEYS,
    *FOLDER_KEYS,
    *"caption_extension caption_prefix caption_suffix class_tokens id_token remove_common_llm_caption_prefixes".split(),
    *"caption_ext caption_type default_caption mask_path".split(),
}
_HARMLESS_KEYS = {
    # Caches, debugging and the order of listing.
    *"cache_directory cache_info debug_dataset online_captions shuffle_metadata dataset_type".split(),
    *"cache_latents cache_latents_to_disk cache_tensors_to_disk cache_text_embeddings num_workers debug".split(),
    *"cache_latents_num_workers load_image_when_caching_latents prefetch_factor fast_image_size".split(),
    # These only adjust a feature that is itself refused when it is turned on.
    *"keep_tokens keep_tokens_separator caption_separator token_warmup_min cache_shuffle_delimiter".split(),
    *"validation_seed no_resize_control control_resolution fp_latent_window_size full_size_control_images".split(),
    *"random_triggers_max replay_transforms".split(),
    # Sound always keeps its speed, and so its pitch.
    "audio_preserve_pitch",
    # --preprocess-task decides whether a model is given the first frame.
    "do_i2v",
    # Each clip is retimed by its own timestamps, and resized and cropped to the multiples that the model needs.
    *"source_fps bucket_reso_steps reshape_mode".split(),
    *"fps bucket_tolerance trim_auto_frame_count_tail".split(),
}
# Features that fvflow lacks, with the keys that turn them on. Such a key is accepted if it is false, zero or empty.
_UNSUPPORTED = {
    "takes masks from another place than mask_path": "default_mask_file alpha_mask",
    "swaps a mask's black and white": "invert_mask",
    "trains on control inputs": (
        "control_directory control_path control_path_1 control_path_2 control_path_3 controls conditioning_data_dir "
        "inpaint_path unconditional_path clip_image_path"
    ),
    "trains towards the base model's own prediction": "prior_reg diff_output_preservation",
    "changes captions at random": (
        "shuffle_caption shuffle_tags cache_shuffle_num enable_wildcard secondary_separator token_warmup_step "
        "caption_tag_dropout_rate caption_dropout_every_n_epochs shuffle_tokens token_dropout_rate "
        "random_triggers"
    ),
    "augments pictures": (
        "flip_aug color_aug random_crop face_crop_aug_range flip_x flip_y random_scale augments augmentations"
    ),
    "is for another kind of model": "multiple_target fp_1f_clean_indices fp_1f_target_index fp_1f_no_post",
    "sets a share of the clips aside": "validation_split subsample_ratio",
}
_PURPOSES = {key: purpose for purpose, keys in _UNSUPPORTED.items() for key in keys.split()}

AnySettings = TypeVar("AnySettings", bound=ScreeningSettings)
Values = dict[str, Any]

_SETTINGS_FROM_FILES = (
    "max_height max_width aspect_buckets aspect_tolerance bucket_no_upscale num_frames frame_buckets all_frame_buckets "
    "clips_per_video do_temporal_sample drop_short_ratio num_repeats trigger_word folders with_audio"
).split()
_SAME_SHAPE_FACTOR = 1.06  # aspect ratios within this factor share a bucket
_SAME_AREA_FACTOR = 1.25  # buckets within this factor are one resolution in several shapes
_EVERY_WINDOW = 100_000  # a clips_per_video so high that it sets no limit
_ANY_SHAPE = 100.0  # an aspect_tolerance so high that it rejects no clip


class DatasetOptions(BaseModel):
    """The keys of a dataset file that become fvflow's settings. None means that the file leaves the key out."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    # musubi-tuner and kohya's sd-scripts. A pair is a width and a height.
    resolution: Count | Pair | None = None
    enable_bucket: bool | None = None
    bucket_no_upscale: bool = False
    min_bucket_reso: Count | None = None
    max_bucket_reso: Count | None = None
    target_frames: list[Count] | None = Field(None, min_length=1)
    frame_extraction: Literal["head", "chunk", "slide", "uniform", "full"] | None = None
    frame_stride: Count = 1
    frame_sample: Count = 1
    max_frames: Count = 129
    num_repeats: Count = 1
    batch_size: PositiveInt | None = None
    caption_dropout_rate: float | None = Field(None, ge=0, le=1)
    network_multiplier: Literal[1] = 1
    is_reg: bool = False
    prior_loss_weight: float = 1

    # diffusion-pipe
    resolutions: list[Count | Pair] | None = Field(None, min_length=1)
    enable_ar_bucket: bool | None = None
    ar_buckets: list[Ratio | tuple[PositiveFloat, PositiveFloat]] | None = None
    min_ar: Ratio = 0.5
    max_ar: Ratio = 2.0
    num_ar_buckets: int | None = Field(None, gt=0, le=1000)
    size_buckets: list[tuple[Count, Count, Count]] | None = None  # width, height, frames
    frame_buckets: list[Count] | None = None
    skip_empty_caption: Literal[True] = True

    # finetrainers
    video_resolution_buckets: list[tuple[Count, Count, Count]] | None = None  # frames, height, width
    image_resolution_buckets: list[Pair] | None = None  # height, width

    # ai-toolkit. `layouts.trainer_configs` gives its resolution and its buckets the names that others have for them.
    num_frames: Count | None = None
    auto_frame_count: bool = False
    shrink_video_to_frames: bool = True
    mask_min_value: float = Field(0, ge=0, le=1)
    trigger_word: str | None = None
    do_audio: bool | None = None
    audio_normalize: bool = False
    reg_weight: float = 1
    network_weight: Literal[1] = 1
    loss_multiplier: Literal[1] = 1


@dataclass(frozen=True, eq=False)
class TrainerDataset:
    """One dataset of another trainer's file, with the keys that it inherits."""

    config_name: str
    keys: Mapping[str, Any]  # the dataset's keys and values in the file
    clips: FolderSettings  # which clips it has: only `path` and `only` are set
    mask_path: str | None
    has_videos: bool

    @property
    def name(self) -> str:
        return next(str(self.keys[key]) for key in (*FOLDER_KEYS, *TABLE_KEYS) if key in self.keys)

    def options(self) -> DatasetOptions:
        """Return the keys that become settings, and refuse any key that would have no effect."""
        known_keys = {*_LISTING_KEYS, *_HARMLESS_KEYS, *DatasetOptions.model_fields}
        problems = []
        for key, value in self.keys.items():
            if key in _PURPOSES and value:
                problems.append(f"{key} {_PURPOSES[key]}, which fvflow cannot do.")
            elif key not in known_keys and key not in _PURPOSES:
                problems.append(f"fvflow does not know the key {shorten(key, 100)}.{suggest_name(key, known_keys)}")
        if problems:
            remedy = "Remove each such key from the file to go on without it."
            raise RequestError(f"In {self.config_name}, {' '.join(problems[:20])} {remedy}")
        try:
            options = DatasetOptions.model_validate(self.keys)
        except ValidationError as error:
            problem = describe_validation_error(error, lambda place: place.partition(".")[0])
            raise RequestError(f"Cannot use {self.config_name}. {problem} Correct or remove that key.") from None
        if options.do_audio and options.audio_normalize:
            raise RequestError(f"In {self.config_name}, audio_normalize is on, and sound keeps its level. Remove it.")
        for key in ("prior_loss_weight", "reg_weight"):
            if options.is_reg and getattr(options, key) != 1:
                raise RequestError(
                    f"In {self.config_name}, {key} is not 1, the only weight that fvflow has. Remove it."
                )
        return options


@dataclass(frozen=True, slots=True)
class TrainerConfig(Unused):
    """Another trainer's parsed dataset file. It travels among the entries as a notice, for `TrainerSettings.of`."""

    datasets: tuple[TrainerDataset, ...] = ()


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
        subjects = {dataset: _subjects(dataset, options, settings, geometry) for dataset, options in datasets.items()}
        main = min(datasets, key=lambda dataset: (datasets[dataset].is_reg, not dataset.has_videos))
        common = dict(subjects[main])
        if len(settings.input) > len(configs):  # an input without a dataset file is not repeated
            common.pop("repeats", None)
        if sizes := common.get("size"):
            common["size"] = {"resolutions": sizes["resolutions"][:1]}
        folders = [_folder_of(dataset, datasets[dataset], subjects[dataset], common, settings) for dataset in datasets]

        values = {name: value for subject in common.values() for name, value in subject.items()}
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


def without_configs(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if not isinstance(entry.problem, TrainerConfig)]


def ratio_text(ratio: float) -> str:
    """Write a width over a height in small whole numbers, as in 16:9."""
    wide = Fraction(max(ratio, 1 / ratio)).limit_denominator(16)
    return f"{wide.numerator}:{wide.denominator}" if ratio >= 1 else f"{wide.denominator}:{wide.numerator}"


def _default(name: str) -> Any:
    return 1 if name == "num_repeats" else ScreeningSettings.model_fields[name].default


def _subjects(
    dataset: TrainerDataset, options: DatasetOptions, settings: ScreeningSettings, geometry: Geometry
) -> dict[str, Values]:
    """Translate a dataset's keys into groups of settings that belong together. Skip a group that the user has set."""
    subjects: dict[str, Values] = {}

    def advice(error: ValueError, flags: str) -> RequestError:
        return RequestError(f"In {dataset.config_name}, {error}, or give preprocess {flags}.")

    height, width, _, _ = geometry.native
    if settings.resolutions:
        width, height = parse_resolution(settings.resolutions[0])
    elif settings.max_height and settings.max_width:
        width, height = settings.max_width, settings.max_height
    else:
        try:
            sizes = [(settings.max_width or x, settings.max_height or y) for x, y in _sizes(options, geometry)]
        except ValueError as error:
            raise advice(error, "--max-height and --max-width") from None
        if sizes:
            width, height = sizes[0]
            subjects["size"] = {"resolutions": tuple(dict.fromkeys(f"{x}x{y}" for x, y in sizes))}
    if not settings.aspect_buckets:
        subjects["shape"] = _aspect_settings(options, height, width)
    if not (settings.num_frames or settings.frame_buckets):
        subjects["length"] = _length_settings(options, geometry)
    if not settings.is_given("clips_per_video"):
        try:
            subjects["windows"] = _window_settings(options)
        except ValueError as error:
            raise advice(error, "--clips-per-video") from None
    if not settings.num_repeats:
        subjects["repeats"] = {"num_repeats": options.num_repeats}
    return subjects


def _folder_of(
    dataset: TrainerDataset,
    options: DatasetOptions,
    subjects: Mapping[str, Values],
    common: Mapping[str, Values],
    settings: ScreeningSettings,
) -> FolderSettings:
    """Return the settings in which a dataset differs from the `common` ones."""
    values: Values = {}
    for name, own in subjects.items():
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
    wishes = {options.do_audio for dataset, options in datasets.items() if dataset.has_videos} - {None}
    if len(wishes) > 1:
        raise RequestError(f"In {next(iter(datasets)).config_name}, do_audio differs between datasets. Make it equal.")
    return {"with_audio": True in wishes} if True in wishes or (wishes and geometry.audio) else {}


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


def _sizes(options: DatasetOptions, geometry: Geometry) -> list[tuple[int, int]]:
    """Return each width and height at which every clip is trained."""
    resolutions = options.resolutions or ([options.resolution] if options.resolution else [])
    sizes = [(size, size) if isinstance(size, int) else size for size in resolutions]
    if buckets := _pixel_buckets(options):
        areas = [width * height for width, height in buckets]
        if max(areas) > _SAME_AREA_FACTOR * min(areas):
            raise ValueError("the buckets differ in area, and a clip's bucket would decide its size. Keep one area")
        sizes = buckets[:1]
    return [(geometry.side_within(width), geometry.side_within(height)) for width, height in sizes]


def _length_settings(options: DatasetOptions, geometry: Geometry) -> Values:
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


def _aspect_settings(options: DatasetOptions, height: int, width: int) -> Values:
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


def _window_settings(options: DatasetOptions) -> Values:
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
