"""Less of the same: a few items from many, and few points from a long series."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from statistics import fmean
from typing import TypeVar

Item = TypeVar("Item")


def evenly_spaced(items: Sequence[Item], count: int) -> list[Item]:
    """Pick at most `count` items, evenly apart. The last is always among them."""
    if len(items) <= count:
        return list(items)
    return [items[-1 - number * (len(items) - 1) // max(1, count - 1)] for number in reversed(range(count))]


def first_of_each_kind(items: Iterable[Item], kind: Callable[[Item], str], count: int) -> dict[str, list[Item]]:
    """Pick the first items of each kind, `count` in all. A common kind crowds out no rare one."""
    groups = defaultdict[str, list[Item]](list)
    for item in items:
        if len(group := groups[kind(item)]) < count:
            group.append(item)
    for left, group in zip(range(len(groups), 0, -1), sorted(groups.values(), key=len), strict=True):
        del group[max(1, count // left) :]
        count -= len(group)
    return dict(groups)


def bin_means(values: Sequence[float], count: int) -> list[float]:
    """Return the means of at most `count` stretches of about equal length."""
    count = min(count, len(values))
    edges = [number * len(values) // max(1, count) for number in range(count + 1)]
    return [fmean(values[start:stop]) for start, stop in pairwise(edges)]


def shorten(text: str, most: int = 400) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"
