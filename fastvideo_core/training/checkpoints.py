"""Checkpoints in torch's distributed format. One exists from the moment that its note does, which is written last."""

import io
import json
import logging
import pickle
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.locations import is_local, name_of
from fastvideo_core.files.objects import Objects
from fastvideo_core.records.version import FORMAT_VERSION, check_format_version
from fastvideo_core.training.parallel import World, local_part
from fastvideo_core.training.run_folder import CHECKPOINTS, RunFolder

log = logging.getLogger(__name__)
warnings.filterwarnings("ignore", "torch.distributed is disabled")

_NOTE = "checkpoint.json"
_NAME = re.compile(r"checkpoint-(\d+)")


class Checkpoint(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    origin: str | None  # the checkpoint that the user told the run to start from
    identity: dict[str, Any]  # what decides the result
    datasets: list[str]  # described for people
    data_ranks: int
    order_state: dict[str, Any]
    checksum: int = 0
    sizes: dict[str, int] = {}
    location: str = Field("", exclude=True)


def read_checkpoint(location: str) -> Checkpoint | None:
    """None unless it is whole."""
    objects = Objects(location)
    try:
        stored = json.loads(objects.read(_NOTE))
        check_format_version(stored, location)
        checkpoint = Checkpoint.model_validate(stored)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (json.JSONDecodeError, UnicodeError, ValidationError):
        log.warning("The note of %s is damaged, so that checkpoint is passed over.", location)
        return None
    if not checkpoint.sizes.items() <= objects.sizes("").items():
        log.warning("A file of %s is missing or cut short, so that checkpoint is passed over.", location)
        return None
    return checkpoint.model_copy(update={"location": location})


class Checkpoints:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def whole(self) -> list[Checkpoint]:
        """Newest first."""
        found = (read_checkpoint(self._folder.location(name)) for name in self._names())
        return sorted(filter(None, found), key=lambda checkpoint: -checkpoint.step)

    def damaged(self) -> list[str]:
        """Those that were finished once, and are not whole now."""
        noted = {self._folder.location(name) for name in self._names() if self._folder.objects.size(f"{name}/{_NOTE}")}
        return sorted(noted - {each.location for each in self.whole()})

    def save(self, checkpoint: Checkpoint, tensors: dict[str, Tensor], world: World, limit: int) -> Checkpoint:
        """Every rank calls this. Older checkpoints go only once the new one is whole."""
        name = f"{CHECKPOINTS}/checkpoint-{checkpoint.step}"
        location = self._folder.location(name)
        world.once(lambda: self._remove(name))
        writer = dcp.FileSystemWriter(location) if is_local(location) else FsspecWriter(location, sync_files=False)  # type: ignore[attr-defined]
        try:
            dcp.save(tensors, storage_writer=writer)  # type: ignore[attr-defined]
        except dcp.CheckpointException as error:  # type: ignore[attr-defined]
            raise _cause(error) from None
        checkpoint = checkpoint.model_copy(update={"checksum": checksum(tensors, world), "location": location})

        def commit() -> None:
            objects = Objects(location)
            objects.write(_NOTE, checkpoint.model_copy(update={"sizes": objects.sizes("")}).model_dump_json().encode())
            self.keep_only([each for each in self.whole() if each.step <= checkpoint.step][:limit])

        world.once(commit)
        return checkpoint

    def keep_only(self, kept: list[Checkpoint]) -> None:
        for name in set(self._names()) - {f"{CHECKPOINTS}/{name_of(each.location)}" for each in kept}:
            self._remove(name)

    def _names(self) -> list[str]:
        return [f"{CHECKPOINTS}/{name}" for name in self._folder.objects.children(CHECKPOINTS) if _NAME.fullmatch(name)]

    def _remove(self, name: str) -> None:
        self._folder.objects.delete(f"{name}/{_NOTE}")
        self._folder.remove(name)


class DamagedCheckpointError(WorkError):
    pass


def load_checkpoint(checkpoint: Checkpoint, tensors: dict[str, Tensor], world: World) -> None:
    """Fill the tensors, however they were sharded when they were saved. Every rank calls this."""
    try:
        dcp.load(tensors, storage_reader=_Reader(checkpoint.location))  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        if isinstance(cause := _cause(error), OSError | MemoryError | torch.OutOfMemoryError | RequestError):
            raise cause from None
        raise DamagedCheckpointError(f"{checkpoint.location} cannot be read ({str(cause).partition('.')[0]})") from None
    if checksum(tensors, world) != checkpoint.checksum:
        raise DamagedCheckpointError(f"{checkpoint.location} does not match its checksum")


def checksum(tensors: Mapping[str, Tensor], world: World) -> int:
    """The sum of the float32 values' bits, which is the same for any sharding."""
    ours = sum(int(local_part(tensor).view(torch.int32).sum(dtype=torch.int64)) for tensor in tensors.values())
    return sum(world.gather(ours)[: world.mesh["shard"].size() if world.mesh else 1]) % 2**53


def _cause(error: Any) -> BaseException:
    cause: BaseException = next(iter(error.failures.values()))[0]
    return cause


class _Reader(FsspecReader):
    """torch keeps a checkpoint's index in a pickle. Read plainly, one from elsewhere could run any code."""

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return _IndexUnpickler(io.BytesIO(Objects(str(self.path)).read(".metadata"))).load()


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
