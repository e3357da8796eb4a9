"""Reads what a table row says about its clip apart from the path: captions, ranges, a crop, a split and kept columns.

A column that asks for something that fvflow does not do is refused, since ignoring it would train on the wrong thing.
In a table that `fvflow curate` wrote, the captions are also checked for damage.
"""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import redact_url
from fastvideo_core.files.rejections import Reason, Rejection
from fastvideo_core.files.text import storable
from fastvideo_core.inputs.captions.replies import REASONING_END, caption_or_none
from fastvideo_core.inputs.entry import ClipDetails, Entry, Span, Unused, is_media
from fastvideo_core.inputs.file_lookup import ListedClip
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.inputs.tables import columns, regions, splits
from fastvideo_core.inputs.tables.columns import KEEP, column_key, is_kept, parse_bool, unescape_cell
from fastvideo_core.inputs.tables.formats import Embedded, TableRow
from fastvideo_core.keys import key_of

NEGATIVE_PROMPT = "negative_prompt"

# Names of columns that ask for something fvflow does not do. `_why_refused` says for which cells each is refused.
_REPEATS = ("num_repeats", "n_repeats", "repeats", "repeat")
_WEIGHTS = ("weight", "loss_weight", "sample_weight", "sampling_weight", "loss_multiplier")
_CAPTION_ADDITIONS = ("trigger", "trigger_word", "id_token", "caption_prefix", "caption_suffix")
_AUGMENTATIONS = ("flip", "hflip", "flip_aug", "reverse", "is_reg")
_INCLUDING = ("enabled", "include", "included", "use", "selected", "approved", "accepted")
_EXCLUDING = ("disabled", "exclude", "excluded", "skip", "drop", "ignore", "delete", "reject", "rejected")
_UNCLEAR_SPLITS = ("train", "test", "val", "valid", "is_valid", "validation", "eval")
_REFUSED_NAMES = frozenset(
    (*_REPEATS, *_WEIGHTS, *_CAPTION_ADDITIONS, *_AUGMENTATIONS, *_INCLUDING, *_EXCLUDING, *_UNCLEAR_SPLITS)
)
_SOUND_FILES = ("audio", "audio_path", "audio_file")  # columns that get a notice, since they are not read
_CONTROL_COLUMN = re.compile(r"(^|_)(control|controlnet|condition|conditioning|masks?|vace|reference|ref_media)(_|$)")

_SECOND_FILE_COLUMN = re.compile(r"(control|masks?|reference)_(video|image|path|dir|folder)(_path)?")
_TIME = re.compile(r"\d[\d:;.,hmsf]*+")
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d++[/.]\d++[/.]\d|\d{8}")  # eight digits match 20240131 and a Unix time

AS_WRITTEN = "as_written"  # the column in which `curate` records the video's digest and checksums of the row
CURATE_AGAIN = "Repeat the `fvflow curate` command that wrote the table."


def may_matter(column: str, settings: SourceSettings) -> bool:
    """Tell whether a column that holds neither paths nor captions is worth reading."""
    is_kept_column = settings.keeps_all or column in (KEEP, *map(column_key, settings.keep_columns))
    names_a_region = regions.may_name_a_range(column) or regions.may_name_a_crop(column)
    may_be_refused = column in _REFUSED_NAMES or column == NEGATIVE_PROMPT or bool(_CONTROL_COLUMN.search(column))
    return is_kept_column or names_a_region or may_be_refused or splits.may_name_a_split(column)


def find_control_columns(rows: Sequence[TableRow], settings: SourceSettings) -> list[str]:
    """List the columns that name each clip's control. A column of --keep-columns is only stored."""
    if not settings.reads_controls:
        return []
    otherwise_used = {column_key(name) for name in (*settings.keep_columns, settings.path_column or "")}
    present = {name for row in rows for name in row}.intersection(columns.CONTROL_COLUMNS) - otherwise_used
    return [name for name in sorted(present) if any(_names_control(name, row.get(name)) for row in rows)]


def _names_control(column: str, cell: Any) -> bool:
    """A column such as `reference` may hold anything. One such as `reference_video` may name a folder of frames."""
    is_local_path = isinstance(cell, str) and "/" in cell and "://" not in cell and cell.lower() != "n/a"
    return _names_media(cell) or (is_local_path and column not in ("reference", "control"))


