"""Which packs share a step. Equal tokens are not equal time, and every rank waits for the slowest."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fastvideo_core.keys import seed_of
from fastvideo_core.packing.mixer import Reference
from fastvideo_core.packing.packer import PackPlan

Step = tuple[PackPlan, ...]


class Steps(Iterator[Step]):
    """Takes a pool of packs, sorts it by attention cost, cuts it into steps and shuffles those.

    No pack waits for longer than its pool lasts. The shuffle depends only on the seed and the pool's number, so ranks
    that plan apart still have their costly packs in the same steps.
    """

    def __init__(self, packs: Iterable[PackPlan], per_step: int, seed: int, pool_steps: int) -> None:
        assert min(per_step, pool_steps) > 0
        self._packs, self._per_step, self._seed, self._pool_steps = iter(packs), per_step, seed, pool_steps
        self._pools = 0
        self._pending: list[PackPlan] = []

    def __next__(self) -> Step:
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
            return PackPlan(tuple(Reference(*each[:-1]) for each in samples), tuple(each[-1] for each in samples))

        self._pools, self._pending = state["pools"], list(map(plan, state["pending"]))

    def _next_pool(self) -> list[Step]:
        size = self._per_step
        pool = itertools.islice(itertools.chain(self._pending, self._packs), size * self._pool_steps)
        by_cost = sorted(pool, key=lambda pack: pack.attention_cost, reverse=True)
        steps = [tuple(by_cost[at : at + size]) for at in range(0, len(by_cost), size)]
        if (whole := len(by_cost) // size) > 1:
            order = np.random.default_rng(seed_of(self._seed, str(self._pools), "steps")).permutation(whole)
            steps[:whole] = [steps[at] for at in order]
        self._pools += 1
        return steps


def balanced_steps(packs: Iterable[PackPlan], per_step: int, seed: int, pool_steps: int = 16) -> Steps:
    """Group packs of like attention cost into steps, costliest first. If the packs end, the last may be short."""
    return Steps(packs, per_step, seed, pool_steps if per_step > 1 else 1)
