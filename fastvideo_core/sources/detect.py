"""From `--input` to entries: finds out which layout each location has, and reads it."""

import logging
import math
import os
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fsspec.utils import glob_translate

from fastvideo_core.errors import RequestError
from fastvideo_core.files import archives, limits
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.file import File, stat
from fastvideo_core.files.folder import Folder
from fastvideo_core.files.locations import is_http, is_local, join, name_of, parent, redact
from fastvideo_core.files.text import storable
from fastvideo_core.sources import layouts
from fastvideo_core.sources.columns import CAPTION_COLUMNS
from fastvideo_core.sources.entry import HUB_ACCESS, Document, Entry, Reader, explaining_refusals, is_media, suffix_of
from fastvideo_core.sources.settings import SourceSettings
from fastvideo_core.sources.sidecar import caption_files, sidecars
from fastvideo_core.sources.tables import TABLE_SUFFIXES, WORKBOOK_SUFFIXES

log = logging.getLogger(__name__)

_GLOB = re.compile(r"[*?\[]")
_BRACE_RANGE = re.compile(r"\{(\d{1,100})\.\.(\d{1,100})\}")


@explaining_refusals("The input")
def read_entries(settings: SourceSettings, cache: Cache) -> list[Entry]:
    """The entries of every input. With several, names are relative to the folder that they have in common."""
    reader = Reader(settings, cache)
    inputs = [each for location in settings.input for each in _expand(location)]
    roots = [parent(location) if file and not archives.is_archive(location) else location for location, file in inputs]
    common = posixpath.commonpath([root.replace("://", "/", 1).lstrip("/") for root in roots])
    entries = []
    for (location, file), root in zip(inputs, roots, strict=True):
        found = _read_file(Document(name_of(location), file, Folder(parent(location))), reader) if file else None
        found = _read_folder(Folder(location), reader) if found is None else found
        entries += _below(root.replace("://", "/", 1).lstrip("/").removeprefix(common).strip("/"), found)
    return entries


def _expand(location: str) -> list[tuple[str, File | None]]:
    """The files that a location or pattern names, or the location itself if it is a folder."""
    if file := stat(location):
        return [(location, file)]
    if is_local(location) and os.path.isdir(location):
        return [(location, None)]
    if match := _BRACE_RANGE.search(location):  # WebDataset's shard-{000..123}.tar
        spans = [sorted(map(int, ends)) for ends in _BRACE_RANGE.findall(location)]
        if math.prod(last - first + 1 for first, last in spans) > limits.MAX_VALUES:
            raise RequestError(
                f"{redact(location)} is past the limit of {limits.MAX_VALUES:,} files. Narrow its range."
            )
        numbers = (str(number).zfill(len(match[1])) for number in range(spans[0][0], spans[0][1] + 1))
        return [each for number in numbers for each in _expand(location.replace(match[0], number, 1))]
    if (match := _GLOB.search(location)) and not is_http(location):
        base = parent(location[: match.start()] + "x")
        pattern = re.compile(glob_translate(location[len(base) :].lstrip("/")))
        if found := [(join(base, name), file) for name, file in Folder(base).files.items() if pattern.match(name)]:
            return list(found)
    if is_local(location):
        raise RequestError(f"The input {location} does not exist. Check the path, and that its disk is mounted.")
    return [(location, None)]


def _read_file(document: Document, reader: Reader) -> list[Entry]:
    name = document.name.lower()
    if archives.is_archive(name):
        if reader.archives >= limits.MAX_ARCHIVE_NESTING:
            raise RequestError(
                f"{document.name} lies within {reader.archives} other archives, which is the limit. Unpack them "
                "yourself and give the folder."
            )
        reader = replace(reader, archives=reader.archives + 1)
        return _read_folder(_without_wrapper(Folder("", archives.members(document.file, reader.cache))), reader)
    if suffix_of(name) in TABLE_SUFFIXES | WORKBOOK_SUFFIXES:
        return layouts.table(document, reader)
    if is_media(name):
        caption = layouts.sibling(document.folder, [posixpath.splitext(document.name)[0] + ".txt"])
        files = {each.name: each.file for each in (document, caption) if each}
        return sidecars(Folder("", archives.Members(files)), reader)
    if name in layouts.PATH_LISTS:
        return layouts.paired_lists(document, reader)
    text = reader.text(document.name, document.file)
    if name == "merge.txt" or layouts.is_merge_list(text):
        return layouts.merge_list(document, reader)
    if _looks_like_a_table(text):
        return layouts.table(document, reader)
    return layouts.prompts(document.name, text)


