"""Reads and writes the files below an output folder, on a disk or in an object store.

Writes are atomic: a reader never sees part of a file.
"""

import errno
import fcntl
import functools
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import with_backoff
from fastvideo_core.files.listing import is_clutter
from fastvideo_core.files.locations import filesystem, is_local, is_s3
from fastvideo_core.keys import key_of
from fastvideo_core.process.identity import this_process
from fastvideo_core.process.scratch import ScratchFolder

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)

# A file that is still being written. Its name tells which machine and process is writing it.
PARTIAL_NAME = re.compile(r"\.(?:(?P<machine>[0-9a-f]{8})-(?P<pid>\d{1,9})-)?[0-9a-f]{16}\.partial")
_ABANDONED_AFTER_SECONDS = 24 * 3600  # for a writer on another machine, whose process cannot be checked

_FICLONE = 0x40049409  # Linux's request for a reflink


class Storage:
    """The files below one root, by relative name. Every operation is idempotent, and retries storage errors."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.local = is_local(root)
        self._fs, self._base = filesystem(root)
        self._cleaned_folders: set[Path] = set()

    def _path(self, name: str) -> str:
        return f"{self._base.rstrip('/')}/{name}" if name else self._base

    @with_backoff
    def read(self, name: str) -> bytes:
        options = {"max_concurrency": 1} if is_s3(self.root) else {}  # otherwise s3fs first requests the size
        data: bytes = self._fs.cat_file(self._path(name), **options)
        return data

    @with_backoff
    def open(self, name: str) -> BinaryIO:
        stream: BinaryIO = self._fs.open(self._path(name), "rb", cache_type="none")
        return stream

    @with_backoff
    def size(self, name: str) -> int | None:
        """Return the file's size in bytes, or None if it does not exist."""
        try:
            size: int = self._fs.info(self._path(name))["size"]
        except (FileNotFoundError, NotADirectoryError):
            return None
        return size

    @with_backoff
    def age(self, name: str) -> float:
        """Return the seconds since the file was written."""
        written: float = self._fs.modified(self._path(name)).timestamp()
        return time.time() - written

    @with_backoff
    def sizes(self, folder: str) -> dict[str, int]:
        """Return the size of every file below the folder, by its name within it."""
        prefix = self._path(folder).rstrip("/") + "/"
        found = self._fs.find(self._path(folder), detail=True)
        inside = (path for path in found if path.startswith(prefix) and not path.endswith("/"))
        return {path[len(prefix) :]: found[path]["size"] for path in inside}

    @with_backoff
    def children(self, folder: str = "") -> list[str]:
        prefix = self._path(folder).rstrip("/") + "/"
        try:
            paths = self._fs.ls(self._path(folder), detail=False)
        except (FileNotFoundError, NotADirectoryError) as error:
            if not self.local and "bucket does not exist" in str(error):  # s3fs gives no other sign of it
                raise RequestError(f"The bucket of {self.root} does not exist. Create it, or check its name.") from None
            return []
        names = (path[len(prefix) :].strip("/") for path in paths if path.startswith(prefix))
        return sorted(filter(None, names))

    @with_backoff
    def newest_first(self) -> list[str]:
        """Name the files that lie directly in the root, from the one that was written last."""
        files = [info for info in self._fs.ls(self._path(""), detail=True) if info["type"] == "file"]
        files.sort(key=lambda info: info.get("LastModified") or info.get("mtime") or 0, reverse=True)
        return [info["name"].rpartition("/")[2] for info in files]

    def check_is_ours(self, command: str, is_ours: Callable[[list[str]], bool], flag: str = "--output-dir") -> None:
        """Refuse a root that is a file, or a folder with files that `is_ours` does not recognise by their names."""
        if self.local and os.path.isfile(self.root):
            raise RequestError(f"{self.root} is a file. Choose a new or empty folder as {flag}.")
        names = [name for name in self.children() if not is_clutter(name)]
        if names and not is_ours(names):
            raise RequestError(
                f"{self.root} holds files that {command} did not write ({', '.join(names[:3])}), and they are never "
                f"overwritten. Choose a new or empty {flag}."
            )

    @with_backoff
    def write(self, name: str, data: bytes) -> None:
        if self.local:
            with self.writing(name) as path:
                path.write_bytes(data)
        else:
            self._fs.pipe_file(self._path(name), data)

    @with_backoff
    def create(self, name: str, data: bytes) -> bool:
        """Create a file unless it exists, and say whether this call created it.

        `data` must be unique and not empty: after an error, the file is compared with it to tell who wrote the file.
        """
        try:
            if self.local:
                self._create_locally(name, data)
            else:
                self._fs.pipe_file(self._path(name), data, mode="create")
        except OSError:
            # Stores report an existing file with different errors, and a write whose reply was lost may have succeeded.
            with suppress(FileNotFoundError):
                return self.read(name) == data
            raise
        return True

    def check_conditional_writes(self, name: str) -> None:
        """Refuse a store on which `create` is not exclusive. The test creates the unused file `name` twice."""
        if self.local:
            return
        try:
            self.create(name, b"first")
            flaw = "ignores" if self.create(name, b"second") else None
        except OSError as error:
            if error.errno != errno.ENOSYS:  # how s3fs reports 501
                raise
            flaw = "does not implement"
        self.delete(name)
        if flaw:
            raise RequestError(
                f"The store of {self.root} {flaw} conditional writes (If-None-Match), so two runs could overwrite "
                "each other's work. Upgrade the store, or write to a disk and copy the result there."
            )

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a local path to fill. It is published as `name` if the block ends without an error."""
        if self.local:
            with self._partial_file(name) as path:
                yield path
                _sync(path)
                path.rename(self._path(name))
                _sync(path.parent)
        else:
            with ScratchFolder() as scratch:
                path = scratch / "upload"
                path.touch()
                yield path
                self.upload(path, name)

    @with_backoff
    def upload(self, source: Path, name: str) -> None:
        if self.local:
            with self.writing(name) as path:
                shutil.copyfile(source, path)
        else:
            self._fs.put_file(str(source), self._path(name))

    @with_backoff
    def move(self, source: str, target: str) -> None:
        """Move a file. An object store copies and then deletes, so the file is always at one of the two names."""
        if self.local:
            os.makedirs(os.path.dirname(self._path(target)), exist_ok=True)
            os.replace(self._path(source), self._path(target))
        else:
            self._fs.cp_file(self._path(source), self._path(target))
            self.delete(source)

    @with_backoff
    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def remove_abandoned_partials(self, folder: str) -> None:
        """Remove the partial files of killed writers below a folder. Writing to a folder also cleans that folder."""
        if self.local:
            for subfolder, _, _ in os.walk(self._path(folder)):
                _remove_partials_in(Path(subfolder))

    @contextmanager
    def _partial_file(self, name: str) -> Iterator[Path]:
        """Yield a temporary path in the same folder as `name`, and remove whatever is left there afterwards."""
        target = Path(self._path(name))
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.parent not in self._cleaned_folders:
            self._cleaned_folders.add(target.parent)
            _remove_partials_in(target.parent)
        path = target.with_name(f".{_this_machine()}-{os.getpid()}-{secrets.token_hex(8)}.partial")
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def _create_locally(self, name: str, data: bytes) -> None:
        with self._partial_file(name) as path:
            path.write_bytes(data)
            _sync(path)
            try:
                os.link(path, self._path(name))
            except OSError as error:
                if error.errno not in _NO_HARD_LINKS:
                    raise
                with open(self._path(name), "xb") as stream:
                    stream.write(data)
            _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network filesystems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _remove_partials_in(folder: Path) -> None:
    """Remove the partial files whose writer has ended, or that are more than a day old."""
    with suppress(OSError):
        for match in filter(None, map(PARTIAL_NAME.fullmatch, os.listdir(folder))):
            path = folder / match[0]
            with suppress(OSError):  # the writer has just renamed the file, or it is another user's
                writer_has_ended = match["machine"] == _this_machine() and not psutil.pid_exists(int(match["pid"]))
                if writer_has_ended or time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    path.unlink()


@functools.cache
def _this_machine() -> str:
    process = this_process()
    return key_of(process["host"], process["pid_space"])[:8]


def nearest_existing(path: str) -> Path:
    """Return a local path, or the nearest folder above it that exists."""
    return next(place for place in (Path(path), *Path(path).parents) if place.exists())


def free_disk_bytes(location: str) -> int | None:
    """Return the free space on the disk that has or will have a location, or None for an object store."""
    return shutil.disk_usage(nearest_existing(location)).free if is_local(location) else None


def reflink(source: Path, target: Path) -> bool:
    """Try to make a copy that takes no room until it is changed, as Btrfs and XFS can."""
    with source.open("rb") as original, target.open("wb") as copy:
        try:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
        except OSError:
            return False
    return True


def copy_file(source: Path, target: Path) -> None:
    if not reflink(source, target):
        shutil.copyfile(source, target)
