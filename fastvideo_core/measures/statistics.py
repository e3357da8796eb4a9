"""Intervals and tests for measures of videos that are not independent.

Videos of one prompt, or clips of one source, resemble each other. They form a *group*, and only groups count as
independent evidence. Every interval comes from the jackknife: how much does the value change when one whole group is
left out? That serves means and measures of a whole set alike. It pairs two sets wherever they share groups.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Group = Hashable
Name = TypeVar("Name")
Numbers = NDArray[np.float64]

LEVEL = 0.05  # the accepted chance of a false finding
_ROUNDING_ERROR = 1e-6  # the least standard error, so that rounding is never taken for a difference


@dataclass(frozen=True)
class Estimate:
    """A value, and its uncertainty. Estimates can be added, subtracted and scaled."""

    value: float
    changes: Mapping[Group, float]  # how the value changes when each group is left out
    groups: int  # the number of groups of the smallest set behind the value. Under 2, the uncertainty is unknown
    freedom: float = 1  # the degrees of freedom. Groups of unequal sizes give fewer

    def __add__(self, other: "Estimate") -> "Estimate":
        changes = {
            group: self.changes.get(group, 0) + other.changes.get(group, 0)
            for group in {**self.changes, **other.changes}
        }
        groups = min(self.groups, other.groups)
        return Estimate(self.value + other.value, changes, groups, min(self.freedom, other.freedom))

    def __mul__(self, factor: float) -> "Estimate":
        changes = {group: factor * change for group, change in self.changes.items()}
        return replace(self, value=factor * self.value, changes=changes)

    def __sub__(self, other: "Estimate") -> "Estimate":
        return self + other * -1

    @property
    def standard_error(self) -> float:
        count = len(self.changes)
        return math.sqrt((count - 1) / count * sum(change**2 for change in self.changes.values())) if count else 0

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval, from Student's t."""
        from scipy.special import stdtrit  # only on demand, to start quickly

        if self.groups < 2:
            return None
        margin = float(stdtrit(self.freedom, 1 - LEVEL / 2)) * self.standard_error
        return self.value - margin, self.value + margin

    @property
    def p_value(self) -> float:
        """The chance of a value this far from 0, to either side, if the true value were 0."""
        from scipy.special import stdtr

        if self.groups < 2:
            return 1.0
        return 2 * float(stdtr(self.freedom, -abs(self.value) / max(self.standard_error, _ROUNDING_ERROR)))


class GroupSums:
    """Numbers or vectors, summed within each group. All estimates follow from these sums, in linear time."""

    def __init__(self, values: NDArray[Any], groups: Sequence[Group]) -> None:
        self.rows = {group: row for row, group in enumerate(dict.fromkeys(groups))}
        self.sums = np.zeros((len(self.rows), *values.shape[1:]))
        self.counts = np.zeros(len(self.rows))
        for value, group in zip(values, groups, strict=True):
            self.sums[self.rows[group]] += value
            self.counts[self.rows[group]] += 1


def ratio_of(
    total: float, count: float, groups: Sequence[Group], lost_totals: Numbers, lost_counts: Numbers
) -> Estimate:
    """Estimate total / count, given how much of each is lost when each group is left out."""
    value = float(total / count)
    if (lost_counts >= count).any():  # nothing would remain without that group
        return Estimate(value, {}, 1)
    changes = (total - lost_totals) / (count - lost_counts) - value
    equal_groups = float(lost_counts.sum() ** 2 / np.square(lost_counts).sum())  # Kish's effective number
    return Estimate(value, dict(zip(groups, changes.tolist(), strict=True)), len(groups), max(1, equal_groups - 1))


def mean_of(values: Sequence[float], groups: Sequence[Group]) -> Estimate:
    """Estimate the mean of one number for each video. `groups` names each video's group."""
    grouped = GroupSums(np.asarray(values, np.float64), groups)
    return ratio_of(grouped.sums.sum(), len(values), list(grouped.rows), grouped.sums, grouped.counts)


def mean_product(first: GroupSums, second: GroupSums) -> Estimate | None:
    """Estimate the mean dot product of a vector from each set. Pairs within a group are left out, as they are alike."""
    groups = list({**first.rows, **second.rows})
    position = {group: row for row, group in enumerate(groups)}
    lost_totals = np.zeros(len(groups))
    lost_counts = np.zeros(len(groups))
    for own, other in ((first, second), (second, first)):
        other_sum = other.sums.sum(axis=0)
        other_count = other.counts.sum()
        for group, row in own.rows.items():
            partners = other_sum
            partner_count = other_count
            if group in other.rows:
                partners = other_sum - other.sums[other.rows[group]]
                partner_count = other_count - other.counts[other.rows[group]]
            lost_totals[position[group]] += own.sums[row] @ partners
            lost_counts[position[group]] += own.counts[row] * partner_count
    if not lost_counts.any():
        return None
    # Each pair is lost with either of its two groups, so the losses count it twice.
    estimate = ratio_of(lost_totals.sum() / 2, lost_counts.sum() / 2, groups, lost_totals, lost_counts)
    fewest = min(estimate.groups, len(first.rows), len(second.rows))
    return replace(estimate, groups=fewest, freedom=min(estimate.freedom, max(1, fewest - 1)))


def holm(p_values: Mapping[Name, float]) -> dict[Name, float]:
    """Adjust the p-values of tests that are made together, so that `LEVEL` bounds the chance of any false finding."""
    adjusted = {}
    highest = 0.0
    for rank, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[name]))
        adjusted[name] = highest
    return {name: adjusted[name] for name in p_values}
