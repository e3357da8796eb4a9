"""Rebuilds lost manifests and indexes from a dataset's data files.

Every data file carries its recipe, settings and index in its parquet footer. Nothing here imports torch.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.integrity import size_and_sha256, size_damage
from fastvideo_core.dataset.manifest import Manifest, Shard, StoredRequest, existing_manifest, surviving_manifest
from fastvideo_core.dataset.metadata_files import DamagedMetadataError, Index, IndexedShard, StoredRow
from fastvideo_core.dataset.writer import FolderMismatch
from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import with_backoff
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.storage import Storage
from fastvideo_core.format_version import RECIPE_KEY, check_format_version
from fastvideo_core.keys import key_of
from fastvideo_core.models.defaults import ENGLISH_NEGATIVE_PROMPT

_FOOTER_KEY = "fvflow_shard"


@dataclass(frozen=True)
class Footer:
    """What a data file records about itself. A file written by release 0.1.0 has only its recipe."""

    recipe: dict[str, Any]
    version: int = 0  # the dataset's version when the file's run began; the highest has the latest settings
    settings: dict[str, Any] = field(default_factory=dict)
    input_metadata: dict[str, Any] = field(default_factory=dict)
    index: Index | None = None

    def metadata(self) -> dict[str, str]:
        """Serialise every field but the recipe, which is stored separately. Add a checksum, as footers have none."""
        assert self.index is not None
        index = self.index.lines
        record = {"version": self.version, "settings": self.settings, "facts": self.input_metadata, "index": index}
        return {_FOOTER_KEY: json.dumps(record | {"checksum": key_of(record)}, separators=(",", ":"))}


@with_backoff
def read_footer(storage: Storage, file: str) -> Footer | None:
    """Read a data file's footer. Return None if the file is gone, or too damaged to open."""
    with _open_parquet(storage, file) as parquet:
        metadata = (parquet and parquet.metadata.metadata) or {}
    recipe, record = (_parse_object(metadata.get(key.encode())) for key in (RECIPE_KEY, _FOOTER_KEY))
    check_format_version(recipe, f"{storage.root}/{paths.live_path(file)}")
    if record.pop("checksum", None) == key_of(record):
        return Footer(recipe, record["version"], record["settings"], record["facts"], Index.of(record["index"]))
    return Footer(recipe) if parquet else None


@with_backoff
def read_rows(storage: Storage, file: str) -> list[StoredRow]:
    """Read every row of a data file. A value whose page fails its checksum is None."""
    with _open_parquet(storage, file) as parquet:
        return [_read_row(parquet, group) for group in range(parquet.num_row_groups if parquet else 0)]


def _read_row(parquet: Any, group: int) -> StoredRow:
    names = parquet.schema_arrow.names
    cells = _read_cells(parquet, group, names)
    if not cells:  # read each column alone, so that one damaged tensor does not lose the others
        for name in names:
            cells |= _read_cells(parquet, group, [name])
    prefixes = [name.removesuffix("_bytes") for name in names if name.endswith("_bytes")]
    tensors = {name: cells.get(f"{name}_bytes") for name in prefixes if f"{name}_dtype" in names}
    return StoredRow(
        values={name: cells.get(name) for name in names if name.rpartition("_")[0] not in tensors},
        checksums={name: data and zlib.crc32(data) for name, data in tensors.items() if data != b""},
        is_intact=len(cells) == len(names),
    )


def _read_cells(parquet: Any, group: int, names: list[str]) -> dict[str, Any]:
    with _ignore_damage():
        return dict(parquet.read_row_group(group, names).to_pylist()[0])
    return {}


@contextmanager
def _ignore_damage() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_damage(error):
            raise


@contextmanager
def _open_parquet(storage: Storage, file: str) -> Iterator[Any]:
    """Yield the open parquet file, or None if it is missing or damaged."""
    import pyarrow.parquet as pq  # only on demand, to start quickly

    try:
        stream = paths.open_data(storage, file)
    except FileNotFoundError:
        yield None
        return
    with stream:
        parquet = None
        with _ignore_damage():
            parquet = pq.ParquetFile(stream, page_checksum_verification=True)
        yield parquet


def is_damage(error: Exception) -> bool:
    """Tell damaged data from a storage failure. pyarrow reports some damage as a plain OSError with no errno."""
    if isinstance(error, OSError):
        return type(error) is OSError and error.errno is None
    return isinstance(error, ValueError | IndexError | NotImplementedError)


def _parse_object(text: bytes | None) -> dict[str, Any]:
    with suppress(ValueError):
        parsed = json.loads(text or "{}")
        return parsed if isinstance(parsed, dict) else {}
    return {}


