"""Where a run starts, and whether that is still the run that was asked for."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastvideo_core.config.settings import flag
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.models.defaults import FORMAT_1
from fastvideo_core.models.model import Model
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.data.order import Order
from fastvideo_core.training.method import EXPORTED
from fastvideo_core.training.network.lora import alpha_of
from fastvideo_core.training.network.sharding import uses_bf16
from fastvideo_core.training.parallel import World
from fastvideo_core.training.run_folder import EXPORT
from fastvideo_core.training.saving.checkpoints import (
    Checkpoint,
    DamagedCheckpointError,
    load_checkpoint,
    read_checkpoint,
)
from fastvideo_core.training.saving.export import has_form
from fastvideo_core.training.saving.history import History
from fastvideo_core.training.settings import ResultSettings, TrainSettings
from fastvideo_core.training.trainer import Trainer

log = logging.getLogger(__name__)

_DATA, _BASE, _BATCH, _NETWORKS = "data", "base_weights", "global_batch", "networks"
_SIZE = "size"  # of the videos that a student samples
_STRUCTURE = ("expert", "lora_training", "lora_rank", "lora_layers", _NETWORKS)  # these decide which tensors there are
_ORDER = (_DATA, "seed", "loader", "pack_tokens", "held_out_samples", "num_latent_t")
_RESTART = "Give --on-change restart to discard the run's checkpoints and results, or another --output-dir."


@dataclass(frozen=True)
class Start:
    """Where a run starts."""

    checkpoints: list[Checkpoint]  # what the run may resume from, best first
    discards: bool = False  # the folder's checkpoints and results
    is_done: bool = False  # the folder has the result, though no checkpoint


def with_shift(settings: TrainSettings, model: Model, history: History) -> TrainSettings:
    """Fill in the model's own shift, if none is given. A run that has recorded none had the first release's."""
    shift = model.defaults.training_shift
    if settings.flow_shift or not settings.method.takes_model_shift or shift in (None, FORMAT_1.training_shift):
        return settings
    if (then := _earlier(settings, history)) and then.identity["flow_shift"] is None:
        log.warning("This run keeps the shift of 3 that it began with. A new one would take the model's %g.", shift)
        return settings
    return settings.model_copy(update={"flow_shift": shift})


def holds_out_videos(settings: TrainSettings, history: History) -> bool:
    """A run that the first release began held out single rows, and goes on with those."""
    then = _earlier(settings, history)
    return not then or then.held_out is not None or then.identity["held_out_samples"] != settings.held_out_samples


def _earlier(settings: TrainSettings, history: History) -> Checkpoint | None:
    origin = settings.resume_from_checkpoint
    return next(iter(history.checkpoints), None) or history.beginning or (read_checkpoint(origin) if origin else None)


def beginning(
    settings: TrainSettings, data: TrainingData, base_weights: str, world: World, init_lora: Sequence[Any] = ()
) -> Checkpoint:
    """Describe the run before its first step."""
    identity = settings.model_dump(mode="json", include={*ResultSettings.model_fields, "seed"}) | {
        "mixed_precision": "bf16" if uses_bf16(settings, world.device) else "no",
        "lora_rank": settings.lora_rank if settings.lora_training else None,
        "lora_alpha": alpha_of(settings) if settings.lora_training else None,
        _DATA: [[source.key, source.repeats] for source in data.sources],
        "init_lora": list(init_lora),
        _BASE: base_weights,
        _BATCH: settings.train_batch_size * settings.gradient_accumulation_steps * world.data_size,
    }
    if networks := settings.method.named("trained"):
        identity[_NETWORKS] = networks
    if settings.method.distils:
        identity[_SIZE] = list(data.largest_shape)
    return Checkpoint(
        step=0,
        origin=settings.resume_from_checkpoint,
        identity=identity,
        datasets=[source.label + f" x {source.repeats}" * (source.repeats > 1) for source in data.sources],
        dataset_versions=[source.version for source in data.sources],
        held_out=data.held_out_ids if data.holds_out_videos else None,
        data_ranks=world.data_size,
        order_state={},
    )


def start(settings: TrainSettings, now: Checkpoint, history: History) -> Start:
    """Decide where the run starts, or refuse it. Nothing in its folder is changed."""
    own, restarts = history.checkpoints, settings.on_change == "restart"
    if not own:
        return _without_checkpoints(settings, now, history)
    if now.origin and own[0].origin != now.origin:
        if own[0].location != now.origin and not restarts:
            raise RequestError(
                f"The run has a checkpoint of its own, at step {own[0].step}. Leave out --resume-from-checkpoint to go "
                f"on from there, or give --on-change restart to discard it for {now.origin}, or another --output-dir."
            )
        return Start(_from_origin(settings, now), discards=own[0].location != now.origin)
    differences = _differences(settings, own[0], now)
    if restarts and differences:
        return _again(settings, now, differences)
    _check(settings, own[0], now)
    if differences := _overtaken(settings, history):
        return _again(settings, now, differences)
    return Start([each for each in own if _identity(each) == _identity(own[0])])


def restore(
    found: list[Checkpoint],
    now: Checkpoint,
    trainer: Trainer,
    order: Order,
    world: World,
    on_damage: Callable[[Checkpoint], None],
) -> Checkpoint:
    """Load the first checkpoint that is sound. Every rank calls this."""
    for checkpoint in found:
        with_average = bool(checkpoint.identity["ema_decay"])
        tensors = trainer.tensors(with_average=with_average)
        try:
            load_checkpoint(checkpoint, tensors, world)
        except DamagedCheckpointError as error:
            log.warning("%s, so it is passed over.", error)
            on_damage(checkpoint)
            continue
        for network, optimiser in trainer.optimisers.items():
            updates = checkpoint.updates.get(network, checkpoint.step)
            optimiser.restored(updates, with_average=with_average or network != EXPORTED)
        if all(_identity(checkpoint)[name] == now.identity[name] for name in _ORDER):
            order.restore(checkpoint.order_state)
        return checkpoint
    if found[0].location == now.origin:
        raise WorkError(f"{now.origin} is damaged. Restore it, or give another --resume-from-checkpoint.")
    raise _no_sound_checkpoint(found[0].location)


def _no_sound_checkpoint(newest: str) -> WorkError:
    return WorkError(f"{newest} is damaged, and there is no other. Restore it, or give --on-change restart.")


def _without_checkpoints(settings: TrainSettings, now: Checkpoint, history: History) -> Start:
    """Decide for a folder without checkpoints. People delete them to free space, so its export may be the only copy."""
    if history.beginning:
        differences = _differences(settings, history.beginning, now)
        if history.beginning.origin != now.origin:
            differences["origin"] = f"--resume-from-checkpoint was {history.beginning.origin or 'unset'}"
    else:
        differences = {name: f"{flag(name)} has changed" for name in history.changed_settings(settings)}
    note, is_finished = history.exports.get(EXPORT), history.has_finished or EXPORT in history.exports
    if note and history.exported_steps != settings.max_train_steps:
        differences["max_train_steps"] = f"--max-train-steps was {history.exported_steps}"
    elif note and not has_form(note, settings):
        differences["export"] = "the export was written with other --export flags"
    elif is_finished and not (note and history.summary):
        differences["export"] = "the export or the summary is missing or damaged"
    if is_finished and not differences:
        return Start([], is_done=True)
    if history.damaged:
        if settings.on_change != "restart":
            raise _no_sound_checkpoint(history.damaged[-1])
        return _again(settings, now, {"checkpoints": "no checkpoint is sound"})
    if differences and (is_finished or history.exports):
        return _again(settings, now, differences)
    if history.exports:
        log.warning("There is no checkpoint, so training starts again. Each export stays until it is made anew.")
    return Start(_from_origin(settings, now))


def _overtaken(settings: TrainSettings, history: History) -> dict[str, str]:
    if (steps := history.exported_steps) <= settings.max_train_steps:
        return {}
    return {"max_train_steps": f"the export has had {steps} steps, more than --max-train-steps"}


def _again(settings: TrainSettings, now: Checkpoint, differences: dict[str, str]) -> Start:
    """Start again and discard the results, but only on the user's word."""
    reasons = "; ".join(differences.values())
    if settings.on_change != "restart":
        raise RequestError(
            f"{settings.output_dir} holds results that no checkpoint could bring back, and {reasons}. {_RESTART}"
        )
    found = _from_origin(settings, now)
    log.warning("Starting again, since %s.", reasons)
    return Start(found, discards=True)


