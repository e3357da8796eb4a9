"""The settings of `fvflow init`."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from fastvideo_core.config.settings import CommaSeparated, Location, Settings, Text
from fastvideo_core.models.families.settings import ModelPath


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
