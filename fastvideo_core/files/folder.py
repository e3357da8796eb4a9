"""A folder of input files, on any filesystem or inside an archive."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.archives import Members
from fastvideo_core.files.backoff import with_backoff
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.file import File, listed_file, local_file, stat
from fastvideo_core.files.locations import filesystem, is_http, is_local, join, redact

Value = TypeVar("Value")

OWN_FOLDER = "_fvflow"
_CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir", "lost+found"})


def is_clutter(path: str) -> bool:
    """Say whether a path is hidden, or is what an operating system leaves beside a user's own files."""
    return any(part.startswith(".") or part.lower() in _CLUTTER for part in path.split("/"))


def loose(name: str) -> str:
    """Spell a name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()


@dataclass(frozen=True)
class Folder:
    """A tree of input files, which is listed once and only when needed."""

    location: str  # with `members`, the path within the archive
    members: Members | None = field(default=None, repr=False)
    _listed: dict[str, dict[str, File]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def below(self, relative: str) -> "Folder":
        return replace(self, location=join(self.location, relative)) if relative not in ("", ".") else self

    @cached_property
    def files(self) -> dict[str, File]:
        """Every file in the tree, by relative path and in order, without clutter and datasets that we wrote."""
        found = dict(self._walk())
        ours = tuple({name.partition(f"/{OWN_FOLDER}/")[0] + "/" for name in found if f"/{OWN_FOLDER}/" in name})
        return {name: found[name] for name in sorted(found) if not is_clutter(name) and not name.startswith(ours)}

    @property
    def refused(self) -> dict[str, str]:
        return dict(self._within(self.members.refused)) if self.members else {}

    def find(self, paths: Iterable[str]) -> dict[str, tuple[str, File]]:
        """Map each relative path that exists to its real spelling and its file.

        A path that differs from just one file, and only in case or Unicode form, finds that file.
        """
        wanted = list(dict.fromkeys(paths))
        if is_http(self.location):
            files = concurrently(lambda path: stat(join(self.location, path)), wanted)
            return {path: (path, file) for path, file in zip(wanted, files, strict=True) if file}
        parents = list({posixpath.dirname(path) for path in wanted})
        listed = {
            posixpath.join(parent, name): file
            for parent, children in zip(parents, concurrently(self.children, parents), strict=True)
            for name, file in children.items()
        }
        found = {path: (path, listed[path]) for path in wanted if path in listed}
        if len(found) < len(wanted):
            candidates = defaultdict(list)
            # The whole tree is walked only if a folder's own name may be the misspelt part.
            unlisted = set(parents) - {posixpath.dirname(name) for name in listed}
            for name, file in ((self.files if unlisted else {}) | listed).items():
                candidates[loose(name)].append((name, file))
            found |= {
                path: match[0] for path in wanted if path not in found and len(match := candidates[loose(path)]) == 1
            }
        return found

    def children(self, relative: str) -> dict[str, File]:
        """List the files that lie directly in a subfolder, clutter included."""
        if relative not in self._listed:
            self._listed[relative] = self._children(relative)
        return self._listed[relative]

    def seen(self) -> Iterator[tuple[str, File]]:
        """Yield the files of the subfolders that have been listed so far."""
        for parent, children in self._listed.items():
            yield from ((posixpath.join(parent, name), file) for name, file in children.items())

    def _within(self, by_name: dict[str, Value]) -> Iterator[tuple[str, Value]]:
        prefix = "" if self.location in ("", ".") else self.location + "/"
        return ((name[len(prefix) :], value) for name, value in by_name.items() if name.startswith(prefix))

    def _walk(self) -> Iterable[tuple[str, File]]:
        if self.members:
            return self._within(self.members.files)
        if is_local(self.location):
            return _walk_local(self.location, "", frozenset())
        if is_http(self.location):
            raise RequestError(
                f"Nothing to read at {redact(self.location)}, and a web server cannot be listed. "
                "Give the URL of a table, a text file or an archive."
            )
        return _list_remote(self.location, recursive=True).items()

    @cached_property
    def _members_by_parent(self) -> dict[str, dict[str, File]]:
        assert self.members
        by_parent: dict[str, dict[str, File]] = defaultdict(dict)
        for name, file in self.members.files.items():
            by_parent[posixpath.dirname(name) or "."][posixpath.basename(name)] = file
        return by_parent

    def _children(self, relative: str) -> dict[str, File]:
        location = join(self.location, relative)
        if self.members:
            return self._members_by_parent.get(location, {})
        if not is_local(location):
            return _list_remote(location, recursive=False)
        if not os.path.isdir(location):
            return {}
        with os.scandir(location) as entries:
            return {entry.name: local_file(entry.path, entry.stat()) for entry in entries if entry.is_file()}


def _walk_local(path: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, File]]:
    """Follows links to folders, except back into one of its own parents. A dangling link has size -1."""
    real = os.path.realpath(path)
    if real in above or not os.path.isdir(path) or (prefix and os.path.isdir(os.path.join(path, OWN_FOLDER))):
        return
    if len(above) > limits.MAX_FOLDER_NESTING:
        raise RequestError(f"{path} is nested past the limit of {limits.MAX_FOLDER_NESTING} folders. Move it up.")
    with os.scandir(path) as scan:
        entries = [entry for entry in scan if not is_clutter(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk_local(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif entry.is_file():
            yield prefix + entry.name, local_file(entry.path, entry.stat())
        elif entry.is_symlink():
            yield prefix + entry.name, File(entry.path, -1, "dangling")


@with_backoff
def _list_remote(location: str, *, recursive: bool) -> dict[str, File]:
    fs, path = filesystem(location)
    try:
        infos = list(fs.find(path, detail=True).values()) if recursive else fs.ls(path, detail=True)
    except FileNotFoundError:
        return {}
    prefix = path.rstrip("/") + "/"
    named = {info["name"].removeprefix(prefix): info for info in infos if info["name"].startswith(prefix)}
    return {
        name: listed_file(f"{location}/{name}", info)
        for name, info in named.items()
        if info["type"] == "file" and name and not name.endswith("/")
    }
