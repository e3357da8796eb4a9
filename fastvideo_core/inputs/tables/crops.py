"""The columns in which a table names a rectangle of the picture."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastvideo_core.inputs.tables.columns import is_blank, single, structured
from fastvideo_core.media.probe import Crop

_SIDES = {"x": "x x0 x1 xmin left", "y": "y y0 y1 ymin top", "right": "x2 xmax right", "bottom": "y2 ymax bottom"}
_SIDES |= {"width": "w width", "height": "h height"}
_SIDE_OF = {word: side for side, words in _SIDES.items() for word in words.split()}
_ORDERS = {"xywh": "x y width height", "xyxy": "x y right bottom", "xxyy": "x right y bottom"}
_WRITTEN = (
    re.compile(r"(?:crop=)?(?P<width>\d+):(?P<height>\d+):(?P<x>\d+):(?P<y>\d+)"),  # FFmpeg's
    re.compile(r"(?P<width>\d+)x(?P<height>\d+)\+(?P<x>\d+)\+(?P<y>\d+)"),  # ImageMagick's
)
_WHOLE = re.compile(r"(?:video_)?crop(?:_?(?:box|rect|region|area))?(?:_(xywh|xyxy|xxyy))?")


def may_name_a_crop(column: str) -> bool:
    return bool(re.search(r"(?:^|_)crop|^(?:bbox|roi)$", column))


def numbers_in_a_cell(column: str) -> int | None:
    """Return how many numbers the column holds if it names a crop or one side of one, and otherwise None."""
    if _WHOLE.fullmatch(column):
        return 4
    return 1 if column.startswith("crop") and _side(column) else None


def _side(name: str) -> str | None:
    return _SIDE_OF.get(name.lower().replace("_", "").removeprefix("crop"))


def _pixels(value: Any) -> float:
    return float(unicodedata.normalize("NFKC", str(value)).strip("' ").removesuffix("px").replace(",", "."))


@dataclass(frozen=True)
class CropColumns:
    """Where a table's crops are: in one column, or in one for each side."""

    names: Sequence[str]
    order: str | None  # of four bare numbers

    @classmethod
    def of(cls, names: Collection[str], rows: Sequence[Mapping[str, Any]], order: str | None) -> "CropColumns | None":
        sides = sorted(name for name in names if name.startswith("crop") and _side(name))
        open_sora_plans = "xxyy" if {"cut", "cap"}.intersection(names) else None
        ways = [cls(sides, None)] if len(sides) == 4 else []
        ways += (
            cls([name], order or match[1] or open_sora_plans) for name in names if (match := _WHOLE.fullmatch(name))
        )
        filled = [row for row in rows if any(not is_blank(row.get(name)) for way in ways for name in way.names)][:100]
        return next((way for way in ways if any(map(way._parses, filled))), None)

    def crop(self, row: Mapping[str, Any]) -> Crop | None:
        """Return None for a row that leaves it blank. Raises a ValueError for what is no rectangle."""
        cells = {name: row.get(name) for name in self.names}
        if all(map(is_blank, cells.values())):
            return None
        given = self._sides_in(cells[self.names[0]]) if len(cells) == 1 else {_side(k): v for k, v in cells.items()}
        try:
            sides = {side: _pixels(single(value)) for side, value in given.items() if side}
            if not all(map(math.isfinite, sides.values())) or 0 < max(sides.values()) <= 1:
                raise ValueError
            x, y = sides["x"], sides["y"]
            size = (sides["width"], sides["height"]) if "width" in sides else (sides["right"] - x, sides["bottom"] - y)
        except (KeyError, ValueError):
            raise ValueError(f"{str(list(cells.values()))[:60]} is no rectangle in pixels") from None
        return Crop(*map(round, (x, y, *size)))

    def _sides_in(self, cell: Any) -> dict[str | None, Any]:
        if isinstance(cell := structured(single(cell)), dict):
            return {_side(str(key)): value for key, value in cell.items()}
        if written := next(filter(None, (pattern.fullmatch(str(cell).strip()) for pattern in _WRITTEN)), None):
            return dict(written.groupdict().items())
        numbers = re.split(r"[\s,;]+", " ".join(map(str, cell)) if isinstance(cell, list) else str(cell).strip("[]() "))
        return dict(zip(_ORDERS[self.order].split(), numbers, strict=True)) if self.order and len(numbers) == 4 else {}

    def _parses(self, row: Mapping[str, Any]) -> bool:
        try:
            return self.crop(row) is not None
        except ValueError:
            return False