def rows_to_read(rows: list[TableRow], settings: SourceSettings) -> list[TableRow]:
    """Flatten nested rows, if no outer row has a caption column, and drop the columns of --ignore-columns."""
    wanted = {name.partition(".")[0] for name in columns.candidates(settings.caption_column, columns.CAPTION_COLUMNS)}
    if not any(wanted.intersection(row) for row in rows[:100]):
        rows = [flat for row in rows for flat in _flatten(row, wanted)]
    ignored = {column_key(name) for name in settings.ignore_columns} - {"all"}
    return [{name: cell for name, cell in row.items() if name not in ignored} for row in rows] if ignored else rows


def _flatten(row: TableRow, wanted: set[str]) -> list[TableRow]:
    """Make a row, with the outer fields, of each object in a list such as "segments": [{"caption": "..."}]."""
    lists = (name for name, cell in row.items() if isinstance(cell, list) and cell and isinstance(cell[0], dict))
    name = next((name for name in lists if wanted.intersection(map(column_key, row[name][0]))), None)
    outer = {key: cell for key, cell in row.items() if key != name}
    inner = [item for item in row[name] if isinstance(item, dict)] if name else [{}]
    return [outer | columns.by_column_key(item) for item in inner]


class RowReader:
    """Works out which columns of a table hold what, and then turns each row into its listed clips."""

    def __init__(
        self,
        rows: Sequence[TableRow],
        table: str,
        settings: SourceSettings,
        caption_columns: Sequence[str],
        path_columns: Collection[str] = (),
        *,
        has_clips: bool = True,
        control_columns: Collection[str] = (),
    ) -> None:
        self._rows = rows
        self._table = table
        self._settings = settings
        self._caption_columns = caption_columns
        file_columns = {*path_columns, *control_columns}  # the caller reads these
        self._names = names = list(dict.fromkeys(name for row in rows for name in row if name not in file_columns))
        self._has_clips = has_clips and settings.input_kind != "prompts"
        self._reads_ranges = self._has_clips and settings.ranges != "ignore"
        self._reads_crops = self._has_clips and settings.crops != "ignore"
        self._ranges = regions.RangeColumns.of(names, rows, settings.ranges) if self._reads_ranges else None
        self._crops = regions.CropColumns.of(names, rows, settings.crops) if self._reads_crops else None
        self._splits = splits.SplitColumns.of(names, rows)
        if settings.keeps_all:
            requested = [name for name in names if name and name not in caption_columns]
        else:
            requested = [column_key(name) for name in settings.keep_columns]
        self._kept_columns = [name for name in requested if any(name in row for row in rows)]
        # A `keep` column also suggests a table from `curate`, whose captions are escaped for spreadsheets.
        self._has_keep = KEEP in names and any(parse_bool(row.get(KEEP)) is not None for row in rows)
        self._has_details = bool(self._ranges or self._crops or self._splits or self._kept_columns or self._has_keep)
        if "all" not in settings.ignore_columns:
            accepted = {*caption_columns, *map(column_key, settings.keep_columns)}  # a kept column is only stored
            for name in names:
                if name not in accepted and (why := self._why_unsupported(name)):
                    remedy = f"To read the table without it, give --ignore-columns {name}."
                    raise RequestError(storable(f"The column '{name}' of {table} {why}. {remedy}"))

    def list_clips(self, path: str, row: TableRow) -> list[ListedClip]:
        """Return the row's clip, or one clip for each of its ranges."""
        cell = columns.first_filled(row, self._caption_columns)
        cell = unescape_cell(cell) if self._has_keep and isinstance(cell, str) else cell
        captions = columns.captions_in(cell, self._table)
        if not self._has_details:
            return [ListedClip(path, captions)]
        if self._has_keep and not is_kept(row.get(KEEP), self._table):
            return [ListedClip(path, captions, problem=Unused("not_kept", is_reported=_was_written_as_dropped(row)))]
        if problem := _curated_caption_problem(row, cell):
            return [ListedClip(path, captions, problem=problem)]
        split = self._splits.split(row) if self._splits else None
        reason_on_error = Reason.BAD_CROP  # until the crop has been parsed
        try:
            crop = self._crops.crop(row) if self._crops else None
            reason_on_error = Reason.BAD_RANGE
            spans: Sequence[Span | None] = (self._ranges and self._ranges.spans(row)) or [None]
            captions_per_range = self._captions_per_range(len(spans), cell, captions)
        except ValueError as error:
            problem = Rejection(reason_on_error, storable(f"In {self._table}, {error}. Fix the row."))
            return [ListedClip(path, captions, ClipDetails(split=split), problem)]
        clips = []
        for index, span in enumerate(spans):
            kept = {name: _cell_for_range(row.get(name), index, len(spans)) for name in self._kept_columns}
            clips.append(ListedClip(path, captions_per_range[index], ClipDetails(span, crop, split, kept or None)))
        return clips

    def notices(self, also_unused: Collection[tuple[str, str]]) -> list[Entry]:
        """Warn about each unused column that seems to matter. `also_unused` adds (column, reason) pairs to report."""
        used = set(self._caption_columns)
        for group in (self._splits, self._ranges, self._crops):
            if group:
                used.update(group.names)
        unused = list(also_unused)
        for name in self._names:
            if name in used or not (may_matter(name, self._settings) or name in _SOUND_FILES):
                continue
            if all(columns.is_blank(row.get(name)) for row in self._rows):
                continue
            # A length by itself only describes the video.
            if self._reads_ranges and regions.may_name_a_range(name) and regions.role_of(name) != "length":
                why = self._ranges and f"the ranges are taken from {' and '.join(self._ranges.names)}"
                unused.append((name, why or "it holds no range in a known form, so whole videos are read"))
            elif self._reads_crops and regions.may_name_a_crop(name):
                why = "it is no crop in a known form. For four numbers in `crop`, give their order with --crops"
                unused.append((name, why))
            elif self._has_clips and name in _SOUND_FILES:
                unused.append((name, "sound is read only from a clip's own track"))
            elif self._has_clips and _SECOND_FILE_COLUMN.fullmatch(name) and name not in self._kept_columns:
                why = "masks are read from --mask-path, and a control's path needs a suffix or a /, as in depth/a"
                unused.append((name, why))
            elif splits.may_name_a_split(name) and name not in splits.VAGUE_SPLIT_COLUMNS:
                unused.append((name, "only a column `split` with train, validation or test holds rows out"))
        return [Entry.notice(self._table, f"the column '{name}' is not used: {why}.") for name, why in unused]

    def _why_unsupported(self, name: str) -> str | None:
        if name == NEGATIVE_PROMPT:
            makes_rollouts = self._settings.input_kind == "either"  # only --preprocess-task ode_trajectory
            if makes_rollouts and self._filled_cells(name):
                return "gives rows their own negative prompts, and all rollouts share the one of --negative-prompt"
        elif self._reads_ranges and not self._ranges and regions.may_name_a_range(name):
            return _why_range_is_unreadable(name, self._filled_cells(name), self._names)
        elif self._reads_crops and not self._crops and regions.may_name_a_crop(name):
            count = regions.crop_numbers_per_cell(name)
            if any(len(re.findall(r"\d[\d.]*", str(cell))) == count for cell in self._filled_cells(name)):
                return (
                    "seems to name crops, in a form that is not known. Write them in pixels, as WIDTHxHEIGHT+X+Y in a "
                    "column named 'crop'; or give the order of its four numbers with --crops"
                )
        elif name in _REFUSED_NAMES or _CONTROL_COLUMN.search(name):
            return _why_refused(name, self._filled_cells(name), has_clips=self._has_clips)
        return None

    def _filled_cells(self, name: str) -> list[Any]:
        return [row[name] for row in self._rows if not columns.is_blank(row.get(name))]

    def _captions_per_range(self, count: int, cell: Any, captions: tuple[str, ...]) -> list[tuple[str, ...]]:
        """Pair `count` ranges with as many captions, in order. A single caption serves every range."""
        items = columns.parse_cell(cell) if count > 1 else None
        if not isinstance(items, list) or len(items) < 2:
            return [captions] * count
        if len(items) != count:
            raise ValueError(f"the row has {count} ranges and {len(items)} captions")
        return [columns.captions_in(item, self._table) for item in items]


