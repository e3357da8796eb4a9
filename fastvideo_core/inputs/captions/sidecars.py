"""The layout in which each clip has a caption file: in a folder tree, or in a WebDataset tar."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.backoff import describe_error
from fastvideo_core.files.cache import in_batches
from fastvideo_core.files.fetch import map_small_requests
from fastvideo_core.files.file import File
from fastvideo_core.files.listing import Folder, case_folded
from fastvideo_core.files.locations import is_local
from fastvideo_core.files.rejections import Failure, Reason, Rejection
from fastvideo_core.files.text import parse_json, storable
from fastvideo_core.inputs.entry import (
    CAPTION_SUFFIXES,
    IMAGE_SUFFIXES,
    Entry,
    InputReader,
    Unused,
    is_media,
    may_be_media,
    suffix_of,
)
from fastvideo_core.inputs.file_lookup import ListedClip, archive_limit, video_from_frames
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.inputs.tables import columns
from fastvideo_core.inputs.tables.columns import column_key
from fastvideo_core.inputs.tables.rows import RowReader, with_nested_rows, without_ignored_columns
from fastvideo_core.keys import key_of

_WITHIN_A_FOLDER = ("caption.txt", "prompt.txt")

_VERSION = 2  # raise it when the same file gives other captions

_CAPTION_FOLDERS = "captions caption metas meta texts text txt prompts prompt labels annotations".split()
_CAPTION_FIELD = re.compile(r"[a-z_-]*(caption|cap|text|txt|prompt|meta|info)[a-z_-]*")
_MAIN = ("videos", "video", "clips", "clip", "rgb", "images", "image", "img")  # of folders or fields, beside masks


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

    def entries(self, reader: InputReader) -> list[Entry]:
        of_videos = {each[0] for name, each in self.clips.items() if each and suffix_of(name) not in IMAGE_SUFFIXES}

        def entries_of(name: str, known: "KnownCaptions") -> list[Entry]:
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
            entries += chain.from_iterable(map(read, names) if known.has_all else map_small_requests(read, names))
            known.save()
        refused = self._folder.refused.items()
        return entries + [
            Entry(storable(name), (), problem=archive_limit(why)) for name, why in refused if is_media(name)
        ]

    def _captioned(
        self, name: str, file: File, caption_names: Sequence[str], reader: InputReader, known: "KnownCaptions"
    ) -> list[Entry]:
        """A JSON file may hold other things than a caption, and then the next file is tried."""
        rows, notices = list[ListedClip](), list[Entry]()
        for each in caption_names:
            if (remembered := known.rows_of(self._files[each])) is not None:
                rows, notices = remembered, []
            elif isinstance(read := _read(each, self._files[each], reader), Rejection | Failure):
                return [Entry(name, (), problem=read)]
            else:
                rows, notices = read
                if not notices and each not in reader.encoding_warnings:
                    known.add(self._files[each], rows)
            if suffix_of(each) != ".json" or any(row.captions for row in rows):
                break
        if file.size < 0 and not file.pictures:
            dangling = Rejection(Reason.MISSING, "It is a link to a file that is not there. Restore the file.")
            return [Entry(name, rows[0].captions if rows else (), problem=dangling)]
        return [
            Entry(name, row.captions, file, row.problem, row.details) for row in rows or [ListedClip("", ())]
        ] + notices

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
            if captions and f"{folder}.mp4" not in self._files and (video := video_from_frames(pictures[folder])):
                for name in pictures[folder]:
                    del self.clips[f"{folder}/{name}"]
                self.clips[folder], self._videos[folder] = captions, video


def _read(name: str, file: File, reader: InputReader) -> tuple[list[ListedClip], list[Entry]] | Rejection | Failure:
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
            return [ListedClip("", (text.strip(),))] if text.strip() else [], []
        return _json_rows(parse_json(text, name), name, reader)
    except RequestError as error:
        return Rejection(Reason.CAPTION_UNREADABLE, storable(str(error)))
    except (PermissionError, FileNotFoundError) as error:
        return Failure(storable(describe_error(error)))


def _json_rows(value: Any, name: str, reader: InputReader) -> tuple[list[ListedClip], list[Entry]]:
    """An object is a row of a table about this clip, and so is each of a list of them."""
    objects = value if isinstance(value, list) and value else [value]
    if not all(isinstance(each, Mapping) for each in objects):
        return [ListedClip("", columns.captions_in(value, name))], []
    rows = with_nested_rows(
        [{column_key(key): cell for key, cell in each.items()} for each in objects], reader.settings
    )
    rows = without_ignored_columns(rows, reader.settings)
    wanted = columns.candidates(reader.settings.caption_column, columns.CAPTION_COLUMNS)
    table = RowReader(rows, name, reader.settings, wanted)
    return [listed for row in rows for listed in table.listed("", row)], table.notices(())


class KnownCaptions:
    """What is known of one batch of caption files. A file that says more than captions is always read."""

    def __init__(self, reader: InputReader, files: Iterable[File]) -> None:
        decisive = reader.settings.model_dump(include=SourceSettings.model_fields.keys() - {"input", "media_root"})
        how = key_of(_VERSION, decisive, reader.settings.input_kind)
        self._keys = {file: f"captions:{key_of(how, file.fingerprint)}" for file in files if not is_local(file.url)}
        self._reader, self._known = reader, reader.metadata.recall(self._keys.values(), reader.cache)
        self._learned: dict[str, list[tuple[str, ...]]] = {}
        self.has_all = len(self._known) == len(self._keys)

    def rows_of(self, file: File) -> list[ListedClip] | None:
        if (rows := self._known.get(self._keys.get(file, ""))) is None:
            return None
        self._reader.opened.add(file.place)
        return [ListedClip("", tuple(captions)) for captions in rows]

    def add(self, file: File, rows: list[ListedClip]) -> None:
        if file in self._keys and not any(row.problem or any(row.details) for row in rows):
            self._learned[self._keys[file]] = [row.captions for row in rows]

    def save(self) -> None:
        self._reader.metadata.learn(self._learned, self._reader.cache)


def caption_files(names: Collection[str], suffixes: Sequence[str] = CAPTION_SUFFIXES) -> dict[str, list[str]]:
    """Map each clip to its caption files, the likeliest first.

    A file of an unknown suffix counts as a clip if it has a caption that no other clip has.
    """
    by_stem = defaultdict[str, list[str]](list)
    captions = [name for name in names if name.lower().endswith(tuple(suffixes))]
    for suffix in suffixes:
        for name in captions:
            if name.lower().endswith(suffix):
                by_stem[case_folded(name[: -len(suffix)])].append(name)
    clips = {name: _beside(name, by_stem, suffixes) for name in names if is_media(name)}
    taken = {caption for own in clips.values() for caption in own}
    if free := [name for name in captions if name not in taken]:
        for name in filter(may_be_media, names):
            if name not in clips and (own := _beside(name, by_stem, suffixes)) and taken.isdisjoint(own):
                clips[name] = own
        unsure = [name for name, own in clips.items() if all(suffix_of(each) == ".json" for each in own)]
        for clip, more in (*_in_sister_folders(unsure, free), *_by_dotted_key(unsure, free)):
            clips[clip] = clips[clip] + more
    return clips


def _beside(clip: str, by_stem: Mapping[str, list[str]], suffixes: Sequence[str]) -> list[str]:
    """Find `a.mp4.txt`, `a.txt`, and `a.txt.txt`, which Notepad makes when Windows hides extensions."""
    whole = case_folded(clip)
    stem = whole.rpartition(".")[0]
    found = [name for base in (whole, stem, f"{stem}.txt", f"{stem}.json") for name in by_stem.get(base, ())]
    if len(found) > 1:
        exact = posixpath.splitext(clip)[0]

        def rank(name: str) -> tuple[int, int, bool]:
            at, suffix = next(pair for pair in enumerate(suffixes) if name.lower().endswith(pair[1]))
            base = case_folded(name[: -len(suffix)])
            return at, (whole, stem, base).index(base), not name.startswith(exact)

        found.sort(key=rank)
    return found


def _in_sister_folders(clips: Iterable[str], captions: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Pair videos/a.mp4, or a.mp4, with metas/a.txt."""
    by_key = defaultdict[str, list[tuple[int, str]]](list)
    for name in captions:
        for folder, key in _without_one_folder(name):
            if folder in _CAPTION_FOLDERS:
                by_key[key].append((_CAPTION_FOLDERS.index(folder), name))
    claims = defaultdict[str, dict[str, str]](dict)
    for clip in clips if by_key else ():
        for folder, key in (("videos", case_folded(posixpath.splitext(clip)[0])), *_without_one_folder(clip)):
            if key in by_key:
                claims[key][clip] = folder
                break
    for key, rivals in claims.items():
        yield from ((clip, [name for _, name in sorted(by_key[key])]) for clip in _main_ones(rivals))