def _from_origin(settings: TrainSettings, now: Checkpoint) -> list[Checkpoint]:
    """Return the checkpoint that the user named, if any."""
    if not now.origin:
        return []
    if not (given := read_checkpoint(now.origin)):
        raise RequestError(f"{now.origin} is not a whole fvflow checkpoint. Give a folder in a run's checkpoints/.")
    _check(settings, given, now)
    return [given]


def _check(settings: TrainSettings, then: Checkpoint, now: Checkpoint) -> None:
    differences = _differences(settings, then, now)
    can_continue = differences.keys().isdisjoint((*_STRUCTURE, "max_train_steps"))
    if differences and not (settings.on_change == "continue" and can_continue):
        remedies = [f"Give --on-change continue to carry its weights on from step {then.step}."] * can_continue
        remedies.append(
            "Leave out --resume-from-checkpoint to do without it." if then.location == now.origin else _RESTART
        )
        raise RequestError(
            f"{then.location} is from another run: {'; '.join(differences.values())}. {' '.join(remedies)}"
        )
    if differences:
        log.warning("Continuing from step %d although %s.", then.step, "; ".join(differences.values()))
    elif (before := then.identity[_BATCH]) != (after := now.identity[_BATCH]):
        log.warning("With this many ranks, the global batch changes from %d to %d.", before, after)


def _identity(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return what decides a run's result. A setting that is newer than the checkpoint was at its default."""
    return ResultSettings().model_dump(mode="json") | {_NETWORKS: [], _SIZE: None} | checkpoint.identity


def _differences(settings: TrainSettings, then: Checkpoint, now: Checkpoint) -> dict[str, str]:
    def shown(value: Any) -> str:
        return "unset" if value in (None, []) else str(value)

    earlier = _identity(then)
    special = {
        _DATA: f"the dataset was {', '.join(then.datasets)} and is {', '.join(now.datasets)} with other content",
        _BASE: "the teacher's, the critic's or " * settings.method.distils + "the base model's weights have changed",
        _SIZE: "the student samples videos of another size",
        "init_lora": "--init-lora is another file, or has another strength",
        _NETWORKS: "the method trains other networks",
        _BATCH: f"the global batch was {then.identity[_BATCH]} and is {now.identity[_BATCH]}",
    }
    differences = {
        name: special.get(name) or f"{flag(name)} was {shown(before)} and is {shown(after)}"
        for name, after in (now.identity | {_NETWORKS: _identity(now)[_NETWORKS]}).items()
        if (before := earlier[name]) != after and (name != _BATCH or then.data_ranks == now.data_ranks)
    }
    if then.step > settings.max_train_steps:
        differences["max_train_steps"] = f"it has had {then.step} steps, more than --max-train-steps"
    return differences
