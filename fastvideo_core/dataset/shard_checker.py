"""The worker of `fvflow verify`: it reads each shard once, and checks its checksum, row ids and tensors."""

from collections.abc import Sequence
from contextlib import closing, suppress
from hashlib import sha256
from typing import Any

import pyarrow as pa

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.integrity import MISSING_FILE, WRONG_CHECKSUM
from fastvideo_core.dataset.manifest import Shard, ShardCheck
from fastvideo_core.dataset.metadata_files import Index
from fastvideo_core.dataset.parquet import ParquetRows
from fastvideo_core.dataset.rows import check_row
from fastvideo_core.dataset.schemas import Row
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.fetch import BULK_TRANSFERS, concurrently
from fastvideo_core.files.storage import Storage

_MAX_BYTES_IN_MEMORY = 2 << 30


class ShardChecker:
    """Checks batches of one dataset's shards, several shards at a time."""

    def __init__(self, location: str, recipe: dict[str, Any]) -> None:
        self._storage = Storage(location)
        self._recipe = recipe
        self.samples_done = 0  # counts shards here; the executor reads this name for its progress bar

    def check(self, shards: Sequence[Shard]) -> list[ShardCheck]:
        max_shards = _MAX_BYTES_IN_MEMORY // max([1, *(shard.size for shard in shards)])
        return concurrently(self._check_shard, shards, max(1, min(max_shards, BULK_TRANSFERS)))

    def _check_shard(self, shard: Shard) -> ShardCheck:
        try:
            result = ShardCheck(self._read_and_check(shard))
        except (WorkError, RequestError) as error:  # a failed check or a damaged index
            result = ShardCheck([], str(error))
        self.samples_done += 1
        return result

    def _read_and_check(self, shard: Shard) -> list[str]:
        expected = [row.id for row in Index.read(self._storage, shard.index).rows]
        if shard.file is None:
            return []
        data = self._fetch(shard.file)
        if sha256(data).hexdigest() != shard.sha256:
            raise WorkError(WRONG_CHECKSUM)
        with closing(ParquetRows(pa.BufferReader(data), shard.file)) as rows:
            if not shard.is_validation and rows.schema.name != self._recipe["schema"]:
                raise WorkError(f"it has the schema {rows.schema.name}, not {self._recipe['schema']}")
            if len(rows) != shard.rows or rows.column("id") != expected:
                raise WorkError(f"its {len(rows)} rows are not the {shard.rows} that were recorded")
            for position in range(len(rows)):
                row = rows[position]
                check_row(rows.schema, row)
                _check_geometry(row, self._recipe)
        return expected

    def _fetch(self, file: str) -> bytes:
        for name in paths.possible_paths(file):
            with suppress(FileNotFoundError):
                return self._storage.read(name)
        raise WorkError(MISSING_FILE)


def _check_geometry(row: Row, recipe: dict[str, Any]) -> None:
    if row["text_embedding"].shape[1] != recipe["text_dim"]:
        raise WorkError(f"the text of row {row['id']} is not {recipe['text_dim']} wide")
    if (latent := row.get("vae_latent")) is not None:
        scale = recipe["spatial_compression"]
        expected = [recipe["latent_channels"], row["num_frames"], row["height"] // scale, row["width"] // scale]
        if list(latent.shape) != expected:
            raise WorkError(f"the latent of row {row['id']} has shape {list(latent.shape)}, not {expected}")
