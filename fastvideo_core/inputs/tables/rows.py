"""What a table's row says of its clip beside the path: captions, ranges, a crop, a split and the kept columns.

A column that asks for something that fvflow does not do is refused, since ignoring it would train on the wrong thing.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import redact_url
from fastvideo_core.files.rejections import Reason, Rejection
from fastvideo_core.files.text import storable
from fastvideo_core.inputs.entry import ClipDetails, Entry, Span, Unused, is_media
from fastvideo_core.inputs.file_lookup import ListedClip
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.inputs.tables import columns, crops, ranges
from fastvideo_core.inputs.tables.columns import KEEP, column_key, is_kept, parse_bool, unescape_cell
from fastvideo_core.inputs.tables.crops import CropColumns, may_name_a_crop
from fastvideo_core.inputs.tables.curated import caption_fault
from fastvideo_core.inputs.tables.formats import Embedded, TableRow
from fastvideo_core.inputs.tables.splits import (
    SPLIT_COLUMNS,
    VAGUE_SPLIT_COLUMNS,
    flag_columns,
    may_name_a_split,
    split_by_flags,
    split_in,
)

NEGATIVE_PROMPT = "negative_prompt"

_REPEATS = ("num_repeats", "n_repeats", "repeats", "repeat")
_WEIGHTS = ("weight", "loss_weight", "sample_weight", "sampling_weight", "loss_multiplier")
_CAPTION_ADDITIONS = ("trigger", "trigger_word", "id_token", "caption_prefix", "caption_suffix")
_CHANGES = ("flip", "hflip", "flip_aug", "reverse", "is_reg")
_INCLUDING = ("enabled", "include", "included", "use", "selected", "approved", "accepted")
_EXCLUDING = ("disabled", "exclude", "excluded", "skip", "drop", "ignore", "delete", "reject", "rejected")
_UNCLEAR_SPLITS = ("train", "test", "val", "valid", "is_valid", "validation", "eval")
_REFUSED_NAMES = frozenset(
    (*_REPEATS, *_WEIGHTS, *_CAPTION_ADDITIONS, *_CHANGES, *_INCLUDING, *_EXCLUDING, *_UNCLEAR_SPLITS)
)
_CONDITION = re.compile(r"(^|_)(control|controlnet|condition|conditioning|mask|masks|vace|reference)(_|$)")

_TIME = re.compile(r"\d[\d:;.,hmsf]*+")
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d++[/.]\d++[/.]\d|\d{8}")  # the last is also a Unix time


def may_matter(column: str, settings: SourceSettings) -> bool:
    """Say whether a column is worth reading, beside those of paths and captions."""
    is_asked = settings.keeps_all or column in (KEEP, *map(column_key, settings.keep_columns))
    names_a_part = ranges.may_name_a_range(column) or may_name_a_crop(column)
    return is_asked or names_a_part or may_name_a_split(column) or may_be_unsupported(column)


def without_ignored_columns(rows: list[TableRow], settings: SourceSettings) -> list[TableRow]:
    ignored = {column_key(name) for name in settings.ignore_columns} - {"all"}
    if not ignored:
        return rows
    return [{name: cell for name, cell in row.items() if name not in ignored} for row in rows]


def with_nested_rows(rows: list[TableRow], settings: SourceSettings) -> list[TableRow]:
    """Make a row of each object in a list such as "segments": [{"start", "caption"}], if rows have no caption."""
    wanted = {each.partition(".")[0] for each in columns.candidates(settings.caption_column, columns.CAPTION_COLUMNS)}
    if not rows or any(wanted.intersection(row) for row in rows[:100]):
        return rows
    flat = list[TableRow]()
    for row in rows:
        lists = (name for name, cell in row.items() if isinstance(cell, list) and cell and isinstance(cell[0], dict))
        name = next((name for name in lists if wanted.intersection(map(column_key, row[name][0]))), None)
        outer = {key: cell for key, cell in row.items() if key != name}
        inner = [each for each in row[name] if isinstance(each, dict)] if name else [{}]
        flat += (outer | {column_key(key): cell for key, cell in each.items()} for each in inner)
    return flat


class RowReader:
    """Reads the rows of one table, once it has seen which columns hold what."""

    def __init__(
        self,
        rows: Sequence[TableRow],
        table: str,
        settings: SourceSettings,
        captions: Sequence[str],
        paths: Collection[str] = (),
        *,
        has_clips: bool = True,
    ) -> None:
        self._rows, self._table, self._settings, self._captions = rows, table, settings, captions
        self._names = names = list(dict.fromkeys(name for row in rows for name in row if name not in paths))
        self._has_clips = has_clips = has_clips and settings.input_kind != "prompts"
        self._ranges = self._crops = None
        if has_clips and settings.ranges != "ignore":
            self._ranges = ranges.RangeColumns.of(names, rows, settings.ranges)
        if has_clips and settings.crops != "ignore":
            self._crops = CropColumns.of(names, rows, settings.crops)
        named = (name for name in SPLIT_COLUMNS if name in names)
        self._split = next((name for name in named if any(split_in(str(row.get(name))) for row in rows)), None)
        asked = (
            [name for name in names if name and name not in captions]
            if settings.keeps_all
            else map(column_key, settings.keep_columns)
        )
        self._kept = [name for name in asked if any(name in row for row in rows)]
        self._has_keep = KEEP in names and any(parse_bool(row.get(KEEP)) is not None for row in rows)
        self._split_flags = flag_columns(names)
        has_splits = self._split or self._split_flags
        self._is_plain = not (self._ranges or self._crops or has_splits or self._kept or self._has_keep)
        if "all" not in settings.ignore_columns:
            self._refuse_unsupported_columns()

    def listed(self, path: str, row: TableRow) -> list[ListedClip]:
        """Return the row's clip, or one for each of its ranges."""
        cell = columns.first_filled(row, self._captions)
        cell = unescape_cell(cell) if self._has_keep and isinstance(cell, str) else cell
        captions = columns.captions_in(cell, self._table)
        if self._is_plain:
            return [ListedClip(path, captions)]
        if self._has_keep and not is_kept(row.get(KEEP), self._table):
            return [ListedClip(path, captions, problem=Unused("not_kept"))]
        if fault := caption_fault(row, cell):
            return [ListedClip(path, captions, problem=fault)]
        split = split_in(str(row.get(self._split))) if self._split else None
        split = split or split_by_flags(row, self._split_flags)
        kept = {name: row.get(name) for name in self._kept}
        try:
            crop = self._crops.crop(row) if self._crops else None
        except ValueError as error:
            problem = Rejection(Reason.BAD_CROP, storable(f"In {self._table}, {error}. Mend the row."))
            return [ListedClip(path, captions, ClipDetails(split=split), problem)]
        try:
            spans: Sequence[Span | None] = (self._ranges and self._ranges.spans(row)) or [None]
            each_ones = self._captions_of(spans, cell, captions)
        except ValueError as error:
            problem = Rejection(Reason.BAD_RANGE, storable(f"In {self._table}, {error}. Mend the row."))
            return [ListedClip(path, captions, ClipDetails(split=split), problem)]
        return [
            ListedClip(path, own, ClipDetails(span, crop, split, _share_of(kept, at, len(spans)) or None))
            for at, (span, own) in enumerate(zip(spans, each_ones, strict=True))
        ]

    def notices(self, others: Collection[tuple[str, str]]) -> list[Entry]:
        """Report each column that looks as if it changed the meaning, and is not used. `others` are more, with why."""
        settings, found = self._settings, list(others)
        used = {
            *self._captions,
            self._split,
            *self._split_flags,
            *(self._ranges.names if self._ranges else ()),
            *(self._crops.names if self._crops else ()),
        }
        for name in self._names:
            if (
                name in used
                or not may_matter(name, settings)
                or all(columns.is_blank(row.get(name)) for row in self._rows)
            ):
                continue
            if self._has_clips and settings.ranges != "ignore" and ranges.is_worth_reporting(name):
                taken = self._ranges and f"the ranges are taken from {' and '.join(self._ranges.names)}"
                found.append((name, taken or "it holds no range in a known form, so whole videos are read"))
            elif self._has_clips and settings.crops != "ignore" and may_name_a_crop(name):
                found.append(
                    (name, "it is no crop in a known form. For four numbers in `crop`, give their order with --crops")
                )
            elif may_name_a_split(name) and name not in VAGUE_SPLIT_COLUMNS:
                found.append((name, "only a column `split` with train, validation or test holds rows out"))
        return [Entry.notice(self._table, f"the column '{name}' is not used: {why}.") for name, why in found]

    def _refuse_unsupported_columns(self) -> None:
        """A column that --keep-columns names is one that the user wants stored, and no more."""
        settings = self._settings
        accounted_for = {*self._captions, *map(column_key, settings.keep_columns)}
        for name in self._names:
            if name not in accounted_for and (why := self._why_unsupported(name)):
                raise RequestError(
                    storable(
                        f"The column '{name}' of {self._table} {why}. "
                        f"To read the table without it, give --ignore-columns {name}."
                    )
                )

    def _why_unsupported(self, name: str) -> str | None:
        lacks_ranges = self._has_clips and not self._ranges and self._settings.ranges != "ignore"
        lacks_crops = self._has_clips and not self._crops and self._settings.crops != "ignore"

        def cells() -> list[Any]:
            return [row[name] for row in self._rows if not columns.is_blank(row.get(name))]

        if name == NEGATIVE_PROMPT:
            makes_rollouts = self._settings.input_kind == "either"
            if makes_rollouts and cells():
                return "gives rows their own negative prompts, and all rollouts share the one of --negative-prompt"
            return None
        if lacks_ranges and ranges.may_name_a_range(name):
            return why_no_range(name, cells(), self._names)
        if lacks_crops and may_name_a_crop(name):
            return why_no_crop(name, cells())
        if may_be_unsupported(name):
            return why_unsupported(name, cells(), has_clips=self._has_clips)
        return None

    def _captions_of(self, spans: Sequence[Span | None], cell: Any, captions: tuple[str, ...]) -> list[tuple[str, ...]]:
        """Pair several ranges with as many captions, in order. One caption serves them all."""
        if len(spans) == 1 or not isinstance(listed := columns.structured(cell), list) or len(listed) < 2:
            return [captions] * len(spans)
        if len(listed) != len(spans):
            raise ValueError(f"the row has {len(spans)} ranges and {len(listed)} captions")
        return [columns.captions_in(each, self._table) for each in listed]


