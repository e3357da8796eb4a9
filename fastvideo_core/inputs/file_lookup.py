"""Finding the files that a table or list names: in folders, in archives, or as folders of numbered frames."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache as remembered
from functools import partial
from typing import NamedTuple
from urllib.parse import urljoin

from fastvideo_core.files import archives
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import map_small_requests
from fastvideo_core.files.file import File, folder_of_frames
from fastvideo_core.files.listing import Folder, case_folded, is_clutter, stat, tree_if_cheaper
from fastvideo_core.files.locations import (
    is_http,
    is_local,
    is_on_a_windows_drive,
    join,
    path_of_file_url,
    redact_url,
    scheme,
)
from fastvideo_core.files.rejections import Failure, Reason, Rejection
from fastvideo_core.files.text import storable
from fastvideo_core.inputs.entry import (
    IMAGE_SUFFIXES,
    PLAIN,
    ClipDetails,
    Entry,
    InputReader,
    Unused,
    is_media,
    suffix_of,
)
from fastvideo_core.inputs.tables.formats import COLUMNAR_SUFFIXES
from fastvideo_core.inputs.unused import unused_among

Found = tuple[str, File | Rejection | Failure]  # a file's real name, and the file or why it cannot be had

_QUERY = re.compile(r"\?[^?=]*+=.*", re.DOTALL)  # of a URL that lacks its scheme

_NUMBER = re.compile(r"\d{1,30}")


class ListedClip(NamedTuple):
    """A clip as a row names it."""

    path: str
    captions: tuple[str, ...]
    details: ClipDetails = PLAIN
    problem: Rejection | Unused | None = None  # of the row itself


def archive_limit(why: str) -> Rejection:
    return Rejection(Reason.ARCHIVE_LIMIT, f"{why}, past the limit. Unpack the archive yourself if that is right.")


def listed_entries(folder: Folder, listed: Sequence[ListedClip]) -> list[Entry]:
    """Make one entry for each row. A path is relative to `folder`, absolute, or a URL."""
    paths = [_tidy(each.path, folder) for each in listed]
    return _entries(listed, paths, _found(folder, paths))


def searched_entries(
    folder: Folder, listed: Sequence[ListedClip], reader: InputReader, *, deeply: bool = True
) -> list[Entry]:
    """Also look where tables leave their clips without saying so, and add the clips there that no row names.

    Subfolders are searched only if no path leads anywhere, or a clip that was deleted could be taken for its namesake.
    """
    paths = [_tidy(each.path, folder) for each in listed]
    found, packed, notices = _found(folder, paths), dict[str, File](), list[Entry]()
    found |= packed_files(folder, {path for path in paths if path not in found}, reader.cache)
    if not _has_files(found):  # FastVideo's annotations, among others, name the files in videos/
        inside = [_tidy(each.path, folder) for each in prefix_paths("videos", listed)]
        if _has_files(there := _found(folder, inside)):
            paths, found = inside, there
    lost = {path for path in paths if path and path not in found and is_local(path)}
    if lost and deeply and _can_list(folder):
        anywhere = not _has_files(found)
        for name, file in folder.children("").items():
            if archives.is_archive(name) and not is_clutter(name) and (anywhere or name.lower().endswith(".tar")):
                reader.opened.add(file.place)
                members = archives.members(file, reader.cache).files
                packed |= {f"{name}/{member}": each for member, each in members.items() if not is_clutter(member)}
        elsewhere = _by_ending(lost, packed | (folder.files if anywhere else {}))
        found |= elsewhere
        if moved := sorted((path, name) for path, (name, _) in elsewhere.items() if name != path):
            notice = f"taken to be {moved[0][1]}, and so for {len(moved):,} in all. If wrongly, give --media-root."
            notices.append(Entry.notice(moved[0][0], notice))
    entries = _entries(listed, paths, found)
    beside = {name: file for name, file in (*folder.seen(), *packed.items()) if is_media(name) and not is_clutter(name)}
    return entries + unused_among(beside, entries, reader) + notices


def prefix_paths(folder: str, listed: Sequence[ListedClip]) -> list[ListedClip]:
    """Put `folder` in front of each relative path."""
    return [
        each._replace(path=posixpath.join(folder, each.path)) if each.path and is_local(each.path) else each
        for each in listed
    ]


def _entries(listed: Sequence[ListedClip], paths: Sequence[str], found: Mapping[str, Found]) -> list[Entry]:
    entries = []
    for path, (_, captions, details, problem) in zip(paths, listed, strict=True):
        name, file = found.get(path) or (_QUERY.sub("", redact_url(path)), _missing(path))
        name = redact_url(name)
        if isinstance(file, File):
            entries.append(Entry(storable(name), captions, file, problem, details))
        else:
            entries.append(
                Entry(storable(name), captions, None, problem if isinstance(problem, Unused) else file, details)
            )
    return entries


def _found(folder: Folder, paths: Sequence[str]) -> dict[str, Found]:
    answers = _looked_up({path for path in paths if scheme(path) or path.startswith("/")})
    found: dict[str, Found] = {path: (path, answer) for path, answer in answers if answer is not None}
    relative = [path for path in paths if path and not scheme(path) and not path.startswith("/")]
    found |= folder.find(relative)
    refused = folder.refused
    found |= {path: (path, archive_limit(refused[path])) for path in relative if path in refused}
    if (lost := {path for path in relative if path not in found and not is_media(path)}) and _can_list(folder):
        found |= _without_suffix(folder, lost)
    return found


def _without_suffix(folder: Folder, paths: Collection[str]) -> dict[str, Found]:
    """Find the clips that a table names by their ids, and the folders of frames."""
    by_stem = defaultdict[str, dict[str, File]](dict)
    for parent in {posixpath.dirname(path) for path in paths}:
        for name, file in folder.children(parent).items():
            if is_media(name := posixpath.join(parent, name)):
                by_stem[case_folded(posixpath.splitext(name)[0])][name] = file
    found = {path: _the_only(path, by_stem[case_folded(path)]) for path in paths if case_folded(path) in by_stem}
    rest = [path for path in paths if path not in found]
    videos = zip(rest, map_small_requests(lambda path: video_from_frames(folder.children(path)), rest), strict=True)
    return found | {path: (path, video) for path, video in videos if video}


def _by_ending(paths: Collection[str], files: Mapping[str, File]) -> dict[str, Found]:
    """Find each path as the end of a longer one, with or without a suffix."""
    wanted, matches = {case_folded(path) for path in paths}, defaultdict[str, dict[str, File]](dict)
    for name in filter(is_media, files):
        parts = case_folded(name).split("/")
        for ending in ("/".join(parts[at:]) for at in range(len(parts))):
            for spelling in wanted.intersection((ending, posixpath.splitext(ending)[0])):
                matches[spelling][name] = files[name]
    return {path: _the_only(path, matches[case_folded(path)]) for path in paths if case_folded(path) in matches}


def _the_only(path: str, matches: Mapping[str, File]) -> Found:
    if len(matches) == 1:
        return next(iter(matches.items()))
    detail = f"It could be {' or '.join(sorted(matches)[:3])}. Write the whole path, or give --media-root."
    return path, Rejection(Reason.AMBIGUOUS, storable(detail))


def _has_files(found: Mapping[str, Found]) -> bool:
    return any(isinstance(file, File) for _, file in found.values())


def _can_list(folder: Folder) -> bool:
    return not is_http(folder.location)


def _looked_up(locations: Collection[str]) -> Iterator[tuple[str, File | Failure | None]]:
    """Find those of one bucket in a listing, if they are many, and the others one by one."""
    by_bucket, single = defaultdict[str, list[str]](list), list[str]()
    for location in locations:
        by_bucket["/".join(location.split("/", 3)[:3])].append(location)
    for bucket, wanted in by_bucket.items():
        common = join(
            bucket, posixpath.commonpath([posixpath.dirname(each[len(bucket) + 1 :].lstrip("/")) for each in wanted])
        )
        files = tree_if_cheaper(len(wanted), common) or {}
        for location in wanted:
            if file := files.get(location.removeprefix(f"{common}/")):
                yield location, file
            else:
                single.append(location)
    yield from zip(single, map_small_requests(_stat_or_failure, single), strict=True)


def _stat_or_failure(location: str) -> File | Failure | None:
    """Look up one file. In a table of URLs, a server that refuses or is down costs only its own rows."""
    try:
        return stat(location)
    except storage_errors() as error:
        return Failure(describe_error(error))


def _tidy(path: str, folder: Folder) -> str:
    """Spell a path with forward slashes, and relative to `folder` if possible, so that ids survive a move."""
    path = path.strip()
    if len(path) > 1 and path[0] == path[-1] == '"':  # as Explorer's "Copy as path" gives it
        path = path[1:-1]
    if scheme(path) == "file":
        path = path_of_file_url(path)
    if scheme(path):
        has_fragment = "#" in path and not is_media(path)
        is_plain = "?" not in path and "%" not in path and not has_fragment
        return path.removeprefix(folder.location + "/") if is_plain else path
    if is_http(folder.location) and (query := _QUERY.search(path)):
        return urljoin(folder.location + "/", path[: query.start()]) + query[0]
    path = posixpath.normpath(path.replace("\\", "/")) if path else ""
    if (
        path.startswith("/")
        and folder.members is None
        and is_local(folder.location)
        and not is_on_a_windows_drive(path)
    ):
        return posixpath.relpath(path, folder.location)
    return path


def _missing(path: str) -> Rejection:
    if not path:
        return Rejection(Reason.MISSING, "The row names no file. Fill in its path or remove the row.")
    remedy = "Check --media-root."
    if is_on_a_windows_drive(path):
        remedy = "Paths from a Windows drive must be made relative."
    return Rejection(Reason.MISSING, f"The file is listed but is not there. {remedy}")


class Addresses:
    """Gives each input file its absolute path or URL."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._in_tar = cache, remembered(self._names_by_offset)

    def of(self, file: File) -> str:
        if file.pictures:
            return posixpath.dirname(self.of(file.pictures[0]))
        if file.archive:
            return f"{self.of(file.archive)}/{file.url}"
        return file.url if file.offset is None else f"{file.url}/{self._in_tar(file.url)[file.offset]}"

    def _names_by_offset(self, url: str) -> dict[int | None, str]:
        names, pending = dict[int | None, str](), [("", tar) for tar in [stat(url)] if tar]
        for prefix, tar in pending:
            for name, member in archives.members(tar, self._cache).files.items():
                names[member.offset] = prefix + name
                if name.lower().endswith(".tar"):
                    pending.append((f"{prefix}{name}/", member))
        return names


