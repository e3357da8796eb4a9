"""The settings of sampling videos, and of a validation."""

from typing import Annotated

from cyclopts import Parameter
from pydantic import Field, PositiveFloat, PositiveInt

from fastvideo_core.config.settings import Location, each_as_text
from fastvideo_core.families.settings import ModelSettings
from fastvideo_core.models.model import Model
from fastvideo_core.rollout.settings import Guidance, GuidanceSettings
from fastvideo_core.sources.settings import Charset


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
    """Overrides the height of the dataset and of the prompts' file."""
    width: PositiveInt | None = None
    """Overrides the width of the dataset and of the prompts' file."""
    num_frames: PositiveInt | None = None
    """Overrides the length of the dataset and of the prompts' file."""
    fps: PositiveFloat | None = None
    """Overrides the dataset's frame rate."""
    num_inference_steps: PositiveInt | None = None
    """Sampling steps. Default: each row's own, or the model's, 50 for Wan. A student always takes its own."""
    vae_tiling: bool = False
    """Decode in tiles, to save memory. Default: only after running out of it."""
    charset: Charset = None
    """The encoding of the prompts' file, if it is not Unicode, such as gbk. Default: the dataset's."""

    def guidance_for(self, model: Model) -> Guidance:
        """Complete the scales with the model's defaults, and refuse those that do not suit it."""
        return self.guidance(model.defaults, len(model.transformers))


class PromptSettings(SamplingSettings):
    """Prompts that have no references."""

    heading = "Prompts"

    prompt: Prompts = ()
    """What the video shows, in quotes. [trigger] stands for the model's trigger word. May be repeated."""
    prompt_file: Location | None = None
    """A file with a prompt on each line, or a validation file, whose rows may have their own image and size."""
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
