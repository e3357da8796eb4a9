"""Defines `File`, which identifies one version of an input file, and opens or downloads such a file."""

import errno
import io
import os
import shutil
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

from fastvideo_core.files.backoff import errors_redacted, with_backoff
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import filesystem, is_http, is_local, is_s3, name_of, redact_url, without_user_part
from fastvideo_core.keys import key_of

HEADER_BLOCK = 1 << 16
BULK_BLOCK = 1 << 24


@dataclass(frozen=True, slots=True)
class File:
    """The location and version of an input file, as a listing reported them."""

    url: str  # a location; with `archive`, the member's name
    size: int  # -1 where a web server does not say
    stamp: str  # an ETag or timestamps, which change whenever the content does
    offset: int | None = None  # where the bytes start within `url`, for a member of an uncompressed tar
    archive: "File | None" = None  # the compressed archive that must be unpacked first
    seekable: bool = True  # False where a web server ignores ranges
    pictures: "tuple[File, ...]" = ()  # for an image sequence (a folder of frames read as one video), its images

    @property
    def place(self) -> Hashable:
        """A value that identifies the file's location, regardless of its version."""
        if self.offset is None and not self.archive:
            return self.url
        return self.url, self.offset, self.archive and self.archive.place

    @property
    def fingerprint(self) -> str:
        """A cache key of the location and version. It omits any password, since a short one could be guessed."""
        url = without_user_part(self.url)
        return key_of(url, self.size, self.stamp, self.offset, self.archive and self.archive.fingerprint)


def local_file(path: str, status: os.stat_result) -> File:
    # The stamp includes the change time, since `cp -p` can replace a file and keep its size and modification time.
    return File(path, status.st_size, f"{status.st_mtime_ns}:{status.st_ctime_ns}")


class _ByteRange(io.RawIOBase):
    """A read-only view of `size` bytes of a stream, starting at `offset`."""

    def __init__(self, stream: BinaryIO, offset: int, size: int) -> None:
        self.stream = stream
        self._offset = offset
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self.stream.seek(self._offset + self._position)
        data = self.stream.read(max(0, min(len(buffer), self._size - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self.stream.close()
        super().close()


def open_stream(file: File, block: int = HEADER_BLOCK) -> BinaryIO:
    """Open a seekable file that is not inside a compressed archive. Remote reads are ranged, `block` at a time."""
    stream: BinaryIO
    if is_local(file.url):
        stream = open(file.url, "rb")  # noqa: SIM115 - the caller closes it
    else:
        fs, path = filesystem(file.url)
        size_hint = {"size": (file.offset or 0) + file.size} if is_http(file.url) or is_s3(file.url) else {}
        block = min(block, max(file.size, 1))
        stream = fs.open(path, "rb", block_size=block, cache_type="readahead", **size_hint)
        if is_s3(file.url):  # otherwise s3fs requests the object's details before its first read
            cast(Any, stream).details = {"name": path, **size_hint}
    return stream if file.offset is None else io.BufferedReader(_ByteRange(stream, file.offset, file.size))


def read_in_bulk(stream: BinaryIO) -> None:
    """Switch a remote stream to large requests, for a reader that turns out to need the whole file."""
    if isinstance(stream, io.BufferedReader) and isinstance(stream.raw, _ByteRange):
        stream = stream.raw.stream
    if cache := getattr(stream, "cache", None):
        cache.blocksize = BULK_BLOCK


@with_backoff
@errors_redacted()
def download(file: File, target: Path) -> None:
    target.write_bytes(b"")  # free the space that a failed attempt has used
    free = shutil.disk_usage(target.parent).free
    if file.size > free:
        needed = f"{redact_url(file.url)} has {file.size:,} bytes, and {free:,} are free"
        raise OSError(errno.ENOSPC, f"No space left in {target.parent}: {needed}")
    fs, path = filesystem(file.url)
    is_whole = file.offset is None
    with target.open("wb") as output:
        if is_whole and is_http(file.url):
            fs.get_file(path, output)
        else:
            with fs.open(path, "rb", block_size=BULK_BLOCK) if is_whole else open_stream(file, BULK_BLOCK) as stream:
                shutil.copyfileobj(stream, output, BULK_BLOCK)
    if file.size >= 0 and target.stat().st_size != file.size:
        raise OSError(f"received {target.stat().st_size} of the {file.size} bytes of {redact_url(file.url)}")


def cached_copy(file: File, cache: Cache) -> Path:
    """Return a local path with the file's bytes. Each version of a remote file is downloaded only once."""
    if is_local(file.url) and file.offset is None:
        return Path(file.url)
    suffix = Path(name_of(file.url)).suffix[:9]
    return cache.get_or_create(f"downloads/{file.fingerprint}{suffix}", lambda target: download(file, target))
