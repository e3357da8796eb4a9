"""Which samples share a pack, and which packs share a step. Planning sees only their lengths."""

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

_PATIENCE = 200  # packs for which the oldest sample may find no room beside the required ones
_HOPELESS = 1000  # samples of one source that are refused in a row


class SampleRef(NamedTuple):
    """One sample of one source, in one epoch."""

    source: int
    position: int  # in the source
    epoch: int


@dataclass(frozen=True)
class WeightedSource:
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
        self,
        streams: Sequence[WeightedSource],
        seed: int,
        *,
        epochs: int | None = None,
        reader: int = 0,
        readers: int = 1,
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

    def draw(self) -> SampleRef | None:
        """Draw the next sample, or None once every source has had its epochs."""
        due = min(self._due)
        return None if due == math.inf else self._advance(self._due.index(due))

    def draw_from(self, sources: Iterable[int]) -> SampleRef:
        """Draw a sample out of turn, which counts towards its source's share. It may be from beyond the last epoch."""
        return self._advance(min(sources, key=lambda source: (self._due[source], self._progress(source))))

    def _advance(self, source: int) -> SampleRef:
        epoch, at = self._place(source)
        if source not in self._orders or self._orders[source][0] != epoch:
            generator = np.random.default_rng(seed_of(self._seed, f"{source} {epoch}", "shuffle"))
            self._orders[source] = epoch, generator.permutation(self.streams[source].size)
        self.drawn[source] += 1
        self._due[source] = self._due_at(source)
        return SampleRef(source, self._orders[source][1].item(at), epoch)

    def _place(self, source: int) -> tuple[int, int]:
        return divmod(self.drawn[source] * self._readers + self._reader, self.streams[source].size)

    def _progress(self, source: int) -> float:
        return (self.drawn[source] + self._phases[source]) / self.streams[source].weight

    def _due_at(self, source: int) -> float:
        return self._progress(source) if self._place(source)[0] < self.epochs else math.inf


class Waiting(NamedTuple):
    """A sample in the look-ahead. They sort by length, and among equals with the oldest last."""

    tokens: int
    seniority: int
    loss_tokens: int
    reference: SampleRef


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

    def add(self, reference: SampleRef, size: TokenCount) -> None:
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

    def max_valid_frames(self, tokens: int, loss_tokens: int) -> Waiting | None:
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


class PackPlan(NamedTuple):
    """The samples of one pack and their lengths, before any tensor is read."""

    references: tuple[SampleRef, ...]
    lengths: tuple[int, ...]

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def attention_cost(self) -> int:
        """Pairs of a query and a key within one sample."""
        return sum(length * length for length in self.lengths)


