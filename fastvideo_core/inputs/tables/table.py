"""Turns a table into entries: chooses its caption and path columns, and finds the file that each row names."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files import archives
from fastvideo_core.files.fetch import concurrently, content_digest
from fastvideo_core.files.file import File
from fastvideo_core.files.listing import Folder, stat
from fastvideo_core.files.locations import is_http, join, name_of, redact_url
from fastvideo_core.files.rejections import Reason, Rejection
from fastvideo_core.files.text import storable
from fastvideo_core.inputs.entry import Entry, InputFile, InputReader, ListedControl, Unused, is_image, is_media
from fastvideo_core.inputs.file_lookup import ListedClip, archive_limit, find_listed_files, search_listed_files
from fastvideo_core.inputs.tables import columns
from fastvideo_core.inputs.tables.columns import KEEP, parse_bool
from fastvideo_core.inputs.tables.formats import Embedded, read_table
from fastvideo_core.inputs.tables.rows import (
    AS_WRITTEN,
    CURATE_AGAIN,
    RowReader,
    find_control_columns,
    may_matter,
    rows_to_read,
)
from fastvideo_core.inputs.tables.sheet_edits import SHEET_EDITS, TABLE, missing_edits, parse_sheet_edits

CURATED_DIGEST = "curated:"  # the prefix of the cache key for a curated file's digest

_RARE_PATH_COLUMNS = (
    "file_path filepath file video_file video_file_name video_name videopath media_path media clip_path clip mp4"
).split()
_ID_COLUMNS = "videoid video_id clip_id clipid vid id key name".split()
_MAY_HOLD_MEDIA = re.compile(r"video|image|img|path|file|frame|mask|control|pose|depth|clip|url|jpg|png|ref|thumb")
_ROWS_INSPECTED = 100


class NoCaptionsError(RequestError):
    """A table has rows, but no column of captions."""


def table_entries(document: InputFile, reader: InputReader) -> list[Entry]:
    """Read a table of clips and captions, or of prompts if it has no path column."""
    table = InputTable(document, reader)
    root = reader.media_root(document.folder)
    fallback: list[Entry] = []  # the first choice's entries, which report the missing files if no choice finds any
    for path_columns in table.path_column_choices():
        entries = table.entries(path_columns, root)
        if any(entry.file and not entry.is_unused for entry in entries):
            return entries
        if not fallback and path_columns[0] not in _ID_COLUMNS:
            fallback = entries
    return fallback or table.prompts()


class InputTable:
    """A table's rows, and which of its columns hold the captions and the paths."""

    def __init__(self, document: InputFile, reader: InputReader) -> None:
        self._document = document
        self._reader = reader
        self._settings = settings = reader.settings
        known = columns.candidates(settings.path_column, columns.PATH_COLUMNS)
        captions = columns.candidates(settings.caption_column, columns.CAPTION_COLUMNS)
        # For a nested field such as caption.long, the header has only the part before the dot.
        known += tuple(dict.fromkeys([*captions, captions[0].partition(".")[0]]))

        def is_wanted(name: str, holds_arrays: bool) -> bool:
            may_be_media = name in (*_ID_COLUMNS, *_RARE_PATH_COLUMNS) or _MAY_HOLD_MEDIA.search(name)
            is_likely = (may_be_media and settings.input_kind != "prompts") or columns.may_hold_captions(name)
            return bool(is_likely and not holds_arrays) or may_matter(name, settings)

        rare_columns = [*_RARE_PATH_COLUMNS, "videoid", "video_id"]
        self._rows = rows_to_read(read_table(document, reader, known, is_wanted, rare_columns), settings)
        self._names = list(dict.fromkeys(name for row in self._rows for name in row))
        self._caption_columns = self._find_caption_columns()
        self._control_columns = find_control_columns(self._rows, settings)
        self._unwrap_lists_of_one_path()
        self._check_has_sheet_edits()

    def path_column_choices(self) -> Iterator[list[str]]:
        """Yield each choice of columns that may name the clips, the likeliest first."""
        requested = self._settings.path_column
        usual = columns.find_columns(self._rows, requested, columns.PATH_COLUMNS, self._document.name)
        rare = [] if requested else [name for name in _RARE_PATH_COLUMNS if name in self._names]
        if not usual and not requested and {"videos", "images"} <= set(self._names):
            usual = ["videos", "images"]  # each row fills one of the two
        if usual:
            yield usual + rare
        if requested or self._settings.input_kind != "clips":  # unusual columns are tried only if clips are needed
            return
        yield from ([name] for name in rare)
        if not usual and not rare:
            ids = [name for name in _ID_COLUMNS if name in self._names and name not in self._caption_columns]
            yield from ([name] for name in ids)
            media_columns = [name for name in self._media_columns() if not (ids and "url" in name)]
            if len(media_columns) == 1:
                yield media_columns

    def list_clips(
        self, path_columns: Sequence[str], control_columns: Sequence[str] = ()
    ) -> tuple[list[ListedClip], list[Entry]]:
        """Return the rows' clips, and notices about the columns. A control in any other column is refused."""
        rows = RowReader(
            self._rows,
            self._document.name,
            self._settings,
            self._caption_columns,
            path_columns,
            has_clips=bool(path_columns),
            control_columns=control_columns,
        )
        listed = list[ListedClip]()
        for row in self._rows:
            cell = _clip_cell(row, path_columns)
            paths = columns.parse_cell(cell)
            if isinstance(paths, list) and len(paths) > 1:
                detail = (
                    f"Its row lists {len(paths)} files, and a sample has one clip. Give each clip a row of its own. "
                    "If they are the frames of one video, name their folder instead."
                )
                for clip in rows.list_clips(_path_text(paths[0]), row):
                    listed.append(clip._replace(problem=clip.problem or Rejection(Reason.AMBIGUOUS, detail)))
            elif control := self._control_of(row, control_columns):
                clips = rows.list_clips(_path_text(cell), row)
                listed += (clip._replace(details=clip.details._replace(control=control)) for clip in clips)
            else:
                listed += rows.list_clips(_path_text(cell), row)
        return listed, rows.notices(self._unread_media_columns(path_columns)) + self._guess_notices(path_columns)

    def entries(self, path_columns: Sequence[str], root: Folder, *, search: bool = True) -> list[Entry]:
        """Make an entry for each listed clip. `search` allows a search of archives and subfolders for its file."""
        embedded = self._unpack_embedded([*path_columns, *self._control_columns])
        listed, notices = self.list_clips(path_columns, self._control_columns)
        if self._control_columns:
            listed = self._with_control_files(listed, root, embedded)
        embedded_clips = [clip for clip in listed if clip.path in embedded]
        external_clips = [clip for clip in listed if clip.path not in embedded]
        entries = search_listed_files(root, external_clips, self._reader, deeply=search) if external_clips else []
        self._check_curated_footage(path_columns, external_clips, entries)
        for path, captions, details, problem in embedded_clips:
            name, file, refusal = embedded[path]
            entries.append(Entry(name, captions, file, problem or refusal, details))
        return entries + self._unused_pictures(path_columns, root) + notices

    def prompts(self) -> list[Entry]:
        """Read the rows as prompts without clips."""
        listed, notices = self.list_clips(path_columns=())
        name = storable(self._document.name)
        return [Entry(name, prompt.captions, None, prompt.problem, prompt.details) for prompt in listed] + notices

    def _control_of(self, row: dict[str, Any], control_columns: Sequence[str]) -> ListedControl | None:
        paths = {column: _path_text(row.get(column)) for column in control_columns}
        controls = [ListedControl(column, path) for column, path in paths.items() if path]
        if len({control.path for control in controls}) > 1:
            first, second = (control.column for control in controls[:2])
            raise RequestError(
                f"A row of {self._document.name} has a control in both '{first}' and '{second}', and a sample has one. "
                f"To use the first, give --ignore-columns {second}."
            )
        return controls[0] if controls else None

    def _with_control_files(
        self, listed: Sequence[ListedClip], root: Folder, embedded: dict[str, Any]
    ) -> list[ListedClip]:
        """Look up the file of each row's control, and keep it from being reported as unused."""
        paths = list({clip.details.control.path for clip in listed if clip.details.control} - embedded.keys())
        found = search_listed_files(root, [ListedClip(path, ()) for path in paths], self._reader, deeply=False)
        files = {path: entry.file or entry.problem for path, entry in zip(paths, found, strict=False)}
        files |= {path: file or refusal for path, (_, file, refusal) in embedded.items()}
        clips = []
        for clip in listed:
            if control := clip.details.control:
                file = files[control.path]
                assert not isinstance(file, Unused)
                if isinstance(file, File):
                    self._reader.opened.update(member.place for member in file.pictures or [file])
                clip = clip._replace(details=clip.details._replace(control=control._replace(file=file)))
            clips.append(clip)
        return clips

    def _check_has_sheet_edits(self) -> None:
        """Refuse a curated table that a spreadsheet has saved without the edits made meanwhile on the contact sheet."""
        folder = self._document.folder
        if AS_WRITTEN not in self._names or name_of(self._document.name) != TABLE or folder.members:
            return
        if is_http(folder.location):  # which is no folder that the sheet writes to
            return
        journal = stat(join(folder.location, SHEET_EDITS))
        edits = parse_sheet_edits(self._reader.data(SHEET_EDITS, journal)) if journal else []
        if missing := missing_edits(self._rows, edits):
            raise RequestError(
                f"{self._document.name} was saved from an older copy, and lacks {len(missing):,} of the edits made on "
                f"the contact sheet. {CURATE_AGAIN} That restores them, and keeps the table's own."
            )

    def _check_curated_footage(
        self, path_columns: Sequence[str], listed: Sequence[ListedClip], entries: Sequence[Entry]
    ) -> None:
        """Refuse a curated table whose videos were replaced. `entries` begins with one entry for each of `listed`."""
        if AS_WRITTEN not in self._names or self._settings.input_kind == "prompts":
            return
        by_path = {clip.path: entry for clip, entry in zip(listed, entries, strict=False)}
        expected = []  # for each row not marked keep=false: its file, its name, and the digest prefix from `curate`
        for row in self._rows:
            entry = by_path.get(_path_text(_clip_cell(row, path_columns)))
            recorded = re.match(r"v([0-9a-f]+)/", str(row.get(AS_WRITTEN, "")).strip())
            if entry and entry.file and recorded and parse_bool(row.get(KEEP)) is not False:
                expected.append((entry.file, entry.file_name, recorded[1]))
        cache = self._reader.cache
        files = {file for file, _, _ in expected}
        cached = cache.recall(CURATED_DIGEST + file.fingerprint for file in files)
        digests = {file: cached.get(CURATED_DIGEST + file.fingerprint, "") for file in files}
        keys = {file: f"digest:{file.fingerprint}" for file in files if not digests[file]}  # still to be hashed
        digests |= cache.get_or_compute_all(keys, partial(concurrently, partial(content_digest, cache=cache)))
        changed = sorted({name for file, name, digest in expected if not digests[file].startswith(digest)})
        if changed:
            raise RequestError(
                f"{changed[0]} holds other footage than when {self._document.name} was written ({len(changed):,} such "
                f"files in all), so its captions and ranges are not of this video. {CURATE_AGAIN} Your edits then "
                "follow their footage."
            )

    def _unwrap_lists_of_one_path(self) -> None:
        """Replace each path cell such as ["a.mp4"] by its one item. Tables for multi-clip models write paths so."""
        chosen = columns.candidates(self._settings.path_column, columns.PATH_COLUMNS)
        path_like = {*chosen, *_RARE_PATH_COLUMNS, *_ID_COLUMNS, "videos", "images"}
        for name in path_like.intersection(self._names).difference(self._caption_columns):
            for row in self._rows:
                if name in row:
                    row[name] = columns.unwrap_single(row[name])

    def _find_caption_columns(self) -> list[str]:
        name = self._document.name
        found = columns.find_columns(self._rows, self._settings.caption_column, columns.CAPTION_COLUMNS, name)
        if found or not self._rows:
            return found
        likely = list(filter(columns.may_hold_captions, self._names))
        is_sure = len(likely) == 1 and columns.surely_holds_captions(likely[0])
        if not likely and {"videoid", "name"} <= set(self._names):  # WebVid keeps its captions in `name`
            likely = ["name"]
            is_sure = True
        if is_sure and self._reader.guesses_captions:
            return likely
        if not likely and self._reader.guesses_captions and not self._settings.needs_captions:
            return []
        perhaps = f" It could be {' or '.join(likely[:8])}." if likely else ""
        raise NoCaptionsError(
            f"{name} has no caption column ({', '.join(columns.CAPTION_COLUMNS)}).{perhaps} "
            "Name it with --caption-column."
        )

    def _guess_notices(self, path_columns: Sequence[str]) -> list[Entry]:
        """Tell the user about each column that was chosen although its name is unusual."""
        messages = []
        captions = self._caption_columns
        if captions and not self._settings.caption_column and captions[0] not in columns.CAPTION_COLUMNS:
            messages.append(f"the captions are taken from '{captions[0]}'. For another column, give --caption-column.")
        known_columns = (*columns.PATH_COLUMNS, *_RARE_PATH_COLUMNS)
        if path_columns and not self._settings.path_column and path_columns[0] not in known_columns:
            messages.append(f"the clips are found by '{path_columns[0]}'. For another column, give --path-column.")
        return [Entry.notice(self._document.name, message) for message in messages]

    def _media_columns(self) -> list[str]:
        names = (name for name in self._names if name not in (*self._caption_columns, *self._control_columns))
        return [name for name in names if any(_is_media(row.get(name)) for row in self._rows[:_ROWS_INSPECTED])]

    def _unread_media_columns(self, path_columns: Sequence[str]) -> list[tuple[str, str]]:
        """List (column, reason) for each media column in which some row names a file that is not read as its clip."""
        if self._settings.input_kind == "prompts":
            return []

        def is_passed_over(name: str) -> bool:
            cells = ((row.get(name), _clip_cell(row, path_columns)) for row in self._rows)
            return any(not columns.is_blank(cell) and cell != used for cell, used in cells)

        why = "a row has one clip, whose first frame is its image. To read this column instead, give --path-column"
        why = why if path_columns else "the rows are read as prompts. To read it, give --path-column"
        return [(name, why) for name in self._media_columns() if list(path_columns) != [name] and is_passed_over(name)]

    def _unused_pictures(self, path_columns: Sequence[str], root: Folder) -> list[Entry]:
        """Make an `Unused` entry for each image that is passed over because its row also has a video."""
        if len(path_columns) < 2:
            return []
        pictures = []
        for row in self._rows:
            first = columns.first_filled(row, path_columns)
            if first is not _clip_cell(row, path_columns) and not isinstance(first, Embedded):
                pictures.append(ListedClip(_path_text(first), ()))
        entries = find_listed_files(root, pictures)
        return [replace(entry, problem=Unused("other_column")) for entry in entries if entry.file]

    def _unpack_embedded(self, path_columns: Sequence[str]) -> dict[str, Any]:
        """Map each embedded file's `_path_text` to (name, file, rejection). Set a cell without bytes to its path."""
        cells = [(row, name) for row in self._rows for name in path_columns if isinstance(row.get(name), Embedded)]
        members = archives.ArchiveMembers()
        if cells and self._settings.input_kind != "prompts":
            members = archives.members(self._document.file, self._reader.cache)
        found = {}
        for row, column in cells:
            cell = row[column]
            file = members.files.get(cell.member)
            why = members.refused.get(cell.member)
            if file or why:
                name = posixpath.basename(redact_url(cell.path).replace("\\", "/")) or posixpath.basename(cell.member)
                found[_path_text(cell)] = storable(f"{self._document.name}/{name}"), file, why and archive_limit(why)
            else:
                row[column] = cell.path
        return found


