"""Parquet and arrow tables, in batches, and the files that are embedded in them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"


def is_columnar(magic: bytes) -> bool:
    return magic.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM))


class Columnar:
    """One open table. pyarrow is imported only for one, since `plan` should start quickly."""

    def __init__(self, stream: BinaryIO) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        magic = stream.read(6)
        stream.seek(0)
        self._is_parquet = magic.startswith(_PARQUET)
        if self._is_parquet:
            self._file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
        else:
            self._file = pa.ipc.open_file(stream) if magic == _ARROW_FILE else pa.ipc.open_stream(stream)
        self._schema = self._file.schema_arrow if self._is_parquet else self._file.schema
        self.names: list[str] = self._schema.names
        self.stated_rows: int = self._file.metadata.num_rows if self._is_parquet else 0

    def embeds(self, name: str) -> bool:
        """Say whether a column holds files: as bytes, or as Hugging Face's {bytes, path}."""
        import pyarrow as pa

        kind = self._schema.field(name).type
        return "bytes" in kind.names if pa.types.is_struct(kind) else str(kind) in ("binary", "large_binary")

    def holds_arrays(self, name: str) -> bool:
        """Say whether a column's cells are lists of anything but text, such as embeddings."""
        kind = str(self._schema.field(name).type)
        return "list<" in kind.partition(":")[0] and "string" not in kind

    def batches(self, names: list[str], rows: int) -> Iterator[Any]:
        if self._is_parquet:
            batches: Iterator[Any] = self._file.iter_batches(rows, columns=names, use_threads=False)
            return batches
        count = getattr(self._file, "num_record_batches", None)
        return (
            batch.select(names) for batch in (self._file if count is None else map(self._file.get_batch, range(count)))
        )

    def without_bytes(self, names: list[str], rows: int) -> Iterator[Any]:
        """Yield batches of these columns. Of one that `embeds`, only the paths are read, if it has any."""
        import pyarrow as pa

        plain = [name for name in names if not self.embeds(name)]
        named = [
            name
            for name in names
            if name not in plain and "path" in getattr(self._schema.field(name).type, "names", ())
        ]
        for batch in self.batches(plain + [f"{name}.path" if self._is_parquet else name for name in named], rows):
            paths = {name: batch[name].field("path") for name in named}
            yield pa.RecordBatch.from_pydict({name: batch[name] for name in plain} | paths)


def member_name(column: int, row: int) -> str:
    return f"{column}/{row // 1000}/{row}"


def embedded_files(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield each embedded file under its `member_name`, a few rows at a time."""
    with path.open("rb") as stream:
        table, row = Columnar(stream), 0
        names = list(filter(table.embeds, table.names))
        for batch in table.batches(names, 4):
            for at in range(len(batch)):
                for name in names:
                    cell = batch[name][at].as_py()
                    if (data := cell.get("bytes") if isinstance(cell, dict) else cell) is not None:
                        yield member_name(table.names.index(name), row + at), data
            row += len(batch)
