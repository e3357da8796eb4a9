"""The journal of the edits that were made to a curation's clips.csv on its served contact sheet.

Each such edit is written into the table at once. But a spreadsheet that had the table open may later save its older
copy over it. Each row therefore says how many of the journal's edits its table has, so that the others can be restored.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from fastvideo_core.files.listing import RECORDS_FOLDER
from fastvideo_core.inputs.tables.rows import AS_WRITTEN

TABLE = "clips.csv"
SHEET_EDITS = f"{RECORDS_FOLDER}/sheet_edits.jsonl"
EDIT_MARK = r"/s(\d{1,9})"  # ends `as_written`, with the number of the last edit that the table has

_ENDING_MARK = re.compile(EDIT_MARK + "$")


class SheetEdit(BaseModel, frozen=True):
    """A change of one cell. The values are text as the user sees it, and "true" or "false" for `keep`."""

    number: int
    clip: str  # the clip's `sheet_key`
    column: Literal["caption", "keep"]
    old: str
    new: str
    row: dict[str, str]  # the row's cells after the edit, for a copy of the table that lacks the row


def parse_sheet_edits(journal: bytes) -> list[SheetEdit]:
    """Return the edits, oldest first. A damaged line is left out."""
    edits = []
    for line in journal.splitlines():
        with suppress(ValidationError):
            edits.append(SheetEdit.model_validate_json(line))
    return edits


def missing_edits(rows: Iterable[Mapping[str, Any]], edits: list[SheetEdit]) -> list[SheetEdit]:
    """Return the edits that were made after this copy of the table was read. Without `as_written`, none is known."""
    cells = filter(None, (str(row.get(AS_WRITTEN) or "").strip() for row in rows if edits))
    numbers = [int(mark[1]) if mark else 0 for mark in map(_ENDING_MARK.search, cells)]
    last = max(numbers, default=None)
    return [] if last is None else [edit for edit in edits if edit.number > last]


def with_edit_mark(as_written: str, edits: list[SheetEdit]) -> str:
    """Return the cell of a table that has all these edits."""
    if not edits or not as_written.strip():
        return as_written
    return f"{_ENDING_MARK.sub('', as_written.strip())}/s{edits[-1].number}"
