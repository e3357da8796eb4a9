"""The settings that decide which samples an input gives."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from fastvideo_core.config.settings import Location, Name, Settings, Text, each_as_text
from fastvideo_core.files.archives import is_archive
from fastvideo_core.files.locations import absolute, is_local, redact_url
from fastvideo_core.files.rejections import Reason, Rejection
from fastvideo_core.inputs.entry import is_media
from fastvideo_core.inputs.samples.folder_settings import (
    AspectBuckets,
    Folders,
    FrameBuckets,
    Repeats,
    Resolutions,
    Share,
    check_one_size,
)
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.media.decoder import DEFAULT_TIMEOUT
from fastvideo_core.media.probe import Measures
from fastvideo_core.models.control import ControlFormat
from fastvideo_core.models.families.settings import ModelSettings

# The thresholds of --reject-blank and --reject-static, in 8-bit levels. Compression noise stays below them.
BLANK_CONTRAST = 2.0
STATIC_MOTION = 0.5


Task = Annotated[
    Literal["t2v", "i2v", "flf2v", "text_only", "ode_trajectory"],
    BeforeValidator(lambda task: "text_only" if task == "text" else task),
]


class WindowSettings(Settings):
    """The size, length and frame rate of a sample, and the limits on which videos can give one."""

    heading = "Size and length"

    max_height: PositiveInt | None = None
    """Exact height of a sample, in pixels. Default: the model's own, 480 for Wan2.1."""
    max_width: PositiveInt | None = None
    """Exact width of a sample, in pixels. Default: the model's own, 832 for Wan2.1."""
    resolutions: Resolutions = ()
    """Sizes at each of which every clip is trained: 832x480, or 512 for that square's area in the clip's shape."""
    num_frames: PositiveInt | None = None
    """Frames in a sample. Default: the longest frame bucket, or else the model's own, 81 for Wan2.1."""
    train_fps: PositiveFloat | None = None
    """Frame rate that every clip is resampled to, in frames per second. Default: the model's own, 16 for Wan2.1."""
    untagged_hd: Literal["bt601", "bt709"] | None = None
    """Colour matrix of HD videos that have no colour tag. Players assume bt709. Default: bt601, as in FastVideo."""
    aspect_buckets: AspectBuckets = ()
    """Give each clip the nearest of these aspect ratios, at the same area: width:height such as 16:9,1:1, or auto."""
    bucket_no_upscale: bool = False
    """Train a clip that has fewer pixels than a sample at its own size, instead of enlarging it."""
    frame_buckets: FrameBuckets = ()
    """Shorter lengths, in frames, for videos that cannot fill num_frames, such as 33,49. The longest fit is used."""
    all_frame_buckets: bool = False
    """Train a video at every length that it fills, and not only at the longest."""
    clips_per_video: PositiveInt = 1
    """Cut a long video into up to this many windows that do not overlap, each a sample."""
    do_temporal_sample: bool = False
    """Start each window at a random, seeded position instead of at the beginning of the video."""
    aspect_tolerance: float = Field(1.5, ge=1)
    """Without aspect buckets, reject a video whose shape is further than this factor from the target's."""
    video_length_tolerance_range: PositiveFloat | None = None
    """Reject a video that is more than this many times as long as a sample. Default: no limit."""
    speed_factor: PositiveFloat = 1.0
    """Multiplies video_length_tolerance_range, as in FastVideo. It does not change the speed of playback."""
    drop_short_ratio: float = Field(1.0, ge=0, le=1)
    """Fraction of the too short videos to reject, from 0 to 1. The others keep as many frames as they have."""
    min_resolution: PositiveInt | None = None
    """Reject a clip whose shorter side has fewer pixels than this."""
    control_downscale: int = Field(1, ge=1, le=16)
    """Store each control at a height and width this many times smaller than its clip's. 2 trains and samples faster."""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        check_one_size(self.resolutions, self.max_height, self.max_width)
        return self


class FilterSettings(Settings):
    """The filters that need decoded frames."""

    heading = "Filters"

    reject_blank: bool = False
    """Reject a sample whose every frame is one flat colour."""
    reject_static: bool = False
    """Reject a video sample in which nothing moves."""
    decode_timeout: PositiveFloat = DEFAULT_TIMEOUT
    """Seconds that probing or decoding one sample may take."""


def is_list_file(exclusion: str) -> bool:
    """Tell whether a value of --exclude is a file that lists patterns, rather than a pattern itself."""
    return exclusion.lower().endswith((".txt", ".lst", ".list")) or (
        os.path.isfile(exclusion) and not is_media(exclusion) and not is_archive(exclusion)
    )


def _absolute_exclusion(exclusion: str) -> str:
    """Make a path absolute, since a rerun may start elsewhere. A bare name is kept: it may match in any subfolder."""
    is_path = "/" in exclusion.rstrip("/") and os.path.exists(exclusion) and not os.path.isabs(exclusion)
    return absolute(exclusion) if is_list_file(exclusion) or is_path or not is_local(exclusion) else exclusion