class Packer(Iterator[PackPlan]):
    """Fills packs from a mixer.

    Opens each pack with the oldest waiting sample, so that none starves, then adds the longest that fits. Every pack
    has a sample from each set of sources in `required`. A sample that no pack can hold goes to `refuse` with the
    reason, and is left out if that returns.
    """

    def __init__(
        self,
        mixer: Mixer,
        budget: PackLimits,
        measure: Callable[[SampleRef], TokenCount],
        refuse: Callable[[SampleRef, str], None],
        required: Sequence[Collection[int]] = (),
    ) -> None:
        self._mixer, self._budget, self._measure, self._refuse = mixer, budget, measure, refuse
        self._required = sorted(required, key=len)  # a sample of a narrow set may serve a wider one too
        self._look_ahead = LookAhead()
        self._passed_over = Counter[SampleRef]()
        self._refused_in_a_row = [0] * len(mixer.streams)

    def __next__(self) -> PackPlan:
        pack = self._opening()
        for sample in pack:
            self._take(sample)
        budget = self._budget
        room, loss_room = self._room(pack)
        spare = budget.max_tokens - (budget.target_tokens or budget.max_tokens)
        while room > spare:
            self._refill()
            if (longest := self._look_ahead.max_valid_frames(room, loss_room)) is None:
                break
            self._take(longest)
            pack.append(longest)
            room, loss_room = room - longest.tokens, loss_room - longest.loss_tokens
        return PackPlan(tuple([each.reference for each in pack]), tuple([each.tokens for each in pack]))

    def state_dict(self) -> dict[str, Any]:
        """Return plain JSON values: a count for each source, and a reference for each waiting sample."""
        return {
            "drawn": list(self._mixer.drawn),
            "waiting": [[*each.reference, self._passed_over[each.reference]] for each in self._look_ahead],
            "refused_in_a_row": list(self._refused_in_a_row),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._mixer.seek(state["drawn"])
        self._look_ahead, self._passed_over = LookAhead(), Counter()
        self._refused_in_a_row = list(state["refused_in_a_row"])
        for *place, passed_over in state["waiting"]:
            self._admit(reference := SampleRef(*place))
            self._passed_over[reference] = passed_over

    def _opening(self) -> list[Waiting]:
        """The oldest sample that the required ones fit beside, and those."""
        while True:
            self._refill()
            oldest = next(filter(self._is_owed, self._look_ahead), None)
            if oldest is None:
                raise StopIteration
            if not self._required:
                return [oldest]
            if self._passed_over[oldest.reference] < _PATIENCE and (pack := self._opening_with_required()):
                return pack
            self._look_ahead.remove(oldest)
            self._passed_over.pop(oldest.reference, None)
            self._turn_away(
                oldest.reference,
                f"has {oldest.tokens} tokens, and found no room beside the samples that every pack must have. "
                "Raise max_tokens or max_loss_tokens, or require fewer groups",
                others_may_fit=False,
            )

    def _opening_with_required(self) -> list[Waiting] | None:
        # The last resort, for samples that are too long for one another, is a wider choice from any epoch.
        for choice, ready_only in ((1, True), (self._budget.look_ahead, False)):
            for sources in self._required:
                while sum(each.reference.source in sources for each in self._look_ahead) < choice:
                    self._admit(self._mixer.draw_from(sources))
            candidates = sorted(each for each in self._look_ahead if not ready_only or self._look_ahead.is_ready(each))
            openers = [each for each in self._look_ahead if self._is_owed(each) and self._look_ahead.is_ready(each)]
            for at, opener in enumerate(openers):
                if pack := self._with_required(opener, candidates):
                    self._passed_over.update(each.reference for each in openers[:at])
                    return pack
        return None

    def _with_required(self, opener: Waiting, shortest_first: Sequence[Waiting]) -> list[Waiting] | None:
        pack = [opener]
        while unmet := [each for each in self._required if not any(one.reference.source in each for one in pack)]:
            room, loss_room = self._room(pack)
            # The last to join is the longest that fits, which saves the short ones for openers that need them.
            candidates = reversed(shortest_first) if len(unmet) == 1 else shortest_first
            fitting = (each for each in candidates if each.tokens <= room and each.loss_tokens <= loss_room)
            if (companion := next((each for each in fitting if each.reference.source in unmet[0]), None)) is None:
                return None
            pack.append(companion)
        return pack

    def _take(self, sample: Waiting) -> None:
        self._look_ahead.remove(sample)
        self._passed_over.pop(sample.reference, None)
        self._refused_in_a_row[sample.reference.source] = 0

    def _room(self, pack: Sequence[Waiting]) -> tuple[int, int]:
        tokens, loss_tokens = sum(each.tokens for each in pack), sum(each.loss_tokens for each in pack)
        return self._budget.max_tokens - tokens, self._budget.max_loss_tokens - loss_tokens

    def _is_owed(self, sample: Waiting) -> bool:
        """Say whether a sample is within the epochs. A required source goes past them, but only to accompany others."""
        return sample.reference.epoch < self._mixer.epochs

    def _refill(self) -> None:
        while len(self._look_ahead) < self._budget.look_ahead and (reference := self._mixer.draw()):
            self._admit(reference)

    def _admit(self, reference: SampleRef) -> None:
        size = self._measure(reference)
        if reason := self._budget.why_it_cannot_fit(size):
            self._turn_away(reference, reason, others_may_fit=self._look_ahead.has(reference.source))
        else:
            self._look_ahead.add(reference, size)

    def _turn_away(self, reference: SampleRef, reason: str, *, others_may_fit: bool) -> None:
        self._refuse(reference, reason)
        self._refused_in_a_row[reference.source] += 1
        if self._refused_in_a_row[reference.source] >= _HOPELESS and not others_may_fit:
            raise RequestError(
                f"Nothing in {self._mixer.streams[reference.source].name} fits a pack: {_HOPELESS} samples in a row "
                f"were left out. The last {reason}."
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

    Weights are in samples, and by default each source's size. A sample over the cap is refused here and now.
    """
    budget = PackLimits.parse({"max_tokens": max_tokens})
    sizes = [len(each) for each in lengths]
    if weights is not None and len(weights) != len(lengths):
        raise RequestError(f"There are {len(weights)} weights for {len(lengths)} sources. Give one for each.")
    streams = [
        WeightedSource(f"Source {at}", size, size if weights is None else weights[at]) for at, size in enumerate(sizes)
    ]

    def measure(reference: SampleRef) -> TokenCount:
        return TokenCount(int(lengths[reference.source][reference.position]))

    def refuse(reference: SampleRef, reason: str) -> None:
        raise RequestError(f"Sample {reference.position} of source {reference.source} {reason}.")

    for source, each in enumerate(lengths):
        for extreme in (max, min):
            reference = SampleRef(source, extreme(range(len(each)), key=each.__getitem__), 0)
            if reason := budget.why_it_cannot_fit(measure(reference)):
                refuse(reference, reason)
    return Packer(Mixer(streams, seed, epochs=epochs), budget, measure, refuse)


class BalancedSteps(Iterator[tuple[PackPlan, ...]]):
    """Takes a pool of packs, sorts it by attention cost, cuts it into steps and shuffles those.

    No pack waits for longer than its pool lasts. The shuffle depends only on the seed and the pool's number, so ranks
    that plan apart still have their costly packs in the same steps.
    """

    def __init__(self, packs: Iterable[PackPlan], per_step: int, seed: int, pool_steps: int) -> None:
        assert min(per_step, pool_steps) > 0
        self._packs, self._per_step, self._seed, self._pool_steps = iter(packs), per_step, seed, pool_steps
        self._pools = 0
        self._pending: list[PackPlan] = []

    def __next__(self) -> tuple[PackPlan, ...]:
        if len(self._pending) < self._per_step:
            self._pending = [pack for step in self._next_pool() for pack in step]
        if not self._pending:
            raise StopIteration
        step, self._pending = self._pending[: self._per_step], self._pending[self._per_step :]
        return tuple(step)

    def state_dict(self) -> dict[str, Any]:
        """Return the rest of the pool as plain JSON, for steps of any size. Save the packer's state beside it."""
        pending = [[[*reference, length] for reference, length in zip(*pack, strict=True)] for pack in self._pending]
        return {"pools": self._pools, "pending": pending}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        def plan(samples: list[list[int]]) -> PackPlan:
            return PackPlan(tuple(SampleRef(*each[:-1]) for each in samples), tuple(each[-1] for each in samples))

        self._pools, self._pending = state["pools"], list(map(plan, state["pending"]))

    def _next_pool(self) -> list[tuple[PackPlan, ...]]:
        size = self._per_step
        pool = itertools.islice(itertools.chain(self._pending, self._packs), size * self._pool_steps)
        by_cost = sorted(pool, key=lambda pack: pack.attention_cost, reverse=True)
        steps = [tuple(by_cost[at : at + size]) for at in range(0, len(by_cost), size)]
        if (whole := len(by_cost) // size) > 1:
            order = np.random.default_rng(seed_of(self._seed, str(self._pools), "steps")).permutation(whole)
            steps[:whole] = [steps[at] for at in order]
        self._pools += 1
        return steps


def balanced_steps(packs: Iterable[PackPlan], per_step: int, seed: int, pool_steps: int = 16) -> BalancedSteps:
    """Group packs of like attention cost into steps, costliest first. If the packs end, the last may be short."""
    return BalancedSteps(packs, per_step, seed, pool_steps if per_step > 1 else 1)
