"""Opens a training run for `fvflow compare`: its base model, its snapshots, and its trained and held-out rows.

A snapshot is an export of one training step. A model with two experts (transformers for high and for low noise) may be
trained as a pair of runs, one subfolder for each expert. Such a pair is opened as one run.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from fastvideo_core.dataset.reader import Dataset, open_dataset
from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.keys import key_of
from fastvideo_core.models.exports import check_pair_matches
from fastvideo_core.models.families import open_model, repository_of
from fastvideo_core.models.lora.adding import distinct_loras
from fastvideo_core.models.lora.experts import EXPERTS, Expert
from fastvideo_core.models.lora.files import LoraFile, check_experts
from fastvideo_core.models.model import Model
from fastvideo_core.models.places import relocate_with_run
from fastvideo_core.models.vsa.sparsity import at_sparsity
from fastvideo_core.sampling.cases import DatasetRow
from fastvideo_core.sampling.origins import Origins, loras_of
from fastvideo_core.training.chosen_step import Exports, Steps, exports_by_step, run_folders, training_location
from fastvideo_core.training.data.held_out import group_by_source_video, identify_rows, unseen_rows
from fastvideo_core.training.run_folder import INITIAL_METADATA, SETTINGS, RunFolder
from fastvideo_core.training.settings import TrainSettings

log = logging.getLogger(__name__)

_MAX_HELD_OUT_ROWS = 32
_MAX_TRAINED_ROWS = 256


Column = tuple[int, ...]  # a step for each series of snapshots. At 0, the base model's transformer is unchanged


def with_step(column: Column, series: int, step: int) -> Column:
    return (*column[:series], step, *column[series + 1 :])


@dataclass(frozen=True)
class SnapshotSeries:
    """The snapshots of one transformer."""

    expert: Expert | None  # None if the model has one transformer
    models: dict[int, Model]  # by step
    folders: dict[int, str]  # by step


@dataclass(frozen=True)
class TrainedRun:
    location: str
    settings: TrainSettings
    base: Model  # with the metadata of the newest snapshot
    series: list[SnapshotSeries]  # one, or a pair's high and low
    held_out: list[DatasetRow]
    trained: list[DatasetRow]  # an evenly spaced sample of the training rows, without those for regularisation
    extra_loras: tuple[LoraFile, ...] = ()  # every model is sampled with these, the base model too
    sparsity: float | None = None  # as --VSA-sparsity asks for the snapshots

    @property
    def is_pair(self) -> bool:
        return len(self.series) > 1

    @property
    def untrained(self) -> Column:
        return (0,) * len(self.series)

    @property
    def keeps_first_frame(self) -> bool:
        """Whether a text-and-image-to-video (TI2V) model was trained with no noise on each clip's first frame."""
        return self.base.starts_from_image and bool(self.base.geometry.conditions.optional)

    def sampled_with(self, loras: Sequence[LoraFile], sparsity: float | None, cache: Cache) -> Self:
        """Add extra LoRAs and a sparsity. Refuse a LoRA that is one of the run's, or that does not suit the model."""
        loras = distinct_loras(self.base, loras, cache)
        check_experts(loras, self.base.transformers)
        snapshots = [model for series in self.series for model in series.models.values()]
        own = [lora.metadata.weights_checksum for model in snapshots for lora in model.loras]
        for lora in loras:
            lora.components(self.base.transformers)  # raises if it is unclear which expert the LoRA is for
            if lora.metadata.weights_checksum is not None and lora.metadata.weights_checksum in own:
                raise RequestError(f"{lora.name} is a snapshot of this run, and would add to the others. Leave it out.")
        return replace(self, extra_loras=tuple(loras), sparsity=sparsity)

    def model(self, column: Column, strength: float = 1.0) -> Model:
        """Return the model with the snapshots of these steps at this strength, and with the extra LoRAs at theirs."""
        snapshots = [series.models[step] for series, step in zip(self.series, column, strict=True) if step]
        if not snapshots:
            return replace(self.base, loras=self.extra_loras)
        trained = [replace(lora, strength=strength) for snapshot in snapshots for lora in snapshot.loras]
        model = at_sparsity(snapshots[0], self.sparsity)
        return replace(model, loras=(*trained, *self.extra_loras), uses_audio=self.base.uses_audio)

    def model_for_loss(self, series: int, step: int) -> Model:
        """Return one snapshot as its loss was trained: with or without sound, whichever way it is sampled."""
        model = self.model(with_step(self.untrained, series, step))
        return replace(model, uses_audio=self.base.metadata.has_sound and model.geometry.audio is not None)


