"""The settings of `fvflow compare`."""

from typing import Annotated

from pydantic import Field, PositiveInt

from fastvideo_core.config.settings import CommaSeparated, Location
from fastvideo_core.models.families.settings import ModelPath
from fastvideo_core.sampling.video_settings import PromptSettings


class GridSettings(PromptSettings):
    """Which of a run's snapshots to compare, and on what."""

    heading = "Comparing"

    output_dir: Location | None = None
    """Receives report.html and the videos, which a later comparison reuses. Default: comparison/ in the run."""
    strengths: Annotated[tuple[float, ...], CommaSeparated, Field(min_length=1)] = (1.0,)
    """Show a LoRA at each of these, such as 0.6,1."""
    steps: Annotated[tuple[PositiveInt, ...], CommaSeparated] = ()
    """The snapshots to show, such as 500,1000. Default: up to 8 that are evenly spaced, and the best."""
    model_path: ModelPath | None = None  # type: ignore[assignment]
    """The base model, if it has moved. Other weights are refused. Default: the one that the run was trained from."""


class ComparisonSettings(GridSettings):
    """The settings of `fvflow compare`, and its run."""

    run: Location
    """The --output-dir of `fvflow train` or `fvflow run`. It may still be training."""
