"""Columns that ask for something that fvflow does not do. Passing over them would train on the wrong thing."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from fastvideo_core.files.locations import redact_url
from fastvideo_core.inputs import columns, crops, ranges
from fastvideo_core.inputs.entry import is_media
from fastvideo_core.inputs.spreadsheets import keep_in
from fastvideo_core.inputs.tables import Embedded

NEGATIVE_PROMPT = "negative_prompt"

_REPEATS = ("num_repeats", "n_repeats", "repeats", "repeat")
_WEIGHTS = ("weight", "loss_weight", "sample_weight", "sampling_weight", "loss_multiplier")
_CAPTION_ADDITIONS = ("trigger", "trigger_word", "id_token", "caption_prefix", "caption_suffix")
_CHANGES = ("flip", "hflip", "flip_aug", "reverse", "is_reg")
_INCLUDING = ("enabled", "include", "included", "use", "selected", "approved", "accepted")
_EXCLUDING = ("disabled", "exclude", "excluded", "skip", "drop", "ignore", "delete", "reject", "rejected")
_UNCLEAR_SPLITS = ("train", "test", "val", "valid", "is_valid", "validation", "eval")
_NAMED = frozenset((*_REPEATS, *_WEIGHTS, *_CAPTION_ADDITIONS, *_CHANGES, *_INCLUDING, *_EXCLUDING, *_UNCLEAR_SPLITS))
_CONDITION = re.compile(r"(^|_)(control|controlnet|condition|conditioning|mask|masks|vace|reference)(_|$)")

_TIME = re.compile(r"\d[\d:;.,hmsf]*+")
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d++[/.]\d++[/.]\d|\d{8}")  # the last is also a Unix time


def may_be_unsupported(column: str) -> bool:
    return column in _NAMED or column == NEGATIVE_PROMPT or bool(_CONDITION.search(column))


def why_unsupported(column: str, cells: Collection[Any], *, has_clips: bool) -> str | None:
    """Say what the column asks for and what to do instead. `cells` are its cells that are not blank."""
    truths = {keep_in(cell) for cell in cells} if column in _NAMED else set()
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