def _clip_cell(row: dict[str, Any], names: Sequence[str]) -> Any:
    """Return the cell that names the row's clip: the first filled one of `names`, but a video before an image."""
    first = columns.first_filled(row, names)
    if len(names) > 1 and _is_picture(row, first, names):
        for cell in map(row.get, names):
            if _is_media(cell) and not _is_picture(row, cell, names):
                return cell
    return first


def _is_media(cell: Any) -> bool:
    return isinstance(cell, Embedded) or is_media(redact_url(_path_text(cell)))


def _is_picture(row: dict[str, Any], cell: Any, names: Sequence[str]) -> bool:
    if isinstance(cell, Embedded):
        return is_image(cell.path) or any(row.get(name) is cell and "image" in name for name in names)
    return is_image(redact_url(_path_text(cell)))


def _path_text(cell: Any) -> str:
    if isinstance(cell, Embedded):
        return f"\0{cell.member}"  # a stand-in for a path; no real one contains a NUL
    cell = columns.unwrap_single(cell)
    if isinstance(cell, dict):  # how Hugging Face datasets writes a video feature
        cell = cell.get("path") or cell.get("src")
    if isinstance(cell, float) and cell.is_integer():  # pandas makes floats of ids in a column with gaps
        cell = int(cell)
    return "" if columns.is_blank(cell) else str(cell)
