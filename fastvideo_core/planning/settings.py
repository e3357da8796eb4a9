from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, StringConstraints

from fastvideo_core.media.decoder import DEFAULT_TIMEOUT
from fastvideo_core.models.settings import Convolutions, ModelSettings, PlainPrecision, Precision
from fastvideo_core.rollout.settings import RolloutSettings
from fastvideo_core.settings import CommaSeparated, Location, Settings
from fastvideo_core.sources.settings import SourceSettings
from fastvideo_core.store.lease import DEFAULT_SECONDS

Aspect = Annotated[str, StringConstraints(pattern=r"^(auto|[1-9]\d{0,8}:[1-9]\d{0,8})$")]


def _text_means_text_only(task: Any) -> Any:
    return "text_only" if task == "text" else task


Task = Annotated[Literal["t2v", "i2v", "text_only", "ode_trajectory"], BeforeValidator(_text_means_text_only)]


class WindowSettings(Settings):
    max_height: PositiveInt | None = None
    """The exact height of a sample. Default: the model's own, 480 for Wan2.1."""
    max_width: PositiveInt | None = None
    """The exact width of a sample. Default: the model's own, 832 for Wan2.1."""
    num_frames: PositiveInt | None = None
    """Frames in a sample. Default: the longest frame bucket, or else the model's own, 81 for Wan2.1."""
    train_fps: PositiveFloat | None = None
    """The rate that every clip is retimed to. Default: the model's own, 16 for Wan2.1."""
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
    reject_blank: bool = False
    """Reject a sample whose every frame is one flat colour."""
    reject_static: bool = False
    """Reject a video sample in which nothing moves."""
    decode_timeout: PositiveFloat = DEFAULT_TIMEOUT
    """Seconds that probing or decoding one sample may take."""


class EncodingSettings(Settings):
    preprocess_task: Task = "t2v"
    """What each row holds."""
    validation_dataset_file: Location | None = None
    """Also encode these prompts, and their images, into validation_parquet_dataset/."""
    normalize_latents: bool = False
    """Store normalised latents. FastVideo expects raw ones."""
    latent_sampling: Literal["mean", "sample"] = "mean"
    """Store the mean of the VAE's posterior, or a seeded sample from it."""
    storage_dtype: Literal["float32", "bfloat16"] = "float32"
    """bfloat16 halves the size. FastVideo reads only float32."""
    vae_precision: Precision = "auto"
    """The VAE's precision; auto is tf32 on CUDA, which is what diffusers computes there, and fp32 on a CPU."""
    vae_convolutions: Convolutions = "auto"
    """auto is winograd on a CPU in fp32, and else stock. A VAE that winograd does not suit falls back to stock."""
    image_encoder_precision: PlainPrecision = "fp32"
    """The precision of CLIP."""
    preprocess_video_batch_size: PositiveInt = 1
    """Clips in one VAE call. Halved when memory runs out."""
    text_batch_size: PositiveInt = 16
    """Captions in one text encoder call. Halved when memory runs out."""
    dataloader_num_workers: NonNegativeInt = 2
    """Clips that each worker fetches and decodes ahead of its models."""


class OutputSettings(Settings):
    output_dir: Location
    """The dataset's folder or URL: new, empty, or written by fvflow."""
    samples_per_file: PositiveInt | None = None
    """The most samples in a new shard. Default: a 64th of the new samples, from 8 to 256."""
    flush_frequency: PositiveInt | None = None
    """Save work at least every so many samples. A shard is saved when it is done, so this bounds shards too."""
    max_shard_mb: PositiveFloat = 1024
    """The most megabytes in a shard, unless it has a single row."""
    max_failed: NonNegativeInt = 0
    """How many samples may fail without failing the run."""
    retries: NonNegativeInt = 2
    """How often a failed sample or shard is tried again. A shard's last retry isolates its samples."""
    force: bool = False
    """Go ahead even if most stored rows would be discarded."""
    lease_seconds: float = Field(DEFAULT_SECONDS, ge=1)
    """How long after this run's last heartbeat a run on another machine may take the dataset over."""


class DatasetSettings(
    RolloutSettings, EncodingSettings, ContentSettings, WindowSettings, OutputSettings, SourceSettings, ModelSettings
):
    """Everything that decides what a dataset holds and how it is written."""

    aliases: ClassVar[Mapping[str, str]] = {"data_merge_path": "input"}
    inert = frozenset(
        "model_type dataset text_max_length text_encoder_name group_frame group_resolution use_image_num "
        "num_latent_t training_cfg_rate".split()
    )

    @classmethod
    def stored(cls, settings: Mapping[str, Any], location: str) -> Self:
        """From a manifest's, for the dataset where it is now and this machine's own cache."""
        known = {name: settings[name] for name in settings.keys() & cls.model_fields.keys() - {"cache_dir"}}
        return cls.parse(known | {"output_dir": location})
