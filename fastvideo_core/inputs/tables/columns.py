"""Recognises a table's path and caption columns by name, and parses cells as pandas and spreadsheets write them."""

import ast
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fastvideo_core.config.settings import suggest_name
from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.text import storable

PATH_COLUMNS = ("file_name", "video", "video_path", "image_path", "path", "filename", "image")
# ltx-trainer's names for a clip's control, and those of other trainers.
CONTROL_COLUMNS = (
    *("reference_video", "ref_media_path", "reference_path", "reference_image", "reference"),
    *("control", "control_path", "control_video", "control_video_path", "control_image", "control_image_path"),
)
CAPTION_COLUMNS = ("caption", "text", "prompt", "cap", "captions")

_PARSE_LOCK = threading.Lock()  # in Python 3.11, two threads that parse at once can raise a SystemError
# Words that mark a column as being about the caption, as in `caption_model`.
_CAPTION_METADATA = re.compile(
    r"(^|_)(model|lang|language|source|id|version|by|author|date|time|at|type|neg|negative|status|error|reason|url"
    r"|path|file|name|score|len|length|count|tokens|embeds?|embeddings?|vector|has|is|num|license|system)(_|$)"
)
_CAPTION_WORD = r"(captions?|prompts?|descriptions?|sentences?)"
# Words that only distinguish one caption of a clip from another, as in `short_caption`.
_KIND_OF_CAPTION = (
    r"(short|brief|medium|long|dense|detail|detailed|full|main|final|refined|structured|re|video|image|clip|scene"
    r"|text|positive|en|eng|english|zh|cn|chinese|v?\d+|generated|synthetic|original|raw|llm|vlm|vl"
    r"|(blip|cogvlm|florence|gemini|gpt|internvl|joy|llava|qwen|tarsier)(\d[\d.]*[ov]?)?)"
)
_SURELY_CAPTIONS = re.compile(rf"({_KIND_OF_CAPTION}_)*{_CAPTION_WORD}(_{_KIND_OF_CAPTION})*|txt")
_PERHAPS_CAPTIONS = re.compile(rf"(^|_){_CAPTION_WORD}(_|$)|^txt$")
_QUOTED = r"""(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")"""
# An array of strings as numpy prints it, without commas: ['a' 'b'].
_NUMPY_TEXTS = re.compile(rf"(?:array\()?\[((?:\s*+{_QUOTED}\s*+,?)++)\](?:,\s*dtype=[^)]*\)|\))?", re.DOTALL)

KEEP = "keep"  # the column in which false leaves a row out

# A spreadsheet saves true and false in its own language.
_TRUE = (
    "true 1 1.0 yes y x wahr vrai verdadero vero verdadeiro waar sant sand sann tosi prawda pravda igaz doğru истина"
)
_FALSE = "false 0 0.0 no n falsch faux falso onwaar falskt falsk usann epätosi fałsz nepravda hamis yanliş yanlış ложь"
_BOOLEANS = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(_FALSE.split(), False)
# Text that a spreadsheet would turn into a formula, a number, a date, a time or a boolean.
_REINTERPRETED = re.compile(
    r"'*(?:\s*[=+\-@＝＋－＠]|(?:true|false|(?=.*\d)[^a-z]*(?:(?:e|[ap]m|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)"
    r"[^a-z]*)?)$)",
    re.IGNORECASE | re.ASCII,
)
# The labels of a spreadsheet's summary row, in many languages.
_TOTAL = re.compile(
    r"(?:(?:grand|sub)[ -]?)?(?:totals?|totale|totaal|totalt|total général|total general|total geral|sum|summe|summa"
    r"|suma|somme|gesamt|gesamtsumme|gesamtergebnis|ergebnis|razem|celkem|toplam|итог|итого|всего|合计|总计|汇总|合計"
    r"|總計|総計|集計|합계|총계)\s*[:：]?(?:\s*\(?\d+(?: \w+)?\)?)?",
    re.IGNORECASE,
)
_STATISTIC = re.compile(r"(?:average|mean|median|count|min|max)\s*:?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d[\d\s.,:'%]*+(?:e[-+]?\d+)?|#[A-Z/0]+[!?]?", re.IGNORECASE)


def candidates(requested: str | None, defaults: Sequence[str]) -> tuple[str, ...]:
    """Return the column names to look for: the one that the user gave, or else the defaults."""
    return (column_key(requested),) if requested else tuple(defaults)


def find_columns(
    rows: Sequence[dict[str, Any]], requested: str | None, defaults: Sequence[str], table: str
) -> list[str]:
    """List the candidate columns that the table has, in order of preference. `caption.long` names a nested field."""
    columns = {column for row in rows for column in row}
    if not requested:
        return [column for column in defaults if column in columns]
    key = column_key(requested)
    if rows and key not in columns and all(_nested_field(row, key) is None for row in rows):
        raise RequestError(f"{table} has no column '{requested}'.{suggest_name(key, columns)}")
    return [key] if rows else []


def surely_holds_captions(column: str) -> bool:
    """Accept `dense_caption`, but not `caption_style` or `audio_caption`, whose other word may change the meaning."""
    return bool(_SURELY_CAPTIONS.fullmatch(column))


