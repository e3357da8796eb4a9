"""A table's own columns in the rows: one name and one type for each, whichever table or format a cell came from."""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fastvideo_core.config.settings import suggest_name
from fastvideo_core.dataset.schemas import SCHEMAS
from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import is_http, redact, redact_url
from fastvideo_core.files.text import storable
from fastvideo_core.inputs.entry import Entry
from fastvideo_core.inputs.tables.columns import column_key, is_blank

_TAKEN = {name for schema in SCHEMAS.values() for column in schema.columns for name in (column.name, *column.stored_as)}
_TAKEN |= {"latents_normalized", "text_attention_mask"}
_WHOLE = re.compile(r"-?(0|[1-9]\d{0,17})")  # 007 is a name
_DECIMAL = re.compile(r"-?(0|[1-9]\d{0,14})?(\.\d+)?([eE][-+]?\d\d?)?")
_FLAGS = {"true": True, "false": False}


class KeptColumns:
    """Finds the narrowest type that holds every cell of each kept column."""

    def __init__(self, entries: Sequence[Entry], asked: Collection[str], extra_parts: Collection[str] = ()) -> None:
        kinds: dict[str, set[str]] = {}
        for entry in entries if asked else ():
            for name, cell in (entry.details.kept or {}).items():
                kinds.setdefault(name, set()).update(() if is_blank(cell) else [_kind(cell)])
        for name in {column_key(name) for name in asked} - kinds.keys() - {"all"}:
            raise RequestError(
                f"The input has no column '{name}'.{suggest_name(name, kinds)} Take it off --keep-columns."
            )
        self._names: dict[str, str] = {}
        for name in sorted(kinds):
            stored = storable(name)
            while stored in _TAKEN or stored.startswith(tuple(extra_parts)) or (stored != name and stored in kinds):
                stored = f"source_{stored}"
            self._names[name] = stored
        self.types = {stored: _widest(kinds[name]) for name, stored in self._names.items()}

    def values(self, entry: Entry) -> Mapping[str, Any] | None:
        if not self._names:
            return None
        cells = entry.details.kept or {}
        return {stored: _converted(cells.get(name), self.types[stored]) for name, stored in self._names.items()}


def _kind(cell: Any) -> str:
    text = str(cell).strip()
    if text.lower() in _FLAGS:
        return "bool"
    if isinstance(cell, float):
        return "float" if math.isfinite(cell) else "str"
    if _WHOLE.fullmatch(text):
        return "int"
    return "float" if re.match(r"-?\.?\d", text) and _DECIMAL.fullmatch(text) else "str"


def _widest(kinds: set[str]) -> str:
    return "float" if kinds == {"int", "float"} else next(iter(kinds)) if len(kinds) == 1 else "str"


def _converted(cell: Any, kind: str) -> Any:
    if is_blank(cell):
        return None
    if kind != "str":
        return _FLAGS[str(cell).strip().lower()] if kind == "bool" else int(cell) if kind == "int" else float(cell)
    text = json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else str(cell)
    return storable(redact(redact_url(text) if is_http(text) else text))
