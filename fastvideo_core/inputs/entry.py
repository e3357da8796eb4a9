"""What a layout is, what it reads an input with, and the entries that it produces."""

import functools
import posixpath
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, NamedTuple

from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.archives import make_readable
from fastvideo_core.files.backoff import http_status
from fastvideo_core.files.cache import Cache, InputMetadata
from fastvideo_core.files.fetch import read_bytes
from fastvideo_core.files.file import File
from fastvideo_core.files.listing import Folder
from fastvideo_core.files.rejections import Failure, Rejection
from fastvideo_core.files.text import decode_text, storable
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.media.probe import Crop

HUB_ACCESS = (
    "Check its name. If it is gated or private, accept its licence on its page, and set HF_TOKEN on every node to a "
    "token that may read it."
)
VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .mkv .webm .avi .gif .apng .mpg .mpeg .ts .mts .m2ts .flv .wmv .ogv .3gp .mxf .y4m .vob .m2v .m2t "
    ".mpe .tod .dv .3g2 .f4v .asf .qt .divx .ogm .rm .rmvb .wtv .nut .ivf .h264 .264 .h265 .265 .hevc".split()
)
IMAGE_SUFFIXES = frozenset(
    ".png .jpg .jpeg .jpe .jfif .webp .bmp .tif .tiff .btf .tf8 .avif .heic .heif .hif .ppm .jp2 .j2k .jpf .jpx .qoi "
    ".tga".split()
)
CAPTION_SUFFIXES = (".txt", ".json", ".caption", ".captions", ".cap", ".text", ".prompt")
# What lies beside clips or prompts, and is not tried as a clip even if it has a caption.
_OTHER_SUFFIXES = frozenset(
    ".md .csv .tsv .jsonl .ndjson .parquet .arrow .toml .yaml .yml .xml .ini .cfg .log .html .pdf .docx .rtf .xlsx "
    ".npz .npy .pt .pth .pkl .pickle .bin .safetensors .h5 .py .sh .ipynb .bak .old .orig .tmp .part .srt .vtt .wav "
    ".mp3 .m4a .flac .aac .zip .tar .gz .tgz .bz2 .xz .cls .idx".split()
)

PathAndCaptions = tuple[str, str | Sequence[str] | None]  # one caption, or several to choose from


def suffix_of(name: str) -> str:
    """As `splitext` gives it, in lower case and a quarter of the time: a large input asks millions of times."""
    stem, _, suffix = name[name.rfind("/") + 1 :].rpartition(".")
    return f".{suffix.lower()}" if stem.strip(".") else ""


def is_media(name: str) -> bool:
    return suffix_of(name) in VIDEO_SUFFIXES or suffix_of(name) in IMAGE_SUFFIXES


def may_be_media(name: str) -> bool:
    return suffix_of(name) not in _OTHER_SUFFIXES and suffix_of(name) not in ("", *CAPTION_SUFFIXES)


class Span(NamedTuple):
    """A range of a video as a row gives it, in seconds or frame numbers. Its end is not part of it."""

    start: Fraction
    end: Fraction | None  # None for the video's
    in_frames: bool = False

    def __str__(self) -> str:
        end = "the end" if self.end is None else f"{float(self.end):.10g}"
        return f"{'frames' if self.in_frames else 'seconds'} {float(self.start):.10g} to {end}"


class ClipDetails(NamedTuple):
    """What a row says of its clip, beside its captions."""

    span: Span | None = None
    crop: Crop | None = None
    split: str | None = None
    kept: Mapping[str, Any] | None = None  # the cells of --keep-columns
    copy: int = 0  # above 0 where a trainer's num_repeats lists the clip again, so that it is no duplicate

    def in_split(self, split: str) -> "ClipDetails":
        return self._replace(split=split) if any(self) else _only_in(split)


PLAIN = ClipDetails()
_only_in = functools.cache(lambda split: ClipDetails(split=split))  # one for a million entries


@dataclass(frozen=True, slots=True)
class Unused:
    """Why something in the input is no sample. It is reported, and does not count among the inputs."""

    kind: Literal[
        "unlisted", "caption", "unknown", "thumbnail", "other_column", "held_out", "not_kept", "excluded", "notice"
    ]
    detail: str = ""  # the split, or the notice


@dataclass(frozen=True, slots=True)
class Entry:
    """A clip or a prompt as the input lists it, before anything is probed or cut into windows."""

    file_name: str
    captions: tuple[str, ...]
    file: File | None = None
    problem: Rejection | Failure | Unused | None = None
    details: ClipDetails = PLAIN

    @classmethod
    def notice(cls, subject: str, message: str) -> "Entry":
        """Make an entry that only carries a warning about a file or a flag."""
        return cls(storable(subject), (), problem=Unused("notice", storable(message)))

    @property
    def is_unused(self) -> bool:
        return isinstance(self.problem, Unused)

    @property
    def is_prompt(self) -> bool:
        return self.file is None and self.problem is None


@dataclass(frozen=True)
class InputFile:
    """A file that lists samples, and the folder that it lies in."""

    name: str
    file: File
    folder: Folder

    def sibling(self, names: Sequence[str]) -> "InputFile | None":
        """Return the first of `names` that lies beside this file."""
        found = self.folder.find(names)
        return next((InputFile(*found[name], self.folder) for name in names if name in found), None)


@dataclass(frozen=True)
class InputReader:
    """Reads whole files of an input, within the limits and as its settings say."""

    settings: SourceSettings
    cache: Cache
    archives: int = 0  # how many lie around the files that it reads
    guesses_captions: bool = True  # whether a table's only likely column may serve, if none has a usual name
    metadata: InputMetadata = field(default_factory=InputMetadata)
    opened: set[Hashable] = field(default_factory=set)  # the places of the files that were read
    encoding_warnings: dict[str, str] = field(default_factory=dict)  # by file

    def media_root(self, own: Folder) -> Folder:
        """Return the folder that the paths of a list in `own` are relative to."""
        return Folder(self.settings.media_root) if self.settings.media_root else own

    def data(self, name: str, file: File) -> bytes:
        self.opened.add(file.place)
        check_table_size(name, size=file.size)
        check_table_size(name, size=make_readable(file, self.cache).size)  # a web server may not have said
        return read_bytes(file, self.cache)

    def text(self, name: str, file: File) -> str:
        on_guess = functools.partial(self.encoding_warnings.setdefault, name)
        text = decode_text(self.data(name, file), name, self.settings.charset, on_guess)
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


@dataclass(frozen=True)
class LayoutInput:
    """One input as a layout sees it, wherever it is stored: its `files`, and each one's `text` or `data`."""

    folder: Folder
    reader: InputReader
    document: InputFile | None = None  # the input, if it is one file in `folder`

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

    def named(self, *names: str) -> InputFile | None:
        """Return the first of these lower-case names that is at the top of the input, in whatever case."""
        return next((self.at(self.top[name]) for name in names if name in self.top), None)

    def at(self, name: str) -> InputFile:
        subfolder, base = posixpath.split(name)
        return InputFile(base, self.files[name], self.folder.below(subfolder))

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
