"""CSV and TSV as spreadsheets save them: any usual delimiter, titles above the header, padding and empty rows."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice

from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import redact

_DELIMITERS = ",\t;|"
_TITLE_ROWS = 30

csv.field_size_limit(2**31 - 1)


class NoHeaderError(RequestError):
    """No row of a table names a known column."""


def column_key(header: str) -> str:
    """Normalise a header, so that `File Name`, `file-name` and ` file_name ` are one column."""
    return re.sub(r"[\s_-]+", "_", header.strip().strip("\"'#").strip().lower())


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
