"""The path by which a table names any input file, even one within an archive: footage.zip/day 1/a.mp4."""

import posixpath
from collections.abc import Collection, Mapping
from functools import cache as remembered
from functools import partial

from fastvideo_core.files import archives
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.file import File, stat
from fastvideo_core.files.folder import Folder
from fastvideo_core.files.locations import is_http, is_local, join
from fastvideo_core.files.rejections import Rejection
from fastvideo_core.inputs.entry import is_media, suffix_of
from fastvideo_core.inputs.frame_folders import video_of
from fastvideo_core.inputs.tables import COLUMNAR_SUFFIXES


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
            found[path] = file and (_members(unpacked(file)).get(rest) or video_of(unpacked(file).children(rest)))
        elif not is_local(path) and not is_http(path) and not is_media(path):
            found[path] = video_of(Folder(path).children(""))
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
