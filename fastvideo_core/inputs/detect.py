"""Reads each `--input` location into a list of entries, one for each clip or prompt.

A layout is a way of listing clips, such as a metadata table. Every registered layout is tried, and an input that
matches none is read according to the types of its files. A `document` is an input that is one file, not a folder.
"""

import math
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fsspec.utils import glob_translate

from fastvideo_core.config.extensions import Extensions
from fastvideo_core.errors import FvflowError, RequestError
from fastvideo_core.files import archives, limits
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.cache import Cache, InputMetadata
from fastvideo_core.files.file import File
from fastvideo_core.files.listing import Folder, stat
from fastvideo_core.files.locations import is_http, is_local, join, name_of, parent, redact_url
from fastvideo_core.files.text import storable
from fastvideo_core.inputs.captions.sidecars import Sidecars
from fastvideo_core.inputs.entry import (
    CAPTION_SUFFIXES,
    HUB_ACCESS,
    Entry,
    InputFile,
    InputReader,
    Layout,
    LayoutInput,
    deduplicate_unused,
    describes_the_dataset,
    explain_read_errors,
    is_media,
    suffix_of,
)
from fastvideo_core.inputs.file_lookup import ListedClip, search_listed_files
from fastvideo_core.inputs.layouts.fastvideo import is_merge_list, merge_list
from fastvideo_core.inputs.prompts.options import content_lines, has_options
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.inputs.tables.columns import CAPTION_COLUMNS, captions_in
from fastvideo_core.inputs.tables.formats import COLUMNAR_SUFFIXES, TABLE_SUFFIXES, WORKBOOK_SUFFIXES
from fastvideo_core.inputs.tables.splits import assign_split, split_in, without_held_out
from fastvideo_core.inputs.tables.table import table_entries

LAYOUTS = Extensions("layout", Layout, "fastvideo_core.inputs.layouts")

_TABLE_LIKE_SUFFIXES = TABLE_SUFFIXES | WORKBOOK_SUFFIXES
_GLOB = re.compile(r"[*?\[]")
_BRACE_RANGE = re.compile(r"\{(\d{1,100})\.\.(\d{1,100})\}")


@explain_read_errors("The input")
def read_entries(settings: SourceSettings, cache: Cache, metadata: InputMetadata | None = None) -> list[Entry]:
    """List the entries of every input. With several inputs, file names are relative to their common folder."""
    reader = InputReader(settings, cache, metadata=metadata or InputMetadata())
    inputs = [
        (index, location, file)
        for index, pattern in enumerate(settings.input)
        for location, file in _expand_location(pattern)
    ]
    roots = [_root_path(location, file) for _, location, file in inputs]
    common_root = posixpath.commonpath(roots)
    by_input = defaultdict[int, list[Entry]](list)
    for (index, location, file), root in zip(inputs, roots, strict=True):
        folder = Folder(parent(location) if file else location)
        document = InputFile(name_of(location), file, folder) if file else None
        found = read_input(LayoutInput(folder, reader, document))
        came_from_pattern = location != settings.input[index]
        if file and came_from_pattern and not is_media(location):  # as *.csv may match test.csv
            found = assign_split(found, split_in(name_of(location)))
        by_input[index] += prefix_names(root.removeprefix(common_root).strip("/"), found)
    entries = [entry for found in by_input.values() for entry in without_held_out(found, settings.splits)]
    if reader.encoding_warnings:
        name, warning = min(reader.encoding_warnings.items())
        if len(reader.encoding_warnings) > 1:  # one notice covers all the files whose text encoding was guessed
            warning += f" So are {len(reader.encoding_warnings) - 1:,} more files."
        entries.append(Entry.notice(name, warning))
    return deduplicate_unused(entries, reader)


def _root_path(location: str, file: File | None) -> str:
    """Return the folder or archive that an input's names start from, as a relative path that includes any scheme."""
    root = parent(location) if file and not archives.is_archive(location) else location
    return root.replace("://", "/", 1).lstrip("/")


