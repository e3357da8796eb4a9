"""The columns in which a table names parts of videos, and the ways in which it writes times."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from fastvideo_core.inputs.entry import Span
from fastvideo_core.inputs.tables.columns import is_blank

_IN_FRAMES = r"frames?(?:idx|index|num|number|no|id)?|idx|index"
_IN_MILLISECONDS = r"ms|msec|millis|milliseconds?"
_IN_SECONDS = r"s|secs?|seconds?|time|timecode|timestamp|tc|ts|t"
_FILLER = r"clip|segment|seg|scene|shot|cut|trim|video|range|chunk|event|point|at|in"
_ROLES = {"start": "start|begin|first(?=frame)|from|in", "end": "end|stop|last(?=frame)|to|out"}
_ROLES["length"] = "duration|length|len|dur|num(?=frames)|n(?=frames)"
_WORDS = f"(?:{_IN_FRAMES}|{_IN_MILLISECONDS}|{_IN_SECONDS}|{_FILLER})"
_END_COLUMN = re.compile(
    f"({_WORDS}{{0,3}}?)(?:{'|'.join(f'(?P<{role}>{each})' for role, each in _ROLES.items())})({_WORDS}{{0,3}})"
)
_PAIR_COLUMN = re.compile(
    r"(?P<frames>cuts?|framestamps?|frames?(?:range|span|interval)s?)"
    r"|(?:clip|video|scene|shot|time)?(?:timestamp|timecode|range|segment|span|interval|trim|startend|times)s?|scenes|shots"
)
_LOOKS_LIKE_ONE = re.compile(r"(?:^|_)(?:start|end|begin|stop|offset|timestamps?|timecodes?)(?:_|$)")

_TIME = re.compile(r"(?:0 days )?((?:\d{1,4}:){1,2})?(\d{1,12}(?:\.\d{0,20})?|\.\d{1,20})(e[-+]?\d\d?)? ?(s|sec|ms)?")
_INNERMOST = re.compile(r"[\[({]([^\[\](){}]*)[\])}]")
_NOISE = re.compile(r"""array|dtype=\w+|np\.\w+\((?P<number>[^()]*)\)|['"]""")
_BETWEEN = re.compile(r"(?<=[\ds])\s*(?:-+>?|[–~])\s*|\s*(?:\bto\b|[,;]|(?<!days)\s(?!days))\s*")
_MOST_SECONDS = 10**6  # beyond this, it is a date


class _Column(NamedTuple):
    name: str
    role: str  # start, end, length or pair
    unit: str | None


@lru_cache(1024)
def _classified(name: str) -> _Column | None:
    squeezed = re.sub(r"[^a-z]", "", name)[:40]
    if pair := _PAIR_COLUMN.fullmatch(squeezed):
        return _Column(name, "pair", pair["frames"] and "frames")
    if not (match := _END_COLUMN.fullmatch(squeezed)):
        return None
    words = match[1] + match[match.lastindex or 0]
    units = {"frames": _IN_FRAMES, "milliseconds": f"(?:{_IN_MILLISECONDS})$"}
    unit = next((unit for unit, pattern in units.items() if re.search(pattern, words)), None)
    return _Column(name, next(role for role in _ROLES if match[role]), unit)


def may_name_a_range(column: str) -> bool:
    """Say so of every column that `RangeColumns` may want, or may have to report."""
    return bool(_classified(column) or _LOOKS_LIKE_ONE.search(column))


def role_of(column: str) -> str | None:
    """Return start, end, length or pair, if the column's name says that it is one."""
    classified = _classified(column)
    return classified.role if classified else None


def is_worth_reporting(column: str) -> bool:
    """A length by itself only describes the video."""
    return may_name_a_range(column) and role_of(column) != "length"


@dataclass(frozen=True)
class RangeColumns:
    """Where a table's ranges are: in one column of pairs, or in a start with an end or a length."""

    columns: tuple[_Column, ...]
    unit: str | None  # as the user gave it

    @classmethod
    def of(cls, names: Collection[str], rows: Sequence[Mapping[str, Any]], unit: str | None) -> "RangeColumns | None":
        """Choose the first columns that hold any range. Times come before frame numbers, which may count from 1."""
        known = sorted(filter(None, map(_classified, names)), key=lambda each: (each.unit == "frames", each.name))
        starts, ends, lengths, pairs = ([each for each in known if each.role == role] for role in (*_ROLES, "pair"))
        ways = [(start, other) for start in starts for other in (*ends, *lengths)]
        ways.sort(key=lambda way: (way[1].role == "length", way[0].unit == "frames", way[0].unit != way[1].unit))
        alone = [(each,) for each in (*starts, *ends) if re.search("start|begin|end|stop", each.name)]
        for way in (*ways, *((each,) for each in pairs), *(alone if not ways else ())):
            if (candidate := cls(way, unit))._holds_any(rows):
                return candidate
        return None

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.columns]

    def spans(self, row: Mapping[str, Any]) -> list[Span]:
        """Return none for a row that leaves them blank. Raises a ValueError for what is no range."""
        first = self.columns[0]
        if first.role == "pair":
            return [
                _span(*(_time(each, self.unit or first.unit) for each in pair)) for pair in _pairs(row.get(first.name))
            ]
        cells = {
            each.role: [_time(text, self.unit or each.unit) for text in _texts(row.get(each.name))]
            for each in self.columns
        }
        starts, others = cells.get("start", []), cells.get("end") or cells.get("length") or []
        if "length" in cells and not starts:
            return []
        count = max(len(starts), len(others))
        pairs = zip(starts or [_Time(Fraction(0), False)] * count, others or [None] * count, strict=True)
        return [_span(start, other, is_length="length" in cells) for start, other in pairs]

    def _holds_any(self, rows: Sequence[Mapping[str, Any]]) -> bool:
        filled = (row for row in rows if any(not is_blank(row.get(name)) for name in self.names))
        return any(map(self._parses, islice(filled, 100)))

    def _parses(self, row: Mapping[str, Any]) -> bool:
        try:
            return bool(self.spans(row))
        except ValueError:
            return False


