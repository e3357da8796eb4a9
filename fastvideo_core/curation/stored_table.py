"""clips.csv in a curation's folder, and the rows that each revision of it had.

A row that is missing from a saved table is one that the user deleted.
"""

import gzip
import hashlib
import json
import time
import zlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastvideo_core.curation.clip import ADDED, CuratedClip, Range
from fastvideo_core.curation.folder import EDITED_TABLES, TABLE, CurationFolder, CurationRecord
from fastvideo_core.curation.summary import FAILED
from fastvideo_core.curation.table import SavedRow, columns_of, in_windows_1252, saved_rows, table_of
from fastvideo_core.files.listing import OWN_FOLDER
from fastvideo_core.files.locations import redact_url
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.tables.curated import checksum
from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Crop

REVISIONS = f"{OWN_FOLDER}/editions"


class WrittenRow(NamedTuple):
    """What is needed to put a deleted row back."""

    file_name: str
    digest: str
    origin: Range | None
    range: Range | None
    crop: Crop | None
    keep: bool
    duplicate_of: str

    @classmethod
    def of(cls, clip: CuratedClip) -> "WrittenRow":
        name = redact_url(clip.file_name)
        return cls(name, clip.digest, clip.origin, clip.range, clip.crop, clip.keep, clip.duplicate_of)

    def as_dropped(self) -> CuratedClip:
        """Return the row as if the user had set its `keep` to false."""
        edits: dict[str, object] = {"keep": False}
        if self.range != self.origin and not self.keep:
            edits["range"] = self.range
        return CuratedClip(
            self.file_name,
            self.digest,
            range=self.range if "range" in edits else self.origin,
            origin=self.origin,
            crop=self.crop,
            duplicate_of=self.duplicate_of,
            edits=edits,
            was_deleted=True,
        )


def read_revision(storage: Storage, revision: int) -> list[WrittenRow] | None:
    """Return None if the revision's file is missing or damaged. Format 2 wrote no such files."""
    try:
        stored = json.loads(gzip.decompress(storage.read(f"{REVISIONS}/{revision}.json.gz")))
    except (FileNotFoundError, gzip.BadGzipFile, zlib.error, EOFError):
        return None
    return [
        WrittenRow(name, digest, origin and Range(*origin), span and Range(*span), crop and Crop(*crop), *rest)
        for name, digest, origin, span, crop, *rest in stored
    ]


def write_revision(storage: Storage, revision: int, rows: Sequence[WrittenRow]) -> None:
    storage.write(f"{REVISIONS}/{revision}.json.gz", gzip.compress(json.dumps(rows).encode(), compresslevel=1))


def newest_revision(storage: Storage) -> int:
    numbers = (name.partition(".")[0] for name in storage.children(REVISIONS))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def deleted_rows(written: Sequence[WrittenRow], saved: Sequence[CuratedClip]) -> list[CuratedClip]:
    """Return the written rows that the saved table lacks, as dropped clips. A clip that the user added just goes."""
    missing = defaultdict[tuple[str, Range | None], list[WrittenRow]](list)
    for row in written:
        missing[row.digest or row.file_name, row.origin].append(row)
    for clip in saved:
        # Identical files have the same digest, and the user may have corrected a file's name in the table.
        if alike := missing.get((clip.digest or clip.file_name, clip.origin)):
            alike.remove(
                max(alike, key=lambda row: (common_ending(row.file_name, clip.file_name), row.crop == clip.crop))
            )
    return [row.as_dropped() for rows in missing.values() for row in rows if row.origin != ADDED]


def common_ending(first: str, second: str) -> int:
    """Count the characters in which two paths end alike."""
    if first == second:
        return len(first) + 1
    pairs = zip(reversed(first), reversed(second), strict=False)
    return next((count for count, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))


@dataclass(frozen=True)
class SavedTable:
    """A table as the user has saved it, and the rows that it had when it was written."""

    folder: str
    rows: Sequence[SavedRow] = ()
    written: Sequence[WrittenRow] = ()
    with_unlisted_deletions: Collection[str] = ()
    """The digests of the videos whose rows may have been deleted, where a record of format 2 cannot say which."""


class StoredTable:
    """Reads and writes clips.csv. Each table whose rows differ from the last one's is a new revision."""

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
        """The table may be of an older revision, if it was open in a spreadsheet during a later run."""
        storage = self._folder.storage
        if not (rows := self.rows(data)):
            return SavedTable(storage.root)
        revision = max((row.revision for row in rows if row.revision), default=self.record.edition)
        if (written := read_revision(storage, revision)) is not None:
            return SavedTable(storage.root, rows, written)
        written_keys = {key for key, first_revision in self.record.rows.items() if first_revision <= revision}
        saved_keys = {key_of(row.clip.file_name, row.clip.origin) for row in rows}
        digests = set(self.record.digests.values()) if written_keys - saved_keys else set()
        return SavedTable(storage.root, rows, with_unlisted_deletions=digests)

    def write(self, clips: Sequence[CuratedClip], before: bytes | None, **recorded: Any) -> None:
        """Replace the table that was `before`. The records come first, since they suit either table."""
        storage = self._folder.storage
        revision = self._revision_of(clips, before)
        table = table_of([clip for clip in clips if clip.is_listed], self._scores, revision)
        if before and hashlib.sha256(before).hexdigest() != self.record.table:
            stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
            storage.write(f"{EDITED_TABLES}/{stamp}-{hashlib.sha256(before).hexdigest()[:6]}.csv", before)
        captions = (each.caption for each in clips if each.caption_by != "input" and not each.caption.isascii())
        self.record = CurationRecord(
            **recorded,
            table=hashlib.sha256(table).hexdigest(),
            edition=revision,
            columns=list(dict.fromkeys([*columns_of(self._scores), *self.record.columns])),
            captions={checksum(each): each for each in captions if each != in_windows_1252(each)},
        )
        self._folder.write_record(self.record)
        if table != before:
            storage.write(TABLE, table)

    def _revision_of(self, clips: Sequence[CuratedClip], before: bytes | None) -> int:
        """Store the rows as a new revision, unless they are the last one's."""
        storage = self._folder.storage
        rows = [WrittenRow.of(clip) for clip in clips if clip.digest or clip.reason == FAILED]
        last = read_revision(storage, self.record.edition)
        if rows == last:
            return self.record.edition
        if last is None and self.record.rows:
            # The record of format 2 is about to go. Its table may still be open, and be saved again.
            deleted = [clip for clip in clips if clip.was_deleted]
            earlier = [row.clip for row in self.rows(before) if row.clip.digest]
            write_revision(storage, self.record.edition, [WrittenRow.of(clip) for clip in earlier + deleted])
        revision = max(self.record.edition, newest_revision(storage)) + 1
        write_revision(storage, revision, rows)
        return revision