def _expand_location(location: str) -> list[tuple[str, File | None]]:
    """List (location, file) for each file that a location or pattern names. A folder gives (location, None)."""
    if file := stat(location):
        return [(location, file)]
    if is_local(location) and os.path.isdir(location):
        return [(location, None)]
    if match := _BRACE_RANGE.search(location):  # WebDataset's shard-{000..123}.tar
        spans = [sorted(map(int, ends)) for ends in _BRACE_RANGE.findall(location)]
        if math.prod(last - first + 1 for first, last in spans) > limits.MAX_VALUES:
            shown = redact_url(location)
            raise RequestError(f"{shown} is past the limit of {limits.MAX_VALUES:,} files. Narrow its range.")
        # Expand the first range here. The recursion expands any others.
        numbers = (str(number).zfill(len(match[1])) for number in range(spans[0][0], spans[0][1] + 1))
        return [expanded for number in numbers for expanded in _expand_location(location.replace(match[0], number, 1))]
    match = _GLOB.search(location)
    if match and not is_http(location):
        base = parent(location[: match.start()] + "x")  # the folder before the first wildcard; "x" stands for a name
        pattern = re.compile(glob_translate(location[len(base) :].lstrip("/")))
        if found := [(join(base, name), file) for name, file in Folder(base).files.items() if pattern.match(name)]:
            return list(found)
    if is_local(location):
        raise RequestError(f"The input {location} does not exist. Check the path, and that its disk is mounted.")
    return [(location, None)]


def read_input(source: LayoutInput) -> list[Entry]:
    """Read one file, folder or archive. Each file of a folder that is not used gets an `Unused` entry."""
    entries = _read_by_layout(source)
    return entries if source.document else entries + source.reader.unused_among(source.files, entries)


def _read_by_layout(source: LayoutInput) -> list[Entry]:
    """Read the input with the first layout that recognises it, or else by the types of its files."""
    document = source.document
    reader = source.reader
    if document and archives.is_archive(document.name):
        if reader.archives >= limits.MAX_ARCHIVE_NESTING:  # the number of archives around this one
            raise RequestError(
                f"{document.name} lies within {reader.archives} other archives, which is the limit. Unpack them "
                "yourself and give the folder."
            )
        reader.opened.add(document.file.place)
        unpacked = _enter_single_folder(Folder("", archives.members(document.file, reader.cache)))
        return read_input(LayoutInput(unpacked, replace(reader, archives=reader.archives + 1)))
    folder = source.folder
    if not source.files and not folder.refused:  # `refused` has the archive members that were too large to unpack
        where = "The archive" if folder.members else f"The input {redact_url(folder.location)}"
        remedy = HUB_ACCESS if folder.location.startswith("hf://") else "Check the path, and that its disk is mounted."
        raise RequestError(f"{where} is empty or does not exist. {remedy}")
    layouts = {name: LAYOUTS.load(name) for name in LAYOUTS.names}
    for order in sorted({layout.order for layout in layouts.values()}):
        results = {name: _try_layout(name, layout, source) for name, layout in layouts.items() if layout.order == order}
        found = {name: entries for name, entries in results.items() if entries is not None}
        if len(found) > 1:
            raise RequestError(
                f"The layouts {' and '.join(found)} each take {source}. Give one a lower order, or uninstall the rest."
            )
        if found:
            return found.popitem()[1]
    return _read_file(document, reader) if document else _read_folder(source)


def _try_layout(name: str, layout: Layout, source: LayoutInput) -> list[Entry] | None:
    """Return the entries that a layout makes of the input, or None if the input does not have that layout."""
    try:
        clips = layout.read(source)
        if clips is None:
            return None
        if not isinstance(clips, Sequence):  # a generator cannot return None, so it would match every input
            raise TypeError(f"it must return a list or None, not a {type(clips).__name__}")
        listed = []
        for path, captions in (clip for clip in clips if not isinstance(clip, Entry)):
            cell = list(captions) if isinstance(captions, tuple) else captions
            listed.append(ListedClip(str(path or ""), captions_in(cell, str(source))))
    except storage_errors(FvflowError, MemoryError):
        raise
    except Exception as error:
        raise RequestError(
            f"The layout '{name}' failed on {source} ({describe_error(error)}). Fix the input, or else the layout."
        ) from error
    entries = [clip for clip in clips if isinstance(clip, Entry)]
    if listed:  # a layout gives paths, so missing files are not sought in other subfolders or archives
        entries += search_listed_files(source.reader.media_root(source.folder), listed, source.reader, deeply=False)
    return entries


