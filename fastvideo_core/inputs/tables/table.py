"""From a table's rows to entries: which columns name the clips, and where those are."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files import archives
from fastvideo_core.files.listing import Folder
from fastvideo_core.files.locations import redact_url
from fastvideo_core.files.rejections import Reason, Rejection
from fastvideo_core.files.text import storable
from fastvideo_core.inputs.entry import IMAGE_SUFFIXES, Entry, InputFile, InputReader, Unused, is_media, suffix_of
from fastvideo_core.inputs.file_lookup import ListedClip, archive_limit, listed_entries, searched_entries
from fastvideo_core.inputs.tables import columns
from fastvideo_core.inputs.tables.columns import KEEP, parse_bool
from fastvideo_core.inputs.tables.curated import AS_WRITTEN, check_curated_footage, curated_digest
from fastvideo_core.inputs.tables.formats import Embedded, read_table
from fastvideo_core.inputs.tables.rows import RowReader, may_matter, with_nested_rows, without_ignored_columns

_MORE_PATH_COLUMNS = (
    "file_path filepath file video_file video_file_name video_name videopath media_path media clip_path clip mp4"
).split()
_ID_COLUMNS = "videoid video_id clip_id clipid vid id key name".split()
_MAY_HOLD_MEDIA = re.compile(r"video|image|img|path|file|frame|mask|control|pose|depth|clip|url|jpg|png|ref|thumb")
_LOOKED_AT = 100


class NoCaptionsError(RequestError):
    """A table has rows, but no column of captions."""


def table_entries(document: InputFile, reader: InputReader) -> list[Entry]:
    """Read a table of clips and captions; without a path column, of prompts."""
    table, root, first = InputTable(document, reader), reader.media_root(document.folder), None
    for names in table.ways_to_paths():
        entries = table.entries(names, root)
        if any(entry.file and not entry.is_unused for entry in entries):
            return entries
        first = first or (entries if names[0] not in _ID_COLUMNS else None)
    return first or table.prompts()


class InputTable:
    """A table's rows, and which of its columns hold the captions and the paths."""

    def __init__(self, document: InputFile, reader: InputReader) -> None:
        self._document, self._reader, settings = document, reader, reader.settings
        known = columns.candidates(settings.path_column, columns.PATH_COLUMNS)
        captions = columns.candidates(settings.caption_column, columns.CAPTION_COLUMNS)
        known += tuple(dict.fromkeys([*captions, captions[0].partition(".")[0]]))

        def is_wanted(name: str, holds_arrays: bool) -> bool:
            may_be_media = name in (*_ID_COLUMNS, *_MORE_PATH_COLUMNS) or _MAY_HOLD_MEDIA.search(name)
            is_likely = (may_be_media and settings.input_kind != "prompts") or columns.may_hold_captions(name)
            return bool(is_likely and not holds_arrays) or may_matter(name, settings)

        also = [*_MORE_PATH_COLUMNS, "videoid", "video_id"]
        rows = with_nested_rows(read_table(document, reader, known, is_wanted, also), settings)
        self._rows = without_ignored_columns(rows, settings)
        self._names = list(dict.fromkeys(name for row in self._rows for name in row))
        self._captions = self._caption_columns()
        self._unwrap_lists_of_one_path()

    def ways_to_paths(self) -> Iterator[list[str]]:
        """Yield the columns that may name the clips. Unusual ones are tried only for rows that need clips."""
        settings = self._reader.settings
        usual = columns.present(self._rows, settings.path_column, columns.PATH_COLUMNS, self._document.name)
        more = [name for name in _MORE_PATH_COLUMNS if name in self._names and not settings.path_column]
        if not usual and not settings.path_column and {"videos", "images"} <= set(self._names):
            usual = ["videos", "images"]  # each row fills one of them
        if usual:
            yield usual + more
        if settings.input_kind == "clips" and not settings.path_column:
            yield from ([name] for name in more)
            ids = [name for name in _ID_COLUMNS if name in self._names and name not in self._captions]
            if not usual and not more:
                yield from ([name] for name in ids)
                holding = [name for name in self._media_columns() if not (ids and "url" in name)]
                yield from [holding] * (len(holding) == 1)

    def listed(self, path_columns: Sequence[str]) -> tuple[list[ListedClip], list[Entry]]:
        """Return the rows' clips, and notices about the columns."""
        rows = self._row_reader(path_columns)
        listed = list[ListedClip]()
        for row in self._rows:
            cell = _cell(row, path_columns)
            if isinstance(paths := columns.structured(cell), list) and len(paths) > 1:
                listed += (_with_several_paths(each, len(paths)) for each in rows.listed(_path(paths[0]), row))
            else:
                listed += rows.listed(_path(cell), row)
        return listed, rows.notices(self._other_media(path_columns)) + self._guesses(path_columns)

    def entries(self, path_columns: Sequence[str], root: Folder, *, search: bool = True) -> list[Entry]:
        embedded = self._embedded(path_columns)
        listed, notices = self.listed(path_columns)
        inside = [each for each in listed if each.path in embedded]
        outside = [each for each in listed if each.path not in embedded]
        entries = searched_entries(root, outside, self._reader, deeply=search) if outside else []
        self._check_curated_footage(path_columns, outside, entries)
        for path, captions, details, problem in inside:
            name, file, refusal = embedded[path]
            entries.append(Entry(name, captions, file, problem or refusal, details))
        return entries + self._passed_over(path_columns, root) + notices

    def prompts(self) -> list[Entry]:
        rows, name = self._row_reader(()), storable(self._document.name)
        entries = [
            Entry(name, each.captions, None, each.problem, each.details)
            for row in self._rows
            for each in rows.listed("", row)
        ]
        return entries + rows.notices(self._other_media(())) + self._guesses(())

    def _check_curated_footage(
        self, path_columns: Sequence[str], listed: Sequence[ListedClip], entries: Sequence[Entry]
    ) -> None:
        """`entries` begins with one entry for each of `listed`."""
        if AS_WRITTEN not in self._names or self._reader.settings.input_kind == "prompts":
            return
        by_path = {each.path: entry for each, entry in zip(listed, entries, strict=False)}
        kept = []
        for row in self._rows:
            entry = by_path.get(_path(_cell(row, path_columns)))
            digest = curated_digest(row)
            if entry and entry.file and digest and parse_bool(row.get(KEEP)) is not False:
                kept.append((entry.file, entry.file_name, digest))
        check_curated_footage(self._document.name, kept, self._reader.cache)

    def _unwrap_lists_of_one_path(self) -> None:
        """Tables for models that take several clips write every path in a list, and an empty list for none."""
        chosen = columns.candidates(self._reader.settings.path_column, columns.PATH_COLUMNS)
        of_paths = {*chosen, *_MORE_PATH_COLUMNS, *_ID_COLUMNS, "videos", "images"}
        for name in of_paths.intersection(self._names).difference(self._captions):
            for row in self._rows:
                if name in row:
                    row[name] = columns.single(row[name])

    def _row_reader(self, paths: Sequence[str]) -> RowReader:
        return RowReader(
            self._rows, self._document.name, self._reader.settings, self._captions, paths, has_clips=bool(paths)
        )

    def _caption_columns(self) -> list[str]:
        name, chosen = self._document.name, self._reader.settings.caption_column
        if (found := columns.present(self._rows, chosen, columns.CAPTION_COLUMNS, name)) or not self._rows:
            return found
        likely = list(filter(columns.may_hold_captions, self._names))
        is_sure = len(likely) == 1 and columns.surely_holds_captions(likely[0])
        if not likely and {"videoid", "name"} <= set(self._names):  # WebVid's
            likely = ["name"]
            is_sure = True
        if is_sure and self._reader.guesses_captions:
            return likely
        if not likely and self._reader.guesses_captions and not self._reader.settings.needs_captions:
            return []
        perhaps = f" It could be {' or '.join(likely[:8])}." if likely else ""
        raise NoCaptionsError(
            f"{name} has no caption column ({', '.join(columns.CAPTION_COLUMNS)}).{perhaps} "
            "Name it with --caption-column."
        )

    def _guesses(self, paths: Sequence[str]) -> list[Entry]:
        settings, said = self._reader.settings, []
        if self._captions and not settings.caption_column and self._captions[0] not in columns.CAPTION_COLUMNS:
            said.append(
                f"the captions are taken from '{self._captions[0]}'. For another column, give --caption-column."
            )
        if paths and not settings.path_column and paths[0] not in (*columns.PATH_COLUMNS, *_MORE_PATH_COLUMNS):
            said.append(f"the clips are found by '{paths[0]}'. For another column, give --path-column.")
        return [Entry.notice(self._document.name, each) for each in said]

    def _media_columns(self) -> list[str]:
        def holds_media(name: str) -> bool:
            cells = (cell for row in self._rows[:_LOOKED_AT] if not columns.is_blank(cell := row.get(name)))
            return any(isinstance(cell, Embedded) or _is_media(cell) for cell in cells)

        return [name for name in self._names if name not in self._captions and holds_media(name)]

    def _other_media(self, paths: Sequence[str]) -> list[tuple[str, str]]:
        """Name the columns of media in which some row has another file than the one that is read."""
        if self._reader.settings.input_kind == "prompts":
            return []

        def is_passed_over(name: str) -> bool:
            cells = ((row.get(name), _cell(row, paths)) for row in self._rows)
            return any(not columns.is_blank(cell) and cell != used for cell, used in cells)

        why = "a row has one clip, whose first frame is its image. To read this column instead, give --path-column"
        why = why if paths else "the rows are read as prompts. To read it, give --path-column"
        return [(name, why) for name in self._media_columns() if list(paths) != [name] and is_passed_over(name)]

    def _passed_over(self, paths: Sequence[str], root: Folder) -> list[Entry]:
        """Account for the pictures that lost to a video in their row."""
        if len(paths) < 2:
            return []
        cells = ((columns.first_filled(row, paths), _cell(row, paths)) for row in self._rows)
        lost = [
            ListedClip(_path(first), ())
            for first, used in cells
            if first is not used and not isinstance(first, Embedded)
        ]
        return [replace(each, problem=Unused("other_column")) for each in listed_entries(root, lost) if each.file]

    def _embedded(self, paths: Sequence[str]) -> dict[str, Any]:
        """Unpack the files in these columns. A cell without bytes is left with its path."""
        cells = [
            (row, name, cell) for row in self._rows for name in paths if isinstance(cell := row.get(name), Embedded)
        ]
        if not cells:
            return {}
        is_unpacked = self._reader.settings.input_kind != "prompts"
        members = (
            archives.members(self._document.file, self._reader.cache) if is_unpacked else archives.ArchiveMembers()
        )
        found = {}
        for row, column, cell in cells:
            file, why = members.files.get(cell.member), members.refused.get(cell.member)
            if file or why:
                name = posixpath.basename(redact_url(cell.path).replace("\\", "/")) or posixpath.basename(cell.member)
                found[_path(cell)] = (
                    storable(f"{self._document.name}/{name}"),
                    file,
                    why and archive_limit(why),
                )
            else:
                row[column] = cell.path
        return found


