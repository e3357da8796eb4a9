"""Which files a folder holds, on a disk or in a store, and whether that has changed since an earlier run."""

import hashlib
import os
import posixpath
import secrets
import unicodedata
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Any, Literal, TypeVar
from xml.etree import ElementTree

from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.archives import ArchiveMembers
from fastvideo_core.files.backoff import storage_errors, with_backoff
from fastvideo_core.files.fetch import map_small_requests
from fastvideo_core.files.file import File, errors_redacted, local_file
from fastvideo_core.files.locations import (
    filesystem,
    is_http,
    is_local,
    is_s3,
    join,
    redact_url,
)

Question = Literal["tree", "children", "stat", "exists"]

_MOST_ANSWERS = 10_000
_recording: list["ListingRecord"] = []

RECORDS_FOLDER = "_fvflow"
_CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir", "lost+found"})
_STAMP_FIELDS = ("ETag", "etag", "blob_id", "md5Hash", "LastModified", "last_modified", "mtime", "updated", "created")
_FEWEST_TO_LIST = 50
_LISTED_FOR_A_REQUEST = 20  # pages come one after another, and single requests side by side


@dataclass(eq=False)
class ListingRecord:
    """A digest of each answer. A listing of a folder around `output` leaves out what is in there."""

    output: str
    answers: dict[tuple[Question, str], str] = field(default_factory=dict)
    is_complete: bool = True

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record what any thread of this process asks within the block."""
        _recording.append(self)
        try:
            yield
        finally:
            _recording.remove(self)

    def record(self, question: Question, location: str, answer: str) -> None:
        if len(self.answers) >= _MOST_ANSWERS or self.answers.setdefault((question, location), answer) != answer:
            self.is_complete = False

    def includes(self, location: str, file: File) -> bool:
        inside = f"{self.output}/"
        return not file.url.startswith(inside) or f"{location}/".startswith(inside)


def _record_listing(question: Question, location: str, files: Iterable[tuple[str, File]]) -> Iterator[tuple[str, File]]:
    """Pass on a listing, and record it if it is read to its end. Its order does not matter."""
    sums = dict.fromkeys(_recording, 0)
    for name, file in files:
        for observations in sums:
            if observations.includes(location, file):
                line = f"{name}\0{file.size}\0{file.stamp}".encode(errors="surrogatepass")
                sums[observations] += int.from_bytes(hashlib.blake2b(line, digest_size=16).digest())
        yield name, file
    for observations, total in sums.items():
        observations.record(question, location, f"{total:x}")


def exists(path: str) -> bool:
    """Say whether there is a local file or folder, by a path that may be relative to the working directory."""
    is_there = os.path.exists(path)
    for observations in _recording:
        observations.record("exists", path, os.path.abspath(path) if is_there else "")
    return is_there


def is_clutter(path: str) -> bool:
    """Say whether a path is hidden, or is what an operating system leaves beside a user's own files."""
    return any(part.startswith(".") or part.lower() in _CLUTTER for part in path.split("/"))


def tree(location: str) -> Iterator[tuple[str, File]]:
    """Yield every file below a folder, with its relative path."""
    found = _walk_local(location, "", frozenset()) if is_local(location) else _list_remote(location, recursive=True)
    return _record_listing("tree", location, found)


def children(location: str) -> Iterator[tuple[str, File]]:
    """Yield the files that lie directly in a folder, clutter included."""
    found = _list_local(location) if is_local(location) else _list_remote(location, recursive=False)
    return _record_listing("children", location, found)


def tree_if_cheaper(requests: int, location: str) -> dict[str, File] | None:
    """List a store's folder if that is allowed, and cheaper than so many single requests."""
    if requests < _FEWEST_TO_LIST or is_local(location) or is_http(location):
        return None
    most = max(1000, requests * _LISTED_FOR_A_REQUEST)
    try:
        files = dict(islice(tree(location), most))
    except storage_errors():
        return None
    return files if len(files) < most else None


