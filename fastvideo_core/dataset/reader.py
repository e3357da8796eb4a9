"""Opens a dataset as a sequence of rows.

fvflow's datasets are read through their manifests. Others, such as FastVideo's, are read from their parquet files.
"""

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
from fastvideo_core.dataset.metadata_files import USED_ONCE, DamagedMetadataError, Index, RowIdentity, video_key
from fastvideo_core.dataset.parquet import ParquetRows
from fastvideo_core.dataset.schemas import Row, Schema, schema_named
from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import storage_errors, with_backoff
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import concurrently, map_small_requests
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import absolute, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of
from fastvideo_core.summary import format_command

Result = TypeVar("Result")

_MAX_OPEN_FILES = 64
_SAMPLED_BYTES = 1 << 16


def open_dataset(path: str | Path, schema: str | None = None, *, version: int | None = None) -> "Dataset":
    """Open a dataset's folder, either of its parquet folders, any other folder of parquet files, or one file.

    An fvflow dataset is read as one version, whatever a writer does later: `version`, or else the one that is newest
    now. With `schema`, files that lack one of its columns are refused by name.
    """
    expected_schema = schema_named(schema) if schema else None
    root, files, manifest = find_files(absolute(str(path)), version)
    return Dataset(root, files, expected_schema, manifest)


def find_files(location: str, version: int | None = None) -> tuple[str, list[str], Manifest | None]:
    """Return a dataset's root, its parquet files and any manifest. Refuse a location that has no rows."""
    is_file = location.endswith(".parquet") and stat(location) is not None
    root = parent(location) if is_file else paths.root_of(location)
    storage = Storage(root)
    if is_file and version is None:
        return root, [name_of(location)], None
    manifest = read_manifest(storage) if version is None else readable_version(storage, version)
    if manifest.version:
        validation = name_of(location) == paths.VALIDATION
        if files := [file for file, shard in manifest.files.items() if shard.is_validation == validation]:
            return root, files, manifest
        raise RequestError(f"{location} has no rows yet. See {format_command('status', root)}.")
    names = [name for name in sorted(Storage(location).sizes("")) if name.endswith(".parquet")]
    names = [name for name in names if "/._" not in f"/{name}"]  # macOS leaves a ._NAME file beside each file
    names = [name for name in names if name.startswith(f"{paths.TRAINING}/")] or names
    if not names:
        raise RequestError(f"There are no parquet files at {location}. Give the --output-dir of `fvflow preprocess`.")
    return location, names, None


class OpenFiles(LRUCache[str, ParquetRows]):
    """The most recently used open files. A file is closed when it is evicted."""

    def popitem(self) -> tuple[str, ParquetRows]:
        file, rows = super().popitem()
        rows.close()
        return file, rows

    def read(self, file: str, open_file: Callable[[str], ParquetRows], read: Callable[[ParquetRows], Result]) -> Result:
        """Read from a file, opening it if necessary. After an error it is closed, so that a retry opens it again."""
        rows = self.pop(file, None) or open_file(file)
        try:
            result = read(rows)
        except BaseException:
            rows.close()
            raise
        self[file] = rows
        return result

    def close(self) -> None:
        while self:
            self.popitem()


