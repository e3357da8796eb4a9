"""Builds rows, checks them against their schema before they are written, and collates rows into batches."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastvideo_core.config.settings import suggest_name
from fastvideo_core.dataset.schemas import SCHEMAS, Row, Schema, TensorColumn, ValueColumn, schema_named
from fastvideo_core.errors import RequestError
from fastvideo_core.models.encoders import pad_text

_ACCEPTED_TYPES: dict[type, Any] = {str: str, bool: bool | np.bool_, int: numbers.Integral, float: numbers.Real}

# A ref2va row lists its reference images, videos and audio clips in these parallel columns.
_REFERENCE_COLUMNS = tuple(column.name for column in SCHEMAS["ref2va"].values if column.is_list)
_TYPES, _HAS_AUDIO, _FRAMES, _HEIGHTS, _WIDTHS, _AUDIO = _REFERENCE_COLUMNS
_MIN_TEXT_LENGTH = 512  # tokens


def build_row(schema: str, **fields: Any) -> Row:
    """Return a checked row. Tensors may be any float or integer arrays, and become float32 unless they are bfloat16.

    Raises a ValueError that names the field at fault.
    """
    return checked_row(schema_named(schema), fields)


def checked_row(schema: Schema, fields: Mapping[str, Any]) -> Row:
    for name in fields.keys() - schema.names:
        raise RequestError(f"The {schema.name} schema has no field '{name}'.{suggest_name(name, schema.names)}")
    fields = {name: value for name, value in fields.items() if value is not None}
    row: Row = {column.name: _to_tensor(column, fields.get(column.name)) for column in schema.tensors}
    row |= {column.name: _to_value(column, fields.get(column.name, column.default)) for column in schema.values}
    if schema.name == "ref2va":
        row = _with_ref2va_defaults(row, fields.keys())
    check_row(schema, row)
    return row


def check_row(schema: Schema, row: Row) -> None:
    """Refuse a row whose tensors are missing, not finite, or of shapes that disagree with the schema or each other."""
    sizes: dict[str, tuple[int, str]] = {}  # for each named dimension, its size and the first column that has it
    for column in schema.tensors:
        if (tensor := row[column.name]) is None:
            if not column.optional:
                raise RequestError(f"{column.name} is required in a {schema.name} row.")
            continue
        dims = tensor.shape if column.dims is None else column.dims
        expected = f"[{', '.join(map(str, dims))}]"
        fixed = (isinstance(dim, str) or dim == size for dim, size in zip(dims, tensor.shape, strict=False))
        if tensor.ndim != len(dims) or not all(fixed):
            raise RequestError(f"{column.name} has shape {list(tensor.shape)}; it must be {expected}.")
        for dim, size in zip(dims, tensor.shape, strict=True):
            if isinstance(dim, str):
                first_size, first_name = sizes.setdefault(dim, (size, column.name))
                if size != first_size:
                    raise RequestError(
                        f"{column.name} is {expected} with {dim} = {size}, but {first_name} has {first_size}."
                    )
        if not torch.isfinite(tensor).all():
            raise RequestError(f"{column.name} holds NaN or infinity. Only finite values are stored.")
    if schema.name == "ref2va":
        _check_ref2va(row)


def _to_tensor(column: TensorColumn, value: Any) -> Tensor | None:
    if value is None:
        return None
    if isinstance(value, Tensor) and not value.is_complex() and value.dtype != torch.bool:
        return value.detach().to("cpu", torch.bfloat16 if value.dtype == torch.bfloat16 else torch.float32).contiguous()
    try:
        array = np.asarray(value)
    except ValueError:
        raise RequestError(f"{column.name} is ragged; it must be an array of floats or integers.") from None
    if array.dtype.kind not in "fiu":
        raise RequestError(f"{column.name} has dtype {array.dtype}; it must be an array of floats or integers.")
    with np.errstate(over="ignore"):  # the infinities that result are refused with the field's name
        return torch.from_numpy(np.array(array, np.float32, order="C"))


def _to_value(column: ValueColumn, value: Any) -> Any:
    if value is None:
        if column.is_kept:
            return None
        raise RequestError(f"{column.name} is required.")
    if not column.is_list:
        return _to_scalar(column, value)
    if not isinstance(value, list | tuple | np.ndarray | Tensor):
        raise RequestError(f"{column.name} is {value!r}; it must be a list.")
    return [_to_scalar(column, item) for item in (value.tolist() if isinstance(value, Tensor) else value)]


def _to_scalar(column: ValueColumn, value: Any) -> Any:
    if not isinstance(value, _ACCEPTED_TYPES[column.kind]) or (isinstance(value, bool) and column.kind is not bool):
        raise RequestError(f"{column.name} holds {value!r}; it must be of type {column.kind.__name__}.")
    if (column.kind is int and not -(2**63) <= value < 2**63) or (column.kind is float and not math.isfinite(value)):
        raise RequestError(f"{column.name} holds {value!r}; it must be finite and fit 64 bits.")
    return column.kind(value)


def _with_ref2va_defaults(row: Row, field_names: Collection[str]) -> Row:
    row = {name: value.float() if isinstance(value, torch.Tensor) else value for name, value in row.items()}
    if row["reference_audio_latent_rows"] is None:
        row["reference_audio_latent_rows"] = torch.zeros(0, 32)
    if "duration_sec" not in field_names and row["fps"] > 0:
        row["duration_sec"] = row["num_frames"] / row["fps"]
    return row | {"file_name": row["file_name"] or row["id"]}


def _require(condition: bool, field: str, rule: str) -> None:
    if not condition:
        raise RequestError(f"{field} {rule}.")


def _check_ref2va(row: Row) -> None:
    tags = row["text_token_tags"]
    _require(bool(((tags == 0) | (tags == 1)).all()), "text_token_tags", "may hold only 0 (vision) and 1 (text)")
    both_or_neither = (row["vae_latent"] is None) == (row["audio_latent"] is None)
    _require(both_or_neither, "vae_latent and audio_latent", "must be given together or not at all")
    _require(row["reference_noise_seed"] >= 0, "reference_noise_seed", "must be at least 0")

    count = len(row[_TYPES])
    for name in _REFERENCE_COLUMNS:
        _require(len(row[name]) == count, name, f"has {len(row[name])} entries, but {_TYPES} has {count}")
    for index in range(count):
        _check_reference({name: row[name][index] for name in _REFERENCE_COLUMNS}, index)
    _require(any(kind != "audio" for kind in row[_TYPES]), _TYPES, "must have at least one image or video")

    sizes = zip(row[_FRAMES], row[_HEIGHTS], row[_WIDTHS], strict=True)
    for name, expected in (
        ("reference_video_latent_rows", sum(frames * height * width // 4 for frames, height, width in sizes)),
        ("reference_audio_latent_rows", 2 * sum(row[_AUDIO])),
    ):
        _require(len(row[name]) == expected, name, f"has {len(row[name])} rows, but the references need {expected}")


def _check_reference(reference: Row, index: int) -> None:
    def require(condition: bool, field: str, rule: str) -> None:
        _require(condition, f"{field}[{index}]", f"is {reference[field]!r}; it must be {rule}")

    kind = reference[_TYPES]
    require(kind in ("image", "video", "audio"), _TYPES, "image, video or audio")
    require(reference[_AUDIO] >= 0, _AUDIO, "at least 0")
    if kind == "audio":
        for name in (_FRAMES, _HEIGHTS, _WIDTHS):
            require(reference[name] == 0, name, "0 for audio")
        require(reference[_HAS_AUDIO], _HAS_AUDIO, "true for audio")
    else:
        require(reference[_FRAMES] > 0, _FRAMES, "positive")
        for name in (_HEIGHTS, _WIDTHS):
            require(reference[name] > 0 and reference[name] % 2 == 0, name, "positive and even")
    if kind == "image":
        require(reference[_FRAMES] == 1, _FRAMES, "1 for an image")
        require(not reference[_HAS_AUDIO], _HAS_AUDIO, "false for an image")
    require(reference[_HAS_AUDIO] == (reference[_AUDIO] > 0), _HAS_AUDIO, f"true exactly when {_AUDIO} is positive")


def collate(rows: Sequence[Row], text_length: int | Literal["auto"] | None = "auto") -> dict[str, Any]:
    """Stack each tensor in its stored dtype, and list each other value. A tensor that every row lacks is None.

    By default text is never cut. It is zero-padded to 512 tokens, as Wan needs it, or to the longest text if that is
    longer, as LTX-2's are. A `text_length` cuts or pads it to that length, and None pads it to the longest.
    `text_attention_mask` marks its tokens.
    """
    batch: dict[str, Any] = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values: list[Any] = [row.get(name) for row in rows]
        if not any(isinstance(value, Tensor) for value in values):
            batch[name] = None if all(value is None for value in values) else values
            continue
        if lacking := [row.get("id") for row in rows if row.get(name) is None]:
            raise RequestError(f"Row {lacking[0]} has no {name}, and others in its batch do.")
        if name in ("text_embedding", "text_token_tags"):
            longest = max(map(len, values))
            length = max(longest, _MIN_TEXT_LENGTH) if text_length == "auto" else text_length or longest
            batch["text_attention_mask"] = torch.stack([torch.arange(length) < len(value) for value in values]).float()
            values = [
                pad_text(text, length) if text.ndim == 2 else F.pad(text, (0, length - len(text))) for text in values
            ]
        shapes = sorted({tuple(value.shape) for value in values})
        if len(shapes) > 1:
            raise RequestError(f"{name} has the shapes {shapes} within one batch. Batch rows of one size together.")
        batch[name] = torch.stack(values)
    return batch
