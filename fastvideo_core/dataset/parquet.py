"""One parquet file of rows. A tensor is stored as its bytes in C order, its shape and its dtype's name."""

import bisect
import itertools
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from fastvideo_core.dataset.rows import build_row
from fastvideo_core.dataset.schemas import Row, Schema, TensorColumn, infer_schema, schema_named
from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import absolute, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.format_version import FORMAT_VERSION, RECIPE_KEY, check_format_version
from fastvideo_core.process.scratch import ScratchFolder

_ARROW = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_TRIPLE = (pa.binary(), pa.list_(pa.int64()), pa.string())
_MOST_BYTES = 2**31 - 2**20  # Arrow's binary type, and a parquet page
_ALIGNMENT = 16  # what malloc gives

_MASK_CHANNELS = 4


def write_parquet(
    path: Path, schema: Schema, rows: Iterable[Row], recipe: Mapping[str, Any], footer: Mapping[str, str] | None = None
) -> None:
    """One row to a row group and no compression, which makes a random read one copy. Pages carry checksums."""
    metadata = {**recipe, "format_version": FORMAT_VERSION, "schema": schema.name}
    arrow = arrow_schema(schema).with_metadata({RECIPE_KEY: json.dumps(metadata)})
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with path.open("wb") as stream, pq.ParquetWriter(stream, arrow, **options) as writer:
        for row in rows:
            writer.write_table(pa.Table.from_pydict(to_arrow(schema, row), arrow))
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
        self._stream = stream
        self._name = name
        try:
            self._file = pq.ParquetFile(stream, page_checksum_verification=True)
            arrow = self._file.schema_arrow
            self.recipe: dict[str, Any] = json.loads((arrow.metadata or {}).get(RECIPE_KEY.encode(), "{}"))
            check_format_version(self.recipe, name)
            self.columns = frozenset(arrow.names)
            named = self.recipe.get("schema")
            schema = schema or (schema_named(named) if named else infer_schema(self.columns))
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
            row = from_arrow(self.schema, table, index)
        except RequestError as error:
            raise RequestError(f"{self._name}, row {position}: {error}") from None
        return row if self.recipe else from_fastvideo_row(row, table, index)

    def tensors(self, position: int, names: Iterable[str]) -> dict[str, Tensor | None]:
        """Some of a row's tensors, without reading the others."""
        group, index = self._locate(position)
        wanted = list(names)
        stored = [name for name in self.columns if name.rpartition("_")[0] in wanted]
        table = self._file.read_row_group(group, stored)
        return {name: tensor_at(table, index, name) for name in wanted}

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


def arrow_schema(schema: Schema) -> pa.Schema:
    fields: list[tuple[str, Any]] = []
    for column in schema.columns:
        if isinstance(column, TensorColumn):
            fields += zip(column.stored_as, _TRIPLE, strict=True)
        else:
            fields.append((column.name, pa.list_(_ARROW[column.kind]) if column.is_list else _ARROW[column.kind]))
    return pa.schema(fields)


def to_arrow(schema: Schema, row: Row) -> dict[str, list[Any]]:
    """The columns of a table of one row."""
    cells = {column.name: row[column.name] for column in schema.values}
    for column in schema.tensors:
        cells.update(zip(column.stored_as, _encode_tensor(column.name, row[column.name]), strict=True))
    return {name: [cell] for name, cell in cells.items()}


def _encode_tensor(name: str, tensor: Tensor | None) -> tuple[Any, list[int], str]:
    if tensor is None:
        return b"", [], "float32"
    if tensor.nbytes > _MOST_BYTES:
        raise RequestError(f"{name} takes {tensor.nbytes:,} bytes, and parquet holds less than 2 GiB in one value.")
    data = tensor.contiguous().flatten().view(torch.uint8).numpy().data if tensor.numel() else b""
    return data, list(tensor.shape), str(tensor.dtype).removeprefix("torch.")


def tensor_at(table: pa.Table, index: int, name: str) -> Tensor | None:
    """The tensor `name` of one row; None if it is absent, or if the table has no such columns."""
    if f"{name}_bytes" not in table.schema.names:
        return None
    data = table[f"{name}_bytes"][index].as_buffer() or pa.py_buffer(b"")
    shape = table[f"{name}_shape"][index].as_py()
    label = table[f"{name}_dtype"][index].as_py()
    if not len(data) and len(shape or []) < 2:
        return None
    count = math.prod(shape)
    labelled = getattr(torch, (label or "").rpartition(".")[2], None)
    # FastVideo's reader ignores the label, so its writers have got away with wrong ones on float32 data.
    for dtype in (labelled, torch.float32):
        if isinstance(dtype, torch.dtype) and count * dtype.itemsize == len(data):
            if not count:
                return torch.empty(shape, dtype=dtype)
            # Rows of a larger table are copied, or each would keep all of it in memory.
            is_own = len(table) == 1 and data.is_mutable and not data.address % _ALIGNMENT
            return torch.frombuffer(data if is_own else bytearray(data), dtype=dtype).view(shape)
    raise RequestError(f"{name} has {len(data):,} bytes, which do not make a {label} tensor of shape {shape}.")


def from_arrow(schema: Schema, table: pa.Table, index: int) -> Row:
    stored = set(table.schema.names)
    row: Row = {column.name: tensor_at(table, index, column.name) for column in schema.tensors}
    for column in schema.values:
        value = table[column.name][index].as_py() if column.name in stored else None
        row[column.name] = column.default if value is None else value
    return row


def from_fastvideo_row(row: Row, table: pa.Table, index: int) -> Row:
    """Bring a row that any version of FastVideo wrote into the form that ours have."""
    if (text := row.get("text_embedding")) is not None and "text_token_tags" not in row:
        row["text_embedding"] = _unpadded(text, tensor_at(table, index, "text_attention_mask"))
    latent = row.get("vae_latent")
    for name in ("first_frame_latent", "image_condition_latents"):
        condition = row.get(name)
        if condition is not None and latent is not None and len(condition) == len(latent) + _MASK_CHANNELS:
            row[name] = condition[_MASK_CHANNELS:]
    if (image := row.get("pil_image")) is not None:
        row["pil_image"] = _signed_image(image)
    if latent is not None and (row["width"] - row["height"]) * (latent.shape[-1] - latent.shape[-2]) < 0:
        row["width"], row["height"] = row["height"], row["width"]
    if (timesteps := row.get("trajectory_timesteps")) is not None and timesteps[-1] != 0:
        # Each state was taken after its step, and labelled with the timestep from before it.
        row["trajectory_timesteps"] = torch.cat([timesteps[1:].float(), torch.zeros(1)])
    return row


def _unpadded(text: Tensor, mask: Tensor | None) -> Tensor:
    text = text.flatten(0, -2)
    used = (text if mask is None else mask.reshape(-1, 1)).any(dim=1).nonzero()
    return text[: int(used[-1]) + 1] if len(used) else text


def _signed_image(image: Tensor) -> Tensor:
    """[1, 3, H, W] in [-1, 1], from levels of 0 to 255 in either channel order."""
    image = image.reshape(-1, *image.shape[-3:])
    if image.shape[1] != 3:
        image = image.permute(0, 3, 1, 2)
    return image / 127.5 - 1 if image.dtype == torch.uint8 or image.max() > 1.5 else image