class ShardReader:
    """Reads the indexes of shards, and rebuilds lost indexes and manifest entries from the data files."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._sizes = paths.data_sizes(storage)

    def indexed(self, shard: Shard) -> IndexedShard:
        """Read the shard's index, and mark the shard as damaged if its file is missing or has the wrong size."""
        try:
            indexed = IndexedShard(shard, Index.read(self._storage, shard.index))
        except DamagedMetadataError as error:
            lost = IndexedShard(shard.damaged(str(error)), Index(), has_index_file=False)
            indexed = self.recover(shard.file, shard) if shard.file else lost
        if damage := size_damage(self._storage, shard, self._sizes):
            return replace(indexed, shard=shard.damaged(damage), unindexed=None)
        return indexed

    def footer_index(self, file: str) -> Index | None:
        footer = read_footer(self._storage, file)
        return footer.index if footer else None

    def predecessors_of_damaged(self, committed: list[IndexedShard], spares: list[IndexedShard]) -> list[IndexedShard]:
        """Find earlier files of the damaged shards, which may hold the only intact copy of some tensors."""
        damaged = {indexed.shard.name for indexed in committed if indexed.shard.state == "damaged"}
        known_files = {indexed.shard.file for indexed in (*committed, *spares)}
        files = [file for file in self._sizes if paths.shard_of(file) in damaged and file not in known_files]
        predecessors = []
        for file in files:
            if index := self.footer_index(file):
                shard = Shard(name=paths.shard_of(file), file=file, size=self._sizes[file])
                predecessors.append(IndexedShard(shard, index, has_index_file=False))
        return predecessors

    def recover(self, file: str, recorded: Shard | None = None) -> IndexedShard:
        """Rebuild a shard's entry and index by reading its whole file. `recorded` is its stored entry, if any."""
        shard = recorded or Shard(name=paths.shard_of(file), file=file)
        if (footer := read_footer(self._storage, file)) is None:
            return IndexedShard(shard.damaged("its file cannot be opened"), Index(), has_index_file=False)
        size, sha256 = size_and_sha256(self._storage, file)
        if recorded and footer.index and sha256 == recorded.sha256:
            return IndexedShard(recorded, footer.index, has_index_file=False)
        rows = read_rows(self._storage, file)
        index = footer.index or self._surviving_index(rows)
        if not recorded:
            content = footer.index.content if footer.index else ""
            shard = shard.model_copy(update={"size": size, "sha256": sha256, "content": content, "rows": len(rows)})
        if index is None:
            shard = shard.damaged("its index is lost")
            return IndexedShard(shard, Index(), has_index_file=False, unindexed=(footer.recipe, rows))
        if sha256 != shard.sha256 or not all(row.is_intact for row in rows) or not _index_matches(index, rows):
            shard = shard.damaged("its file does not match its checksums")
        return IndexedShard(shard, index, has_index_file=False)

    def _surviving_index(self, rows: Sequence[StoredRow]) -> Index | None:
        candidates = self._stored_indexes.get(rows[0].values.get("id", ""), []) if rows else []
        return next((index for index in candidates if _index_matches(index, rows)), None)

    @cached_property
    def _stored_indexes(self) -> dict[str, list[Index]]:
        """Every index that can be read, by the id of its first row."""
        indexes = defaultdict(list)
        for name in self._storage.children(paths.METADATA):
            with suppress(DamagedMetadataError):
                if name.startswith("index-") and (index := Index.read(self._storage, name)).rows:
                    indexes[index.rows[0].id].append(index)
        return indexes


def _index_matches(index: Index, rows: Sequence[StoredRow]) -> bool:
    """Say whether an index has the ids and checksums of these rows. Unreadable values are ignored."""
    if len(index.rows) != len(rows):
        return False
    for indexed, row in zip(index.rows, rows, strict=True):
        checksums = {crc for name, crc in row.checksums.items() if crc and name != "trajectory_timesteps"}
        if row.values.get("id") not in (None, indexed.id) or not checksums.issubset(indexed.part_checksums.values()):
            return False
    return True


def latest_request(storage: Storage, manifest: Manifest, unrecorded: Sequence[str]) -> tuple[StoredRequest | None, int]:
    """Return the latest run's request and the highest version, from the manifest or else from files' footers."""
    files = unrecorded if manifest.last_request else [*unrecorded, *paths.staged_files(storage)]
    footers = [footer for footer in concurrently(partial(read_footer, storage), files) if footer and footer.recipe]
    if not footers:
        return manifest.last_request, manifest.version
    newest = max(footers, key=lambda footer: footer.version)  # a tie goes to the first, which is a training shard
    is_later = manifest.last_request is None or newest.version > manifest.origin
    request = StoredRequest(settings=newest.settings, recipe=newest.recipe) if is_later else manifest.last_request
    return request, max(manifest.version, newest.version)


def stored_request(storage: Storage) -> StoredRequest:
    """Return the request that `fvflow rerun` repeats."""
    manifest = surviving_manifest(storage)
    request, _ = latest_request(storage, manifest, FolderMismatch.of(storage, manifest).unrecorded)
    if request is None and not manifest.version and not paths.holds_data(storage):
        existing_manifest(storage)  # raises an error which explains that the folder is no dataset
    if request is None or not request.settings:
        raise RequestError(
            f"Nothing in {storage.root} says which settings it was built with. Run its `fvflow preprocess` command "
            "again, which keeps every intact row."
        )
    settings = dict(request.settings)
    settings.pop("vae_convolutions", None)  # a flag of releases up to 0.2.0
    if "family" in request.recipe and settings.get("negative_prompt") == ENGLISH_NEGATIVE_PROMPT:
        settings["negative_prompt"] = None  # release 0.2.0 stored Wan's prompt for other families, and used their own
    return request.model_copy(update={"settings": settings})
