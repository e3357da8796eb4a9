"""The settings of `fvflow evaluate`."""

from typing import Annotated

from pydantic import Field

from fastvideo_core.config.settings import Location, OneOrMore
from fastvideo_core.inputs.settings import ReadingSettings
from fastvideo_core.measures.settings import MeasureSettings
from fastvideo_core.models.families.settings import ModelPath
from fastvideo_core.sampling.video_settings import MAX_VIDEOS_OF_A_PROMPT, PromptSettings


class EvaluationSettings(MeasureSettings, ReadingSettings, PromptSettings):
    """Which videos or models to evaluate, and the clips that they are compared with."""

    heading = "Evaluating"

    videos: Annotated[tuple[ModelPath, ...], OneOrMore, Field(min_length=1)]
    """What to evaluate: one or more inputs as for --input, or models, exports and runs, which are then sampled."""
    output_dir: Location
    """The folder for report.html, the tables, and the videos and features that later runs reuse."""
    reference: Annotated[tuple[Location, ...], OneOrMore] = ()
    """Real clips or pictures, as for --input, for likeness, distribution_distance and copying. May be repeated."""
    model_path: ModelPath | None = None  # type: ignore[assignment]
    """A base model to evaluate first. With it, each .safetensors file among the videos is a LoRA for this model."""
    num_videos: int | None = Field(None, gt=0, le=MAX_VIDEOS_OF_A_PROMPT)
    """Number of videos from each model for each prompt. Default: 2, or enough for 16 in all; with --vbench, 5."""
    vbench: bool = False
    """Also write the videos under the names that VBench's tool expects, and show the command that scores them."""
