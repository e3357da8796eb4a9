"""Finds the files that a table or list names: in folders, in archives, or as folders of numbered frames.

Lists are often inexact, so a path is also tried without its suffix, under videos/, and as the end of a longer path.
"""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urljoin

from fastvideo_core.files import archives, locations
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import map_small_requests
from fastvideo_core.files.file import File
from fastvideo_core.files.listing import Folder, case_folded, is_clutter, stat, tree_if_cheaper
from fastvideo_core.files.locations import is_http, is_local, join, redact_url, scheme
from fastvideo_core.files.rejections import Failure, Reason, Rejection
from fastvideo_core.files.text import storable
from fastvideo_core.inputs.entry import ClipDetails, Entry, InputReader, Unused, is_image, is_media, suffix_of
from fastvideo_core.inputs.tables.formats import COLUMNAR_SUFFIXES
from fastvideo_core.keys import key_of

LookupResult = tuple[str, File | Rejection | Failure]  # a file's real name, and the file or why it is unavailable

_QUERY = re.compile(r"\?[^?=]*+=.*", re.DOTALL)  # the query string of a URL that lacks its scheme
_NUMBER = re.compile(r"\d{1,30}")


class ListedClip(NamedTuple):
    """A clip as a table row names it, before its file is looked up."""

    path: str
    captions: tuple[str, ...]
    details: ClipDetails = ClipDetails()
    problem: Rejection | Unused | None = None  # a problem with the row itself, not with its file


def archive_limit(why: str) -> Rejection:
    return Rejection(Reason.ARCHIVE_LIMIT, f"{why}, past the limit. Unpack the archive yourself if that is right.")


def find_listed_files(folder: Folder, listed: Sequence[ListedClip]) -> list[Entry]:
    """Make one entry for each row. A path is relative to `folder`, absolute, or a URL."""
    paths = [_normalize_path(clip.path, folder) for clip in listed]
    return _make_entries(listed, paths, _find_paths(folder, paths))


def search_listed_files(
    folder: Folder, listed: Sequence[ListedClip], reader: InputReader, *, deeply: bool = True
) -> list[Entry]:
    """Make one entry for each row, searching likely places for its file. Clips that no row names are added as unused.

    With `deeply`, archives and subfolders are searched too. Subfolders are searched only if no path leads to a file:
    otherwise a deleted clip could be confused with another clip of the same name.
    """
    paths = [_normalize_path(clip.path, folder) for clip in listed]
    found = _find_paths(folder, paths)
    found |= _find_in_archives(folder, {path for path in paths if path not in found}, reader.cache)
    if not _has_files(found):  # FastVideo's annotations, among others, name the files in videos/
        video_paths = [_normalize_path(clip.path, folder) for clip in prefix_paths("videos", listed)]
        found_in_videos = _find_paths(folder, video_paths)
        if _has_files(found_in_videos):
            paths = video_paths
            found = found_in_videos
    missing = {path for path in paths if path and path not in found and is_local(path)}
    archived: dict[str, File] = {}
    notices = []
    if missing and deeply and not is_http(folder.location):
        nothing_found = not _has_files(found)
        for name, file in folder.children("").items():
            if archives.is_archive(name) and not is_clutter(name) and (nothing_found or name.lower().endswith(".tar")):
                reader.opened.add(file.place)
                members = archives.members(file, reader.cache).files
                archived |= {f"{name}/{path}": member for path, member in members.items() if not is_clutter(path)}
        elsewhere = _find_by_ending(missing, archived | (folder.files if nothing_found else {}))
        found |= elsewhere
        if moved := sorted((path, name) for path, (name, _) in elsewhere.items() if name != path):
            listed_path, real_name = moved[0]
            notice = f"taken to be {real_name}, and so for {len(moved):,} in all. If wrongly, give --media-root."
            notices.append(Entry.notice(listed_path, notice))
    entries = _make_entries(listed, paths, found)
    seen_files = (*folder.seen(), *archived.items())
    media = {name: file for name, file in seen_files if is_media(name) and not is_clutter(name)}
    return entries + reader.unused_among(media, entries) + notices


def prefix_paths(folder: str, listed: Sequence[ListedClip]) -> list[ListedClip]:
    return [
        clip._replace(path=posixpath.join(folder, clip.path)) if clip.path and is_local(clip.path) else clip
        for clip in listed
    ]


def _make_entries(listed: Sequence[ListedClip], paths: Sequence[str], found: Mapping[str, LookupResult]) -> list[Entry]:
    entries = []
    for path, (_, captions, details, problem) in zip(paths, listed, strict=True):
        name, file = found.get(path) or (_QUERY.sub("", redact_url(path)), _missing_rejection(path))
        name = storable(redact_url(name))
        if isinstance(file, File):
            entries.append(Entry(name, captions, file, problem, details))
        else:
            entries.append(Entry(name, captions, None, problem if isinstance(problem, Unused) else file, details))
    return entries


