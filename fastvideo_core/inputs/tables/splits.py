"""Finds each entry's split (train, validation or test) from a column, a file name or a folder, and holds splits out."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from fastvideo_core.files.locations import is_local
from fastvideo_core.inputs.entry import Entry, Unused
from fastvideo_core.inputs.tables.columns import parse_bool

VAGUE_SPLIT_COLUMNS = ("subset", "set", "partition", "phase")  # these often hold something other than a split
SPLIT_COLUMNS = ("split", "data_split", "dataset_split", "split_name", *VAGUE_SPLIT_COLUMNS)
# Boolean columns, each with the value that holds a row out and the split that such a row belongs to.
_FLAG_COLUMNS = {
    "is_test": (True, "test"),
    "is_eval": (True, "test"),
    "is_val": (True, "validation"),
    "is_validation": (True, "validation"),
    "is_train": (False, "validation"),
}
_SPLIT_WORDS = {
    "train": "train training trainval",
    "validation": "val valid validation validate dev",
    "test": "test testing eval evaluation holdout heldout",
}
_SPLIT_OF = {word: split for split, words in _SPLIT_WORDS.items() for word in words.split()}
_SPLIT_FOLDER = re.compile(
    r"(?:(?:videos?|clips|images|data)[-_ ])?([a-z]+)(?:[-_ ]?(?:set|split|data|videos?|clips|images|\d+))?"
)


def may_name_a_split(column: str) -> bool:
    return column in SPLIT_COLUMNS or bool(re.search(r"split|^(is_)?(train|test|val|valid|validation|eval)$", column))


def split_in(name: str) -> str | None:
    """Return the split that a cell or a file name contains as a word, as Hugging Face does."""
    found = {_SPLIT_OF.get(word) for word in re.findall(r"[a-z]+", name.lower().replace("held_out", "heldout"))}
    return next((split for split in _SPLIT_WORDS if split in found), None)


@dataclass(frozen=True)
class SplitColumns:
    """The columns that give a table's splits: one that names the split, and boolean ones such as `is_test`."""

    name_column: str | None
    flag_columns: Sequence[str]

    @classmethod
    def of(cls, names: Collection[str], rows: Sequence[Mapping[str, Any]]) -> "SplitColumns | None":
        candidates = (name for name in SPLIT_COLUMNS if name in names)
        name_column = next((name for name in candidates if any(split_in(str(row.get(name))) for row in rows)), None)
        flag_columns = [name for name in _FLAG_COLUMNS if name in names]
        return cls(name_column, flag_columns) if name_column or flag_columns else None

    @property
    def names(self) -> list[str]:
        return [name for name in (self.name_column, *self.flag_columns) if name]

    def split(self, row: Mapping[str, Any]) -> str | None:
        if self.name_column and (split := split_in(str(row.get(self.name_column)))):
            return split
        for name in self.flag_columns:
            holds_out, split = _FLAG_COLUMNS[name]
            if parse_bool(row.get(name)) is holds_out:
                return split
        return None


def assign_split(entries: list[Entry], split: str | None) -> list[Entry]:
    if split is None:
        return entries
    return [
        entry if entry.details.split else replace(entry, details=entry.details.with_split(split)) for entry in entries
    ]


def without_held_out(entries: list[Entry], requested: Collection[str]) -> list[Entry]:
    """Mark the entries outside the `requested` splits as unused. They stay in the list, to be reported.

    By default only train is read, but an input that has no training samples is then read whole.
    """
    if "all" in requested:
        return entries
    wanted = requested or ("train",)
    splits = [entry.details.split or _split_of_folder(entry.file_name.rpartition("/")[0]) for entry in entries]
    if set(splits).issubset(wanted):
        return entries
    has_wanted = any(split in wanted and not entry.is_unused for entry, split in zip(entries, splits, strict=True))
    if not requested and not has_wanted:
        return entries
    return [
        entry if split in wanted or entry.is_unused else replace(entry, problem=Unused("held_out", split))
        for entry, split in zip(entries, splits, strict=True)
    ]


@lru_cache(4096)
def _split_of_folder(folder: str) -> str:
    """Return the split that a folder is named after, or train. Folders outside the input do not count."""
    if is_local(folder) and not folder.startswith(("..", "/")):
        for name in folder.lower().split("/"):
            match = _SPLIT_FOLDER.fullmatch(name)
            if match and match[1] in _SPLIT_OF and match[1] != "dev":  # a folder named dev does not count
                return _SPLIT_OF[match[1]]
    return "train"
