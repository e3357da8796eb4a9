"""Turns the paths that a table or list names into entries."""

import posixpath
import re

from fastvideo_core.files.backoff import describe, is_storage_error
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.file import File, stat
from fastvideo_core.files.folder import Folder
from fastvideo_core.files.locations import absolute, is_local, redact, scheme
from fastvideo_core.files.rejections import Failure, Reason, Rejection
from fastvideo_core.files.text import storable
from fastvideo_core.sources.entry import Entry

Listed = list[tuple[str, tuple[str, ...]]]  # paths, each with its captions

_DRIVE = re.compile(r"[A-Za-z]:/")


def archive_limit(why: str) -> Rejection:
    return Rejection(Reason.ARCHIVE_LIMIT, f"{why}, past the limit. Unpack the archive yourself if that is right.")


def listed_entries(folder: Folder, listed: Listed) -> list[Entry]:
    """Make one entry for each (path, captions). A path is relative to `folder`, absolute, or a URL."""
    paths = [_tidy(path, folder) for path, _ in listed]
    elsewhere = list({path for path in paths if scheme(path) or path.startswith("/")})
    answers = dict(zip(elsewhere, concurrently(_stat_or_failure, elsewhere), strict=True))
    found = {path: (redact(path), file) for path, file in answers.items() if isinstance(file, File)}
    found |= folder.find(path for path in paths if path and not scheme(path) and not path.startswith("/"))
    refused = folder.refused
    entries = []
    for path, (_, captions) in zip(paths, listed, strict=True):
        if path in found:
            name, file = found[path]
            entries.append(Entry(storable(name), captions, file))
        else:
            problem = archive_limit(refused[path]) if path in refused else _missing(path)
            answer = answers.get(path)
            entries.append(
                Entry(storable(redact(path)), captions, None, answer if isinstance(answer, Failure) else problem)
            )
    return entries


def within(folder: str, listed: Listed) -> Listed:
    """Put `folder` in front of each relative path."""
    return [(path if not is_local(path) or not path else posixpath.join(folder, path), each) for path, each in listed]


def _stat_or_failure(location: str) -> File | Failure | None:
    """Look up one file. In a table of URLs, a server that refuses or is down costs only its own rows."""
    try:
        return stat(location)
    except Exception as error:
        if not is_storage_error(error):
            raise
        return Failure(describe(error))


def _tidy(path: str, folder: Folder) -> str:
    """Spell a path with forward slashes, and relative to `folder` if possible, so that ids survive a move."""
    path = path.strip()
    if len(path) > 1 and path[0] == path[-1] == '"':  # as Explorer's "Copy as path" gives it
        path = path[1:-1]
    if scheme(path) == "file":
        path = absolute(path)
    if scheme(path):
        return path.removeprefix(folder.location + "/") if "?" not in path and "%" not in path else path
    path = posixpath.normpath(path.replace("\\", "/")) if path else ""
    if path.startswith("/") and folder.members is None and is_local(folder.location):
        return posixpath.relpath(path, folder.location)
    return path


def _missing(path: str) -> Rejection:
    if not path:
        return Rejection(Reason.MISSING, "The row names no file. Fill in its path or remove the row.")
    remedy = "Paths from a Windows drive must be made relative." if _DRIVE.match(path) else "Check --media-root."
    return Rejection(Reason.MISSING, f"The file is listed but is not there. {remedy}")
