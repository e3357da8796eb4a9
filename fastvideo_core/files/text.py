"""Text files in the encodings that editors and spreadsheets really use."""

import codecs
import json
import logging
import re
from collections.abc import Callable
from typing import Any

from fastvideo_core.downsample import shortened
from fastvideo_core.errors import RequestError

log = logging.getLogger(__name__)

_MARKED = {"utf-8-sig": "utf-8", "utf-16": "utf-16", "utf-32": "utf-32"}  # by a byte order mark
# What another legacy encoding looks like when read as Windows-1252: long runs of accents, a capital in the middle
# of a word, or signs that prose does not put against a letter.
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7f\xa0‘’“”–—…«»]{4}|[a-z][À-ÖØ-ÞŠŒŽŸ]|[^\W\d][ƒ†‡ˆ‰˜¤¦¨¬¯¸±]|[ƒˆ˜¤¦¨¬¯¸]\w|[a-z][‚„¢£¥¹³][a-z]"
)
_TRAILING_COMMA = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|(?<![,\[{]),(?=\s*+[\]}])', re.DOTALL)  # or a text, which stays
# C0 and C1 but the newline, the line separators, and the marks that reorder a line.
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def decode_text(
    data: bytes, name: str, encoding: str | None = None, on_guess: Callable[[str], object] | None = None
) -> str:
    """Return the text, with `\\n` line ends. `encoding` applies only where the bytes are not Unicode.

    Without it, those are taken for Windows-1252, and `on_guess` or else the log is told so.
    Content keys depend on the result. Detection libraries read unmarked UTF-16 and files of two encodings otherwise,
    and take other legacy encodings for Windows-1252, so those three are decided here.
    """
    unicode = _MARKED.get(json.detect_encoding(data)) or _unmarked_utf16(data)
    try:
        text = data.decode(unicode or "utf-8")
    except UnicodeDecodeError:
        if unicode not in (None, "utf-8"):
            raise RequestError(f"{name} starts as {unicode} but is cut short or damaged. Save it again.") from None
        lines = data.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
        decoded = [_decode_line(line, f"{name}, line {at}", encoding) for at, line in enumerate(lines, 1)]
        text = "".join(decoded)
        if not encoding:
            guessed = next(each for each, line in zip(decoded, lines, strict=True) if each.encode() != line)
            said = (
                f'it is not UTF-8, and is read as Windows-1252: "{shortened(guessed.strip(), 200)}". If that is '
                "garbled, save it as UTF-8, or name its encoding with --charset, such as cp1250."
            )
            on_guess(said) if on_guess else log.warning("%s: %s", name, said)
    if text.rstrip("\x00").count("\x00") > max(1, len(text) // 1000):
        raise RequestError(f"{name} is not text, or is UTF-16 without a byte order mark. Save it as UTF-8.")
    # Joined files have byte order marks inside them, fixed-width exports pad with NUL, and DOS tools end with Ctrl-Z.
    return text.replace("\ufeff", "").replace("\x00", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _unmarked_utf16(data: bytes) -> str | None:
    head = data[:4096]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if len(data) % 2 or max(even, odd) < max(1, len(head) / 4):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _decode_line(line: bytes, where: str, encoding: str | None) -> str:
    """Decode one line by itself, since a file that two programs appended to can hold two encodings."""
    for codec in (encoding,) if encoding else ("utf-8", "cp1252"):
        try:
            text = line.decode(codec)
        except UnicodeDecodeError:
            continue
        if encoding or codec == "utf-8" or not _NOT_WESTERN.search(text):
            return text
    raise RequestError(
        f"{where} is not {encoding or 'UTF-8, UTF-16 or Windows-1252'}. Save the file as UTF-8, or name its "
        "encoding with --charset (such as cp1252, cp1251, shift_jis, gbk or mac_roman)."
    )


def parse_json(text: str, name: str, first_line: int = 1, *, lenient: bool = True) -> Any:
    """Parse JSON as people type it, with a comma after the last item."""
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        if lenient and (mended := _TRAILING_COMMA.sub(lambda match: match[1] or " ", text)) != text:
            return parse_json(mended, name, first_line, lenient=False)
        where = f"{name}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise RequestError(f"{where} is not valid JSON ({error.msg}). Mend it there.") from None
    except RecursionError:
        raise RequestError(f"{name} is nested too deeply to be a list of samples.") from None
    except ValueError:
        raise RequestError(f"{name} has a number of thousands of digits. Put quotes around it.") from None


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey. Newlines stay."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def storable(text: str) -> str:
    """Replace the lone surrogates of undecodable file names and half emoji, which parquet cannot hold."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()
