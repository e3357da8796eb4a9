"""Clips, stills and text of any size, in full packs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from fastvideo_core.errors import RequestError
from fastvideo_core.packing.arrangement import Arranger
from fastvideo_core.packing.pack import Pack
from fastvideo_core.packing.reader import PackReader
from fastvideo_core.packing.settings import PackingSettings
from fastvideo_core.packing.sources import Source, open_groups
from fastvideo_core.packing.vocabulary import markers_of, open_tokenizer


class PackedDataset(IterableDataset[Pack]):
    """Packs, for torchdata's `StatefulDataLoader` with `batch_size=None`, which saves and restores them exactly.

    `config` is a YAML file or its values. `sources` has the sequences of samples that it names under `source`.
    `rank` and `world_size` are those of data parallelism, and by default the process's own.
    """

    def __init__(
        self,
        config: str | Path | Mapping[str, Any],
        sources: Mapping[str, Source] | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if isinstance(config, Mapping):
            self.settings = settings = PackingSettings.parse(config)
        else:
            self.settings = settings = PackingSettings.from_file(Path(config).expanduser())
        self._rank, self._ranks = _place(rank, world_size)
        self.tokenizer = open_tokenizer(settings.tokenizer) if settings.tokenizer else None
        self.markers = markers_of(settings.tokens, self.tokenizer)
        self._groups = open_groups(settings, sources or {}, self.tokenizer)

    def __iter__(self) -> PackReader:
        """Iterate from the start. The iterator has `state_dict` and `load_state_dict`."""
        settings, info = self.settings, get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        arranger = Arranger(self.markers, settings.geometry, settings.dropout)
        return PackReader(
            settings, self._groups, arranger, rank=self._rank, ranks=self._ranks, worker=worker, workers=workers
        )


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        if dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        # Under torchrun, a dataset that is made before the process group must not give every rank the same packs.
        rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise RequestError(f"rank is {rank} and world_size is {world_size}. Give both, with 0 <= rank < world_size.")
    return rank, world_size
