"""Checkpoints in torch's distributed format. One exists from the moment that its note does, which is written last."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.backoff import describe, is_storage_error, with_backoff
from fastvideo_core.files.locations import name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.training.parallel import World, local_part
from fastvideo_core.training.run_folder import CHECKPOINT_NOTE, CHECKPOINTS, RunFolder
from fastvideo_core.training.saving.checkpoint_files import Reader, Writer
from fastvideo_core.training.saving.checkpoint_note import Checkpoint, whole_checkpoints
from fastvideo_core.training.saving.storage_faults import full_disk_errors, patiently

warnings.filterwarnings("ignore", "torch.distributed is disabled")

_TRIAL = f"{CHECKPOINTS}/.trial"
_SET_ASIDE = "checkpoint.damaged.json"
_TORCH_FILE = re.compile(r"\.metadata(\.tmp)?|__\d+_\d+\.distcp")


class Checkpoints:
    """The checkpoints in a run's folder."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def whole(self) -> list[Checkpoint]:
        """Return the whole checkpoints, newest first."""
        return whole_checkpoints(self._folder)

    def damaged(self) -> list[str]:
        """Return the folders of those that were finished once, and are not whole now."""
        folder = self._folder
        noted = {
            folder.location(name)
            for name in folder.checkpoints().values()
            if {CHECKPOINT_NOTE, _SET_ASIDE}.intersection(folder.storage.children(name))
        }
        return sorted(noted - {each.location for each in self.whole()})

    def try_saving(self, world: World) -> None:
        """Every rank writes a few bytes as a checkpoint is written, so that a refusal shows before the first step."""
        location = self._folder.location(_TRIAL)
        try:
            with full_disk_errors(location):
                _write({str(world.rank): torch.zeros(1)}, Writer(location, lambda write: with_backoff(write)()))
        except Exception as error:
            if not is_storage_error(error):
                raise
            raise RequestError(
                f"Checkpoints cannot be written to {self._folder.location(CHECKPOINTS)} ({describe(error)}). Allow "
                "reading, writing and deleting there, or give another --output-dir."
            ) from None
        world.once(lambda: self._folder.remove(_TRIAL))

    def save(self, checkpoint: Checkpoint, tensors: dict[str, Tensor], world: World, limit: int) -> Checkpoint:
        """Write a checkpoint. Every rank calls this. Older checkpoints go only once the new one is whole."""
        name = f"{CHECKPOINTS}/checkpoint-{checkpoint.step}"
        location = self._folder.location(name)
        world.once(lambda: patiently(lambda: self._remove(name)))
        try:
            with full_disk_errors(location):
                _write(tensors, Writer(location, patiently))
        except WorkError:
            world.once(lambda: self._remove(name))
            raise
        checkpoint = checkpoint.model_copy(update={"checksum": checksum(tensors, world), "location": location})

        def commit() -> None:
            storage = Storage(location)
            sizes = {file: size for file, size in storage.sizes("").items() if _TORCH_FILE.fullmatch(file)}
            storage.write(CHECKPOINT_NOTE, checkpoint.model_copy(update={"sizes": sizes}).model_dump_json().encode())
            earlier = [each for each in self.whole() if each.step <= checkpoint.step]
            self.keep_only(earlier[:limit], up_to=checkpoint.step)

        world.once(lambda: patiently(commit))
        return checkpoint

    def set_aside(self, checkpoint: Checkpoint) -> None:
        """Keep a checkpoint that failed to load from being tried again. Its files stay until the run has got as far."""
        Storage(checkpoint.location).move(CHECKPOINT_NOTE, _SET_ASIDE)

    def keep_only(self, kept: list[Checkpoint], up_to: float = float("inf")) -> None:
        """Remove all others, except those after step `up_to`, whole or not, since nothing has replaced them."""
        names = {f"{CHECKPOINTS}/{name_of(each.location)}" for each in kept}
        for step, name in sorted(self._folder.checkpoints().items()):
            if step <= up_to and name not in names:
                self._remove(name)

    def _remove(self, name: str) -> None:
        """Remove a checkpoint, its note first. Files that the user has put beside it stay."""
        tensors = filter(_TORCH_FILE.fullmatch, self._folder.storage.children(name))
        self._folder.remove_files(name, [CHECKPOINT_NOTE, _SET_ASIDE, *tensors])


class DamagedCheckpointError(WorkError):
    """A checkpoint's tensors cannot be read, or are not those that were saved."""


def load_checkpoint(checkpoint: Checkpoint, tensors: dict[str, Tensor], world: World) -> None:
    """Fill the tensors, however they were sharded when they were saved. Every rank calls this."""
    try:
        dcp.load(tensors, storage_reader=Reader(checkpoint.location))  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        cause = _cause(error)
        if is_storage_error(cause) or isinstance(cause, MemoryError | torch.OutOfMemoryError | RequestError):
            raise cause from None
        raise DamagedCheckpointError(f"{checkpoint.location} cannot be read ({str(cause).partition('.')[0]})") from None
    if checksum(tensors, world) != checkpoint.checksum:
        raise DamagedCheckpointError(f"{checkpoint.location} does not match its checksum")


def checksum(tensors: Mapping[str, Tensor], world: World) -> int:
    """Return the sum of the float32 values' bits, which is the same for any sharding."""
    ours = sum(int(local_part(tensor).view(torch.int32).sum(dtype=torch.int64)) for tensor in tensors.values())
    return sum(world.gather(ours)[: world.mesh["shard"].size() if world.mesh else 1]) % 2**53


def _write(tensors: dict[str, Tensor], writer: Writer) -> None:
    """Save the tensors. If any rank fails, all raise its error."""
    try:
        dcp.save(tensors, storage_writer=writer)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise _cause(error) from None


def _cause(error: Any) -> BaseException:
    cause: BaseException = next(iter(error.failures.values()))[0]
    return cause