def _cell_for_range(cell: Any, index: int, count: int) -> Any:
    """Return a --keep-columns cell for range `index` of `count`. A list with one item per range is indexed."""
    items = columns.parse_cell(cell) if count > 1 else None
    return items[index] if isinstance(items, list) and len(items) == count else cell


def _why_refused(column: str, cells: Collection[Any], *, has_clips: bool) -> str | None:
    """Say what the column asks for and what to do instead. `cells` are its cells that are not blank."""
    booleans = {parse_bool(cell) for cell in cells} if column in _REFUSED_NAMES else set()
    if column in _REPEATS and not all(map(_is_one, cells)):
        return "asks for repeats of single clips. To repeat all alike, give --num-repeats"
    if column in _WEIGHTS and not all(map(_is_one, cells)):
        return "gives samples different weights, and all weigh the same here"
    if column in _CAPTION_ADDITIONS and booleans - {True, False}:
        return "adds to the captions. Write that into the captions, or give --trigger-word"
    if has_clips and column in _AUGMENTATIONS and True in booleans:
        return "asks for clips to be changed or treated apart, and every clip is trained on as it is"
    if (column in _INCLUDING and False in booleans) or (column in _EXCLUDING and True in booleans):
        return "leaves rows out. For that, write false in a column named 'keep'"
    if column in _UNCLEAR_SPLITS and booleans == {True, False}:
        return "may hold rows out. For that, write train, validation or test in a column named 'split'"
    if has_clips and column in ("reference_audio", "audio_mask") and cells:  # of ltx-trainer
        return "gives a clip's sound a reference or a mask, and only its picture can have one here"
    if has_clips and _CONTROL_COLUMN.search(column) and any(map(_names_media, cells)):
        return (
            "names a second file of each clip, which is not read from here. Masks go in the folder of --mask-path, "
            "and a control in the column 'reference_video' of a plain table, for `fvflow preprocess`"
        )
    return None


