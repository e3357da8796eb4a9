"""Writes clips.csv, and reads back what the user has changed in it.

Each row's `as_written` cell records what the row held when it was written. So an edit is recognised from the row alone,
even in a table that was open in a spreadsheet during a later run. The rows of each revision are stored too, and a row
that is missing from a saved table is one that the user deleted.
"""

import csv
import gzip
import hashlib
import io
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from fastvideo_core.curation.clip import FAILED, TO_THE_END, CuratedClip, TimeRange
from fastvideo_core.curation.folder import TABLE, CurationFolder, CurationRecord
from fastvideo_core.errors import RequestError
from fastvideo_core.files.listing import RECORDS_FOLDER
from fastvideo_core.files.locations import redact_url
from fastvideo_core.files.text import decode_text, storable
from fastvideo_core.inputs.tables.columns import column_key, escape_cell, is_kept, unescape_cell
from fastvideo_core.inputs.tables.formats import read_delimited
from fastvideo_core.inputs.tables.regions import CropColumns, RangeColumns
from fastvideo_core.inputs.tables.rows import checksum
from fastvideo_core.inputs.tables.sheet_edits import EDIT_MARK, SheetEdit, missing_edits, with_edit_mark
from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Crop

_LEADING_COLUMNS = ("file_name", "start", "end", "crop", "caption", "keep", "reason")
_TRAILING_COLUMNS = ("caption_by", "edited", "duplicate_of", "detail", "id", "as_written")
OWN_COLUMNS = (*_LEADING_COLUMNS, *_TRAILING_COLUMNS)

_EDITABLE = ("caption", "keep", "range", "crop")
_ROUNDING_MS = 5  # a time that moved no more than this is unedited: a spreadsheet may save only two decimals
# digest / origin / range / keep mark / checksums of the caption, of its Windows-1252 form and of the crop / revision
_AS_WRITTEN = re.compile(
    r"v([0-9a-f]*)/(\d+-\d+|)/(\d+-\d+|)/([01w])/([0-9a-f]+)/([0-9a-f]+)/([0-9a-f]+)/(\d{1,9})" + f"(?:{EDIT_MARK})?"
)
_REVISION_FIELD = re.compile(rf"/\d+(?:{EDIT_MARK})?$")
_TIMES = RangeColumns.of(("start", "end"), [{"start": "0", "end": "1"}], "seconds")
_CROP = CropColumns(["crop"], "xywh")
REVISIONS = f"{RECORDS_FOLDER}/editions"


class SavedRow(NamedTuple):
    """A row as the user has saved it."""

    clip: CuratedClip  # with its `edits`, and the cells of columns that are not ours as `other_cells`
    revision: int | None  # of the row's table. None if the row lacks `as_written`; every cell then counts as an edit
    cells: dict[str, str]

    def value(self, column: str) -> str:
        """Return the caption, or else `keep`, as a `SheetEdit` holds it."""
        return self.clip.caption if column == "caption" else str(self.clip.keep).lower()


def _format_table(clips: Sequence[CuratedClip], columns: Sequence[str], revision: int, edits: list[SheetEdit]) -> bytes:
    user_columns = list(dict.fromkeys(name for clip in clips for name in clip.other_cells if name not in columns))
    rows = []
    for clip in clips:
        user_cells = {name: _escape_user_cell(cell) for name, cell in clip.other_cells.items()}
        row = user_cells | _format_row(clip, revision)
        row["as_written"] = with_edit_mark(row["as_written"], edits)
        rows.append(row)
    return format_cells(rows, [*columns[:-2], *user_columns, *columns[-2:]])


def format_cells(rows: Sequence[Mapping[str, str]], columns: Sequence[str] = ()) -> bytes:
    """Return the bytes of a table with these columns, or else with all that the rows have."""
    output = io.StringIO()
    writer = csv.DictWriter(output, columns or list(dict.fromkeys(chain.from_iterable(rows))), extrasaction="ignore")
    writer.writerow({name: escape_cell(name) for name in writer.fieldnames})
    writer.writerows(rows)
    text = storable(output.getvalue())
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")  # Excel needs the byte order mark


def in_windows_1252(caption: str) -> str:
    """Return what is left of a caption when Excel saves a plain CSV. Excel writes "??" for a UTF-16 surrogate pair."""
    return re.sub("[\U00010000-\U0010ffff]", "??", caption).encode("cp1252", "replace").decode("cp1252")


