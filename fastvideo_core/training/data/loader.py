"""Reads this rank's share of each step, ahead of the model."""

import copy
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fastvideo_core.keys import seed_of
from fastvideo_core.models.denoiser import DenoiserInput
from fastvideo_core.packing.mixer import Reference
from fastvideo_core.process.prefetch import prefetch_map
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.data.order import Order, Pass
from fastvideo_core.training.objective import Example
from fastvideo_core.training.parallel import World
from fastvideo_core.training.settings import TrainSettings

_HELD_OUT = -1  # as an epoch


@dataclass(frozen=True)
class Batch:
    """The examples of one forward pass."""

    examples: list[Example]
    shares: Tensor  # of each in the mean loss over all ranks and passes

    def pinned(self) -> "Batch":
        return self._with(Tensor.pin_memory)

    def to(self, device: torch.device) -> "Batch":
        """Copy the batch to a device. Pinned tensors travel on their own stream, beside the pass before."""
        if not self.shares.is_cpu or not self.shares.is_pinned():
            return self._with(lambda tensor: tensor.to(device))
        computing, copying = torch.cuda.current_stream(device), _copying_stream(device)

        def sent(tensor: Tensor) -> Tensor:
            tensor = tensor.to(device, non_blocking=True)
            tensor.record_stream(computing)
            return tensor

        with torch.cuda.stream(copying):
            batch = self._with(sent)
        computing.wait_stream(copying)
        return batch

    def _with(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        def changed(video: DenoiserInput) -> DenoiserInput:
            tensors: dict[str, Any] = {
                name: change(each) for name, each in vars(video).items() if torch.is_tensor(each)
            }
            return replace(video, **tensors)

        examples = [replace(each, video=changed(each.video), target=change(each.target)) for each in self.examples]
        return Batch(examples, change(self.shares))


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@dataclass(frozen=True)
class Step:
    """This rank's batches of one optimiser step."""

    batches: list[Batch]
    order_state: dict[str, Any]  # after this step


class Loader:
    """Makes batches in threads, which spend their time in parquet and tensor calls, without the interpreter's lock."""

    def __init__(self, data: TrainingData, settings: TrainSettings, world: World) -> None:
        self._data, self._settings, self._world = data, settings, world
        self._thread = threading.local()

    def steps(self, order: Order, count: int) -> Generator[Step]:
        def planned() -> Iterator[tuple[list[Pass], dict[str, Any]]]:
            for _ in range(count):
                yield next(order), order.state

        def read(plan: tuple[list[Pass], dict[str, Any]]) -> Step:
            passes, state = plan
            total = sum(order.weight(sample) for each in passes for sample in each)
            ours = passes[self._world.data_rank :: self._world.data_size]
            batches = [self._batch(each, [order.weight(sample) / total for sample in each]) for each in ours]
            if self._world.device.type != "cuda":
                return Step(batches, state)
            with torch.cuda.device(self._world.device):  # or each rank's threads would start CUDA on the first GPU
                return Step([batch.pinned() for batch in batches], state)

        workers = self._settings.dataloader_num_workers
        return prefetch_map(read, planned(), workers, threads=1 if self._settings.loader == "streaming" else workers)

    def held_out(self) -> Iterator[Batch]:
        """Yield the held-out samples with fixed noise. Ranks make equally many passes, so some count for nothing."""
        samples, world = self._data.held_out, self._world
        for at in range(world.data_rank, -(-len(samples) // world.data_size) * world.data_size, world.data_size):
            yield self._batch([Reference(*samples[at % len(samples)], _HELD_OUT)], [(at < len(samples)) / len(samples)])

    def _batch(self, samples: Pass, shares: Sequence[float]) -> Batch:
        return Batch([self._example(sample) for sample in samples], torch.tensor(shares))

    def _example(self, sample: Reference) -> Example:
        if not hasattr(self._thread, "datasets"):
            self._thread.datasets = [copy.copy(source.dataset) for source in self._data.sources]
        row = self._thread.datasets[sample.source][sample.position]
        seed = seed_of(self._settings.seed, row["id"], f"training {sample.source} {sample.epoch}")
        random = torch.Generator().manual_seed(seed)
        return self._data.objective.example(row, random, held_out=sample.epoch == _HELD_OUT)
