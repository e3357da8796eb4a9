"""The order of training: one stream of shuffled epochs, cut into global batches, so that no sample is dropped."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.keys import seed_of


class Occurrence(NamedTuple):
    position: int  # in the dataset
    epoch: int


class SampleStream:
    """A step's samples depend only on the seed and the step, not on how ranks share them out."""

    def __init__(self, size: int, global_batch: int, seed: int) -> None:
        self._size, self._global_batch, self._seed = size, global_batch, seed

    def step(self, step: int) -> list[Occurrence]:
        """The global batch of a step, counted from 0."""
        places = (divmod(at, self._size) for at in range(step * self._global_batch, (step + 1) * self._global_batch))
        return [Occurrence(int(_order(self._size, self._seed, epoch)[at]), epoch) for epoch, at in places]

    def shares(self, steps: range, rank: int, ranks: int) -> Iterator[list[Occurrence]]:
        return (self.step(step)[rank::ranks] for step in steps)


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng(seed_of(seed, str(epoch), "shuffle")).permutation(size)