def _format_row(clip: CuratedClip, revision: int) -> dict[str, Any]:
    crop = "{2}x{3}+{0}+{1}".format(*clip.crop) if clip.crop else ""
    times = clip.range or (TO_THE_END, TO_THE_END)
    start, end = ("" if time == TO_THE_END else f"{time / 1000:.3f}" for time in times)
    checks = [checksum(text) for text in (clip.caption, in_windows_1252(clip.caption), crop)]
    ranges = [f"{span.start}-{span.end}" if span else "" for span in (clip.origin, clip.range)]
    # The keep mark is 1 or 0, or "w" for a row that the user kept but whose video is missing from the input.
    dropped_mark = "w" if clip.edits.get("keep") else "0"
    keep_mark = "1" if clip.keep else dropped_mark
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


def _escape_user_cell(cell: str) -> str:
    """Escape a cell that a spreadsheet would run as a formula. A negative number is left alone."""
    return cell if re.fullmatch(r"-?[\d.,]+|[^=+\-@\t\r].*", cell, re.DOTALL) else escape_cell(cell)


def _parse_row(row: dict[str, str], our_columns: Collection[str], captions: Mapping[str, str], where: str) -> SavedRow:
    """Parse one row, and find its edits by comparing its cells with `as_written`."""
    assert _TIMES is not None
    span = None
    if spans := _TIMES.spans(row):
        span = TimeRange(*(TO_THE_END if time is None else int(time * 1000) for time in spans[0][:2]))
        if span.start >= span.end:
            raise ValueError("the range does not end after its start")
    crop = _CROP.crop(row)
    caption = unescape_cell(row.get("caption", "").strip())
    keep = is_kept(row.get("keep"), where)
    reason = "" if keep else row.get("reason", "") or "edited"
    edited = {name for name in _EDITABLE if name in row or name == "range"}
    digest = ""
    origin = span
    revision = None
    written = _AS_WRITTEN.fullmatch(row.get("as_written", "").strip())
    if written:
        digest, origin_text, range_text, keep_mark, caption_sum, cp1252_sum, crop_sum = written.groups()[:7]
        revision = int(written[8])
        origin = _parse_range(origin_text)
        written_span = _parse_range(range_text)
        if written_span and span:
            pairs = zip(written_span, span, strict=True)
            span = TimeRange(*(old if abs(old - new) <= _ROUNDING_MS else new for old, new in pairs))
        is_unchanged = {
            "range": span == written_span,
            "keep": keep == (keep_mark == "1"),
            "caption": checksum(caption) in (caption_sum, cp1252_sum),
            "crop": checksum(row.get("crop", "").strip()) == crop_sum,
        }
        if is_unchanged["caption"]:
            caption = captions.get(caption_sum, caption)  # restores a caption that a spreadsheet has garbled
        edited = {name for name in edited if not is_unchanged[name] or name in row.get("edited", "").lower()}
        keep = keep or keep_mark == "w"
    values = {"caption": caption, "keep": keep, "range": span, "crop": crop}
    clip = CuratedClip(
        file_name=unescape_cell(row["file_name"].strip()),
        digest=digest,
        range=span,
        origin=origin,
        crop=crop,
        caption=caption,
        caption_by=row.get("caption_by", ""),
        detail=unescape_cell(row.get("detail", "")),
        duplicate_of=row.get("duplicate_of", ""),
        reason=reason,
        scores=_parse_scores(row, our_columns),
        edits={name: value for name, value in values.items() if name in edited},
        other_cells={name: unescape_cell(row[name]) for name in row if name not in our_columns and row[name].strip()},
    )
    return SavedRow(clip, revision, row)


def _parse_range(text: str) -> TimeRange | None:
    return TimeRange(*map(int, text.split("-"))) if text else None


def _parse_scores(row: Mapping[str, str], our_columns: Collection[str]) -> dict[str, float]:
    names = (name for name in row if name in our_columns and name not in OWN_COLUMNS)
    cells = {name: row[name].strip().replace(",", ".") for name in names}
    return {name: float(cell) for name, cell in cells.items() if re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d\d?)?", cell)}


class WrittenRow(NamedTuple):
    """What a revision stores of each row: enough to restore the row if the user deletes it."""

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


