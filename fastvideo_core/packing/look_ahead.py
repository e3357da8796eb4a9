"""The samples that wait for a place in a pack."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fastvideo_core.packing.budget import Size
from fastvideo_core.packing.mixer import Reference


class Waiting(NamedTuple):
    """A sample in the look-ahead. They sort by length, and among equals with the oldest last."""

    tokens: int
    seniority: int
    loss_tokens: int
    reference: Reference


class LookAhead:
    """The waiting samples. A sample is ready only when none from an earlier epoch of its source waits.

    So a source's passes follow one another, and a small source cannot fill a pack with copies of its longest sample.
    """

    def __init__(self) -> None:
        self._by_age: dict[int, Waiting] = {}
        self._ready: list[Waiting] = []  # sorted
        self._ready_counts = Counter[int]()
        self._epochs: dict[int, int] = {}  # of each source's ready samples
        self._held = defaultdict[int, list[Waiting]](list)  # for each source, oldest first
        self._seniorities = itertools.count(0, -1)

    def __len__(self) -> int:
        return len(self._by_age)

    def __iter__(self) -> Iterator[Waiting]:
        """Iterate from the oldest."""
        return iter(self._by_age.values())

    def has(self, source: int) -> bool:
        return self._ready_counts[source] > 0

    def is_ready(self, sample: Waiting) -> bool:
        return sample.reference.epoch == self._epochs[sample.reference.source]

    def add(self, reference: Reference, size: Size) -> None:
        sample = Waiting(size.tokens, next(self._seniorities), size.loss_tokens, reference)
        self._by_age[sample.seniority] = sample
        self._place(sample)

    def remove(self, sample: Waiting) -> None:
        source = sample.reference.source
        del self._by_age[sample.seniority]
        if not self.is_ready(sample):
            self._held[source].remove(sample)
            return
        del self._ready[bisect.bisect_left(self._ready, sample)]
        self._ready_counts[source] -= 1
        if not self._ready_counts[source]:
            for held in self._held.pop(source, ()):
                self._place(held)

    def longest_within(self, tokens: int, loss_tokens: int) -> Waiting | None:
        for at in reversed(range(bisect.bisect_left(self._ready, (tokens + 1,)))):
            if self._ready[at].loss_tokens <= loss_tokens:
                return self._ready[at]
        return None

    def _place(self, sample: Waiting) -> None:
        source, _, epoch = sample.reference
        if self._ready_counts[source] and epoch != self._epochs[source]:
            self._held[source].append(sample)
            return
        self._epochs[source] = epoch
        self._ready_counts[source] += 1
        bisect.insort(self._ready, sample)
