"""A table in any supported format, as rows keyed by column."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, BinaryIO

from fastvideo_core.errors import RequestError
from fastvideo_core.files.archives import reachable
from fastvideo_core.files.streams import open_stream
from fastvideo_core.files.text import parse_json
from fastvideo_core.sources.delimited import column_key, read_delimited
from fastvideo_core.sources.entry import Document, Reader, check_table_size, is_media, suffix_of

Row = dict[str, Any]

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow"})
WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xls", ".ods", ".numbers"})
_BATCH_ROWS = 1024


def read_table(document: Document, reader: Reader, known_columns: Collection[str]) -> list[Row]:
    suffix = suffix_of(document.name)
    if suffix in WORKBOOK_SUFFIXES:
        raise RequestError(f"{document.name} is a workbook. Save the sheet as 'CSV UTF-8' and give that file.")
    if suffix in (".parquet", ".arrow"):
        rows = _read_columnar(document, reader, known_columns)
    elif suffix in (".json", ".jsonl", ".ndjson"):
        rows = _read_json(reader.text(document.name, document.file), document.name)
    else:
        return read_delimited(reader.text(document.name, document.file), document.name, known_columns)
    keys = {header: column_key(header) for header in {header for row in rows for header in row}}
    return [{keys[header]: value for header, value in row.items()} for row in rows]


def _read_columnar(document: Document, reader: Reader, known_columns: Collection[str]) -> list[Row]:
    """Read parquet or arrow, counting sizes as batches come, since a small file can stand for any amount of text."""
    # Imported here, since most inputs do not need it and `plan` should start quickly.
    import pyarrow as pa

    batches, size, count = [], 0, 0
    with open_stream(reachable(document.file, reader.cache)) as stream:
        try:
            for batch in _batches(stream, document.name, known_columns):
                if not (wanted := _wanted(batch.schema.names, known_columns)) and len(batch):
                    batches = [batch.slice(0, 1)]  # enough to say which columns it has instead
                    break
                batches.append(batch := batch.select(wanted))
                size, count = size + batch.nbytes, count + len(batch)
                check_table_size(document.name, size=size, rows=count)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise RequestError(
                f"{document.name} is not a whole parquet or arrow file ({error}). Fetch it again."
            ) from None
    return [row for batch in batches for row in batch.to_pylist()]


def _batches(stream: BinaryIO, name: str, known_columns: Collection[str]) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    magic = stream.read(6)
    stream.seek(0)
    if magic.startswith(b"PAR1"):
        file = pq.ParquetFile(stream)
        check_table_size(name, rows=file.metadata.num_rows)
        wanted = _wanted(file.schema_arrow.names, known_columns)
        yield from file.iter_batches(_BATCH_ROWS if wanted else 1, columns=wanted or None)
    elif magic == b"ARROW1":
        file = pa.ipc.open_file(stream)
        yield from map(file.get_batch, range(file.num_record_batches))
    else:
        yield from pa.ipc.open_stream(stream)


def _wanted(names: Sequence[str], known_columns: Collection[str]) -> list[str]:
    return [name for name in names if column_key(name) in known_columns]


def _read_json(text: str, name: str) -> list[Row]:
    """Read a list of rows, bare or under one key; one row to a line; or an object from file name to captions."""
    lines = [(number, line.strip().rstrip(",")) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines or (
        len(lines) > 1 and lines[0][1].startswith("{") and lines[0][1].endswith("}") and lines[1][1][0] == "{"
    ):
        value = [parse_json(line, name, number) for number, line in lines]
    else:
        value = parse_json(text, name)
    rows = _rows_of(value) if isinstance(value, dict) else value
    check_table_size(name, rows=len(rows) if isinstance(rows, list) else 0)
    if isinstance(rows, list) and all(isinstance(row, str) for row in rows):
        return [{"caption": row} for row in rows]
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise RequestError(f'{name} must hold a list of objects, such as [{{"path": "a.mp4", "caption": "..."}}].')
    return rows


def _rows_of(value: dict[str, Any]) -> Any:
    if any(is_media(key) for key in value):
        return [
            {**entry, "file_name": name} if isinstance(entry, dict) else {"file_name": name, "caption": entry}
            for name, entry in value.items()
        ]
    tables = [rows for rows in value.values() if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
    return value["data"] if "data" in value else tables[0] if len(tables) == 1 else [value]
