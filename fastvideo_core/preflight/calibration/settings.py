from typing import Annotated

from pydantic import Field, PositiveInt

from fastvideo_core.config.settings import CommaSeparated, Location
from fastvideo_core.inputs.samples.settings import Task
from fastvideo_core.preprocess.settings import DatasetSettings


class CalibrationSettings(DatasetSettings):
    """The flags of preprocess, so that what is measured is what it would do."""

    heading = "Calibration"
    main_flags = ("preprocess_task", "max_samples", "step_counts", "output_file")

    preprocess_task: Task = "ode_trajectory"
    """What each row would hold. Without rollouts, only the encoders are timed."""
    output_dir: Location = Field("calibration", validate_default=True)
    """Accepted, so that preprocess's flags carry over. Nothing is written there."""
    max_samples: PositiveInt = 3
    """How many of the input's samples to measure on."""
    step_counts: Annotated[tuple[PositiveInt, ...], CommaSeparated] = (12, 16, 24, 32, 48)
    """Each solver is tried with each of these that suits it."""
    reference_steps: PositiveInt = 192
    """Steps of the multistep rollout that errors are measured against."""
    output_file: Location | None = None
    """Write the result to this file, for `fvflow plan --calibration`."""