class _Time(NamedTuple):
    value: Fraction
    in_frames: bool


def _span(start: _Time | None, other: _Time | None, *, is_length: bool = False) -> Span:
    if start is None:
        raise ValueError("the range has no start")
    if other and start.in_frames != other.in_frames and start.value:
        raise ValueError("one end is a frame and the other a time")
    return Span(start.value, other and other.value + start.value * is_length, (other or start).in_frames)


def _time(text: str, unit: str | None) -> _Time | None:
    """Parse 12.5, 1:02.5 or 0:01:02.500. -1 and inf stand for the video's end."""
    if text in ("-1", "-1.0", "inf", "end", "none", "null"):
        return None
    if unit in ("frames", "milliseconds") and re.fullmatch(r"\d{1,3}(,\d{3})+", text):
        text = text.replace(",", "")
    if not (match := _TIME.fullmatch(text.replace(",", "."))):
        raise ValueError(f"{text[:40]!r} is no time")
    clock, number, exponent, suffix = match.groups()
    value = Fraction(number + (exponent or ""))
    if clock:
        value += sum(int(part) * 60**power for power, part in enumerate(reversed(clock[:-1].split(":")), 1))
    elif suffix == "ms" or (unit == "milliseconds" and not suffix):
        value /= 1000
    elif unit == "frames" and not suffix:
        if value.denominator != 1:
            raise ValueError(f"{text} is no frame number")
        return _Time(value, True)
    if value > _MOST_SECONDS:
        raise ValueError(f"{text} is a date")
    return _Time(value, False)


def _as_text(cell: Any) -> str:
    if isinstance(cell, dict):
        ends = {getattr(_classified(str(key).lower()), "role", None): value for key, value in cell.items()}
        return _as_text([ends.get("start", "?"), ends.get("end", "?")])
    if isinstance(cell, list | tuple):
        return f"[{', '.join(map(_as_text, cell))}]"
    text = f"{cell:.6f}" if isinstance(cell, float) and math.isfinite(cell) else str(cell)
    return _NOISE.sub(lambda match: match["number"] or "", unicodedata.normalize("NFKC", text).lower()).strip()


def _split(text: str) -> list[str]:
    """A comma after the seconds of a clock is a decimal point, as in subtitles."""
    text = re.sub(r"(:\d\d),(\d{3})\b(?![:.])", r"\1.\2", text).replace(" -1", " end")
    return list(filter(None, _BETWEEN.split(text)))


def _texts(cell: Any) -> list[str]:
    """List the times in a cell of starts or of ends."""
    if is_blank(cell) or (text := _as_text(cell)) in ("nan", "na", "n/a", "none", "null", "nat"):
        return []
    return _split(text[1:-1]) if text.startswith("[") and text.endswith("]") else [text]


def _pairs(cell: Any) -> list[list[str]]:
    if is_blank(cell):
        return []
    text = _as_text(cell)
    pairs = [each for each in map(_split, _INNERMOST.findall(text) or text.split(";")) if each]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"{text[:40]!r} is no start and end")
    return pairs
