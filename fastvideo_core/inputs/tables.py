"""A table in any supported format, as rows keyed by column."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from fastvideo_core.errors import RequestError
from fastvideo_core.files.archives import reachable
from fastvideo_core.files.columnar import Columnar, member_name
from fastvideo_core.files.locations import redact_url
from fastvideo_core.files.streams import open_stream
from fastvideo_core.files.text import parse_json
from fastvideo_core.inputs.columns import CAPTION_COLUMNS, surely_holds_captions
from fastvideo_core.inputs.delimited import column_key, read_delimited
from fastvideo_core.inputs.entry import Document, Reader, check_table_size, is_media, suffix_of
from fastvideo_core.inputs.spreadsheets import is_total_row

TableRow = dict[str, Any]

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow"})
COLUMNAR_SUFFIXES = frozenset({".parquet", ".arrow"})
WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xls", ".ods", ".numbers"})
_BATCH_ROWS = 1024


class Embedded(NamedTuple):
    """A cell that may hold a file's bytes, which `archives.members` of the table then has."""

    member: str
    path: str


def read_table(
    document: Document,
    reader: Reader,
    known_columns: Collection[str],
    is_wanted: Callable[[str, bool], bool] = lambda column, holds_arrays: False,
    rarer: Collection[str] = (),
) -> list[TableRow]:
    """A header is told by its `known_columns`, or else `rarer` ones. Of parquet and arrow, the wanted are read."""
    suffix = suffix_of(document.name)
    if suffix in WORKBOOK_SUFFIXES:
        raise RequestError(f"{document.name} is a workbook. Save the sheet as 'CSV UTF-8' and give that file.")
    if suffix in COLUMNAR_SUFFIXES:
        rows = _read_columnar(document, reader, lambda name, arrays: name in known_columns or is_wanted(name, arrays))
    elif suffix in (".json", ".jsonl", ".ndjson"):
        rows = _read_json(reader.text(document.name, document.file), document.name, [*known_columns, *rarer])
    else:
        rows = read_delimited(reader.text(document.name, document.file), document.name, known_columns, rarer)
        return [row for row in rows if not is_total_row(row.values())]
    keys = {header: column_key(header) for header in {header for row in rows for header in row}}
    return [{keys[header]: value for header, value in row.items()} for row in rows]


def _read_columnar(document: Document, reader: Reader, is_wanted: Callable[[str, bool], bool]) -> list[TableRow]:
    """Read parquet or arrow, counting sizes as batches come, since a small file can stand for any amount of text."""
    import pyarrow as pa  # most inputs do not need it, and `plan` should start quickly

    reader.opened.add(document.file.place)
    batches, size, count = [], 0, 0
    with open_stream(reachable(document.file, reader.cache)) as stream:
        try:
            table = Columnar(stream)
            check_table_size(document.name, rows=table.stated_rows)
            wanted = [name for name in table.names if is_wanted(column_key(name), table.holds_arrays(name))]
            embedding = {name: table.names.index(name) for name in wanted if table.embeds(name)}
            if len(embedding) == len(wanted):
                return [dict.fromkeys(table.names)]  # enough to say which columns it has instead
            for batch in table.without_bytes(wanted, _BATCH_ROWS):
                batches.append(batch)
                size, count = size + batch.nbytes, count + len(batch)
                check_table_size(document.name, size=size, rows=count)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise RequestError(
                f"{document.name} is not a whole parquet or arrow file ({error}). Fetch it again."
            ) from None
    rows = [row for batch in batches for row in batch.to_pylist()]
    for name, column in embedding.items():
        for number, row in enumerate(rows):
            row[name] = Embedded(member_name(column, number), row.get(name) or "")
    return rows


def _read_json(text: str, name: str, known_columns: Collection[str]) -> list[TableRow]:
    """Read a list of rows, one row to a line, or an object that holds rows."""
    lines = [(number, line.strip().rstrip(",")) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines or (
        len(lines) > 1 and lines[0][1].startswith("{") and lines[0][1].endswith("}") and lines[1][1][0] == "{"
    ):
        value = [parse_json(line, name, number) for number, line in lines]
    else:
        value = parse_json(text, name)
    rows = _rows_of(value, known_columns) if isinstance(value, dict) else value
    check_table_size(name, rows=len(rows) if isinstance(rows, list) else 0)
    if isinstance(rows, list) and all(isinstance(row, str) for row in rows):
        return [{"caption": row} for row in rows]
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise RequestError(f'{name} must hold a list of objects, such as [{{"path": "a.mp4", "caption": "..."}}].')
    return rows


def _rows_of(value: dict[str, Any], known_columns: Collection[str]) -> Any:
    """Read an object from file name to captions, rows under one key, or any of pandas' `orient`s."""
    known = {key: cells for key, cells in value.items() if column_key(key) in known_columns}
    paths = [cells for key, cells in known.items() if column_key(key) not in CAPTION_COLUMNS]
    if known and all(isinstance(cells, dict) for cells in value.values()) and _are_columns(value):
        indexes = dict.fromkeys(index for cells in value.values() for index in cells)
        return [{column: cells.get(index) for column, cells in value.items()} for index in indexes]
    if paths and all(isinstance(cells, list) and len(cells) == len(paths[0]) for cells in value.values()):
        return [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    if isinstance(value.get("columns"), list) and isinstance(rows := value.get("data"), list):
        return [
            dict(zip(map(str, value["columns"]), row, strict=False)) if isinstance(row, list) else row for row in rows
        ]
    if any(is_media(redact_url(key)) for key in value) or _are_captions_by_stem(value, known):
        return [_named(name, entry) for name, entry in value.items()]
    if not known and value and "data" not in value and all(isinstance(entry, dict) for entry in value.values()):
        has_paths = any(
            column_key(key) in known_columns and column_key(key) not in CAPTION_COLUMNS
            for entry in value.values()
            for key in entry
        )
        return list(value.values()) if has_paths else [_named(name, entry) for name, entry in value.items()]
    tables = [rows for rows in value.values() if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
    return value["data"] if "data" in value else tables[0] if len(tables) == 1 and not paths else [value]


def _are_captions_by_stem(value: dict[str, Any], known: Collection[str]) -> bool:
    """Recognise an object from names without a suffix to captions. One row would have a column's name as a key."""
    is_one_row = bool(known) or any(surely_holds_captions(column_key(key)) for key in value)
    if not value or is_one_row or isinstance(value.get("data"), list):
        return False
    lists = (entry if isinstance(entry, list) else [entry] for entry in value.values())
    return all(isinstance(caption, str | None) for captions in lists for caption in captions)


def _are_columns(value: dict[str, dict[str, Any]]) -> bool:
    """Tell pandas' columns, which share their index, from one row whose cells are objects."""
    indexes = [cells.keys() for cells in value.values()]
    return all(each == indexes[0] for each in indexes) and (len(indexes) > 1 or all(map(str.isdigit, indexes[0])))


def _named(name: str, entry: Any) -> TableRow:
    return {**entry, "file_name": name} if isinstance(entry, dict) else {"file_name": name, "caption": entry}
