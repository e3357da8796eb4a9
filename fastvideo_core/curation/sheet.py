"""Changes one cell of clips.csv at a time, as the served contact sheet asks."""

import threading
from collections.abc import Sequence
from typing import Literal, NamedTuple

from fastvideo_core.curation.folder import CurationFolder
from fastvideo_core.curation.table import SavedRow, StoredTable, format_cells
from fastvideo_core.errors import RequestError
from fastvideo_core.files.text import storable
from fastvideo_core.inputs.tables.rows import AS_WRITTEN, checksum
from fastvideo_core.inputs.tables.sheet_edits import SHEET_EDITS, TABLE, SheetEdit, missing_edits, with_edit_mark


class CaptionConflictError(RequestError):
    """Somebody else has corrected the caption since the user saw it."""

    def __init__(self, caption: str) -> None:
        super().__init__(f"Meanwhile, somebody wrote “{caption}”. Save again to replace that, or cancel to keep it.")
        self.caption = caption


class SheetContent(NamedTuple):
    data: bytes  # of clips.csv
    table: StoredTable
    rows: list[SavedRow]
    keys: list[str]  # the `sheet_key` of each row's clip
    edits: list[SheetEdit]
    is_plain: bool  # whether writing the rows gives `data` again, so that it loses nothing
    lacks_edits: bool  # whether `data` lacks edits of the sheet. `rows` always has them


class Sheet:
    """A curation's table, which is parsed again only when somebody else has changed it. Threads may share one."""

    def __init__(self, location: str) -> None:
        self.folder = CurationFolder(location)
        self._content: SheetContent | None = None
        self._lock = threading.Lock()

    def content(self) -> SheetContent:
        """Return the table as it is now. If a spreadsheet has saved an older copy, write the lost edits back."""
        with self._lock:
            content = self._read()
        if not content.lacks_edits:
            return content
        with self.folder.table_lock(), self._lock:
            content = self._read()
            self._write(content, content.rows, content.edits)
            return self._read()

    def edit(self, clip: str, column: Literal["caption", "keep"], value: str, seen: str = "") -> None:
        """Set a cell of the clip with this `sheet_key`. `seen` is the caption that the user has corrected."""
        value = storable(value).replace("\r\n", "\n").replace("\r", "\n").replace("\0", "").strip()
        with self.folder.table_lock(), self._lock:  # in this order, so that pages are shown while an edit waits
            is_written = False
            while not is_written:
                is_written = self._try_edit(self._read(), clip, column, value, seen)

    def _try_edit(
        self, content: SheetContent, clip: str, column: Literal["caption", "keep"], value: str, seen: str
    ) -> bool:
        indexes = [index for index, key in enumerate(content.keys) if key == clip]
        if not indexes:
            raise RequestError(f"{TABLE} no longer has this clip. Its row or its video has changed since it was shown.")
        row = content.rows[indexes[0]]
        old = row.value(column)
        is_corrected = column == "caption" and "caption" in row.clip.edits  # a model's caption gives way to the user's
        if is_corrected and checksum(old) not in (checksum(seen), checksum(value)):
            raise CaptionConflictError(old)
        rows = list(content.rows)
        for index in indexes:
            rows[index] = content.table.with_cell(rows[index], column, value)
        number = content.edits[-1].number + 1 if content.edits else 1
        edit = SheetEdit(number=number, clip=clip, column=column, old=old, new=value, row=rows[indexes[0]].cells)
        return self._write(content, rows, [*content.edits, edit])

    def _read(self) -> SheetContent:
        data = self.folder.table()
        if data is None:
            raise RequestError(f"{self.folder.storage.root} has no {TABLE} yet. Run `fvflow curate` to its end.")
        if self._content is None or self._content.data != data:
            table = StoredTable(self.folder)
            rows = table.rows(data)
            is_plain = format_cells([row.cells for row in rows]) == data
            keys = [row.clip.sheet_key for row in rows]
            edits = self.folder.sheet_edits()
            lacks_edits = bool(missing_edits((row.cells for row in rows), edits))
            self._content = SheetContent(data, table, rows, keys, edits, is_plain, lacks_edits)
        return self._content

    def _write(self, previous: SheetContent, rows: Sequence[SavedRow], edits: list[SheetEdit]) -> bool:
        """Replace the table. Return False if a spreadsheet, which takes no lock, has saved another meanwhile."""
        rows = [row._replace(cells=_marked(row.cells, edits)) for row in rows]
        data = format_cells([row.cells for row in rows])
        if not previous.is_plain:
            self.folder.keep_copy_of_table(previous.data)
        if len(edits) > len(previous.edits):  # first, so that no table has an edit that the journal lacks
            self.folder.storage.write(SHEET_EDITS, "".join(f"{edit.model_dump_json()}\n" for edit in edits).encode())
        if self.folder.table() != previous.data:
            return False
        self.folder.storage.write(TABLE, data)
        self._content = previous._replace(data=data, rows=rows, edits=edits, is_plain=True, lacks_edits=False)
        return True


def _marked(cells: dict[str, str], edits: list[SheetEdit]) -> dict[str, str]:
    return cells | {AS_WRITTEN: with_edit_mark(cells[AS_WRITTEN], edits)} if AS_WRITTEN in cells else cells
