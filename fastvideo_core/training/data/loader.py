"""The order of a run's samples, which all ranks agree on, and the loader that prefetches this rank's batches.

A sample's noise, timestep and caption dropout are drawn from the seed, its id, its dataset's number and the epoch.
So the number of ranks does not change them.
"""

import copy
import math
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastvideo_core.dataset.epochs import Batches, Epochs, Occurrence
from fastvideo_core.keys import seed_of
from fastvideo_core.packing.packer import BalancedSteps, SampleRef, plan_packs
from fastvideo_core.process.prefetch import prefetch_map
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.objective import Example
from fastvideo_core.training.parallel import World
from fastvideo_core.training.settings import TrainSettings

Pass = list[SampleRef]  # the samples of one forward pass. Each `position` is a row number

_MAX_POOL_STEPS = 16  # packs are balanced between the ranks within pools of this many steps
_HELD_OUT_EPOCH = -1  # marks a reference to a held-out sample


class _BatchOrder(Iterator[list[Pass]]):
    """Shuffled batches with a fixed number of samples.

    If there are rows for regularisation, the odd positions of an epoch stand for them. They take those positions in
    turn, from one epoch to the next, so that all are used however many they are.
    """

    def __init__(self, data: TrainingData, settings: TrainSettings, passes: int) -> None:
        self._sources = data.sources
        self._batch_size = settings.train_batch_size
        self._samples, files = _list_samples(data, is_reg=False)
        reg_samples, _ = _list_samples(data, is_reg=True)
        self._reg_samples = np.random.default_rng(seed_of(settings.seed, "", "regularisation")).permutation(reg_samples)
        files = np.repeat(files, data.samples // len(files))
        epochs = Epochs(data.samples, settings.seed, files if settings.loader == "streaming" else None)
        self._batches = Batches(epochs, self._tokens_of, passes * self._batch_size)

    def __next__(self) -> list[Pass]:
        samples = list(map(self._sample_of, next(self._batches)))
        return [samples[start : start + self._batch_size] for start in range(0, len(samples), self._batch_size)]

    def _sample_of(self, occurrence: Occurrence) -> SampleRef:
        position, epoch = occurrence
        samples = self._samples
        if len(self._reg_samples):
            position, is_reg = divmod(position, 2)
            if is_reg:
                samples = self._reg_samples
                epoch, position = divmod(epoch * len(self._samples) + position, len(samples))
        source, row, repeat = samples[position].tolist()
        return SampleRef(source, row, epoch * int(self._sources[source].row_repeats[row]) + repeat)

    def _tokens_of(self, occurrence: Occurrence) -> int:
        sample = self._sample_of(occurrence)
        return int(self._sources[sample.source].tokens[sample.position])

    @property
    def state(self) -> dict[str, Any]:
        return self._batches.state

    def restore(self, state: Mapping[str, Any]) -> None:
        self._batches.restore(state)

    def weight(self, sample: SampleRef) -> int:
        return 1


def _list_samples(data: TrainingData, *, is_reg: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """List each repeat of each row as [dataset, row, repeat], with its file's number. Each repeat has its own files."""
    samples = []
    files = []
    file_count = 0
    for number, source in enumerate(data.sources):
        rows = source.training_rows(is_reg=is_reg)
        lengths = source.dataset.file_lengths
        file_of_row = np.repeat(np.arange(len(lengths)), lengths)
        for repeat in range(source.row_repeats[rows].max(initial=1)):
            rows = rows[source.row_repeats[rows] > repeat]
            samples.append(np.stack(np.broadcast_arrays(number, rows, repeat), axis=1))
            files.append(file_count + file_of_row[rows])
            file_count += len(lengths)
    return np.concatenate(samples), np.concatenate(files)


class _RowGroup(NamedTuple):
    """The training rows of one dataset that are drawn equally often."""

    source: int
    rows: NDArray[np.int64]
    weight: float  # its samples in an epoch


def _row_groups(data: TrainingData) -> Iterator[_RowGroup]:
    samples, _ = data.totals(is_reg=False)
    for is_reg in (False, True):
        total, _ = data.totals(is_reg=is_reg)
        for number, source in enumerate(data.sources):
            rows = source.training_rows(is_reg=is_reg)
            for repeats in np.unique(source.row_repeats[rows]).tolist():
                group = rows[source.row_repeats[rows] == repeats]
                yield _RowGroup(number, group, repeats * len(group) * (samples / total))


class _PackOrder(Iterator[list[Pass]]):
    """Packs samples up to a token limit. Losses are weighted by tokens, or a video would count as little as a still."""

    def __init__(self, data: TrainingData, settings: TrainSettings, passes: int) -> None:
        assert settings.pack_tokens
        self._sources = data.sources
        self._groups = list(_row_groups(data))  # the packer's sources
        lengths = [data.sources[group.source].tokens[group.rows].tolist() for group in self._groups]
        weights = [group.weight for group in self._groups]
        self._packer = plan_packs(lengths, settings.pack_tokens, settings.seed, weights=weights)
        # Keep a pool within one epoch, or balancing would put the equally long copies of a sample into one step.
        pool_steps = min(_MAX_POOL_STEPS, max(1, data.tokens // settings.pack_tokens // passes))
        self._steps = BalancedSteps(self._packer, passes, settings.seed, pool_steps if passes > 1 else 1)

    def __next__(self) -> list[Pass]:
        return [sorted(map(self._with_row, pack.references), key=self.weight) for pack in next(self._steps)]

    @property
    def state(self) -> dict[str, Any]:
        return {"packer": self._packer.state_dict(), "steps": self._steps.state_dict()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._packer.load_state_dict(state["packer"])
        self._steps.load_state_dict(state["steps"])

    def weight(self, sample: SampleRef) -> int:
        return int(self._sources[sample.source].tokens[sample.position])

    def _with_row(self, sample: SampleRef) -> SampleRef:
        """Turn a position in a group into a row number of a dataset."""
        group = self._groups[sample.source]
        return SampleRef(group.source, int(group.rows[sample.position]), sample.epoch)


def make_sample_order(data: TrainingData, settings: TrainSettings, data_ranks: int) -> _BatchOrder | _PackOrder:
    """Return an endless iterator over training steps. Each item lists the forward passes of all ranks.

    Its `state` is JSON that `restore` accepts under any number of passes. `weight` is a sample's weight in the loss.
    """
    passes = data_ranks * settings.gradient_accumulation_steps
    return (_PackOrder if settings.pack_tokens else _BatchOrder)(data, settings, passes)


@dataclass(frozen=True)
class Batch:
    """The examples of one forward pass."""

    examples: list[Example]
    shares: Tensor  # each example's weight in the mean loss over all ranks and passes

    def pinned(self) -> "Batch":
        return self._map_tensors(Tensor.pin_memory)

    def to(self, device: torch.device) -> "Batch":
        """Copy the batch to a device. Pinned tensors are copied on a separate stream, during the previous pass."""
        if not self.shares.is_cpu or not self.shares.is_pinned():
            return self._map_tensors(lambda tensor: tensor.to(device))
        compute_stream = torch.cuda.current_stream(device)
        copy_stream = _copying_stream(device)

        def send_to_device(tensor: Tensor) -> Tensor:
            tensor = tensor.to(device, non_blocking=True)
            tensor.record_stream(compute_stream)
            return tensor

        with torch.cuda.stream(copy_stream):
            batch = self._map_tensors(send_to_device)
        compute_stream.wait_stream(copy_stream)
        return batch

    def _map_tensors(self, transform: Callable[[Tensor], Any]) -> "Batch":
        examples = []
        for example in self.examples:
            tensors = {name: transform(value) for name, value in vars(example.video).items() if torch.is_tensor(value)}
            appended = tuple(clean._replace(latents=transform(clean.latents)) for clean in example.video.appended)
            video = replace(example.video, **tensors, appended=appended)
            own = {name: transform(value) for name, value in vars(example).items() if torch.is_tensor(value)}
            examples.append(replace(example, video=video, **own))
        return Batch(examples, transform(self.shares))


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@dataclass(frozen=True)
class StepBatches:
    """This rank's batches of one optimiser step."""

    batches: list[Batch]
    order_state: dict[str, Any]  # after this step


class Loader:
    """Builds batches in threads, which suffice because parquet and tensor calls release the GIL."""

    def __init__(self, data: TrainingData, settings: TrainSettings, world: World) -> None:
        self._data = data
        self._settings = settings
        self._world = world
        self._thread = threading.local()

    def steps(self, order: _BatchOrder | _PackOrder, count: int) -> Generator[StepBatches]:
        """Yield this rank's batches for the next `count` steps, reading ahead."""

        def read(plan: tuple[list[Pass], dict[str, Any]]) -> StepBatches:
            passes, state = plan
            total = sum(order.weight(sample) for samples in passes for sample in samples)
            rank_passes = passes[self._world.data_rank :: self._world.data_size]
            batches = [self._batch(refs, [order.weight(ref) / total for ref in refs]) for refs in rank_passes]
            if self._world.device.type != "cuda":
                return StepBatches(batches, state)
            with torch.cuda.device(self._world.device):  # or each rank's threads would start CUDA on the first GPU
                return StepBatches([batch.pinned() for batch in batches], state)

        plans = ((next(order), order.state) for _ in range(count))
        workers = self._settings.dataloader_num_workers
        return prefetch_map(read, plans, workers, threads=1 if self._settings.loader == "streaming" else workers)

    def held_out(self) -> Iterator[Batch]:
        """Yield held-out batches, with fixed noise. Repeats of weight 0 give every rank the same number of passes."""
        samples = self._data.held_out
        ranks = self._world.data_size
        padded_count = math.ceil(len(samples) / ranks) * ranks
        for index in range(self._world.data_rank, padded_count, ranks):
            source, position = samples[index % len(samples)]
            share = 1 / len(samples) if index < len(samples) else 0.0
            yield self._batch([SampleRef(source, position, _HELD_OUT_EPOCH)], [share])

    def _batch(self, samples: Pass, shares: Sequence[float]) -> Batch:
        return Batch([self._example(sample) for sample in samples], torch.tensor(shares))

    def _example(self, sample: SampleRef) -> Example:
        if not hasattr(self._thread, "datasets"):
            self._thread.datasets = [copy.copy(source.dataset) for source in self._data.sources]
        row = self._thread.datasets[sample.source][sample.position]
        seed = seed_of(self._settings.seed, row["id"], f"training {sample.source} {sample.epoch}")
        random = torch.Generator().manual_seed(seed)
        return self._data.objective.example(row, random, held_out=sample.epoch == _HELD_OUT_EPOCH)
