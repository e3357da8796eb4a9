"""A `map` that computes its next results in threads while the caller uses the current one."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetch_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    depth: int,
    threads: int | None = None,
    initializer: Callable[[], object] | None = None,
) -> Generator[Result]:
    """Yield `function(item)` in order, while threads compute up to `depth` later results."""
    pool = ThreadPoolExecutor(max(1, threads or depth), initializer=initializer)
    try:
        running: deque[Future[Result]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > depth:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
