"""One version of one input file, as a listing saw it."""

import os
import secrets
import urllib.error
import urllib.request
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from fastvideo_core.files.backoff import with_backoff
from fastvideo_core.files.locations import filesystem, is_http, is_local, redact_url, web_request, without_user_part
from fastvideo_core.files.observations import observed
from fastvideo_core.keys import key_of

_STAMP_FIELDS = ("ETag", "etag", "blob_id", "md5Hash", "LastModified", "last_modified", "mtime", "updated", "created")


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


def listed_file(url: str, info: Mapping[str, Any]) -> File:
    stamp = next((info[field] for field in _STAMP_FIELDS if info.get(field)), None)
    return File(url, info["size"], str(stamp or _unknown_stamp()))


def stat(location: str) -> File | None:
    """Return the file at `location`; None if there is nothing, or a folder."""
    file = _stat(location)
    return dict(observed("stat", location, [("", file)] if file else [])).get("")


@with_backoff
def _stat(location: str) -> File | None:
    if is_local(location):
        return local_file(location, os.stat(location)) if os.path.isfile(location) else None
    if is_http(location):
        return _stat_http(location)
    fs, path = filesystem(location)
    try:
        info = fs.info(path)
    except FileNotFoundError:
        return None
    return listed_file(location, info) if info["type"] == "file" else None


class _HeadersForOneOrigin(urllib.request.BaseHandler):
    """Adds headers to the requests for one scheme, host and port, so that no redirect takes them to another."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self._origin = urlsplit(url)[:2]
        self._headers = headers

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if urlsplit(request.full_url)[:2] == self._origin:
            for name, value in self._headers.items():
                request.add_unredirected_header(name, value)
        return request

    https_request = http_request


def _stat_http(url: str) -> File | None:
    """Ask with a one-byte GET, since HEAD does not tell whether ranges work and signed URLs refuse it."""
    encoded_url, credentials = web_request(url)
    request = urllib.request.Request(encoded_url, headers={"Range": "bytes=0-0"})
    send: Callable[..., Any] = urllib.request.urlopen
    if credentials:
        send = urllib.request.build_opener(_HeadersForOneOrigin(encoded_url, credentials)).open
    try:
        with send(request, timeout=60) as response:
            headers, seekable = response.headers, response.status == 206
    except urllib.error.HTTPError as error:
        error.close()
        if error.code in (404, 410):
            return None
        if error.code in (401, 403):
            raise PermissionError(f"{redact_url(url)} answered {error.code} {error.reason}") from None
        if error.code == 416:  # no first byte
            return File(url, 0, "empty")
        raise
    size = headers.get("Content-Range", "").rpartition("/")[2] if seekable else headers.get("Content-Length", "")
    stamp = headers.get("ETag") or headers.get("Last-Modified") or _unknown_stamp()
    return File(url, int(size) if size.isdigit() else -1, stamp, seekable=seekable and size.isdigit())


def _unknown_stamp() -> str:
    """Make up a stamp for a file without one. Nothing remembered about it can be trusted, so it must look new."""
    return secrets.token_hex(8)
