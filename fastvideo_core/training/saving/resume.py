"""Where a run starts, and whether that is still the run that was asked for."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastvideo_core.config.settings import flag
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.models.model import Model
from fastvideo_core.training.common_settings import ResultSettings
from fastvideo_core.training.data.datasets import TrainingData, row_contents
from fastvideo_core.training.data.held_out import recorded_dataset
from fastvideo_core.training.method import EXPORTED
from fastvideo_core.training.network.lora import alpha_of
from fastvideo_core.training.network.sharding import uses_bf16
from fastvideo_core.training.parallel import World
from fastvideo_core.training.run_folder import EXPORT
from fastvideo_core.training.saving.checkpoints import DamagedCheckpointError, load_checkpoint
from fastvideo_core.training.saving.history import CheckpointMetadata, History, read_checkpoint
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.trainer import Trainer

log = logging.getLogger(__name__)

_DATA, _BASE, _BATCH, _NETWORKS = "data", "base_weights", "global_batch", "networks"
_ADDED = "added_rows"  # the datasets have all the rows that they had, and more
_SIZE = "size"  # of the videos that a student samples
_STRUCTURE = ("expert", "lora_training", "lora_rank", "lora_layers", _NETWORKS)  # these decide which tensors there are
_ORDER = (_DATA, "seed", "loader", "pack_tokens", "held_out_samples", "num_latent_t")
_RESTART = "Give --on-change restart to discard the run's checkpoints and results, or another --output-dir."
_IN_A_CONFIG = "In a config, set such a flag in this run's section, as in `on_change: restart` under `train`."


@dataclass(frozen=True)
class Start:
    """Where a run starts."""

    checkpoints: list[CheckpointMetadata]  # what the run may resume from, best first
    discards: bool = False  # the folder's checkpoints and results
    is_changed: bool = False  # it goes on from weights that were trained on other rows, or in another way
    is_done: bool = False  # the folder has the result, though no checkpoint


@dataclass(frozen=True)
class _Request:
    """What is asked for, and what the run's folder holds."""

    settings: TrainSettings
    model: Model
    now: CheckpointMetadata
    history: History


