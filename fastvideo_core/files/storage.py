"""Writing under one root, on a disk or in an object store, so that no reader ever sees part of a file."""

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

_PARTIAL_NAME = re.compile(r"\.(?:(?P<machine>[0-9a-f]{8})-(?P<pid>\d{1,9})-)?[0-9a-f]{16}\.partial")
_ABANDONED_AFTER_SECONDS = 24 * 3600  # for a writer on another machine, which cannot be asked

_FICLONE = 0x40049409  # Linux's request for a reflink


class Storage:
    """The files below one root, by relative name. Every operation can be repeated, and backs off on storage errors."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.local = is_local(root)
        self._fs, self._base = filesystem(root)
        self._swept_folders: set[Path] = set()

    def _path(self, name: str) -> str:
        return f"{self._base.rstrip('/')}/{name}" if name else self._base

    @with_backoff
    def read(self, name: str) -> bytes:
        at_once = {"max_concurrency": 1} if is_s3(self.root) else {}  # or s3fs would first ask for the size
        data: bytes = self._fs.cat_file(self._path(name), **at_once)
        return data

    @with_backoff
    def open(self, name: str) -> BinaryIO:
        stream: BinaryIO = self._fs.open(self._path(name), "rb", cache_type="none")
        return stream

    @with_backoff
    def size(self, name: str) -> int | None:
        try:
            size: int = self._fs.info(self._path(name))["size"]
        except (FileNotFoundError, NotADirectoryError):
            return None
        return size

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
        return sorted(name for path in paths if path.startswith(prefix) and (name := path[len(prefix) :].strip("/")))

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
        """Write only if the name is free, and say whether it now holds `data`, which must be unique and not empty."""
        try:
            if self.local:
                self._create_locally(name, data)
            else:
                self._fs.pipe_file(self._path(name), data, mode="create")
        except OSError:
            # Stores differ in how they report a lost race, and an attempt whose answer went missing may have won.
            with suppress(FileNotFoundError):
                return self.read(name) == data
            raise
        return True

    def check_conditional_writes(self, name: str) -> None:
        """Refuse a store on which `create` cannot be trusted, by creating the unused `name` twice."""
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
            with self._beside(name) as path:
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
        """Remove what killed writers have left below the folder. A folder that is written to is cleared anyway."""
        if self.local:
            for subfolder, _, _ in os.walk(self._path(folder)):
                remove_abandoned_partials(Path(subfolder))

    @contextmanager
    def _beside(self, name: str) -> Iterator[Path]:
        target = Path(self._path(name))
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.parent not in self._swept_folders:
            self._swept_folders.add(target.parent)
            remove_abandoned_partials(target.parent)
        path = target.with_name(new_partial_name())
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def _create_locally(self, name: str, data: bytes) -> None:
        with self._beside(name) as path:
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


def new_partial_name() -> str:
    """The name says which process writes the file."""
    return f".{_this_machine()}-{os.getpid()}-{secrets.token_hex(8)}.partial"


def is_partial_name(name: str) -> bool:
    return bool(_PARTIAL_NAME.fullmatch(name))


def remove_abandoned_partials(folder: Path) -> None:
    with suppress(OSError):
        for name in os.listdir(folder):
            if match := _PARTIAL_NAME.fullmatch(name):
                _remove_if_abandoned(folder / name, match["machine"], match["pid"])


def _remove_if_abandoned(path: Path, machine: str | None, pid: str | None) -> None:
    with suppress(OSError):  # its writer has just renamed it, or it is another user's
        writer_has_ended = machine == _this_machine() and not psutil.pid_exists(int(pid or 0))
        if writer_has_ended or time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
            path.unlink()


@functools.cache
def _this_machine() -> str:
    process = this_process()
    return key_of(process["host"], process["pid_space"])[:8]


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
