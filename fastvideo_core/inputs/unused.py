"""Accounting for what an input holds beside its samples."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from fastvideo_core.downsample import shorten
from fastvideo_core.files.file import File
from fastvideo_core.files.text import storable
from fastvideo_core.inputs.entry import CAPTION_SUFFIXES, Entry, InputReader, Unused, is_media, suffix_of

_NAMED = 5
_ROWS = ("held_out", "not_kept")  # the other kinds are of files
_ABOUT_THE_DATASET = re.compile(r"(readme|licen[cs]e|notice|citation)(\..*)?|(dataset_(infos?|dict)|state)\.json", re.I)
_SENTENCES = {
    "unlisted": "media files that no row names ({}). List them, or move them away.",
    "caption": "caption files that no clip uses ({}). Each must have its clip's name.",
    "unknown": "files of no kind that is read ({}). Caption one that is a clip; give a table or config as --input.",
    "thumbnail": "pictures that share a video's caption, as thumbnails do ({}). To train on one, caption it apart.",
    "other_column": "files in a second media column ({}). To train on those instead, give --path-column.",
    "not_kept": "rows whose keep is false ({}). To train on one, make that true.",
    "excluded": "what --exclude names ({}).",
    "held_out": "samples of the {splits} split ({}). To train on them too, give --splits train,{splits_flag}.",
}


def describes_the_dataset(name: str) -> bool:
    return bool(_ABOUT_THE_DATASET.fullmatch(posixpath.basename(name)))


def unused_among(files: Mapping[str, File], entries: Sequence[Entry], reader: InputReader) -> list[Entry]:
    """Make an entry of each file that was neither read nor taken as a clip."""
    named = {entry.file_name for entry in entries}
    return [
        Entry(storable(name), (), file, Unused(_kind_of(name)))
        for name, file in files.items()
        if name not in named and file.place not in reader.opened and not describes_the_dataset(name)
        if storable(name) not in named
    ]


def _kind_of(name: str) -> Literal["unlisted", "caption", "unknown"]:
    return "unlisted" if is_media(name) else "caption" if suffix_of(name) in CAPTION_SUFFIXES else "unknown"


def deduplicate_unused(entries: list[Entry], reader: InputReader) -> list[Entry]:
    """Drop the files that one table or input left and another used, and name each of the rest once."""
    left = [
        each for each in entries if each.problem and isinstance(each.problem, Unused) and each.problem.kind not in _ROWS
    ]
    if not left:
        return entries
    kept = [each for each in entries if not isinstance(each.problem, Unused) or each.problem.kind in _ROWS]
    taken = reader.opened.union(file.place for each in kept if each.file for file in each.file.pictures or [each.file])
    for each in sorted(
        left, key=lambda each: each.problem in (Unused("unlisted"), Unused("caption"), Unused("unknown"))
    ):
        if (place := each.file.place if each.file else each.problem) not in taken:
            taken.add(place)
            kept.append(each)
    return kept


@dataclass(frozen=True)
class UnusedFiles:
    """What an input holds that makes no sample."""

    names: Mapping[str, list[str]]  # by kind
    warnings: Sequence[str]

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "UnusedFiles":
        names, splits, notices = defaultdict[str, list[str]](list), set[str](), []
        for each in entries:
            if isinstance(unused := each.problem, Unused) and unused.kind == "notice":
                notices.append(f"{each.file_name}: {unused.detail}")
            elif isinstance(unused, Unused):
                names[unused.kind].append(each.file_name)
                splits |= {unused.detail} - {""}
        which = {"splits": " or ".join(sorted(splits)), "splits_flag": ",".join(sorted(splits))}
        sentences = [
            "Left out: " + _SENTENCES[kind].format(count_with_examples(names[kind]), **which) for kind in names
        ]
        return cls(dict(names), [*sentences, *notices[:20]])

    @property
    def counts(self) -> dict[str, int]:
        return {kind: len(names) for kind, names in self.names.items()}


def count_with_examples(names: Sequence[str]) -> str:
    first = ", ".join(shorten(name, 200) for name in names[:_NAMED])
    return f"{len(names):,}: {first}" + ", ..." * (len(names) > _NAMED)
