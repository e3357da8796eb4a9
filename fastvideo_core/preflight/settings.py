"""The settings of `fvflow doctor`, `fvflow calibrate` and `fvflow init`."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from fastvideo_core.config.settings import CommaSeparated, Location, Name, Text
from fastvideo_core.inputs.samples.settings import Task
from fastvideo_core.models.families.settings import ModelChoice, ModelPath, ModelSettings
from fastvideo_core.models.variants import RACE, VariantOverrides
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.process.cards import GpuMemory
from fastvideo_core.sampling.solver_choice import MEASURED_SAMPLES


class DoctorSettings(ModelSettings):
    """The model and the storage that `fvflow doctor` checks, besides the machine."""

    heading = "Checks"
    main_flags = ("model_path", "output_dir")

    model_path: ModelPath = "tiny"
    """The model to check, downloaded if need be. The tiny model tests the machine, but says little of its speed."""
    output_dir: Location | None = None
    """A folder or URL whose storage is checked too. Nothing is left there."""
    variants: VariantOverrides = (RACE,)
    """Which kernel variants to use. race benchmarks all of them anew; stock, or training=stock, skips that."""


class CalibrationSettings(DatasetSettings):
    """The settings of `fvflow calibrate`. They include those of preprocess, so that the same work is measured."""

    heading = "Calibration"
    main_flags = ("preprocess_task", "max_samples", "step_counts", "output_file")

    preprocess_task: Task = "ode_trajectory"
    """What each row would hold. Without rollouts, only the encoders are timed."""
    output_dir: Location = Field("calibration", validate_default=True)
    """Accepted, so that preprocess's flags carry over. Nothing is written there."""
    max_samples: PositiveInt = MEASURED_SAMPLES
    """How many of the input's samples to measure on."""
    step_counts: Annotated[tuple[PositiveInt, ...], CommaSeparated] = ()
    """Measure every solver at these numbers of steps. Default: search for the cheapest solver, as preprocess does."""
    reference_steps: PositiveInt | None = None
    """Steps of the multistep rollout that errors are measured against. Default: 64, or more if a trial needs it."""
    output_file: Location | None = None
    """Write the calibration to this file, for `fvflow plan --calibration`."""


class InitSettings(ModelChoice):
    """Where `fvflow init` writes its config, and the choices that the user makes instead of leaving them to it."""

    heading = "Config"
    main_flags = (
        "output_file",
        "trigger_word",
        "model_path",
        "gpu_memory",
        "host_memory",
        "ignore_columns",
        "compute_control",
    )

    output_file: Location = Field("fvflow.yaml", validate_default=True)
    """Where the config is written. A file that is there is never replaced."""
    objective: Literal["flow_matching", "dmd"] = "flow_matching"
    """flow_matching writes a config for `fvflow run`. dmd writes one for `fvflow distill`, of a LoRA for 4 steps."""
    trigger_word: Text | None = None
    """The word that is put before each caption, and later calls up what the LoRA has learned."""
    model_path: ModelPath | None = None  # type: ignore[assignment]
    """The model to train. Default: Wan2.2 T2V A14B if it fits, or else Wan2.1 1.3B. tiny is for practice on a CPU."""
    gpu_memory: GpuMemory | None = None
    """Each GPU's memory to plan for: GiB, or a card such as rtx4090. Default: this machine's, or 24 without a GPU."""
    host_memory: PositiveFloat | None = None
    """The host memory to plan for, in GiB. Default: this machine's, or 32 if it has no GPU."""
    ignore_columns: Annotated[tuple[str, ...], CommaSeparated] = ()
    """Read a table as if it lacked these columns, such as num_repeats,mask. The config then does so too."""
    compute_control: Name | None = None
    """Plan an in-context LoRA whose controls are computed from the clips: edges, or a part of your own."""