def _looks_like_a_table(text: str) -> bool:
    """Excel's "Unicode Text" is a tab-separated table named .txt."""
    cells = {cell.strip(' "').lower() for cell in text[:4096].partition("\n")[0].split("\t")}
    return len(cells) > 1 and bool(cells & set(CAPTION_COLUMNS))


def _read_folder(folder: Folder, reader: Reader) -> list[Entry]:
    names = list(folder.files)
    if not names and not folder.refused:
        where = "The archive" if folder.members else f"The input {redact(folder.location)}"
        remedy = HUB_ACCESS if folder.location.startswith("hf://") else "Check the path, and that its disk is mounted."
        raise RequestError(f"{where} is empty or does not exist. {remedy}")
    if metadata := [name for name in names if _is_metadata(name)]:
        for subfolder, count in Counter(map(posixpath.dirname, metadata)).items():
            if count > 1:
                rivals = " and ".join(name for name in metadata if posixpath.dirname(name) == subfolder)
                raise RequestError(f"The input holds both {rivals}. Give the one that you mean as --input.")
        try:
            return _read_each(folder, metadata, reader)
        except layouts.NoCaptionsError as error:  # it describes the dataset, or holds scores
            if not any(caption_files(folder).values()):
                raise
            log.warning("%s Using the caption files beside the clips instead.", error)
    top = {name.lower(): name for name in names if "/" not in name}
    for index in ("merge.txt", layouts.ANNOTATION, *layouts.PATH_LISTS, "captions.json"):
        if index in top:
            return _read_each(folder, [top[index]], reader)

    clips = caption_files(folder)
    if not any(clips.values()):
        tables = [name for name in top.values() if suffix_of(name) in TABLE_SUFFIXES | WORKBOOK_SUFFIXES]
        if not clips and (packed := [name for name in names if archives.is_archive(name)]):
            return _read_each(folder, packed, reader)
        if len(tables) == 1:
            return _read_each(folder, tables, reader)
        if tables:
            raise RequestError(f"The input holds several tables ({', '.join(tables[:5])}). Give one as --input.")
        if not clips and not folder.refused:
            return _read_each(folder, [name for name in names if suffix_of(name) == ".txt"], reader)
    return sidecars(folder, reader)


def _is_metadata(name: str) -> bool:
    stem, suffix = posixpath.splitext(posixpath.basename(name).lower())
    return stem == "metadata" and suffix in TABLE_SUFFIXES


def _read_each(folder: Folder, names: Sequence[str], reader: Reader) -> list[Entry]:
    entries = []
    for name in names:
        subfolder, base = posixpath.split(name)
        found = _read_file(Document(base, folder.files[name], folder.below(subfolder)), reader)
        entries += _below(name if archives.is_archive(name) else subfolder, found)
    return entries


def _without_wrapper(folder: Folder) -> Folder:
    """Zipping a folder puts its name in front of every member; the same folder unzipped gives the same samples."""
    names = [*folder.files, *folder.refused]
    tops = {name.partition("/")[0] for name in names}
    return folder.below(tops.pop()) if len(tops) == 1 and all("/" in name for name in names) else folder


def _below(subfolder: str, entries: list[Entry]) -> list[Entry]:
    if not subfolder:
        return entries
    prefix = storable(subfolder)
    return [
        replace(entry, file_name=join(prefix, entry.file_name)) if is_local(entry.file_name) else entry
        for entry in entries
    ]
