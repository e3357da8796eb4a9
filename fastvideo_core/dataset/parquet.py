"""One parquet file of rows."""

import bisect
import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from fastvideo_core.dataset import codec, legacy
from fastvideo_core.dataset.rows import build_row
from fastvideo_core.dataset.schemas import Row, Schema, recognise, schema_named
from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import absolute, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.format_version import FORMAT_VERSION, RECIPE_KEY, check_format_version
from fastvideo_core.process.scratch import ScratchFolder


def write_parquet(
    path: Path, schema: Schema, rows: Iterable[Row], recipe: Mapping[str, Any], footer: Mapping[str, str] | None = None
) -> None:
    """One row to a row group and no compression, which makes a random read one copy. Pages carry checksums."""
    metadata = {**recipe, "format_version": FORMAT_VERSION, "schema": schema.name}
    arrow = codec.arrow_schema(schema).with_metadata({RECIPE_KEY: json.dumps(metadata)})
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with path.open("wb") as stream, pq.ParquetWriter(stream, arrow, **options) as writer:
        for row in rows:
            writer.write_table(pa.Table.from_pydict(codec.to_arrow(schema, row), arrow))
        if footer:
            writer.add_key_value_metadata(dict(footer))


def write_rows(path: str | Path, schema: str, rows: Iterable[Row], *, latents_normalized: bool = False) -> None:
    """Check the rows and write them as one parquet file, on disk or at an fsspec URL. It appears whole or not at all.

    `latents_normalized` says that `vae_latent` is already normalised, so that training does not do it again.
    """
    location = absolute(str(path))
    with ScratchFolder() as scratch:
        file = scratch / "rows"
        checked = (build_row(schema, **row) for row in rows)
        write_parquet(file, schema_named(schema), checked, {"latents_normalized": latents_normalized})
        Storage(parent(location)).upload(file, name_of(location))


class ParquetRows:
    """Random access to the rows of one file, ours or FastVideo's."""

    def __init__(self, stream: BinaryIO, name: str, schema: Schema | None = None) -> None:
        self._stream, self._name = stream, name
        try:
            self._file = pq.ParquetFile(stream, page_checksum_verification=True)
            arrow = self._file.schema_arrow
            self.recipe: dict[str, Any] = json.loads((arrow.metadata or {}).get(RECIPE_KEY.encode(), "{}"))
            check_format_version(self.recipe, name)
            self.columns = frozenset(arrow.names)
            named = self.recipe.get("schema")
            schema = schema or (schema_named(named) if named else recognise(self.columns))
            self.schema = schema.extended(self.recipe.get("extra_columns", ()), self.recipe.get("kept_columns"))
            if missing := list(self.schema.missing_from(self.columns)):
                raise RequestError(
                    f"{name} lacks the column {', '.join(missing)}, which {self.schema.name} rows need. "
                    "Preprocess with the matching --preprocess-task."
                )
        except BaseException as error:
            stream.close()
            if isinstance(error, pa.ArrowInvalid):
                raise RequestError(f"{name} is not a whole parquet file ({error}). Write it again.") from None
            raise
        footer = self._file.metadata
        self._starts = [0, *itertools.accumulate(footer.row_group(at).num_rows for at in range(footer.num_row_groups))]
        self._group: tuple[int, pa.Table] | None = None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: int) -> Row:
        group, index = self._locate(position)
        table = self._group[1] if self._group and self._group[0] == group else self._file.read_row_group(group)
        self._group = (group, table) if len(table) > 1 else None
        try:
            row = codec.from_arrow(self.schema, table, index)
        except RequestError as error:
            raise RequestError(f"{self._name}, row {position}: {error}") from None
        return row if self.recipe else legacy.modernised(row, table, index)

    def tensors(self, position: int, names: Iterable[str]) -> dict[str, Tensor | None]:
        """Some of a row's tensors, without reading the others."""
        group, index = self._locate(position)
        wanted = list(names)
        stored = [name for name in self.columns if name.rpartition("_")[0] in wanted]
        table = self._file.read_row_group(group, stored)
        return {name: codec.tensor_at(table, index, name) for name in wanted}

    def column(self, name: str) -> list[Any]:
        values: list[Any] = self._file.read([name])[name].to_pylist()
        return values

    def close(self) -> None:
        self._stream.close()

    def _locate(self, position: int) -> tuple[int, int]:
        if not 0 <= position < len(self):
            raise IndexError(f"{self._name} has {len(self)} rows, and no row {position}")
        group = bisect.bisect_right(self._starts, position) - 1
        return group, position - self._starts[group]
