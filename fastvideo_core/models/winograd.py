"""3x3x3 convolution by Winograd's F(4, 3) along each axis: 216 products for 64 outputs, in place of 1,728.

A CPU's stock convolution already runs near its peak, so only fewer multiplications can beat it.
"""

import torch
from torch import Tensor

TILE = 4
_SPAN = TILE + 2
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # and infinity. These round far less than the usual 1 and 2


def _evaluation(terms: int) -> Tensor:
    """[6, terms]: a polynomial's values at the points, from its coefficients."""
    rows = [[point**power for power in range(terms)] for point in _POINTS]
    return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64)


class Winograd:
    def __init__(self, weight: Tensor, bias: Tensor, tiles_at_once: int = 64) -> None:
        """`weight` is [out, in, 3, 3, 3]. Too few tiles spend their time reading weights; too many leave the cache."""
        self._tiles_at_once = tiles_at_once
        kernel = _evaluation(3)
        along_all = torch.kron(kernel, torch.kron(kernel, kernel)).to(weight)
        self._weight = (along_all @ weight.flatten(2).permute(2, 1, 0).flatten(1)).unflatten(1, (-1, len(bias)))
        self._bias = bias
        self._into = torch.linalg.inv(_evaluation(_SPAN)).T.contiguous().to(weight)
        self._out_of = _evaluation(TILE).T.contiguous().to(weight)

    def __call__(self, padded: Tensor) -> Tensor:
        """From [6, 4m + 2, 4n + 2, in], the convolution without further padding: [4, 4m, 4n, out]."""
        tiles = padded.unfold(1, _SPAN, TILE).unfold(2, _SPAN, TILE).permute(0, 4, 5, 1, 2, 3)
        rows, columns = tiles.shape[3:5]
        output = padded.new_empty(TILE, rows, TILE, columns, TILE, len(self._bias))
        across = _even_part(columns, self._tiles_at_once)
        down = _even_part(rows, self._tiles_at_once // across)
        buffers = padded.new_empty(2, _SPAN**3 * down * across * max(self._weight.shape[1:]))
        for top in range(0, rows, down):
            for left in range(0, columns, across):
                block = self._block(tiles[:, :, :, top : top + down, left : left + across], *buffers)
                target = output[:, top : top + down, :, left : left + across]
                torch.add(block.permute(0, 3, 1, 4, 2, 5), self._bias, out=target)
        return output.flatten(3, 4).flatten(1, 2)

    def _block(self, tiles: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """[6, 6, 6, m, n, in] to [4, 4, 4, m, n, out], back and forth between two buffers."""
        count = tiles.shape[3] * tiles.shape[4]
        values = first[: tiles.numel()]
        values.view(tiles.shape).copy_(tiles)
        values = _along_each_axis(self._into, values, second, first)
        products = first[: _SPAN**3 * count * len(self._bias)]
        torch.bmm(values.view(_SPAN**3, count, -1), self._weight, out=products.view(_SPAN**3, count, -1))
        return _along_each_axis(self._out_of, products, second, first).view(TILE, TILE, TILE, *tiles.shape[3:5], -1)


def _along_each_axis(matrix: Tensor, values: Tensor, free: Tensor, taken: Tensor) -> Tensor:
    """`values` lies in `taken`, and the result in `free`."""
    size = len(matrix)
    for done in (1, size, size * size):
        result = free[: len(values) // _SPAN * size]
        torch.bmm(matrix.expand(done, -1, -1), values.view(done, _SPAN, -1), out=result.view(done, size, -1))
        values, free, taken = result, taken, free
    return values


def _even_part(total: int, most: int) -> int:
    """The size of the fewest near-equal parts of at most `most`."""
    return -(-total // -(-total // most))
