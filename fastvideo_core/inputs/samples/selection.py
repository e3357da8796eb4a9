"""Applies the user's choices to an input's entries.

These are which entries to use (--exclude, --max-samples), the trigger word in their captions (--trigger-word), and
which table columns to store in the dataset (--keep-columns).
"""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from glob import has_magic
from pathlib import PurePosixPath
from typing import Any

from fastvideo_core.config.settings import suggest_name
from fastvideo_core.dataset.schemas import LOSS_MASK, SCHEMAS, TensorColumn
from fastvideo_core.downsample import shorten
from fastvideo_core.errors import RequestError
from fastvideo_core.files.listing import case_folded, stat
from fastvideo_core.files.locations import is_http, is_local, name_of, redact, redact_url
from fastvideo_core.files.text import storable
from fastvideo_core.inputs.entry import Entry, InputReader, Unused
from fastvideo_core.inputs.samples.sample import InputSample
from fastvideo_core.inputs.samples.settings import ScreeningSettings, is_list_file
from fastvideo_core.inputs.tables.columns import column_key, is_blank
from fastvideo_core.keys import key_of
from fastvideo_core.models.control import CONTROL_LATENT

# [trigger], and what people write for it: [Trigger Word], {trigger}, {{trigger_word}}, <trigger>.
_PLACEHOLDER = re.compile(
    r"(?:\$?\{{1,2}|\[{1,2}|[<［【]) ?trigger(?:[ _-]?(?:word|phrase|token))? ?(?:\}{1,2}|\]{1,2}|[>］】])",
    re.IGNORECASE,
)

_RESERVED_NAMES = {
    name for schema in SCHEMAS.values() for column in schema.columns for name in (column.name, *column.stored_as)
}
_RESERVED_NAMES |= {"latents_normalized", "text_attention_mask", LOSS_MASK, *TensorColumn(LOSS_MASK, None).stored_as}
_RESERVED_NAMES |= {CONTROL_LATENT, *TensorColumn(CONTROL_LATENT, None).stored_as}
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,17})")  # 007 stays text
_DECIMAL = re.compile(r"-?(0|[1-9]\d{0,14})?(\.\d+)?([eE][-+]?\d\d?)?")
_BOOLEANS = {"true": True, "false": False}


def with_trigger_word(caption: str, word: str | None) -> str:
    """Put the trigger word in place of a placeholder such as [trigger], or else before a caption that lacks it."""
    if not word or not caption:
        return caption
    caption = fill_trigger_placeholder(caption, word)
    return caption if has_word(caption, word) else f"{word}, {caption}"


def without_placeholder(caption: str) -> str:
    """Remove each placeholder for the trigger word, with a comma that follows it."""
    if not has_placeholder(caption):
        return caption
    return re.sub(rf"(?:{_PLACEHOLDER.pattern}),? ?", "", caption, flags=re.IGNORECASE).strip(" ,")


def fill_trigger_placeholder(prompt: str, word: str | None, remedy: str = "Give the word with --trigger-word.") -> str:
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
    """Find a whole word. Only Latin letters and digits can continue one, since some scripts have no spaces."""
    return bool(re.search(rf"(?<![a-zA-Z0-9]){re.escape(word)}(?![a-zA-Z0-9])", text))


def without_excluded(entries: Sequence[Entry], settings: ScreeningSettings) -> Sequence[Entry]:
    """Mark the entries that `--exclude` names as unused, and add a notice for each pattern that names none."""
    if not settings.exclude:
        return entries
    patterns = {
        case_folded(text.replace("\\", "/")).removeprefix("./").rstrip("/"): text for text in _read_patterns(settings)
    }
    globs = [pattern for pattern in patterns if has_magic(pattern)]
    unmatched = dict(patterns)
    result = []
    for entry in entries:
        names = _names_of(entry)
        matched = names & patterns.keys()
        matched.update(pattern for pattern in globs if any(fnmatchcase(name, pattern) for name in names))
        for pattern in matched:
            unmatched.pop(pattern, None)
        result.append(replace(entry, problem=Unused("excluded")) if matched and not entry.is_unused else entry)
    messages = (f"'{redact_url(text)}' matches no file of the input." for text in unmatched.values())
    return result + [Entry.notice("--exclude", message) for message in messages]


