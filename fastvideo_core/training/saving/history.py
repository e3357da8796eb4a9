"""Reading what a run's earlier attempts (launches) left in its folder: checkpoints, exports, settings and summary."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from fastvideo_core.files.locations import name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.format_version import FORMAT_VERSION, check_format_version
from fastvideo_core.models.exports import ExportMetadata
from fastvideo_core.training.data.data_path import stored_locations
from fastvideo_core.training.run_folder import CHECKPOINT_METADATA, EXPORT, INITIAL_METADATA, SUMMARY, RunFolder
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.summaries import TrainSummary

log = logging.getLogger(__name__)

DAMAGED_METADATA = "checkpoint.damaged.json"  # the new name of checkpoint.json after the tensors failed to load
_LOCATIONS = {"model_path", "data_path", "resume_from_checkpoint"}


class VarianceMeasurement(BaseModel):
    """How one step's gradient came out at each share of the rows of attention's backward pass."""

    squared_norm: float  # of the exact gradient, after clipping
    added_variance: dict[float, float]  # by share: a weight's squared error, relative to its exact squared gradient
    flops: dict[float, float]  # by share


class VarianceRecord(BaseModel):
    """The newest measurements of steps whose longest sequences are about equally long."""

    steps: int = 0  # how many such steps the run has taken
    measurements: list[VarianceMeasurement] = []


class CheckpointMetadata(BaseModel):
    """A checkpoint's checkpoint.json, or the beginning.json that describes an attempt (one launch) at step 0."""

    format_version: int = FORMAT_VERSION
    step: int
    origin: str | None  # the checkpoint that the user told the run to start from
    identity: dict[str, Any]  # all that affects the result, from `resume.identity_of`
    datasets: list[str]  # described for people
    dataset_versions: list[int | None] = []  # None for a dataset that has no versions
    held_out: list[tuple[int, str]] | None = None  # each row's dataset and id. None in release 0.1
    unscored: list[tuple[int, str]] = []  # held-out rows that get no score, as the weights have seen their footage
    # The next three are None in releases 0.1 and 0.2.
    rows: list[str] | None = None  # one string for each dataset: its rows' content hashes, as "hash hash ..."
    trained_on: str | None = None  # in that form, the videos and prompts seen by any attempt or its starting model
    averaged_updates: int | None = None  # the number of weight updates in the moving average
    defaulted: list[str] | None = None  # the settings that had no flag. Releases 0.1 and 0.2 recorded none
    cleans_text: bool = False  # whether the negative prompt gets the family's text clean-up. Not in 0.1 and 0.2
    data_ranks: int
    order_state: dict[str, Any]  # the position in the sample order
    variants: dict[str, str] = {}  # the kernel variant chosen for attention and for training
    updates: dict[str, int] = Field({}, exclude_if=lambda updates: not updates)  # by network, if not equal to `step`
    variance_records: dict[int, VarianceRecord] = Field({}, exclude_if=lambda records: not records)
    checksum: int = 0
    sizes: dict[str, int] = {}  # the bytes of each of the checkpoint's files
    location: str = Field("", exclude=True)

    def model_post_init(self, _: Any) -> None:
        if not self.dataset_versions:  # release 0.1 stored the versions only within the labels
            found = (re.search(r"\(version (\d+), [\d,]+ rows\)", label) for label in self.datasets)
            self.dataset_versions = [int(match[1]) if match else None for match in found]

    @property
    def dataset_keys(self) -> list[str]:
        return [key for key, _ in self.identity["data"]]

    @property
    def dataset_repeats(self) -> list[int]:
        return [repeats for _, repeats in self.identity["data"]]


def read_checkpoint(location: str | None) -> CheckpointMetadata | None:
    """Return the metadata of the checkpoint in a folder, or None if there is no folder or it is incomplete."""
    if not location:
        return None
    storage = Storage(location)
    try:
        stored = json.loads(storage.read(CHECKPOINT_METADATA))
        check_format_version(stored, location)
        checkpoint = CheckpointMetadata.model_validate(stored)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (json.JSONDecodeError, UnicodeError, ValidationError):
        log.warning("The checkpoint.json of %s is damaged, so that checkpoint is passed over.", location)
        return None
    if not checkpoint.sizes.items() <= storage.sizes("").items():
        log.warning("A file of %s is missing or cut short, so that checkpoint is passed over.", location)
        return None
    return checkpoint.model_copy(update={"location": location})


def complete_checkpoints(folder: RunFolder) -> list[CheckpointMetadata]:
    """Return a run's complete checkpoints, newest first."""
    found = (read_checkpoint(folder.location(name)) for name in folder.checkpoints().values())
    return sorted(filter(None, found), key=lambda checkpoint: -checkpoint.step)


