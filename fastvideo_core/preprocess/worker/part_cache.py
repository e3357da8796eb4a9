"""Where a worker finds a part before it resorts to a model: its memory, a stored row, or the staging area."""

import logging
import zlib

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.parquet import ParquetRows
from fastvideo_core.dataset.recovery import is_damage
from fastvideo_core.files.backoff import describe_error, with_backoff
from fastvideo_core.files.storage import Storage
from fastvideo_core.preprocess.jobs import ReusablePart, ShardJob
from fastvideo_core.preprocess.parts.recipe import Part

log = logging.getLogger(__name__)


class PartCache:
    """The tensors of one shard by content key, looked up in memory, in stored rows and then in the staging area."""

    def __init__(self, storage: Storage, job: ShardJob, *, durable: bool) -> None:
        self._storage, self._job, self._durable = storage, job, durable
        self._dtype = getattr(torch, job.recipe.settings.storage_dtype)
        self._parts: dict[str, Tensor | None] = {}
        self._open: tuple[str, ParquetRows] | None = None

    def get(self, part: Part, key: str) -> Tensor | None:
        if key not in self._parts:
            tensor = (
                self._read_reusable(part, self._job.reusable_parts[key]) if key in self._job.reusable_parts else None
            )
            if tensor is None and self._job.staged:
                tensor = self._staged(key)
            self._parts[key] = None if tensor is None else tensor.to(self._dtype)
        return self._parts[key]

    def __getitem__(self, key: str) -> Tensor:
        tensor = self._parts[key]
        assert tensor is not None
        return tensor

    def put(self, part: Part, key: str, tensor: Tensor) -> bool:
        """Keep a new part, unless it is not finite. A rollout is made durable at once."""
        tensor = tensor.to(self._dtype).contiguous()
        if not torch.isfinite(tensor).all():
            return False
        if self._durable or part.name == "rollout":
            self._storage.write(_staged_name(key), safetensors.torch.save({"part": tensor}))
        self._parts[key] = tensor
        return True

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None

    def _staged(self, key: str) -> Tensor | None:
        try:
            return safetensors.torch.load(self._storage.read(_staged_name(key)))["part"]
        except (FileNotFoundError, SafetensorError):
            return None

    @paths.retry_if_moved
    def _stored(self, part: Part, reusable: ReusablePart) -> dict[str, Tensor | None]:
        try:
            if not self._open or self._open[0] != reusable.file:
                self.close()
                self._open = reusable.file, ParquetRows(paths.open_data(self._storage, reusable.file), reusable.file)
            return self._open[1].tensors(reusable.position, part.columns)
        except BaseException:
            self.close()
            raise

    @with_backoff
    def _read_reusable(self, part: Part, reusable: ReusablePart) -> Tensor | None:
        """Return None if the stored part is gone or fails its checksum, so that only it is made again."""
        try:
            tensors = self._stored(part, reusable)
        except (OSError, ValueError, IndexError) as error:
            if not is_damage(error) and not isinstance(error, FileNotFoundError):
                raise
            log.warning("Cannot reuse row %d of %s (%s).", reusable.position, reusable.file, describe_error(error))
            return None
        return next(
            (each for each in tensors.values() if each is not None and checksum(each) == reusable.checksum), None
        )


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data)


def _staged_name(key: str) -> str:
    return f"{paths.STAGED_PARTS}/{key}.safetensors"
