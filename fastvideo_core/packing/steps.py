"""Which packs share a step. Equal tokens are not equal time, and every rank waits for the slowest."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fastvideo_core.keys import seed_of
from fastvideo_core.packing.packer import PackPlan

Step = tuple[PackPlan, ...]


def balanced_steps(packs: Iterable[PackPlan], per_step: int, seed: int, pool_steps: int = 16) -> Iterator[Step]:
    """Steps of `per_step` packs of like attention cost, costliest first. If the packs end, the last may be short.

    Packs are regrouped only within a pool of `pool_steps` steps, so none waits longer than that.
    """
    assert per_step > 0
    assert pool_steps > 0
    stream = iter(packs)
    pool_size = per_step * pool_steps if per_step > 1 else 1
    for number in itertools.count():
        if not (pool := list(itertools.islice(stream, pool_size))):
            return
        yield from steps_of_pool(pool, per_step, seed_of(seed, str(number), "steps"))


def steps_of_pool(pool: Sequence[PackPlan], per_step: int, seed: int) -> list[Step]:
    """Sorted by cost, cut into steps and shuffled. Under one seed, pools of one size rise and fall in cost together."""
    by_cost = sorted(pool, key=lambda pack: pack.attention_cost, reverse=True)
    steps = [tuple(by_cost[at : at + per_step]) for at in range(0, len(pool), per_step)]
    if (whole := len(pool) // per_step) > 1:
        steps[:whole] = [steps[at] for at in np.random.default_rng(seed).permutation(whole)]
    return steps
