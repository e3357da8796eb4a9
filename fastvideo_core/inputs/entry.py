"""The types that all input readers share, and the report of the files and rows that become no sample.

An `Entry` is one clip or prompt as an input lists it. A `Layout` recognises one way of listing clips, and reads a
`LayoutInput` into entries through an `InputReader`, which enforces the size limits and the text encoding.
"""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, NamedTuple

from fastvideo_core.downsample import shorten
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

PathAndCaptions = tuple[str, str | Sequence[str] | None]  # one caption, or several to choose from

_MAX_EXAMPLES = 5
_ROW_KINDS = ("held_out", "not_kept")  # the other kinds of `Unused` describe files
_ABOUT_THE_DATASET = re.compile(r"(readme|licen[cs]e|notice|citation)(\..*)?|(dataset_(infos?|dict)|state)\.json", re.I)
_WARNINGS = {
    "unlisted": "media files that no row names ({}). List them, or move them away.",
    "caption": "caption files that no clip uses ({}). Each must have its clip's name.",
    "unknown": "files of no kind that is read ({}). Caption one that is a clip; give a table or config as --input.",
    "thumbnail": "pictures that share a video's caption, as thumbnails do ({}). To train on one, caption it apart.",
    "other_column": "files in a second media column ({}). To train on those instead, give --path-column.",
    "not_kept": "rows whose keep is false ({}). To train on one, make that true.",
    "mask": (
        "files that look like masks of the clips ({}). To use them, put them in a folder under the clips' names, and "
        "give that to `fvflow preprocess` as --mask-path. If one is footage, caption or rename it."
    ),
    "excluded": "what --exclude names ({}).",
    "held_out": "samples of the {splits} split ({}). To train on them too, give --splits train,{splits_flag}.",
}


def suffix_of(name: str) -> str:
    """Return the lower-case suffix. This takes a quarter of `splitext`'s time, and is called millions of times."""
    stem, _, suffix = name[name.rfind("/") + 1 :].rpartition(".")
    return f".{suffix.lower()}" if stem.strip(".") else ""


def is_media(name: str) -> bool:
    suffix = suffix_of(name)
    return suffix in VIDEO_SUFFIXES or suffix in IMAGE_SUFFIXES


def is_image(name: str) -> bool:
    return suffix_of(name) in IMAGE_SUFFIXES


class Span(NamedTuple):
    """A range of a video as a table row gives it, in seconds or frame numbers. The end is exclusive."""

    start: Fraction
    end: Fraction | None  # None means the end of the video
    in_frames: bool = False

    def __str__(self) -> str:
        end = "the end" if self.end is None else f"{float(self.end):.10g}"
        return f"{'frames' if self.in_frames else 'seconds'} {float(self.start):.10g} to {end}"


class ListedControl(NamedTuple):
    """The control video or picture that a table row names."""

    column: str
    path: str
    file: File | Rejection | Failure | None = None  # or why it is unavailable. None until it has been looked up


class ClipDetails(NamedTuple):
    """What a table row says about its clip, apart from the path and the captions."""

    span: Span | None = None
    crop: Crop | None = None
    split: str | None = None
    kept: Mapping[str, Any] | None = None  # the cells of --keep-columns
    table: str | None = None  # the location of the table that lists it, if another trainer's file names that table
    control: ListedControl | None = None

    def with_split(self, split: str) -> "ClipDetails":
        return self._replace(split=split) if any(self) else _split_only_details(split)


NO_DETAILS = ClipDetails()
_split_only_details = functools.cache(lambda split: ClipDetails(split=split))  # shared by many entries, to save memory


@dataclass(frozen=True, slots=True)
class Unused:
    """Why a file or row gives no sample, or else a warning (the kind `notice`). Neither counts as a rejection."""

    kind: Literal[
        "unlisted",
        "caption",
        "unknown",
        "thumbnail",
        "mask",
        "other_column",
        "held_out",
        "not_kept",
        "excluded",
        "notice",
    ]
    detail: str = ""  # for held_out, the split; for notice, the warning's text
    is_reported: bool = field(default=False, kw_only=True)  # by curation, so that it needs no warning


