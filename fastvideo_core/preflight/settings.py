"""The settings of `fvflow doctor`, `fvflow calibrate` and `fvflow init`."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from fastvideo_core.config.settings import CommaSeparated, Location, Settings, Text
from fastvideo_core.inputs.samples.settings import Task
from fastvideo_core.models.families.settings import ModelPath, ModelSettings
from fastvideo_core.models.variants import RACE, VariantOverrides
from fastvideo_core.preprocess.settings import DatasetSettings


class DoctorSettings(ModelSettings):
    """What `fvflow doctor` tries."""

    heading = "Checks"
    main_flags = ("model_path", "output_dir")

    model_path: ModelPath = "tiny"
    """The model to try. It is downloaded if need be. The tiny one proves the machine, but says little of its speed."""
    output_dir: Location | None = None
    """Also try this folder or URL. Nothing is left there."""
    variants: VariantOverrides = (RACE,)
    """race tries every variant anew. stock, or a pin such as training=stock, leaves races out."""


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


class InitSettings(Settings):
    """Where a first config goes, and what is not to be chosen for the user."""

    main_flags = ("output_file", "trigger_word", "model_path", "gpu_memory", "ignore_columns")

    output_file: Location = Field("fvflow.yaml", validate_default=True)
    """Where the config is written. A file that is there is never replaced."""
    trigger_word: Text | None = None
    """The word that calls up what the LoRA learns."""
    model_path: ModelPath | None = None
    """The model to train. Default: the largest Wan2.1 T2V that fits the GPUs."""
    gpu_memory: PositiveFloat | None = None
    """Plan for GPUs of so many GiB. Default: this machine's, or without any 24."""
    ignore_columns: Annotated[tuple[str, ...], CommaSeparated] = ()
    """Read a table as if it lacked these columns, such as num_repeats,mask. The config then does so too."""