def identity_of(
    settings: TrainSettings, model: Model, data: TrainingData, base_weights: str, init_lora: Sequence[Any], world: World
) -> dict[str, Any]:
    """Return all that decides a run's result, as its checkpoints record it."""
    identity = settings.model_dump(mode="json", include=settings.result_fields) | {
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
    if settings.method.generated_shape(settings, model.geometry, data.largest_shape):
        identity[_SIZE] = list(data.largest_shape)
    return identity


def start(settings: TrainSettings, model: Model, now: CheckpointMetadata, history: History) -> Start:
    """Decide where the run starts, or refuse it. Nothing in its folder is changed."""
    request = _Request(settings, model, now, history)
    own = history.checkpoints
    restarts = settings.on_change == "restart"
    if not own:
        return _without_checkpoints(request)
    if now.origin and own[0].origin != now.origin:
        if own[0].location != now.origin and not restarts:
            raise RequestError(
                f"The run has a checkpoint of its own, at step {own[0].step}. Leave out --resume-from-checkpoint to go "
                f"on from there, or give --on-change restart to discard it for {now.origin}, or another --output-dir."
            )
        return _from_origin(request, discards=own[0].location != now.origin)
    differences = _differences(request, own[0])
    if restarts and differences:
        return _again(request, differences)
    _check(request, own[0], differences)
    if overtaken := _overtaken(settings, history):
        return _again(request, overtaken)
    newest = _identity(request, own[0])
    return Start([each for each in own if _identity(request, each) == newest], is_changed=bool(differences))


def restore(
    start: Start,
    now: CheckpointMetadata,
    trainer: Trainer,
    world: World,
    on_damage: Callable[[CheckpointMetadata], None],
) -> CheckpointMetadata:
    """Load the first checkpoint that is sound. Every rank calls this."""
    for checkpoint in start.checkpoints:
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
        # After a change the average warms up again, or it would hide what the weights learn from here on.
        trainer.optimiser.resume_average(0 if start.is_changed else checkpoint.averaged_updates, checkpoint.step)
        return checkpoint
    newest = start.checkpoints[0].location
    if newest == now.origin:
        raise WorkError(f"{now.origin} is damaged. Restore it, or give another --resume-from-checkpoint.")
    raise _no_sound_checkpoint(newest)


def has_same_order(then: CheckpointMetadata, now: CheckpointMetadata, data: TrainingData) -> bool:
    """Whether the checkpoint's place in the order of samples still means the same."""
    if then.rows is None and data.leaves_out_stills:  # releases 0.1 and 0.2 trained on them
        return False
    earlier = ResultSettings().model_dump(mode="json") | then.identity
    return all(earlier[name] == now.identity[name] for name in _ORDER)


def _no_sound_checkpoint(newest: str) -> WorkError:
    return WorkError(f"{newest} is damaged, and there is no other. Restore it, or give --on-change restart.")


def _without_checkpoints(request: _Request) -> Start:
    """Decide for a folder without checkpoints. People delete them to free space, so its export may be the only copy."""
    settings = request.settings
    history = request.history
    if history.beginning:
        differences = _differences(request, history.beginning)
        if history.beginning.origin != request.now.origin:
            differences["origin"] = f"--resume-from-checkpoint was {history.beginning.origin or 'unset'}"
    else:
        differences = {name: f"{flag(name)} has changed" for name in history.changed_settings(settings)}
    export = history.exports.get(EXPORT)
    is_finished = history.has_finished or EXPORT in history.exports
    if export and history.exported_steps != settings.max_train_steps:
        differences["max_train_steps"] = f"--max-train-steps was {history.exported_steps}"
    elif export and export.adapter_only != settings.export_adapter_only:
        differences["export"] = "the export was written with other --export flags"
    elif is_finished and not (export and history.summary):
        differences["export"] = "the export or the summary is missing or damaged"
    if is_finished and not differences:
        return Start([], is_done=True)
    if history.damaged:
        if settings.on_change != "restart":
            raise _no_sound_checkpoint(history.damaged[-1])
        return _again(request, {"checkpoints": "no checkpoint is sound"})
    if differences and (is_finished or history.exports):
        return _again(request, differences)
    if history.exports:
        log.warning("There is no checkpoint, so training starts again. Each export stays until it is made anew.")
    return _from_origin(request)


def _overtaken(settings: TrainSettings, history: History) -> dict[str, str]:
    if (steps := history.exported_steps) <= settings.max_train_steps:
        return {}
    return {"max_train_steps": f"the export has had {steps} steps, more than --max-train-steps"}


def _again(request: _Request, differences: dict[str, str]) -> Start:
    """Start again and discard the results, but only on the user's word."""
    reasons = "; ".join(differences.values())
    if request.settings.on_change != "restart":
        raise RequestError(
            f"{request.settings.output_dir} holds results that no checkpoint could bring back, and {reasons}. "
            f"{_RESTART} {_IN_A_CONFIG}"
        )
    found = _from_origin(request, discards=True)
    log.warning("Starting again, since %s.", reasons)
    return found


def _from_origin(request: _Request, *, discards: bool = False) -> Start:
    """Start from the checkpoint that the user named, if any."""
    origin = request.now.origin
    if not origin:
        return Start([], discards)
    if not (given := read_checkpoint(origin)):
        raise RequestError(f"{origin} is not a whole fvflow checkpoint. Give a folder in a run's checkpoints/.")
    differences = _differences(request, given)
    _check(request, given, differences)
    return Start([given], discards, is_changed=bool(differences))


def _check(request: _Request, then: CheckpointMetadata, differences: dict[str, str]) -> None:
    """Refuse to go on from a checkpoint unless the user allows the differences, and the weights will train on."""
    settings = request.settings
    if not differences:
        before, after = then.identity[_BATCH], request.now.identity[_BATCH]
        if before != after:
            log.warning("With this many ranks, the global batch changes from %d to %d.", before, after)
        return

    fixed = set(_STRUCTURE)
    if not settings.lora_training and not settings.method.starting_paths(settings):
        fixed.add(_BASE)  # the checkpoint replaces all of the base's weights, so none would come from the new one
    can_continue = differences.keys().isdisjoint(fixed)
    needs_permission = not differences.keys() <= {_ADDED, "max_train_steps"}
    # Without a step, old weights would be exported under the new description. Dropping the average needs none.
    drops_average = differences.keys() == {"ema_decay"} and not settings.ema_decay
    fewest_steps = (
        then.step if drops_average or differences.keys() == {"max_train_steps"} else _next_update(settings, then)
    )
    has_steps = settings.max_train_steps >= fewest_steps
    reasons = "; ".join(differences.values())
    if can_continue and has_steps and (settings.on_change == "continue" or not needs_permission):
        log.warning("Continuing from step %d although %s.", then.step, reasons)
        return

    flags = ["--on-change continue"] if needs_permission else []
    if not has_steps and settings.max_train_epochs:
        flags.append(f"a --max-train-epochs that makes at least {fewest_steps} steps")
    elif not has_steps:
        flags.append(f"a --max-train-steps of at least {fewest_steps}")
    remedies = []
    if can_continue:
        remedies.append(f"Give {' and '.join(flags)} to carry its weights on from step {then.step}.")
    if can_continue and _DATA in differences:
        remedies.append("They keep what they have learned from the old rows.")
    is_origin = then.location == request.now.origin
    remedies.append("Leave out --resume-from-checkpoint to do without it." if is_origin else _RESTART)
    raise RequestError(f"{then.location} is from another run: {reasons}. {' '.join(remedies)} {_IN_A_CONFIG}")


def _next_update(settings: TrainSettings, then: CheckpointMetadata) -> int:
    """Return the first step after the checkpoint that changes the exported network."""
    every = settings.method.update_interval(settings)
    return (then.step // every + 1) * every


def _identity(request: _Request, checkpoint: CheckpointMetadata) -> dict[str, Any]:
    """Return a checkpoint's values for all that decides this run's result. A newer setting was at its default."""
    recorded: dict[str, Any] = request.settings.before_they_existed() | {_NETWORKS: []} | checkpoint.identity
    return {name: recorded.get(name) for name in (*request.now.identity, _NETWORKS)}


def _differences(request: _Request, then: CheckpointMetadata) -> dict[str, str]:
    def shown(value: Any) -> str:
        return "unset" if value in (None, []) else str(value)

    settings = request.settings
    now = request.now
    earlier = _identity(request, then)
    others = [f"the {network}'s" for network in settings.method.starting_paths(settings)]
    owners = f"{', '.join(others)} or the base model's" if others else "the base model's"
    special = {
        _BASE: f"{owners} weights have changed",
        _SIZE: "the student samples videos of another size",
        "init_lora": "--init-lora is another file, or has another strength",
        _NETWORKS: "the method trains other networks",
        _BATCH: f"the global batch was {then.identity[_BATCH]} and is {now.identity[_BATCH]}",
    }
    differences = {
        name: special.get(name) or f"{flag(name)} was {shown(before)} and is {shown(after)}"
        for name, after in _identity(request, now).items()
        if name != _DATA
        and (before := earlier[name]) != after
        and (name != _BATCH or then.data_ranks == now.data_ranks)
    }
    if earlier[_DATA] != now.identity[_DATA]:
        differences = _data_differences(request, then) | differences
    if then.step > settings.max_train_steps:
        differences["max_train_steps"] = f"it has had {then.step} steps, more than --max-train-steps"
    return differences


def _data_differences(request: _Request, then: CheckpointMetadata) -> dict[str, str]:
    """Compare the rows by content, so that renaming clips or moving a dataset is no difference."""
    now = request.now
    described = f"the dataset was {', '.join(then.datasets)} and is {', '.join(now.datasets)}"
    if then.dataset_repeats != now.dataset_repeats or (rows_before := _rows_of(request, then)) is None:
        return {_DATA: f"{described} with other content"}
    pairs = list(zip(rows_before, _rows_of(request, now) or (), strict=True))
    if lost := sum(len(before - after) for before, after in pairs):
        return {_DATA: f"{described}, in which {lost:,} of the run's rows have been removed or changed"}
    if added := sum(len(after - before) for before, after in pairs):
        return {_ADDED: f"{described}, to which {added:,} rows have been added"}
    return {}


def _rows_of(request: _Request, attempt: CheckpointMetadata) -> list[set[str]] | None:
    """Return the content keys of each dataset's rows, or None if they were not recorded and the rows are gone."""
    if attempt.rows is not None:
        return [set(keys.split()) for keys in attempt.rows]
    locations = [*(location for location, _ in request.settings.datasets), *request.history.datasets]
    rows = []
    for source in range(len(attempt.dataset_keys)):
        if (dataset := recorded_dataset(attempt, source, locations)) is None:
            return None
        rows.append(row_contents(dataset, request.settings, request.model))
    return rows
