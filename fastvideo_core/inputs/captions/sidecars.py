"""Reads clips whose captions are in sidecar files, such as a.txt beside a.mp4, in a folder tree or a WebDataset tar."""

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
from fastvideo_core.inputs.entry import CAPTION_SUFFIXES, Entry, InputReader, Unused, is_image, is_media, suffix_of
from fastvideo_core.inputs.file_lookup import ListedClip, archive_limit, video_from_frames
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.inputs.tables import columns
from fastvideo_core.inputs.tables.rows import RowReader, rows_to_read
from fastvideo_core.keys import key_of

_CACHE_VERSION = 2  # raise it when the same file would give other captions
_FRAME_FOLDER_CAPTIONS = ("caption.txt", "prompt.txt")
_CAPTION_FOLDERS = "captions caption metas meta texts text txt prompts prompt labels annotations".split()
_CAPTION_FIELD = re.compile(r"[a-z_-]*(caption|cap|text|txt|prompt|meta|info)[a-z_-]*")
# The folder and field names of the clips to train on, as opposed to their masks or depth maps.
_MAIN_MEDIA_NAMES = ("videos", "video", "clips", "clip", "rgb", "images", "image", "img")
# Files with these suffixes, or none, often lie beside clips, and are never tried as clips, even if they have a caption.
_OTHER_SUFFIXES = frozenset(
    ".md .csv .tsv .jsonl .ndjson .parquet .arrow .toml .yaml .yml .xml .ini .cfg .log .html .pdf .docx .rtf .xlsx "
    ".npz .npy .pt .pth .pkl .pickle .bin .safetensors .h5 .py .sh .ipynb .bak .old .orig .tmp .part .srt .vtt .wav "
    ".mp3 .m4a .flac .aac .zip .tar .gz .tgz .bz2 .xz .cls .idx".split()
).union(CAPTION_SUFFIXES, [""])


class Sidecars:
    """A folder's clips. `clips` maps each clip's name to the names of its caption files."""

    def __init__(self, folder: Folder, suffixes: Sequence[str] = CAPTION_SUFFIXES) -> None:
        self._folder = folder
        self._files = folder.files
        self._frame_videos: dict[str, File | Rejection] = {}
        self.clips = caption_files(self._files, suffixes)
        self._find_frame_folders(suffixes)

    @property
    def has_captions(self) -> bool:
        return any(self.clips.values())

    def entries(self, reader: InputReader) -> list[Entry]:
        video_captions = {names[0] for clip, names in self.clips.items() if names and not is_image(clip)}

        def entries_of(name: str, cache: "_CaptionCache") -> list[Entry]:
            file = self._frame_videos.get(name) or self._files[name]
            captions = self.clips[name]
            if isinstance(file, Rejection):
                return [Entry(storable(name), (), problem=file)]
            if captions and captions[0] in video_captions and is_image(name):
                return [Entry(storable(name), (), file, Unused("thumbnail"))]
            return self._clip_entries(storable(name), file, captions, reader, cache)

        entries = list[Entry]()
        for names in in_batches(self.clips):
            cache = _CaptionCache(reader, (self._files[caption] for name in names for caption in self.clips[name]))
            read = partial(entries_of, cache=cache)
            entries += chain.from_iterable(map(read, names) if cache.has_all else map_small_requests(read, names))
            reader.metadata.learn(cache.new_captions, reader.cache)
        for name, why in self._folder.refused.items():
            if is_media(name):
                entries.append(Entry(storable(name), (), problem=archive_limit(why)))
        return entries

    def _clip_entries(
        self, name: str, file: File, caption_names: Sequence[str], reader: InputReader, cache: "_CaptionCache"
    ) -> list[Entry]:
        """Make a clip's entries from the first of its caption files, skipping any JSON file that holds no caption."""
        rows: list[ListedClip] = []
        notices: list[Entry] = []
        for caption_name in caption_names:
            caption_file = self._files[caption_name]
            cached = cache.rows_of(caption_file)
            result = _read_caption_file(caption_name, caption_file, reader) if cached is None else (cached, [])
            if isinstance(result, Rejection | Failure):
                return [Entry(name, (), problem=result)]
            rows, notices = result
            if cached is None and not notices and caption_name not in reader.encoding_warnings:
                cache.add(caption_file, rows)
            if suffix_of(caption_name) != ".json" or any(row.captions for row in rows):
                break
        rows = rows or [ListedClip("", ())]
        if _is_broken_link(file):
            dangling = Rejection(Reason.MISSING, "It is a link to a file that is not there. Restore the file.")
            return [Entry(name, rows[0].captions, problem=dangling)]
        return [Entry(name, row.captions, file, row.problem, row.details) for row in rows] + notices

    def _find_frame_folders(self, suffixes: Sequence[str]) -> None:
        """In `clips`, replace a folder's images by one video, if the folder has a caption and the images have none."""
        if all(self.clips.values()):
            return
        pictures = defaultdict[str, dict[str, File]](dict)
        ruled_out = set[str]()  # folders that hold a video or a captioned image
        for name, captions in self.clips.items():
            if captions or not is_image(name):
                ruled_out.add(posixpath.dirname(name))
            else:
                pictures[posixpath.dirname(name)][posixpath.basename(name)] = self._files[name]
        folders = pictures.keys() - ruled_out - {""}
        if not folders:
            return
        others = [name for name in self._files if posixpath.dirname(name) not in folders]
        # Each folder's caption is looked up as if the folder were a video.
        captions_beside = caption_files([*others, *(f"{folder}.mp4" for folder in folders)], suffixes)
        for folder in sorted(folders):
            inside = (f"{folder}/{name}" for name in _FRAME_FOLDER_CAPTIONS)
            captions = captions_beside[f"{folder}.mp4"] + [name for name in inside if name in self._files]
            if not captions or f"{folder}.mp4" in self._files:
                continue
            if video := video_from_frames(pictures[folder]):
                for name in pictures[folder]:
                    del self.clips[f"{folder}/{name}"]
                self.clips[folder] = captions
                self._frame_videos[folder] = video


