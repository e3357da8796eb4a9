"""Reads a table as a list of dicts, one for each row: CSV and TSV as spreadsheets save them, JSON, parquet or arrow."""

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
_TITLE_ROWS = 30  # the header must be within this many lines, since titles may come before it

csv.field_size_limit(2**31 - 1)


class Embedded(NamedTuple):
    """A parquet or arrow cell that may hold a file's bytes."""

    member: str  # the name under which `archives.members` lists the bytes
    path: str  # the file name that the cell states, or ""


def read_table(
    document: InputFile,
    reader: InputReader,
    known_columns: Collection[str],
    is_wanted: Callable[[str, bool], bool],
    rare_columns: Collection[str] = (),
) -> list[TableRow]:
    """Read a table of any format, with normalised column names.

    The header is recognised by `known_columns`, or else by `rare_columns`. From parquet and arrow, only the known
    columns and those that `is_wanted(column, holds_arrays)` accepts are read.
    """
    suffix = suffix_of(document.name)
    if suffix in WORKBOOK_SUFFIXES:
        raise RequestError(f"{document.name} is a workbook. Save the sheet as 'CSV UTF-8' and give that file.")
    if suffix in COLUMNAR_SUFFIXES:
        rows = _read_columnar(document, reader, lambda name, arrays: name in known_columns or is_wanted(name, arrays))
    elif suffix in (".json", ".jsonl", ".ndjson"):
        rows = _read_json(reader.text(document.name, document.file), document.name, [*known_columns, *rare_columns])
    else:
        rows = read_delimited(reader.text(document.name, document.file), document.name, known_columns, rare_columns)
        return [row for row in rows if not is_total_row(row.values())]
    keys = {header: column_key(header) for header in {header for row in rows for header in row}}
    return [{keys[header]: value for header, value in row.items()} for row in rows]


def _read_columnar(document: InputFile, reader: InputReader, is_wanted: Callable[[str, bool], bool]) -> list[TableRow]:
    """Read parquet or arrow. The limits are checked batch by batch, since a small file can expand to any size."""
    import pyarrow as pa  # most inputs do not need it, and `plan` should start quickly

    reader.opened.add(document.file.place)
    batches = []
    size = 0
    count = 0
    with open_stream(make_readable(document.file, reader.cache)) as stream:
        try:
            table = ColumnarFile(stream)
            check_table_size(document.name, rows=table.stated_rows)
            wanted = [name for name in table.names if is_wanted(column_key(name), table.holds_arrays(name))]
            embedded_columns = {name: table.names.index(name) for name in wanted if table.embeds(name)}
            if len(embedded_columns) == len(wanted):  # no caption column is among them
                return [dict.fromkeys(table.names)]  # one empty row, so that the caller's error can name the columns
            for batch in table.batches_without_files(wanted, _BATCH_ROWS):
                batches.append(batch)
                size += batch.nbytes
                count += len(batch)
                check_table_size(document.name, size=size, rows=count)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise RequestError(
                f"{document.name} is not a whole parquet or arrow file ({error}). Fetch it again."
            ) from None
    rows = [row for batch in batches for row in batch.to_pylist()]
    for name, column in embedded_columns.items():
        for number, row in enumerate(rows):
            row[name] = Embedded(member_name(column, number), row.get(name) or "")
    return rows


