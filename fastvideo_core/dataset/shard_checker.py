"""Checking every byte of shards, each fetched once and several at a time."""

from collections.abc import Sequence
from contextlib import closing, suppress
from hashlib import sha256
from typing import Any

import pyarrow as pa

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.integrity import MISSING_FILE, WRONG_CHECKSUM
from fastvideo_core.dataset.manifest import Shard, ShardCheck
from fastvideo_core.dataset.metadata_files import DamagedMetadataError, Index
from fastvideo_core.dataset.parquet import ParquetRows
from fastvideo_core.dataset.rows import check_row
from fastvideo_core.dataset.schemas import Row
from fastvideo_core.errors import RequestError
from fastvideo_core.files.fetch import BULK_TRANSFERS, concurrently
from fastvideo_core.files.storage import Storage

_BYTES_AT_ONCE = 2 << 30


class _DamageError(Exception):
    pass


class ShardChecker:
    """The worker behind `verify`."""

    def __init__(self, location: str, recipe: dict[str, Any]) -> None:
        self._storage = Storage(location)
        self._recipe = recipe
        self.samples_done = 0  # shards, for the progress

    def check(self, shards: Sequence[Shard]) -> list[ShardCheck]:
        fitting = _BYTES_AT_ONCE // max([1, *(shard.size for shard in shards)])
        return concurrently(self._finding, shards, max(1, min(fitting, BULK_TRANSFERS)))

    def _finding(self, shard: Shard) -> ShardCheck:
        try:
            finding = ShardCheck(self._checked_ids(shard))
        except (_DamageError, DamagedMetadataError, RequestError) as error:
            finding = ShardCheck([], str(error))
        self.samples_done += 1
        return finding

    def _checked_ids(self, shard: Shard) -> list[str]:
        expected = [row.id for row in Index.read(self._storage, shard.index).rows]
        recipe = self._recipe
        if shard.file is None:
            return []
        if sha256(data := self._fetch(shard.file)).hexdigest() != shard.sha256:
            raise _DamageError(WRONG_CHECKSUM)
        with closing(ParquetRows(pa.BufferReader(data), shard.file)) as rows:
            if not shard.is_validation and rows.schema.name != recipe["schema"]:
                raise _DamageError(f"it has the schema {rows.schema.name}, not {recipe['schema']}")
            if len(rows) != shard.rows or rows.column("id") != expected:
                raise _DamageError(f"its {len(rows)} rows are not the {shard.rows} that were recorded")
            for position in range(len(rows)):
                check_row(rows.schema, row := rows[position])
                _check_geometry(row, recipe)
        return expected

    def _fetch(self, file: str) -> bytes:
        for name in paths.possible_paths(file):
            with suppress(FileNotFoundError):
                return self._storage.read(name)
        raise _DamageError(MISSING_FILE)


def _check_geometry(row: Row, recipe: dict[str, Any]) -> None:
    if row["text_embedding"].shape[1] != recipe["text_dim"]:
        raise _DamageError(f"the text of row {row['id']} is not {recipe['text_dim']} wide")
    if (latent := row.get("vae_latent")) is not None:
        scale = recipe["spatial_compression"]
        expected = [recipe["latent_channels"], row["num_frames"], row["height"] // scale, row["width"] // scale]
        if list(latent.shape) != expected:
            raise _DamageError(f"the latent of row {row['id']} has shape {list(latent.shape)}, not {expected}")
