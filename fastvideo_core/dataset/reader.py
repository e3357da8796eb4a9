"""Reading a dataset's rows: ours through its manifest, FastVideo's from its files."""

import bisect
import itertools
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from cachetools import LRUCache

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.manifest import Manifest, read_manifest, readable_version
from fastvideo_core.dataset.metadata_files import (
    DamagedMetadataError,
    Index,
    RowIdentity,
    indexed_identity,
    unindexed_identity,
    video_key,
)
from fastvideo_core.dataset.parquet import ParquetRows
from fastvideo_core.dataset.schemas import Row, Schema, schema_named
from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import storage_errors, with_backoff
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import concurrently, map_small_requests
from fastvideo_core.files.locations import absolute, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of

Result = TypeVar("Result")

_OPEN_FILES = 64
_END_BYTES = 1 << 16


def open_dataset(path: str | Path, schema: str | None = None, *, version: int | None = None) -> "Dataset":
    """Open a dataset's folder, either of its parquet folders, any other folder of parquet files, or one file.

    An fvflow dataset is read as one version, whatever a writer does later: `version`, or else the one that is newest
    now. With `schema`, files that lack one of its columns are refused by name.
    """
    location = absolute(str(path))
    declared = schema_named(schema) if schema else None
    root = parent(location) if location.endswith(".parquet") else paths.root_of(location)
    storage = Storage(root)
    is_file = location.endswith(".parquet") and not os.path.isdir(location) and storage.size(name_of(location))
    if is_file and version is None:
        return Dataset(root, [name_of(location)], declared)
    manifest = read_manifest(storage) if version is None else readable_version(storage, version)
    if manifest.version:
        validation = name_of(location) == paths.VALIDATION
        if files := [file for file, shard in manifest.files.items() if shard.is_validation == validation]:
            return Dataset(root, files, declared, manifest)
        raise RequestError(f"{location} has no rows yet. See `fvflow status`.")
    names = sorted(
        name for name in Storage(location).sizes("") if name.endswith(".parquet") and "/._" not in f"/{name}"
    )
    names = [name for name in names if name.startswith(f"{paths.TRAINING}/")] or names
    if not names:
        raise RequestError(f"There are no parquet files at {location}. Give the --output-dir of `fvflow preprocess`.")
    return Dataset(location, names, declared)


class _OpenFiles(LRUCache[str, ParquetRows]):
    def popitem(self) -> tuple[str, ParquetRows]:
        file, rows = super().popitem()
        rows.close()
        return file, rows


