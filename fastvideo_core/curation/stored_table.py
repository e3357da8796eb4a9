"""The table in a curation's folder, and the record that goes with it."""

import hashlib
import time
from collections.abc import Sequence
from typing import Any

from fastvideo_core.curation.clip import CuratedClip
from fastvideo_core.curation.folder import EDITED_TABLES, TABLE, CurationFolder, Record
from fastvideo_core.curation.table import SavedRow, checksum, columns_of, in_windows_1252, saved_rows, table_of


class StoredTable:
    """Reads and writes both. Each row is recorded with the edition of the table in which it first was."""

    def __init__(self, folder: CurationFolder, scores: Sequence[str] = (), charset: str | None = None) -> None:
        self._folder, self._scores, self._charset = folder, scores, charset
        self.record, self.location = folder.record(), f"{folder.storage.root}/{TABLE}"

    def rows(self, data: bytes | None) -> list[SavedRow]:
        ours, charset = [*self.record.columns, *self._scores], self._charset or self.record.settings.get("charset")
        return [] if data is None else saved_rows(data, self.location, ours, self.record.captions, charset)

    def once_among(self, rows: Sequence[SavedRow]) -> set[str]:
        """Return the origins that these rows' edition had. What a later run has added, the user has not deleted."""
        edition = max((row.edition for row in rows if row.edition), default=None if rows else 0)
        return {origin for origin, first in self.record.rows.items() if edition is None or first <= edition}

    def write(self, clips: Sequence[CuratedClip], before: bytes | None, **recorded: Any) -> None:
        """Replace the table that was `before`. The record comes first, since it suits either of them."""
        storage, earlier = self._folder.storage, self.record
        rows = {
            each.origin_key: earlier.rows.get(each.origin_key, earlier.edition + 1) for each in clips if each.digest
        }
        edition = max(earlier.edition, *rows.values(), 1)
        table = table_of(clips, self._scores, edition)
        if before and hashlib.sha256(before).hexdigest() != earlier.table:
            storage.write(f"{EDITED_TABLES}/{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}.csv", before)
        captions = (each.caption for each in clips if each.caption_by != "input" and not each.caption.isascii())
        self.record = Record(
            **recorded,
            table=hashlib.sha256(table).hexdigest(),
            edition=edition,
            columns=list(dict.fromkeys([*columns_of(self._scores), *earlier.columns])),
            rows=rows,
            captions={checksum(each): each for each in captions if each != in_windows_1252(each)},
        )
        self._folder.write_record(self.record)
        if table != before:
            storage.write(TABLE, table)
