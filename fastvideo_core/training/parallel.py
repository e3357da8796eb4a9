"""Distributed training: joining the process group, arranging the ranks in a mesh, and communicating between them."""

import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import HashStore, PrefixStore, Store, rendezvous  # type: ignore[attr-defined]
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from fastvideo_core.errors import FvflowError, RequestError
from fastvideo_core.process.hardware import has_cuda
from fastvideo_core.training.common_settings import LayoutSettings, mesh_shape

Result = TypeVar("Result")

INIT_METHOD = "FVFLOW_INIT_METHOD"  # an environment variable: torch's rendezvous URL, in place of env://
_COLLECTIVE_TIMEOUT = timedelta(hours=4)  # for a rank that downloads, saves or validates; the watchdog bounds steps
_group_numbers = itertools.count()


@dataclass(frozen=True)
class World:
    """This rank, its device, and the groups in which it works with the others."""

    rank: int
    size: int
    device: torch.device
    mesh: DeviceMesh | None = None  # over which weights are replicated and sharded; None if they are not
    sequence_group: dist.ProcessGroup | None = None

    @classmethod
    def arranged(cls, settings: LayoutSettings, device: torch.device) -> "World":
        """Group the ranks. Adjacent ranks share a sequence and a model replica, so that both stay within a node."""
        size = dist.get_world_size()
        replicas, shards = mesh_shape(settings, size)
        mesh = group = None
        if size > 1:
            sizes = {"replicate": replicas, "shard": shards} if replicas > 1 else {"shard": shards}
            mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        if settings.sp_size > 1:
            group, _ = dist.new_subgroups(settings.sp_size, timeout=_COLLECTIVE_TIMEOUT)
        return cls(dist.get_rank(), size, device, mesh, group)

    def offloading(self) -> "World":
        """Return this world with a mesh even for one GPU, since it is FSDP that moves the weights."""
        if self.mesh or self.device.type != "cuda":
            return self
        if not dist.is_initialized():  # a pair's second run finds the first one's group
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            _form_group(HashStore(), self.rank, self.size, self.device)
        return replace(self, mesh=init_device_mesh("cuda", (1,), mesh_dim_names=("shard",)))

    @property
    def sequence_size(self) -> int:
        return self.sequence_group.size() if self.sequence_group else 1

    @property
    def data_rank(self) -> int:
        """The index of this rank's data-parallel group. Ranks that share a sequence read the same samples."""
        return self.rank // self.sequence_size

    @property
    def data_size(self) -> int:
        return self.size // self.sequence_size

    @property
    def replicas(self) -> int:
        """The number of ranks that hold each part of the weights."""
        return self.size // self.mesh["shard"].size() if self.mesh else 1

    def gather(self, value: Result) -> list[Result]:
        """Return every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def once(self, function: Callable[[], Result]) -> Result:
        """Call the function on rank 0 while the others wait. All ranks get its result, or raise its `FvflowError`."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [function()]
            except FvflowError as error:
                outcome = [error]
        if self.size > 1:
            dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], FvflowError):
            raise outcome[0]
        return cast(Result, outcome[0])

    def total(self, values: Tensor) -> Tensor:
        """Return the sum over all ranks."""
        if self.size > 1:
            dist.all_reduce(values)
        return values


def local_tensor(tensor: Tensor) -> Tensor:
    """Return what this rank holds of a tensor, sharing its memory."""
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else detached


def local_rows(tensor: Tensor) -> slice:
    """Return the rows of the full tensor that this rank holds."""
    if not isinstance(tensor, DTensor):
        return slice(None)
    mesh = tensor.device_mesh["shard"]
    start = min(len(tensor), mesh.get_local_rank() * math.ceil(len(tensor) / mesh.size()))
    return slice(start, start + len(local_tensor(tensor)))


def gather_tensor(tensor: Tensor) -> Tensor:
    """Gather a sharded tensor in full. Every rank must call this."""
    detached = tensor.detach()
    return detached.full_tensor() if isinstance(detached, DTensor) else detached


def launched_ranks() -> tuple[int, int, int]:
    """Return this rank, the number of ranks and the rank on this node, as torchrun or srun gives them."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
    if "RANK" not in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ:
        names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    rank_name, size_name, local_rank_name = names
    return int(os.getenv(rank_name, "0")), int(os.getenv(size_name, "1")), int(os.getenv(local_rank_name, "0"))


@contextmanager
def join_world(settings: LayoutSettings) -> Iterator[World]:
    """Join the group that torchrun or srun describes. A single rank forms none, since a group listens on a port."""
    rank, size, local_rank = launched_ranks()
    device = _select_device(local_rank)
    if size == 1:
        mesh_shape(settings, size)  # raises if the parallel layout needs more ranks
        try:
            yield World(rank, size, device)
        finally:
            if dist.is_initialized():  # by `World.offloading`
                dist.destroy_process_group()
        return
    method = os.environ.get(INIT_METHOD, "env://")
    if method == "env://" and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise RequestError("The ranks cannot find each other. Export MASTER_ADDR and MASTER_PORT, or use torchrun.")
    # Each process group gets its own key prefix, so that it cannot read an earlier group's addresses.
    store = PrefixStore(f"fvflow-{next(_group_numbers)}", _rendezvous_store(method, rank, size))
    _form_group(store, rank, size, device)
    world = World.arranged(settings, device)
    for group in world.mesh.get_all_groups() if world.mesh else ():  # these do not inherit the world's timeout
        group.set_timeout(_COLLECTIVE_TIMEOUT)
    yield world  # after an error the other ranks may be in a collective, so the group is left for their launcher to end
    time.sleep(0.25)  # for gloo's thread to free its last tensor. If Python exits first, the rank aborts
    dist.destroy_process_group()


def _form_group(store: Store, rank: int, size: int, device: torch.device) -> None:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"  # offloaded tensors need gloo too
    dist.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT, world_size=size, rank=rank, store=store)


@cache
def _rendezvous_store(method: str, rank: int, size: int) -> Store:
    """Open the ranks' store once, since one rank may come back for another run before the others have left it."""
    store: Store = next(rendezvous(method, rank, size, timeout=_COLLECTIVE_TIMEOUT))[0]
    store.set_timeout(_COLLECTIVE_TIMEOUT)
    return store


def _select_device(local_rank: int) -> torch.device:
    if not has_cuda():
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if "RANK" not in os.environ and count == 1:  # srun may show each task only its own GPU
        local_rank = 0
    if local_rank >= count:
        raise RequestError(f"There are more ranks on this machine than its {count} GPUs. Lower --nproc-per-node.")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
