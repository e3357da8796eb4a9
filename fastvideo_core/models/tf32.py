"""CUDA may round the factors of a float32 product to 10 bits, and in convolutions it does so by default."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def without_tf32(*, except_convolutions: bool = False) -> Iterator[None]:
    """Make float32 arithmetic exact within the block."""
    convolutions, products = torch.backends.cudnn, torch.backends.cuda.matmul
    before = convolutions.allow_tf32, products.allow_tf32
    convolutions.allow_tf32, products.allow_tf32 = except_convolutions, False
    try:
        yield
    finally:
        convolutions.allow_tf32, products.allow_tf32 = before
