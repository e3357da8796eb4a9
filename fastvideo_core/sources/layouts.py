"""The layouts in which a file lists the samples."""

import os
import posixpath
import re
from collections.abc import Sequence

from fastvideo_core.errors import RequestError
from fastvideo_core.files.folder import Folder
from fastvideo_core.files.locations import is_local
from fastvideo_core.files.text import storable
from fastvideo_core.sources import columns
from fastvideo_core.sources.entry import Document, Entry, Reader
from fastvideo_core.sources.listed import listed_entries
from fastvideo_core.sources.tables import read_table

PATH_LISTS = ("videos.txt", "images.txt")
CAPTION_LISTS = ("prompt.txt", "prompts.txt", "captions.txt")
ANNOTATION = "videos2caption.json"

# Possessive, or a long run of spaces would take hours to match.
_MERGE_LINE = re.compile(r'"?(?P<folder>[^,"]++)"?\s*+,\s*+"?(?P<annotation>[^"]+\.json)"?', re.IGNORECASE)

Listed = list[tuple[str, tuple[str, ...]]]


class NoCaptionsError(RequestError):
    pass


def sibling(folder: Folder, names: Sequence[str]) -> Document | None:
    """The first of `names` that exists in `folder`."""
    found = folder.find(names)
    return next((Document(*found[name], folder) for name in names if name in found), None)


def table(document: Document, reader: Reader) -> list[Entry]:
    """A table of clips and captions; without a path column, of prompts."""
    listed, has_paths = _paths_and_captions(document, reader)
    if not has_paths:
        return [Entry(storable(document.name), captions) for _, captions in listed]
    root = _media_root(document, reader)
    entries = listed_entries(root, listed)
    if not any(entry.file for entry in entries):  # FastVideo's annotations, among others, name the files in videos/
        inside = listed_entries(root, _within("videos", listed))
        return inside if any(entry.file for entry in inside) else entries
    return entries


def prompts(name: str, text: str) -> list[Entry]:
    name = storable(name)
    return [Entry(name, (prompt,)) for line in text.split("\n") if (prompt := line.strip())]


def is_merge_list(text: str) -> bool:
    lines = _merge_lines(text[:65536].rpartition("\n")[0] or text)
    return bool(lines) and all(_MERGE_LINE.fullmatch(line) for line in lines)


def merge_list(document: Document, reader: Reader) -> list[Entry]:
    """FastVideo's lines of `video_folder,annotation.json`, relative to the working directory or else to the file."""
    listed: Listed = []
    for line in _merge_lines(reader.text(document.name, document.file)):
        if not (match := _MERGE_LINE.fullmatch(line)):
            raise RequestError(f"{document.name} has the line {line[:80]!r}; it must be video_folder,annotation.json.")
        folder, annotation = (_from_working_directory(path, document.folder) for path in match.groups())
        (entry,) = listed_entries(document.folder, [(annotation, ())])
        if entry.file is None:
            raise RequestError(
                f"{document.name} names {match['annotation']}, which is neither in the working directory nor "
                f"beside {document.name}. Correct the path."
            )
        rows, _ = _paths_and_captions(Document(entry.file_name, entry.file, document.folder), reader)
        listed += rows if reader.settings.media_root else _within(folder, rows)
    return listed_entries(_media_root(document, reader), listed)


def paired_lists(document: Document, reader: Reader) -> list[Entry]:
    """Line n of the list of captions belongs to line n of the list of paths."""
    captions_file = sibling(document.folder, CAPTION_LISTS)
    if captions_file is None:
        raise RequestError(f"{document.name} has no list of captions. Put one of {', '.join(CAPTION_LISTS)} beside it.")
    paths, captions = (reader.text(each.name, each.file).rstrip().split("\n") for each in (document, captions_file))
    if len(paths) != len(captions):
        paths, captions = ([line for line in lines if line.strip()] for lines in (paths, captions))
    if len(paths) != len(captions):
        raise RequestError(
            f"{document.name} has {len(paths)} lines and {captions_file.name} has {len(captions)}, so captions would "
            "land on the wrong clips. Give each clip exactly one line in both."
        )
    pairs = [(path, caption) for path, caption in zip(paths, captions, strict=True) if (path + caption).strip()]
    listed = [(path, columns.captions_in(caption, captions_file.name)) for path, caption in pairs]
    return listed_entries(_media_root(document, reader), listed)


def _paths_and_captions(document: Document, reader: Reader) -> tuple[Listed, bool]:
    settings, name = reader.settings, document.name
    known = columns.candidates(settings.path_column, columns.PATH_COLUMNS)
    known += columns.candidates(settings.caption_column, columns.CAPTION_COLUMNS)
    rows = read_table(document, reader, known)
    path_columns = columns.present(rows, settings.path_column, columns.PATH_COLUMNS, name)
    caption_columns = columns.present(rows, settings.caption_column, columns.CAPTION_COLUMNS, name)
    if rows and not caption_columns:
        raise NoCaptionsError(
            f"{name} has no caption column ({', '.join(columns.CAPTION_COLUMNS)}). Name it with --caption-column."
        )
    listed = []
    for row in rows:
        path = columns.first_filled(row, path_columns)
        if isinstance(path, dict):  # how Hugging Face datasets stores a video feature
            path = None if path.get("bytes") else path.get("path")
            if path is None:
                raise RequestError(f"{name} embeds its media. Write the clips out as files and list their paths.")
        listed.append((str(path or ""), columns.captions_in(columns.first_filled(row, caption_columns), name)))
    return listed, bool(path_columns)


def _media_root(document: Document, reader: Reader) -> Folder:
    return Folder(reader.settings.media_root) if reader.settings.media_root else document.folder


def _within(folder: str, listed: Listed) -> Listed:
    return [(path if not is_local(path) or not path else posixpath.join(folder, path), each) for path, each in listed]


def _merge_lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip() and not line.lstrip().startswith("#")]


def _from_working_directory(path: str, folder: Folder) -> str:
    path = path.strip().replace("\\", "/")
    on_disk = folder.members is None and is_local(folder.location)
    return os.path.abspath(path) if on_disk and os.path.exists(path) else path
