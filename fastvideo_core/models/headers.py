"""Reads the header of a safetensors or GGUF file: where each tensor lies, and how it is stored. It needs no torch.

The libraries do not serve here. safetensors hides the offsets, and gguf's reader takes many seconds over the
vocabulary in a text encoder's header. Neither opens a file that is cut short, so neither could say what it was.
"""

import json
import math
import mmap
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from fastvideo_core.errors import RequestError
from fastvideo_core.files.file import local_file

# By safetensors' name for a number format: torch's name for it, and the bytes of one value.
NUMBER_FORMATS = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
}

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_GGUF_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # struct's letter for each type of value
_GGUF_TEXT = 8
_GGUF_LIST = 9


class StoredTensor(NamedTuple):
    """One tensor in the header of a file."""

    path: Path
    dtype: str  # as safetensors or GGUF names it, such as BF16 or Q4_K
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    nbytes: int
    scale: "StoredTensor | None" = None  # what the values must be multiplied by: one number, or one for each row

    def read_bytes(self) -> bytes:
        with self.path.open("rb") as stream:
            stream.seek(self.offset)
            return stream.read(self.nbytes)


def unquantised_format(tensor: StoredTensor) -> str:
    """Name the number format in which an export stores a tensor."""
    return tensor.dtype if tensor.dtype in ("F64", "F32", "F16") and not tensor.scale else "BF16"


def unquantised_bytes(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape) * NUMBER_FORMATS[unquantised_format(tensor)][1]


@dataclass(frozen=True)
class Header:
    """What one file holds. Callers share it, and must not change it."""

    path: Path
    fingerprint: str  # of this version of the file
    tensors: dict[str, StoredTensor]
    metadata: dict[str, Any]
    is_gguf: bool
    size: int

    def check_whole(self) -> None:
        needed = max((tensor.offset + tensor.nbytes for tensor in self.tensors.values()), default=0)
        if self.size < needed:
            raise _damaged(self.path, f"it is cut short, at {self.size:,} of {needed:,} bytes")


def read_header(path: Path) -> Header:
    """Read a file's header, even if the tensors after it are cut short. The format is told from the first bytes."""
    try:
        return _read_version(path, local_file(str(path), path.stat()).fingerprint)
    except OSError as error:
        raise _damaged(path, error.strerror or str(error)) from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, struct.error):
        raise _damaged(path, "it has no whole header of a safetensors or GGUF file") from None


def encode_header(tensors: Mapping[str, tuple[str, Sequence[int]]], metadata: Mapping[str, str]) -> bytes:
    """Return all that precedes the values in a safetensors file. Each tensor has its number format and its shape."""
    entries: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for name, (dtype, shape) in tensors.items():
        _, value_bytes = NUMBER_FORMATS[dtype]
        end = start + value_bytes * math.prod(shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # aligns the first tensor
    return len(text).to_bytes(8, "little") + text


def _damaged(path: Path, reason: str) -> RequestError:
    return RequestError(f"Cannot load {path} ({reason}). Download the model again.")


@lru_cache(maxsize=64)
def _read_version(path: Path, fingerprint: str) -> Header:
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        is_gguf = data[:4] == b"GGUF"
        tensors, metadata = _GgufParser(data).parse(path) if is_gguf else _parse_safetensors(path, data)
        return Header(path, fingerprint, tensors, metadata, is_gguf, len(data))


def _parse_safetensors(path: Path, data: mmap.mmap) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    (length,) = struct.unpack_from("<Q", data)
    if length > _MAX_HEADER_BYTES:
        raise ValueError
    entries = json.loads(data[8 : 8 + length])
    metadata = dict(entries.pop("__metadata__", None) or {})
    tensors = {}
    for name, entry in entries.items():
        start, end = map(int, entry["data_offsets"])
        tensor = StoredTensor(path, entry["dtype"], tuple(map(int, entry["shape"])), 8 + length + start, end - start)
        if (
            tensor.dtype in NUMBER_FORMATS
            and tensor.nbytes != math.prod(tensor.shape) * NUMBER_FORMATS[tensor.dtype][1]
        ):
            raise ValueError
        tensors[name] = tensor
    return tensors, metadata


class _GgufParser:
    """Reads the values of a GGUF header, one after the other."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._position = len(b"GGUF")

    def parse(self, path: Path) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        version, tensor_count, field_count = self._numbers("IQQ")
        if version not in (2, 3):
            raise ValueError
        metadata = {self._text(): self._value(*self._numbers("I")) for _ in range(field_count)}
        entries: list[tuple[Any, ...]] = []
        for _ in range(tensor_count):
            name = self._text()
            (dimensions,) = self._numbers("I")
            entries.append((name, self._numbers(f"{dimensions}Q")[::-1], *self._numbers("IQ")))
        start = self._position + -self._position % (metadata.get("general.alignment") or 32)
        tensors = {}
        for name, shape, type_number, offset in entries:
            kind = GGMLQuantizationType(type_number)
            block_values, block_bytes = GGML_QUANT_SIZES[kind]
            nbytes = math.prod(shape) // block_values * block_bytes
            original_shape = tuple(metadata.get(f"comfy.gguf.orig_shape.{name}", shape))  # ComfyUI-GGUF may reshape
            tensors[name] = StoredTensor(path, kind.name, original_shape, start + offset, nbytes)
        return tensors, metadata

    def _numbers(self, letters: str) -> tuple[Any, ...]:
        numbers = struct.unpack_from(f"<{letters}", self._data, self._position)
        self._position += struct.calcsize(f"<{letters}")
        return numbers

    def _text(self) -> str:
        (length,) = self._numbers("Q")
        if length > _MAX_HEADER_BYTES:
            raise ValueError
        self._position += length
        return self._data[self._position - length : self._position].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind == _GGUF_TEXT:
            return self._text()
        if kind != _GGUF_LIST:
            return self._numbers(_GGUF_NUMBERS[kind])[0]
        item_kind, count = self._numbers("IQ")
        if item_kind in _GGUF_NUMBERS:
            return self._numbers(f"{count}{_GGUF_NUMBERS[item_kind]}")
        return [self._value(item_kind) for _ in range(count)]
