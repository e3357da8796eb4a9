"""Translates the dataset files of other trainers (musubi-tuner, kohya, diffusion-pipe, finetrainers) into settings.

Their sizes, lengths and repeats become fvflow's own settings, unless the user gave those. A key that fvflow cannot
honour is refused.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from fastvideo_core.config.settings import describe_validation_error, suggest_name
from fastvideo_core.downsample import shorten
from fastvideo_core.errors import RequestError
from fastvideo_core.files.file import File
from fastvideo_core.inputs.entry import Entry, Unused
from fastvideo_core.inputs.samples.settings import ScreeningSettings
from fastvideo_core.media.probe import Probe
from fastvideo_core.models.geometry import Geometry

TABLE_KEYS = ("video_jsonl_file", "image_jsonl_file", "metadata_file", "dataset_file")
FOLDER_KEYS = ("video_directory", "image_directory", "image_dir", "path", "data_root")

Count = Annotated[int, Field(gt=0, le=100_000)]
Pair = tuple[Count, Count]
Ratio = Annotated[float, Field(ge=0.01, le=100)]

# `layouts.trainer_configs` applies these keys as it lists the clips.
_LISTING_KEYS = {
    *TABLE_KEYS,
    *FOLDER_KEYS,
    *"caption_extension caption_prefix caption_suffix class_tokens id_token remove_common_llm_caption_prefixes".split(),
}
_HARMLESS_KEYS = {
    # Caches, debugging and the order of listing.
    *"cache_directory cache_info debug_dataset online_captions shuffle_metadata dataset_type".split(),
    # These only adjust a feature that is itself refused when it is turned on.
    *"keep_tokens keep_tokens_separator caption_separator token_warmup_min cache_shuffle_delimiter".split(),
    *"prior_loss_weight validation_seed no_resize_control control_resolution fp_latent_window_size".split(),
    # Each clip is retimed by its own timestamps, and resized and cropped to the multiples that the model needs.
    *"source_fps bucket_reso_steps reshape_mode".split(),
}
# Features that fvflow lacks, with the keys that turn them on. Such a key is accepted if it is false, zero or empty.
_UNSUPPORTED = {
    "masks the loss": "mask_path default_mask_file alpha_mask",
    "trains on control inputs": "control_directory control_path conditioning_data_dir",
    "marks regularisation images": "is_reg",
    "changes captions at random": (
        "shuffle_caption shuffle_tags cache_shuffle_num enable_wildcard secondary_separator token_warmup_step "
        "caption_tag_dropout_rate caption_dropout_every_n_epochs"
    ),
    "augments pictures": "flip_aug color_aug random_crop face_crop_aug_range",
    "is for another kind of model": "multiple_target fp_1f_clean_indices fp_1f_target_index fp_1f_no_post",
    "sets a share of the clips aside": "validation_split subsample_ratio",
}
_PURPOSES = {key: purpose for purpose, keys in _UNSUPPORTED.items() for key in keys.split()}

AnySettings = TypeVar("AnySettings", bound=ScreeningSettings)
Values = dict[str, Any]

_SETTINGS_FROM_FILES = (
    "max_height max_width aspect_buckets aspect_tolerance num_frames frame_buckets clips_per_video do_temporal_sample "
    "drop_short_ratio num_repeats"
).split()
_LISTS_OF_SIZES = ("size_buckets", "video_resolution_buckets", "image_resolution_buckets", "resolutions")
_COMMON_SHAPES = ((1, 1), (4, 3), (3, 2), (16, 9), (2, 1), (21, 9))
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


@dataclass(frozen=True, eq=False)
class TrainerDataset:
    """One dataset of another trainer's file, with the keys that it inherits."""

    config_name: str
    keys: Mapping[str, Any]  # the dataset's keys and values in the file
    files: frozenset[File]  # its clips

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
            return DatasetOptions.model_validate(self.keys)
        except ValidationError as error:
            problem = describe_validation_error(error, lambda place: place.partition(".")[0])
            raise RequestError(f"Cannot use {self.config_name}. {problem} Correct or remove that key.") from None


