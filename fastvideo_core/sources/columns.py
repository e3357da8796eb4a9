"""Which column holds what, and the captions in a cell."""

import ast
from collections.abc import Sequence
from typing import Any

from fastvideo_core.config.settings import nearest_name
from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.text import storable
from fastvideo_core.sources.delimited import column_key

PATH_COLUMNS = ("file_name", "video", "video_path", "image_path", "path", "filename", "image")
CAPTION_COLUMNS = ("caption", "text", "prompt", "cap", "captions")


def candidates(chosen: str | None, usual: Sequence[str]) -> tuple[str, ...]:
    return (column_key(chosen),) if chosen else tuple(usual)


def present(rows: Sequence[dict[str, Any]], chosen: str | None, usual: Sequence[str], table: str) -> list[str]:
    """List the candidate columns that the table has, in order of preference."""
    columns = {column for row in rows for column in row}
    if chosen and rows and column_key(chosen) not in columns:
        raise RequestError(f"{table} has no column '{chosen}'.{nearest_name(column_key(chosen), columns)}")
    return [column for column in candidates(chosen, usual) if column in columns]


def first_filled(row: dict[str, Any], columns: Sequence[str]) -> Any:
    """Return the first value that is not blank. Tables that mix videos and images fill one of several columns."""
    for column in columns:
        value = row.get(column)
        if value.strip() if isinstance(value, str) else value is not None:
            return value
    return None


def captions_in(value: Any, where: str, depth: int = 0) -> tuple[str, ...]:
    """Return a cell's non-empty captions: it holds one, a list, or a list as pandas prints it into a CSV."""
    if isinstance(value, str):
        value = value.strip()
        if not (value.startswith(("['", '["')) and value.endswith("]") and (listed := _printed_list(value))):
            return (storable(value.replace("\r\n", "\n")),) if value else ()
        value = listed
    if isinstance(value, list):
        if depth >= limits.MAX_NESTING:
            raise RequestError(f"Cannot use a caption in {where}: {limits.TOO_DEEP}. Give text or a list of texts.")
        return tuple(caption for item in value for caption in captions_in(item, where, depth + 1))
    if value is None or value != value:  # NaN is how pandas writes an empty cell
        return ()
    if isinstance(value, int | float):
        return (str(value),)
    raise RequestError(
        f"A caption in {where} is a {type(value).__name__}, not text or a list of texts. "
        "Choose another column with --caption-column."
    )


def _printed_list(text: str) -> list[str] | None:
    if len(text) > limits.MAX_CAPTION_FILE_BYTES:  # parsing takes a hundred times its size
        return None
    try:
        value = ast.literal_eval(text)
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return None
    return value if isinstance(value, list) and all(isinstance(item, str) for item in value) else None
