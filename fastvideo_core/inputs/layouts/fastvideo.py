"""Reads FastVideo's layout: a merge.txt of `video_folder,annotation.json` lines, or an annotation beside videos/."""

import os
import re

from fastvideo_core.errors import RequestError
from fastvideo_core.files.listing import Folder, exists
from fastvideo_core.files.locations import redact, redact_url
from fastvideo_core.inputs.entry import Entry, InputFile, InputReader, Layout, LayoutInput
from fastvideo_core.inputs.file_lookup import ListedClip, find_listed_files, prefix_paths, search_listed_files
from fastvideo_core.inputs.prompts.options import content_lines
from fastvideo_core.inputs.tables.table import InputTable, table_entries

# The quantifiers are possessive, because otherwise a long run of spaces would take hours to match.
_MERGE_LINE = re.compile(r'"?(?P<folder>[^,"]++)"?\s*+,\s*+"?(?P<annotation>[^"]+\.json)"?', re.IGNORECASE)


def _read(source: LayoutInput) -> list[Entry] | None:
    if merge := source.named("merge.txt"):
        return merge_list(merge, source.reader)
    annotation = source.named("videos2caption.json")
    return table_entries(annotation, source.reader) if annotation else None


def is_merge_list(text: str) -> bool:
    lines = content_lines(text[:65536].rpartition("\n")[0] or text)  # the whole lines among the first characters
    return bool(lines) and all(_MERGE_LINE.fullmatch(line) for _, line in lines)


def merge_list(document: InputFile, reader: InputReader) -> list[Entry]:
    """Read every annotation that a merge list names. Paths are relative to the working directory, or to the list."""
    listed = list[ListedClip]()
    notices = list[Entry]()
    for _, line in content_lines(reader.text(document.name, document.file)):
        if not (match := _MERGE_LINE.fullmatch(line)):
            shown = redact(line)[:80]
            raise RequestError(f"{document.name} has the line {shown!r}; it must be video_folder,annotation.json.")
        folder, annotation = (_from_working_directory(path, document.folder) for path in match.groups())
        (entry,) = find_listed_files(document.folder, [ListedClip(annotation, ())])
        if entry.file is None:
            raise RequestError(
                f"{document.name} names {redact_url(match['annotation'])}, which is neither in the working directory "
                f"nor beside {document.name}. Correct the path."
            )
        table = InputTable(InputFile(entry.file_name, entry.file, document.folder), reader)
        rows, table_notices = table.list_clips(next(table.path_column_choices(), ["path"]))
        notices += table_notices
        listed += rows if reader.settings.media_root else prefix_paths(folder, rows)
    return search_listed_files(reader.media_root(document.folder), listed, reader, deeply=False) + notices


def _from_working_directory(path: str, folder: Folder) -> str:
    """Make the path absolute if the list is on disk and the path exists as seen from the working directory."""
    path = path.strip().replace("\\", "/")
    return os.path.abspath(path) if folder.is_on_disk and exists(path) else path


LAYOUT = Layout(_read, order=20)
