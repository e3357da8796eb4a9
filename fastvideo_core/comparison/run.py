"""What a training run's folder holds for a comparison: its snapshots, and the rows that it did and did not learn."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fastvideo_core.downsample import spaced
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.cases import DatasetRow
from fastvideo_core.families import open_model
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of
from fastvideo_core.loading.dataset import Dataset, open_dataset
from fastvideo_core.models.lora_choice import EXPERTS, open_loras
from fastvideo_core.models.model import EXPORT_NOTE, Model
from fastvideo_core.training.data.held_out import hold_out
from fastvideo_core.training.run_folder import BEGINNING, SETTINGS, RunFolder
from fastvideo_core.training.settings import TrainSettings

log = logging.getLogger(__name__)

_HELD_OUT_ROWS, _TRAINED_ROWS = 32, 256


@dataclass(frozen=True)
class TrainedRun:
    """A run, or a pair of them for two experts."""

    location: str
    settings: TrainSettings
    base: Model  # with the note of the newest snapshot
    snapshots: dict[int, Model]  # by step
    places: dict[int, list[str]]  # their folders, of which a pair has two
    held_out: list[DatasetRow]
    trained: list[DatasetRow]  # a few hundred at the most


def open_run(location: str, cache: Cache, base_model: str | None) -> TrainedRun:
    names = Storage(location).children()
    if SETTINGS not in names and "train" in names:
        return open_run(join(location, "train"), cache, base_model)
    folders = [RunFolder(location)] if SETTINGS in names else [RunFolder(join(location, each)) for each in EXPERTS]
    if not (stored := folders[0].read_json(SETTINGS)):
        raise RequestError(f"{location} is no training run. Give the --output-dir of `fvflow train` or `fvflow run`.")
    settings = TrainSettings.parse({name: stored[name] for name in stored.keys() & TrainSettings.model_fields})
    if settings.method.causal or settings.method.distils:
        raise RequestError("A student has no base model of its kind to compare with. Use `fvflow judge`.")
    exports = [_exports(folder) for folder in folders]
    if not (steps := sorted(set.intersection(*map(set, exports)))):
        raise RequestError(
            f"{location} has no snapshot yet{' of both experts' * (len(folders) > 1)}. Compare it when it has got "
            "further, or train with a smaller --snapshot-steps."
        )
    note = exports[0][steps[-1]][1]
    base = replace(open_model(base_model or note["base_model"], cache), note=note)

    def snapshot(step: int) -> Model:
        places = [each[step][0] for each in exports]
        if not settings.lora_training:
            return open_model(places[0], cache)
        loras = open_loras(places, cache)
        return replace(base, loras=tuple(replace(each, expert=each.expert or settings.expert) for each in loras))

    snapshots, places = (
        {step: snapshot(step) for step in steps},
        {step: [each[step][0] for each in exports] for step in steps},
    )
    return TrainedRun(location, settings, base, snapshots, places, *_rows(folders[0], settings))


def _exports(folder: RunFolder) -> dict[int, tuple[str, dict[str, Any]]]:
    """A step's own folder outranks export/, which a longer run will replace."""
    notes = {name: folder.read_json(f"{name}/{EXPORT_NOTE}") for name in sorted(folder.exports())}
    return {note["steps"]: (folder.location(name), note) for name, note in notes.items() if note}


def _rows(folder: RunFolder, settings: TrainSettings) -> tuple[list[DatasetRow], list[DatasetRow]]:
    """Return the held-out rows and some that were trained on, as far as they are still there."""
    beginning = folder.read_json(BEGINNING) or {}
    versions = dict(enumerate(beginning.get("dataset_versions", ())))
    try:
        datasets = [_opened(location, versions.get(at)) for at, (location, _) in enumerate(settings.datasets)]
    except RequestError as error:
        log.warning("The run's rows cannot be read, so there is no held-out loss and no check for copies. %s", error)
        return [], []
    if (recorded := beginning.get("held_out")) is None:
        drawn = hold_out(datasets, settings.held_out_samples, settings.seed, settings.cache, by_video=False)
        recorded = [(each.source, each.id) for each in drawn]
    held_out, rows = set(map(tuple, recorded)), dict[bool, list[DatasetRow]]({True: [], False: []})
    for source, ((location, _), dataset) in enumerate(zip(settings.datasets, datasets, strict=True)):
        version, content = dataset.manifest.version if dataset.manifest else None, dataset.content_key()
        for position, id in enumerate(dataset.ids()):
            rows[(source, id) in held_out].append(DatasetRow(location, version, position, key_of(content, id)))
    return list(spaced(rows[True], _HELD_OUT_ROWS)), list(spaced(rows[False], _TRAINED_ROWS))


def _opened(location: str, version: int | None) -> Dataset:
    with suppress(RequestError):  # `gc` has removed that version
        return open_dataset(location, version=version)
    return open_dataset(location)
