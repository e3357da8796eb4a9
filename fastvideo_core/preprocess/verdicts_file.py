"""The file of `fvflow plan --verdicts`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import absolute

_LONGEST_LINE = 1 << 20


def verdicts_path(given: Path) -> Path:
    """Return where the verdicts go. Only an empty file, or the verdicts of an earlier plan, may be replaced."""
    path = Path(absolute(str(given)))
    if path.is_dir() or (path.is_file() and path.stat().st_size and not _holds_verdicts(path)):
        raise RequestError(f"{path} exists, and is no file of verdicts. Give --verdicts another name.")
    return path


def _holds_verdicts(path: Path) -> bool:
    with path.open("rb") as stream:
        first_line = stream.readline(_LONGEST_LINE)
    try:
        fields = json.loads(first_line)
    except (ValueError, RecursionError):
        return False
    return isinstance(fields, dict) and {"verdict", "provisional"} <= fields.keys()


def write_verdicts(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as stream:
        stream.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