def listings_unchanged(earlier: ListingRecord) -> bool:
    """Ask everything again, holding no more than a page of any listing."""
    now = ListingRecord(earlier.output)
    with now.recording():
        map_small_requests(lambda asked: _ask(*asked), list(earlier.answers))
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
    if real in above or not os.path.isdir(path) or (prefix and os.path.isdir(os.path.join(path, RECORDS_FOLDER))):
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


def listed_file(url: str, info: Mapping[str, Any]) -> File:
    stamp = next((info[field] for field in _STAMP_FIELDS if info.get(field)), None)
    return File(url, info["size"], str(stamp or _unknown_stamp()))


def stat(location: str) -> File | None:
    """Return the file at `location`; None if there is nothing, or a folder."""
    file = _stat(location)
    return dict(_record_listing("stat", location, [("", file)] if file else [])).get("")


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


@errors_redacted()
def _stat_http(url: str) -> File | None:
    """Ask with a one-byte GET, since HEAD does not tell whether ranges work and signed URLs refuse it."""
    from fsspec.asyn import sync  # only on demand, to start quickly

    fs, encoded_url = filesystem(url)

    async def first_byte() -> Any:
        session = await fs.set_session()
        headers = fs.kwargs["headers"] | {"Range": "bytes=0-0", "Accept-Encoding": "identity"}
        async with session.get(fs.encode_url(encoded_url), headers=headers, timeout=60) as response:
            return response

    response = sync(fs.loop, first_byte)
    if response.status in (404, 410):
        return None
    if response.status in (401, 403):
        raise PermissionError(f"{redact_url(url)} answered {response.status} {response.reason}")
    if response.status == 416:  # no first byte
        return File(url, 0, "empty")
    response.raise_for_status()
    headers = response.headers
    seekable = response.status == 206
    size = headers.get("Content-Range", "").rpartition("/")[2] if seekable else headers.get("Content-Length", "")
    stamp = headers.get("ETag") or headers.get("Last-Modified") or _unknown_stamp()
    return File(url, int(size) if size.isdigit() else -1, stamp, seekable=seekable and size.isdigit())


def _unknown_stamp() -> str:
    """Make up a stamp for a file without one. Nothing remembered about it can be trusted, so it must look new."""
    return secrets.token_hex(8)