def _find_paths(folder: Folder, paths: Sequence[str]) -> dict[str, LookupResult]:
    """Look up absolute paths, URLs and paths relative to `folder`. A path that leads nowhere gets no result."""
    answers = _find_absolute({path for path in paths if scheme(path) or path.startswith("/")})
    found: dict[str, LookupResult] = {path: (path, answer) for path, answer in answers if answer is not None}
    relative = [path for path in paths if path and not scheme(path) and not path.startswith("/")]
    found |= folder.find(relative)
    found |= {path: (path, archive_limit(folder.refused[path])) for path in relative if path in folder.refused}
    missing = {path for path in relative if path not in found and not is_media(path)}
    if missing and not is_http(folder.location):  # a web server cannot be listed
        found |= _find_without_suffix(folder, missing)
    return found


def _find_without_suffix(folder: Folder, paths: Collection[str]) -> dict[str, LookupResult]:
    """Find paths without a media suffix: `a` may name the clip a.mp4, or else a folder of numbered frames."""
    by_stem = defaultdict[str, dict[str, File]](dict)
    for parent in {posixpath.dirname(path) for path in paths}:
        for base_name, file in folder.children(parent).items():
            name = posixpath.join(parent, base_name)
            if is_media(name):
                by_stem[case_folded(posixpath.splitext(name)[0])][name] = file
    found = {path: _unique_match(path, by_stem[case_folded(path)]) for path in paths if case_folded(path) in by_stem}
    remaining = [path for path in paths if path not in found]
    videos = map_small_requests(lambda path: video_from_frames(folder.children(path)), remaining)
    return found | {path: (path, video) for path, video in zip(remaining, videos, strict=True) if video}


def _find_by_ending(paths: Collection[str], files: Mapping[str, File]) -> dict[str, LookupResult]:
    """Find each path as the end of a longer one, with or without a suffix."""
    wanted = {case_folded(path) for path in paths}
    matches = defaultdict[str, dict[str, File]](dict)
    for name in filter(is_media, files):
        parts = case_folded(name).split("/")
        for ending in ("/".join(parts[start:]) for start in range(len(parts))):
            for spelling in wanted.intersection((ending, posixpath.splitext(ending)[0])):
                matches[spelling][name] = files[name]
    return {path: _unique_match(path, matches[case_folded(path)]) for path in paths if case_folded(path) in matches}


def _unique_match(path: str, matches: Mapping[str, File]) -> LookupResult:
    if len(matches) == 1:
        return next(iter(matches.items()))
    detail = f"It could be {' or '.join(sorted(matches)[:3])}. Write the whole path, or give --media-root."
    return path, Rejection(Reason.AMBIGUOUS, storable(detail))


def _has_files(found: Mapping[str, LookupResult]) -> bool:
    return any(isinstance(file, File) for _, file in found.values())


def _find_absolute(paths: Collection[str]) -> Iterator[tuple[str, File | Failure | None]]:
    """Look up absolute paths and URLs. A bucket is listed once if that is cheaper than a request for each file."""
    by_bucket = defaultdict[str, list[str]](list)
    single = list[str]()
    for location in paths:
        by_bucket["/".join(location.split("/", 3)[:3])].append(location)  # as in s3://bucket
    for bucket, wanted in by_bucket.items():
        folders = [posixpath.dirname(location[len(bucket) + 1 :].lstrip("/")) for location in wanted]
        common = join(bucket, posixpath.commonpath(folders))
        files = tree_if_cheaper(len(wanted), common) or {}
        for location in wanted:
            if file := files.get(location.removeprefix(f"{common}/")):
                yield location, file
            else:
                single.append(location)
    yield from zip(single, map_small_requests(_stat_or_failure, single), strict=True)


def _stat_or_failure(location: str) -> File | Failure | None:
    """Look up one file. A storage error is returned, not raised, so that a bad server fails only its own rows."""
    try:
        return stat(location)
    except storage_errors() as error:
        return Failure(describe_error(error))


def _normalize_path(path: str, folder: Folder) -> str:
    """Spell a path with forward slashes, and relative to `folder` if possible, so that moving it keeps sample ids."""
    path = path.strip()
    if len(path) > 1 and path[0] == path[-1] == '"':  # as Explorer's "Copy as path" gives it
        path = path[1:-1]
    if scheme(path) == "file":
        path = locations.path_of_file_url(path)
    if scheme(path):
        has_fragment = "#" in path and not is_media(path)
        is_plain = "?" not in path and "%" not in path and not has_fragment
        return path.removeprefix(folder.location + "/") if is_plain else path
    query = _QUERY.search(path) if is_http(folder.location) else None
    if query:
        return urljoin(folder.location + "/", path[: query.start()]) + query[0]
    path = posixpath.normpath(path.replace("\\", "/")) if path else ""
    if path.startswith("/") and folder.is_on_disk and not locations.is_on_a_windows_drive(path):
        return posixpath.relpath(path, folder.location)
    return path


