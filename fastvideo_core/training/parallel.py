"""The process group, and sharding a transformer across it from outside."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fastvideo_core.errors import RequestError


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    def shard(self, transformer: Any) -> None:
        """FSDP2, block by block. It averages gradients over the ranks."""
        if self.size > 1:
            mesh = init_device_mesh(self.device.type, (self.size,))
            for module in (*transformer.blocks, transformer):
                fully_shard(module, mesh=mesh)
        transformer.to(self.device)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values


@contextmanager
def joined_world(init_method: str) -> Iterator[World]:
    """Join the group that torchrun's environment describes: NCCL on GPUs, gloo otherwise."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        if int(os.environ["LOCAL_WORLD_SIZE"]) > (count := torch.cuda.device_count()):
            raise RequestError(f"There are more ranks on this machine than its {count} GPUs. Lower --nproc-per-node.")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", init_method, rank=rank, world_size=size)
    yield World(rank, size, device)
    # Not after an error: the other ranks may be in a collective, and torchrun ends them.
    dist.destroy_process_group()
