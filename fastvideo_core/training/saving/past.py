"""What came before an attempt: in its own folder, in the other expert's, and in the weights that it starts from."""

from collections.abc import Sequence

from fastvideo_core.models.lora_choice import LoraChoice
from fastvideo_core.models.model import Model
from fastvideo_core.training import lengths
from fastvideo_core.training.data.datasets import Past
from fastvideo_core.training.data.lineage import Lineage
from fastvideo_core.training.experts import other_expert_folder
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.saving.checkpoint_note import read_checkpoint
from fastvideo_core.training.saving.history import History
from fastvideo_core.training.settings import TrainSettings


def past_of(settings: TrainSettings, model: Model, loras: Sequence[LoraChoice], history: History | None) -> Past:
    """`loras` are those of --init-lora. `history` is None for a restart or a dry run, which ignore the run's folder."""
    lineage = Lineage([location for location, _ in settings.datasets], settings.cache)
    seen = lineage.of_start(model, loras)
    origin = read_checkpoint(settings.resume_from_checkpoint) if settings.resume_from_checkpoint else None
    if origin:
        seen |= lineage.of_checkpoint(origin)

    # The high-noise expert is trained first. Once it has begun, or restarts, the other one follows it.
    other = other_expert_folder(settings)
    is_fresh = history is not None and not history.settings and settings.on_change != "restart"
    if other and (settings.expert == "low" or is_fresh):
        seen |= lineage.of_run(other)
    if history is None:
        return Past(resumed=origin, seen=seen)

    seen |= lineage.of_run(RunFolder(settings.output_dir))
    stays_with = history.stays_with(lengths.as_before(settings, history.settings), History.of(other) if other else None)
    return Past(stays_with, history.resumed_attempt(settings), seen)
