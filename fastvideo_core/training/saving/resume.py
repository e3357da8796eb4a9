"""Deciding whether a run resumes, restarts or is refused, by comparing the request with what its folder holds."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastvideo_core.config.settings import flag
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.models.lora.files import LoraFile, lora_identity
from fastvideo_core.models.model import Model
from fastvideo_core.models.vsa.sparsity import with_stored_gates
from fastvideo_core.training.common_settings import ResultSettings
from fastvideo_core.training.data.datasets import TrainingData, row_contents
from fastvideo_core.training.data.held_out import recorded_dataset
from fastvideo_core.training.experts import high_student_key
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

# Keys of a checkpoint's `identity`, and of the differences between two identities.
_DATA = "data"
_BASE = "base_weights"
_BATCH = "global_batch"
_NETWORKS = "networks"
_ADDED = "added_rows"  # the datasets have all the rows that they had, and more
_GATES = "gates"  # VSA is switched on or off, for a base model that is dense
_GIVEN = "given_frames"  # the datasets' tasks decide them, although the rows' content may be the same
_SIZE = "size"  # of the videos that a student samples
_HIGH_STUDENT = "high_student"  # the weights whose steps come before those of a low-noise student
# These decide which tensors a checkpoint has, so a run cannot continue after one of them changes.
_TENSOR_LAYOUT_KEYS = (
    "expert",
    "lora_training",
    "lora_rank",
    "lora_layers",
    "optimizer",
    "with_audio",
    _NETWORKS,
    _GATES,
)
_SAMPLE_ORDER_KEYS = (_DATA, "seed", "loader", "pack_tokens", "held_out_samples", "num_latent_t")
_RESTART_ADVICE = "Give --on-change restart to discard the run's checkpoints and results, or another --output-dir."
_CONFIG_ADVICE = "In a config, set such a flag in this run's section, as in `on_change: restart` under `train`."


@dataclass(frozen=True)
class Start:
    checkpoints: list[CheckpointMetadata]  # what the run may resume from, best first
    discards: bool = False  # whether the folder's checkpoints and results are to be deleted
    is_changed: bool = False  # whether the resumed weights were trained on other rows or with other settings
    is_done: bool = False  # whether the folder has the final export, although it has no checkpoint


def identity_of(
    settings: TrainSettings, model: Model, data: TrainingData, base_key: str, loras: Sequence[LoraFile], world: World
) -> dict[str, Any]:
    """Return all that decides a run's result, as its checkpoints record it."""
    identity = settings.model_dump(mode="json", include=settings.result_fields) | {
        "mixed_precision": "bf16" if uses_bf16(settings, world.device) else "no",
        "lora_rank": settings.lora_rank if settings.lora_training else None,
        "lora_alpha": alpha_of(settings) if settings.lora_training else None,
        "with_audio": settings.with_audio or None,
        _DATA: [[source.key, source.repeats] for source in data.sources],
        "init_lora": list(map(lora_identity, loras)),
        _BASE: base_key,
        _BATCH: settings.train_batch_size * settings.gradient_accumulation_steps * world.data_size,
    }
    if networks := settings.method.named("trained"):
        identity[_NETWORKS] = networks
    if settings.method.generated_shape(settings, model.geometry, data.largest_shape):
        identity[_SIZE] = list(data.largest_shape)
    if model.geometry.conditions.takes_keyframes:
        given = data.origin.model_dump(include={"first_frame_rate", "has_keyframes"}, exclude_defaults=True)
        identity[_GIVEN] = given or None
    if settings.follows_high_student:
        identity[_HIGH_STUDENT] = high_student_key(settings, model, data.objective.student)
    return identity


def restore(
    start: Start, origin: str | None, trainer: Trainer, world: World, on_damage: Callable[[CheckpointMetadata], None]
) -> CheckpointMetadata:
    """Load the first checkpoint that is not damaged, and return it. Every rank calls this."""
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
    if newest == origin:
        raise WorkError(f"{origin} is damaged. Restore it, or give another --resume-from-checkpoint.")
    raise _damaged_error(newest)


def has_same_order(previous: CheckpointMetadata, current: CheckpointMetadata, data: TrainingData) -> bool:
    """Whether the checkpoint's position in the sample order is still valid for this run."""
    if previous.rows is None and data.leaves_out_stills:  # releases 0.1 and 0.2 had the stills in their order
        return False
    earlier = ResultSettings().model_dump(mode="json") | previous.identity
    return all(earlier[name] == current.identity[name] for name in _SAMPLE_ORDER_KEYS)


def _damaged_error(newest: str) -> WorkError:
    return WorkError(f"{newest} is damaged, and there is no other. Restore it, or give --on-change restart.")


