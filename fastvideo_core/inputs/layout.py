"""What a layout is, and what it is shown of an input. Users' packages add theirs as entry points."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fastvideo_core.errors import RequestError
from fastvideo_core.files.file import File
from fastvideo_core.files.folder import Folder
from fastvideo_core.inputs.entry import Document, Entry, Reader

PathAndCaptions = tuple[str, str | Sequence[str] | None]  # one caption, or several to choose from


@dataclass(frozen=True)
class LayoutInput:
    """One input as a layout sees it, wherever it is stored: its `files`, and each one's `text` or `data`."""

    folder: Folder
    reader: Reader
    document: Document | None = None  # the input, if it is one file in `folder`

    def __str__(self) -> str:
        return self.document.name if self.document else "the archive" if self.folder.members else self.folder.location

    @cached_property
    def files(self) -> Mapping[str, File]:
        """Every file of a folder or an archive by its relative path, in order; or the one file that was given."""
        return {self.document.name: self.document.file} if self.document else self.folder.files

    @cached_property
    def top(self) -> dict[str, str]:
        """The names of the files that lie in no subfolder, keyed in lower case."""
        return {name.lower(): name for name in self.files if "/" not in name}

    def text(self, name: str) -> str:
        """Return a file's text, with `\\n` line ends, from any encoding that a table may have."""
        return self.reader.text(name, self._file(name))

    def data(self, name: str) -> bytes:
        return self.reader.data(name, self._file(name))

    def named(self, *names: str) -> Document | None:
        """Return the first of these lower-case names that is at the top of the input, in whatever case."""
        return next((self.at(self.top[name]) for name in names if name in self.top), None)

    def at(self, name: str) -> Document:
        subfolder, base = posixpath.split(name)
        return Document(base, self.files[name], self.folder.below(subfolder))

    def _file(self, name: str) -> File:
        if name in self.files:
            return self.files[name]
        if not (found := self.folder.find([name])):
            raise RequestError(f"The input's layout needs {name}, which is not there. Restore the file.")
        return found[name][1]


@dataclass(frozen=True)
class Layout:
    """A way to list clips. `read` gives a `LayoutInput`'s (path, captions) pairs, or None for another layout's input.

    Layouts are asked from the lowest `order`. Ours begin at 10.
    """

    read: Callable[[LayoutInput], Sequence[PathAndCaptions | Entry] | None]
    order: int = 0
