"""Resolving a request into the run that it stands for."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastvideo_core.config.settings import flag
from fastvideo_core.models.lora.files import LoraChoice
from fastvideo_core.models.model import Model
from fastvideo_core.training.data.datasets import Past
from fastvideo_core.training.data.held_out import Lineage
from fastvideo_core.training.defaults import as_before
from fastvideo_core.training.experts import other_expert_folder
from fastvideo_core.training.hyperparameters import RELEASED_DEFAULTS
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.saving.checkpoint_note import read_checkpoint
from fastvideo_core.training.saving.history import History
from fastvideo_core.training.settings import ResultSettings, TrainSettings

log = logging.getLogger(__name__)

_OF_A_DISTILLATION = ("guidance_scale", "negative_prompt", "flow_shift")


class _EarlierAttempt(NamedTuple):
    settings: Mapping[str, Any]
    defaulted: Sequence[str] | None  # None if its release did not record them


def defaulted_settings(given: TrainSettings) -> list[str]:
    """Name the settings that the user has left to the method or to its teacher."""
    names = [*RELEASED_DEFAULTS, *(_OF_A_DISTILLATION if given.method.distils else ())]
    return [name for name in names if getattr(given, name) is None]


def with_kept_defaults(settings: TrainSettings, defaulted: Sequence[str], history: History | None) -> TrainSettings:
    """Fill in the `defaulted` settings: as the run had them if they were defaults then too, or else as the method says.

    `history` is None for a run that discards its earlier attempts.
    """
    earlier = _earlier_attempt(settings, history)
    if earlier is None or not _trains_alike(earlier, settings):
        return settings.with_method_defaults()

    stored = RELEASED_DEFAULTS | dict(earlier.settings)
    kept = {name: stored.get(name) for name in defaulted if _was_default(name, stored, earlier)}
    if settings.learning_rate not in (None, stored["learning_rate"]) and stored["critic_learning_rate"]:
        kept.pop("critic_learning_rate", None)  # it follows the student's new rate
    values = {name: getattr(ResultSettings.parse(kept), name) for name in kept}
    return settings.model_copy(update=values).with_method_defaults()


def tell_kept_defaults(given: TrainSettings, resumed: TrainSettings, defaulted: Sequence[str]) -> None:
    """Name the `defaulted` settings that a run goes on with, and that a new run would not get."""
    fresh = given.with_method_defaults()
    if outdated := [flag(name) for name in defaulted if getattr(resumed, name) != getattr(fresh, name)]:
        log.warning("This run keeps the %s that it began with. A new run has other defaults.", ", ".join(outdated))


def _earlier_attempt(settings: TrainSettings, history: History | None) -> _EarlierAttempt | None:
    """Find the attempt that the run goes on from. The low-noise expert of a pair begins as the high-noise one did."""
    note = history.resumed_attempt(settings) if history else None
    if history is None and settings.resume_from_checkpoint:
        note = read_checkpoint(settings.resume_from_checkpoint)
    if note:
        return _EarlierAttempt(note.identity, note.defaulted)
    if history and history.exports and history.settings:  # release 0.1 left no other record beside its checkpoints
        return _EarlierAttempt(history.settings, None)
    other_expert = other_expert_folder(settings)
    if other_expert and settings.expert == "low":
        high = History.of(other_expert)
        if note := next(iter(high.checkpoints), high.beginning):
            return _EarlierAttempt(note.identity, note.defaulted)
    return None


def _trains_alike(earlier: _EarlierAttempt, settings: TrainSettings) -> bool:
    return all(earlier.settings.get(name) == getattr(settings, name) for name in ("objective", "lora_training"))


def _was_default(name: str, stored: Mapping[str, Any], earlier: _EarlierAttempt) -> bool:
    if earlier.defaulted is not None:
        return name in earlier.defaulted
    if name in RELEASED_DEFAULTS:
        return bool(stored[name] == RELEASED_DEFAULTS[name])
    return stored.get(name) is not None  # the default was the teacher's, which the record does not tell from a flag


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
    stays_with = history.stays_with(as_before(settings, history.settings), History.of(other) if other else None)
    return Past(stays_with, history.resumed_attempt(settings), seen)