def _read_json(text: str, name: str, known_columns: Collection[str]) -> list[TableRow]:
    """Read a list of rows, one row to a line, or an object that holds rows."""
    lines = [(number, line.strip().rstrip(",")) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    # In JSON Lines, the first two lines each open an object, and the first line also closes it.
    is_json_lines = len(lines) > 1 and lines[0][1][0] == lines[1][1][0] == "{" and lines[0][1].endswith("}")
    if is_json_lines or not lines:
        value = [parse_json(line, name, number) for number, line in lines]
    else:
        value = parse_json(text, name)
    rows = _rows_from_object(value, known_columns) if isinstance(value, dict) else value
    check_table_size(name, rows=len(rows) if isinstance(rows, list) else 0)
    if isinstance(rows, list) and all(isinstance(row, str) for row in rows):
        return [{"caption": row} for row in rows]
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise RequestError(f'{name} must hold a list of objects, such as [{{"path": "a.mp4", "caption": "..."}}].')
    return rows


def _rows_from_object(value: dict[str, Any], known_columns: Collection[str]) -> Any:
    """Turn a JSON object into rows. It may map file names to captions, hold rows under a key, or come from pandas."""
    known = {key: cells for key, cells in value.items() if column_key(key) in known_columns}
    paths = [cells for key, cells in known.items() if column_key(key) not in CAPTION_COLUMNS]
    holds_objects = bool(value) and all(isinstance(cells, dict) for cells in value.values())
    if known and holds_objects and _are_columns(value):  # pandas' orient="columns"
        indexes = dict.fromkeys(index for cells in value.values() for index in cells)
        return [{column: cells.get(index) for column, cells in value.items()} for index in indexes]
    if paths and all(isinstance(cells, list) and len(cells) == len(paths[0]) for cells in value.values()):
        return [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]  # column lists
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):  # orient="split"
        header = [str(name) for name in value["columns"]]
        return [dict(zip(header, row, strict=False)) if isinstance(row, list) else row for row in value["data"]]
    if any(is_media(redact_url(key)) for key in value) or _are_captions_by_stem(value, known):
        return [_row_for_file(name, entry) for name, entry in value.items()]
    if "data" in value:
        return value["data"]
    if holds_objects and not known:  # orient="index", or rows by the clip's id
        keys = (column_key(key) for row in value.values() for key in row)
        has_paths = any(key in known_columns and key not in CAPTION_COLUMNS for key in keys)
        return list(value.values()) if has_paths else [_row_for_file(name, entry) for name, entry in value.items()]
    tables = [rows for rows in value.values() if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
    return tables[0] if len(tables) == 1 and not paths else [value]


def _are_captions_by_stem(value: dict[str, Any], known: Collection[str]) -> bool:
    """Recognise an object that maps file names without a suffix to captions, as opposed to one row of a table."""
    is_one_row = bool(known) or any(surely_holds_captions(column_key(key)) for key in value)
    if not value or is_one_row or isinstance(value.get("data"), list):
        return False
    lists = (entry if isinstance(entry, list) else [entry] for entry in value.values())
    return all(isinstance(caption, str | None) for captions in lists for caption in captions)


def _are_columns(value: dict[str, dict[str, Any]]) -> bool:
    """Tell pandas' columns, which share their index, from one row whose cells are objects."""
    indexes = [cells.keys() for cells in value.values()]
    return all(index == indexes[0] for index in indexes) and (len(indexes) > 1 or all(map(str.isdigit, indexes[0])))


def _row_for_file(name: str, entry: Any) -> TableRow:
    return {**entry, "file_name": name} if isinstance(entry, dict) else {"file_name": name, "caption": entry}


class NoHeaderError(RequestError):
    """No row of a table names a known column."""


def read_delimited(
    text: str, name: str, known_columns: Collection[str], rare_columns: Collection[str] = ()
) -> list[dict[str, str]]:
    """Read the rows below the header: the line that names the most `known_columns`, or else `rare_columns`."""
    delimiter, header_line, header = _find_header(text, name, known_columns, rare_columns)
    while not header[-1]:
        header.pop()
    if repeated := {column for column in known_columns if header.count(column) > 1}:
        raise RequestError(f"{name} has more than one column named '{min(repeated)}'. Rename or remove all but one.")
    rows = []
    blank = {column: "" for column in header if column in known_columns}
    for line, cells in _parse_rows(text, name, delimiter, header_line):
        repeats_header = all(column == column_key(cell) for column, cell in zip(header, cells, strict=False))
        if repeats_header or not any(cell.strip() for cell in cells):
            continue
        if cells[0].startswith(("#", "```")) and len(header) > 1 and not any(cells[1:]):  # a comment or a code fence
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise RequestError(
                f"{name}, line {line} has {len(cells)} cells but the header has {len(header)}. "
                f"Put double quotes around any value that holds {delimiter!r}."
            )
        rows.append(blank | dict(zip(header, cells, strict=False)))
    return rows


def _find_header(
    text: str, name: str, known_columns: Collection[str], rare_columns: Collection[str]
) -> tuple[str, int, list[str]]:
    """Return the delimiter, the header's line number and its column names, by trying each delimiter on each line."""
    lines = [line.rstrip("\n") for line in islice(io.StringIO(text), _TITLE_ROWS)]
    delimiters = "\t" + _DELIMITERS if name.lower().endswith(".tsv") else _DELIMITERS
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0] if lines else ""):  # Excel's way to name the delimiter
        delimiters = declared[1]
    candidates = [
        (delimiter, number, [column_key(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])])
        for number, line in enumerate(lines, 1)
        for delimiter in delimiters
    ]

    def count_known(candidate: tuple[str, int, list[str]]) -> tuple[int, int]:
        header = set(candidate[2])
        return len(header.intersection(known_columns)), len(header.intersection(rare_columns))

    best = max(candidates, key=count_known, default=None)
    if best is None or not any(count_known(best)):
        first = next((line for line in lines if line.strip()), "")
        raise NoHeaderError(
            f"{name} has no header row with a known column ({', '.join(known_columns)}); it starts with "
            f"{redact(first)[:80]!r}. Add a header, or name the columns with --path-column and --caption-column."
        )
    return best


def _parse_rows(text: str, name: str, delimiter: str, header_line: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and cells. A quote that is never closed would swallow rows, so it is an error."""
    lines = text.split("\n")
    position = header_line
    while position < len(lines):
        remaining = (lines[index] + "\n" for index in range(position, len(lines)))
        reader = csv.reader(remaining, delimiter=delimiter, skipinitialspace=True, strict=True)
        start = position
        try:
            for cells in reader:
                yield position + 1, cells
                position = start + reader.line_num
        except csv.Error:  # parse this line leniently, and start a new reader on the next
            yield position + 1, _parse_loosely_quoted(lines[position], delimiter, f"{name}, line {position + 1}")
            position += 1


def _parse_loosely_quoted(line: str, delimiter: str, where: str) -> list[str]:
    """Parse a line that strict CSV refuses: with spaces after a closing quote, or tab-separated with literal quotes."""
    trimmed = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line)
    try:
        return next(csv.reader([trimmed], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        if delimiter == "\t" and line.count('"') % 2 == 0:
            return line.split("\t")
    raise RequestError(
        f"{where} opens a quoted value that does not end at a delimiter. "
        'Close the quote, and write each quote inside a value twice ("").'
    )
