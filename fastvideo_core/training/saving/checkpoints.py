"""Checkpoints in torch's distributed format. One exists from the moment that its note does, which is written last."""

import json
import logging
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.backoff import describe, is_storage_error, with_backoff
from fastvideo_core.files.locations import name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.records.version import FORMAT_VERSION, check_format_version
from fastvideo_core.training.parallel import World, local_part
from fastvideo_core.training.run_folder import CHECKPOINT_NOTE, CHECKPOINTS, RunFolder
from fastvideo_core.training.saving.checkpoint_files import Reader, Writer
from fastvideo_core.training.saving.storage_faults import full_disk_errors, patiently

log = logging.getLogger(__name__)
warnings.filterwarnings("ignore", "torch.distributed is disabled")

_TRIAL = f"{CHECKPOINTS}/.trial"
_SET_ASIDE = "checkpoint.damaged.json"


class Checkpoint(BaseModel):
    """A checkpoint's note: which run it is of, and how far that had got."""

    format_version: int = FORMAT_VERSION
    step: int
    origin: str | None  # the checkpoint that the user told the run to start from
    identity: dict[str, Any]  # what decides the result
    datasets: list[str]  # described for people
    dataset_versions: list[int | None] = []  # None for a dataset that has no versions
    held_out: list[tuple[int, str]] | None = None  # each row's dataset and id. The first release recorded none
    data_ranks: int
    order_state: dict[str, Any]
    variants: dict[str, str] = {}  # by path
    updates: dict[str, int] = Field({}, exclude_if=lambda updates: not updates)  # by network, where not `step`
    checksum: int = 0
    sizes: dict[str, int] = {}
    location: str = Field("", exclude=True)

    def model_post_init(self, _: Any) -> None:
        if not self.dataset_versions:  # the first release named them only for people
            found = (re.search(r"\(version (\d+), [\d,]+ rows\)", label) for label in self.datasets)
            self.dataset_versions = [int(match[1]) if match else None for match in found]


def read_checkpoint(location: str) -> Checkpoint | None:
    """Return the note of the checkpoint in a folder, or None unless that is whole."""
    storage = Storage(location)
    try:
        stored = json.loads(storage.read(CHECKPOINT_NOTE))
        check_format_version(stored, location)
        checkpoint = Checkpoint.model_validate(stored)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (json.JSONDecodeError, UnicodeError, ValidationError):
        log.warning("The note of %s is damaged, so that checkpoint is passed over.", location)
        return None
    if not checkpoint.sizes.items() <= storage.sizes("").items():
        log.warning("A file of %s is missing or cut short, so that checkpoint is passed over.", location)
        return None
    return checkpoint.model_copy(update={"location": location})


class Checkpoints:
    """The checkpoints in a run's folder."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def whole(self) -> list[Checkpoint]:
        """Return the whole checkpoints, newest first."""
        found = (read_checkpoint(self._folder.location(name)) for name in self._folder.checkpoints().values())
        return sorted(filter(None, found), key=lambda checkpoint: -checkpoint.step)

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
            sizes = {file: size for file, size in storage.sizes("").items() if file != CHECKPOINT_NOTE}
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
        self._folder.storage.delete(f"{name}/{CHECKPOINT_NOTE}")
        self._folder.remove(name)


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
