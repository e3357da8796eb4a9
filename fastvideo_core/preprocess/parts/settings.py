"""The settings that decide a row's tensors."""

from typing import Annotated, Literal

from fastvideo_core.config.settings import CommaSeparated, Settings
from fastvideo_core.models.defaults import PlainPrecision, Precision
from fastvideo_core.models.families.settings import ModelSettings
from fastvideo_core.sampling.settings import RolloutSettings


class EncodingSettings(Settings):
    """How the encoders compute, and how their results are stored."""

    heading = "What a row holds"

    encode_like: Literal["makers", "fastvideo"] | None = None
    """Whose way of cleaning captions and resizing for CLIP to follow. Default: the stored dataset's, or else makers."""
    normalize_latents: bool = False
    """Store normalised latents. FastVideo expects raw ones of Wan; LTX-2's are always normalised."""
    latent_sampling: Literal["mean", "sample"] = "mean"
    """Store the mean of the VAE's posterior, or a seeded sample from it."""
    storage_dtype: Literal["float32", "bfloat16"] = "float32"
    """bfloat16 halves the size. FastVideo reads only float32."""
    vae_precision: Precision = "auto"
    """The VAE's precision; auto is tf32 on CUDA, which is what diffusers computes there, and fp32 on a CPU."""
    image_encoder_precision: PlainPrecision = "fp32"
    """The precision of CLIP."""
    extra_parts: Annotated[tuple[str, ...], CommaSeparated] = ()
    """Also compute these parts of your own, each into a column. They are entry points of `fvflow.parts`."""


class RecipeSettings(RolloutSettings, EncodingSettings, ModelSettings):
    """Every setting that a part's key or value may depend on, apart from the sample."""