@dataclass(frozen=True, slots=True)
class TrainerConfig(Unused):
    """Another trainer's parsed dataset file. It travels among the entries as a notice, for `TrainerSettings.of`."""

    datasets: tuple[TrainerDataset, ...] = ()
    common_repeats: int = 1  # the greatest common divisor of all num_repeats; further repeats are copied entries


@dataclass(frozen=True)
class TrainerSettings:
    """The settings that an input's dataset files ask for. `preprocess` leaves out those that the user gave."""

    preprocess: Values = field(default_factory=dict)
    train: Values = field(default_factory=dict)
    left_to_input: Sequence[str] = ()  # settings that the user did not give, so a rerun takes them from the files
    datasets: Mapping[TrainerDataset, DatasetOptions] = field(default_factory=dict)

    @classmethod
    def of(cls, entries: Iterable[Entry], settings: ScreeningSettings, geometry: Geometry) -> "TrainerSettings":
        configs = [entry.problem for entry in entries if isinstance(entry.problem, TrainerConfig)]
        if not configs:
            return cls()
        datasets = {dataset: dataset.options() for config in configs for dataset in config.datasets}
        values = _preprocess_settings(datasets, settings, geometry)
        if not settings.is_given("num_repeats"):
            counts = {config.common_repeats for config in configs}
            if len(settings.input) > len(configs):
                counts.add(1)  # an input without a dataset file is not repeated
            if len(counts) > 1:
                raise RequestError(
                    "The inputs differ in num_repeats. List all their folders in one dataset file, "
                    "or give --num-repeats."
                )
            if counts != {1}:
                values["num_repeats"] = counts.pop()
        left_to_input = [name for name in _SETTINGS_FROM_FILES if not settings.is_given(name)]
        train = _common_values(datasets, "batch_size", lambda options: _if_set("train_batch_size", options.batch_size))
        train |= _common_values(
            datasets, "caption_dropout_rate", lambda options: _if_set("training_cfg_rate", options.caption_dropout_rate)
        )
        return cls({name: values[name] for name in left_to_input if name in values}, train, left_to_input, datasets)

    def applied_to(self, settings: AnySettings) -> AnySettings:
        return settings.model_copy(update=self.preprocess) if self.preprocess else settings

    def check_upscaling(self, file: File, name: str, probe: Probe) -> None:
        """Refuse a small clip whose dataset forbids upscaling, since fvflow gives all buckets the same area."""
        if not {"max_height", "max_width"} <= self.preprocess.keys():
            return
        if probe.width * probe.height * 1.1 >= self.preprocess["max_height"] * self.preprocess["max_width"]:
            return  # enlarging the area by up to a tenth is tolerated
        for dataset, options in self.datasets.items():
            if options.enable_bucket and options.bucket_no_upscale and file in dataset.files:
                raise RequestError(
                    f"{dataset.config_name} sets bucket_no_upscale, and {name} is only {probe.width}x{probe.height}. "
                    "fvflow gives all clips the same area. In the file, lower the resolution to that of the smallest "
                    "clip, or set bucket_no_upscale = false."
                )


def without_configs(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if not isinstance(entry.problem, TrainerConfig)]


def ratio_text(ratio: float) -> str:
    """Write a width over a height in small whole numbers, as in 16:9."""
    wide = Fraction(max(ratio, 1 / ratio)).limit_denominator(16)
    return f"{wide.numerator}:{wide.denominator}" if ratio >= 1 else f"{wide.denominator}:{wide.numerator}"


def _if_set(name: str, value: Any) -> Values:
    return {} if value is None else {name: value}


def _common_values(
    datasets: Mapping[TrainerDataset, DatasetOptions],
    keys: str,
    translate: Callable[[DatasetOptions], Values],
    flags: str = "",
) -> Values:
    """Translate one subject, such as the resolution, for each dataset, and refuse datasets that disagree on it.

    `keys` names the subject in the error message, and `flags` names the flags that would override it.
    """
    remedy = f", or give preprocess {flags}" if flags else ""
    common: Values = {}
    first_name = ""
    for dataset, options in datasets.items():
        try:
            values = translate(options)
        except ValueError as error:
            raise RequestError(f"In {dataset.config_name}, {error}{remedy}.") from None
        if common and values and values != common:
            raise RequestError(
                f"In {dataset.config_name}, {first_name} and {dataset.name} differ in {keys}, and fvflow has "
                f"one value for all clips. Make them the same in the file{remedy}."
            )
        if values and not common:
            common = values
            first_name = dataset.name
    return common


