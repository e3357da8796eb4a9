"""Plans packs from token counts alone, without torch. `Mixer` decides the order in which samples arrive, `Packer` which
samples share a pack, and `BalancedSteps` which packs share a training step.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.errors import RequestError
from fastvideo_core.keys import seed_of, uniform
from fastvideo_core.packing.settings import PackLimits, TokenCount

_MAX_PASSED_OVER = 200  # the oldest sample is refused after this many packs have had no room for it
_MAX_REFUSED_IN_A_ROW = 1000  # after this many refusals from one source, the packer gives up


class SampleRef(NamedTuple):
    """One sample of one source, in one epoch."""

    source: int
    position: int  # in the source
    epoch: int


class WeightedSource(NamedTuple):
    name: str
    size: int
    weight: float = 1.0  # in samples, relative to the other sources


@dataclass(eq=False)
class Mixer:
    """Interleaves weighted sources.

    Always draws from the source that is furthest behind its weight, so the proportions are exact, not just expected.
    With N `readers`, reader number `reader` takes every Nth sample of each source. Together the readers see each sample
    once in each epoch, even if a source has fewer than N samples. `drawn`, a count for each source, is the whole state.
    """

    sources: Sequence[WeightedSource]
    seed: int
    epochs: int | None = None  # None for no end
    reader: int = 0
    readers: int = 1

    def __post_init__(self) -> None:
        # Random offsets to each source's progress, or every reader would draw from a rare source in the same step.
        self._phases = [uniform(self.seed, f"{self.reader} {source}", "mixing") for source in range(len(self.sources))]
        self._orders: dict[int, tuple[int, NDArray[np.int64]]] = {}  # by source: an epoch, and its shuffled positions
        self.epoch_limit = math.inf if self.epochs is None else self.epochs
        self.seek([0] * len(self.sources))

    def seek(self, drawn: Sequence[int]) -> None:
        self.drawn = list(drawn)
        self._turns = [self._next_turn(source) for source in range(len(self.sources))]

    def draw(self) -> SampleRef | None:
        """Draw the next sample, or None once every source has had its epochs."""
        turn = min(self._turns)
        return None if turn == math.inf else self._advance(self._turns.index(turn))

    def draw_from(self, sources: Iterable[int]) -> SampleRef:
        """Draw a sample out of turn, which counts towards its source's share. It may be from beyond the last epoch."""
        return self._advance(min(sources, key=lambda source: (self._turns[source], self._progress(source))))

    def _advance(self, source: int) -> SampleRef:
        epoch, index = self._epoch_and_offset(source)
        if source not in self._orders or self._orders[source][0] != epoch:
            generator = np.random.default_rng(seed_of(self.seed, f"{source} {epoch}", "shuffle"))
            self._orders[source] = epoch, generator.permutation(self.sources[source].size)
        self.drawn[source] += 1
        self._turns[source] = self._next_turn(source)
        return SampleRef(source, self._orders[source][1].item(index), epoch)

    def _epoch_and_offset(self, source: int) -> tuple[int, int]:
        return divmod(self.drawn[source] * self.readers + self.reader, self.sources[source].size)

    def _progress(self, source: int) -> float:
        return (self.drawn[source] + self._phases[source]) / self.sources[source].weight

    def _next_turn(self, source: int) -> float:
        """Return a source's priority, lowest first, or infinity once it has had all its epochs."""
        return self._progress(source) if self._epoch_and_offset(source)[0] < self.epoch_limit else math.inf


class WaitingSample(NamedTuple):
    """A sample in the look-ahead buffer. The tuples sort by length, and among equal lengths with the oldest last."""

    tokens: int
    seniority: int  # 0 for the first sample to arrive, and lower for each later one
    loss_tokens: int
    reference: SampleRef


