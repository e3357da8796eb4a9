"""The settings of validation videos and logging. Only a distilled student's size changes what is learned."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from fastvideo_core.config.settings import CommaSeparated, Location, Settings
from fastvideo_core.inputs.settings import Charset
from fastvideo_core.models.defaults import SamplingSolver
from fastvideo_core.models.geometry import Geometry, Shape
from fastvideo_core.sampling.settings import Sigmas
from fastvideo_core.training.network.settings import BLANK_IN_FORMS


class MonitoringSettings(Settings):
    heading = "Validation and logging"

    log_validation: bool = Field(False, **BLANK_IN_FORMS)
    """Generate validation videos during training. Giving their steps or their prompts implies this."""
    validation_steps: PositiveInt = Field(100, **BLANK_IN_FORMS)
    """Validate at step 0, every so many steps, and after the last."""
    validation_preprocessed_path: Location | None = None
    """The validation parquet. Default: the first dataset's validation_parquet_dataset/."""
    validation_dataset_file: Location | None = None
    """Prompts and references. Default: those of the validation parquet. Without that, they are encoded at the start."""
    charset: Charset = None
    """The encoding of the validation file, if it is not Unicode. Default: the dataset's."""
    validation_sampling_steps: Annotated[tuple[PositiveInt, ...], CommaSeparated] = ()
    """Sample each prompt with each of these numbers of steps. Default: each row's own, or the model's."""
    validation_guidance_scale: NonNegativeFloat | None = None
    """Classifier-free guidance in validation. Default: the model's own. A student uses none."""
    validation_flow_shift: PositiveFloat | None = None
    """How far the steps of validation videos crowd towards high noise. Default: what the model's makers publish."""
    validation_solver: SamplingSolver | None = None
    """The solver of validation videos, as in `fvflow generate`. Default: that of the model's makers."""
    validation_sigmas: Sigmas = ()
    """The noise levels of validation videos, such as 1,0.9,0.6, in place of their steps and flow shift."""
    num_height: PositiveInt | None = None
    """The height of validation videos, and of a distilled student's samples. Default: the dataset's, or a row's."""
    num_width: PositiveInt | None = None
    """The width of validation videos, and of a distilled student's samples. Default: the dataset's, or a row's."""
    num_frames: PositiveInt | None = None
    """The frames in validation videos, and in a distilled student's samples. Default: the dataset's, or a row's."""
    vae_tiling: bool = False
    """Decode validation videos in tiles, to save memory. Default: only after running out of it."""
    held_out_steps: PositiveInt = 100
    """Measure the held-out loss every so many steps, and after the last."""
    wandb_mode: Literal["offline", "online", "disabled"] | None = None
    """Where W&B logs to. Default: $WANDB_MODE, or else offline. metrics.jsonl is always written."""
    tracker_project_name: str = "fvflow"
    """The W&B project."""
    wandb_run_name: str | None = None
    """The W&B run's name. Default: the name of the run's folder."""


def video_shape(settings: MonitoringSettings, geometry: Geometry, default: Shape) -> Shape:
    """Return the latents' [C, t, h, w] that the flags ask for, with `default` for the sides that they leave open."""
    given = settings.num_frames, settings.num_height, settings.num_width
    geometry.check_frames("--num-frames", settings.num_frames or 1)
    geometry.check_side("--num-height", settings.num_height or 0)
    geometry.check_side("--num-width", settings.num_width or 0)
    channels, *asked = geometry.latent_shape(*(side or 1 for side in given))
    return channels, *(new if flag else old for flag, new, old in zip(given, asked, default[1:], strict=True))