def _share_of(kept: Mapping[str, Any], at: int, count: int) -> Mapping[str, Any]:
    """Give one of a row's ranges its own item of each list that has one for every range."""
    if count == 1:
        return kept
    lists = {name: columns.structured(cell) for name, cell in kept.items()}
    return {
        name: each[at] if isinstance(each, list) and len(each) == count else kept[name] for name, each in lists.items()
    }


def may_be_unsupported(column: str) -> bool:
    return column in _REFUSED_NAMES or column == NEGATIVE_PROMPT or bool(_CONDITION.search(column))


def why_unsupported(column: str, cells: Collection[Any], *, has_clips: bool) -> str | None:
    """Say what the column asks for and what to do instead. `cells` are its cells that are not blank."""
    truths = {parse_bool(cell) for cell in cells} if column in _REFUSED_NAMES else set()
    if column in _REPEATS and not all(map(_is_one, cells)):
        return "asks for repeats of single clips. To repeat all alike, give --num-repeats"
    if column in _WEIGHTS and not all(map(_is_one, cells)):
        return "gives samples different weights, and all weigh the same here"
    if column in _CAPTION_ADDITIONS and truths - {True, False}:
        return "adds to the captions. Write that into the captions, or give --trigger-word"
    if has_clips and column in _CHANGES and True in truths:
        return "asks for clips to be changed or treated apart, and every clip is trained on as it is"
    if (column in _INCLUDING and False in truths) or (column in _EXCLUDING and True in truths):
        return "leaves rows out. For that, write false in a column named 'keep'"
    if column in _UNCLEAR_SPLITS and truths == {True, False}:
        return "may hold rows out. For that, write train, validation or test in a column named 'split'"
    if has_clips and _CONDITION.search(column) and any(map(_names_media, cells)):
        return "names control videos, masks or references, and a row is trained on its one clip alone"
    return None


