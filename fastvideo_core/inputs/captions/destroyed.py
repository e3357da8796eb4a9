"""Recognises captions that a spreadsheet or a wrong text encoding has destroyed, so that they are not trained on."""

import re

# What Excel, LibreOffice and Google Sheets save in place of a formula's value, in their most used languages.
_SPREADSHEET_ERRORS = (
    "#NAME? #REF! #VALUE! #N/A #DIV/0! #NULL! #NUM! #SPILL! #CALC! #FIELD! #BLOCKED! #CONNECT! #BUSY! #UNKNOWN! "
    "#GETTING_DATA #ERROR! #WERT! #BEZUG! #NV #ZAHL! #ÜBERLAUF! #NOM? #VALEUR! #NOMBRE! #NUL! #¿NOMBRE? #¡REF! "
    "#¡VALOR! #¡DIV/0! #¡NUM! #N/D #NOME? #VALOR! #VALORE! #RIF! #NAAM? #WAARDE! #VERW! #N/B #NAZWA? #ADR! #ARG! "
    "#NAMN? #NAVN? #NIMI? #NÁZEV? #NÉV? #AD? #ИМЯ? #ССЫЛКА! #ЗНАЧ! #Н/Д #ДЕЛ/0!"
).split()
_ERROR_VALUE = re.compile(rf"(?:^|, ?)({'|'.join(map(re.escape, _SPREADSHEET_ERRORS))}|Err:[57]\d\d|#{{3,}}+)(?:,|$)")

# UTF-8 that was read as Windows-1252: each character became a lead byte and one to three continuation bytes.
# One such sequence can be real text, as in the German „Fuß“. So a caption counts as garbled if it has two in a row
# (`_GARBLED_WORD`), or two of the commonest sequences anywhere (`_GARBLED_CHARACTER`).
_CONTINUATION = "[\x80-\xbf€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ]"
_SEQUENCE = f"(?:[Â-ß]{_CONTINUATION}|[à-ï]{_CONTINUATION}{{2}})"
_GARBLED_WORD = re.compile(f"{_SEQUENCE}{{2}}|ï¿½")
_GARBLED_CHARACTER = re.compile(f"(?<![A-Z])[Â-Å]{_CONTINUATION}|â€|ðŸ")

_URL = re.compile(r"(?:://|www\.)\S+")
_QUESTION_MARKS = re.compile(r"\?+")
_MAX_EMPHASIS_MARKS = 3
_MIN_TAGS = 3
_OPENING_QUOTES = "\"'“‘«(["
_CLOSING_QUOTES = "\"'”’»)]"


def why_destroyed(caption: str) -> str | None:
    """Return the cause and the remedy if the caption is destroyed, and None if it is intact."""
    caption = caption.strip()
    if "\ufffd" in caption:
        return (
            "Its caption has the character \ufffd, which stands for text that was read in the wrong encoding. "
            "Restore the caption, and save its file as UTF-8."
        )
    error = _ERROR_VALUE.search(caption) if "#" in caption or "Err:" in caption else None
    if error:
        return (
            f"Its caption is a spreadsheet's error value, {error[1][:20]}. Restore the caption. If it begins with "
            "=, + or -, type an apostrophe before it, or the spreadsheet takes it for a formula."
        )
    if garbled := _garbled_part(caption):
        return (
            f"Its caption has {garbled!r}, which is what UTF-8 looks like after it was read in the wrong encoding. "
            "Restore the caption, and open and save its file as UTF-8."
        )
    if "?" in caption and _has_lost_letters(caption):
        return (
            "Its caption has question marks in place of letters, as when a spreadsheet saves a plain CSV. Restore the "
            "caption, and save its file as 'CSV UTF-8'. If the question marks are meant, put a word right before "
            "them and a space after them."
        )
    return None


def _garbled_part(caption: str) -> str | None:
    if caption.isascii():
        return None
    if word := _GARBLED_WORD.search(caption):
        return word[0]
    characters: list[str] = _GARBLED_CHARACTER.findall(caption)
    return characters[0] if len(characters) > 1 else None


def _has_lost_letters(caption: str) -> bool:
    """Recognise text saved in a legacy encoding, which puts a question mark for each character that it lacks."""
    if caption.encode("cp1252", "replace").count(b"?") > caption.count("?"):
        return False  # it still has characters that Windows-1252 lacks, so it was not saved in that encoding
    text = _without_question_tags(_URL.sub("", caption))
    letters = sum(character.isalpha() for character in text)
    if not letters:
        return "?" in text
    return any(_stands_for_letters(marks, letters) for marks in _QUESTION_MARKS.finditer(text))


def _without_question_tags(text: str) -> str:
    """Remove "?" and "??" from a list of tags. Taggers of drawings write each once, for marks over a puzzled head."""
    tags = [tag.strip() for tag in text.split(",")]
    others = [tag for tag in tags if tag not in ("?", "??")]
    if len(others) >= _MIN_TAGS and tags.count("?") <= 1 and tags.count("??") <= 1:
        return ", ".join(others)
    return text


def _stands_for_letters(marks: re.Match[str], letters_in_caption: int) -> bool:
    """Tell whether a run of question marks replaces lost letters, or is punctuation, by the text on each side."""
    count = len(marks[0])
    before = marks.string[max(0, marks.start() - 2) : marks.start()].rjust(2)
    after = marks.string[marks.end() : marks.end() + 1] or " "
    if after.islower():  # Krak?w
        return True
    if before[1].isalnum() or before[1] in "!)]”’»":  # after a word, as in What???, only a very long run is lost text
        return count > max(2 * _MAX_EMPHASIS_MARKS, letters_in_caption)
    if count > _MAX_EMPHASIS_MARKS:
        return True
    if before[1] in _OPENING_QUOTES and after in _CLOSING_QUOTES:  # a sign that says "???"
        return False
    if before.strip() in ("", ","):  # a whole item of a list of tags
        return count > 1 or after == "," or marks.end() == len(marks.string)
    return count > 1 and marks.end() < len(marks.string)  # French puts a space before its question marks