class SelectionSettings(Settings):
    """Which of the input's samples are taken, and what is added to their captions."""

    heading = "Choosing and captioning"

    trigger_word: Text | None = None
    """Word to put before each caption that lacks it, or in place of [trigger]. Changing it re-encodes only the text."""
    default_caption: Text | None = None
    """Caption for clips that have none. Default: such clips are rejected."""
    exclude: Annotated[tuple[str, ...], each_as_text(_absolute_exclusion)] = ()
    """Leave out these files or folders: a name, a pattern such as '*_old.mp4', or a .txt with one on each line."""
    num_repeats: Repeats | None = None
    """How many times training uses each row in an epoch. Default: as another trainer's dataset file says, or once."""
    max_samples: PositiveInt | None = None
    """Preprocess only this many samples, as a trial. A later run without this limit reuses their rows."""


class WeightingSettings(Settings):
    """Which parts of the input have settings of their own, and which parts of a clip count."""

    heading = "Folders and masks"

    folders: Folders = ()
    """Folders with their own size, length, repeats, masks or is_reg: a list in a config, or a JSON object for each."""
    mask_path: Location | None = None
    """A folder of pictures or videos with the clips' names. Training learns where they are white, and not the black."""
    mask_min_value: Share | None = None
    """The weight of a mask's black, from 0 to 1. Default: 0."""


class TaskSettings(Settings):
    """Which kind of rows a dataset has."""

    heading = "What a row holds"

    preprocess_task: Task = "t2v"
    """The kind of training that the rows are for, which decides what each row holds."""
    validation_dataset_file: Location | None = None
    """A prompt file whose prompts and images are also encoded, into validation_parquet_dataset/."""
    with_audio: bool | None = None
    """Store the clips' sound too. No picture is encoded again for it. Default: as stored, or if the model has sound."""
    compute_control: Name | None = None
    """Compute a control for an in-context LoRA from each clip: edges, or a part of your own, such as depth."""


class ScreeningSettings(
    TaskSettings,
    FilterSettings,
    WeightingSettings,
    SelectionSettings,
    WindowSettings,
    SourceSettings,
    ModelSettings,
):
    """Every setting that decides which samples a dataset's input gives."""

    @model_validator(mode="after")
    def _check_masks_have_a_loss(self) -> Self:
        has_masks = self.mask_path or any(folder.mask_path for folder in self.folders)
        if has_masks and self.input_kind != "clips":
            raise ValueError(f"masks weight the loss on clips, and {self.preprocess_task} has none. Remove mask_path")
        return self

    @model_validator(mode="after")
    def _check_controls_have_clips(self) -> Self:
        if self.compute_control and not self.reads_controls:
            raise ValueError(
                f"a control belongs to a clip, and {self.preprocess_task} has none. Remove compute_control"
            )
        return self

    @property
    def reads_controls(self) -> bool:
        return self.input_kind == "clips"

    @property
    def control_format(self) -> ControlFormat:
        """How controls are prepared, if the samples have any."""
        return ControlFormat(downscale=self.control_downscale, computed=self.compute_control)

    @property
    def input_kind(self) -> Literal["clips", "either", "prompts"]:
        if self.preprocess_task == "text_only":
            return "prompts"
        return "either" if self.preprocess_task == "ode_trajectory" else "clips"

    @property
    def needs_captions(self) -> bool:
        return not (self.default_caption or any(folder.default_caption for folder in self.folders))

    @classmethod
    def stored(cls, settings: Mapping[str, Any]) -> Self:
        """Rebuild the settings from those in a dataset's manifest, but with this machine's own cache folder."""
        values = {name: settings[name] for name in settings.keys() & cls.model_fields.keys() - {"cache_dir"}}
        # Ignore unsupported table columns. They would stop a new build, but this dataset exists already.
        values["ignore_columns"] = [*values.get("ignore_columns", ()), "all"]
        for name in values.keys() & {"input", "exclude"}:
            values[name] = [redact_url(location) for location in values[name]]
        for name in values.keys() & {"model_path", "media_root", "validation_dataset_file"}:
            values[name] = values[name] and redact_url(values[name])
        return cls.parse(values)


def content_rejection(measures: Measures, frames: int, settings: FilterSettings) -> Rejection | None:
    if settings.reject_blank and measures.contrast < BLANK_CONTRAST:
        detail = f"Its contrast is {measures.contrast:.1f} levels, under {BLANK_CONTRAST:g}."
        return Rejection(Reason.BLANK, f"{detail} Leave out --reject-blank to keep it.")
    if settings.reject_static and frames > 1 and measures.motion < STATIC_MOTION:
        detail = f"Its frames differ by {measures.motion:.2f} levels, under {STATIC_MOTION:g}."
        return Rejection(Reason.STATIC, f"{detail} Leave out --reject-static to keep it.")
    return None
