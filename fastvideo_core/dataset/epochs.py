"""The order of training: one stream of shuffled epochs, cut into global batches, so that no sample is dropped."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.keys import seed_of

OPEN_FILES = 16


class Occurrence(NamedTuple):
    """One sample in one epoch."""

    position: int  # among the samples
    epoch: int


class Epochs(Iterator[Occurrence]):
    """Every sample once, again and again, in an order that follows only the seed and the epoch.

    `files` gives each sample's file, and makes the order one that can be streamed: files are shuffled, a few are open
    at a time, and each is read from front to back.
    """

    def __init__(self, size: int, seed: int, files: Sequence[int] | None = None, drawn: int = 0) -> None:
        self._size = size
        self._seed = seed
        self._files = files
        self._order: tuple[int, NDArray[np.int64]] | None = None
        self.drawn = drawn

    @property
    def epoch(self) -> int:
        """The epoch of the next sample."""
        return self.drawn // self._size

    def __next__(self) -> Occurrence:
        epoch, at = divmod(self.drawn, self._size)
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, self._shuffled(np.random.default_rng(seed_of(self._seed, str(epoch), "shuffle")))
        self.drawn += 1
        return Occurrence(int(self._order[1][at]), epoch)

    def _shuffled(self, random: np.random.Generator) -> NDArray[np.int64]:
        if self._files is None:
            return random.permutation(self._size)
        files = np.asarray(self._files)
        turns = random.random(self._size)
        turns[np.argsort(files, kind="stable")] = turns[np.lexsort((turns, files))]  # rising within each file
        return np.lexsort((turns, random.permutation(files.max() + 1)[files] // OPEN_FILES))


class Batches(Iterator[list[Occurrence]]):
    """Global batches of one bucket each, so that no rank waits for another's larger samples.

    What is left over at the end of an epoch forms mixed batches. Neither depends on how ranks share a batch out, and
    the size may change when `state` is restored.
    """

    def __init__(self, epochs: Epochs, buckets: Sequence[int], size: int) -> None:
        self._epochs = epochs
        self._buckets = buckets
        self._size = size
        self._waiting = defaultdict[int, list[Occurrence]](list)

    @property
    def state(self) -> dict[str, Any]:
        return {"drawn": self._epochs.drawn, "waiting": self._all_waiting()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._epochs.drawn = state["drawn"]
        self._wait([Occurrence(*each) for each in state["waiting"]])

    def __next__(self) -> list[Occurrence]:
        while True:
            for queue in self._waiting.values():
                if len(queue) >= self._size:
                    batch = queue[: self._size]
                    queue[:] = queue[self._size :]
                    return batch
            if any(queue and queue[0].epoch < self._epochs.epoch for queue in self._waiting.values()):
                left = self._all_waiting()
                self._wait(left[self._size :])
                return left[: self._size] + [next(self._epochs) for _ in range(self._size - len(left))]
            drawn = next(self._epochs)
            self._waiting[self._buckets[drawn.position]].append(drawn)

    def _all_waiting(self) -> list[Occurrence]:
        return [each for bucket in sorted(self._waiting) for each in self._waiting[bucket]]

    def _wait(self, occurrences: Sequence[Occurrence]) -> None:
        self._waiting.clear()
        for each in occurrences:
            self._waiting[self._buckets[each.position]].append(each)
