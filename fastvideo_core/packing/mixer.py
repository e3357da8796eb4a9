"""The order in which samples arrive: each source is a stream of shuffled epochs, and weights interleave them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.errors import RequestError
from fastvideo_core.keys import seed_of, uniform


class Reference(NamedTuple):
    """One sample of one source, in one epoch."""

    source: int
    position: int  # in the source
    epoch: int


@dataclass(frozen=True)
class Stream:
    """A source as the mixer sees it: its size and its weight."""

    name: str
    size: int
    weight: float = 1.0  # in samples, relative to the other streams

    def __post_init__(self) -> None:
        if self.size < 1:
            raise RequestError(f"{self.name} has no samples. Give it some, or leave it out.")
        if not 0 < self.weight < math.inf:
            raise RequestError(f"{self.name} has the weight {self.weight}. Give a positive one, or leave it out.")


class Mixer:
    """Interleaves weighted sources.

    Always draws from the source that is furthest behind its weight, so shares are exact and not just expected. Reader
    `reader` of `readers` takes every `readers`-th sample of each stream. Between them they see each sample once in each
    epoch, even of a source with fewer samples than there are readers. `drawn` is the whole state.
    """

    def __init__(
        self, streams: Sequence[Stream], seed: int, *, epochs: int | None = None, reader: int = 0, readers: int = 1
    ) -> None:
        if not streams:
            raise RequestError("There is nothing to pack. Give at least one source.")
        self.streams = tuple(streams)
        self.epochs = math.inf if epochs is None else epochs
        self._seed, self._reader, self._readers = seed, reader, readers
        self._sources = range(len(streams))
        # Without these, every reader would turn to a rare source in the same step.
        self._phases = [uniform(seed, f"{reader} {source}", "mixing") for source in self._sources]
        self._orders: dict[int, tuple[int, NDArray[np.int64]]] = {}
        self.seek([0] * len(streams))

    def seek(self, drawn: Sequence[int]) -> None:
        self.drawn = list(drawn)
        self._due = [self._due_at(source) for source in self._sources]

    def draw(self) -> Reference | None:
        """Draw the next sample, or None once every source has had its epochs."""
        due = min(self._due)
        return None if due == math.inf else self._advance(self._due.index(due))

    def draw_from(self, sources: Iterable[int]) -> Reference:
        """Draw a sample out of turn, which counts towards its source's share. It may be from beyond the last epoch."""
        return self._advance(min(sources, key=lambda source: (self._due[source], self._progress(source))))

    def _advance(self, source: int) -> Reference:
        epoch, at = self._place(source)
        if source not in self._orders or self._orders[source][0] != epoch:
            generator = np.random.default_rng(seed_of(self._seed, f"{source} {epoch}", "shuffle"))
            self._orders[source] = epoch, generator.permutation(self.streams[source].size)
        self.drawn[source] += 1
        self._due[source] = self._due_at(source)
        return Reference(source, self._orders[source][1].item(at), epoch)

    def _place(self, source: int) -> tuple[int, int]:
        return divmod(self.drawn[source] * self._readers + self._reader, self.streams[source].size)

    def _progress(self, source: int) -> float:
        return (self.drawn[source] + self._phases[source]) / self.streams[source].weight

    def _due_at(self, source: int) -> float:
        return self._progress(source) if self._place(source)[0] < self.epochs else math.inf