@dataclass(frozen=True)
class ResumeRequest:
    """What is asked for, and what the run's folder holds. `start` compares the two."""

    settings: TrainSettings
    model: Model
    current: CheckpointMetadata  # the requested run at step 0
    history: History

    def start(self) -> Start:
        """Decide where the run starts, or refuse it. Nothing in its folder is changed."""
        history = self.history
        if not history.checkpoints:
            return self._start_without_checkpoints()
        newest = history.checkpoints[0]
        restarts = self.settings.on_change == "restart"
        origin = self.current.origin
        if origin and newest.origin != origin:
            if newest.location != origin and not restarts:
                raise RequestError(
                    f"The run has a checkpoint of its own, at step {newest.step}. Leave out --resume-from-checkpoint "
                    f"to go on from there, or give --on-change restart to discard it for {origin}, or another "
                    "--output-dir."
                )
            return self._start_from_origin(discards=newest.location != origin)
        differences = self._differences(newest)
        if restarts and differences:
            return self._restart(differences)
        self._check_can_continue(newest, differences)
        if history.exported_steps > self.settings.max_train_steps:
            reason = f"the export has had {history.exported_steps} steps, more than --max-train-steps"
            return self._restart({"max_train_steps": reason})
        identity = self._comparable_identity(newest)
        usable = [stored for stored in history.checkpoints if self._comparable_identity(stored) == identity]
        return Start(usable, is_changed=bool(differences))

    def _start_without_checkpoints(self) -> Start:
        """People delete checkpoints for space, so the export may be the only copy of the weights."""
        settings = self.settings
        history = self.history
        if history.initial_metadata:
            differences = self._differences(history.initial_metadata)
            if history.initial_metadata.origin != self.current.origin:
                differences["origin"] = f"--resume-from-checkpoint was {history.initial_metadata.origin or 'unset'}"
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
            return Start(checkpoints=[], is_done=True)
        if history.damaged:
            if settings.on_change != "restart":
                raise _damaged_error(history.damaged[-1])
            return self._restart({"checkpoints": "no checkpoint is sound"})
        if differences and (is_finished or history.exports):
            return self._restart(differences)
        if history.exports:
            log.warning("There is no checkpoint, so training starts again. Each export stays until it is made anew.")
        return self._start_from_origin()

    def _restart(self, differences: dict[str, str]) -> Start:
        """Start again and discard the results if the user gave `--on-change restart`. Otherwise, raise an error."""
        reasons = "; ".join(differences.values())
        if self.settings.on_change != "restart":
            raise RequestError(
                f"{self.settings.output_dir} holds results that no checkpoint could bring back, and {reasons}. "
                f"{_RESTART_ADVICE} {_CONFIG_ADVICE}"
            )
        decision = self._start_from_origin(discards=True)
        log.warning("Starting again, since %s.", reasons)
        return decision

    def _start_from_origin(self, *, discards: bool = False) -> Start:
        """Start from the checkpoint that the user named, if any."""
        origin = self.current.origin
        if not origin:
            return Start(checkpoints=[], discards=discards)
        checkpoint = read_checkpoint(origin)
        if not checkpoint:
            raise RequestError(f"{origin} is not a whole fvflow checkpoint. Give a folder in a run's checkpoints/.")
        differences = self._differences(checkpoint)
        self._check_can_continue(checkpoint, differences)
        return Start([checkpoint], discards, is_changed=bool(differences))

    def _check_can_continue(self, previous: CheckpointMetadata, differences: dict[str, str]) -> None:
        """Refuse to resume unless the user allows the differences, and the run has steps left to train the weights."""
        settings = self.settings
        if not differences:
            before = previous.identity[_BATCH]
            after = self.current.identity[_BATCH]
            if before != after:
                log.warning("With this many ranks, the global batch changes from %d to %d.", before, after)
            return

        unchangeable = set(_TENSOR_LAYOUT_KEYS)
        if not settings.lora_training and not settings.method.starting_paths(settings):
            # The checkpoint replaces all of the base's weights, so a new base model would have no effect.
            unchangeable.add(_BASE)
        can_continue = differences.keys().isdisjoint(unchangeable)
        needs_permission = not differences.keys() <= {_ADDED, _HIGH_STUDENT, "max_train_steps"}
        # Require an update, or old weights would be exported with the new settings. Turning the average off is exempt.
        drops_average = differences.keys() == {"ema_decay"} and not settings.ema_decay
        needs_update = not drops_average and differences.keys() != {"max_train_steps"}
        interval = settings.method.update_interval(settings)  # between the steps that change the exported network
        min_steps = (previous.step // interval + 1) * interval if needs_update else previous.step
        has_steps = settings.max_train_steps >= min_steps
        reasons = "; ".join(differences.values())
        if can_continue and has_steps and (settings.on_change == "continue" or not needs_permission):
            log.warning("Continuing from step %d although %s.", previous.step, reasons)
            return

        flags = ["--on-change continue"] if needs_permission else []
        if not has_steps and settings.max_train_epochs:
            flags.append(f"a --max-train-epochs that makes at least {min_steps} steps")
        elif not has_steps:
            flags.append(f"a --max-train-steps of at least {min_steps}")
        remedies = []
        if can_continue:
            remedies.append(f"Give {' and '.join(flags)} to carry its weights on from step {previous.step}.")
            if _DATA in differences:
                remedies.append("They keep what they have learned from the old rows.")
        is_origin = previous.location == self.current.origin
        remedies.append("Leave out --resume-from-checkpoint to do without it." if is_origin else _RESTART_ADVICE)
        raise RequestError(f"{previous.location} is from another run: {reasons}. {' '.join(remedies)} {_CONFIG_ADVICE}")

    def _comparable_identity(self, checkpoint: CheckpointMetadata) -> dict[str, Any]:
        """Return the checkpoint's value for each key of this run's identity. Settings it predates get defaults."""
        defaults: dict[str, Any] = self.settings.values_for_unrecorded_settings() | {_NETWORKS: []}
        recorded = defaults | checkpoint.identity
        return {name: recorded.get(name) for name in (*self.current.identity, _NETWORKS)}

    def _differences(self, previous: CheckpointMetadata) -> dict[str, str]:
        """Describe how the request differs from a checkpoint, with one phrase for each key of the identity."""

        def format_value(value: Any) -> str:
            return "unset" if value in (None, []) else str(value)

        settings = self.settings
        current = self.current
        earlier = self._comparable_identity(previous)
        others = [f"the {network}'s" for network in settings.method.starting_paths(settings)]
        owners = f"{', '.join(others)} or the base model's" if others else "the base model's"
        phrases = {
            _BASE: f"{owners} weights have changed",
            _GIVEN: "the samples are given other frames",
            _SIZE: "the student samples videos of another size",
            _HIGH_STUDENT: "the high-noise student has changed",
            "init_lora": "--init-lora is another file, or has another strength",
            _NETWORKS: "the method trains other networks",
            _BATCH: f"the global batch was {previous.identity[_BATCH]} and is {current.identity[_BATCH]}",
        }
        differences = {}
        for name, after in self._comparable_identity(current).items():
            before = earlier[name]
            follows_rank_count = name == _BATCH and previous.data_ranks != current.data_ranks
            if name != _DATA and before != after and not follows_rank_count:
                change = f"{flag(name)} was {format_value(before)} and is {format_value(after)}"
                differences[name] = phrases.get(name, change)
        is_switched = bool(earlier["VSA_sparsity"]) != bool(settings.VSA_sparsity)
        if is_switched and with_stored_gates(self.model).sparsity is None:
            differences[_GATES] = differences.pop("VSA_sparsity")
        if earlier[_DATA] != current.identity[_DATA]:
            differences = self._data_differences(previous) | differences
        if previous.step > settings.max_train_steps:
            differences["max_train_steps"] = f"it has had {previous.step} steps, more than --max-train-steps"
        return differences

    def _data_differences(self, previous: CheckpointMetadata) -> dict[str, str]:
        """Compare the rows by content, so that renaming clips or moving a dataset is no difference."""
        described = f"the dataset was {', '.join(previous.datasets)} and is {', '.join(self.current.datasets)}"
        rows_before = self._row_keys(previous) if previous.dataset_repeats == self.current.dataset_repeats else None
        if rows_before is None:
            return {_DATA: f"{described} with other content"}
        pairs = list(zip(rows_before, self._row_keys(self.current) or (), strict=True))
        if lost := sum(len(before - after) for before, after in pairs):
            return {_DATA: f"{described}, in which {lost:,} of the run's rows have been removed or changed"}
        if added := sum(len(after - before) for before, after in pairs):
            return {_ADDED: f"{described}, to which {added:,} rows have been added"}
        return {}

    def _row_keys(self, attempt: CheckpointMetadata) -> list[set[str]] | None:
        """Return the content keys of each dataset's rows, or None if they were not recorded and the rows are gone."""
        if attempt.rows is not None:
            return [set(keys.split()) for keys in attempt.rows]
        locations = [*(location for location, _ in self.settings.datasets), *self.history.datasets]
        rows = []
        for source in range(len(attempt.dataset_keys)):
            dataset = recorded_dataset(attempt, source, locations)
            if dataset is None:
                return None
            rows.append(row_contents(dataset, self.settings, self.model))
        return rows
