"""Running a model in batches that shrink when memory runs out."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from fastvideo_core.models.devices import is_out_of_memory

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Output = TypeVar("Output")


class Batcher:
    """Runs a function in batches, and keeps the size that last fitted, so that later shards do not run out."""

    def __init__(self, size: int) -> None:
        self.size = size

    def map(
        self, function: Callable[[Sequence[Item]], Iterable[Output]], items: Sequence[Item]
    ) -> Iterator[tuple[Item, Output | MemoryError]]:
        """Yield each item with its output, or with an error if it does not fit even alone."""
        at = 0
        while at < len(items):
            batch = items[at : at + self.size]
            outputs: list[Output | MemoryError] | None = None
            try:
                outputs = list(function(batch))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if outputs is None:  # outside the handler, whose traceback still holds the activations
                torch.cuda.empty_cache()
                if len(batch) > 1:
                    self.size = len(batch) // 2
                    log.warning("Out of memory; the batch size is now %d.", self.size)
                    continue
                outputs = [MemoryError("out of memory even alone; use a smaller size or a lower precision")]
            yield from zip(batch, outputs, strict=True)
            at += len(batch)
