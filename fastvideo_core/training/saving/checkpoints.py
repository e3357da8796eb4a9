"""Saving and loading checkpoints in torch's distributed format. checkpoint.json is written last, to mark completion."""

import io
import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import EnumType
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint._fsspec_filesystem import FileSystem
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.tensor import DTensor

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.backoff import describe_error, is_storage_error, storage_errors, with_backoff
from fastvideo_core.files.locations import filesystem, is_local, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.training.parallel import World, local_tensor
from fastvideo_core.training.run_folder import (
    CHECKPOINT_METADATA,
    CHECKPOINTS,
    RunFolder,
    full_disk_errors,
    retry_during_outage,
)
from fastvideo_core.training.saving.history import DAMAGED_METADATA, CheckpointMetadata, complete_checkpoints

_TRIAL = f"{CHECKPOINTS}/.trial"
_TORCH_FILE = re.compile(r"\.metadata(\.tmp)?|__\d+_\d+\.distcp")

Result = TypeVar("Result")


class Checkpoints:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def check_writable(self, world: World) -> None:
        """Have every rank write a tiny checkpoint, so that unwritable storage fails before the first step."""
        location = self._folder.location(_TRIAL)
        try:
            _write({str(world.rank): torch.zeros(1)}, location, lambda write: with_backoff(write)())
        except storage_errors() as error:
            raise RequestError(
                f"Checkpoints cannot be written to {self._folder.location(CHECKPOINTS)} ({describe_error(error)}). "
                "Allow reading, writing and deleting there, or give another --output-dir."
            ) from None
        world.once(lambda: self._folder.remove(_TRIAL))

    def save(
        self, checkpoint: CheckpointMetadata, tensors: dict[str, Tensor], world: World, limit: int
    ) -> CheckpointMetadata:
        """Write a checkpoint. Every rank calls this. Old checkpoints are deleted only after it is complete."""
        name = f"{CHECKPOINTS}/checkpoint-{checkpoint.step}"
        location = self._folder.location(name)
        world.once(lambda: retry_during_outage(lambda: self._remove(name)))
        try:
            _write(tensors, location, retry_during_outage)
        except WorkError:
            world.once(lambda: self._remove(name))
            raise
        checkpoint = checkpoint.model_copy(update={"checksum": checksum(tensors, world), "location": location})

        def commit() -> None:
            storage = Storage(location)
            sizes = {file: size for file, size in storage.sizes("").items() if _TORCH_FILE.fullmatch(file)}
            metadata = checkpoint.model_copy(update={"sizes": sizes})
            storage.write(CHECKPOINT_METADATA, metadata.model_dump_json().encode())
            earlier = [stored for stored in complete_checkpoints(self._folder) if stored.step <= checkpoint.step]
            self.keep_only(earlier[:limit], up_to=checkpoint.step)

        world.once(lambda: retry_during_outage(commit))
        return checkpoint

    def mark_damaged(self, checkpoint: CheckpointMetadata) -> None:
        """Mark a checkpoint as damaged so that it is not tried again. Its files stay until the run reaches its step."""
        Storage(checkpoint.location).move(CHECKPOINT_METADATA, DAMAGED_METADATA)

    def keep_only(self, kept: list[CheckpointMetadata], up_to: float = float("inf")) -> None:
        """Remove all checkpoints but `kept`. Those after step `up_to` stay, since nothing has replaced them."""
        names = {f"{CHECKPOINTS}/{name_of(stored.location)}" for stored in kept}
        for step, name in sorted(self._folder.checkpoints().items()):
            if step <= up_to and name not in names:
                self._remove(name)

    def _remove(self, name: str) -> None:
        """Remove a checkpoint, starting with its metadata. Files that the user has added to its folder stay."""
        tensors = filter(_TORCH_FILE.fullmatch, self._folder.storage.children(name))
        self._folder.remove_files(name, [CHECKPOINT_METADATA, DAMAGED_METADATA, *tensors])


class DamagedCheckpointError(WorkError):
    """A checkpoint's tensors cannot be read, or are not those that were saved."""


def load_checkpoint(checkpoint: CheckpointMetadata, tensors: dict[str, Tensor], world: World) -> None:
    """Fill the tensors, however they were sharded when they were saved. Every rank calls this."""
    _hide_single_rank_warning()
    try:
        dcp.load(tensors, storage_reader=_CheckpointReader(checkpoint.location))  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        cause = _cause(error)
        if is_storage_error(cause) or isinstance(cause, MemoryError | torch.OutOfMemoryError | RequestError):
            raise cause from None
        raise DamagedCheckpointError(f"{checkpoint.location} cannot be read ({str(cause).partition('.')[0]})") from None
    if checksum(tensors, world) != checkpoint.checksum:
        raise DamagedCheckpointError(f"{checkpoint.location} does not match its checksum")