def read_initial_metadata(folder: RunFolder) -> CheckpointMetadata | None:
    """Return the step-0 metadata of a run's last attempt, or None if beginning.json is missing or damaged."""
    with suppress(ValidationError):
        return CheckpointMetadata.model_validate(folder.read_json(INITIAL_METADATA))
    return None


@dataclass(frozen=True)
class History:
    checkpoints: list[CheckpointMetadata]  # the complete ones, newest first
    damaged: list[str]  # locations, listed only if no checkpoint is complete
    exports: dict[str, ExportMetadata | None]  # by name. None for an incomplete export
    has_finished: bool
    summary: TrainSummary | None  # unless that is damaged
    settings: dict[str, Any]  # of the last attempt
    initial_metadata: CheckpointMetadata | None  # the last attempt's at step 0. It survives deleting checkpoints/

    @classmethod
    def of(cls, folder: RunFolder) -> "History":
        summary = None
        with suppress(ValidationError):
            summary = TrainSummary.model_validate(folder.read_json(SUMMARY))
        whole = complete_checkpoints(folder)
        return cls(
            checkpoints=whole,
            damaged=[] if whole else _finished_checkpoints(folder),
            exports={name: folder.complete_export_metadata(name) for name in folder.exports()},
            has_finished=folder.has_summary(),
            summary=summary,
            settings=folder.settings(),
            initial_metadata=read_initial_metadata(folder),
        )

    @property
    def exported_steps(self) -> int:
        export = self.exports.get(EXPORT) or ExportMetadata()
        return export.steps or 0

    @property
    def datasets(self) -> list[str]:
        """The locations of the last attempt's datasets."""
        return stored_locations(self.settings)

    def changed_settings(self, settings: TrainSettings) -> list[str]:
        """Return the names of the settings that affect the result and differ from the last attempt's."""
        current = settings.model_dump(mode="json", include=settings.result_fields | _LOCATIONS)
        # A setting that is newer than the last attempt's release counts as having had its old behaviour.
        previous = (settings.values_for_unrecorded_settings() | self.settings) if self.settings else {}
        return [name for name, value in current.items() if previous.get(name) != value]

    def resumed_attempt(self, settings: TrainSettings) -> CheckpointMetadata | None:
        """Return the metadata of what the run continues: a checkpoint, or the last attempt if only exports remain."""
        if self.checkpoints:
            return self.checkpoints[0]
        if self.exports and self.initial_metadata:
            return self.initial_metadata
        return read_checkpoint(settings.resume_from_checkpoint)

    def preferred_attempts(self, settings: TrainSettings, other_expert: "History | None") -> list[CheckpointMetadata]:
        """Return the metadata of the attempts whose dataset versions the run prefers to the newest, best first.

        An interrupted run keeps its rows. A finished run, or one newly given `--on-change`, gets the newest rows.
        """
        is_repeat = self.settings.get("on_change") == settings.on_change and not self.changed_settings(settings)
        is_interrupted = not self.has_finished
        high_noise_attempt = None
        if other_expert and settings.expert == "low":  # the second LoRA of a pair trains on the first one's rows
            high_noise_attempt = other_expert.initial_metadata
        elif self.summary and self.summary.steps == settings.max_train_steps:
            # This run has finished, but counts as interrupted if its command has a second run still to finish.
            if other_expert:  # the high-noise LoRA of a pair is done, and the low-noise one may not be
                is_interrupted = not other_expert.summary or other_expert.summary.steps != self.summary.steps
            elif settings.objective == name_of(settings.output_dir) == "ode_init":
                # `fvflow distill` puts its first run in a folder of this name. If the user adds prompts, that run is
                # not repeated without `--on-change restart`: only the second run, the student's, trains on them.
                is_interrupted = settings.on_change != "restart"

        if is_interrupted and is_repeat and self.initial_metadata:  # the user repeats the same command
            own_attempt: CheckpointMetadata | None = self.initial_metadata
        elif is_interrupted and settings.on_change == "stop":  # the user changed a flag, and asked for no new rows
            own_attempt = self.resumed_attempt(settings)
        elif not self.settings:  # a first launch: only the high-noise LoRA's versions can apply
            own_attempt = None
        else:  # the run had finished, or has a new --on-change: the newest rows, even for a low-noise LoRA
            return []
        return [attempt for attempt in (high_noise_attempt, own_attempt) if attempt]


def _finished_checkpoints(folder: RunFolder) -> list[str]:
    """Return the locations of the checkpoints that were once written completely, whether or not they still load."""
    markers = {CHECKPOINT_METADATA, DAMAGED_METADATA}
    names = folder.checkpoints().values()
    return sorted(folder.location(name) for name in names if markers.intersection(folder.storage.children(name)))
