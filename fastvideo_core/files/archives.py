"""Zips, tars and tables with embedded files. An uncompressed tar is read in place; the rest go through the cache."""

import io
import json
import logging
import lzma
import posixpath
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO

from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.backoff import with_backoff
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.file import File, cached_copy, local_file, open_stream
from fastvideo_core.files.locations import name_of, redact_url

log = logging.getLogger(__name__)

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_ZIP_UTF8_FLAG = 0x800

_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"


@dataclass
class ArchiveMembers:
    """The files in an archive, and those that were too large to unpack."""

    files: dict[str, File] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)  # name -> why it was not unpacked


def is_archive(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def members(archive: File, cache: Cache) -> ArchiveMembers:
    """List an archive, unpacking it into the cache unless it can be read in place."""
    if archive.archive is None and archive.seekable and name_of(archive.url).lower().endswith(".tar"):
        spans = cache.get_or_compute(f"tar:{archive.fingerprint}", lambda: _tar_spans(archive))
        if spans:
            base = archive.offset or 0
            return ArchiveMembers({name: replace(archive, offset=base + at, size=size) for name, at, size in spans})
    listing = json.loads((_unpack(archive, cache) / "members.json").read_bytes())
    files = {name: File(name, size, "", archive=archive) for name, size in listing["sizes"].items()}
    return ArchiveMembers(files, listing["refused"])


def unpacked_folder(archive: File, cache: Cache) -> Path:
    return _unpack(archive, cache) / "files"


def make_readable(file: File, cache: Cache) -> File:
    """Return the same bytes in a form that `open_stream` takes, after any unpacking or download that this needs."""
    if file.pictures:
        return replace(file, pictures=tuple(make_readable(picture, cache) for picture in file.pictures))
    if file.archive is not None:
        path = unpacked_folder(file.archive, cache) / file.url
    elif not file.seekable:
        path = cached_copy(file, cache)
    else:
        return file
    return local_file(str(path), path.stat())


@contextmanager
def _damage_explained(archive: File) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError) as error:
        raise RequestError(
            f"Cannot unpack {redact_url(archive.url)} ({str(error).splitlines()[0]}). If it is cut short, "
            "fetch it again; if it is encrypted or unusually compressed, unpack it yourself and give the folder."
        ) from None


@with_backoff
def _tar_spans(archive: File) -> list[tuple[str, int, int]]:
    """List the (name, offset, size) of each member; nothing if the file is compressed after all."""
    with open_stream(archive) as stream, _damage_explained(archive):
        if stream.read(262)[257:] != b"ustar":
            return []
        stream.seek(0)
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            found = [(_safe_name(member.name), _content(tar, member)) for member in tar]
            if tar.offset + tarfile.BLOCKSIZE > archive.size:
                raise EOFError("it has no end marker")
    return [(name, member.offset_data, member.size) for name, member in found if name and member]


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """The member that holds this one's bytes. Hard links stay within the archive; symbolic links are not followed."""
    if member.islnk():
        member = next((other for other in tar.getmembers() if other.name == member.linkname), member)
    return member if member.isfile() else None


def _safe_name(name: str) -> str | None:
    path = posixpath.normpath(name.replace("\\", "/")).lstrip("/")
    if path == ".." or path.startswith("../"):
        log.warning("Skipping the archive member %r, which points outside the archive.", name)
        return None
    if path.count("/") > limits.MAX_FOLDER_NESTING:
        raise RequestError(
            f"The archive member {path[:80]}... is nested past the limit of {limits.MAX_FOLDER_NESTING} folders. "
            "Move it up."
        )
    return path


def _unpack(archive: File, cache: Cache) -> Path:
    def make(folder: Path) -> None:
        path = cached_copy(make_readable(archive, cache), cache)
        (folder / "files").mkdir(parents=True)
        sizes: dict[str, int] = {}
        refused = {}
        with _damage_explained(archive):
            for raw_name, size, packed, open_member in _entries(path):
                if not (name := _safe_name(raw_name)):
                    continue
                if size > max(limits.MEMBER_GRACE_BYTES, limits.MAX_MEMBER_EXPANSION * packed):
                    refused[name] = f"It would expand from {packed:,} to {size:,} bytes"
                    continue
                if len(sizes) >= limits.MAX_ARCHIVE_MEMBERS or size > shutil.disk_usage(folder).free:
                    raise RequestError(
                        f"{redact_url(archive.url)} does not fit in the cache {cache.root} after {len(sizes):,} files. "
                        "Choose a larger disk with --cache-dir, or unpack it yourself and give the folder."
                    )
                target = folder / "files" / name
                target.parent.mkdir(parents=True, exist_ok=True)
                stream = open_member()
                assert stream is not None
                with stream, target.open("wb") as output:
                    shutil.copyfileobj(stream, output)
                sizes[name] = size
        (folder / "members.json").write_text(json.dumps({"sizes": sizes, "refused": refused}))

    return cache.get_or_create(f"archives/{archive.fingerprint}", make)