def _preprocess_settings(
    datasets: Mapping[TrainerDataset, DatasetOptions], settings: ScreeningSettings, geometry: Geometry
) -> Values:
    """Translate the datasets' size, shapes, lengths and windows, skipping each subject that the user has set."""
    values: Values = {}
    if not (settings.max_height and settings.max_width):
        flags = "--max-height and --max-width"
        values |= _common_values(datasets, "resolution", lambda options: _size_settings(options, geometry), flags)
    native_height, native_width, _, _ = geometry.native
    height = settings.max_height or values.get("max_height") or native_height
    width = settings.max_width or values.get("max_width") or native_width
    if not settings.aspect_buckets:
        keys = "enable_bucket or their aspect buckets"
        flags = "--aspect-buckets"
        values |= _common_values(datasets, keys, lambda options: _aspect_settings(options, height, width), flags)
    if not (settings.num_frames or settings.frame_buckets):
        keys = "target_frames, max_frames or frame_buckets"
        values |= _common_values(datasets, keys, lambda options: _length_settings(options, geometry), "--num-frames")
    if not settings.is_given("clips_per_video"):
        values |= _common_values(datasets, "frame_extraction", _window_settings, "--clips-per-video")
    return values


def _size_settings(options: DatasetOptions, geometry: Geometry) -> Values:
    resolutions = options.resolutions or ([options.resolution] if options.resolution else [])
    sizes = _pixel_buckets(options) or [(size, size) if isinstance(size, int) else size for size in resolutions]
    if not sizes:
        return {}
    areas = [width * height for width, height in sizes]
    if max(areas) > _SAME_AREA_FACTOR * min(areas):
        key = next(key for key in _LISTS_OF_SIZES if getattr(options, key))
        raise ValueError(f"{key} lists several resolutions, and fvflow trains at one. Keep one in the file")
    multiple = geometry.multiple
    width, height = (max(multiple, geometry.least_side, side // multiple * multiple) for side in sizes[0])
    return {"max_height": height, "max_width": width}


def _length_settings(options: DatasetOptions, geometry: Geometry) -> Values:
    if options.frame_extraction == "full":
        return {"num_frames": geometry.max_valid_frames(options.max_frames)}
    # diffusion-pipe's bucket of one frame is for pictures, which need no bucket here.
    buckets = [*(options.frame_buckets or []), *(frames for _, _, frames in options.size_buckets or [])]
    listed = [frames for frames in buckets if frames > 1]
    listed += options.target_frames or []
    listed += [frames for frames, _, _ in options.video_resolution_buckets or []]
    lengths = sorted({geometry.max_valid_frames(frames) for frames in listed})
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
    return {"aspect_buckets": tuple(dict.fromkeys(shapes))}


def _bucket_ratios(options: DatasetOptions) -> list[float]:
    """Return diffusion-pipe's aspect ratios: those listed, or else a geometric series from min_ar to max_ar."""
    if options.ar_buckets:
        return [value[0] / value[1] if isinstance(value, tuple) else value for value in options.ar_buckets]
    count = options.num_ar_buckets or 1
    step = (options.max_ar / options.min_ar) ** (1 / max(1, count - 1))
    return [options.min_ar * step**number for number in range(count)]


def _common_shapes(options: DatasetOptions, height: int, width: int) -> list[str]:
    """List the resolution's aspect ratio and the usual ones, wide and tall, within the file's limits on a side."""
    shapes = [(width, height)]
    portrait_shapes = [(ratio_height, ratio_width) for ratio_width, ratio_height in _COMMON_SHAPES]
    for ratio_width, ratio_height in [(height, width), *_COMMON_SHAPES, *portrait_shapes]:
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
    """Translate musubi-tuner's ways of taking windows from a video."""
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
