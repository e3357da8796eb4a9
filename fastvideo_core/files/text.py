"""Reading text and JSON as editors and spreadsheets save them, and making text safe to show or store."""

import logging
import re
from collections.abc import Callable
from typing import Any

import rapidjson

from fastvideo_core.downsample import shorten
from fastvideo_core.errors import RequestError

log = logging.getLogger(__name__)

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WINDOWS_1252 = "cp1252"
# chardet may choose only among these. Given all encodings, it mistakes many short Western captions for rare ones.
_CANDIDATES = (*_UNICODE, _WINDOWS_1252, "gb18030", "cp932", "cp1251")
_MIN_CONFIDENCE = 0.05  # two Chinese or Russian words reach 0.1, and a lone curly quote about 0.02
_NAME_THE_CHARSET = (
    "Save the file as UTF-8, or name its encoding with --charset (such as cp1252, cp1251, shift_jis, gbk or mac_roman)."
)
# All control characters except the newline, plus Unicode's line separators and bidirectional marks.
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def decode_text(
    data: bytes, name: str, charset: str | None = None, on_guess: Callable[[str], object] | None = None
) -> str:
    """Return the text, with `\\n` line ends. `charset` applies only if the bytes are not Unicode.

    Legacy encodings cannot be told apart for sure. Without `charset`, Windows-1252 is read with a warning, which goes
    to `on_guess` or else to the log. A file that looks like any other is refused.
    """
    import chardet  # only on demand, to start quickly

    detected = chardet.detect(data, include_encodings=_CANDIDATES, compat_names=False, max_bytes=len(data) + 1)
    encoding = detected["encoding"] or "utf-8"  # chardet names none for text with control characters
    if encoding not in _UNICODE:
        if not charset and encoding != _WINDOWS_1252 and detected["confidence"] >= _MIN_CONFIDENCE:
            raise RequestError(f"{name} is not Unicode, and may be in the encoding {encoding}. {_NAME_THE_CHARSET}")
        encoding = charset or _WINDOWS_1252
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{name}, line {line} is not {encoding} ({error.reason}). {_NAME_THE_CHARSET}") from None
    if text.rstrip("\x00").count("\x00") > max(1, len(text) // 1000):
        raise RequestError(f"{name} is not text, or is UTF-16 without a byte order mark. Save it as UTF-8.")
    if encoding == _WINDOWS_1252 and not charset:
        example = next((line.strip() for line in text.splitlines() if not line.isascii()), "")
        warning = (
            f'it is not UTF-8, and is read as Windows-1252: "{shorten(example, 200)}". If that is garbled, save it '
            "as UTF-8, or name its encoding with --charset, such as cp1250."
        )
        if on_guess:
            on_guess(warning)
        else:
            log.warning("%s: %s", name, warning)
    # Joined files have byte order marks inside them, fixed-width exports pad with NUL, and DOS tools end with Ctrl-Z.
    return text.replace("\ufeff", "").replace("\x00", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def parse_json(text: str, name: str, first_line: int = 1) -> Any:
    """Parse JSON as people type it, with comments and a comma after the last item."""
    try:
        return rapidjson.loads(text, parse_mode=rapidjson.PM_TRAILING_COMMAS | rapidjson.PM_COMMENTS)
    except RecursionError:
        raise RequestError(f"{name} is nested too deeply to be a list of samples.") from None
    except rapidjson.JSONDecodeError as error:
        place, _, cause = str(error).partition(": ")  # as in "Parse error at offset 14: Missing a colon."
        lines = text.encode()[: int(place.split()[-1])].decode(errors="ignore").split("\n")
        raise RequestError(
            f"{name}, line {first_line + len(lines) - 1}, column {len(lines[-1]) + 1} is not valid JSON "
            f"({cause.rstrip('.')}). Mend it there. Within quotes, write \\n for a line break, \\t for a tab and "
            "\\\\ for a backslash."
        ) from None
    except ValueError:
        raise RequestError(f"{name} has a number of thousands of digits. Put quotes around it.") from None


def printable(text: str) -> str:
    """Replace control characters, which a terminal would act on, with escapes. Newlines stay."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def storable(text: str) -> str:
    """Escape lone surrogates, which parquet cannot hold. They come from undecodable file names and cut emoji."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()
