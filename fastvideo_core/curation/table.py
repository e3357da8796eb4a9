"""clips.csv: writing it, and reading back what the user has changed.

Each row's `as_written` says what its cells held when it was written. So an edit is told from the row alone, even in a
table that was open in a spreadsheet during a later run.
"""

import csv
import gzip
import hashlib
import io
import json
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastvideo_core.curation.clip import ADDED, FAILED, TO_THE_END, CuratedClip, TimeRange
from fastvideo_core.curation.folder import EDITED_TABLES, TABLE, CurationFolder, CurationRecord
from fastvideo_core.errors import RequestError
from fastvideo_core.files.listing import RECORDS_FOLDER
from fastvideo_core.files.locations import redact_url
from fastvideo_core.files.storage import Storage
from fastvideo_core.files.text import decode_text, storable
from fastvideo_core.inputs.tables.columns import column_key, escape_cell, is_kept, unescape_cell
from fastvideo_core.inputs.tables.formats import read_delimited
from fastvideo_core.inputs.tables.regions import CropColumns, RangeColumns
from fastvideo_core.inputs.tables.rows import checksum
from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Crop

_FIRST = ("file_name", "start", "end", "crop", "caption", "keep", "reason")
_LAST = ("caption_by", "edited", "duplicate_of", "detail", "id", "as_written")
OWN_COLUMNS = (*_FIRST, *_LAST)

_EDITABLE = ("caption", "keep", "range", "crop")
_ROUNDING = 5  # milliseconds, for a spreadsheet that saves the two decimals that it shows
_AS_WRITTEN = re.compile(r"v([0-9a-f]*)/(\d+-\d+|)/(\d+-\d+|)/([01w])/([0-9a-f]+)/([0-9a-f]+)/([0-9a-f]+)/(\d{1,9})")
_TIMES = RangeColumns.of(("start", "end"), [{"start": "0", "end": "1"}], "seconds")
_CROP = CropColumns(["crop"], "xywh")
REVISIONS = f"{RECORDS_FOLDER}/editions"


@dataclass(frozen=True)
class SavedRow:
    """A row as the user has saved it."""

    clip: CuratedClip  # with its `edits`, and the cells of columns that are not ours as `other_cells`
    revision: int | None  # of its table. None if it does not say how it was written, and then all are edits


def columns_of(scores: Sequence[str]) -> list[str]:
    return [*_FIRST, *scores, *_LAST]


def table_of(clips: Sequence[CuratedClip], scores: Sequence[str], revision: int) -> bytes:
    columns, output = columns_of(scores), io.StringIO()
    others = list(dict.fromkeys(name for clip in clips for name in clip.other_cells if name not in columns))
    writer = csv.DictWriter(output, [*columns[:-2], *others, *columns[-2:]])
    writer.writerow({name: escape_cell(name) for name in writer.fieldnames})
    writer.writerows(
        {name: _other(cell) for name, cell in clip.other_cells.items()} | _cells(clip, revision) for clip in clips
    )
    text = storable(output.getvalue())
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")  # Excel needs the mark


def in_windows_1252(caption: str) -> str:
    """Return what is left of it when Excel saves a plain CSV."""
    return "".join(each.encode("cp1252", "replace").decode("cp1252") * (1 + (each > "\uffff")) for each in caption)


def saved_rows(
    data: bytes, name: str, ours: Collection[str], captions: Mapping[str, str], charset: str | None
) -> list[SavedRow]:
    """`ours` are the columns that were written, and `captions` the user's own by their checksums."""
    rows = read_delimited(decode_text(data, name, charset), name, OWN_COLUMNS)
    if absent := [column for column in _FIRST[:3] if not rows or column not in rows[0]]:
        what = f"has no column '{absent[0]}'" if rows else "has no rows"
        raise RequestError(f"{name} {what}. Restore it; or delete it, which gives up your edits.")
    ours, saved = {*map(column_key, ours), *OWN_COLUMNS, ""}, []
    for number, row in enumerate(rows, 1):
        try:
            saved.append(_saved(row, ours, captions, f"{name}, row {number},"))
        except RequestError:
            raise
        except ValueError as error:
            raise RequestError(f"In {name}, row {number}, {error}. Mend the row.") from None
    return saved


