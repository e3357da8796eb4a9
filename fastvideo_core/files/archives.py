"""Lists and unpacks archives: zip files, tar files, and parquet or Arrow tables with embedded files.

The members of an uncompressed tar are read in place. Every other archive is unpacked into the local cache.
"""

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
from contextlib import contextmanager, suppress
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

_PARQUET_MAGIC = b"PAR1"
_ARROW_FILE_MAGIC = b"ARROW1"
_ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"


@dataclass
class ArchiveMembers:
    files: dict[str, File] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)  # why each oversized member was not unpacked, by name


def is_archive(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def members(archive: File, cache: Cache) -> ArchiveMembers:
    """List an archive, unpacking it into the cache unless it can be read in place."""
    if archive.archive is None and archive.seekable and name_of(archive.url).lower().endswith(".tar"):
        spans = cache.get_or_compute(f"tar:{archive.fingerprint}", lambda: _tar_spans(archive))
        if spans:
            base = archive.offset or 0
            files = {name: replace(archive, offset=base + offset, size=size) for name, offset, size in spans}
            return ArchiveMembers(files)
    listing = json.loads((_unpack(archive, cache) / "members.json").read_bytes())
    files = {name: File(name, size, "", archive=archive) for name, size in listing["sizes"].items()}
    return ArchiveMembers(files, listing["refused"])


def unpacked_folder(archive: File, cache: Cache) -> Path:
    return _unpack(archive, cache) / "files"


def make_readable(file: File, cache: Cache) -> File:
    """Return the file in a form that `open_stream` accepts, after unpacking or downloading it if necessary."""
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
def _explain_damage(archive: File) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError) as error:
        raise RequestError(
            f"Cannot unpack {redact_url(archive.url)} ({str(error).splitlines()[0]}). If it is cut short, "
            "fetch it again; if it is encrypted or unusually compressed, unpack it yourself and give the folder."
        ) from None


@with_backoff
def _tar_spans(archive: File) -> list[tuple[str, int, int]]:
    """List the (name, offset, size) of each member of a tar. The list is empty if the tar is compressed."""
    with open_stream(archive) as stream, _explain_damage(archive):
        if stream.read(262)[257:] != b"ustar":  # an uncompressed tar has this magic string at byte 257
            return []
        stream.seek(0)
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            found = [(_safe_name(member.name), _resolve_hard_link(tar, member)) for member in tar]
            if tar.offset + tarfile.BLOCKSIZE > archive.size:
                raise EOFError("it has no end marker")
    return [(name, member.offset_data, member.size) for name, member in found if name and member]


def _resolve_hard_link(tar: tarfile.TarFile, member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Return the regular member that holds this member's bytes, or None. Symbolic links are never followed."""
    if member.islnk():
        member = next((other for other in tar.getmembers() if other.name == member.linkname), member)
    return member if member.isfile() else None


def _safe_name(name: str) -> str | None:
    """Normalise a member's path. Return None if the path leads out of the archive."""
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
    """Unpack an archive once, and return the cache folder that holds its `files` and its `members.json`."""

    def make(folder: Path) -> None:
        path = cached_copy(make_readable(archive, cache), cache)
        (folder / "files").mkdir(parents=True)
        sizes: dict[str, int] = {}
        refused = {}
        with _explain_damage(archive):
            for raw_name, size, packed_size, open_member in _iterate_members(path):
                name = _safe_name(raw_name)
                if not name:
                    continue
                if size > max(limits.MEMBER_GRACE_BYTES, limits.MAX_MEMBER_EXPANSION * packed_size):
                    refused[name] = f"It would expand from {packed_size:,} to {size:,} bytes"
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


def _iterate_members(path: Path) -> Iterator[tuple[str, int, int, Callable[[], IO[bytes] | None]]]:
    """Yield each regular file's name, size, upper bound of the compressed size, and a function that opens it."""
    with path.open("rb") as stream:
        magic = stream.read(6)
    if magic.startswith((_PARQUET_MAGIC, _ARROW_FILE_MAGIC, _ARROW_STREAM_MAGIC)):
        for name, data in _embedded_files(path):
            yield name, len(data), path.stat().st_size, partial(io.BytesIO, data)
    elif magic.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            for info in archive.infolist():
                if not info.filename.endswith(("/", "\\")):
                    yield _zip_name(info), info.file_size, info.compress_size, partial(archive.open, info)
    else:
        with tarfile.open(path) as tar:
            for member in tar:
                if content := _resolve_hard_link(tar, member):
                    yield member.name, content.size, path.stat().st_size, partial(tar.extractfile, content)


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Return a member's name. macOS and Info-ZIP write UTF-8 without saying so, which zipfile reads as cp437."""
    if not info.flag_bits & _ZIP_UTF8_FLAG:
        with suppress(UnicodeError):
            return info.filename.encode("cp437").decode("utf-8")
    return info.filename


class ColumnarFile:
    """An open parquet or Arrow table. pyarrow is imported on first use, so that `fvflow plan` starts quickly."""

    def __init__(self, stream: BinaryIO) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        magic = stream.read(6)
        stream.seek(0)
        self._is_parquet = magic.startswith(_PARQUET_MAGIC)
        if self._is_parquet:
            self._file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
        else:
            self._file = pa.ipc.open_file(stream) if magic == _ARROW_FILE_MAGIC else pa.ipc.open_stream(stream)
        self._schema = self._file.schema_arrow if self._is_parquet else self._file.schema
        self.names: list[str] = self._schema.names
        self.stated_rows: int = self._file.metadata.num_rows if self._is_parquet else 0  # Arrow states no count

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
        """Yield record batches of the named columns. A batch of a parquet file has at most `rows` rows."""
        if self._is_parquet:
            yield from self._file.iter_batches(rows, columns=names, use_threads=False)
            return
        count = getattr(self._file, "num_record_batches", None)  # an Arrow stream has no count
        for batch in self._file if count is None else map(self._file.get_batch, range(count)):
            yield batch.select(names)

    def batches_without_files(self, names: list[str], rows: int) -> Iterator[Any]:
        """Yield batches of the named columns. Of a column with embedded files, read only the paths, if it has any."""
        import pyarrow as pa

        plain = [name for name in names if not self.embeds(name)]
        structs = [name for name in names if name not in plain and pa.types.is_struct(self._schema.field(name).type)]
        with_paths = [name for name in structs if "path" in self._schema.field(name).type.names]
        path_columns = [f"{name}.path" if self._is_parquet else name for name in with_paths]
        for batch in self.batches(plain + path_columns, rows):
            paths = {name: batch[name].field("path") for name in with_paths}
            yield pa.RecordBatch.from_pydict({name: batch[name] for name in plain} | paths)


def member_name(column: int, row: int) -> str:
    """Return the path under which the file embedded in a table's cell is unpacked."""
    return f"{column}/{row // 1000}/{row}"


def _embedded_files(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield each embedded file under its `member_name`, a few rows at a time."""
    with path.open("rb") as stream:
        table = ColumnarFile(stream)
        first_row = 0
        names = list(filter(table.embeds, table.names))
        for batch in table.batches(names, rows=4):
            for index in range(len(batch)):
                for name in names:
                    cell = batch[name][index].as_py()
                    data = cell.get("bytes") if isinstance(cell, dict) else cell
                    if data is not None:
                        yield member_name(table.names.index(name), first_row + index), data
            first_row += len(batch)
