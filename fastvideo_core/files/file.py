"""One version of one input file, and reading or downloading its bytes."""

import errno
import io
import os
import shutil
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

from fastvideo_core.files.backoff import redacted_copy, with_backoff
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import (
    filesystem,
    is_http,
    is_local,
    is_s3,
    name_of,
    redact,
    redact_url,
    without_user_part,
)
from fastvideo_core.keys import key_of

HEADER_BLOCK = 1 << 16
BULK_BLOCK = 1 << 24


@dataclass(frozen=True, slots=True)
class File:
    """Where an input file's bytes are, and which version of them a listing saw."""

    url: str  # a location; with `archive`, the member's name
    size: int  # -1 where a web server does not say
    stamp: str  # changes whenever the content does
    offset: int | None = None  # where the bytes start within `url`, for a member of an uncompressed tar
    archive: "File | None" = None  # the compressed archive that must be unpacked first
    seekable: bool = True  # False where a web server ignores ranges
    pictures: "tuple[File, ...]" = ()  # in order, if it is a folder of frames

    @property
    def place(self) -> Hashable:
        """Where it is, whichever listing saw it."""
        return (
            self.url
            if self.offset is None and not self.archive
            else (self.url, self.offset, self.archive and self.archive.place)
        )

    @property
    def fingerprint(self) -> str:
        """A key that is equal only for equal bytes. A password stays out of it, since a short one could be guessed."""
        url = without_user_part(self.url)
        return key_of(url, self.size, self.stamp, self.offset, self.archive and self.archive.fingerprint)


def local_file(path: str, status: os.stat_result) -> File:
    # The change time catches a replacement that keeps its size and modification time, as `cp -p` does.
    return File(path, status.st_size, f"{status.st_mtime_ns}:{status.st_ctime_ns}")


def folder_of_frames(url: str, pictures: Sequence[File]) -> File:
    stamp = key_of([picture.fingerprint for picture in pictures])
    return File(url, sum(picture.size for picture in pictures), stamp, pictures=tuple(pictures))


class _Span(io.RawIOBase):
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
        known = {"size": (file.offset or 0) + file.size} if is_http(file.url) or is_s3(file.url) else {}
        block = min(block, max(file.size, 1))
        stream = fs.open(path, "rb", block_size=block, cache_type="readahead", **known)
        if is_s3(file.url):  # or s3fs would ask for them all the same, before its first read
            cast(Any, stream).details = {"name": path, **known}
    return stream if file.offset is None else io.BufferedReader(_Span(stream, file.offset, file.size))


def read_in_bulk(stream: BinaryIO) -> None:
    """Make a remote stream's requests large, for a reader that turns out to need all of it."""
    inner = stream.raw.stream if isinstance(stream, io.BufferedReader) and isinstance(stream.raw, _Span) else stream
    if cache := getattr(inner, "cache", None):
        cache.blocksize = BULK_BLOCK


@contextmanager
def errors_redacted() -> Iterator[None]:
    """Replace an error that names a signed URL by one that does not, since its traceback may reach a log."""
    try:
        yield
    except Exception as error:
        is_the_hubs = type(error).__module__.startswith("huggingface_hub")  # which callers explain by its type
        if is_the_hubs or redact(str(error)) == str(error):
            raise
        raise redacted_copy(error) from None


@with_backoff
@errors_redacted()
def download(file: File, target: Path) -> None:
    target.write_bytes(b"")  # an earlier attempt may have left a part
    if file.size > (free := shutil.disk_usage(target.parent).free):
        needed = f"{redact_url(file.url)} has {file.size:,} bytes, and {free:,} are free"
        raise OSError(errno.ENOSPC, f"No space left in {target.parent}: {needed}")
    if file.offset is None:
        fs, path = filesystem(file.url)
        with target.open("wb") as output:
            if is_http(file.url):
                fs.get_file(path, output)
            else:
                with fs.open(path, "rb", block_size=BULK_BLOCK) as stream:
                    shutil.copyfileobj(stream, output, BULK_BLOCK)
    else:
        with open_stream(file, BULK_BLOCK) as stream, target.open("wb") as output:
            shutil.copyfileobj(stream, output, BULK_BLOCK)
    if file.size >= 0 and target.stat().st_size != file.size:
        raise OSError(f"received {target.stat().st_size} of the {file.size} bytes of {redact_url(file.url)}")


def cached_copy(file: File, cache: Cache) -> Path:
    """Return a local path with the file's bytes, downloaded once for each version of it."""
    if is_local(file.url) and file.offset is None:
        return Path(file.url)
    return cache.get_or_create(
        f"downloads/{file.fingerprint}{Path(name_of(file.url)).suffix[:9]}", lambda to: download(file, to)
    )
