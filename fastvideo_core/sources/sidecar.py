"""The layout in which each clip has a caption file of the same stem: in a folder tree, or in a WebDataset tar."""

import posixpath

from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.backoff import describe
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.file import File
from fastvideo_core.files.folder import Folder, loose
from fastvideo_core.files.locations import is_local
from fastvideo_core.files.rejections import Failure, Reason, Rejection
from fastvideo_core.files.text import parse_json, storable
from fastvideo_core.sources import columns
from fastvideo_core.sources.delimited import column_key
from fastvideo_core.sources.entry import Entry, Reader, is_media, suffix_of
from fastvideo_core.sources.listed import archive_limit

_CAPTION_SUFFIXES = (".txt", ".json")


def caption_files(folder: Folder) -> dict[str, str | None]:
    """Map each clip in the folder to the name of its caption file."""
    captions = [name for name in folder.files if suffix_of(name) in _CAPTION_SUFFIXES]
    by_name = {loose(name): name for name in captions} | {name: name for name in captions}

    def match(clip: str) -> str | None:
        # `a.txt`, `a.mp4.txt`, and `a.txt.txt`, which Notepad makes when Windows hides extensions.
        stem = posixpath.splitext(clip)[0]
        names = (base + suffix for suffix in _CAPTION_SUFFIXES for base in (clip, stem, stem + suffix))
        return next((found for name in names if (found := by_name.get(name) or by_name.get(loose(name)))), None)

    return {name: match(name) for name in folder.files if is_media(name)}


def sidecars(folder: Folder, reader: Reader) -> list[Entry]:
    """Make an entry of each clip in the folder, with the captions of its caption file."""

    def entry(pair: tuple[str, str | None]) -> Entry:
        name, caption_name = pair
        file = folder.files[name]
        captions = _captions(caption_name, folder.files[caption_name], reader) if caption_name else ()
        if isinstance(captions, Rejection | Failure):
            return Entry(storable(name), (), problem=captions)
        if file.size < 0:
            dangling = Rejection(Reason.MISSING, "It is a link to a file that is not there. Restore the file.")
            return Entry(storable(name), captions, problem=dangling)
        return Entry(storable(name), captions, file)

    pairs = list(caption_files(folder).items())
    remote = any(not is_local(file.url) for file in folder.files.values())
    entries = concurrently(entry, pairs) if remote else [entry(pair) for pair in pairs]
    refused = folder.refused.items()
    return entries + [Entry(storable(name), (), problem=archive_limit(why)) for name, why in refused if is_media(name)]


def _captions(name: str, file: File, reader: Reader) -> tuple[str, ...] | Rejection | Failure:
    if file.size > limits.MAX_CAPTION_FILE_BYTES:
        detail = f"{name} has {file.size:,} bytes, past the limit of {limits.MAX_CAPTION_FILE_BYTES:,}. Shorten it."
        return Rejection(Reason.CAPTION_TOO_LONG, storable(detail))
    if file.size <= 0:
        return ()
    try:
        text = reader.text(name, file)
        if text.startswith(("{\\rtf", "version https://git-lfs")):
            raise RequestError(f"{name} holds rich text or a Git LFS pointer. Replace it with the plain text.")
        if suffix_of(name) == ".txt":
            return (text.strip(),) if text.strip() else ()
        value = parse_json(text, name)
        if isinstance(value, dict):
            wanted = columns.candidates(reader.settings.caption_column, columns.CAPTION_COLUMNS)
            value = columns.first_filled({column_key(key): each for key, each in value.items()}, wanted)
        return columns.captions_in(value, name)
    except RequestError as error:
        return Rejection(Reason.CAPTION_UNREADABLE, storable(str(error)))
    except (PermissionError, FileNotFoundError) as error:
        return Failure(storable(describe(error)))
