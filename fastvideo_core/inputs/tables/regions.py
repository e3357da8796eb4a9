"""Finds the columns in which a table selects part of a video, as a time range or a crop rectangle, and parses them.

Public datasets name and write these in many ways, so a column counts only if its name fits and a cell of it parses.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from fastvideo_core.inputs.entry import Span
from fastvideo_core.inputs.tables.columns import is_blank, parse_cell, unwrap_single
from fastvideo_core.media.probe import Crop

# A range column's name, such as `clip_start_ms`, has a word for its role (start), and may have a unit (ms) and fillers.
_IN_FRAMES = r"frames?(?:idx|index|num|number|no|id)?|idx|index"
_IN_MILLISECONDS = r"ms|msec|millis|milliseconds?"
_IN_SECONDS = r"s|secs?|seconds?|time|timecode|timestamp|tc|ts|t"
_FILLER = r"clip|segment|seg|scene|shot|cut|trim|video|range|chunk|event|point|at|in"
_ROLES = {"start": "start|begin|first(?=frame)|from|in", "end": "end|stop|last(?=frame)|to|out"}
_ROLES["length"] = "duration|length|len|dur|num(?=frames)|n(?=frames)"
_WORDS = f"(?:{_IN_FRAMES}|{_IN_MILLISECONDS}|{_IN_SECONDS}|{_FILLER})"
# A column with one end of a range, or its length. The first and last groups hold the words around the role.
_BOUND_COLUMN = re.compile(
    f"({_WORDS}{{0,3}}?)(?:{'|'.join(f'(?P<{role}>{words})' for role, words in _ROLES.items())})({_WORDS}{{0,3}})"
)
# A column whose cells hold both ends of a range.
_PAIR_COLUMN = re.compile(
    r"(?P<frames>cuts?|framestamps?|frames?(?:range|span|interval)s?)"
    r"|(?:clip|video|scene|shot|time)?(?:timestamp|timecode|range|segment|span|interval|trim|startend|times)s?|scenes|shots"
)
_RANGE_WORD = re.compile(r"(?:^|_)(?:start|end|begin|stop|offset|timestamps?|timecodes?)(?:_|$)")

_TIME = re.compile(r"(?:0 days )?((?:\d{1,4}:){1,2})?(\d{1,12}(?:\.\d{0,20})?|\.\d{1,20})(e[-+]?\d\d?)? ?(s|sec|ms)?")
_INNERMOST_BRACKETS = re.compile(r"[\[({]([^\[\](){}]*)[\])}]")
_REPR_NOISE = re.compile(r"""array|dtype=\w+|np\.\w+\((?P<number>[^()]*)\)|['"]""")
_TIME_SEPARATOR = re.compile(r"(?<=[\ds])\s*(?:-+>?|[–~])\s*|\s*(?:\bto\b|[,;]|(?<!days)\s(?!days))\s*")
_MAX_SECONDS = 10**6  # a larger number is a date

# The names for the sides of a crop rectangle, and the ways to write one in a single cell.
_SIDE_WORDS = {"x": "x x0 x1 xmin left", "y": "y y0 y1 ymin top", "right": "x2 xmax right", "bottom": "y2 ymax bottom"}
_SIDE_WORDS |= {"width": "w width", "height": "h height"}
_SIDE_OF = {word: side for side, words in _SIDE_WORDS.items() for word in words.split()}
_ORDERS = {"xywh": "x y width height", "xyxy": "x y right bottom", "xxyy": "x right y bottom"}
_CROP_FORMATS = (
    re.compile(r"(?:crop=)?(?P<width>\d+):(?P<height>\d+):(?P<x>\d+):(?P<y>\d+)"),  # FFmpeg's
    re.compile(r"(?P<width>\d+)x(?P<height>\d+)\+(?P<x>\d+)\+(?P<y>\d+)"),  # ImageMagick's
)
_CROP_COLUMN = re.compile(r"(?:video_)?crop(?:_?(?:box|rect|region|area))?(?:_(xywh|xyxy|xxyy))?")


class _RangeColumn(NamedTuple):
    name: str
    role: str  # start, end, length or pair
    unit: str | None  # frames or milliseconds; None means seconds


@lru_cache(1024)
def _classify_column(name: str) -> _RangeColumn | None:
    """Tell a column's role and unit from its name, such as `clip_start_ms`. Return None if it holds no range."""
    letters = re.sub(r"[^a-z]", "", name)[:40]
    if pair := _PAIR_COLUMN.fullmatch(letters):
        return _RangeColumn(name, "pair", pair["frames"] and "frames")
    if not (match := _BOUND_COLUMN.fullmatch(letters)):
        return None
    words = match[1] + match[match.lastindex or 0]  # those before and after the role
    units = {"frames": _IN_FRAMES, "milliseconds": f"(?:{_IN_MILLISECONDS})$"}
    unit = next((unit for unit, pattern in units.items() if re.search(pattern, words)), None)
    return _RangeColumn(name, next(role for role in _ROLES if match[role]), unit)


def may_name_a_range(column: str) -> bool:
    """Tell whether the name suggests a range, so that the column must be either used or reported."""
    return bool(_classify_column(column) or _RANGE_WORD.search(column))


def role_of(column: str) -> str | None:
    """Return start, end, length or pair, if the column's name says that it is one."""
    classified = _classify_column(column)
    return classified.role if classified else None


def _filled_rows(rows: Sequence[Mapping[str, Any]], names: Sequence[str]) -> list[Mapping[str, Any]]:
    return list(islice((row for row in rows if any(not is_blank(row.get(name)) for name in names)), 100))


def _parses_any(parse: Callable[[Mapping[str, Any]], object], rows: Sequence[Mapping[str, Any]]) -> bool:
    for row in rows:
        with suppress(ValueError):
            if parse(row):
                return True
    return False


@dataclass(frozen=True)
class RangeColumns:
    """The columns that hold a table's time ranges: one column of pairs, or a start with an end or a length."""

    columns: tuple[_RangeColumn, ...]
    unit: str | None  # from --ranges; it overrides the unit that the columns' names suggest

    @classmethod
    def of(cls, names: Collection[str], rows: Sequence[Mapping[str, Any]], unit: str | None) -> "RangeColumns | None":
        """Choose the first columns that hold any range. Times come before frame numbers, which may count from 1."""
        columns = list(filter(None, map(_classify_column, names)))
        columns.sort(key=lambda column: (column.unit == "frames", column.name))
        starts, ends, lengths, pairs = ([item for item in columns if item.role == role] for role in (*_ROLES, "pair"))
        two_columns = [(start, other) for start in starts for other in (*ends, *lengths)]
        # Each item is (start, end or length). Prefer an end to a length, then times to frames, then equal units.
        two_columns.sort(key=lambda two: (two[1].role == "length", two[0].unit == "frames", two[0].unit != two[1].unit))
        choices = [*two_columns, *((pair,) for pair in pairs)]
        if not two_columns:
            choices += [(column,) for column in (*starts, *ends) if re.search("start|begin|end|stop", column.name)]
        for choice in choices:
            candidate = cls(choice, unit)
            if _parses_any(candidate.spans, _filled_rows(rows, candidate.names)):
                return candidate
        return None

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def spans(self, row: Mapping[str, Any]) -> list[Span]:
        """Return the row's ranges, or none if its cells are blank. Raises a ValueError if they hold no range."""
        first = self.columns[0]
        if first.role == "pair":
            unit = self.unit or first.unit
            texts = _pairs_in_cell(row.get(first.name))
            return [_make_span(_parse_time(start, unit), _parse_time(end, unit)) for start, end in texts]
        times = {
            column.role: [_parse_time(text, self.unit or column.unit) for text in _times_in_cell(row.get(column.name))]
            for column in self.columns
        }
        starts = times.get("start", [])
        ends_or_lengths = times.get("end") or times.get("length") or []
        if "length" in times and not starts:  # a length alone only describes the video
            return []
        count = max(len(starts), len(ends_or_lengths))
        starts = starts or [_Time(Fraction(0), in_frames=False)] * count
        pairs = zip(starts, ends_or_lengths or [None] * count, strict=True)
        return [_make_span(start, other, is_length="length" in times) for start, other in pairs]


class _Time(NamedTuple):
    value: Fraction
    in_frames: bool


def _make_span(start: _Time | None, other: _Time | None, *, is_length: bool = False) -> Span:
    if start is None:
        raise ValueError("the range has no start")
    if other is None:
        return Span(start.value, None, start.in_frames)
    if start.in_frames != other.in_frames and start.value:  # a start of 0 suits either unit
        raise ValueError("one end is a frame and the other a time")
    return Span(start.value, start.value + other.value if is_length else other.value, other.in_frames)


def _parse_time(text: str, unit: str | None) -> _Time | None:
    """Parse 12.5, 1:02.5 or 0:01:02.500. Return None for a word such as -1 or inf, which means the video's end."""
    if text in ("-1", "-1.0", "inf", "end", "none", "null"):
        return None
    if unit in ("frames", "milliseconds") and re.fullmatch(r"\d{1,3}(,\d{3})+", text):
        text = text.replace(",", "")
    if not (match := _TIME.fullmatch(text.replace(",", "."))):
        raise ValueError(f"{text[:40]!r} is no time")
    clock, number, exponent, suffix = match.groups()
    value = Fraction(number + (exponent or ""))
    if clock:  # the hours and minutes, as in "1:02:"
        value += sum(int(part) * 60**power for power, part in enumerate(reversed(clock[:-1].split(":")), 1))
    elif suffix == "ms" or (unit == "milliseconds" and not suffix):
        value /= 1000
    elif unit == "frames" and not suffix:
        if value.denominator != 1:
            raise ValueError(f"{text} is no frame number")
        return _Time(value, in_frames=True)
    if value > _MAX_SECONDS:
        raise ValueError(f"{text} is a date")
    return _Time(value, in_frames=False)


def _as_text(cell: Any) -> str:
    """Write a cell as plain lower-case text, without the quotes and type names of a printed Python value."""
    if isinstance(cell, dict):
        ends = {role_of(str(key).lower()): value for key, value in cell.items()}
        return _as_text([ends.get("start", "?"), ends.get("end", "?")])
    if isinstance(cell, list | tuple):
        return f"[{', '.join(map(_as_text, cell))}]"
    text = f"{cell:.6f}" if isinstance(cell, float) and math.isfinite(cell) else str(cell)
    return _REPR_NOISE.sub(lambda match: match["number"] or "", unicodedata.normalize("NFKC", text).lower()).strip()


def _split_times(text: str) -> list[str]:
    """Split text into its times. A comma after the seconds of a clock time is a decimal point, as in subtitles."""
    text = re.sub(r"(:\d\d),(\d{3})\b(?![:.])", r"\1.\2", text).replace(" -1", " end")
    return list(filter(None, _TIME_SEPARATOR.split(text)))


def _times_in_cell(cell: Any) -> list[str]:
    if is_blank(cell):
        return []
    text = _as_text(cell)
    if text in ("nan", "na", "n/a", "none", "null", "nat"):
        return []
    return _split_times(text[1:-1]) if text.startswith("[") and text.endswith("]") else [text]


def _pairs_in_cell(cell: Any) -> list[list[str]]:
    if is_blank(cell):
        return []
    text = _as_text(cell)
    pairs = [times for times in map(_split_times, _INNERMOST_BRACKETS.findall(text) or text.split(";")) if times]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"{text[:40]!r} is no start and end")
    return pairs


