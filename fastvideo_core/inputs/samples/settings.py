"""The settings that decide which samples an input gives."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, StringConstraints

from fastvideo_core.config.settings import CommaSeparated, Location, Settings, Text, each_as_text
from fastvideo_core.files.archives import is_archive
from fastvideo_core.files.locations import absolute, is_local, redact_url
from fastvideo_core.files.rejections import Reason, Rejection
from fastvideo_core.inputs.entry import is_media
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.media.decoder import DEFAULT_TIMEOUT
from fastvideo_core.media.probe import Measures
from fastvideo_core.models.families.settings import ModelSettings

Aspect = Annotated[str, StringConstraints(pattern=r"^(auto|[1-9]\d{0,8}:[1-9]\d{0,8})$")]

# In 8-bit levels; compression noise on a flat or frozen picture stays below these.
BLANK_CONTRAST = 2.0
STATIC_MOTION = 0.5


def _text_means_text_only(task: Any) -> Any:
    return "text_only" if task == "text" else task


Task = Annotated[Literal["t2v", "i2v", "flf2v", "text_only", "ode_trajectory"], BeforeValidator(_text_means_text_only)]


class WindowSettings(Settings):
    """The size, length and rate of a sample, and which videos can give one."""

    heading = "Size and length"

    max_height: PositiveInt | None = None
    """The exact height of a sample. Default: the model's own, 480 for Wan2.1."""
    max_width: PositiveInt | None = None
    """The exact width of a sample. Default: the model's own, 832 for Wan2.1."""
    num_frames: PositiveInt | None = None
    """Frames in a sample. Default: the longest frame bucket, or else the model's own, 81 for Wan2.1."""
    train_fps: PositiveFloat | None = None
    """The rate that every clip is retimed to. Default: the model's own, 16 for Wan2.1."""
    untagged_hd: Literal["bt601", "bt709"] | None = None
    """The colour matrix of HD video that names none. Players take bt709. Default: bt601, as FastVideo does."""
    aspect_buckets: Annotated[tuple[Aspect, ...], CommaSeparated] = ()
    """Give each clip the nearest of these shapes, at the same area: width:height such as 16:9,9:16,1:1, or auto."""
    frame_buckets: Annotated[tuple[PositiveInt, ...], CommaSeparated] = ()
    """Shorter lengths for videos that cannot fill num_frames, such as 33,49. Each takes the longest that fits."""
    clips_per_video: PositiveInt = 1
    """Cut a long video into up to this many windows that do not overlap, each a sample."""
    do_temporal_sample: bool = False
    """Start each window at a seeded place instead of at the beginning."""
    aspect_tolerance: float = Field(1.5, ge=1)
    """Without aspect buckets, reject a video whose shape is further than this factor from the target's."""
    video_length_tolerance_range: PositiveFloat | None = None
    """Reject a video that is more than this many times as long as a sample. Default: no limit."""
    speed_factor: PositiveFloat = 1.0
    """Multiplies that limit, as in FastVideo. It does not change the speed of playback."""
    drop_short_ratio: float = Field(1.0, ge=0, le=1)
    """The share of too short videos that is rejected. The others keep as many frames as they have."""
    min_resolution: PositiveInt | None = None
    """Reject a clip whose shorter side has fewer pixels than this."""


class ContentSettings(Settings):
    """The filters that need decoded frames."""

    heading = "Filters"

    reject_blank: bool = False
    """Reject a sample whose every frame is one flat colour."""
    reject_static: bool = False
    """Reject a video sample in which nothing moves."""
    decode_timeout: PositiveFloat = DEFAULT_TIMEOUT
    """Seconds that probing or decoding one sample may take."""


def is_list_file(exclusion: str) -> bool:
    return exclusion.lower().endswith((".txt", ".lst", ".list")) or (
        os.path.isfile(exclusion) and not is_media(exclusion) and not is_archive(exclusion)
    )


def _located(exclusion: str) -> str:
    """A rerun may begin in another folder. A bare name stays as it is, since it may match in every subfolder."""
    is_path = "/" in exclusion.rstrip("/") and os.path.exists(exclusion) and not os.path.isabs(exclusion)
    return absolute(exclusion) if is_list_file(exclusion) or is_path or not is_local(exclusion) else exclusion


class SelectionSettings(Settings):
    """Which of the input's samples are taken, and what is added to their captions."""

    heading = "Choosing and captioning"

    trigger_word: Text | None = None
    """Put this before each caption that lacks it, or where one says [trigger]. Changing it encodes only text."""
    default_caption: Text | None = None
    """The caption of clips that have none. Default: they are rejected."""
    exclude: Annotated[tuple[str, ...], each_as_text(_located)] = ()
    """Leave out these files or folders: a name, a pattern such as '*_old.mp4', or a .txt with one on each line."""
    num_repeats: PositiveInt | None = None
    """Training takes each row so many times in an epoch. Default: as another trainer's dataset file says, or once."""
    max_samples: PositiveInt | None = None
    """For a trial, take only so many samples. A later run without it reuses their rows."""


class TaskSettings(Settings):
    """Which kind of rows a dataset has."""

    heading = "What a row holds"

    preprocess_task: Task = "t2v"
    """What each row holds."""
    validation_dataset_file: Location | None = None
    """Also encode these prompts, and their images, into validation_parquet_dataset/."""


class ScreeningSettings(
    TaskSettings, ContentSettings, SelectionSettings, WindowSettings, SourceSettings, ModelSettings
):
    """All that it takes to get from a dataset's input to its samples."""

    @property
    def input_kind(self) -> Literal["clips", "either", "prompts"]:
        if self.preprocess_task == "text_only":
            return "prompts"
        return "either" if self.preprocess_task == "ode_trajectory" else "clips"

    @property
    def needs_captions(self) -> bool:
        return not self.default_caption

    @classmethod
    def stored(cls, settings: Mapping[str, Any]) -> Self:
        """Read them from a manifest's settings, with this machine's own cache."""
        known = {name: settings[name] for name in settings.keys() & cls.model_fields.keys() - {"cache_dir"}}
        # The rows exist already, so what would stop a new build must not stop reading where they came from.
        known["ignore_columns"] = [*known.get("ignore_columns", ()), "all"]
        for name in known.keys() & {"input", "exclude"}:
            known[name] = [redact_url(each) for each in known[name]]
        for name in known.keys() & {"model_path", "media_root", "validation_dataset_file"}:
            known[name] = known[name] and redact_url(known[name])
        return cls.parse(known)


def content_rejection(measures: Measures, frames: int, settings: ContentSettings) -> Rejection | None:
    if settings.reject_blank and measures.contrast < BLANK_CONTRAST:
        detail = f"Its contrast is {measures.contrast:.1f} levels, under {BLANK_CONTRAST:g}."
        return Rejection(Reason.BLANK, f"{detail} Leave out --reject-blank to keep it.")
    if settings.reject_static and frames > 1 and measures.motion < STATIC_MOTION:
        detail = f"Its frames differ by {measures.motion:.2f} levels, under {STATIC_MOTION:g}."
        return Rejection(Reason.STATIC, f"{detail} Leave out --reject-static to keep it.")
    return None
