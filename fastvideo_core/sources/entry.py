"""What every layout produces, and what it reads with."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.archives import reachable
from fastvideo_core.files.backoff import http_status
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import read_bytes
from fastvideo_core.files.file import File
from fastvideo_core.files.folder import Folder
from fastvideo_core.files.rejections import Failure, Rejection
from fastvideo_core.files.text import decode_text
from fastvideo_core.sources.settings import SourceSettings

HUB_ACCESS = (
    "Check its name. If it is gated or private, accept its licence on its page, and set HF_TOKEN on every node to a "
    "token that may read it."
)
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

    def sibling(self, names: Sequence[str]) -> "Document | None":
        """Return the first of `names` that lies beside this file."""
        found = self.folder.find(names)
        return next((Document(*found[name], self.folder) for name in names if name in found), None)


@dataclass(frozen=True)
class Reader:
    """Reads whole files of an input, within the limits and as its settings say."""

    settings: SourceSettings
    cache: Cache
    archives: int = 0  # how many lie around the files that it reads

    def media_root(self, own: Folder) -> Folder:
        """Return the folder that the paths of a list in `own` are relative to."""
        return Folder(self.settings.media_root) if self.settings.media_root else own

    def data(self, name: str, file: File) -> bytes:
        check_table_size(name, size=file.size)
        check_table_size(name, size=reachable(file, self.cache).size)  # a web server may not have said
        return read_bytes(file, self.cache)

    def text(self, name: str, file: File) -> str:
        text = decode_text(self.data(name, file), name, self.settings.charset)
        if suffix_of(name) != ".json":  # whose rows take several lines
            check_table_size(name, rows=text.count("\n"))
        return text


def check_table_size(name: str, *, size: int = 0, rows: int = 0) -> None:
    for count, most, unit in ((size, limits.MAX_TABLE_BYTES, "bytes"), (rows, limits.MAX_TABLE_ROWS, "rows")):
        if count > most:
            raise RequestError(
                f"{name} is past the limit of {most:,} {unit} for a table or list. Split it into smaller files. "
                "--input takes several."
            )


@contextmanager
def explaining_refusals(what: str) -> Iterator[None]:
    """Explain an input that is within the limits but too large for this process's memory, or that is gated."""
    try:
        yield
    except MemoryError:
        raise RequestError(
            f"{what} does not fit in the memory that this process may use. Allow it more, or take a part at a time."
        ) from None
    except OSError as error:
        if type(error).__module__.startswith("huggingface_hub") and (status := http_status(error)) in (401, 403):
            raise RequestError(f"{what} is on the Hugging Face Hub, which answered {status}. {HUB_ACCESS}") from None
        raise