def open_run(location: str, cache: Cache, base_model: str | None) -> TrainedRun:
    """Open a training run, a pair of runs, or a pipeline's run. `base_model` is where a moved base model is now."""
    location = training_location(location)
    folders = run_folders(location)
    stored = folders[0].read_json(SETTINGS)
    if not stored:
        raise RequestError(f"{location} is no training run. Give the --output-dir of `fvflow train` or `fvflow run`.")
    field_names = stored.keys() & TrainSettings.extended_for(stored).model_fields
    settings = TrainSettings.parse({name: stored[name] for name in field_names})
    if settings.method.makes_student:
        raise RequestError("A student has no base model of its kind to compare with. Use `fvflow judge`.")
    check_pair_matches(location)
    exports = [exports_by_step(folder) for folder in folders]
    if not all(exports):
        scope = " of both experts" if len(folders) > 1 else ""
        remedy = "Compare it when it has got further, or train with a smaller --snapshot-steps."
        raise RequestError(f"{location} has no snapshot yet{scope}. {remedy}")
    if len(folders) > 1 and not settings.lora_training:
        raise RequestError(
            f"{location} holds two full fine-tunes, which are compared one by one. Give its high/ or low/."
        )
    origins = [Origins(*by_step[max(by_step)], cache) for by_step in exports]  # of each expert's newest export
    base = origins[0].base("give --model-path", base_model)
    for other in origins[1:]:
        other.base("give --model-path", base.name)  # only a check: raises if the other expert's base weights differ
    base = replace(base, metadata=origins[0].metadata_with_dataset())

    def open_snapshot(folder: str) -> Model:
        if not settings.lora_training:
            return open_model(folder, cache)
        return replace(base, loras=tuple(loras_of(repository_of(folder, cache), cache)))

    series = []
    for expert, by_step in zip(EXPERTS if len(folders) > 1 else [settings.expert], exports, strict=True):
        locations = {step: by_step[step][0] for step in _steps_on_current_base(by_step, cache)}
        models = {step: open_snapshot(folder) for step, folder in locations.items()}
        series.append(SnapshotSeries(expert, models, locations))
    held_out, trained = _sample_rows(folders, settings, cache)
    return TrainedRun(location, settings, base, series, held_out, trained)


def _steps_on_current_base(exports: Exports, cache: Cache) -> list[int]:
    """Leave out the snapshots from before `--on-change continue` gave the run another base model."""
    steps = sorted(exports)
    bases = {step: Origins(*exports[step], cache).base_hashes for step in steps}
    if others := [step for step in steps if bases[step] != bases[steps[-1]]]:
        log.warning("The snapshots up to step %d were trained on another base model, and are left out.", others[-1])
    return [step for step in steps if step not in others]


def _sample_rows(
    folders: list[RunFolder], settings: TrainSettings, cache: Cache
) -> tuple[list[DatasetRow], list[DatasetRow]]:
    """Return samples of the held-out rows and of the training rows. Both are empty if a dataset cannot be read."""
    start_state = folders[0].read_json(INITIAL_METADATA) or {}  # what the run stored about its inputs at its start
    versions = dict(enumerate(start_state.get("dataset_versions", ())))
    hashes = dict(enumerate(rows_hash for rows_hash, _ in start_state.get("identity", {}).get("data", ())))
    found = []
    try:
        for number, (original, _) in enumerate(settings.datasets):
            moved = relocate_with_run(original, settings.output_dir, folders[0].storage.root)
            found.append(_find_dataset(moved, original, versions.get(number), hashes.get(number)))
    except RequestError as error:
        log.warning("The run's rows cannot be read, so there is no held-out loss and no check for copies. %s", error)
        return [], []
    datasets = [dataset for _, dataset in found]
    unseen = unseen_rows(folders, datasets, cache)
    identities = identify_rows(datasets, cache)
    videos = group_by_source_video(identities, list(identities))
    takes = {position: number for number, positions in enumerate(videos) for position in positions}
    held_out: list[DatasetRow] = []
    trained: list[DatasetRow] = []
    for source, (location, dataset) in enumerate(found):
        content = dataset.content_key()
        for position in range(len(dataset)):
            row = identities[source, position]
            if not row.is_reg:
                rows = held_out if (source, position) in unseen else trained
                key = key_of(content, row.id)
                rows.append(DatasetRow(location, dataset.version, position, key, takes[source, position]))
    return evenly_spaced(held_out, _MAX_HELD_OUT_ROWS), evenly_spaced(trained, _MAX_TRAINED_ROWS)


def _find_dataset(moved: str, original: str, version: int | None, rows_hash: str | None) -> tuple[str, Dataset]:
    """Open the dataset at `moved` if its rows have this hash, and otherwise, unchecked, the one at `original`."""
    with suppress(RequestError):
        dataset = _open_version(moved, version)
        if dataset.content_key() == rows_hash:
            return moved, dataset
    return original, _open_version(original, version)


def _open_version(location: str, version: int | None) -> Dataset:
    with suppress(RequestError):  # if `fvflow gc` has removed that version, open the newest
        return open_dataset(location, version=version)
    return open_dataset(location)


def as_steps(column: Column) -> Steps:
    return Steps(column[0], column[-1])
