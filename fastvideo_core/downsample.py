"""Reducing data for display: picking a few items from many, averaging a long series, and shortening a text."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from statistics import fmean
from typing import TypeVar

Item = TypeVar("Item")


def evenly_spaced(items: Sequence[Item], count: int) -> list[Item]:
    """Pick at most `count` items at equal distances, always including the last."""
    if len(items) <= count:
        return list(items)
    return [items[-1 - number * (len(items) - 1) // max(1, count - 1)] for number in reversed(range(count))]


def first_of_each_kind(items: Iterable[Item], kind: Callable[[Item], str], count: int) -> dict[str, list[Item]]:
    """Pick the first items of each kind, `count` in all. A common kind crowds out no rare one."""
    groups = defaultdict[str, list[Item]](list)
    for item in items:
        group = groups[kind(item)]
        if len(group) < count:
            group.append(item)
    # From the smallest group up, each gets an equal part of what is left of `count`, and at least one item.
    for groups_left, group in zip(range(len(groups), 0, -1), sorted(groups.values(), key=len), strict=True):
        del group[max(1, count // groups_left) :]
        count -= len(group)
    return dict(groups)


def bin_means(values: Sequence[float], count: int) -> list[float]:
    """Split the values into at most `count` bins of about equal length, and return the mean of each."""
    count = min(count, len(values))
    edges = [number * len(values) // max(1, count) for number in range(count + 1)]
    return [fmean(values[start:stop]) for start, stop in pairwise(edges)]


def shorten(text: str, max_length: int = 400) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
