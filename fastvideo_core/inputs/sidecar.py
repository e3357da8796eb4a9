"""The layout in which each clip has a caption file: in a folder tree, or in a WebDataset tar."""

import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.backoff import describe
from fastvideo_core.files.facts import in_batches
from fastvideo_core.files.fetch import many_at_once
from fastvideo_core.files.file import File
from fastvideo_core.files.folder import Folder
from fastvideo_core.files.rejections import Failure, Reason, Rejection
from fastvideo_core.files.text import parse_json, storable
from fastvideo_core.inputs import columns
from fastvideo_core.inputs.caption_files import caption_files
from fastvideo_core.inputs.delimited import column_key
from fastvideo_core.inputs.entry import CAPTION_SUFFIXES, IMAGE_SUFFIXES, Entry, Reader, Unused, is_media, suffix_of
from fastvideo_core.inputs.frame_folders import video_of
from fastvideo_core.inputs.known_captions import KnownCaptions
from fastvideo_core.inputs.listed import Listed, archive_limit
from fastvideo_core.inputs.rows import RowReader, with_nested_rows, without_ignored_columns

_WITHIN_A_FOLDER = ("caption.txt", "prompt.txt")


class Sidecars:
    """A folder's clips, each with its caption files."""

    def __init__(self, folder: Folder, suffixes: Sequence[str] = CAPTION_SUFFIXES) -> None:
        self._folder, self._files = folder, folder.files
        self._videos: dict[str, File | Rejection] = {}  # folders of frames
        self.clips = caption_files(self._files, suffixes)
        self._join_frames(suffixes)

    @property
    def has_captions(self) -> bool:
        return any(self.clips.values())

    def entries(self, reader: Reader) -> list[Entry]:
        of_videos = {each[0] for name, each in self.clips.items() if each and suffix_of(name) not in IMAGE_SUFFIXES}

        def entries_of(name: str, known: KnownCaptions) -> list[Entry]:
            file, captions = self._videos.get(name) or self._files[name], self.clips[name]
            if isinstance(file, Rejection):
                return [Entry(storable(name), (), problem=file)]
            if captions and captions[0] in of_videos and suffix_of(name) in IMAGE_SUFFIXES:
                return [Entry(storable(name), (), file, Unused("thumbnail"))]
            return self._captioned(storable(name), file, captions, reader, known)

        entries = list[Entry]()
        for names in in_batches(self.clips):
            known = KnownCaptions(reader, (self._files[each] for name in names for each in self.clips[name]))
            read = partial(entries_of, known=known)
            entries += chain.from_iterable(map(read, names) if known.has_all else many_at_once(read, names))
            known.save()
        refused = self._folder.refused.items()
        return entries + [
            Entry(storable(name), (), problem=archive_limit(why)) for name, why in refused if is_media(name)
        ]

    def _captioned(
        self, name: str, file: File, caption_names: Sequence[str], reader: Reader, known: KnownCaptions
    ) -> list[Entry]:
        """A JSON file may hold other things than a caption, and then the next file is tried."""
        rows, notices = list[Listed](), list[Entry]()
        for each in caption_names:
            if (remembered := known.rows_of(self._files[each])) is not None:
                rows, notices = remembered, []
            elif isinstance(read := _read(each, self._files[each], reader), Rejection | Failure):
                return [Entry(name, (), problem=read)]
            else:
                rows, notices = read
                if not notices and each not in reader.guesses:
                    known.add(self._files[each], rows)
            if suffix_of(each) != ".json" or any(row.captions for row in rows):
                break
        if file.size < 0 and not file.pictures:
            dangling = Rejection(Reason.MISSING, "It is a link to a file that is not there. Restore the file.")
            return [Entry(name, rows[0].captions if rows else (), problem=dangling)]
        return [Entry(name, row.captions, file, row.problem, row.details) for row in rows or [Listed("", ())]] + notices

    def _join_frames(self, suffixes: Sequence[str]) -> None:
        """Take a folder as a video if it has a caption, and its pictures have none."""
        if all(self.clips.values()):
            return
        pictures, captioned = defaultdict[str, dict[str, File]](dict), set[str]()
        for name, captions in self.clips.items():
            if captions or suffix_of(name) not in IMAGE_SUFFIXES:
                captioned.add(posixpath.dirname(name))
            else:
                pictures[posixpath.dirname(name)][posixpath.basename(name)] = self._files[name]
        if not (folders := pictures.keys() - captioned - {""}):
            return
        others = [name for name in self._files if posixpath.dirname(name) not in folders]
        beside = caption_files([*others, *(f"{folder}.mp4" for folder in folders)], suffixes)
        for folder in sorted(folders):
            captions = beside[f"{folder}.mp4"] + [
                name for each in _WITHIN_A_FOLDER if (name := f"{folder}/{each}") in self._files
            ]
            if captions and f"{folder}.mp4" not in self._files and (video := video_of(pictures[folder])):
                for name in pictures[folder]:
                    del self.clips[f"{folder}/{name}"]
                self.clips[folder], self._videos[folder] = captions, video


def _read(name: str, file: File, reader: Reader) -> tuple[list[Listed], list[Entry]] | Rejection | Failure:
    """Return the rows of a caption file, and any notices about its fields."""
    reader.opened.add(file.place)
    if file.size > limits.MAX_CAPTION_FILE_BYTES:
        detail = f"{name} has {file.size:,} bytes, past the limit of {limits.MAX_CAPTION_FILE_BYTES:,}. Shorten it."
        return Rejection(Reason.CAPTION_TOO_LONG, storable(detail))
    if file.size <= 0:
        return [], []
    try:
        text = reader.text(name, file)
        if text.startswith(("{\\rtf", "version https://git-lfs")):
            raise RequestError(f"{name} holds rich text or a Git LFS pointer. Replace it with the plain text.")
        if suffix_of(name) != ".json":
            return [Listed("", (text.strip(),))] if text.strip() else [], []
        return _json_rows(parse_json(text, name), name, reader)
    except RequestError as error:
        return Rejection(Reason.CAPTION_UNREADABLE, storable(str(error)))
    except (PermissionError, FileNotFoundError) as error:
        return Failure(storable(describe(error)))


def _json_rows(value: Any, name: str, reader: Reader) -> tuple[list[Listed], list[Entry]]:
    """An object is a row of a table about this clip, and so is each of a list of them."""
    objects = value if isinstance(value, list) and value else [value]
    if not all(isinstance(each, Mapping) for each in objects):
        return [Listed("", columns.captions_in(value, name))], []
    rows = with_nested_rows(
        [{column_key(key): cell for key, cell in each.items()} for each in objects], reader.settings
    )
    rows = without_ignored_columns(rows, reader.settings)
    wanted = columns.candidates(reader.settings.caption_column, columns.CAPTION_COLUMNS)
    table = RowReader(rows, name, reader.settings, wanted)
    return [listed for row in rows for listed in table.listed("", row)], table.notices(())