def why_no_range(column: str, cells: Collection[Any], other_columns: Collection[str]) -> str | None:
    """The same for a table in which no ranges were found, though this column seems to hold them."""
    role = ranges.role_of(column)
    has_partner = "start" in column and column.replace("start", "end") in other_columns
    if role not in ("start", "end", "pair") and not has_partner:
        return None
    times_in_a_cell = 2 if role == "pair" else 1
    if any(len(list(_times_in(cell))) == times_in_a_cell for cell in cells):
        return (
            "seems to name parts of videos, in a form that is not known. Write seconds, or times such as 1:02.5, "
            "in columns named 'start' and 'end'"
        )
    return None


def why_no_crop(column: str, cells: Collection[Any]) -> str | None:
    """The same for a table in which no crops were found, though this column seems to hold them."""
    if any(len(re.findall(r"\d[\d.]*", str(cell))) == crops.numbers_in_a_cell(column) for cell in cells):
        return (
            "seems to name crops, in a form that is not known. Write them in pixels, as WIDTHxHEIGHT+X+Y in a column "
            "named 'crop'; or give the order of its four numbers with --crops"
        )
    return None


def _is_one(cell: Any) -> bool:
    return bool(re.fullmatch(r"1([.,]0*)?", str(columns.single(cell)).strip()))


def _names_media(cell: Any) -> bool:
    cell = columns.structured(cell)
    if isinstance(cell, Embedded):
        return True
    if isinstance(cell, dict):
        return any(map(_names_media, cell.values()))
    if isinstance(cell, list):
        return any(map(_names_media, cell))
    return isinstance(cell, str) and is_media(redact_url(cell.strip()))


def _times_in(cell: Any) -> Iterator[str]:
    """Yield what looks like times in a cell that is neither a date nor prose."""
    text = str(cell)[:200]
    is_prose = any(character.isalpha() for character in _TIME.sub("", text).replace("to", ""))
    if not is_prose and not _DATE.search(text):
        yield from _TIME.findall(text)
