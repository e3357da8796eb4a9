from pydantic import Field, PositiveFloat, PositiveInt

from fastvideo_core.config.settings import Location
from fastvideo_core.families.settings import ModelSettings
from fastvideo_core.models.model import Model
from fastvideo_core.rollout.settings import Guidance, GuidanceSettings


class ValidationSettings(GuidanceSettings, ModelSettings):
    """Which videos to generate, and the score that they must reach."""

    heading = "Validation"

    output_dir: Location
    """Where the videos and ssim.json are written."""
    validation_dataset_file: Location | None = None
    """Prompts, with optional references. Default: the dataset's validation file, or else its first clips."""
    data_path: Location | None = None
    """The dataset whose size, length and rate the references take. Default: the one that the export was trained on."""
    height: PositiveInt | None = None
    """Overrides the height of the dataset and of the validation file."""
    width: PositiveInt | None = None
    """Overrides the width of the dataset and of the validation file."""
    num_frames: PositiveInt | None = None
    """Overrides the length of the dataset and of the validation file."""
    fps: PositiveFloat | None = None
    """Overrides the dataset's frame rate."""
    num_inference_steps: PositiveInt | None = None
    """Sampling steps. Default: each row's own, or 50. A causal student always takes its own."""
    max_samples: PositiveInt | None = None
    """Generate at most this many videos. Default: all of a validation file, or 4 of a dataset's clips."""
    vae_tiling: bool = False
    """Decode in tiles, to save memory. Default: only after running out of it."""
    min_ssim: float | None = Field(None, ge=-1, le=1)
    """Fail unless the mean SSIM against the references reaches this. Default: report without gating."""
    compare_with_base: bool | None = None
    """Also score the model that an export was trained from, on the same cases and noise. Default: in a pipeline."""

    def guidance_for(self, model: Model) -> Guidance:
        """Complete the scales with the model's defaults, and refuse those that do not suit it."""
        return self.guidance(model.family.defaults(model), len(model.transformers))
