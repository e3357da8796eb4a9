"""From `--input` to entries: finds out which layout each location has, and reads it."""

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
    PathAndCaptions,
    explaining_refusals,
    is_media,
    suffix_of,
)
from fastvideo_core.inputs.file_lookup import ListedClip, searched_entries
from fastvideo_core.inputs.layouts.fastvideo import is_merge_list, merge_list
from fastvideo_core.inputs.prompts.options import has_options, prompt_lines
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.inputs.tables.columns import CAPTION_COLUMNS, captions_in
from fastvideo_core.inputs.tables.formats import COLUMNAR_SUFFIXES, TABLE_SUFFIXES, WORKBOOK_SUFFIXES
from fastvideo_core.inputs.tables.splits import in_split, split_in, without_held_out
from fastvideo_core.inputs.tables.table import table_entries
from fastvideo_core.inputs.unused import deduplicate_unused, describes_the_dataset, unused_among

LAYOUTS = Extensions("layout", Layout, "fastvideo_core.inputs.layouts")

_TABLES = TABLE_SUFFIXES | WORKBOOK_SUFFIXES
_GLOB = re.compile(r"[*?\[]")
_BRACE_RANGE = re.compile(r"\{(\d{1,100})\.\.(\d{1,100})\}")


@explaining_refusals("The input")
def read_entries(settings: SourceSettings, cache: Cache, metadata: InputMetadata | None = None) -> list[Entry]:
    """List the entries of every input. With several, names are relative to the folder that they have in common."""
    reader = InputReader(settings, cache, metadata=metadata or InputMetadata())
    inputs = [(number, *each) for number, given in enumerate(settings.input) for each in _expand(given)]
    roots = [
        parent(location) if file and not archives.is_archive(location) else location for _, location, file in inputs
    ]
    common = posixpath.commonpath([root.replace("://", "/", 1).lstrip("/") for root in roots])
    by_input = defaultdict[int, list[Entry]](list)
    for (number, location, file), root in zip(inputs, roots, strict=True):
        folder = Folder(parent(location) if file else location)
        found = read_input(LayoutInput(folder, reader, InputFile(name_of(location), file, folder) if file else None))
        if file and not is_media(location):
            found = in_split(found, split_in(name_of(location))) if location != settings.input[number] else found
        by_input[number] += prefix_names(root.replace("://", "/", 1).lstrip("/").removeprefix(common).strip("/"), found)
    if "all" not in settings.splits:
        wanted, is_asked = settings.splits or ("train",), bool(settings.splits)
        for number, found in by_input.items():
            by_input[number] = without_held_out(found, wanted, is_asked=is_asked)
    entries = [entry for found in by_input.values() for entry in found]
    if reader.encoding_warnings:
        name, said = min(reader.encoding_warnings.items())
        others = f" So are {len(reader.encoding_warnings) - 1:,} more files." * (len(reader.encoding_warnings) > 1)
        entries.append(Entry.notice(name, said + others))
    return deduplicate_unused(entries, reader)


