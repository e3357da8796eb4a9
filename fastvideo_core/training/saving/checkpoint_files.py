"""torch's checkpoint writer and reader, adapted to real object stores. Each rank repeats its own failed transfers."""

import io
import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from torch.distributed.checkpoint._fsspec_filesystem import FileSystem
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

from fastvideo_core.files.backoff import is_storage_error, with_backoff
from fastvideo_core.files.locations import filesystem, is_local, name_of, parent
from fastvideo_core.files.storage import Storage

Result = TypeVar("Result")


class Writer(FileSystemWriter):
    """Writes a checkpoint's files, each transfer under `retrying`."""

    def __init__(self, location: str, retrying: Callable[[Callable[[], Any]], Any]) -> None:
        super().__init__(location, sync_files=is_local(location))
        self._retrying = retrying
        if not is_local(location):
            self.fs, self.path = _Store(location), location  # type: ignore[assignment]

    def write_data(self, plan: Any, planner: Any) -> Any:
        return self._retrying(partial(_uncovering, super().write_data, plan, planner))

    def finish(self, metadata: Any, results: Any) -> None:
        self._retrying(partial(_uncovering, super().finish, metadata, results))


class Reader(FileSystemReader):
    """Reads a checkpoint's files, with backoff."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        if not is_local(location):
            self.fs, self.path = _Store(location), location  # type: ignore[assignment]

    def read_data(self, plan: Any, planner: Any) -> Any:
        return with_backoff(_uncovering)(super().read_data, plan, planner)

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        """Read the index, allowing only torch's own classes: it is a pickle, which could otherwise run any code."""
        return _IndexUnpickler(io.BytesIO(Storage(str(self.path)).read(".metadata"))).load()


def _uncovering(transfer: Callable[..., Result], *arguments: Any) -> Result:
    """Call `transfer`, and raise the storage's error where torch's archive code has put its own over it."""
    try:
        return transfer(*arguments)
    except Exception as error:
        cause: BaseException | None = error
        while cause and not is_storage_error(cause):
            cause = cause.__context__
        if cause is None:
            raise
        raise cause from None


class _Store(FileSystem):
    """Our own filesystem, whose uploads have the equal parts that R2 demands."""

    def __init__(self, location: str) -> None:
        self._store, _ = filesystem(location)

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        stream = self._store.open(path, mode)
        try:
            yield stream
            stream.close()
        except BaseException:
            with suppress(Exception):  # or the store would keep, and charge for, the parts so far
                stream.discard()
            stream.closed = True  # closing would publish the part that was written
            raise

    def mkdir(self, path: Any) -> None:
        """Do nothing: s3fs would try to create a bucket that a policy for one prefix does not let it see."""

    def exists(self, path: Any) -> bool:
        """Say no: torch asks only about the index, which is simply replaced."""
        return False

    def rename(self, path: Any, new_path: Any) -> None:
        Storage(parent(path)).move(name_of(path), name_of(new_path))


class _IndexUnpickler(pickle.Unpickler):
    _ALLOWED = re.compile(
        r"torch\.distributed\.checkpoint\.metadata\.(\w*Meta(data)?(Index)?|TensorProperties|_MEM_FORMAT_ENCODING)"
        r"|torch\.distributed\.checkpoint\.filesystem\._StorageInfo"
        r"|torch\.(Size|float32|serialization\._get_layout)|pathlib(\._local)?\.PosixPath"
    )

    def find_class(self, module: str, name: str) -> Any:
        if not self._ALLOWED.fullmatch(f"{module}.{name}"):
            raise pickle.UnpicklingError(f"its index holds a {name}, which no checkpoint has")
        return super().find_class(module, name)