def may_name_a_crop(column: str) -> bool:
    return bool(re.search(r"(?:^|_)crop|^(?:bbox|roi)$", column))


def crop_numbers_per_cell(column: str) -> int | None:
    """Return 4 if the column's name says that it holds a crop, 1 if one side of a crop, and otherwise None."""
    if _CROP_COLUMN.fullmatch(column):
        return 4
    return 1 if column.startswith("crop") and _crop_side(column) else None


def _crop_side(name: str) -> str | None:
    return _SIDE_OF.get(name.lower().replace("_", "").removeprefix("crop"))


def _pixels(value: Any) -> float:
    return float(unicodedata.normalize("NFKC", str(value)).strip("' ").removesuffix("px").replace(",", "."))


@dataclass(frozen=True)
class CropColumns:
    """The columns that hold a table's crop rectangles: a single column, or one for each side."""

    names: Sequence[str]
    order: str | None  # how to read four bare numbers: xywh, xyxy or xxyy

    @classmethod
    def of(cls, names: Collection[str], rows: Sequence[Mapping[str, Any]], order: str | None) -> "CropColumns | None":
        """Choose the first columns in which a crop can be parsed, judging by up to 100 filled rows."""
        sides = sorted(name for name in names if name.startswith("crop") and _crop_side(name))
        default_order = "xxyy" if {"cut", "cap"}.intersection(names) else None  # Open-Sora-Plan's tables
        candidates = [cls(sides, None)] if len(sides) == 4 else []
        for name in names:
            if match := _CROP_COLUMN.fullmatch(name):
                candidates.append(cls([name], order or match[1] or default_order))
        filled = _filled_rows(rows, [name for candidate in candidates for name in candidate.names])
        return next((candidate for candidate in candidates if _parses_any(candidate.crop, filled)), None)

    def crop(self, row: Mapping[str, Any]) -> Crop | None:
        """Return the row's crop, or None if its cells are blank. Raises a ValueError if they hold no rectangle."""
        cells = {name: row.get(name) for name in self.names}
        if all(map(is_blank, cells.values())):
            return None
        if len(cells) == 1:
            values = self._parse_sides(cells[self.names[0]])
        else:
            values = {_crop_side(name): cell for name, cell in cells.items()}
        try:
            sides = {side: _pixels(unwrap_single(value)) for side, value in values.items() if side}
            if not all(map(math.isfinite, sides.values())) or 0 < max(sides.values()) <= 1:
                raise ValueError  # not finite, or fractions of the frame instead of pixels
            x = sides["x"]
            y = sides["y"]
            size = (sides["width"], sides["height"]) if "width" in sides else (sides["right"] - x, sides["bottom"] - y)
        except (KeyError, ValueError):
            raise ValueError(f"{str(list(cells.values()))[:60]} is no rectangle in pixels") from None
        return Crop(*map(round, (x, y, *size)))

    def _parse_sides(self, cell: Any) -> dict[str | None, Any]:
        cell = parse_cell(unwrap_single(cell))
        if isinstance(cell, dict):
            return {_crop_side(str(key)): value for key, value in cell.items()}
        for pattern in _CROP_FORMATS:
            if match := pattern.fullmatch(str(cell).strip()):
                return dict(match.groupdict().items())
        numbers = re.split(r"[\s,;]+", " ".join(map(str, cell)) if isinstance(cell, list) else str(cell).strip("[]() "))
        return dict(zip(_ORDERS[self.order].split(), numbers, strict=True)) if self.order and len(numbers) == 4 else {}
