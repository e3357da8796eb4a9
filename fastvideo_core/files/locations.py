"""A location is an absolute local path or an fsspec URL."""

import os
import posixpath
import re
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

from fastvideo_core.errors import RequestError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

REQUESTS_IN_FLIGHT = 64

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")
_USER_INFO = re.compile(r"(?<=://)[^/\s@]*:[^/\s@]*@|(?<=http://)[^/\s@]+@|(?<=https://)[^/\s@]+@")
_QUERY = re.compile(r"(https?://[^\s?'\"]+)\?[^\s'\"]*")
_SECRET_PARAMETER = re.compile(r"[?&][^=&]*(token|signature|sig|key|secret|password|credential)=", re.IGNORECASE)


def scheme(location: str) -> str:
    """Return the URL's protocol, or "" for a local path."""
    match = _SCHEME.match(location)
    return match[1].lower() if match else ""


def is_local(location: str) -> bool:
    return not scheme(location)


def is_http(location: str) -> bool:
    return scheme(location) in ("http", "https")


def is_s3(location: str) -> bool:
    return scheme(location) in ("s3", "s3a")


def trimmed(location: str) -> str:
    """Remove the blanks and line ends that come with a pasted path, unless a file really has them."""
    return location if location == location.strip() or os.path.lexists(location) else location.strip()


def absolute(location: str) -> str:
    """Return the form in which a user's location is stored and passed to workers."""
    if not (location := trimmed(location)):
        raise RequestError("the path is empty. If it comes from a shell variable, check that the variable is set.")
    if scheme(location) == "file":
        location = unquote(urlsplit(location).path)
    if is_local(location):
        return os.path.abspath(os.path.expanduser(location))
    if _USER_INFO.search(location) or _SECRET_PARAMETER.search(location):
        raise RequestError(
            f"{redact(location)} was given with a credential in it, which would be recorded with the run. "
            "Put credentials in the environment, or download the file first."
        )
    return location.rstrip("/")


def redact(text: str, *, only_secrets: bool = False) -> str:
    """Remove the passwords and query strings of any URLs in `text`; with `only_secrets`, the queries that hold one."""
    if "://" not in text:
        return text
    return _QUERY.sub(
        lambda url: url[0] if only_secrets and not _SECRET_PARAMETER.search(url[0]) else url[1],
        _USER_INFO.sub("", text),
    )


def join(location: str, *names: str) -> str:
    """Append a relative path. Its `..` parts are resolved here, as object stores take them literally."""
    relative = "/".join(names)
    prefix = location[: len(scheme(location)) + 3] if scheme(location) else ""
    relative = quote(relative) if is_http(location) else relative
    return prefix + posixpath.normpath(posixpath.join(location[len(prefix) :], relative))


def parent(location: str) -> str:
    return posixpath.dirname(location.split("?")[0] if is_http(location) else location)


def name_of(location: str) -> str:
    return posixpath.basename(unquote(urlsplit(location).path) if is_http(location) else location)


def filesystem(location: str) -> tuple["AbstractFileSystem", str]:
    """Return the filesystem and the path within it. Listings are never cached: other processes write there too."""
    import fsspec.config  # only on demand, to start quickly

    if is_local(location):
        return fsspec.filesystem("file"), location
    options = {}
    if is_s3(location):
        client = {
            "max_pool_connections": REQUESTS_IN_FLIGHT,
            **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
        }
        options = {"config_kwargs": client, "fixed_upload_size": True}  # Cloudflare R2 refuses parts of unequal size
    try:
        fs = fsspec.filesystem(scheme(location), use_listings_cache=False, **options)
    except (ImportError, ValueError) as error:
        raise RequestError(f"Cannot open {redact(location)}: {error}. Install fsspec's driver for it.") from None
    return fs, fs._strip_protocol(location)
