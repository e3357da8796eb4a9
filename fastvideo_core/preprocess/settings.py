"""The settings of preprocessing. Each field is a flag of `fvflow preprocess`, and its docstring is the flag's help."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fastvideo_core.config.settings import CommaSeparated, Location, Settings
from fastvideo_core.dataset.lease import DEFAULT_SECONDS
from fastvideo_core.inputs.samples.settings import ScreeningSettings
from fastvideo_core.models.defaults import PlainPrecision, Precision
from fastvideo_core.models.families.settings import ModelSettings
from fastvideo_core.sampling.settings import RolloutSettings


class EncodingSettings(Settings):
    """How the encoders compute, and how their results are stored."""

    heading = "What a row holds"

    encode_like: Literal["makers", "fastvideo"] | None = None
    """Clean captions and resize CLIP's images as the model's makers or FastVideo do. Default: as stored, or makers."""
    normalize_latents: bool = False
    """Store normalised latents. FastVideo expects raw latents for Wan; those of LTX-2 are always normalised."""
    latent_sampling: Literal["mean", "sample"] = "mean"
    """Store the mean of the VAE's posterior, or a seeded sample from it."""
    storage_dtype: Literal["float32", "bfloat16"] = "float32"
    """Data type of the stored tensors. bfloat16 halves their size, but FastVideo reads only float32."""
    vae_precision: Precision = "auto"
    """The VAE's precision; auto is fp32 on a CPU, and on CUDA checked-fp16: fp16 where a check finds that safe."""
    image_encoder_precision: PlainPrecision = "fp32"
    """Precision of the CLIP image encoder."""
    extra_parts: Annotated[tuple[str, ...], CommaSeparated] = ()
    """Names of your own parts (entry points of `fvflow.parts`) to compute as well. Each becomes a column."""


class RecipeSettings(RolloutSettings, EncodingSettings, ModelSettings):
    """Every setting that a part's key or value may depend on, apart from the sample."""


class BatchSettings(Settings):
    """How much a worker takes on at once."""

    heading = "Speed and memory"

    preprocess_video_batch_size: PositiveInt = 1
    """Number of clips in one VAE call. It is halved when memory runs out."""
    text_batch_size: PositiveInt = 16
    """Number of captions in one text encoder call. It is halved when memory runs out."""
    dataloader_num_workers: NonNegativeInt = 2
    """Number of clips that each worker fetches and decodes ahead of its models."""


class OutputSettings(Settings):
    """Where a dataset goes, how it is sharded, and what a failure does."""

    heading = "Shards and failures"

    output_dir: Location
    """The dataset's folder or URL: new, empty, or written by fvflow."""
    samples_per_file: PositiveInt | None = None
    """Maximum number of samples in a shard. Default: a 64th of the new samples, from 8 to 256; 256 when merging."""
    flush_frequency: PositiveInt | None = None
    """Maximum number of samples between saves. Work is saved by shard, so this also limits a shard's size."""
    max_shard_mb: PositiveFloat = 1024
    """Maximum size of a shard, in megabytes. A shard with a single row may be larger."""
    commit_seconds: NonNegativeFloat = 120
    """Seconds between commits of the finished shards. The interval grows to a tenth of the run's time so far."""
    max_failed: NonNegativeInt = 0
    """How many samples may fail without failing the run."""
    retries: NonNegativeInt = 2
    """Number of retries of a failed sample or shard. A shard's last retry runs each sample by itself."""
    force: bool = False
    """Go ahead even if most stored rows would be discarded."""
    lease_seconds: float = Field(DEFAULT_SECONDS, ge=1)
    """Seconds after this run's last heartbeat until a run on another machine may take the dataset over."""


class DatasetSettings(BatchSettings, OutputSettings, RecipeSettings, ScreeningSettings):
    """Everything that decides what a dataset holds and how it is written."""

    aliases: ClassVar[Mapping[str, str]] = {
        "data_merge_path": "input",
        "dataset_path": "input",
        "dataset_output_dir": "output_dir",
        "workload_type": "preprocess_task",
    }
    ignored_keys = frozenset(
        "model_type dataset text_max_length text_encoder_name group_frame group_resolution use_image_num "
        "num_latent_t training_cfg_rate mode dataset_type video_loader_type".split()
    )
    refused: ClassVar[Mapping[str, str]] = {"dry_run": "`fvflow plan` takes the same flags, and changes nothing."}

    @classmethod
    def field_name(cls, key: str) -> str:
        return super().field_name(key.removeprefix("preprocess."))
