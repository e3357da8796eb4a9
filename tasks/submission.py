"""Submitting many tasks, a few at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any, TypeVar

from prefect.futures import PrefectFuture

from tasks.ui.progress import Bar

Item = TypeVar("Item")


def windowed(
    submit: Callable[[Item], PrefectFuture[Any]], items: Iterable[Item], window: int
) -> Iterator[tuple[Item, Any]]:
    """Each item with its task's result or exception, as they finish. Thousands of pending tasks would stall Prefect.

    To a deque of items, the caller may add more on the way.
    """
    waiting = items if isinstance(items, deque) else deque(items)
    running: dict[Any, tuple[Item, Any]] = {}
    while waiting or running:
        while waiting and len(running) < window:
            item = waiting.popleft()
            future: Any = submit(item)
            running[future.wrapped_future] = item, future
        for finished in wait(running, return_when=FIRST_COMPLETED).done:
            item, future = running.pop(finished)
            yield item, future.result(raise_on_failure=False)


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