def _cell(row: dict[str, Any], names: Sequence[str]) -> Any:
    """Return the first cell that is filled; but a video outranks a picture, which is then its first frame."""
    first = columns.first_filled(row, names)
    if len(names) > 1 and _is_picture(row, first, names):
        others = (cell for name in names if not columns.is_blank(cell := row.get(name)))
        return next(
            (
                cell
                for cell in others
                if not _is_picture(row, cell, names) and (isinstance(cell, Embedded) or _is_media(cell))
            ),
            first,
        )
    return first


def _with_several_paths(listed: ListedClip, count: int) -> ListedClip:
    detail = (
        f"Its row lists {count} files, and a sample has one clip. Give each clip a row of its own. If they are the "
        "frames of one video, name their folder instead."
    )
    return listed._replace(problem=listed.problem or Rejection(Reason.AMBIGUOUS, detail))


def _is_media(cell: Any) -> bool:
    return is_media(redact_url(_path(cell)))


def _is_picture(row: dict[str, Any], cell: Any, names: Sequence[str]) -> bool:
    if isinstance(cell, Embedded):
        return suffix_of(cell.path) in IMAGE_SUFFIXES or any(
            row.get(name) is cell and "image" in name for name in names
        )
    return suffix_of(redact_url(_path(cell))) in IMAGE_SUFFIXES


def _path(cell: Any) -> str:
    if isinstance(cell, Embedded):
        return f"\0{cell.member}"  # which no file is named
    cell = columns.single(cell)
    if isinstance(cell, dict):  # how Hugging Face datasets writes a video feature
        cell = cell.get("path") or cell.get("src")
    if isinstance(cell, float) and cell.is_integer():  # pandas makes floats of ids in a column with gaps
        cell = int(cell)
    return "" if columns.is_blank(cell) else str(cell)
