"""Which of an input's entries count, and with which captions: exclusions, a trial's few, and the trigger word."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from fastvideo_core.downsample import shorten
from fastvideo_core.errors import RequestError
from fastvideo_core.files.listing import case_folded, stat
from fastvideo_core.files.locations import is_local, name_of, redact_url
from fastvideo_core.inputs.entry import Entry, InputReader, Unused
from fastvideo_core.inputs.samples.sample import Sample
from fastvideo_core.inputs.samples.settings import ScreeningSettings, is_list_file
from fastvideo_core.keys import key_of

# [trigger], and what people write for it: [Trigger Word], {trigger}, {{trigger_word}}, <trigger>.
_PLACEHOLDER = re.compile(
    r"(?:\$?\{{1,2}|\[{1,2}|[<［【]) ?trigger(?:[ _-]?(?:word|phrase|token))? ?(?:\}{1,2}|\]{1,2}|[>］】])",
    re.IGNORECASE,
)


def with_trigger_word(caption: str, word: str | None) -> str:
    """Put the word in the placeholder's place, or else before a caption that lacks it."""
    if not word or not caption:
        return caption
    caption = filled_in(caption, word)
    return caption if has_word(caption, word) else f"{word}, {caption}"


def filled_in(prompt: str, word: str | None, remedy: str = "Give the word with --trigger-word.") -> str:
    """Put the trigger word in place of each placeholder. Without a word, refuse a prompt that has one."""
    if word:
        return _PLACEHOLDER.sub(lambda _: word, prompt)
    if placeholder := _PLACEHOLDER.search(prompt):
        raise RequestError(
            f'"{shorten(prompt, 100)}" has the placeholder {placeholder[0]}, and no trigger word is known. {remedy}'
        )
    return prompt


def has_placeholder(prompt: str) -> bool:
    return bool(_PLACEHOLDER.search(prompt))


def has_word(text: str, word: str) -> bool:
    """Scripts without spaces have no bounds of a word, so only Latin letters and digits count as going on with it."""
    return bool(re.search(rf"(?<![a-zA-Z0-9]){re.escape(word)}(?![a-zA-Z0-9])", text))


def without_excluded(entries: Sequence[Entry], settings: ScreeningSettings) -> Sequence[Entry]:
    """Mark the entries that `--exclude` names as unused, and add a notice for each pattern that names none."""
    if not settings.exclude:
        return entries
    patterns = {
        case_folded(each.replace("\\", "/")).removeprefix("./").rstrip("/"): each for each in _patterns(settings)
    }
    wild, unmatched, result = [each for each in patterns if {*"*?["} & {*each}], dict(patterns), []
    for entry in entries:
        names = _names_of(entry)
        matched = names & patterns.keys() | {each for each in wild if any(fnmatchcase(name, each) for name in names)}
        for pattern in matched:
            unmatched.pop(pattern, None)
        result.append(replace(entry, problem=Unused("excluded")) if matched and not entry.is_unused else entry)
    said = (f"'{redact_url(each)}' matches no file of the input." for each in unmatched.values())
    return result + [Entry.notice("--exclude", each) for each in said]


def _patterns(settings: ScreeningSettings) -> list[str]:
    patterns = []
    for given in settings.exclude:
        if is_list_file(given) and (file := stat(given)):
            lines = InputReader(settings, settings.cache).text(name_of(given), file).split("\n")
            patterns += [pattern for line in lines if (pattern := line.strip()) and not pattern.startswith("# ")]
        elif is_list_file(given) and not {*"*?["} & {*given}:
            raise RequestError(f"The list {given} does not exist. Check --exclude, which takes clips' names or a list.")
        else:
            patterns.append(given)
    return patterns


def _names_of(entry: Entry) -> set[str]:
    """Return what a user may call it by: its path, its name and its folders, in the input or on the disk."""
    path = PurePosixPath(case_folded(entry.file_name))
    names = {str(path), *path.parts, *map(str, path.parents)} - {".", "/"}
    if entry.file and is_local(entry.file.url):
        place = PurePosixPath(case_folded(entry.file.url))
        names |= {str(place), *map(str, place.parents[: len(path.parts) - 1])}
    elif entry.file and entry.file.offset is None:
        names.add(case_folded(entry.file.url))  # with the query, which may tell it from others of its name
    return names


def first_files(entries: Sequence[Entry], count: int, seed: int) -> Sequence[Entry]:
    """Return the entries of so many files. They are drawn by name, so that most stay when the input grows."""
    drawn = {*sorted({entry.file_name for entry in entries}, key=lambda name: key_of(seed, name, "trial"))[:count]}
    return [entry for entry in entries if entry.file_name in drawn]


def first_samples(samples: Sequence[Sample], count: int, seed: int) -> list[Sample]:
    """Draw one sample from each file in that same order, and then a second."""
    turns: dict[str, int] = {}
    places = []
    for sample in sorted(samples, key=lambda sample: key_of(seed, sample.id, "trial")):
        turns[sample.file_name] = turn = turns.get(sample.file_name, -1) + 1
        places.append((turn, key_of(seed, sample.file_name, "trial"), sample.id))
    drawn = {id for _, _, id in sorted(places)[:count]}
    return [sample for sample in samples if sample.id in drawn]