class LookAhead:
    """The buffer of waiting samples. A sample is "held" while one from an earlier epoch of its source still waits.

    The others are "ready". So epochs do not mix, and a small source cannot fill a pack with copies of one sample.
    """

    def __init__(self) -> None:
        self._by_age: dict[int, WaitingSample] = {}
        self._ready: list[WaitingSample] = []  # sorted
        self._ready_counts = Counter[int]()
        self._epochs: dict[int, int] = {}  # of each source's ready samples
        self._held = defaultdict[int, list[WaitingSample]](list)  # for each source, oldest first
        self._seniorities = itertools.count(0, -1)

    def __len__(self) -> int:
        return len(self._by_age)

    def __iter__(self) -> Iterator[WaitingSample]:
        """Iterate from the oldest."""
        return iter(self._by_age.values())

    def has_ready_sample(self, source: int) -> bool:
        return self._ready_counts[source] > 0

    def is_ready(self, sample: WaitingSample) -> bool:
        return sample.reference.epoch == self._epochs[sample.reference.source]

    def add(self, reference: SampleRef, size: TokenCount) -> None:
        sample = WaitingSample(size.tokens, next(self._seniorities), size.loss_tokens, reference)
        self._by_age[sample.seniority] = sample
        self._enqueue(sample)

    def remove(self, sample: WaitingSample) -> None:
        source = sample.reference.source
        del self._by_age[sample.seniority]
        if not self.is_ready(sample):
            self._held[source].remove(sample)
            return
        del self._ready[bisect.bisect_left(self._ready, sample)]
        self._ready_counts[source] -= 1
        if not self._ready_counts[source]:
            for held in self._held.pop(source, ()):
                self._enqueue(held)

    def longest_that_fits(self, tokens: int, loss_tokens: int) -> WaitingSample | None:
        """Return the longest ready sample within both limits, or None."""
        for index in reversed(range(bisect.bisect_left(self._ready, (tokens + 1,)))):
            if self._ready[index].loss_tokens <= loss_tokens:
                return self._ready[index]
        return None

    def _enqueue(self, sample: WaitingSample) -> None:
        source, _, epoch = sample.reference
        if self._ready_counts[source] and epoch != self._epochs[source]:
            self._held[source].append(sample)
            return
        self._epochs[source] = epoch
        self._ready_counts[source] += 1
        bisect.insort(self._ready, sample)


class PackPlan(NamedTuple):
    """The samples of one pack and their lengths, before any tensor is read."""

    references: tuple[SampleRef, ...]
    lengths: tuple[int, ...]

    @property
    def tokens(self) -> int:
        return sum(self.lengths)


