"""The table in a curation's folder, and the records that go with it."""

import hashlib
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from fastvideo_core.curation.clip import CuratedClip
from fastvideo_core.curation.editions import WrittenRow, newest_edition, read_edition, write_edition
from fastvideo_core.curation.folder import EDITED_TABLES, TABLE, CurationFolder, Record
from fastvideo_core.curation.summary import FAILED
from fastvideo_core.curation.table import SavedRow, columns_of, in_windows_1252, saved_rows, table_of
from fastvideo_core.inputs.curated import checksum
from fastvideo_core.keys import key_of


@dataclass(frozen=True)
class SavedTable:
    """A table as the user has saved it, and the rows that it had when it was written."""

    folder: str
    rows: Sequence[SavedRow] = ()
    written: Sequence[WrittenRow] = ()
    with_unlisted_deletions: Collection[str] = ()
    """The digests of the videos whose rows may have been deleted, where a record of format 2 cannot say which."""


class StoredTable:
    """Reads and writes clips.csv. Each table whose rows differ from the last one's is a new edition."""

    def __init__(self, folder: CurationFolder, scores: Sequence[str] = (), charset: str | None = None) -> None:
        self._folder = folder
        self._scores = scores
        self._charset = charset
        self.record = folder.record()
        self.location = f"{folder.storage.root}/{TABLE}"

    def rows(self, data: bytes | None) -> list[SavedRow]:
        if data is None:
            return []
        our_columns = [*self.record.columns, *self._scores]
        charset = self._charset or self.record.settings.get("charset")
        return saved_rows(data, self.location, our_columns, self.record.captions, charset)

    def saved(self, data: bytes | None) -> SavedTable:
        """The table may be of an older edition, if it was open in a spreadsheet during a later run."""
        storage = self._folder.storage
        if not (rows := self.rows(data)):
            return SavedTable(storage.root)
        edition = max((row.edition for row in rows if row.edition), default=self.record.edition)
        if (written := read_edition(storage, edition)) is not None:
            return SavedTable(storage.root, rows, written)
        written_keys = {key for key, first_edition in self.record.rows.items() if first_edition <= edition}
        saved_keys = {key_of(row.clip.file_name, row.clip.origin) for row in rows}
        digests = set(self.record.digests.values()) if written_keys - saved_keys else set()
        return SavedTable(storage.root, rows, with_unlisted_deletions=digests)

    def write(self, clips: Sequence[CuratedClip], before: bytes | None, **recorded: Any) -> None:
        """Replace the table that was `before`. The records come first, since they suit either table."""
        storage = self._folder.storage
        edition = self._edition_of(clips, before)
        table = table_of([clip for clip in clips if clip.is_listed], self._scores, edition)
        if before and hashlib.sha256(before).hexdigest() != self.record.table:
            stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
            storage.write(f"{EDITED_TABLES}/{stamp}-{hashlib.sha256(before).hexdigest()[:6]}.csv", before)
        captions = (each.caption for each in clips if each.caption_by != "input" and not each.caption.isascii())
        self.record = Record(
            **recorded,
            table=hashlib.sha256(table).hexdigest(),
            edition=edition,
            columns=list(dict.fromkeys([*columns_of(self._scores), *self.record.columns])),
            captions={checksum(each): each for each in captions if each != in_windows_1252(each)},
        )
        self._folder.write_record(self.record)
        if table != before:
            storage.write(TABLE, table)

    def _edition_of(self, clips: Sequence[CuratedClip], before: bytes | None) -> int:
        """Store the rows as a new edition, unless they are the last one's."""
        storage = self._folder.storage
        rows = [WrittenRow.of(clip) for clip in clips if clip.digest or clip.reason == FAILED]
        last = read_edition(storage, self.record.edition)
        if rows == last:
            return self.record.edition
        if last is None and self.record.rows:
            # The record of format 2 is about to go. Its table may still be open, and be saved again.
            deleted = [clip for clip in clips if clip.was_deleted]
            earlier = [row.clip for row in self.rows(before) if row.clip.digest]
            write_edition(storage, self.record.edition, [WrittenRow.of(clip) for clip in earlier + deleted])
        edition = max(self.record.edition, newest_edition(storage)) + 1
        write_edition(storage, edition, rows)
        return edition
