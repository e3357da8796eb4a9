"""What every layout produces, and what it reads with."""

import posixpath
from dataclasses import dataclass

from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import read_bytes
from fastvideo_core.files.file import File
from fastvideo_core.files.folder import Folder
from fastvideo_core.files.text import decode_text
from fastvideo_core.rejections import Failure, Rejection
from fastvideo_core.sources.settings import SourceSettings

VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .mkv .webm .avi .gif .apng .mpg .mpeg .ts .mts .m2ts .flv .wmv .ogv .3gp .mxf .y4m".split()
)
IMAGE_SUFFIXES = frozenset(".png .jpg .jpeg .jfif .webp .bmp .tif .tiff .avif .heic .heif".split())


def suffix_of(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def is_media(name: str) -> bool:
    return suffix_of(name) in VIDEO_SUFFIXES or suffix_of(name) in IMAGE_SUFFIXES


@dataclass(frozen=True, slots=True)
class Entry:
    """A clip or a prompt as the input lists it, before anything is probed or cut into windows."""

    file_name: str
    captions: tuple[str, ...]
    file: File | None = None
    problem: Rejection | Failure | None = None

    @property
    def is_prompt(self) -> bool:
        return self.file is None and self.problem is None


@dataclass(frozen=True)
class Document:
    """A file that lists samples, and the folder that it lies in."""

    name: str
    file: File
    folder: Folder


@dataclass(frozen=True)
class Reader:
    settings: SourceSettings
    cache: Cache

    def data(self, file: File) -> bytes:
        return read_bytes(file, self.cache)

    def text(self, name: str, file: File) -> str:
        return decode_text(self.data(file), name, self.settings.charset)
