"""The settings of sampling videos, and of a validation."""

from typing import Annotated, Self

from cyclopts import Parameter
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from fastvideo_core.config.settings import Location, each_as_text
from fastvideo_core.families.settings import ModelSettings
from fastvideo_core.models.model import Model
from fastvideo_core.rollout.settings import Guidance, GuidanceSettings
from fastvideo_core.sources.prompt_options import PromptOptions
from fastvideo_core.sources.settings import Charset

MAX_VIDEOS_OF_A_PROMPT = 10_000
MAX_VIDEO_PIXELS = 2**32  # of all frames together: 500 frames of 4K


def _not_blank(prompt: str) -> str:
    if not prompt.strip():
        raise ValueError("it is empty. If it comes from a shell variable, check that the variable is set")
    return prompt.strip()


# Words without quotes must not become a prompt each.
Prompts = Annotated[tuple[str, ...], each_as_text(_not_blank), Parameter(consume_multiple=False)]


class SamplingSettings(GuidanceSettings, ModelSettings):
    """The size of generated videos, and how they are sampled."""

    heading = "Sampling"

    height: PositiveInt | None = None
    """Height of the videos, in pixels. Default: each prompt's own, or the dataset's, or the model's."""
    width: PositiveInt | None = None
    """Width of the videos, in pixels. Default: each prompt's own, or the dataset's, or the model's."""
    num_frames: PositiveInt | None = None
    """Length of the videos, in frames. Default: each prompt's own, or the dataset's, or the model's."""
    fps: PositiveFloat | None = None
    """Frame rate of the videos. Default: each prompt's own, or the dataset's, or the model's."""
    num_inference_steps: PositiveInt | None = None
    """Sampling steps. Default: each row's own, or the model's, 50 for Wan. A student always takes its own."""
    flow_shift: PositiveFloat | None = None
    """How far the sampling steps crowd towards high noise. Default: the shift of the model's own scheduler."""
    vae_tiling: bool = False
    """Decode in tiles, to save memory. Default: only after running out of it."""
    charset: Charset = None
    """The encoding of the prompts' file, if it is not Unicode, such as gbk. Default: the dataset's."""

    @model_validator(mode="after")
    def _of_a_possible_size(self) -> Self:
        if (self.height or 1) * (self.width or 1) * (self.num_frames or 1) > MAX_VIDEO_PIXELS:
            raise ValueError(
                f"a video would be past the limit of {MAX_VIDEO_PIXELS:,} pixels. Lower --num-frames, --height or "
                "--width"
            )
        return self

    def with_options(self, options: PromptOptions) -> Self:
        """Return the settings for one prompt, whose own options come first."""
        return self.model_copy(update=options.given())

    def guidance_for(self, model: Model) -> Guidance:
        """Complete the scales with the model's defaults, and refuse those that do not suit it."""
        return self.guidance(model.defaults, len(model.transformers))


class PromptSettings(SamplingSettings):
    """Prompts that have no references."""

    heading = "Prompts"

    prompt: Prompts = ()
    """What the video shows, in quotes. [trigger] stands for the model's trigger word. May be repeated."""
    prompt_file: Location | None = None
    """Prompts as lines, a table, JSON, YAML or TOML. Each may have its own size, seed, guidance and images."""
    image: Location | None = None
    """The first frame, for a model that takes one. Without --height and --width, the video takes its shape."""
    last_image: Location | None = None
    """The last frame, for an FLF2V model."""


class ValidationSettings(SamplingSettings):
    """Which videos to generate, and the score that they must reach."""

    heading = "Validation"

    output_dir: Location
    """Where the videos and ssim.json are written."""
    validation_dataset_file: Location | None = None
    """Prompts, with optional references. Default: the dataset's validation file, or else its first clips."""
    data_path: Location | None = None
    """The dataset whose size, length and rate the references take. Default: the one that the export was trained on."""
    max_samples: PositiveInt | None = None
    """Generate at most this many videos. Default: all of a validation file, or 4 of a dataset's clips."""
    min_ssim: float | None = Field(None, ge=-1, le=1)
    """Fail unless the mean SSIM against the references reaches this. Default: report without gating."""
    compare_with_base: bool | None = None
    """Also score the model that an export was trained from, on the same cases and noise. Default: in a pipeline."""