def may_hold_captions(column: str) -> bool:
    """Accept any column with a word such as caption in its name, except metadata such as `caption_model`."""
    return bool(_PERHAPS_CAPTIONS.search(column)) and not _CAPTION_METADATA.search(column)


def is_blank(value: Any) -> bool:
    """Tell whether a cell is empty. pandas writes an empty cell as NaN."""
    return not value.strip() if isinstance(value, str) else value is None or value != value  # only NaN != NaN


def first_filled(row: dict[str, Any], columns: Sequence[str]) -> Any:
    """Return the first value that is not blank. Tables that mix videos and images fill one of several columns."""
    for column in columns:
        value = row[column] if column in row else _nested_field(row, column)
        if not is_blank(value):
            return value
    return None


def _nested_field(row: dict[str, Any], dotted: str) -> Any:
    first, *rest = dotted.split(".")
    value = row.get(first)
    for name in rest:
        value = parse_cell(value)
        if not isinstance(value, dict):
            return None
        value = by_column_key(value).get(name)
    return value


def parse_cell(cell: Any) -> Any:
    """Return the list or object that Python, numpy or JSON printed into a cell; otherwise the cell."""
    text = cell.strip() if isinstance(cell, str) else ""
    # Parsing needs a hundred times the text's size in memory, so long text is left as it is.
    if not text.startswith(("[", "{", "array([")) or len(text) > limits.MAX_CAPTION_FILE_BYTES:
        return cell
    if printed := _NUMPY_TEXTS.fullmatch(text):  # add the commas, or Python would join the strings into one
        text = f"[{','.join(re.findall(_QUOTED, printed[1]))}]"
    try:
        with _PARSE_LOCK:
            return ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return cell


def unwrap_single(cell: Any) -> Any:
    """Unwrap a list of one item, even a printed one. An empty list gives None, and any other cell is unchanged."""
    items = parse_cell(cell)
    if not isinstance(items, list) or len(items) > 1:
        return cell
    return items[0] if items else None


def captions_in(value: Any, where: str, depth: int = 0) -> tuple[str, ...]:
    """Return a cell's non-empty captions: one, or several in a list, a printed list or an object."""
    if isinstance(value, str):
        value = value.strip()
        listed = parse_cell(value) if value.startswith(("['", '["', "array([")) else None
        if not isinstance(listed, list) or not all(isinstance(item, str) for item in listed):
            return (storable(value.replace("\r\n", "\n")),) if value else ()
        value = listed
    if isinstance(value, dict):  # a captioner's several lengths, or one caption with its model and score
        fields = by_column_key(value)
        plain = (item for key, item in fields.items() if not _CAPTION_METADATA.search(key))
        value = first_filled(fields, CAPTION_COLUMNS) or [item for item in plain if isinstance(item, str | list)]
        value = value if isinstance(value, list) else [value]
    if isinstance(value, list):
        if depth >= limits.MAX_NESTING:
            raise RequestError(f"Cannot use a caption in {where}: {limits.TOO_DEEP}. Give text or a list of texts.")
        return tuple(caption for item in value for caption in captions_in(item, where, depth + 1))
    if is_blank(value):
        return ()
    if isinstance(value, int | float):
        return (str(value),)
    raise RequestError(
        f"A caption in {where} is a {type(value).__name__}, not text or a list of texts. "
        "Choose another column with --caption-column."
    )


def column_key(header: str) -> str:
    """Normalise a header, so that `File Name`, `file-name` and ` file_name ` are one column."""
    return re.sub(r"[\s_-]+", "_", header.strip().strip("\"'#").strip().lower())


def by_column_key(fields: Mapping[Any, Any]) -> dict[str, Any]:
    return {column_key(str(name)): value for name, value in fields.items()}


def is_total_row(cells: Iterable[str]) -> bool:
    """Recognise the row that a spreadsheet adds below a table: a label such as Total, and otherwise only figures."""
    labels = list[str]()
    has_number = False
    for cell in filter(None, map(str.strip, cells)):
        if _NUMBER.fullmatch(cell):
            has_number = True
        elif _TOTAL.fullmatch(cell) or (_STATISTIC.fullmatch(cell) and not has_number):  # in `7,Max`, Max is a name
            labels.append(cell)
        else:
            return False
    return any(has_number or _TOTAL.fullmatch(label) for label in labels)


def parse_bool(cell: Any) -> bool | None:
    return _BOOLEANS.get(str(unwrap_single(cell)).strip().lower())


def is_kept(cell: Any, table: str) -> bool:
    """Read a cell of the `keep` column. A blank cell keeps its row."""
    keep = parse_bool(cell)
    if keep is None and not is_blank(cell):
        raise RequestError(f"{table} has {str(cell)[:40]!r} in its column '{KEEP}'. Write true or false there.")
    return keep is not False


def escape_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for something else."""
    return f"'{text}" if _needs_escape(text) else text


def unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_escape(cell[1:]) else cell


def _needs_escape(text: str) -> bool:
    # Only short ASCII text can be a number or a date. Other text can only be a formula, so its first character is
    # tested, with letters appended so that a leading digit does not look like a number.
    tested = text if text.isascii() and len(text) < 40 else text.lstrip("'").lstrip()[:1] + "text"
    return bool(_REINTERPRETED.match(tested))