def _why_range_is_unreadable(column: str, cells: Collection[Any], other_columns: Collection[str]) -> str | None:
    """Explain a column that seems to hold ranges, in a table where none could be parsed."""
    role = regions.role_of(column)
    has_partner = "start" in column and column.replace("start", "end") in other_columns
    if role not in ("start", "end", "pair") and not has_partner:
        return None
    times_in_a_cell = 2 if role == "pair" else 1
    if any(len(_times_in(cell)) == times_in_a_cell for cell in cells):
        return (
            "seems to name parts of videos, in a form that is not known. Write seconds, or times such as 1:02.5, "
            "in columns named 'start' and 'end'"
        )
    return None


def _is_one(cell: Any) -> bool:
    return bool(re.fullmatch(r"1([.,]0*)?", str(columns.unwrap_single(cell)).strip()))


def _names_media(cell: Any) -> bool:
    cell = columns.parse_cell(cell)
    if isinstance(cell, dict | list):
        return any(map(_names_media, cell.values() if isinstance(cell, dict) else cell))
    return isinstance(cell, Embedded) or (isinstance(cell, str) and is_media(redact_url(cell.strip())))


def _times_in(cell: Any) -> list[str]:
    """List what looks like times in a cell that is neither a date nor prose."""
    text = str(cell)[:200]
    is_prose = any(character.isalpha() for character in _TIME.sub("", text).replace("to", ""))
    return [] if is_prose or _DATE.search(text) else _TIME.findall(text)


def checksum(caption: str) -> str:
    """Return a short hash of a caption that ignores white space and Unicode normalisation."""
    return key_of(unicodedata.normalize("NFC", caption).split())[:8]


def _was_written_as_dropped(row: Mapping[str, Any]) -> bool:
    """Tell whether `curate` wrote the row with keep false. Field 3 of the cell is its mark for that."""
    return str(row.get(AS_WRITTEN, "")).split("/")[3:4] == ["0"]


def _curated_caption_problem(row: Mapping[str, Any], caption: Any) -> Rejection | None:
    if not isinstance(caption, str):
        return None
    # Fields 4 and 5 of the cell are the checksums of the caption as written, and after saving as Windows-1252.
    # The caption is damaged if the two differ and it now matches the second.
    checksums = str(row.get(AS_WRITTEN, "")).split("/")[4:6]
    if len(set(checksums)) == 2 and checksum(caption) == checksums[1]:
        detail = f"A spreadsheet has turned letters of its caption into question marks. {CURATE_AGAIN}"
        return Rejection(Reason.CAPTION_DESTROYED, detail)
    # Release 0.2.0 wrote any reply of a captioner into the table, a refusal or its reasoning too.
    is_reply = str(row.get("caption_by", "")).startswith("model:")
    if is_reply and (not caption_or_none(caption) or REASONING_END.search(caption)):
        return Rejection(Reason.NO_CAPTION, f"The captioner's reply is no caption. {CURATE_AGAIN}")
    return None