class Dataset(Sequence[Row]):
    """Rows by position. It can be handed to a DataLoader's workers, but not shared between threads.

    Each row also has `latents_normalized`, which says whether its `vae_latent` has been normalised.
    """

    def __init__(self, root: str, files: list[str], schema: Schema | None, manifest: Manifest | None = None) -> None:
        self.manifest = manifest
        self.root = root
        self._files = files
        self._declared = schema
        self._open = _OpenFiles(_OPEN_FILES)
        self._opened_by = os.getpid()
        self.schema: Schema = self._read(files[0], lambda rows: rows.schema)
        self.recipe: dict[str, Any] = self._read(files[0], lambda rows: rows.recipe)
        self._declared = self.schema
        self._ids: list[str] | None = None
        self._identities: list[RowIdentity] | None = None
        if manifest:
            shards = manifest.files
            lengths = [shards[file].rows for file in files]
        else:
            ids = self._columns_by_file("id")
            lengths = [len(each) for each in ids]
            self._ids = _made_unique(itertools.chain.from_iterable(ids))
        self._starts = [0, *itertools.accumulate(lengths)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: Any) -> Any:
        positions = range(len(self))[position]
        if isinstance(positions, range):
            return [self[each] for each in positions]
        at = bisect.bisect_right(self._starts, positions) - 1

        def read(rows: ParquetRows) -> Row:
            normalized = rows.recipe.get("latents_normalized", False)
            return rows[positions - self._starts[at]] | {"latents_normalized": normalized}

        row: Row = self._read(self._files[at], read)
        return row | {"id": self._ids[positions]} if self._ids else row

    def column(self, name: str) -> list[Any]:
        """Read one parquet column of every row, such as `vae_latent_shape`, without reading any tensor."""
        return list(itertools.chain.from_iterable(self._columns_by_file(name)))

    def cell(self, position: int, name: str) -> Any:
        """Read one parquet column of one row, without reading any tensor."""
        at = bisect.bisect_right(self._starts, position) - 1
        return self._read(self._files[at], lambda rows: rows.column(name))[position - self._starts[at]]

    def ids(self) -> list[str]:
        """Return the rows' ids as they are read: repeated ones are numbered."""
        if indexes := self._indexes:
            return [row.id for index in indexes for row in index.rows]
        return self._ids or self.column("id")

    def indexed_shapes(self) -> list[tuple[int, ...]] | None:
        """Return the [C, t, h, w] of each row's latents, if the dataset's records tell them without its files."""
        manifest = self.manifest
        indexes = self._indexes
        if indexes and all(index.shapes for index in indexes):
            distinct = ([tuple(shape) for shape in index.shapes] for index in indexes)
            return [its[at] for index, its in zip(indexes, distinct, strict=True) for at in index.shape_of_row]
        if manifest and manifest.is_complete and len(manifest.counts.buckets) <= 1:
            first = (self[0].get(name) for name in ("vae_latent", "trajectory_latents"))
            return next(([tuple(each.shape[-4:])] * len(self) for each in first if each is not None), None)
        return None

    def identities(self, cache: Cache) -> list[RowIdentity]:
        """Return what identifies each row, without reading any tensor."""
        if self._identities is None:
            names = self._name_keys(cache)
            if indexes := self._indexes:
                rows = [row for index in indexes for row in index.rows]
                digests = [digest for index in indexes for digest in index.digest_of_row or [""] * len(index.rows)]
                self._identities = list(map(indexed_identity, rows, names, digests))
            else:
                files = zip(self._file_keys, self.file_lengths, strict=True)
                places = [(file, position) for file, length in files for position in range(length)]
                self._identities = [
                    unindexed_identity(id, name, *place)
                    for id, name, place in zip(self.ids(), names, places, strict=True)
                ]
        return self._identities

    def forget_identities(self) -> None:
        """Free their memory, which for a million rows is hundreds of megabytes."""
        self._identities = None

    def _name_keys(self, cache: Cache) -> list[str]:
        """Key each row's file name. Keys from the files are cached, since in a store each takes a request."""
        if self.schema.name.endswith("text_only"):
            return [""] * len(self)
        noted = [key for index in self._indexes or () for key in index.video_of_row]
        if len(noted) == len(self):
            return noted
        try:
            cache_key = f"videos:{self.content_key()}"
            return cache.get_or_compute(cache_key, lambda: [video_key(name) for name in self.column("file_name")])
        except RequestError:  # the column is optional
            return [""] * len(self)

    @cached_property
    def _indexes(self) -> list[Index] | None:
        """One for each file, or None if the dataset is not ours or has lost one."""
        if self.manifest:
            shards = self.manifest.files
            storage = Storage(self.root)
            with suppress(DamagedMetadataError):
                return map_small_requests(lambda file: Index.read(storage, shards[file].index), self._files)
        return None

    @property
    def file_lengths(self) -> list[int]:
        return [end - start for start, end in itertools.pairwise(self._starts)]

    def content_key(self) -> str:
        """Return a key that changes with the rows, and not with their place.

        Without a manifest, it reads each file's ends.
        """
        return key_of(self._file_keys)

    @cached_property
    def _file_keys(self) -> Sequence[object]:
        if self.manifest:
            shards = self.manifest.files
            return [shards[file].content or shards[file].sha256 for file in self._files]
        storage = Storage(self.root)

        @with_backoff
        def ends(file: str) -> tuple[int, int]:
            size = storage.size(file) or 0
            with storage.open(file) as stream:
                head = stream.read(_END_BYTES)
                stream.seek(max(0, size - _END_BYTES))
                return size, zlib.crc32(head + stream.read())

        return concurrently(ends, self._files)

    def close(self) -> None:
        while self._open:
            self._open.popitem()

    def __del__(self) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_indexes"}
        return state | {"_open": _OpenFiles(_OPEN_FILES), "_identities": None}

    def _columns_by_file(self, name: str) -> list[list[Any]]:
        @paths.retry_if_moved
        @with_backoff
        def read(file: str) -> list[Any]:
            with closing(self._opened(file)) as rows:
                if name not in rows.columns:
                    raise RequestError(f"{self.root}/{file} has no column '{name}'.")
                return rows.column(name)

        return concurrently(read, self._files)

    def _opened(self, file: str) -> ParquetRows:
        storage = Storage(self.root)
        stream = paths.open_data(storage, file) if self.manifest else storage.open(file)
        return ParquetRows(stream, f"{self.root}/{paths.live_path(file) if self.manifest else file}", self._declared)

    def _read(self, file: str, read: Callable[[ParquetRows], Result]) -> Result:
        if self._opened_by != os.getpid():  # a forked worker must not share its parent's file positions
            self._open = _OpenFiles(_OPEN_FILES)
            self._opened_by = os.getpid()
        try:  # most reads succeed, and are spared the cost of setting up retries
            return self._read_once(file, read)
        except storage_errors():
            return paths.retry_if_moved(with_backoff(lambda: self._read_once(file, read)))()

    def _read_once(self, file: str, read: Callable[[ParquetRows], Result]) -> Result:
        rows = self._open.pop(file, None) or self._opened(file)
        try:
            result = read(rows)
        except BaseException:
            rows.close()
            raise
        self._open[file] = rows
        return result


def _made_unique(ids: Iterator[str]) -> list[str]:
    """Number the ids that repeat. FastVideo names rows after file stems, which do."""
    seen = Counter[str]()
    unique = []
    for id in ids:
        seen[id] += 1
        unique.append(id if seen[id] == 1 else f"{id}#{seen[id]}")
    return unique