@dataclass(frozen=True, slots=True)
class Entry:
    """A clip or a prompt as the input lists it, before anything is probed or cut into windows."""

    file_name: str
    captions: tuple[str, ...]
    file: File | None = None
    problem: Rejection | Failure | Unused | None = None  # why it gives no sample: unusable, unreadable or unwanted
    details: ClipDetails = NO_DETAILS

    @classmethod
    def notice(cls, subject: str, message: str) -> "Entry":
        """Make an entry that only carries a warning about a file or a flag."""
        return cls(storable(subject), (), problem=Unused("notice", storable(message)))

    @property
    def is_unused(self) -> bool:
        return isinstance(self.problem, Unused)

    @property
    def is_prompt(self) -> bool:
        """Whether this entry is a prompt without a clip."""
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
    """Reads whole files of an input, enforcing the size limits and --charset, and tracks which files were read."""

    settings: SourceSettings
    cache: Cache
    archives: int = 0  # the number of nested archives around the files that are read
    guesses_captions: bool = True  # whether to use a table's only likely caption column, if none has a usual name
    metadata: InputMetadata = field(default_factory=InputMetadata)
    opened: set[Hashable] = field(default_factory=set)  # the `File.place` of each file that was read
    encoding_warnings: dict[str, str] = field(default_factory=dict)  # by file name

    def media_root(self, list_folder: Folder) -> Folder:
        """Return the folder that a list's paths are relative to: --media-root, or else the list's own folder."""
        return Folder(self.settings.media_root) if self.settings.media_root else list_folder

    def data(self, name: str, file: File) -> bytes:
        self.opened.add(file.place)
        check_table_size(name, size=file.size)
        check_table_size(name, size=make_readable(file, self.cache).size)  # a web server may not have reported the size
        return read_bytes(file, self.cache)

    def text(self, name: str, file: File) -> str:
        on_guess = functools.partial(self.encoding_warnings.setdefault, name)
        text = decode_text(self.data(name, file), name, self.settings.charset, on_guess)
        if suffix_of(name) != ".json":  # a JSON row can take several lines
            check_table_size(name, rows=text.count("\n"))
        return text

    def unused_among(self, files: Mapping[str, File], entries: Sequence[Entry]) -> list[Entry]:
        """Make an `Unused` entry for each of `files` that has not been read and that no entry names."""
        entry_names = {entry.file_name for entry in entries}
        return [
            Entry(storable(name), (), file, Unused(_kind_of(name)))
            for name, file in files.items()
            if name not in entry_names and file.place not in self.opened and not describes_the_dataset(name)
            if storable(name) not in entry_names
        ]


def check_table_size(name: str, *, size: int = 0, rows: int = 0) -> None:
    for count, limit, unit in ((size, limits.MAX_TABLE_BYTES, "bytes"), (rows, limits.MAX_TABLE_ROWS, "rows")):
        if count > limit:
            raise RequestError(
                f"{name} is past the limit of {limit:,} {unit} for a table or list. Split it into smaller files. "
                "--input takes several."
            )


@contextmanager
def explain_read_errors(subject: str) -> Iterator[None]:
    """Turn running out of memory, and a refusal by the Hugging Face Hub, into errors that name a remedy."""
    try:
        yield
    except MemoryError:
        raise RequestError(
            f"{subject} does not fit in the memory that this process may use. Allow it more, or take a part at a time."
        ) from None
    except OSError as error:
        is_from_hub = type(error).__module__.startswith("huggingface_hub")
        status = http_status(error) if is_from_hub else None
        if status in (401, 403):
            raise RequestError(f"{subject} is on the Hugging Face Hub, which answered {status}. {HUB_ACCESS}") from None
        raise


@dataclass(frozen=True)
class LayoutInput:
    """One input as a layout sees it, wherever it is stored: its `files`, and each one's `text` or `data`."""

    folder: Folder
    reader: InputReader
    document: InputFile | None = None  # the input, if it is one file in `folder`

    def __str__(self) -> str:
        if self.document:
            return self.document.name
        return "the archive" if self.folder.members else self.folder.location

    @cached_property
    def files(self) -> Mapping[str, File]:
        """Every file of a folder or an archive by its relative path, in order; or the one file that was given."""
        return {self.document.name: self.document.file} if self.document else self.folder.files

    @cached_property
    def top(self) -> dict[str, str]:
        """The real name of each file that lies in no subfolder, keyed by that name in lower case."""
        return {name.lower(): name for name in self.files if "/" not in name}

    def text(self, name: str) -> str:
        """Return a file's text, with `\\n` line ends, from any encoding that a table may have."""
        return self.reader.text(name, self._file(name))

    def data(self, name: str) -> bytes:
        """Return a file's bytes, within a table's size limit. If the input is one file, its neighbours serve too."""
        return self.reader.data(name, self._file(name))

    def named(self, *names: str) -> InputFile | None:
        """Return the first of these lower-case names that exists outside all subfolders, ignoring case."""
        return next((self.at(self.top[name]) for name in names if name in self.top), None)

    def at(self, name: str) -> InputFile:
        """Return the file with this relative path, together with the subfolder that holds it."""
        subfolder, base = posixpath.split(name)
        return InputFile(base, self.files[name], self.folder.below(subfolder))

    def _file(self, name: str) -> File:
        if name in self.files:
            return self.files[name]
        found = self.folder.find([name])
        if not found:
            raise RequestError(f"The input's layout needs {name}, which is not there. Restore the file.")
        return found[name][1]