@dataclass(eq=False)
class Packer(Iterator[PackPlan]):
    """Fills packs from a mixer.

    Opens each pack with the oldest waiting sample, so that none starves, then adds the longest that fits. Every pack
    has a sample from each set of sources in `required`. For a sample that no pack can hold, `refuse` is called
    with the reason. It may raise; if it returns, the sample is left out.
    """

    _mixer: Mixer
    _limits: PackLimits
    _measure: Callable[[SampleRef], TokenCount]
    _refuse: Callable[[SampleRef, str], None]
    _required: Sequence[Collection[int]] = ()

    def __post_init__(self) -> None:
        self._required = sorted(self._required, key=len)  # small sets first: their sample may satisfy a larger set
        self._look_ahead = LookAhead()
        self._passed_over = Counter[SampleRef]()  # how often a younger sample has opened a pack instead
        self._refused_in_a_row = [0] * len(self._mixer.sources)

    def __next__(self) -> PackPlan:
        pack = self._start_pack()
        for sample in pack:
            self._take(sample)
        limits = self._limits
        room, loss_room = self._room(pack)
        spare = limits.max_tokens - (limits.target_tokens or limits.max_tokens)  # room that may be left unfilled
        while room > spare:
            self._refill()
            longest = self._look_ahead.longest_that_fits(room, loss_room)
            if longest is None:
                break
            self._take(longest)
            pack.append(longest)
            room -= longest.tokens
            loss_room -= longest.loss_tokens
        return PackPlan(tuple([sample.reference for sample in pack]), tuple([sample.tokens for sample in pack]))

    def state_dict(self) -> dict[str, Any]:
        """Return plain JSON values: a count for each source, and a reference for each waiting sample."""
        return {
            "drawn": list(self._mixer.drawn),
            "waiting": [[*sample.reference, self._passed_over[sample.reference]] for sample in self._look_ahead],
            "refused_in_a_row": list(self._refused_in_a_row),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._mixer.seek(state["drawn"])
        self._look_ahead = LookAhead()
        self._passed_over = Counter()
        self._refused_in_a_row = list(state["refused_in_a_row"])
        for source, position, epoch, passed_over in state["waiting"]:
            reference = SampleRef(source, position, epoch)
            self._admit(reference)
            self._passed_over[reference] = passed_over

    def _start_pack(self) -> list[WaitingSample]:
        """Return a pack's first samples: the oldest that leaves room for the required samples, and those samples."""
        while True:
            self._refill()
            oldest = next(filter(self._is_within_epochs, self._look_ahead), None)
            if oldest is None:
                raise StopIteration
            if not self._required:
                return [oldest]
            if self._passed_over[oldest.reference] < _MAX_PASSED_OVER:
                pack = self._start_pack_with_required()
                if pack:
                    return pack
            self._look_ahead.remove(oldest)
            self._passed_over.pop(oldest.reference, None)
            self._leave_out(
                oldest.reference,
                f"has {oldest.tokens} tokens, and found no room beside the samples that every pack must have. "
                "Raise max_tokens or max_loss_tokens, or require fewer groups",
                others_may_fit=False,
            )

    def _start_pack_with_required(self) -> list[WaitingSample] | None:
        # First try the ready samples. If no combination fits, draw more candidates and accept any epoch.
        for min_candidates, ready_only in ((1, True), (self._limits.look_ahead, False)):
            for sources in self._required:
                while sum(sample.reference.source in sources for sample in self._look_ahead) < min_candidates:
                    self._admit(self._mixer.draw_from(sources))
            ready = list(filter(self._look_ahead.is_ready, self._look_ahead))
            candidates = sorted(ready if ready_only else self._look_ahead)
            openers = list(filter(self._is_within_epochs, ready))
            for index, opener in enumerate(openers):
                if pack := self._add_required(opener, candidates):
                    self._passed_over.update(sample.reference for sample in openers[:index])
                    return pack
        return None

    def _add_required(
        self, opener: WaitingSample, shortest_first: Sequence[WaitingSample]
    ) -> list[WaitingSample] | None:
        """Return `opener` with a sample from each required set of sources, or None if they do not fit together."""
        pack = [opener]
        unmet = [sources for sources in self._required if opener.reference.source not in sources]
        while unmet:
            room, loss_room = self._room(pack)
            # Add the shortest samples, but for the last set the longest that fits, to save short ones for later packs.
            for sample in reversed(shortest_first) if len(unmet) == 1 else shortest_first:
                if sample.tokens <= room and sample.loss_tokens <= loss_room and sample.reference.source in unmet[0]:
                    break
            else:
                return None
            pack.append(sample)
            unmet = [sources for sources in unmet if sample.reference.source not in sources]
        return pack

    def _take(self, sample: WaitingSample) -> None:
        self._look_ahead.remove(sample)
        self._passed_over.pop(sample.reference, None)
        self._refused_in_a_row[sample.reference.source] = 0

    def _room(self, pack: Sequence[WaitingSample]) -> tuple[int, int]:
        """Return how many more tokens, and tokens with a loss, the pack can take."""
        tokens = sum(sample.tokens for sample in pack)
        loss_tokens = sum(sample.loss_tokens for sample in pack)
        return self._limits.max_tokens - tokens, self._limits.max_loss_tokens - loss_tokens

    def _is_within_epochs(self, sample: WaitingSample) -> bool:
        """Samples past the epoch limit are drawn only to complete a pack with a required source, and open no pack."""
        return sample.reference.epoch < self._mixer.epoch_limit

    def _refill(self) -> None:
        while len(self._look_ahead) < self._limits.look_ahead:
            reference = self._mixer.draw()
            if reference is None:
                return
            self._admit(reference)

    def _admit(self, reference: SampleRef) -> None:
        size = self._measure(reference)
        if reason := self._limits.why_it_cannot_fit(size):
            self._leave_out(reference, reason, others_may_fit=self._look_ahead.has_ready_sample(reference.source))
        else:
            self._look_ahead.add(reference, size)

    def _leave_out(self, reference: SampleRef, reason: str, *, others_may_fit: bool) -> None:
        self._refuse(reference, reason)
        self._refused_in_a_row[reference.source] += 1
        if self._refused_in_a_row[reference.source] >= _MAX_REFUSED_IN_A_ROW and not others_may_fit:
            raise RequestError(
                f"Nothing in {self._mixer.sources[reference.source].name} fits a pack: {_MAX_REFUSED_IN_A_ROW} "
                f"samples in a row were left out. The last {reason}."
            )


def plan_packs(
    lengths: Sequence[Sequence[int]],
    max_tokens: int,
    seed: int,
    *,
    weights: Sequence[float] | None = None,
    epochs: int | None = None,
) -> Packer:
    """Plan packs from the token lengths of each source's samples, without end unless `epochs` is given.

    Weights are in samples, and by default each source's size. The caller checks that no source is empty.
    """
    limits = PackLimits.parse({"max_tokens": max_tokens})
    sizes = [len(source_lengths) for source_lengths in lengths]
    weights = sizes if weights is None else weights
    sources = [WeightedSource(f"Source {index}", size, weights[index]) for index, size in enumerate(sizes)]

    def measure(reference: SampleRef) -> TokenCount:
        return TokenCount(int(lengths[reference.source][reference.position]))

    def refuse(reference: SampleRef, reason: str) -> None:
        raise RequestError(f"Sample {reference.position} of source {reference.source} {reason}.")

    return Packer(Mixer(sources, seed, epochs=epochs), limits, measure, refuse)


class BalancedSteps(Iterator[tuple[PackPlan, ...]]):
    """Takes a pool of packs, sorts it by attention cost (query-key pairs), cuts it into steps and shuffles those.

    A pool holds `pool_steps` steps of `per_step` packs. The shuffle depends only on the seed and the pool's number, so
    ranks that plan independently still have their costly packs in the same steps. The last step may be short.
    """

    def __init__(self, packs: Iterable[PackPlan], per_step: int, seed: int, pool_steps: int) -> None:
        assert min(per_step, pool_steps) > 0
        self._packs = iter(packs)
        self._per_step = per_step
        self._seed = seed
        self._pool_steps = pool_steps
        self._pools = 0
        self._pending: list[PackPlan] = []

    def __next__(self) -> tuple[PackPlan, ...]:
        if len(self._pending) < self._per_step:
            self._pending = [pack for step in self._next_pool() for pack in step]
        if not self._pending:
            raise StopIteration
        step = self._pending[: self._per_step]
        self._pending = self._pending[self._per_step :]
        return tuple(step)

    def state_dict(self) -> dict[str, Any]:
        """Return the rest of the pool as plain JSON, for steps of any size. Save the packer's state beside it."""
        pending = [[[*reference, length] for reference, length in zip(*pack, strict=True)] for pack in self._pending]
        return {"pools": self._pools, "pending": pending}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._pools = state["pools"]
        self._pending = []
        for samples in state["pending"]:
            references = tuple(SampleRef(*sample[:-1]) for sample in samples)
            self._pending.append(PackPlan(references, tuple(sample[-1] for sample in samples)))

    def _next_pool(self) -> list[tuple[PackPlan, ...]]:
        size = self._per_step
        pool = itertools.islice(itertools.chain(self._pending, self._packs), size * self._pool_steps)
        by_cost = sorted(pool, key=lambda pack: sum(length * length for length in pack.lengths), reverse=True)
        steps = [tuple(by_cost[index : index + size]) for index in range(0, len(by_cost), size)]
        full_steps = len(by_cost) // size
        if full_steps > 1:
            order = np.random.default_rng(seed_of(self._seed, str(self._pools), "steps")).permutation(full_steps)
            steps[:full_steps] = [steps[index] for index in order]
        self._pools += 1
        return steps
