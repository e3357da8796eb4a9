"""Rows to and from Arrow. A tensor is its bytes in C order, its shape and its dtype's name."""

import math
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from fastvideo_core.dataset.schemas import Row, Schema, TensorColumn
from fastvideo_core.errors import RequestError

_ARROW = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_TRIPLE = (pa.binary(), pa.list_(pa.int64()), pa.string())
_MOST_BYTES = 2**31 - 2**20  # Arrow's binary type, and a parquet page
_ALIGNMENT = 16  # what malloc gives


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
        cells.update(zip(column.stored_as, _encode(column.name, row[column.name]), strict=True))
    return {name: [cell] for name, cell in cells.items()}


def _encode(name: str, tensor: Tensor | None) -> tuple[Any, list[int], str]:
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
    shape, label = table[f"{name}_shape"][index].as_py(), table[f"{name}_dtype"][index].as_py()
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