def checksum(tensors: Mapping[str, Tensor], world: World) -> int:
    """Return the sum of the values' bits, which is the same for any sharding."""
    rank_sum = 0
    for tensor in tensors.values():
        if isinstance(tensor, DTensor) or world.rank == 0:  # every rank has all of any other tensor
            bits = local_tensor(tensor) if tensor.dtype == torch.uint8 else local_tensor(tensor).view(torch.int32)
            rank_sum += int(bits.sum(dtype=torch.int64))
    shards = world.mesh["shard"].size() if world.mesh else 1  # the first this many ranks hold one full replica
    return sum(world.gather(rank_sum)[:shards]) % 2**53


def _write(tensors: dict[str, Tensor], location: str, retry: Callable[[Callable[[], Any]], Any]) -> None:
    """Save the tensors. If any rank fails, all raise its error."""
    _hide_single_rank_warning()
    with full_disk_errors(location):
        try:
            dcp.save(tensors, storage_writer=_CheckpointWriter(location, retry))  # type: ignore[attr-defined]
        except dcp.CheckpointException as error:  # type: ignore[attr-defined]
            raise _cause(error) from None


def _hide_single_rank_warning() -> None:
    """torch warns that a single rank has no process group. A filter that was set on import could be gone by now."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")


def _cause(error: Any) -> BaseException:
    """Return the error of the first rank that failed, from torch's `CheckpointException`."""
    return cast(BaseException, next(iter(error.failures.values()))[0])


class _CheckpointWriter(FileSystemWriter):
    def __init__(self, location: str, retry: Callable[[Callable[[], Any]], Any]) -> None:
        super().__init__(location, sync_files=is_local(location))
        self._retry = retry
        if not is_local(location):
            self.fs = _ObjectStoreFiles(location)  # type: ignore[assignment]
            self.path = location

    def write_data(self, plan: Any, planner: Any) -> Any:
        return self._retry(partial(_with_storage_errors, super().write_data, plan, planner))

    def finish(self, metadata: Any, results: Any) -> None:
        self._retry(partial(_with_storage_errors, super().finish, metadata, results))


class _CheckpointReader(FileSystemReader):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        if not is_local(location):
            self.fs = _ObjectStoreFiles(location)  # type: ignore[assignment]
            self.path = location

    def read_data(self, plan: Any, planner: Any) -> Any:
        return with_backoff(_with_storage_errors)(super().read_data, plan, planner)

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        """Read the index, allowing only torch's own classes: it is a pickle, which could otherwise run any code."""
        return _IndexUnpickler(io.BytesIO(Storage(str(self.path)).read(".metadata"))).load()


def _with_storage_errors(transfer: Callable[..., Result], *arguments: Any) -> Result:
    """Call `transfer`. If torch's archive code hides a storage error behind its own, raise the storage error."""
    try:
        return transfer(*arguments)
    except Exception as error:
        cause: BaseException | None = error
        while cause and not is_storage_error(cause):
            cause = cause.__context__
        if cause is None:
            raise
        raise cause from None


class _ObjectStoreFiles(FileSystem):
    """Gives torch our object-store client, whose uploads have the equal-sized parts that Cloudflare R2 demands."""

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
        """Do nothing. Under a policy for one prefix, s3fs cannot see the bucket, and would try to create it."""

    def exists(self, path: Any) -> bool:
        """Return False: torch asks only about the index file, which is simply replaced."""
        return False

    def rename(self, path: Any, new_path: Any) -> None:
        Storage(parent(path)).move(name_of(path), name_of(new_path))


def _enum_member(kind: Any, name: str) -> Any:
    """Stand in for `getattr`, with which a pickle could reach any object."""
    if not isinstance(kind, EnumType):
        raise pickle.UnpicklingError("its index holds a getattr, which no checkpoint has")
    return kind.__members__[name]


class _IndexUnpickler(pickle.Unpickler):
    _ALLOWED = re.compile(
        r"torch\.distributed\.checkpoint\.metadata\.(\w*Meta(data)?(Index)?|TensorProperties|_MEM_FORMAT_ENCODING)"
        r"|torch\.distributed\.checkpoint\.filesystem\._StorageInfo"
        r"|torch\.(Size|float32|uint8|serialization\._get_layout)|pathlib(\._local)?\.PosixPath"
    )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # early releases of Python 3.11 pickle an enum's member so
            return _enum_member
        if not self._ALLOWED.fullmatch(f"{module}.{name}"):
            raise pickle.UnpicklingError(f"its index holds a {name}, which no checkpoint has")
        return super().find_class(module, name)
