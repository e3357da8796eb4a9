"""Which split a sample belongs to, by a column, its table's name or its folder; and holding the others out."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from fastvideo_core.files.locations import is_local
from fastvideo_core.inputs.entry import Entry, Unused
from fastvideo_core.inputs.tables.columns import parse_bool

VAGUE_SPLIT_COLUMNS = ("subset", "set", "partition", "phase")  # these may as well hold something else
SPLIT_COLUMNS = ("split", "data_split", "dataset_split", "split_name", *VAGUE_SPLIT_COLUMNS)
# Columns of true or false, each with the value that holds a row out, and the split that it then is in.
_FLAG_COLUMNS = {
    "is_test": (True, "test"),
    "is_eval": (True, "test"),
    "is_val": (True, "validation"),
    "is_validation": (True, "validation"),
    "is_train": (False, "validation"),
}
_WORDS = {
    "train": "train training trainval",
    "validation": "val valid validation validate dev",
    "test": "test testing eval evaluation holdout heldout",
}
_SPLIT_OF = {word: split for split, words in _WORDS.items() for word in words.split()}
_FOLDER = re.compile(
    r"(?:(?:videos?|clips|images|data)[-_ ])?([a-z]+)(?:[-_ ]?(?:set|split|data|videos?|clips|images|\d+))?"
)


def may_name_a_split(column: str) -> bool:
    return column in SPLIT_COLUMNS or bool(re.search(r"split|^(is_)?(train|test|val|valid|validation|eval)$", column))


def split_in(name: str) -> str | None:
    """Find the split that a cell or the name of a table or archive has as a word, as Hugging Face does."""
    found = {_SPLIT_OF.get(word) for word in re.findall(r"[a-z]+", name.lower().replace("held_out", "heldout"))}
    return next((split for split in _WORDS if split in found), None)


def flag_columns(names: Collection[str]) -> list[str]:
    return [name for name in _FLAG_COLUMNS if name in names]


def split_by_flags(row: Mapping[str, Any], flags: Sequence[str]) -> str | None:
    """Return the split in which a column such as `is_test` holds the row out."""
    for name in flags:
        holds_out, split = _FLAG_COLUMNS[name]
        if parse_bool(row.get(name)) is holds_out:
            return split
    return None


def in_split(entries: list[Entry], split: str | None) -> list[Entry]:
    """Give the split to those entries that do not state their own."""
    if split is None:
        return entries
    return [each if each.details.split else replace(each, details=each.details.in_split(split)) for each in entries]


def without_held_out(entries: list[Entry], wanted: Collection[str], *, is_asked: bool) -> list[Entry]:
    """Mark the entries of other splits as unused. Unless `is_asked`, an input of nothing else is taken as it is."""
    splits = [each.details.split or _of_folder(each.file_name.rpartition("/")[0]) for each in entries]
    if set(splits).issubset(wanted):
        return entries
    if not is_asked and not any(
        split in wanted and not each.is_unused for each, split in zip(entries, splits, strict=True)
    ):
        return entries
    return [
        each if split in wanted or each.is_unused else replace(each, problem=Unused("held_out", split))
        for each, split in zip(entries, splits, strict=True)
    ]


@lru_cache(4096)
def _of_folder(folder: str) -> str:
    """A folder must be named for nothing but its split. What lies outside the input is not judged."""
    if is_local(folder) and not folder.startswith(("..", "/")):
        for name in folder.lower().split("/"):
            if (match := _FOLDER.fullmatch(name)) and match[1] in _SPLIT_OF and match[1] != "dev":
                return _SPLIT_OF[match[1]]
    return "train"
