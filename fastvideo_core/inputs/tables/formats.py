"""Reading a table as rows keyed by column: CSV and TSV as spreadsheets save them, JSON, parquet and arrow."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple

from fastvideo_core.errors import RequestError
from fastvideo_core.files.archives import ColumnarFile, make_readable, member_name
from fastvideo_core.files.file import open_stream
from fastvideo_core.files.locations import redact, redact_url
from fastvideo_core.files.text import parse_json
from fastvideo_core.inputs.entry import InputFile, InputReader, check_table_size, is_media, suffix_of
from fastvideo_core.inputs.tables.columns import CAPTION_COLUMNS, column_key, is_total_row, surely_holds_captions

TableRow = dict[str, Any]

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow"})
COLUMNAR_SUFFIXES = frozenset({".parquet", ".arrow"})
WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xls", ".ods", ".numbers"})
_BATCH_ROWS = 1024

_DELIMITERS = ",\t;|"
_TITLE_ROWS = 30

csv.field_size_limit(2**31 - 1)


class Embedded(NamedTuple):
    """A cell that may hold a file's bytes, which `archives.members` of the table then has."""

    member: str
    path: str


def read_table(
    document: InputFile,
    reader: InputReader,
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


def _read_columnar(document: InputFile, reader: InputReader, is_wanted: Callable[[str, bool], bool]) -> list[TableRow]:
    """Read parquet or arrow, counting sizes as batches come, since a small file can stand for any amount of text."""
    import pyarrow as pa  # most inputs do not need it, and `plan` should start quickly

    reader.opened.add(document.file.place)
    batches, size, count = [], 0, 0
    with open_stream(make_readable(document.file, reader.cache)) as stream:
        try:
            table = ColumnarFile(stream)
            check_table_size(document.name, rows=table.stated_rows)
            wanted = [name for name in table.names if is_wanted(column_key(name), table.holds_arrays(name))]
            embedding = {name: table.names.index(name) for name in wanted if table.embeds(name)}
            if len(embedding) == len(wanted):
                return [dict.fromkeys(table.names)]  # enough to say which columns it has instead
            for batch in table.batches_without_files(wanted, _BATCH_ROWS):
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


class NoHeaderError(RequestError):
    """No row of a table names a known column."""


def read_delimited(
    text: str, name: str, known_columns: Collection[str], rarer: Collection[str] = ()
) -> list[dict[str, str]]:
    """Read the rows below the header, which is the row that names the most of `known_columns`, or else of `rarer`."""
    delimiter, header_line, header = _find_header(text, name, known_columns, rarer)
    while not header[-1]:
        header.pop()
    if repeated := {column for column in known_columns if header.count(column) > 1}:
        raise RequestError(f"{name} has more than one column named '{min(repeated)}'. Rename or remove all but one.")
    rows, blank = [], {column: "" for column in header if column in known_columns}
    for line, cells in _records(text, name, delimiter, header_line):
        keys = (column_key(cell) for cell in cells)
        if not any(cell.strip() for cell in cells) or all(a == b for a, b in zip(header, keys, strict=False)):
            continue
        if cells[0].startswith(("#", "```")) and len(header) > 1 and not any(cells[1:]):
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise RequestError(
                f"{name}, line {line} has {len(cells)} cells but the header has {len(header)}. "
                f"Put double quotes around any value that holds {delimiter!r}."
            )
        rows.append(blank | dict(zip(header, cells, strict=False)))
    return rows


def _find_header(
    text: str, name: str, known_columns: Collection[str], rarer: Collection[str]
) -> tuple[str, int, list[str]]:
    lines = [line.rstrip("\n") for line in islice(io.StringIO(text), _TITLE_ROWS)]
    declared = re.fullmatch(r'"?sep=(.)"?', lines[0]) if lines else None
    delimiters = declared[1] if declared else "\t" + _DELIMITERS if name.lower().endswith(".tsv") else _DELIMITERS
    candidates = [
        (delimiter, number, [column_key(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])])
        for number, line in enumerate(lines, 1)
        for delimiter in delimiters
    ]
    best = max(
        candidates, key=lambda each: [len(set(each[2]) & set(names)) for names in (known_columns, rarer)], default=None
    )
    if best is None or not set(best[2]) & {*known_columns, *rarer}:
        first = next((line for line in lines if line.strip()), "")
        raise NoHeaderError(
            f"{name} has no header row with a known column ({', '.join(known_columns)}); it starts with "
            f"{redact(first)[:80]!r}. Add a header, or name the columns with --path-column and --caption-column."
        )
    return best


def _records(text: str, name: str, delimiter: str, header_line: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's first line and cells. A quote that is never closed would swallow rows, so it is an error."""
    lines = text.split("\n")
    at = header_line
    while at < len(lines):
        reader = csv.reader(
            (lines[index] + "\n" for index in range(at, len(lines))),
            delimiter=delimiter,
            skipinitialspace=True,
            strict=True,
        )
        start = at
        try:
            for cells in reader:
                yield at + 1, cells
                at = start + reader.line_num
        except csv.Error:
            yield at + 1, _loosely_quoted(lines[at], delimiter, f"{name}, line {at + 1}")
            at += 1


def _loosely_quoted(line: str, delimiter: str, where: str) -> list[str]:
    """Read spaces after a closing quote, and a tab-separated line whose quotes are part of its text."""
    tidied = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line)
    try:
        return next(csv.reader([tidied], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        if delimiter == "\t" and line.count('"') % 2 == 0:
            return line.split("\t")
    raise RequestError(
        f"{where} opens a quoted value that does not end at a delimiter. "
        'Close the quote, and write each quote inside a value twice ("").'
    )