def _read_file(document: InputFile, reader: InputReader) -> list[Entry]:
    """Read a single file: a table, a clip with its caption file, a merge list, or one prompt on each line."""
    if suffix_of(document.name) in _TABLE_LIKE_SUFFIXES:
        return table_entries(document, reader)
    if is_media(document.name):
        stem = posixpath.splitext(document.name)[0]
        names = (base + suffix for base in (document.name, stem, f"{stem}.txt") for suffix in CAPTION_SUFFIXES)
        files = dict(document.folder.find(names).values()) | {document.name: document.file}
        return Sidecars(Folder("", archives.ArchiveMembers(files))).entries(reader)
    text = reader.text(document.name, document.file)
    if is_merge_list(text):  # FastVideo's merge.txt, with lines of `video_folder,annotation.json`
        return merge_list(document, reader)
    if _looks_like_a_table(text):
        return table_entries(document, reader)
    name = storable(document.name)
    lines = content_lines(text)
    for number, line in lines:
        if has_options(line):
            raise RequestError(
                f"{name}, line {number} has options such as --w or --d, and a dataset's prompts take none. Remove "
                "them, or give the file as --validation-dataset-file."
            )
    return [Entry(name, (line,)) for _, line in lines]


def _looks_like_a_table(text: str) -> bool:
    """Recognise a tab-separated table by its header. Excel's "Unicode Text" is one, named .txt."""
    cells = {cell.strip(' "').lower() for cell in text[:4096].partition("\n")[0].split("\t")}
    return len(cells) > 1 and bool(cells & set(CAPTION_COLUMNS))


def _read_folder(source: LayoutInput) -> list[Entry]:
    """Read a folder that matches no layout. Caption files are preferred, then archives, tables and prompt files."""
    if captions := source.named("captions.json"):
        return table_entries(captions, source.reader)
    sidecars = Sidecars(source.folder)
    if sidecars.has_captions:
        return sidecars.entries(source.reader)
    names = source.files
    tables = [name for name in names if suffix_of(name) in _TABLE_LIKE_SUFFIXES and not describes_the_dataset(name)]
    top_tables = [name for name in tables if "/" not in name]
    sharded_tables = [name for name in tables if _is_split_or_shard(name)]
    archive_names = [] if sidecars.clips else [name for name in names if archives.is_archive(name)]
    are_all_shards = set(top_tables) <= set(sharded_tables)
    if archive_names:  # the tables beside archives are read instead only if no archive has captions
        entries = read_each(source, archive_names)
        if not top_tables or any(entry.captions for entry in entries):
            return entries
    elif sharded_tables and are_all_shards:
        return read_each(source, sharded_tables)
    if len(top_tables) > 1 and not are_all_shards:
        raise RequestError(f"The input holds several tables ({', '.join(top_tables[:5])}). Give one as --input.")
    if top_tables:
        return read_each(source, top_tables)
    if not sidecars.clips and not source.folder.refused:
        return read_each(source, [name for name in names if suffix_of(name) == ".txt"])
    return sidecars.entries(source.reader)


def _is_split_or_shard(table: str) -> bool:
    """Recognise one of a dataset's several tables: train.csv and test.csv, or data/train-00000-of-00002.parquet."""
    is_numbered = suffix_of(table) in COLUMNAR_SUFFIXES and re.search(r"\d{4}", posixpath.basename(table))
    return bool(is_numbered or split_in(posixpath.basename(table)))


def read_each(source: LayoutInput, names: Sequence[str]) -> list[Entry]:
    """Read each of these files of a folder as an input of its own, and name its entries relative to the folder."""
    entries = []
    for name in names:
        document = source.at(name)
        found = _read_by_layout(LayoutInput(document.folder, source.reader, document))
        found = assign_split(found, split_in(document.name))
        entries += prefix_names(name if archives.is_archive(name) else posixpath.dirname(name), found)
    return entries


def _enter_single_folder(folder: Folder) -> Folder:
    """Step into an archive's only folder, so that a zipped folder gives the same samples as the folder itself."""
    names = [*folder.files, *folder.refused]
    top_names = {name.partition("/")[0] for name in names}
    return folder.below(top_names.pop()) if len(top_names) == 1 and all("/" in name for name in names) else folder


def prefix_names(subfolder: str, entries: list[Entry]) -> list[Entry]:
    if subfolder in ("", "."):
        return entries
    prefix = storable(subfolder)
    return [
        replace(entry, file_name=join(prefix, entry.file_name)) if is_local(entry.file_name) else entry
        for entry in entries
    ]