class Dataset(Sequence[Row]):
    """Rows by position. It can be handed to a DataLoader's workers, but not shared between threads.

    Each row also has `latents_normalized`, which says whether its `vae_latent` has been normalised.
    """

    def __init__(self, root: str, files: list[str], schema: Schema | None, manifest: Manifest | None = None) -> None:
        self.manifest = manifest
        self.root = root
        self._files = files
        self._expected_schema = schema
        self._open_files = OpenFiles(_MAX_OPEN_FILES)
        self._owner_pid = os.getpid()
        self.schema: Schema = self._read(files[0], lambda rows: rows.schema)
        self.recipe: dict[str, Any] = self._read(files[0], lambda rows: rows.recipe)
        self._expected_schema = self.schema
        self._ids: list[str] | None = None
        self._identities: list[RowIdentity] | None = None
        if manifest:
            shards = manifest.files
            lengths = [shards[file].rows for file in files]
        else:
            ids = self._columns_by_file("id")
            lengths = [len(file_ids) for file_ids in ids]
            self._ids = _number_duplicates(itertools.chain.from_iterable(ids))
        self._starts = [0, *itertools.accumulate(lengths)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return [self[index] for index in range(len(self))[position]]
        file, index = self._locate(position)

        def read(rows: ParquetRows) -> Row:
            normalized = rows.recipe.get("latents_normalized", False)
            return rows[index] | {"latents_normalized": normalized}

        row: Row = self._read(file, read)
        return row | {"id": self._ids[position]} if self._ids else row

    def column(self, name: str) -> list[Any]:
        """Read one parquet column of every row, such as `vae_latent_shape`, without reading any tensor."""
        return list(itertools.chain.from_iterable(self._columns_by_file(name)))

    def shapes(self, tensor: str, cache: Cache) -> list[tuple[int, ...]]:
        """Return the last four dimensions of a tensor in each row. They are cached, as each file takes a request."""
        column = f"{tensor}_shape"
        key = f"shapes:{self.content_key()}:{column}"
        return list(map(tuple, cache.get_or_compute(key, lambda: [shape[-4:] for shape in self.column(column)])))

    def cell(self, position: int, name: str) -> Any:
        """Read one parquet column of one row, without reading any tensor."""
        file, index = self._locate(position)
        return self._read(file, lambda rows: rows.column(name))[index]

    def ids(self) -> list[str]:
        """Return the rows' ids. In a dataset without a manifest, repeated ids get #2, #3 and so on."""
        if indexes := self._indexes:
            return [row.id for index in indexes for row in index.rows]
        return self._ids or self.column("id")

    def indexed_shapes(self) -> list[tuple[int, ...]] | None:
        """Return the [C, t, h, w] of each row's latents, or None if finding them out means reading every file."""
        if self._indexes and all(index.shapes for index in self._indexes):
            shapes: list[tuple[int, ...]] = []
            for index in self._indexes:
                distinct = [tuple(shape) for shape in index.shapes]
                shapes += [distinct[number] for number in index.shape_of_row]
            return shapes
        if self.manifest and self.manifest.is_complete and len(self.manifest.counts.buckets) <= 1:
            for name in ("vae_latent", "trajectory_latents"):
                if (latent := self[0].get(name)) is not None:
                    return [tuple(latent.shape[-4:])] * len(self)
        return None

    def identities(self, cache: Cache) -> list[RowIdentity]:
        """Return what identifies each row, without reading any tensor."""
        if self._identities is None:
            names = self._name_keys(cache)
            if indexes := self._indexes:
                rows = [row for index in indexes for row in index.rows]
                digests = [digest for index in indexes for digest in index.digest_of_row or [""] * len(index.rows)]
                uses = [use for index in indexes for use in index.use_of_row or [USED_ONCE] * len(index.rows)]
                self._identities = list(map(RowIdentity.from_index, rows, names, digests, uses))
            else:
                files = zip(self._file_keys, self.file_lengths, strict=True)
                keys = [key for key, length in files for _ in range(length)]
                positions = [position for length in self.file_lengths for position in range(length)]
                self._identities = list(map(RowIdentity.from_position, self.ids(), names, keys, positions))
        return self._identities

    @property
    def has_lost_repeats(self) -> bool:
        """Whether an index is lost, and rows may have repeats or be for regularisation, which only that records."""
        settings = self.manifest.request.settings if self.manifest and self.manifest.request else {}
        return bool(settings.get("num_repeats") or settings.get("folders")) and not self._indexes

    def forget_identities(self) -> None:
        """Free the cached identities, which take hundreds of megabytes for a million rows."""
        self._identities = None

    def _name_keys(self, cache: Cache) -> list[str]:
        """Return the key of each row's file name. Keys read from data files are cached, since each takes a request."""
        if self.schema.name.endswith("text_only"):
            return [""] * len(self)
        indexed_keys = [key for index in self._indexes or () for key in index.video_of_row]
        if len(indexed_keys) == len(self):
            return indexed_keys
        try:
            cache_key = f"videos:{self.content_key()}"
            return cache.get_or_compute(cache_key, lambda: [video_key(name) for name in self.column("file_name")])
        except RequestError:  # the column is optional
            return [""] * len(self)

    @cached_property
    def _indexes(self) -> list[Index] | None:
        """The index of each file, or None if the dataset has no manifest or has lost an index."""
        if self.manifest:
            shards = self.manifest.files
            storage = Storage(self.root)
            with suppress(DamagedMetadataError):
                return map_small_requests(lambda file: Index.read(storage, shards[file].index), self._files)
        return None

    @property
    def version(self) -> int | None:
        return self.manifest.version if self.manifest else None

    @property
    def file_lengths(self) -> list[int]:
        return [end - start for start, end in itertools.pairwise(self._starts)]

    @property
    def newest_recipe(self) -> dict[str, Any]:
        """The manifest's recipe, if there is one. A file that an update did not rewrite has an outdated recipe."""
        return self.manifest.recipe if self.manifest and self.manifest.request else self.recipe

    def content_key(self) -> str:
        """Return a key that changes with the rows, but not with the dataset's location."""
        return key_of(self._file_keys)

    @cached_property
    def _file_keys(self) -> Sequence[object]:
        """A key of each file's content. Without a manifest, it is the size and a checksum of both ends."""
        if self.manifest:
            shards = self.manifest.files
            return [shards[file].content or shards[file].sha256 for file in self._files]
        storage = Storage(self.root)

        @with_backoff
        def read_key(file: str) -> tuple[int, int]:
            size = storage.size(file) or 0
            with storage.open(file) as stream:
                head = stream.read(_SAMPLED_BYTES)
                stream.seek(max(0, size - _SAMPLED_BYTES))
                return size, zlib.crc32(head + stream.read())

        return concurrently(read_key, self._files)

    def close(self) -> None:
        self._open_files.close()

    def __del__(self) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_indexes"}
        return state | {"_open_files": OpenFiles(_MAX_OPEN_FILES), "_identities": None}

    def _locate(self, position: int) -> tuple[str, int]:
        """Return a row's file, and its index in that file."""
        position = range(len(self))[position]  # counts from the end, or raises IndexError, as a list does
        number = bisect.bisect_right(self._starts, position) - 1
        return self._files[number], position - self._starts[number]

    def _columns_by_file(self, name: str) -> list[list[Any]]:
        @paths.retry_if_moved
        @with_backoff
        def read(file: str) -> list[Any]:
            with closing(self._open_file(file)) as rows:
                if name not in rows.columns:
                    raise RequestError(f"{self.root}/{file} has no column '{name}'.")
                return rows.column(name)

        return concurrently(read, self._files)

    def _open_file(self, file: str) -> ParquetRows:
        storage = Storage(self.root)
        stream = paths.open_data(storage, file) if self.manifest else storage.open(file)
        name = paths.live_path(file) if self.manifest else file
        return ParquetRows(stream, f"{self.root}/{name}", self._expected_schema)

    def _read(self, file: str, read: Callable[[ParquetRows], Result]) -> Result:
        if self._owner_pid != os.getpid():  # a forked worker must not share its parent's file positions
            self._open_files = OpenFiles(_MAX_OPEN_FILES)
            self._owner_pid = os.getpid()
        try:  # try once without retries first, since setting them up is slow
            return self._open_files.read(file, self._open_file, read)
        except storage_errors():
            return paths.retry_if_moved(with_backoff(lambda: self._open_files.read(file, self._open_file, read)))()


def _number_duplicates(ids: Iterator[str]) -> list[str]:
    """Append #2, #3, ... to repeated ids. FastVideo names rows after file stems, which need not be unique."""
    seen = Counter[str]()
    unique = []
    for id in ids:
        seen[id] += 1
        unique.append(id if seen[id] == 1 else f"{id}#{seen[id]}")
    return unique