def _cells(clip: CuratedClip, revision: int) -> dict[str, Any]:
    crop = "{2}x{3}+{0}+{1}".format(*clip.crop) if clip.crop else ""
    start, end = (f"{each / 1000:.3f}" * (each != TO_THE_END) for each in clip.range) if clip.range else ("", "")
    checks = [checksum(each) for each in (clip.caption, in_windows_1252(clip.caption), crop)]
    ranges = ["{}-{}".format(*each) if each else "" for each in (clip.origin, clip.range)]
    # "w" is a row that the user wants kept, and that is written as dropped while it waits for its footage.
    keep_mark = "1" if clip.keep else "w" if clip.edits.get("keep") else "0"
    return {
        "file_name": escape_cell(redact_url(clip.file_name)),
        **{name: escape_cell(getattr(clip, name)) for name in ("caption", "caption_by", "detail")},
        **{name: f"{score:g}" for name, score in clip.scores.items()},
        **{"start": start, "end": end, "crop": crop, "keep": str(clip.keep).lower(), "reason": clip.shown_reason},
        "edited": " ".join(name for name in _EDITABLE if name in clip.edits),
        "duplicate_of": clip.duplicate_of,
        "id": clip.id,
        "as_written": "/".join([f"v{clip.digest}", *ranges, keep_mark, *checks, str(revision)]),
    }


def _other(cell: str) -> str:
    return cell if re.fullmatch(r"-?[\d.,]+|[^=+\-@\t\r].*", cell, re.DOTALL) else escape_cell(cell)


def _saved(row: Mapping[str, str], ours: Collection[str], captions: Mapping[str, str], where: str) -> SavedRow:
    assert _TIMES is not None
    spans, crop_cell = _TIMES.spans(row), row.get("crop", "").strip()
    ends = [TO_THE_END if each is None else int(each * 1000) for span in spans[:1] for each in span[:2]]
    if ends and ends[0] >= ends[1]:
        raise ValueError("the range does not end after its start")
    now: dict[str, Any] = {"range": TimeRange(*ends) if ends else None, "crop": _CROP.crop(row)}
    now |= {"caption": unescape_cell(row.get("caption", "").strip()), "keep": is_kept(row.get("keep"), where)}
    is_shown_as_kept = now["keep"]
    edited, digest, origin = {name for name in _EDITABLE if name in row or name == "range"}, "", now["range"]
    if written := _AS_WRITTEN.fullmatch(row.get("as_written", "").strip()):
        digest, origin, before = written[1], _range(written[2]), _range(written[3])
        if before and now["range"]:
            now["range"] = TimeRange(
                *(old if abs(old - new) <= _ROUNDING else new for old, new in zip(before, now["range"], strict=True))
            )
        same = {"range": now["range"] == before, "keep": now["keep"] == (written[4] == "1")}
        same |= {"caption": checksum(now["caption"]) in written.group(5, 6), "crop": checksum(crop_cell) == written[7]}
        now["caption"] = captions.get(written[5], now["caption"]) if same["caption"] else now["caption"]
        edited = {name for name in edited if not same[name] or name in row.get("edited", "").lower()}
        now["keep"] = now["keep"] or written[4] == "w"
    return SavedRow(
        CuratedClip(
            unescape_cell(row["file_name"].strip()),
            digest,
            now["range"],
            origin,
            now["crop"],
            now["caption"],
            caption_by=row.get("caption_by", ""),
            detail=unescape_cell(row.get("detail", "")),
            duplicate_of=row.get("duplicate_of", ""),
            reason="" if is_shown_as_kept else row.get("reason", "") or "edited",
            scores=_numbers({name: cell for name, cell in row.items() if name in ours and name not in OWN_COLUMNS}),
            edits={name: now[name] for name in _EDITABLE if name in edited},
            other_cells={name: unescape_cell(cell) for name, cell in row.items() if name not in ours and cell.strip()},
        ),
        int(written[8]) if written else None,
    )


def _range(text: str) -> TimeRange | None:
    return TimeRange(*map(int, text.split("-"))) if text else None


def _numbers(cells: Mapping[str, str]) -> dict[str, float]:
    numbers = {name: cell.strip().replace(",", ".") for name, cell in cells.items()}
    return {
        name: float(cell) for name, cell in numbers.items() if re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d\d?)?", cell)
    }


class WrittenRow(NamedTuple):
    """What is needed to put a deleted row back."""

    file_name: str
    digest: str
    origin: TimeRange | None
    range: TimeRange | None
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
        WrittenRow(name, digest, origin and TimeRange(*origin), span and TimeRange(*span), crop and Crop(*crop), *rest)
        for name, digest, origin, span, crop, *rest in stored
    ]


def write_revision(storage: Storage, revision: int, rows: Sequence[WrittenRow]) -> None:
    storage.write(f"{REVISIONS}/{revision}.json.gz", gzip.compress(json.dumps(rows).encode(), compresslevel=1))


def newest_revision(storage: Storage) -> int:
    numbers = (name.partition(".")[0] for name in storage.children(REVISIONS))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def deleted_rows(written: Sequence[WrittenRow], saved: Sequence[CuratedClip]) -> list[CuratedClip]:
    """Return the written rows that the saved table lacks, as dropped clips. A clip that the user added just goes."""
    missing = defaultdict[tuple[str, TimeRange | None], list[WrittenRow]](list)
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