def _missing_rejection(path: str) -> Rejection:
    if not path:
        return Rejection(Reason.MISSING, "The row names no file. Fill in its path or remove the row.")
    is_from_windows = locations.is_on_a_windows_drive(path)
    remedy = "Paths from a Windows drive must be made relative." if is_from_windows else "Check --media-root."
    return Rejection(Reason.MISSING, f"The file is listed but is not there. {remedy}")


class FileAddresses:
    """Gives each input file its absolute path or URL. A file inside an archive gets a path through the archive."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._tar_names = functools.cache(self._names_by_offset)

    def of(self, file: File) -> str:
        if file.pictures:
            return posixpath.dirname(self.of(file.pictures[0]))
        if file.archive:
            return f"{self.of(file.archive)}/{file.url}"
        return file.url if file.offset is None else f"{file.url}/{self._tar_names(file.url)[file.offset]}"

    def _names_by_offset(self, url: str) -> dict[int | None, str]:
        """Map the byte offset of each file in a tar, and in the tars within it, to the file's name."""
        names: dict[int | None, str] = {}
        outer_tar = stat(url)
        pending = [("", outer_tar)] if outer_tar else []
        for prefix, tar in pending:
            for name, member in archives.members(tar, self._cache).files.items():
                names[member.offset] = prefix + name
                if name.lower().endswith(".tar"):
                    pending.append((f"{prefix}{name}/", member))
        return names


def _find_in_archives(folder: Folder, paths: Collection[str], cache: Cache) -> dict[str, LookupResult]:
    """Find the paths that lead into an archive, and the URLs of folders of frames."""
    found: dict[str, File | Rejection | None] = {}
    members = functools.cache(lambda archive: archives.members(archive, cache))
    as_folder = functools.cache(lambda archive: Folder("", members(archive)))
    find_archive = functools.cache(functools.partial(_file_at, folder))
    for path in paths:
        archive_path, inner_path = _split_at_archive(path)
        if archive_path:
            archive = find_archive(archive_path)
            nested_path, inner_path = _split_at_archive(inner_path)
            while archive and nested_path:
                archive = members(archive).files.get(nested_path)
                nested_path, inner_path = _split_at_archive(inner_path)
            if archive:
                member = members(archive).files.get(inner_path)
                found[path] = member or video_from_frames(as_folder(archive).children(inner_path))
        elif not is_local(path) and not is_http(path) and not is_media(path):
            found[path] = video_from_frames(Folder(path).children(""))
    return {path: (path, file) for path, file in found.items() if file}


def _file_at(folder: Folder, path: str) -> File | None:
    if folder.members and is_local(path):
        return folder.members.files.get(join(folder.location, path))
    return stat(join(folder.location, path) if is_local(path) and not path.startswith("/") else path)


def _split_at_archive(path: str) -> tuple[str, str]:
    """Split a path into its first archive and the path inside that. Without an archive, return ("", path)."""
    parts = path.split("/")
    for count, part in enumerate(parts[:-1], 1):
        if archives.is_archive(part) or suffix_of(part) in COLUMNAR_SUFFIXES:
            return "/".join(parts[:count]), "/".join(parts[count:])
    return "", path


def video_from_frames(children: Mapping[str, File]) -> File | Rejection | None:
    """Make a video of a folder's numbered images, in numeric order. Return None if it has no such sequence."""
    series = defaultdict[str, list[str]](list)  # file names by their pattern, such as frame_#.png
    for name in children:
        stem = posixpath.splitext(name)[0]
        if is_image(name) and _NUMBER.search(stem) and not is_clutter(name):
            series[_NUMBER.sub("#", stem) + suffix_of(name)].append(name)
    found = [names for names in series.values() if len(names) > 1]
    if len(found) > 1:
        detail = f"It holds several series of pictures, such as {min(found[0])} and {min(found[1])}."
        return Rejection(Reason.AMBIGUOUS, f"{detail} Give each a folder of its own.")
    if not found:
        return None
    names = sorted(found[0], key=lambda name: (list(map(int, _NUMBER.findall(name))), name))
    pictures = tuple(children[name] for name in names)
    stamp = key_of([picture.fingerprint for picture in pictures])
    return File(posixpath.dirname(pictures[0].url), sum(picture.size for picture in pictures), stamp, pictures=pictures)
