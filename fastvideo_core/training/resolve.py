"""Resolving a request into the settings, rows and identity of a run. The rest of training only reads the result.

A run's identity is all that affects its result. An attempt is one launch of the run. A resumed or extended run keeps
the defaults of its earlier attempts. `history` is None for a restart or a dry run, which ignore the run's folder.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastvideo_core.config.settings import flag
from fastvideo_core.keys import key_of
from fastvideo_core.models.defaults import FORMAT_1
from fastvideo_core.models.model import Model
from fastvideo_core.training.audio import with_audio_default
from fastvideo_core.training.checks import lora_layers, trained_component
from fastvideo_core.training.common_settings import LEGACY_DEFAULTS
from fastvideo_core.training.data.datasets import EarlierTraining, TrainingData
from fastvideo_core.training.data.held_out import Lineage
from fastvideo_core.training.experts import other_expert_folder
from fastvideo_core.training.network.lora import InitialLora
from fastvideo_core.training.parallel import World
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.saving.history import CheckpointMetadata, History, read_checkpoint
from fastvideo_core.training.saving.resume import identity_of
from fastvideo_core.training.settings import TrainSettings, with_epochs_as_steps

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenedRequest:
    """A request, with its models opened and their defaults applied. The run's folder and data are not yet read."""

    settings: TrainSettings
    model: Model
    component: str  # the transformer that is trained
    initial_lora: InitialLora
    starts: dict[str, Model]  # the model that each network starts as
    defaulted: list[str]  # the settings that the user has left to the method or its teacher


@dataclass(frozen=True)
class ResolvedRun:
    settings: TrainSettings
    data: TrainingData
    initial_metadata: CheckpointMetadata  # describes the run before its first step
    notices: list[str]  # about old defaults that the run keeps


class _EarlierAttempt(NamedTuple):
    settings: Mapping[str, Any]
    defaulted: Sequence[str] | None  # the settings that had no flag. None in releases 0.1 and 0.2


def open_request(requested: TrainSettings, model: Model, *, warns: bool = True) -> OpenedRequest:
    """Check the request of one run, and open the LoRAs and the models that it starts from."""
    requested = with_audio_default(requested, model)
    component = trained_component(requested, model)
    model = model.with_audio(bool(requested.with_audio))
    lora_layers(requested, model)  # raises if --lora-layers names audio layers, and the run has no sound
    initial_lora = InitialLora.of(requested, model, component)
    settings = initial_lora.settings.with_model_defaults(model, warns=warns)
    names = (*requested.method.defaults(requested), *requested.method.kept_defaults)
    defaulted = [name for name in names if getattr(requested, name) is None]
    starts = requested.method.starting_models(settings, model)
    return OpenedRequest(settings, model, component, initial_lora, starts, defaulted)


def resolve_run(request: OpenedRequest, history: History | None, world: World) -> ResolvedRun:
    """Fill in the remaining defaults, and choose the rows. One rank calls this for all."""
    settings = _with_kept_defaults(request, history)
    new_run_settings = request.settings.with_method_defaults()
    notices = []
    outdated = [flag(name) for name in request.defaulted if getattr(settings, name) != getattr(new_run_settings, name)]
    if outdated:
        notices.append(f"This run keeps the {', '.join(outdated)} that it began with. A new run has other defaults.")

    # The model's shift is recorded in checkpoints, and not in train_settings.json, which may serve another model.
    settings_with_shift = settings
    shift = request.model.defaults.training_shift
    if shift and shift != FORMAT_1.training_shift and settings.method.takes_model_shift and not settings.flow_shift:
        if _began_without_shift(settings, history):
            notices.append(
                f"This run keeps the shift of 3 that it began with. A new one would take the model's {shift:g}."
            )
        else:
            settings_with_shift = settings.model_copy(update={"flow_shift": shift})

    data = TrainingData(settings_with_shift, request.model, find_earlier_training(request, settings, history))
    exported, *others = (model.identity(request.component) for model in request.starts.values())
    base_key = exported if set(others) <= {exported} else key_of(exported, others)  # for all networks' starting weights
    initial_metadata = CheckpointMetadata(
        step=0,
        origin=settings.resume_from_checkpoint,
        identity=identity_of(settings_with_shift, request.model, data, base_key, request.initial_lora.choices, world),
        datasets=[source.label for source in data.sources],
        dataset_versions=[source.version for source in data.sources],
        held_out=data.held_out_ids,
        unscored=data.unscored_ids,
        rows=data.rows,
        trained_on=data.trained_on,
        defaulted=request.defaulted,
        data_ranks=world.data_size,
        order_state={},
    )
    settings = with_epochs_as_steps(settings, data.samples, data.tokens, world.size)
    return ResolvedRun(settings, data, initial_metadata, notices)


