"""Submitting many tasks, a few at a time."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from prefect.futures import PrefectFuture

from tasks.executor import windowed
from tasks.ui.progress import Bar

Item = TypeVar("Item")


def run_all(
    label: str,
    submit: Callable[[Item], PrefectFuture[Any]],
    items: Sequence[Item],
    window: int,
    size: Callable[[Item], int] = lambda _: 1,
) -> list[Any]:
    """The results in order, or the first exception. An item counts as `size` in the progress."""
    results = {}
    with Bar(label, sum(map(size, items))) as bar:
        for number, result in windowed(lambda number: submit(items[number]), range(len(items)), window):
            if isinstance(result, BaseException):
                raise result
            results[number] = result
            bar.advance(size(items[number]))
    return [results[number] for number in range(len(items))]