def _is_broken_link(file: File) -> bool:
    """A listing gives a broken link a negative size. So does a web server that does not say a file's size."""
    return file.size < 0 and not file.pictures and is_local(file.url)


def _read_caption_file(
    name: str, file: File, reader: InputReader
) -> tuple[list[ListedClip], list[Entry]] | Rejection | Failure:
    """Return the rows of a caption file, and any notices about its fields."""
    reader.opened.add(file.place)
    if file.size > limits.MAX_CAPTION_FILE_BYTES:
        detail = f"{name} has {file.size:,} bytes, past the limit of {limits.MAX_CAPTION_FILE_BYTES:,}. Shorten it."
        return Rejection(Reason.CAPTION_TOO_LONG, storable(detail))
    if file.size == 0 or _is_broken_link(file):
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
    """Read a JSON caption file. An object, or each object of a list, is read like a table row about this clip."""
    objects = value if isinstance(value, list) and value else [value]
    if not all(isinstance(item, Mapping) for item in objects):
        return [ListedClip("", columns.captions_in(value, name))], []
    rows = rows_to_read([columns.by_column_key(item) for item in objects], reader.settings)
    wanted = columns.candidates(reader.settings.caption_column, columns.CAPTION_COLUMNS)
    table = RowReader(rows, name, reader.settings, wanted)
    return [listed for row in rows for listed in table.list_clips("", row)], table.notices(())


class _CaptionCache:
    """The cached captions of one batch of remote files. A file with more than captions, say a range, is not cached."""

    def __init__(self, reader: InputReader, files: Iterable[File]) -> None:
        fields = SourceSettings.model_fields.keys() - {"input", "media_root"}  # those that affect the captions
        settings_key = key_of(_CACHE_VERSION, reader.settings.model_dump(include=fields), reader.settings.input_kind)
        remote_files = (file for file in files if not is_local(file.url))
        self._keys = {file: f"captions:{key_of(settings_key, file.fingerprint)}" for file in remote_files}
        self._reader = reader
        self._cached = reader.metadata.recall(self._keys.values(), reader.cache)
        self.new_captions: dict[str, list[tuple[str, ...]]] = {}
        self.has_all = len(self._cached) == len(self._keys)  # whether the batch needs no remote request

    def rows_of(self, file: File) -> list[ListedClip] | None:
        if (rows := self._cached.get(self._keys.get(file, ""))) is None:
            return None
        self._reader.opened.add(file.place)
        return [ListedClip("", tuple(captions)) for captions in rows]

    def add(self, file: File, rows: list[ListedClip]) -> None:
        if file in self._keys and not any(row.problem or any(row.details) for row in rows):
            self.new_captions[self._keys[file]] = [row.captions for row in rows]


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
    clips = {name: _captions_beside(name, by_stem, suffixes) for name in names if is_media(name)}
    claimed = {caption for clip_captions in clips.values() for caption in clip_captions}
    if unclaimed := [name for name in captions if name not in claimed]:
        for name in names:
            if name in clips or suffix_of(name) in _OTHER_SUFFIXES:
                continue
            clip_captions = _captions_beside(name, by_stem, suffixes)
            if clip_captions and claimed.isdisjoint(clip_captions):
                clips[name] = clip_captions
        # A JSON file may hold only metadata, so a clip with nothing else may have its caption elsewhere.
        uncaptioned = [name for name, files in clips.items() if all(suffix_of(file) == ".json" for file in files)]
        for clip, extra in (*_in_sibling_folders(uncaptioned, unclaimed), *_by_dotted_key(uncaptioned, unclaimed)):
            clips[clip] = clips[clip] + extra
    return clips