def packed_files(folder: Folder, paths: Collection[str], cache: Cache) -> dict[str, tuple[str, File | Rejection]]:
    """Find the paths that lead into an archive, and the URLs of folders of frames."""
    found = dict[str, File | Rejection | None]()
    unpacked = remembered(lambda file: Folder("", archives.members(file, cache)))
    outermost = remembered(partial(_file_at, folder))
    for path in paths:
        if within := _split(path):
            file, rest = outermost(within[0]), within[1]
            while file and (within := _split(rest)):
                file, rest = _members(unpacked(file)).get(within[0]), within[1]
            found[path] = file and (
                _members(unpacked(file)).get(rest) or video_from_frames(unpacked(file).children(rest))
            )
        elif not is_local(path) and not is_http(path) and not is_media(path):
            found[path] = video_from_frames(Folder(path).children(""))
    return {path: (path, file) for path, file in found.items() if file}


def _members(folder: Folder) -> Mapping[str, File]:
    return folder.members.files if folder.members else {}


def _file_at(folder: Folder, path: str) -> File | None:
    if folder.members and is_local(path):
        return folder.members.files.get(join(folder.location, path))
    return stat(join(folder.location, path) if is_local(path) and not path.startswith("/") else path)


def _split(path: str) -> tuple[str, str] | None:
    """Split a path after its first part that is named as an archive."""
    parts = path.split("/")
    packed = (
        at for at, part in enumerate(parts[:-1], 1) if archives.is_archive(part) or suffix_of(part) in COLUMNAR_SUFFIXES
    )
    return ("/".join(parts[:at]), "/".join(parts[at:])) if (at := next(packed, 0)) else None


def video_from_frames(children: Mapping[str, File]) -> File | Rejection | None:
    """Order a folder's pictures by their numbers, so that 10 follows 9. Return None if it holds no such series."""
    series = defaultdict[str, list[str]](list)
    for name in children:
        stem = posixpath.splitext(name)[0]
        if suffix_of(name) in IMAGE_SUFFIXES and _NUMBER.search(stem) and not is_clutter(name):
            series[_NUMBER.sub("#", stem) + suffix_of(name)].append(name)
    found = [names for names in series.values() if len(names) > 1]
    if len(found) > 1:
        detail = f"It holds several series of pictures, such as {min(found[0])} and {min(found[1])}."
        return Rejection(Reason.AMBIGUOUS, f"{detail} Give each a folder of its own.")
    if not found:
        return None
    names = sorted(found[0], key=lambda name: (list(map(int, _NUMBER.findall(name))), name))
    pictures = [children[name] for name in names]
    return folder_of_frames(posixpath.dirname(pictures[0].url), pictures)