def s3_objects(location: str, *, recursive: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object's name below the location, and what fsspec would say of it."""
    fs, path = filesystem(location)
    bucket, _, key = path.partition("/")
    prefix = f"{key.rstrip('/')}/" if key else ""
    request = {"Bucket": bucket, "Prefix": prefix} | ({} if recursive else {"Delimiter": "/"})
    fs.s3.meta.events.register("before-parse.s3.ListObjectsV2", _take_objects, unique_id="fvflow-listing")
    while True:
        page = with_backoff(fs.call_s3)("list_objects_v2", **request)
        for each in page.get("Contents", ()):
            yield each["Key"][len(prefix) :], each | {"size": each["Size"]}
        if not page.get("IsTruncated"):
            return
        request["ContinuationToken"] = page["NextContinuationToken"]


def _take_objects(response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any) -> None:
    """Read the objects out of a page, and leave the rest of it, or any that is not in order, to botocore."""
    with suppress(ElementTree.ParseError, KeyError, TypeError, ValueError):
        page = ElementTree.fromstring(response_dict["body"])
        objects = [_object(each) for each in page if each.tag.endswith("Contents")]
        if objects:
            page[:] = [each for each in page if not each.tag.endswith("Contents")]
            response_dict["body"] = ElementTree.tostring(page)
            customized_response_dict["Contents"] = objects


def _object(element: ElementTree.Element) -> dict[str, Any]:
    cells = {each.tag.rpartition("}")[2]: each.text or "" for each in element}
    return cells | {"Size": int(cells["Size"]), "LastModified": datetime.fromisoformat(cells["LastModified"])}


Value = TypeVar("Value")


def case_folded(name: str) -> str:
    """Spell a name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()


@dataclass(frozen=True)
class Folder:
    """A tree of input files, which is listed once and only when needed."""

    location: str  # with `members`, the path within the archive
    members: ArchiveMembers | None = field(default=None, repr=False)
    _listed: dict[str, dict[str, File]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def below(self, relative: str) -> "Folder":
        return replace(self, location=join(self.location, relative)) if relative not in ("", ".") else self

    @cached_property
    def files(self) -> dict[str, File]:
        """Every file in the tree, by relative path and in order, without clutter and datasets that we wrote."""
        found = dict(self._walk())
        ours = tuple(
            {name.partition(f"/{RECORDS_FOLDER}/")[0] + "/" for name in found if f"/{RECORDS_FOLDER}/" in name}
        )
        return {name: found[name] for name in sorted(found) if not is_clutter(name) and not name.startswith(ours)}

    @property
    def refused(self) -> dict[str, str]:
        return dict(self._within(self.members.refused)) if self.members else {}

    def find(self, paths: Iterable[str]) -> dict[str, tuple[str, File]]:
        """Map each relative path that exists to its real spelling and its file.

        A path that differs from just one file, and only in case or Unicode form, finds that file.
        """
        wanted = list(dict.fromkeys(paths))
        if is_http(self.location):
            files = map_small_requests(lambda path: stat(join(self.location, path)), wanted)
            return {path: (path, file) for path, file in zip(wanted, files, strict=True) if file}
        parents = list({posixpath.dirname(path) for path in wanted})
        self._list_together([parent for parent in parents if not parent.startswith("..")])
        listed = {
            posixpath.join(parent, name): file
            for parent, children in zip(parents, map_small_requests(self.children, parents), strict=True)
            for name, file in children.items()
        }
        found = {path: (path, listed[path]) for path in wanted if path in listed}
        if len(found) < len(wanted):
            candidates = defaultdict(list)
            # The whole tree is walked only if a folder's own name may be the misspelt part.
            unlisted = set(parents) - {posixpath.dirname(name) for name in listed}
            for name, file in ((self.files if unlisted else {}) | listed).items():
                candidates[case_folded(name)].append((name, file))
            found |= {
                path: match[0]
                for path in wanted
                if path not in found and len(match := candidates[case_folded(path)]) == 1
            }
        return found

    def children(self, relative: str) -> dict[str, File]:
        """List the files that lie directly in a subfolder, clutter included."""
        if relative not in self._listed:
            self._listed[relative] = self._children(relative)
        return self._listed[relative]

    def seen(self) -> Iterator[tuple[str, File]]:
        """Yield the files of the subfolders that have been listed so far."""
        for parent, children in self._listed.items():
            yield from ((posixpath.join(parent, name), file) for name, file in children.items())

    def _list_together(self, parents: list[str]) -> None:
        """Spare a store a request for each of many subfolders."""
        unlisted: dict[str, dict[str, File]] = {parent: {} for parent in parents if parent not in self._listed}
        if not self.members and (files := tree_if_cheaper(len(unlisted), self.location)):
            for name, file in files.items():
                unlisted.get(posixpath.dirname(name), {})[posixpath.basename(name)] = file
            self._listed.update(unlisted)

    def _within(self, by_name: dict[str, Value]) -> Iterator[tuple[str, Value]]:
        prefix = "" if self.location in ("", ".") else self.location + "/"
        return ((name[len(prefix) :], value) for name, value in by_name.items() if name.startswith(prefix))

    def _walk(self) -> Iterable[tuple[str, File]]:
        if self.members:
            return self._within(self.members.files)
        if is_http(self.location):
            raise RequestError(
                f"Nothing to read at {redact_url(self.location)}, and a web server cannot be listed. "
                "Give the URL of a table, a text file or an archive."
            )
        return tree(self.location)

    @cached_property
    def _members_by_parent(self) -> dict[str, dict[str, File]]:
        assert self.members
        by_parent: dict[str, dict[str, File]] = defaultdict(dict)
        for name, file in self.members.files.items():
            by_parent[posixpath.dirname(name) or "."][posixpath.basename(name)] = file
        return by_parent

    def _children(self, relative: str) -> dict[str, File]:
        location = join(self.location, relative)
        return self._members_by_parent.get(location, {}) if self.members else dict(children(location))