def _entries(path: Path) -> Iterator[tuple[str, int, int, Callable[[], IO[bytes] | None]]]:
    """Yield the (name, size, compressed size at most, opener) of each regular file."""
    with path.open("rb") as stream:
        magic = stream.read(6)
    if is_columnar(magic):
        for name, data in embedded_files(path):
            yield name, len(data), path.stat().st_size, partial(io.BytesIO, data)
    elif magic.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            for info in archive.infolist():
                if not info.filename.endswith(("/", "\\")):
                    yield _zip_name(info), info.file_size, info.compress_size, partial(archive.open, info)
    else:
        with tarfile.open(path) as tar:
            for member in tar:
                if content := _content(tar, member):
                    yield member.name, content.size, path.stat().st_size, partial(tar.extractfile, content)


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Return a member's name. macOS and Info-ZIP write UTF-8 without saying so, which zipfile reads as cp437."""
    if info.flag_bits & _ZIP_UTF8_FLAG:
        return info.filename
    try:
        return info.filename.encode("cp437").decode("utf-8")
    except UnicodeError:
        return info.filename


def is_columnar(magic: bytes) -> bool:
    return magic.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM))


class ColumnarFile:
    """One open table. pyarrow is imported only for one, since `plan` should start quickly."""

    def __init__(self, stream: BinaryIO) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        magic = stream.read(6)
        stream.seek(0)
        self._is_parquet = magic.startswith(_PARQUET)
        if self._is_parquet:
            self._file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
        else:
            self._file = pa.ipc.open_file(stream) if magic == _ARROW_FILE else pa.ipc.open_stream(stream)
        self._schema = self._file.schema_arrow if self._is_parquet else self._file.schema
        self.names: list[str] = self._schema.names
        self.stated_rows: int = self._file.metadata.num_rows if self._is_parquet else 0

    def embeds(self, name: str) -> bool:
        """Say whether a column holds files: as bytes, or as Hugging Face's {bytes, path}."""
        import pyarrow as pa

        kind = self._schema.field(name).type
        return "bytes" in kind.names if pa.types.is_struct(kind) else str(kind) in ("binary", "large_binary")

    def holds_arrays(self, name: str) -> bool:
        """Say whether a column's cells are lists of anything but text, such as embeddings."""
        kind = str(self._schema.field(name).type)
        return "list<" in kind.partition(":")[0] and "string" not in kind

    def batches(self, names: list[str], rows: int) -> Iterator[Any]:
        if self._is_parquet:
            batches: Iterator[Any] = self._file.iter_batches(rows, columns=names, use_threads=False)
            return batches
        count = getattr(self._file, "num_record_batches", None)
        return (
            batch.select(names) for batch in (self._file if count is None else map(self._file.get_batch, range(count)))
        )

    def batches_without_files(self, names: list[str], rows: int) -> Iterator[Any]:
        """Yield batches of these columns. Of one that `embeds`, only the paths are read, if it has any."""
        import pyarrow as pa

        plain = [name for name in names if not self.embeds(name)]
        named = [
            name
            for name in names
            if name not in plain and "path" in getattr(self._schema.field(name).type, "names", ())
        ]
        for batch in self.batches(plain + [f"{name}.path" if self._is_parquet else name for name in named], rows):
            paths = {name: batch[name].field("path") for name in named}
            yield pa.RecordBatch.from_pydict({name: batch[name] for name in plain} | paths)


def member_name(column: int, row: int) -> str:
    return f"{column}/{row // 1000}/{row}"


def embedded_files(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield each embedded file under its `member_name`, a few rows at a time."""
    with path.open("rb") as stream:
        table = ColumnarFile(stream)
        row = 0
        names = list(filter(table.embeds, table.names))
        for batch in table.batches(names, 4):
            for at in range(len(batch)):
                for name in names:
                    cell = batch[name][at].as_py()
                    if (data := cell.get("bytes") if isinstance(cell, dict) else cell) is not None:
                        yield member_name(table.names.index(name), row + at), data
            row += len(batch)
