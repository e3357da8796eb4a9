"""Guesses from a LoRA's file name whether it is for the high-noise or the low-noise expert of a two-expert model.

A word that could mean something else, as in `high_heels`, never decides.
"""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

Expert = Literal["high", "low"]

EXPERTS: tuple[Expert, ...] = ("high", "low")  # also the folder names of the two experts' runs

# Words are separated by punctuation, by digits and by a change of case: wan22_HighNoise is wan, 22, High and Noise.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_A-Za-z]+")
# A name such as high_low or LowAndHighNoise, which is for both experts.
_BOTH = re.compile(r"(?<![a-z])(high[\W_]*(and)?[\W_]*low|low[\W_]*(and)?[\W_]*high)(noise)?(?![a-z])", re.IGNORECASE)
_OPPOSITES = {"high": "low", "low": "high", "hn": "ln", "ln": "hn", "h": "l", "l": "h"}

# Words that describe a file or its training, and not its subject. Numbers and single letters count as such too.
_TECHNICAL = re.compile(
    r"\d+|[a-z]|wan|ti|lora|lokr|loha|dora|model|expert|only|final|last|ep|epochs?|steps?|rank|dim|fp|bf|ver|version"
    r"|comfy|comfyui|diffusers|converted|resized|pruned|ema|seko|lightx|lightning|copy"
)
# If one of these words follows "high" or "low", the two describe the LoRA's subject, as in low_light.
_SUBJECT = re.compile(
    r"(light|poly|heel|angle|key|res|resolution|quality|contrast|speed|fashion|detail|motion|fps|school|five|tide"
    r"|tech|fi|def|definition|fantasy|kick|jump|rise|cut|waist|saturation|gravity|altitude)(s|ed|ing)?"
)


class ExpertMark(NamedTuple):
    expert: Expert
    is_certain: bool


def expert_mark(path: str, exists: Callable[[str], bool]) -> ExpertMark | None:
    """Find the expert in a file's name, or else in its folder's. `exists` tells whether another file is there."""
    parts = re.fullmatch(r"(?:(?:.*/)?(?P<folder>[^/]*)/)?(?P<stem>[^/]*?)(\.safetensors)?", path, re.DOTALL)
    assert parts
    uncertain_mark = None
    for part in ("stem", "folder"):
        if not parts[part]:
            continue
        if _BOTH.search(parts[part]):
            return uncertain_mark
        marks = _find_marks(path, *parts.span(part), exists)
        certain = {mark.expert for mark in marks if mark.is_certain}
        if len(certain) == 1:
            expert = certain.pop()
            return ExpertMark(expert, is_certain=uncertain_mark is None or uncertain_mark.expert == expert)
        if marks and not uncertain_mark:
            uncertain_mark = ExpertMark(marks[0].expert, is_certain=False)
    return uncertain_mark


def _find_marks(path: str, start: int, end: int, exists: Callable[[str], bool]) -> list[ExpertMark]:
    """List the words of `path[start:end]` that may name an expert."""
    matches = list(_WORD.finditer(path, start, end))
    words = [match[0].lower() for match in matches]
    marks = []
    for index, (match, word) in enumerate(zip(matches, words, strict=True)):
        previous_word = words[index - 1] if index else ""
        next_word = words[index + 1] if index + 1 < len(words) else ""
        expert: Expert = "high" if word.startswith("h") else "low"
        if word in ("highnoise", "lownoise") or (word in EXPERTS and next_word == "noise") or match[0] in ("HN", "LN"):
            marks.append(ExpertMark(expert, is_certain=True))
        elif word not in _OPPOSITES or _SUBJECT.fullmatch(next_word):
            continue
        elif len(word) == 1 and not (match[0].isupper() and previous_word and not next_word):
            continue  # a single letter counts only as a capital at the end
        elif exists(opposite_path(path, match)):  # the other expert's file is there too
            marks.append(ExpertMark(expert, is_certain=True))
        elif not next_word or _TECHNICAL.fullmatch(next_word):
            marks.append(ExpertMark(expert, is_certain=False))  # it describes no later word, as in style_high_v2
        elif _TECHNICAL.fullmatch(previous_word) or (match[0].isupper() and not path[start:end].isupper()):
            marks.append(ExpertMark(expert, is_certain=False))  # it stands apart, as in wan22_high_cat and my_HIGH_cat
    return marks


def opposite_path(path: str, word: re.Match[str]) -> str:
    """Return the path with the other expert's word, in the same case."""
    opposite = _OPPOSITES[word[0].lower()]
    if word[0].isupper():
        opposite = opposite.upper()
    elif word[0].istitle():
        opposite = opposite.title()
    return path[: word.start()] + opposite + path[word.end() :]