def _expand(location: str) -> list[tuple[str, File | None]]:
    """List the files that a location or pattern names, or the location itself if it is a folder."""
    if file := stat(location):
        return [(location, file)]
    if is_local(location) and os.path.isdir(location):
        return [(location, None)]
    if match := _BRACE_RANGE.search(location):  # WebDataset's shard-{000..123}.tar
        spans = [sorted(map(int, ends)) for ends in _BRACE_RANGE.findall(location)]
        if math.prod(last - first + 1 for first, last in spans) > limits.MAX_VALUES:
            raise RequestError(
                f"{redact_url(location)} is past the limit of {limits.MAX_VALUES:,} files. Narrow its range."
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


def read_input(source: LayoutInput) -> list[Entry]:
    """Read one file, folder or archive. A folder's files that the layout leaves become unused entries."""
    entries = _read(source)
    return entries if source.document else entries + unused_among(source.files, entries, source.reader)


def _read(source: LayoutInput) -> list[Entry]:
    """Ask each layout in turn. What none of them takes is read by the kinds of its files."""
    document, reader = source.document, source.reader
    if document and archives.is_archive(document.name):
        if reader.archives >= limits.MAX_ARCHIVE_NESTING:
            raise RequestError(
                f"{document.name} lies within {reader.archives} other archives, which is the limit. Unpack them "
                "yourself and give the folder."
            )
        reader.opened.add(document.file.place)
        unpacked = _without_wrapper(Folder("", archives.members(document.file, reader.cache)))
        return read_input(LayoutInput(unpacked, replace(reader, archives=reader.archives + 1)))
    if not source.files and not (folder := source.folder).refused:
        where = "The archive" if folder.members else f"The input {redact_url(folder.location)}"
        remedy = HUB_ACCESS if folder.location.startswith("hf://") else "Check the path, and that its disk is mounted."
        raise RequestError(f"{where} is empty or does not exist. {remedy}")
    layouts = {name: LAYOUTS.load(name) for name in LAYOUTS.names}
    for order in sorted({layout.order for layout in layouts.values()}):
        asked = {name: _ask(name, layout, source) for name, layout in layouts.items() if layout.order == order}
        taken = {name: entries for name, entries in asked.items() if entries is not None}
        if len(taken) > 1:
            raise RequestError(
                f"The layouts {' and '.join(taken)} each take {source}. Give one a lower order, or uninstall the rest."
            )
        if taken:
            return taken.popitem()[1]
    return _read_file(document, reader) if document else _read_folder(source)


def _ask(name: str, layout: Layout, source: LayoutInput) -> list[Entry] | None:
    """Return the entries that a layout makes of the input, or None if it is not that layout's."""
    try:
        if (clips := layout.read(source)) is None:
            return None
        if not isinstance(clips, Sequence):  # a generator could not say None, and would take every input
            raise TypeError(f"it must return a list or None, not a {type(clips).__name__}")
        listed = [_listed(clip, str(source)) for clip in clips if not isinstance(clip, Entry)]
    except storage_errors(FvflowError, MemoryError):
        raise
    except Exception as error:
        raise RequestError(
            f"The layout '{name}' failed on {source} ({describe_error(error)}). Mend the input, or else the layout."
        ) from error
    entries = [clip for clip in clips if isinstance(clip, Entry)]
    root = source.reader.media_root(source.folder)
    return entries + (searched_entries(root, listed, source.reader, deeply=False) if listed else [])


def _listed(clip: PathAndCaptions, where: str) -> ListedClip:
    path, captions = clip
    return ListedClip(str(path or ""), captions_in(list(captions) if isinstance(captions, tuple) else captions, where))


def _read_file(document: InputFile, reader: InputReader) -> list[Entry]:
    if suffix_of(document.name) in _TABLES:
        return table_entries(document, reader)
    if is_media(document.name):
        caption = document.sibling([posixpath.splitext(document.name)[0] + suffix for suffix in CAPTION_SUFFIXES])
        files = {each.name: each.file for each in (document, caption) if each}
        return Sidecars(Folder("", archives.ArchiveMembers(files))).entries(reader)
    text = reader.text(document.name, document.file)
    if is_merge_list(text):
        return merge_list(document, reader)
    if _looks_like_a_table(text):
        return table_entries(document, reader)
    return _prompt_entries(storable(document.name), text)


def _prompt_entries(name: str, text: str) -> list[Entry]:
    """Read one prompt from each line that is no comment."""
    lines = prompt_lines(text)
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
    if captions := source.named("captions.json"):
        return table_entries(captions, source.reader)
    names, sidecars = source.files, Sidecars(source.folder)
    if not sidecars.has_captions:
        tables = [name for name in names if suffix_of(name) in _TABLES and not describes_the_dataset(name)]
        on_top, parts = [name for name in tables if "/" not in name], list(filter(_is_one_of_several, tables))
        if not sidecars.clips and (packed := [name for name in names if archives.is_archive(name)]):
            return _archives(source, packed, on_top)
        if len(on_top) == 1 or (parts and {*on_top} <= {*parts}):
            return read_each(source, on_top if len(on_top) == 1 and on_top[0] not in parts else parts)
        if on_top:
            raise _several(on_top)
        if not sidecars.clips and not source.folder.refused:
            return read_each(source, [name for name in names if suffix_of(name) == ".txt"])
    return sidecars.entries(source.reader)


def _several(tables: Sequence[str]) -> RequestError:
    return RequestError(f"The input holds several tables ({', '.join(tables[:5])}). Give one as --input.")


def _is_one_of_several(table: str) -> bool:
    """Recognise the parts of one dataset: train.csv and test.csv, or data/train-00000-of-00002.parquet."""
    is_numbered = suffix_of(table) in COLUMNAR_SUFFIXES and re.search(r"\d{4}", posixpath.basename(table))
    return bool(is_numbered or split_in(posixpath.basename(table)))


def _archives(source: LayoutInput, packed: Sequence[str], tables: Sequence[str]) -> list[Entry]:
    """Read each archive by itself, unless none has captions and a table lies beside them."""
    entries = read_each(source, packed)
    if tables and not any(entry.captions for entry in entries):
        if len(tables) > 1 and not all(map(_is_one_of_several, tables)):
            raise _several(tables)
        return read_each(source, tables)
    return entries


def read_each(source: LayoutInput, names: Sequence[str]) -> list[Entry]:
    """Read each of these files of a folder as an input of its own, and name its entries relative to the folder."""
    entries = []
    for name in names:
        document = source.at(name)
        found = in_split(_read(LayoutInput(document.folder, source.reader, document)), split_in(document.name))
        entries += prefix_names(name if archives.is_archive(name) else posixpath.dirname(name), found)
    return entries


def _without_wrapper(folder: Folder) -> Folder:
    """Step into an archive's only folder, so that a zipped folder gives the same samples as the folder itself."""
    names = [*folder.files, *folder.refused]
    tops = {name.partition("/")[0] for name in names}
    return folder.below(tops.pop()) if len(tops) == 1 and all("/" in name for name in names) else folder


def prefix_names(subfolder: str, entries: list[Entry]) -> list[Entry]:
    """Name entries that are relative to a subfolder from the folder above."""
    if subfolder in ("", "."):
        return entries
    prefix = storable(subfolder)
    return [
        replace(entry, file_name=join(prefix, entry.file_name)) if is_local(entry.file_name) else entry
        for entry in entries
    ]
