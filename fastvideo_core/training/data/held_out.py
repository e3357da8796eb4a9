"""Which rows a run holds out to measure their loss. None may show footage that the weights have been trained on.

Footage means source videos and prompts, identified by the keys in `RowIdentity.footage`. A run stores the keys that it
has seen as `trained_on`, separated by spaces. Runs of releases 0.1 and 0.2 did not, so their datasets are read instead.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass

from fastvideo_core.dataset.metadata_files import RowIdentity, footage_of
from fastvideo_core.dataset.reader import Dataset, open_dataset
from fastvideo_core.errors import FvflowError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.file import File
from fastvideo_core.files.locations import is_local, name_of, parent
from fastvideo_core.keys import uniform
from fastvideo_core.models.exports import ExportMetadata
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.models.lora.files import LoraFile
from fastvideo_core.models.model import Model
from fastvideo_core.training.data.data_path import stored_locations
from fastvideo_core.training.run_folder import EXPORT_NAME, RunFolder
from fastvideo_core.training.saving.history import CheckpointMetadata, complete_checkpoints, read_initial_metadata

RowPosition = tuple[int, int]  # the number of a row's dataset, and its position there
RowsByPosition = Mapping[RowPosition, RowIdentity]


def choose_held_out(
    rows: RowsByPosition, count: int, seed: int, seen: Set[str], earlier: CheckpointMetadata | None
) -> list[RowPosition]:
    """Take whole source videos that are not among the `seen` footage, until they have `count` rows or run out.

    Videos that the `earlier` attempt held out or had in its data come first, so that the run's losses stay comparable.
    """
    if not count:
        return []
    seen = seen | footage_of(row for row in rows.values() if row.is_reg)  # regularisation is always trained on
    rows = {position: row for position, row in rows.items() if not row.is_reg}
    held_before = set(earlier.held_out or ()) if earlier else set()
    rows_before = {key for keys in earlier.rows or () for key in keys.split()} if earlier else set()

    def is_new(position: RowPosition) -> bool:
        return (position[0], rows[position].id) not in held_before and rows[position].content not in rows_before

    videos = group_by_source_video(rows, _shuffle_by_id(rows, seed))
    videos.sort(key=lambda video: all(map(is_new, video)))
    max_rows = max(count, len(rows) // 2)
    chosen: list[RowPosition] = []
    for video in videos:
        if len(chosen) >= count:
            break
        if len(chosen) + len(video) <= max_rows and not any(rows[position].matches_footage(seen) for position in video):
            chosen += video
    return chosen


def excluded_rows(checkpoint: CheckpointMetadata, rows: RowsByPosition) -> list[RowPosition]:
    """Return the rows that the checkpoint's attempt did not train on. `rows` must be of the same datasets."""
    if checkpoint.held_out is None:  # release 0.1 drew single rows, and did not record them
        count = checkpoint.identity["held_out_samples"]
        return _shuffle_by_id(rows, checkpoint.identity["seed"])[:count] if count else []
    recorded = [*checkpoint.held_out, *checkpoint.unscored]
    positions = {(position[0], row.id): position for position, row in rows.items()} if recorded else {}
    return [positions[key] for key in recorded if key in positions]


def _shuffle_by_id(rows: RowsByPosition, seed: int) -> list[RowPosition]:
    """Shuffle by id, so that the order of most rows stays when a dataset grows."""
    return sorted(rows, key=lambda position: (uniform(seed, rows[position].id, "held out"), position))


def group_by_source_video(rows: RowsByPosition, order: list[RowPosition]) -> list[list[RowPosition]]:
    """Group the windows, captions and copies of each video, in the order of each group's first row."""
    from scipy.cluster.hierarchy import DisjointSet  # only on demand, to start quickly

    linked = DisjointSet()
    for position, row in rows.items():
        named = [(position[0], row.name)] if row.name else []
        linked.add(row.content)
        for key in (*row.footage, *named):
            linked.add(key)
            linked.merge(key, row.content)
    videos = defaultdict[Hashable, list[RowPosition]](list)
    for position in order:
        videos[linked[rows[position].content]].append(position)
    return list(videos.values())


def identify_rows(datasets: Sequence[Dataset], cache: Cache) -> RowsByPosition:
    return {
        (source, position): row
        for source, dataset in enumerate(datasets)
        for position, row in enumerate(dataset.identities(cache))
    }


def recorded_dataset(checkpoint: CheckpointMetadata, source: int, locations: Iterable[str]) -> Dataset | None:
    """Open the exact dataset version that an attempt used as its dataset `source`, if one of the locations has it."""
    if source >= len(checkpoint.dataset_keys):
        return None
    for location in locations:
        for version in dict.fromkeys((checkpoint.dataset_versions[source], None)):
            dataset = _try_open(location, version)
            if dataset is not None and dataset.content_key() == checkpoint.dataset_keys[source]:
                return dataset
    return None