def _read_patterns(settings: ScreeningSettings) -> list[str]:
    """List the patterns of --exclude, with each list file replaced by its lines."""
    patterns = []
    for exclusion in settings.exclude:
        is_list = is_list_file(exclusion)
        file = stat(exclusion) if is_list else None
        if file:
            lines = InputReader(settings, settings.cache).text(name_of(exclusion), file).split("\n")
            patterns += [line for line in map(str.strip, lines) if line and not line.startswith("# ")]
        elif is_list and not has_magic(exclusion):
            raise RequestError(
                f"The list {exclusion} does not exist. Check --exclude, which takes clips' names or a list."
            )
        else:
            patterns.append(exclusion)
    return patterns


def _names_of(entry: Entry) -> set[str]:
    """Return the names by which a user may exclude an entry: its path, name and folders, in the input or on disk."""
    path = PurePosixPath(case_folded(entry.file_name))
    names = {str(path), *path.parts, *map(str, path.parents)} - {".", "/"}
    if entry.file and is_local(entry.file.url):
        place = PurePosixPath(case_folded(entry.file.url))
        names |= {str(place), *map(str, place.parents[: len(path.parts) - 1])}
    elif entry.file and entry.file.offset is None:
        names.add(case_folded(entry.file.url))  # including the query, which may be all that tells two URLs apart
    return names


def draw_trial_files(entries: Sequence[Entry], count: int, seed: int) -> Sequence[Entry]:
    """Return the entries of `count` files, for --max-samples. A hash of the names keeps the draw stable."""
    selected = {*sorted({entry.file_name for entry in entries}, key=lambda name: key_of(seed, name, "trial"))[:count]}
    return [entry for entry in entries if entry.file_name in selected]


def draw_trial_samples(samples: Sequence[InputSample], count: int, seed: int) -> list[InputSample]:
    """Draw `count` samples: one from each file in the order of `draw_trial_files`, then a second, and so on.

    Samples for regularisation come last, since nothing can be trained on those alone.
    """
    rounds = Counter[str]()  # how many samples of each file have been ranked so far
    ranks = []
    for sample in sorted(samples, key=lambda sample: key_of(seed, sample.id, "trial")):
        rounds[sample.file_name] += 1
        ranks.append((sample.is_reg, rounds[sample.file_name], key_of(seed, sample.file_name, "trial"), sample.id))
    selected = {id for *_, id in sorted(ranks)[:count]}
    return [sample for sample in samples if sample.id in selected]


class KeptColumns:
    """The columns of --keep-columns, each with the narrowest type that holds all of its cells."""

    def __init__(self, entries: Sequence[Entry], requested: Collection[str], extra_parts: Collection[str] = ()) -> None:
        cell_types: dict[str, set[str]] = {}
        if requested:
            for entry in entries:
                for name, cell in (entry.details.kept or {}).items():
                    types = cell_types.setdefault(name, set())
                    if not is_blank(cell):
                        types.add(_cell_type(cell))
        for name in {column_key(name) for name in requested} - cell_types.keys() - {"all"}:
            hint = suggest_name(name, cell_types)
            raise RequestError(f"The input has no column '{name}'.{hint} Take it off --keep-columns.")
        self._names: dict[str, str] = {}  # the name in the dataset, by the name in the table
        prefixes = tuple(extra_parts)
        mark = "_" if "source_".startswith(prefixes) else "source_"  # the mark itself must not look like a part
        for name in sorted(cell_types):  # prefix a name that could collide with another column of the dataset
            stored = storable(name)
            while stored in _RESERVED_NAMES or stored.startswith(prefixes) or (stored != name and stored in cell_types):
                stored = mark + stored
            self._names[name] = stored
        self.types = {stored: _common_type(cell_types[name]) for name, stored in self._names.items()}

    def values(self, entry: Entry) -> Mapping[str, Any] | None:
        if not self._names:
            return None
        cells = entry.details.kept or {}
        return {stored: _convert_cell(cells.get(name), self.types[stored]) for name, stored in self._names.items()}


def _cell_type(cell: Any) -> str:
    text = str(cell).strip()
    if text.lower() in _BOOLEANS:
        return "bool"
    if isinstance(cell, float):
        return "float" if math.isfinite(cell) else "str"
    if _INTEGER.fullmatch(text):
        return "int"
    return "float" if re.match(r"-?\.?\d", text) and _DECIMAL.fullmatch(text) else "str"


def _common_type(types: set[str]) -> str:
    if len(types) == 1:
        return next(iter(types))
    return "float" if types == {"int", "float"} else "str"


def _convert_cell(cell: Any, type_name: str) -> Any:
    if is_blank(cell):
        return None
    if type_name == "bool":
        return _BOOLEANS[str(cell).strip().lower()]
    if type_name != "str":
        return int(cell) if type_name == "int" else float(cell)
    text = json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else str(cell)
    return storable(redact(redact_url(text) if is_http(text) else text))
