"""What a data file says of itself, which is enough to rebuild the dataset's records. Nothing here needs torch."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.metadata_files import Index, StoredRow
from fastvideo_core.files.backoff import with_backoff
from fastvideo_core.files.storage import Storage
from fastvideo_core.format_version import RECIPE_KEY, check_format_version
from fastvideo_core.keys import key_of

_KEY = "fvflow_shard"


@dataclass(frozen=True)
class Footer:
    """A file of release 0.1.0 has only its recipe."""

    recipe: dict[str, Any]
    version: int = 0  # at which its run began: the highest marks the latest settings
    settings: dict[str, Any] = field(default_factory=dict)
    input_metadata: dict[str, Any] = field(default_factory=dict)
    index: Index | None = None

    def metadata(self) -> dict[str, str]:
        """All but the recipe, which every parquet file of ours has. Parquet gives its footer no checksum."""
        assert self.index is not None
        record = {
            "version": self.version,
            "settings": self.settings,
            "facts": self.input_metadata,
            "index": self.index.lines,
        }
        return {_KEY: json.dumps(record | {"checksum": key_of(record)}, separators=(",", ":"))}


@with_backoff
def read_footer(storage: Storage, file: str) -> Footer | None:
    """None if the file is gone, or too damaged to open."""
    with _parquet(storage, file) as parquet:
        metadata = (parquet and parquet.metadata.metadata) or {}
    recipe, record = (_parsed(metadata.get(key.encode())) for key in (RECIPE_KEY, _KEY))
    check_format_version(recipe, f"{storage.root}/{paths.live(file)}")
    if record.pop("checksum", None) == key_of(record):
        return Footer(recipe, record["version"], record["settings"], record["facts"], Index.of(record["index"]))
    return Footer(recipe) if parquet else None


@with_backoff
def read_rows(storage: Storage, file: str) -> list[StoredRow]:
    """Reads the whole file. A value whose page fails its checksum is None."""
    with _parquet(storage, file) as parquet:
        return [_row(parquet, group) for group in range(parquet.num_row_groups if parquet else 0)]


def _row(parquet: Any, group: int) -> StoredRow:
    names = parquet.schema_arrow.names
    cells = _cells(parquet, group, names)
    if not cells:  # one damaged tensor must not cost the others
        for name in names:
            cells |= _cells(parquet, group, [name])
    tensors = [
        name.removesuffix("_bytes") for name in names if name.endswith("_bytes") and f"{name[:-6]}_dtype" in names
    ]
    data = {name: cells.get(f"{name}_bytes") for name in tensors}
    return StoredRow(
        {name: cells.get(name) for name in names if name.rpartition("_")[0] not in tensors},
        {name: each and zlib.crc32(each) for name, each in data.items() if each != b""},
        len(cells) == len(names),
    )


def _cells(parquet: Any, group: int, names: list[str]) -> dict[str, Any]:
    try:
        cells: dict[str, Any] = parquet.read_row_group(group, names).to_pylist()[0]
    except Exception as error:
        if not is_damage(error):
            raise
        return {}
    return cells


@contextmanager
def _parquet(storage: Storage, file: str) -> Iterator[Any]:
    import pyarrow.parquet as pq  # only on demand, to start quickly

    try:
        stream = paths.open_data(storage, file)
    except FileNotFoundError:
        yield None
        return
    with stream:
        try:
            parquet = pq.ParquetFile(stream, page_checksum_verification=True)
        except Exception as error:
            if not is_damage(error):
                raise
            parquet = None
        yield parquet


def is_damage(error: Exception) -> bool:
    """pyarrow reports some damage as a plain OSError without a number; any other is the storage's, and may pass."""
    if isinstance(error, OSError):
        return type(error) is OSError and error.errno is None
    return isinstance(error, ValueError | IndexError | NotImplementedError)


def _parsed(text: bytes | None) -> dict[str, Any]:
    try:
        parsed = json.loads(text or "{}")
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}
