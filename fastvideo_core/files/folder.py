"""A folder of input files, on any filesystem or inside an archive."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from fastvideo_core.errors import RequestError
from fastvideo_core.files import listing
from fastvideo_core.files.archives import ArchiveMembers
from fastvideo_core.files.fetch import many_at_once
from fastvideo_core.files.file import File
from fastvideo_core.files.listing import OWN_FOLDER, is_clutter, stat
from fastvideo_core.files.locations import is_http, join, redact_url

Value = TypeVar("Value")


def case_folded(name: str) -> str:
    """Spell a name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()


@dataclass(frozen=True)
class Folder:
    """A tree of input files, which is listed once and only when needed."""

    location: str  # with `members`, the path within the archive
    members: ArchiveMembers | None = field(default=None, repr=False)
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
            files = many_at_once(lambda path: stat(join(self.location, path)), wanted)
            return {path: (path, file) for path, file in zip(wanted, files, strict=True) if file}
        parents = list({posixpath.dirname(path) for path in wanted})
        self._list_together([parent for parent in parents if not parent.startswith("..")])
        listed = {
            posixpath.join(parent, name): file
            for parent, children in zip(parents, many_at_once(self.children, parents), strict=True)
            for name, file in children.items()
        }
        found = {path: (path, listed[path]) for path in wanted if path in listed}
        if len(found) < len(wanted):
            candidates = defaultdict(list)
            # The whole tree is walked only if a folder's own name may be the misspelt part.
            unlisted = set(parents) - {posixpath.dirname(name) for name in listed}
            for name, file in ((self.files if unlisted else {}) | listed).items():
                candidates[case_folded(name)].append((name, file))
            found |= {
                path: match[0]
                for path in wanted
                if path not in found and len(match := candidates[case_folded(path)]) == 1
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

    def _list_together(self, parents: list[str]) -> None:
        """Spare a store a request for each of many subfolders."""
        unlisted: dict[str, dict[str, File]] = {parent: {} for parent in parents if parent not in self._listed}
        if not self.members and (files := listing.tree_if_cheaper(len(unlisted), self.location)):
            for name, file in files.items():
                unlisted.get(posixpath.dirname(name), {})[posixpath.basename(name)] = file
            self._listed.update(unlisted)

    def _within(self, by_name: dict[str, Value]) -> Iterator[tuple[str, Value]]:
        prefix = "" if self.location in ("", ".") else self.location + "/"
        return ((name[len(prefix) :], value) for name, value in by_name.items() if name.startswith(prefix))

    def _walk(self) -> Iterable[tuple[str, File]]:
        if self.members:
            return self._within(self.members.files)
        if is_http(self.location):
            raise RequestError(
                f"Nothing to read at {redact_url(self.location)}, and a web server cannot be listed. "
                "Give the URL of a table, a text file or an archive."
            )
        return listing.tree(self.location)

    @cached_property
    def _members_by_parent(self) -> dict[str, dict[str, File]]:
        assert self.members
        by_parent: dict[str, dict[str, File]] = defaultdict(dict)
        for name, file in self.members.files.items():
            by_parent[posixpath.dirname(name) or "."][posixpath.basename(name)] = file
        return by_parent

    def _children(self, relative: str) -> dict[str, File]:
        location = join(self.location, relative)
        return self._members_by_parent.get(location, {}) if self.members else dict(listing.children(location))
