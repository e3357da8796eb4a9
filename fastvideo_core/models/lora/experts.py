"""Which of two experts a LoRA's name says that it is for. A word that could mean something else never decides."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

Expert = Literal["high", "low"]

EXPERTS: tuple[Expert, ...] = ("high", "low")  # also the folders of a pair's two runs

# Words are separated by punctuation, by digits and by a change of case: wan22_HighNoise is wan, 22, High and Noise.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_A-Za-z]+")
_BOTH = re.compile(r"(?<![a-z])(high[\W_]*(and)?[\W_]*low|low[\W_]*(and)?[\W_]*high)(noise)?(?![a-z])", re.IGNORECASE)
_PARTNERS = {"high": "low", "low": "high", "hn": "ln", "ln": "hn", "h": "l", "l": "h"}

# Words that describe a file or its training, and not its subject. Numbers and single letters count as such too.
_TECHNICAL = re.compile(
    r"\d+|[a-z]|wan|ti|lora|lokr|loha|dora|model|expert|only|final|last|ep|epochs?|steps?|rank|dim|fp|bf|ver|version"
    r"|comfy|comfyui|diffusers|converted|resized|pruned|ema|seko|lightx|lightning|copy"
)
# After one of these, high or low belongs to the subject.
_SUBJECT = re.compile(
    r"(light|poly|heel|angle|key|res|resolution|quality|contrast|speed|fashion|detail|motion|fps|school|five|tide"
    r"|tech|fi|def|definition|fantasy|kick|jump|rise|cut|waist|saturation|gravity|altitude)(s|ed|ing)?"
)


class ExpertMark(NamedTuple):
    """A word in a path that names an expert, or that may."""

    expert: Expert
    is_certain: bool


def expert_mark(path: str, exists: Callable[[str], bool]) -> ExpertMark | None:
    """Find the mark in a file's name, or else in its folder's. `exists` tells whether another file is there."""
    parts = re.fullmatch(r"(?:(?:.*/)?(?P<folder>[^/]*)/)?(?P<stem>[^/]*?)(\.safetensors)?", path, re.DOTALL)
    assert parts
    doubtful = None
    for part in ("stem", "folder"):
        if not parts[part]:
            continue
        if _BOTH.search(parts[part]):
            return doubtful
        marks = _marks(path, *parts.span(part), exists)
        certain = {mark.expert for mark in marks if mark.is_certain}
        if len(certain) == 1:
            expert = certain.pop()
            return ExpertMark(expert, is_certain=doubtful is None or doubtful.expert == expert)
        if marks and not doubtful:
            doubtful = ExpertMark(marks[0].expert, is_certain=False)
    return doubtful


def _marks(path: str, start: int, end: int, exists: Callable[[str], bool]) -> list[ExpertMark]:
    matches = list(_WORD.finditer(path, start, end))
    words = [match[0].lower() for match in matches]
    marks = []
    for at, (match, word) in enumerate(zip(matches, words, strict=True)):
        before = words[at - 1] if at else ""
        after = words[at + 1] if at + 1 < len(words) else ""
        expert: Expert = "high" if word.startswith("h") else "low"
        if word in ("highnoise", "lownoise") or (word in EXPERTS and after == "noise") or match[0] in ("HN", "LN"):
            marks.append(ExpertMark(expert, is_certain=True))
        elif word not in _PARTNERS or _SUBJECT.fullmatch(after):
            continue
        elif len(word) == 1 and not (match[0].isupper() and before and not after):
            continue  # a single letter counts only as a capital at the end
        elif exists(_with_partner(path, match)):
            marks.append(ExpertMark(expert, is_certain=True))
        elif not after or _TECHNICAL.fullmatch(after):
            marks.append(ExpertMark(expert, is_certain=False))  # it describes no word after it, as in style_high_v2
        elif _TECHNICAL.fullmatch(before) or (match[0].isupper() and not path[start:end].isupper()):
            marks.append(ExpertMark(expert, is_certain=False))  # it stands apart, as in wan22_high_cat and my_HIGH_cat
    return marks


def _with_partner(path: str, word: re.Match[str]) -> str:
    """Return the path with the other expert's word, in the same case."""
    partner = _PARTNERS[word[0].lower()]
    if word[0].isupper():
        partner = partner.upper()
    elif word[0].istitle():
        partner = partner.title()
    return path[: word.start()] + partner + path[word.end() :]