def _by_dotted_key(clips: Iterable[str], captions: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Pair 001.video.mp4 with 001.caption.txt, as WebDataset does, whose keys end at the first dot."""
    by_key = defaultdict[str, list[str]](list)
    for name in captions:
        key, field = _key_and_field(name)
        if not field or _CAPTION_FIELD.fullmatch(field):
            by_key[key].append(name)
    claims = defaultdict[str, dict[str, str]](dict)
    for clip in clips if by_key else ():
        key, field = _key_and_field(clip)
        if key in by_key and (not field or field[0].isalpha()):
            claims[key][clip] = field or "video"
    for key, rivals in claims.items():
        yield from ((clip, by_key[key]) for clip in _main_ones(rivals))


def _main_ones(rivals: Mapping[str, str]) -> list[str]:
    """Of clips that lay claim to one caption, each with its folder or field, leave out depth maps and masks."""
    return list(rivals) if len(set(rivals.values())) == 1 else [clip for clip, kind in rivals.items() if kind in _MAIN]


def _without_one_folder(name: str) -> Iterator[tuple[str, str]]:
    parts = case_folded(posixpath.splitext(name)[0]).split("/")
    return ((parts[at], "/".join(parts[:at] + parts[at + 1 :])) for at in reversed(range(len(parts) - 1)))


def _key_and_field(name: str) -> tuple[str, str]:
    folder, base = posixpath.split(case_folded(posixpath.splitext(name)[0]))
    key, _, field = base.partition(".")
    return f"{folder}/{key}", field
