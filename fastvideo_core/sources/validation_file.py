"""A validation file: a prompt on each line, or a table that may add an image or video and a size to each."""

import logging
import re
from dataclasses import dataclass
from typing import Any

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files import limits
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.file import stat
from fastvideo_core.files.folder import Folder
from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.rejections import Failure
from fastvideo_core.sources import columns
from fastvideo_core.sources.crops import may_name_a_crop
from fastvideo_core.sources.delimited import NoHeaderError, column_key
from fastvideo_core.sources.detect import prompts_in
from fastvideo_core.sources.entry import Document, Entry, Reader, explaining_refusals, suffix_of
from fastvideo_core.sources.listed import Listed, listed_entries
from fastvideo_core.sources.ranges import is_worth_reporting
from fastvideo_core.sources.settings import SourceSettings
from fastvideo_core.sources.tables import TABLE_SUFFIXES, WORKBOOK_SUFFIXES, read_table

log = logging.getLogger(__name__)

_PATHS = ("image_path", "video_path", "control_image_path", "control_video_path", "last_image_path")
_NUMBERS = ("height", "width", "num_frames", "num_inference_steps")
_NUMBER = re.compile(r"\d+(\.\d\d?|(\.\d+)?[eE]\+?0?\d)?")
_TITLE_ROWS = 5
_NO_VALUE = ("none", "nan", "na", "n/a", "null")


@dataclass(frozen=True)
class ValidationRow:
    """One prompt of a validation file, with what that row says of its media and size."""

    where: str  # the file and row, for messages
    caption: str
    image_path: Entry | None = None
    video_path: Entry | None = None
    control_image_path: Entry | None = None
    control_video_path: Entry | None = None
    height: int | None = None
    width: int | None = None
    num_frames: int | None = None
    num_inference_steps: int | None = None
    last_image_path: Entry | None = None

    @property
    def media(self) -> list[Entry]:
        return [entry for name in _PATHS if (entry := getattr(self, name))]


@explaining_refusals("The validation file")
def read_validation_file(location: str, cache: Cache, charset: str | None = None) -> list[ValidationRow]:
    """Read the rows, refusing any faulty one: a set that silently shrank would change what its score means."""
    if (file := stat(location)) is None:
        raise RequestError(f"The file of prompts {location} does not exist. Check its path.")
    document = Document(name_of(location), file, Folder(parent(location)))
    reader = Reader(SourceSettings(input=[location], charset=charset), cache)
    rows = _rows(document, reader)
    for name, said in reader.guesses.items():
        log.warning("%s: %s", name, said)
    for name in sorted(filter(_names_a_part, {name for row in rows for name in row})):
        log.warning("%s: the column '%s' is not used, since a reference is read whole.", document.name, name)
    if not rows:
        raise RequestError(f"{document.name} has no rows. Add at least one with a caption.")
    paths = list({str(path) for row in rows for column in _PATHS if (path := columns.first_filled(row, [column]))})
    entries = dict(zip(paths, listed_entries(document.folder, [Listed(path, ()) for path in paths]), strict=True))
    return [_parse(row, f"{document.name}, row {number}", entries) for number, row in enumerate(rows, 1)]


def _rows(document: Document, reader: Reader) -> list[dict[str, Any]]:
    known = (*columns.CAPTION_COLUMNS, *_PATHS, *_NUMBERS)
    if suffix_of(document.name) not in TABLE_SUFFIXES | WORKBOOK_SUFFIXES:
        lines = prompts_in(reader.text(document.name, document.file))
        keys = ([column_key(cell) for cell in re.split("[,;|\t]", line)] for line in lines[:_TITLE_ROWS])
        if not any(2 * sum(key in known for key in each) >= len(each) for each in keys):  # which would be a header
            return [{"caption": prompt} for prompt in lines]
    try:
        return read_table(document, reader, known, lambda name, _: _names_a_part(name))
    except NoHeaderError:
        raise RequestError(
            f"{document.name} has no header. Begin it with the line 'caption', and any of {', '.join(_PATHS[:2])}; "
            "or save one prompt on each line, as a .txt."
        ) from None


def _names_a_part(column: str) -> bool:
    return is_worth_reporting(column) or may_name_a_crop(column)


def _parse(row: dict[str, Any], where: str, entries: dict[str, Entry]) -> ValidationRow:
    captions = columns.captions_in(columns.first_filled(row, columns.CAPTION_COLUMNS), where)
    if not captions:
        raise RequestError(f"{where} has no caption. Give it one in the column 'caption'.")
    if len(captions[0]) > limits.MAX_CAPTION_CHARACTERS:
        raise RequestError(
            f"{where} has a caption past the limit of {limits.MAX_CAPTION_CHARACTERS:,} characters. Shorten it."
        )
    fields: dict[str, Any] = {}
    for column in _PATHS:
        if path := columns.first_filled(row, [column]):
            fields[column] = entry = entries[str(path)]
            if isinstance(entry.problem, Failure):
                raise WorkError(
                    f"{where}: could not read {entry.file_name} ({entry.problem}). Check your access to it."
                )
            if entry.file is None:
                raise RequestError(f"{where}: {entry.file_name} does not exist. Paths are relative to the file.")
    if "image_path" in fields and "video_path" in fields:
        raise RequestError(f"{where} has both an image_path and a video_path. Keep one.")
    for column in _NUMBERS:
        if str(value := columns.first_filled(row, [column])).strip().lower() not in _NO_VALUE:
            fields[column] = _whole_number(value, f"{where}: {column}")
            try:
                limits.check_number(column, fields[column])
            except ValueError as error:
                raise RequestError(f"{where}: {column} is {value}; {error}. Lower it.") from None
    return ValidationRow(where, captions[0], **fields)


def _whole_number(value: Any, what: str) -> int:
    """Parse 480 as spreadsheets and pandas write it: 480.0, 480,00 or 4.80E+02. What 1,024 means cannot be known."""
    text = str(value).strip().lstrip("'+").replace(",", ".")
    if not _NUMBER.fullmatch(text) or float(text) < 1 or not float(text).is_integer():
        raise RequestError(f"{what} is {value!r}. It must be a positive whole number, without separators.")
    return int(float(text))
