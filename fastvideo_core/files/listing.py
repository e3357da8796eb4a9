"""Which files a folder holds, on a disk or in a store."""

import os
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.backoff import is_storage_error, with_backoff
from fastvideo_core.files.fetch import many_at_once
from fastvideo_core.files.file import File, listed_file, local_file, stat
from fastvideo_core.files.locations import filesystem, is_http, is_local, is_s3
from fastvideo_core.files.observations import Observations, Question, exists, observed
from fastvideo_core.files.s3_listing import s3_objects

OWN_FOLDER = "_fvflow"
_CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir", "lost+found"})
_FEWEST_TO_LIST = 50
_LISTED_FOR_A_REQUEST = 20  # pages come one after another, and single requests side by side


def is_clutter(path: str) -> bool:
    """Say whether a path is hidden, or is what an operating system leaves beside a user's own files."""
    return any(part.startswith(".") or part.lower() in _CLUTTER for part in path.split("/"))


def tree(location: str) -> Iterator[tuple[str, File]]:
    """Yield every file below a folder, with its relative path."""
    found = _walk_local(location, "", frozenset()) if is_local(location) else _list_remote(location, recursive=True)
    return observed("tree", location, found)


def children(location: str) -> Iterator[tuple[str, File]]:
    """Yield the files that lie directly in a folder, clutter included."""
    found = _list_local(location) if is_local(location) else _list_remote(location, recursive=False)
    return observed("children", location, found)


def tree_instead_of(requests: int, location: str) -> dict[str, File] | None:
    """List a store's folder if that is allowed, and cheaper than so many single requests."""
    if requests < _FEWEST_TO_LIST or is_local(location) or is_http(location):
        return None
    most = max(1000, requests * _LISTED_FOR_A_REQUEST)
    try:
        files = dict(islice(tree(location), most))
    except Exception as error:
        if not is_storage_error(error):
            raise
        return None
    return files if len(files) < most else None


def still_hold(earlier: Observations) -> bool:
    """Ask everything again, holding no more than a page of any listing."""
    now = Observations(earlier.output)
    with now.recording():
        many_at_once(lambda asked: _ask(*asked), list(earlier.answers))
    return earlier.answers.items() <= now.answers.items()


def _ask(question: Question, location: str) -> None:
    if question in ("stat", "exists"):
        (stat if question == "stat" else exists)(location)
    else:
        deque((tree if question == "tree" else children)(location), maxlen=0)


def _list_local(location: str) -> Iterator[tuple[str, File]]:
    if os.path.isdir(location):
        with os.scandir(location) as entries:
            yield from ((entry.name, local_file(entry.path, entry.stat())) for entry in entries if entry.is_file())


def _walk_local(path: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, File]]:
    """Follows links to folders, except back into one of its own parents. A dangling link has size -1."""
    real = os.path.realpath(path)
    if real in above or not os.path.isdir(path) or (prefix and os.path.isdir(os.path.join(path, OWN_FOLDER))):
        return
    if len(above) > limits.MAX_FOLDER_NESTING:
        raise RequestError(f"{path} is nested past the limit of {limits.MAX_FOLDER_NESTING} folders. Move it up.")
    with os.scandir(path) as scan:
        entries = [entry for entry in scan if not is_clutter(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk_local(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif entry.is_file():
            yield prefix + entry.name, local_file(entry.path, entry.stat())
        elif entry.is_symlink():
            yield prefix + entry.name, File(entry.path, -1, "dangling")


def _list_remote(location: str, *, recursive: bool) -> Iterator[tuple[str, File]]:
    try:
        for name, info in (s3_objects if is_s3(location) else _other_objects)(location, recursive=recursive):
            if name and not name.endswith("/"):
                yield name, listed_file(f"{location}/{name}", info)
    except FileNotFoundError:
        return


@with_backoff
def _other_objects(location: str, *, recursive: bool) -> Iterator[tuple[str, Mapping[str, Any]]]:
    fs, path = filesystem(location)
    infos = list(fs.find(path, detail=True).values()) if recursive else fs.ls(path, detail=True)
    prefix = path.rstrip("/") + "/"
    files = (info for info in infos if info["type"] == "file" and info["name"].startswith(prefix))
    return ((info["name"].removeprefix(prefix), info) for info in files)