def find_earlier_training(request: OpenedRequest, settings: TrainSettings, history: History | None) -> EarlierTraining:
    """Collect the earlier training that affects the run's rows: its own, the other expert's and its base model's."""
    lineage = Lineage([location for location, _ in settings.datasets], settings.cache)
    seen = lineage.of_start(request.model, request.initial_lora.choices)
    origin = read_checkpoint(settings.resume_from_checkpoint)
    if origin:
        seen |= lineage.of_checkpoint(origin)

    # Count the other expert's footage as seen. The high-noise run trains first, so it does this only when it is new.
    other = other_expert_folder(settings)
    is_fresh = history is not None and not history.settings and settings.on_change != "restart"
    if other and (settings.expert == "low" or is_fresh):
        seen |= lineage.of_run(other)
    if history is None:
        return EarlierTraining(resumed=origin, seen=seen)

    seen |= lineage.of_run(RunFolder(settings.output_dir))
    # Epochs cannot be converted to steps before the data is open. If they are unchanged, reuse the last step count.
    if settings.max_train_epochs and history.settings.get("max_train_epochs") == settings.max_train_epochs:
        settings = settings.model_copy(update={"max_train_steps": history.settings["max_train_steps"]})
    version_sources = history.preferred_attempts(settings, History.of(other) if other else None)
    return EarlierTraining(version_sources, history.resumed_attempt(settings), seen)


def _began_without_shift(settings: TrainSettings, history: History | None) -> bool:
    """Whether the run resumes from an attempt that recorded no flow shift, and so used release 0.1's."""
    earlier = next(iter(history.checkpoints), history.initial_metadata) if history else None
    earlier = earlier or read_checkpoint(settings.resume_from_checkpoint)
    return earlier is not None and earlier.identity["flow_shift"] is None


def _with_kept_defaults(request: OpenedRequest, history: History | None) -> TrainSettings:
    """Fill in the unset settings. A resumed run keeps its earlier defaults, and the rest come from the method."""
    settings = request.settings
    earlier = _earlier_attempt(settings, history)
    kind_of_training = ("objective", "lora_training")
    if earlier is None or any(earlier.settings.get(name) != getattr(settings, name) for name in kind_of_training):
        return settings.with_method_defaults()

    stored = LEGACY_DEFAULTS | dict(earlier.settings)
    kept = {name: stored.get(name) for name in request.defaulted if _was_default(name, stored, earlier)}
    # After a change of --learning-rate, the defaults that were derived from it are derived again.
    if settings.learning_rate not in (None, stored["learning_rate"]):
        for name in settings.method.follow_learning_rate:
            if stored.get(name):
                kept.pop(name, None)
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in kept.items()}
    return settings.model_copy(update=values).with_method_defaults()


def _earlier_attempt(settings: TrainSettings, history: History | None) -> _EarlierAttempt | None:
    """Find the attempt whose defaults the run inherits. A pair's low-noise run inherits the high-noise run's."""
    checkpoint = history.resumed_attempt(settings) if history else read_checkpoint(settings.resume_from_checkpoint)
    if checkpoint:
        return _EarlierAttempt(checkpoint.identity, checkpoint.defaulted)
    if history and history.exports and history.settings:  # release 0.1 wrote no beginning.json
        return _EarlierAttempt(history.settings, None)
    other_expert = other_expert_folder(settings)
    if other_expert and settings.expert == "low":
        high = History.of(other_expert)
        if checkpoint := next(iter(high.checkpoints), high.initial_metadata):
            return _EarlierAttempt(checkpoint.identity, checkpoint.defaulted)
    return None


def _was_default(name: str, stored: Mapping[str, Any], earlier: _EarlierAttempt) -> bool:
    if earlier.defaulted is not None:
        return name in earlier.defaulted
    if name in LEGACY_DEFAULTS:
        return bool(stored[name] == LEGACY_DEFAULTS[name])
    return stored.get(name) is not None  # a default from the teacher cannot be told from a flag, so assume a default