class SavedTable(NamedTuple):
    """A table as the user has saved it, and the rows that it had when it was written."""

    folder: str
    rows: Sequence[SavedRow] = ()
    written: Sequence[WrittenRow] = ()
    with_unlisted_deletions: Collection[str] = ()
    """The digests of videos that may have deleted rows. Set only for format version 2, which did not store its rows."""


class StoredTable:
    """Reads and writes clips.csv. Each table whose rows differ from the last one's is a new revision."""

    def __init__(self, folder: CurationFolder, scores: Sequence[str] = (), charset: str | None = None) -> None:
        self._folder = folder
        self._storage = folder.storage
        self._columns = [*_LEADING_COLUMNS, *scores, *_TRAILING_COLUMNS]
        self._scores = scores
        self._charset = charset
        self.record = folder.record()  # the content of curation.json
        self.location = f"{folder.storage.root}/{TABLE}"

    def rows(self, data: bytes | None) -> list[SavedRow]:
        """Parse a table, and restore the edits of the contact sheet that it lacks."""
        if data is None:
            return []
        name = self.location
        charset = self._charset or self.record.settings.get("charset")
        rows = read_delimited(decode_text(data, name, charset), name, OWN_COLUMNS)
        if absent := [column for column in _LEADING_COLUMNS[:3] if not rows or column not in rows[0]]:
            problem = f"has no column '{absent[0]}'" if rows else "has no rows"
            raise RequestError(f"{name} {problem}. Restore it; or delete it, which gives up your edits.")
        our_columns = self._our_columns()
        saved = []
        for number, row in enumerate(rows, 1):
            try:
                saved.append(_parse_row(row, our_columns, self.record.captions, f"{name}, row {number},"))
            except RequestError:
                raise
            except ValueError as error:
                raise RequestError(f"In {name}, row {number}, {error}. Fix the row.") from None
        if edits := missing_edits(rows, self._folder.sheet_edits()):
            self._restore(saved, edits)
        return saved

    def _our_columns(self) -> set[str]:
        return {*map(column_key, [*self.record.columns, *self._scores]), *OWN_COLUMNS, ""}

    def _parse(self, cells: dict[str, str]) -> SavedRow:
        return _parse_row(cells, self._our_columns(), self.record.captions, self.location)

    def with_cell(self, row: SavedRow, column: str, value: str) -> SavedRow:
        """Return the row as it would be read had the user typed the value into the column."""
        return self._parse(row.cells | {column: escape_cell(value) if column == "caption" else value})

    def _restore(self, rows: list[SavedRow], edits: Sequence[SheetEdit]) -> None:
        """Apply the edits to the rows, and add the row of each edited clip that has none."""
        by_key = defaultdict[str, list[int]](list)
        by_written_key = defaultdict[str, list[int]](list)  # these differ if the row's range or crop was changed
        for index, row in enumerate(rows):
            by_key[row.clip.sheet_key].append(index)
            by_written_key[row.clip.sheet_key.replace(row.clip.id, row.cells.get("id", ""))].append(index)
        changes = dict[tuple[str, str], SheetEdit]()  # for each cell, from its first old value to its last new one
        absent = dict[str, dict[str, str]]()  # the latest cells of each clip without a row
        for edit in edits:
            first = changes.get((edit.clip, edit.column), edit)
            changes[edit.clip, edit.column] = edit.model_copy(update={"old": first.old})
            if not by_key[edit.clip] and not by_written_key[edit.clip]:
                absent[edit.clip] = edit.row
        for edit in changes.values():
            for index in by_key[edit.clip] or by_written_key[edit.clip]:
                rows[index] = self._with_edit(rows[index], edit)
        if absent:
            rows += self._rows_to_add(absent.values(), self._revision_saved(rows))

    def _with_edit(self, row: SavedRow, edit: SheetEdit) -> SavedRow:
        """Apply an edit of the sheet, unless the user has also changed that cell in the table."""
        if edit.column in row.clip.edits and checksum(row.value(edit.column)) != checksum(edit.old):
            return row
        row = self.with_cell(row, edit.column, edit.new)
        if edit.column in self._parse(edit.row).clip.edits:  # it stays an edit, even if an older row had that value
            row = self.with_cell(row, "edited", " ".join(sorted({*row.clip.edits, edit.column})))
        return row

    def _rows_to_add(self, edited: Iterable[dict[str, str]], revision: int) -> Iterator[SavedRow]:
        """Yield these rows as rows of an older revision. One that the revision had was deleted, and so is dropped."""
        written = {(row.file_name, row.digest, row.origin) for row in self._read_revision(revision) or ()}
        for cells in edited:
            as_written = _REVISION_FIELD.sub(f"/{revision}", cells.get("as_written", ""))
            row = self._parse(cells | {"as_written": as_written})
            was_deleted = (row.clip.file_name, row.clip.digest, row.clip.origin) in written
            yield self.with_cell(row, "keep", "false") if was_deleted else row

    def _revision_saved(self, rows: Sequence[SavedRow]) -> int:
        return max((row.revision for row in rows if row.revision), default=self.record.edition)

    def saved(self, data: bytes | None) -> SavedTable:
        """Parse a table and load its revision, which may be old if a spreadsheet had it open during a later run."""
        rows = self.rows(data)
        if not rows:
            return SavedTable(self._storage.root)
        revision = self._revision_saved(rows)
        written = self._read_revision(revision)
        if written is not None:
            return SavedTable(self._storage.root, rows, written)
        # In format version 2, curation.json has only a hash of each row. That shows that rows were deleted, not which.
        written_keys = {key for key, first_revision in self.record.rows.items() if first_revision <= revision}
        saved_keys = {key_of(row.clip.file_name, row.clip.origin) for row in rows}
        digests = set(self.record.digests.values()) if written_keys - saved_keys else set()
        return SavedTable(self._storage.root, rows, with_unlisted_deletions=digests)

    def write(self, clips: Sequence[CuratedClip], previous: bytes | None, **record_fields: Any) -> bool:
        """Replace `previous`, keeping a copy if the user edited it. Return False if they have saved another meanwhile.

        The revision and curation.json are written first. After a crash in between, they still work with the old table.
        """
        revision = self._revision_of(clips, previous)
        listed = [clip for clip in clips if clip.is_listed]
        table = _format_table(listed, self._columns, revision, self._folder.sheet_edits())
        if previous and hashlib.sha256(previous).hexdigest() != self.record.table:
            self._folder.keep_copy_of_table(previous)
        captions = (clip.caption for clip in clips if clip.caption_by != "input" and not clip.caption.isascii())
        self.record = CurationRecord(
            **record_fields,
            table=hashlib.sha256(table).hexdigest(),
            edition=revision,
            columns=list(dict.fromkeys([*self._columns, *self.record.columns])),
            captions={checksum(text): text for text in captions if text != in_windows_1252(text)},
        )
        self._folder.write_record(self.record)
        if self._folder.table() != previous:
            return False
        if table != previous:
            self._storage.write(TABLE, table)
        return True

    def _revision_of(self, clips: Sequence[CuratedClip], previous: bytes | None) -> int:
        """Return the revision number for these clips. Their rows are stored as a new revision if they have changed."""
        rows = [WrittenRow.of(clip) for clip in clips if clip.digest or clip.reason == FAILED]
        last = self._read_revision(self.record.edition)
        if rows == last:
            return self.record.edition
        if last is None and self.record.rows:
            # Store the rows of the format version 2 table as a revision: a spreadsheet may yet save that table again.
            deleted = [clip for clip in clips if clip.was_deleted]
            earlier = [row.clip for row in self.rows(previous) if row.clip.digest]
            self._write_revision(self.record.edition, [WrittenRow.of(clip) for clip in earlier + deleted])
        stems = (name.partition(".")[0] for name in self._storage.children(REVISIONS))
        revision = max([self.record.edition, *map(int, filter(str.isdecimal, stems))]) + 1
        self._write_revision(revision, rows)
        return revision

    def _read_revision(self, revision: int) -> list[WrittenRow] | None:
        """Return a revision's rows, or None if its file is missing or damaged. Format version 2 had no such files."""
        try:
            stored = json.loads(gzip.decompress(self._storage.read(f"{REVISIONS}/{revision}.json.gz")))
        except (FileNotFoundError, gzip.BadGzipFile, zlib.error, EOFError):
            return None
        rows = []
        for name, digest, origin, span, crop, *rest in stored:
            region = origin and TimeRange(*origin), span and TimeRange(*span), crop and Crop(*crop)
            rows.append(WrittenRow(name, digest, *region, *rest))
        return rows

    def _write_revision(self, revision: int, rows: Sequence[WrittenRow]) -> None:
        data = gzip.compress(json.dumps(rows).encode(), compresslevel=1)
        self._storage.write(f"{REVISIONS}/{revision}.json.gz", data)
