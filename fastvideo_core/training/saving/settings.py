"""The settings that say what a run stores, and how it goes on from there."""

from typing import Any, Literal

from pydantic import (
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from fastvideo_core.config.settings import Location, Settings


class SavingSettings(Settings):
    heading = "Checkpoints and exports"

    checkpointing_steps: NonNegativeInt = 500
    """Save a checkpoint every so many steps, and always after the last."""
    checkpoints_total_limit: PositiveInt = 2
    """Keep only this many of the newest checkpoints."""
    weight_only_checkpointing_steps: NonNegativeInt = 0
    """Also export the model every so many steps, as export-STEP/."""
    snapshot_steps: NonNegativeInt | None = None
    """Write a LoRA by itself every so many steps, as export-STEP/. Default: every --checkpointing-steps."""
    snapshot_epochs: PositiveFloat | None = None
    """The same in epochs, in place of --snapshot-steps."""
    resume_from_checkpoint: Location | None = None
    """Start from this checkpoint's folder. Without it, or with `latest`, the run resumes from its own newest."""
    on_change: Literal["stop", "restart", "continue"] = "stop"
    """What to do when the data, the base weights or a setting that affects the result differ from the checkpoint's."""
    export_adapter_only: bool = False
    """For a LoRA, export only its own files, without the merged model."""
    stall_seconds: PositiveFloat = 900
    """End the ranks when a forward and backward pass takes longer. Loading, saving and validation may take any time."""

    @field_validator("resume_from_checkpoint", mode="before")
    @classmethod
    def _latest_is_the_default(cls, given: Any) -> Any:
        return None if given in ("", "latest") else given
