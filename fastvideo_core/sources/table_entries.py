"""From a table's rows to entries."""

from fastvideo_core.errors import RequestError
from fastvideo_core.files.text import storable
from fastvideo_core.sources import columns
from fastvideo_core.sources.entry import Document, Entry, Reader
from fastvideo_core.sources.listed import Listed, listed_entries, within
from fastvideo_core.sources.tables import read_table


class NoCaptionsError(RequestError):
    """A table has rows, but no column of captions."""


def table_entries(document: Document, reader: Reader) -> list[Entry]:
    """Read a table of clips and captions; without a path column, of prompts."""
    listed, has_paths = paths_and_captions(document, reader)
    if not has_paths:
        return [Entry(storable(document.name), captions) for _, captions in listed]
    root = reader.media_root(document.folder)
    entries = listed_entries(root, listed)
    if not any(entry.file for entry in entries):  # FastVideo's annotations, among others, name the files in videos/
        inside = listed_entries(root, within("videos", listed))
        return inside if any(entry.file for entry in inside) else entries
    return entries


def paths_and_captions(document: Document, reader: Reader) -> tuple[Listed, bool]:
    """Return each row's path and captions, and whether the table has a path column."""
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
