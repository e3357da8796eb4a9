"""Parses, joins and opens locations, which are absolute local paths or fsspec URLs.

It also removes credentials from URLs before they are logged or stored, and explains Windows paths given by mistake.
"""

import base64
import os
import posixpath
import re
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, unquote_to_bytes, urlsplit, urlunsplit

from fastvideo_core.errors import RequestError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

REQUESTS_IN_FLIGHT = 64

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")
# The `user:password@` of a URL. A bare `name@` matches only in HTTP URLs: in abfs://container@account it is no user.
_USER_PART = re.compile(
    r"(?:(?<=http://)|(?<=https://))[^/?#\s]*@"
    r"|(?<=://)[^/?#\s:]*+:[^/?#\s]*@"
    r"|(?<=://)[^/?#\s:\[]*+:(?!\d*(?:[/?#\s]|$))[^\s@]*+@",  # a password with a slash, but not a port number
    re.IGNORECASE,
)
_WEB_QUERY = re.compile(r"(https?://[^\s?#\"]*+)([?#][^\s\"]*+)?", re.IGNORECASE)
# In other URLs, or after a space, "?" may be part of a file's name. It counts as a query only if "=" follows.
_ANY_QUERY = re.compile(r"()(\?[^\s\"=?]*+=[^\s\"]*+)")
_ENDS_A_QUOTED_URL = "'),]>"
_UNQUOTED_IN_A_URL = "%/:?&=@+,;~!$'()*[]"

# A Windows drive letter. Anything may follow the colon, since a shell takes the backslashes out of D:\loras\cat.
# A file:// URL gives /D:/loras. The form a:2 does not match, since it is a dataset with its repeat count.
_DRIVE = re.compile(r"/?(?![a-z]:\d)(?P<letter>[A-Za-z]):")
_NETWORK_SHARE = re.compile(r"[\\/]{2}[^\\/]+")


def scheme(location: str) -> str:
    """Return the URL's protocol, or "" for a local path."""
    match = _SCHEME.match(location)
    return match[1].lower() if match else ""


def is_local(location: str) -> bool:
    return not scheme(location)


def is_http(location: str) -> bool:
    return scheme(location) in ("http", "https")


def is_within(location: str, folder: str) -> bool:
    """Say whether the location is the folder, or lies below it."""
    return f"{location}/".startswith(f"{folder}/")


def is_s3(location: str) -> bool:
    return scheme(location) in ("s3", "s3a")


def trim_location(location: str) -> str:
    """Remove the blanks and line ends that come with a pasted path, unless a file really has them."""
    return location if location == location.strip() or os.path.lexists(location) else location.strip()


def absolute(location: str) -> str:
    """Check a user's path or URL, and return the absolute form that is stored and passed to workers."""
    location = trim_location(location)
    if not location:
        raise RequestError("the path is empty. If it comes from a shell variable, check that the variable is set.")
    if scheme(location) == "file":
        location = path_of_file_url(location)
    if redact_url(location) != location:  # any query is refused, since no list of secrets' names would be complete
        raise RequestError(
            f"{redact_url(location)} was given with a query, a fragment or a user part. That may be a credential, and "
            "settings are recorded with the run. If the URL works without that part, leave it out. Otherwise download "
            "the file first, or put an object store's credentials in the environment."
        )
    if not is_local(location):
        return location.rstrip("/")
    path = os.path.expanduser(location)
    refuse_windows_path(path)
    return os.path.abspath(path)


def path_of_file_url(url: str) -> str:
    parts = urlsplit(url)
    is_drive = parts.netloc.endswith(":") or "\\" in parts.netloc  # as in file://D:/clips
    return unquote(parts.netloc + parts.path if is_drive else parts.path)


def redact_url(location: str) -> str:
    """Remove a URL's user part, query and fragment, which may hold credentials. A local path is unchanged."""
    if "://" not in location:
        return location
    if is_http(location):
        return re.split(r"[?#]", without_user_part(location), maxsplit=1)[0]
    return redact(location)


def redact(text: str) -> str:
    """Remove the user part, the query and the fragment of every URL in a text, such as an error's message."""
    if "://" not in text:
        return text
    text = _WEB_QUERY.sub(_without_query, without_user_part(text))
    return _ANY_QUERY.sub(_without_query, text)


def _without_query(match: re.Match[str]) -> str:
    query = match[2] or ""
    punctuation = query[len(query.rstrip(_ENDS_A_QUOTED_URL)) :]
    return match[1] + punctuation


def without_user_part(text: str) -> str:
    return _USER_PART.sub("", text) if "@" in text else text


def web_request(url: str) -> tuple[str, dict[str, str]]:
    """Return the percent-encoded URL to request, and an Authorization header in place of its user part.

    Existing percent-escapes are kept, since a signature covers the URL's exact spelling.
    """
    try:
        parts = urlsplit(url)
        _ = parts.port  # raises ValueError if an unescaped character in the password has cut the host short
        host = parts.netloc.rpartition("@")[2].encode("idna").decode()
    except ValueError:
        raise PermissionError(
            f"{redact_url(url)} is not a valid URL. In a password, write / as %2F, ? as %3F and # as %23."
        ) from None
    path = quote(parts.path, safe=_UNQUOTED_IN_A_URL)
    query = quote(parts.query, safe=_UNQUOTED_IN_A_URL)
    headers = {}
    if parts.username is not None:
        credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(credentials).decode()}"
    return urlunsplit((parts.scheme, host, path, query, "")), headers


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
    if is_http(location):
        url, headers = web_request(location)  # aiohttp drops Authorization when a redirect leaves the origin
        return fsspec.filesystem("http", use_listings_cache=False, encoded=True, headers=headers), url
    options = {}
    if is_s3(location):
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        client = {"max_pool_connections": REQUESTS_IN_FLIGHT, **configured}
        options = {"config_kwargs": client, "fixed_upload_size": True}  # Cloudflare R2 refuses parts of unequal size
    try:
        fs = fsspec.filesystem(scheme(location), use_listings_cache=False, **options)
    except (ImportError, ValueError) as error:
        raise RequestError(f"Cannot open {redact_url(location)}: {error}. Install fsspec's driver for it.") from None
    return fs, fs._strip_protocol(location)


def is_on_a_windows_drive(path: str) -> bool:
    """Say whether a path begins with a drive letter or a network share, and no local file has that name."""
    if not _DRIVE.match(path) and not _NETWORK_SHARE.match(path):
        return False
    first_part = re.match(r"/*[^/]*", path)
    return not (first_part and os.path.lexists(first_part[0]))


def refuse_windows_path(path: str) -> None:
    """Refuse a drive letter, a network share or backslashes, unless a file or folder really has that name."""
    with_slashes = path.replace("\\", "/")
    if is_on_a_windows_drive(path):
        remedy = "Mount the share, and give the path that it has on this machine."
        if drive := _DRIVE.match(with_slashes):
            in_wsl = f"/mnt/{drive['letter'].lower()}/{with_slashes[drive.end() :].lstrip('/')}"
            remedy = f"Give the path that it has on this machine. In WSL, that is {in_wsl}"
        raise RequestError(f"{path} is a Windows path. {remedy}")
    up_to_last_backslash = re.match(r".*\\[^/]*", path, re.DOTALL)
    if up_to_last_backslash and not os.path.lexists(up_to_last_backslash[0]):
        raise RequestError(f"{path} is a Windows path. Write it with forward slashes: {with_slashes}")
