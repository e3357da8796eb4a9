"""The cleaning that Wan's tokenizer gives every text: ftfy's repairs, HTML entities and whitespace."""

import html
import re
from functools import lru_cache

# Printable ASCII but "&", with single dashes or accented letters between it. Garbled encodings have runs of those.
_ALWAYS_KEPT = re.compile("[ -%'-~]*(?:[\u2013\u2014\u2026à-ÿ](?:[ -%'-~]+|\\Z))*")
# Curly quotes, full-width ASCII and line breaks, which never survive. They are the usual reasons for a change.
_ALWAYS_REPLACED = re.compile("[\u2018-\u201f\uff01-\uff5e\r\n\t]")


def cleaned(text: str) -> str:
    import ftfy  # its import is slow, and most commands never need it

    repaired = html.unescape(html.unescape(ftfy.fix_text(text)))
    return " ".join(repaired.split())


def needs_cleaning(text: str) -> bool:
    """Tell whether `cleaned` changes the text. ftfy is too slow for a million captions, so it is asked last."""
    if "  " in text or text != text.strip():
        return True
    if _ALWAYS_KEPT.fullmatch(text):
        return False
    return bool(_ALWAYS_REPLACED.search(text)) or _is_changed(text)


@lru_cache(maxsize=2**20)  # a plan asks about each caption several times
def _is_changed(text: str) -> bool:
    return cleaned(text) != text