@dataclass(frozen=True)
class Layout:
    """A way to list clips. `read` returns (path, captions) pairs, or None if the input does not have this layout.

    A path is relative, absolute or a URL, as in a table. The captions are one string or several.

    Layouts are tried on every input, from the lowest `order` up, so test for something that only your format has.
    The built-in layouts begin at 10. If two of equal order accept an input, the run stops. It also stops if a layout
    raises, since the next one could read the input with the wrong captions.
    """

    read: Callable[[LayoutInput], Sequence[PathAndCaptions | Entry] | None]
    order: int = 0


def describes_the_dataset(name: str) -> bool:
    """Recognise a README, a licence or Hugging Face's metadata. Such files are never reported as unused."""
    return bool(_ABOUT_THE_DATASET.fullmatch(posixpath.basename(name)))


def _kind_of(name: str) -> Literal["unlisted", "caption", "unknown"]:
    if is_media(name):
        return "unlisted"
    return "caption" if suffix_of(name) in CAPTION_SUFFIXES else "unknown"


def deduplicate_unused(entries: list[Entry], reader: InputReader) -> list[Entry]:
    """Report each unused file once, and not at all if another table or input uses it."""
    kept: list[Entry] = []
    unused: list[Entry] = []
    for entry in entries:
        if isinstance(entry.problem, Unused) and entry.problem.kind not in _ROW_KINDS:
            unused.append(entry)
        else:
            kept.append(entry)
    if not unused:
        return entries
    used_files = (entry.file for entry in kept if entry.file)
    seen = reader.opened.union(member.place for file in used_files for member in file.pictures or [file])
    generic = (Unused("unlisted"), Unused("caption"), Unused("unknown"))
    for entry in sorted(unused, key=lambda entry: entry.problem in generic):  # a file's specific reason comes first
        place = entry.file.place if entry.file else entry.problem  # a notice has no file, so its text identifies it
        if place not in seen:
            seen.add(place)
            kept.append(entry)
    return kept


@dataclass(frozen=True)
class UnusedFiles:
    """The names of an input's files and rows that become no sample, and the warnings about them."""

    names: Mapping[str, list[str]]  # by kind
    warnings: Sequence[str]

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "UnusedFiles":
        names = defaultdict[str, list[str]](list)
        unreported = defaultdict[str, list[str]](list)
        splits = set()
        notices = []
        for entry in entries:
            unused = entry.problem
            if isinstance(unused, Unused) and unused.kind == "notice":
                notices.append(f"{entry.file_name}: {unused.detail}")
            elif isinstance(unused, Unused):
                names[unused.kind].append(entry.file_name)
                splits.add(unused.detail)
                if not unused.is_reported:
                    unreported[unused.kind].append(entry.file_name)
        held_out = sorted(splits - {""})
        fields = {"splits": " or ".join(held_out), "splits_flag": ",".join(held_out)}
        examples = {kind: count_with_examples(files) for kind, files in unreported.items()}
        warnings = ["Left out: " + _WARNINGS[kind].format(examples[kind], **fields) for kind in examples]
        return cls(dict(names), [*warnings, *notices[:20]])

    @property
    def counts(self) -> dict[str, int]:
        return {kind: len(names) for kind, names in self.names.items()}


def count_with_examples(names: Sequence[str]) -> str:
    """Write a count with its first few names, as in "12: a.mp4, b.mp4, ..."."""
    distinct = list(dict.fromkeys(names))  # many rows may be cut from one video
    examples = ", ".join(shorten(name, 200) for name in distinct[:_MAX_EXAMPLES])
    ellipsis = ", ..." if len(distinct) > _MAX_EXAMPLES else ""
    return f"{len(names):,}: {examples}{ellipsis}"
