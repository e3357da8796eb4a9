"""Which samples each forward pass of each step takes. It is planned from their sizes alone, the same on every rank."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from fastvideo_core.dataset.stream import Batches, Epochs
from fastvideo_core.packing.mixer import Reference
from fastvideo_core.packing.packer import plan_packs
from fastvideo_core.packing.steps import balanced_steps
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.settings import TrainSettings

Pass = list[Reference]  # a reference's position is its row

_POOL_STEPS = 16


class Order(Protocol):
    """An endless sequence of steps."""

    def __next__(self) -> list[Pass]:
        """Return the passes of all ranks in the next step."""

    @property
    def state(self) -> dict[str, Any]:
        """The place in the order, as JSON values. It can be restored under another number of passes."""

    def restore(self, state: Mapping[str, Any]) -> None: ...

    def weight(self, sample: Reference) -> int:
        """Return a sample's weight in the mean that is its step's loss."""


def order_for(data: TrainingData, settings: TrainSettings, data_ranks: int) -> Order:
    passes = data_ranks * settings.gradient_accumulation_steps
    return (_Packed if settings.pack_tokens else _Batched)(data, settings, passes)


class _Batched(Iterator[list[Pass]]):
    def __init__(self, data: TrainingData, settings: TrainSettings, passes: int) -> None:
        self._sources, self._batch_size = data.sources, settings.train_batch_size
        columns, files = [], 0
        for number, source in enumerate(data.sources):
            rows, lengths = source.training, source.dataset.file_lengths
            for copy in range(source.repeats):
                file = files + np.repeat(np.arange(len(lengths)), lengths)[rows]
                columns.append(np.stack(np.broadcast_arrays(number, rows, copy, source.tokens[rows], file)))
                files += len(lengths)
        *self._places, tokens, in_file = np.concatenate(columns, axis=1)
        epochs = Epochs(data.samples, settings.seed, in_file if settings.loader == "streaming" else None)
        self._batches = Batches(epochs, tokens.tolist(), passes * self._batch_size)

    def __next__(self) -> list[Pass]:
        samples = []
        for position, epoch in next(self._batches):
            source, row, copy = (int(column[position]) for column in self._places)
            samples.append(Reference(source, row, epoch * self._sources[source].repeats + copy))
        return [samples[at : at + self._batch_size] for at in range(0, len(samples), self._batch_size)]

    @property
    def state(self) -> dict[str, Any]:
        return self._batches.state

    def restore(self, state: Mapping[str, Any]) -> None:
        self._batches.restore(state)

    def weight(self, sample: Reference) -> int:
        return 1


class _Packed(Iterator[list[Pass]]):
    """Packs, whose loss is averaged per token. Per sample, one among many stills would count for too little."""

    def __init__(self, data: TrainingData, settings: TrainSettings, passes: int) -> None:
        assert settings.pack_tokens
        self._sources = data.sources
        lengths = [source.tokens[source.training].tolist() for source in data.sources]
        weights = [source.repeats * len(source.training) for source in data.sources]
        self._packer = plan_packs(lengths, settings.pack_tokens, settings.seed, weights=weights)
        # A pool of several epochs would put the copies of one sample, which cost alike, into one step.
        pool_steps = min(_POOL_STEPS, max(1, data.tokens // settings.pack_tokens // passes))
        self._steps = balanced_steps(self._packer, passes, settings.seed, pool_steps)

    def __next__(self) -> list[Pass]:
        return [sorted(map(self._by_row, pack.references), key=self.weight) for pack in next(self._steps)]

    @property
    def state(self) -> dict[str, Any]:
        return {"packer": self._packer.state_dict(), "steps": self._steps.state_dict()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._packer.load_state_dict(state["packer"])
        self._steps.load_state_dict(state["steps"])

    def weight(self, sample: Reference) -> int:
        return int(self._sources[sample.source].tokens[sample.position])

    def _by_row(self, sample: Reference) -> Reference:
        return sample._replace(position=int(self._sources[sample.source].training[sample.position]))