def _captions_beside(clip: str, by_stem: Mapping[str, list[str]], suffixes: Sequence[str]) -> list[str]:
    """Find `a.mp4.txt`, `a.txt`, and `a.txt.txt`, which Notepad makes when Windows hides extensions."""
    whole = case_folded(clip)
    stem = whole.rpartition(".")[0]
    found = [name for base in (whole, stem, f"{stem}.txt", f"{stem}.json") for name in by_stem.get(base, ())]
    if len(found) > 1:
        exact = posixpath.splitext(clip)[0]

        def rank(name: str) -> tuple[int, int, bool]:
            """Order by suffix, then a.mp4.txt before a.txt, then the clip's exact spelling before other cases."""
            index, suffix = next(pair for pair in enumerate(suffixes) if name.lower().endswith(pair[1]))
            base = case_folded(name[: -len(suffix)])
            return index, (whole, stem, base).index(base), not name.startswith(exact)

        found.sort(key=rank)
    return found


def _in_sibling_folders(clips: Iterable[str], captions: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Pair videos/a.mp4, or a.mp4, with metas/a.txt."""
    by_key = defaultdict[str, list[tuple[int, str]]](list)
    for name in captions:
        for folder, key in _without_one_folder(name):
            if folder in _CAPTION_FOLDERS:
                by_key[key].append((_CAPTION_FOLDERS.index(folder), name))
    if not by_key:
        return
    clips_by_key = defaultdict[str, dict[str, str]](dict)
    for clip in clips:
        for folder, key in (("videos", case_folded(posixpath.splitext(clip)[0])), *_without_one_folder(clip)):
            if key in by_key:
                clips_by_key[key][clip] = folder
                break
    for key, candidates in clips_by_key.items():
        yield from ((clip, [name for _, name in sorted(by_key[key])]) for clip in _main_clips(candidates))


def _by_dotted_key(clips: Iterable[str], captions: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Pair 001.video.mp4 with 001.caption.txt, as WebDataset does, whose keys end at the first dot."""
    by_key = defaultdict[str, list[str]](list)
    for name in captions:
        key, field = _key_and_field(name)
        if not field or _CAPTION_FIELD.fullmatch(field):
            by_key[key].append(name)
    if not by_key:
        return
    clips_by_key = defaultdict[str, dict[str, str]](dict)
    for clip in clips:
        key, field = _key_and_field(clip)
        if key in by_key and (not field or field[0].isalpha()):
            clips_by_key[key][clip] = field or "video"
    for key, candidates in clips_by_key.items():
        yield from ((clip, by_key[key]) for clip in _main_clips(candidates))


def _main_clips(candidates: Mapping[str, str]) -> list[str]:
    """Of the clips that match one caption, drop depth maps and masks. `candidates` maps each to its folder or field."""
    if len(set(candidates.values())) == 1:
        return list(candidates)
    return [clip for clip, kind in candidates.items() if kind in _MAIN_MEDIA_NAMES]


def _without_one_folder(name: str) -> Iterator[tuple[str, str]]:
    """Yield each folder in a path, from the innermost, with the path that remains without it and without the suffix."""
    parts = case_folded(posixpath.splitext(name)[0]).split("/")
    return ((parts[index], "/".join(parts[:index] + parts[index + 1 :])) for index in reversed(range(len(parts) - 1)))


def _key_and_field(name: str) -> tuple[str, str]:
    """Split a WebDataset name: shard/001.caption.txt gives ("shard/001", "caption")."""
    folder, base = posixpath.split(case_folded(posixpath.splitext(name)[0]))
    key, _, field = base.partition(".")
    return f"{folder}/{key}", field
