"""Finds the tensors of a shard that need not be computed again: in memory, in stored rows or in staged files."""

import logging
import zlib
from contextlib import suppress

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.parquet import ParquetRows
from fastvideo_core.dataset.reader import OpenFiles
from fastvideo_core.dataset.recovery import is_damage
from fastvideo_core.files.backoff import describe_error, with_backoff
from fastvideo_core.files.storage import Storage
from fastvideo_core.preprocess.jobs import ReusablePart, ShardJob
from fastvideo_core.preprocess.parts.recipe import Part

log = logging.getLogger(__name__)


class PartCache:
    """The tensors of one shard by content key, looked up in memory, in stored rows and then in the staging area.

    The staging area is a folder in the dataset, and survives a crash. With `stages_all`, every new tensor is written
    there. Without it, only rollouts are, since they cost the most to repeat.
    """

    def __init__(self, storage: Storage, job: ShardJob, *, stages_all: bool) -> None:
        self._storage = storage
        self._job = job
        self._stages_all = stages_all
        self._dtype = getattr(torch, job.recipe.settings.storage_dtype)
        self._tensors: dict[str, Tensor | None] = {}
        self._files = OpenFiles(maxsize=1)

    def get(self, part: Part, key: str) -> Tensor | None:
        if key not in self._tensors:
            reusable = self._job.reusable_parts.get(key)
            tensor = self._read_reusable(part, reusable) if reusable else None
            if tensor is None and self._job.staged:
                with suppress(FileNotFoundError, SafetensorError):
                    tensor = safetensors.torch.load(self._storage.read(_staged_name(key)))["part"]
            self._tensors[key] = None if tensor is None else tensor.to(self._dtype)
        return self._tensors[key]

    def __getitem__(self, key: str) -> Tensor:
        tensor = self._tensors[key]
        assert tensor is not None
        return tensor

    def put(self, part: Part, key: str, tensor: Tensor) -> bool:
        """Keep a new tensor and return True. If it holds NaN or infinity, drop it and return False."""
        tensor = tensor.to(self._dtype).contiguous()
        if not torch.isfinite(tensor).all():
            return False
        if self._stages_all or part.name == "rollout":
            self._storage.write(_staged_name(key), safetensors.torch.save({"part": tensor}))
        self._tensors[key] = tensor
        return True

    def close(self) -> None:
        self._files.close()

    def _open(self, file: str) -> ParquetRows:
        return ParquetRows(paths.open_data(self._storage, file), file)

    @paths.retry_if_moved
    def _read_stored_row(self, part: Part, reusable: ReusablePart) -> dict[str, Tensor | None]:
        return self._files.read(reusable.file, self._open, lambda rows: rows.tensors(reusable.position, part.columns))

    @with_backoff
    def _read_reusable(self, part: Part, reusable: ReusablePart) -> Tensor | None:
        """Read a part from a stored row. Return None if it is gone or fails its checksum, so that it is recomputed."""
        try:
            tensors = self._read_stored_row(part, reusable)
        except (OSError, ValueError, IndexError) as error:
            if not is_damage(error) and not isinstance(error, FileNotFoundError):
                raise
            log.warning("Cannot reuse row %d of %s (%s).", reusable.position, reusable.file, describe_error(error))
            return None
        present = (tensor for tensor in tensors.values() if tensor is not None)
        return next((tensor for tensor in present if checksum(tensor) == reusable.checksum), None)


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data)


def _staged_name(key: str) -> str:
    return f"{paths.STAGED_PARTS}/{key}.safetensors"