def unseen_rows(folders: Sequence[RunFolder], datasets: Sequence[Dataset], cache: Cache) -> set[RowPosition]:
    """Return the rows that a run, or a pair of runs, has held out, and that none of its snapshots has seen.

    If the datasets have changed since, rows that were added count too: no snapshot has seen those either.
    """
    last_attempt = read_initial_metadata(folders[0]) or next(iter(complete_checkpoints(folders[0])), None)
    if not last_attempt or not last_attempt.identity["held_out_samples"]:
        return set()
    lineage = Lineage([dataset.root for dataset in datasets], cache)
    seen = set[str]().union(*map(lineage.of_run, folders))
    rows = identify_rows(datasets, cache)
    is_same_data = last_attempt.dataset_keys == [dataset.content_key() for dataset in datasets]
    candidates = excluded_rows(last_attempt, rows) if is_same_data else list(rows)
    return {position for position in candidates if not (rows[position].is_reg or rows[position].matches_footage(seen))}


@dataclass(frozen=True)
class Lineage:
    """Finds the keys of the footage that some weights have seen. In doubt, footage counts as seen."""

    locations: Sequence[str]  # of the datasets in use now, to which those of earlier runs may have been moved
    cache: Cache

    def of_run(self, folder: RunFolder) -> set[str]:
        """Return what any checkpoint or export in a run's folder has seen."""
        exports = folder.exports()
        if not exports and not folder.saved_step():
            return set()
        initial_metadata = read_initial_metadata(folder)
        if initial_metadata and initial_metadata.trained_on is not None:  # this includes all earlier attempts
            return set(initial_metadata.trained_on.split())
        locations = stored_locations(folder.settings())
        seen = set[str]()
        covered = set[tuple[int | None, frozenset[str]]]()  # the first dataset's version, and its held-out ids
        for saved in (*complete_checkpoints(folder), *filter(None, [initial_metadata])):
            seen |= self.of_checkpoint(saved, locations)
            held_out = frozenset(id for source, id in saved.held_out or () if source == 0)
            covered.add((saved.dataset_versions[0], held_out))
        # Add what the exports have seen, since they may predate a change of data. Read each distinct set of rows once.
        for name in exports:
            metadata = folder.export_metadata(name)
            signature = (metadata.data_version, frozenset(metadata.held_out))
            if metadata.trained_on is not None or (signature not in covered and metadata.data_version):
                seen |= self._of_metadata(metadata, [*locations[:1], *self.locations[:1]])
                covered.add(signature)
        return seen

    def of_checkpoint(self, checkpoint: CheckpointMetadata, locations: Sequence[str] = ()) -> set[str]:
        """Return the footage that a checkpoint has seen. `locations` are its run's datasets, if those are known."""
        if checkpoint.trained_on is not None:
            return set(checkpoint.trained_on.split())
        sources = range(len(checkpoint.dataset_keys))
        found = [recorded_dataset(checkpoint, source, [*self.locations, *locations]) for source in sources]
        datasets = [dataset for dataset in found if dataset is not None]
        if len(datasets) == len(found):
            rows = identify_rows(datasets, self.cache)
            excluded = set(excluded_rows(checkpoint, rows))
            return footage_of(row for position, row in rows.items() if position not in excluded)
        newest = (_try_open(location, version=None) for location in locations or self.locations)
        datasets += [dataset for dataset in newest if dataset is not None]
        return footage_of(identify_rows(datasets, self.cache).values())

    def of_start(self, model: Model, loras: Sequence[LoraFile]) -> set[str]:
        """Return the footage that a run's base model and its --init-lora have seen, if fvflow exported them."""
        seen = self._of_export(model.metadata, model.name) if model.metadata else set()
        for lora in (*model.loras, *loras):
            if lora.metadata.trained_on is not None:
                seen.update(lora.metadata.trained_on.split())
            elif lora.metadata and isinstance(lora.source, File) and EXPORT_NAME.fullmatch(name_of(parent(lora.name))):
                export = parent(lora.name)
                seen |= self._of_export(RunFolder(parent(export)).export_metadata(name_of(export)), export)
        return seen

    def _of_export(self, metadata: ExportMetadata, location: str) -> set[str]:
        seen = set[str]()
        if metadata.trained_on is None and EXPORT_NAME.fullmatch(name_of(location)):
            run = RunFolder(parent(location))
            for folder in (run, *(RunFolder(run.location(expert)) for expert in EXPERTS)):
                seen |= self.of_run(folder)
        return seen or self._of_metadata(metadata, [])

    def _of_metadata(self, metadata: ExportMetadata, locations: Sequence[str]) -> set[str]:
        if metadata.trained_on is not None:
            return set(metadata.trained_on.split())
        data_path = metadata.data_path
        # Open a remote path only if this run uses it too, since a stranger's export may name any server.
        if data_path and (is_local(data_path) or data_path in self.locations):
            locations = [data_path, *locations]
        for location in locations:
            dataset = _try_open(location, metadata.data_version)
            if dataset is not None:
                held_out = set(metadata.held_out)
                return footage_of(row for row in dataset.identities(self.cache) if row.id not in held_out)
            dataset = _try_open(location, version=None)
            if dataset is not None:
                return footage_of(dataset.identities(self.cache))
        return set()


def _try_open(location: str, version: int | None) -> Dataset | None:
    with suppress(FvflowError, FileNotFoundError, PermissionError):
        return open_dataset(location, version=version)
    return None
