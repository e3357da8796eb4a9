"""3x3x3 convolution by Winograd's F(4, 3) along each axis: 216 products for 64 outputs, in place of 1,728.

A CPU's stock convolution already runs near its peak, so only fewer multiplications can beat it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

TILE = 4
_SPAN = TILE + 2
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # and infinity. These round far less than the usual 1 and 2
_POINTWISE = [0, 0], [1, 1], [1, 1], _SPAN**3  # a convolution's padding, stride, dilation and groups


def _evaluation(terms: int) -> Tensor:
    """Return the [6, terms] matrix from a polynomial's coefficients to its values at the points."""
    rows = [[point**power for power in range(terms)] for point in _POINTS]
    return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64)


class Winograd:
    """One 3x3x3 convolution, computed by Winograd's transforms."""

    def __init__(self, weight: Tensor, bias: Tensor, tiles_at_once: int = 64) -> None:
        """`weight` is [out, in, 3, 3, 3]. Too few tiles spend their time reading weights; too many leave the cache."""
        self._tiles_at_once, self._weight, self._bias = tiles_at_once, weight, bias
        self._into = torch.linalg.inv(_evaluation(_SPAN)).T.contiguous().to(weight)
        self._out_of = _evaluation(TILE).T.contiguous().to(weight)
        self._products: _Products | None = None

    def __call__(self, padded: Tensor) -> Tensor:
        """Convolve [6, 4m + 2, 4n + 2, in] without further padding, to [4, 4m, 4n, out]."""
        tiles = padded.unfold(1, _SPAN, TILE).unfold(2, _SPAN, TILE).permute(1, 2, 0, 4, 5, 3)
        rows, columns = tiles.shape[:2]
        output = padded.new_empty(TILE, rows, TILE, columns, TILE, len(self._bias))
        across = _even_part(columns, self._tiles_at_once)
        down = _even_part(rows, self._tiles_at_once // across)
        if not self._products or self._products.tiles != down * across:
            self._products = _Products(self._weight, down * across)
        buffers = padded.new_empty(2, _SPAN**3 * down * across * max(self._weight.shape[:2]))
        for top in _starts(rows, down):
            for left in _starts(columns, across):
                block = self._block(tiles[top : top + down, left : left + across], self._products, *buffers)
                target = output[:, top : top + down, :, left : left + across]
                torch.add(block.permute(2, 0, 3, 1, 4, 5), self._bias, out=target)
        return output.flatten(3, 4).flatten(1, 2)

    def _block(self, tiles: Tensor, products: "_Products", first: Tensor, second: Tensor) -> Tensor:
        """Turn [m, n, 6, 6, 6, in] to [m, n, 4, 4, 4, out], back and forth between two buffers."""
        values = first[: tiles.numel()]
        values.view(tiles.shape).copy_(tiles)
        values = products(_along_each_axis(self._into, values, products.tiles, second, first))
        return _along_each_axis(self._out_of, values, products.tiles, second, first).view(
            *tiles.shape[:2], *[TILE] * 3, -1
        )


class _Products:
    """For each of a tile's 216 places, its channels times that place's matrix: a grouped convolution of size 1.

    That takes it to oneDNN. A batched product would go to MKL, which uses no AVX-512 on AMD's CPUs.
    """

    def __init__(self, weight: Tensor, tiles: int) -> None:
        self.tiles, kernel = tiles, _evaluation(3)
        along_all = torch.kron(kernel, torch.kron(kernel, kernel)).to(weight)
        self._weight = (along_all @ weight.flatten(0, 1).flatten(1).T).view(-1, weight.shape[1], 1, 1)
        if weight.is_cpu and torch.backends.mkldnn.is_available():  # which would otherwise rearrange it in every call
            shape = [1, _SPAN**3 * weight.shape[1], tiles, 1]
            self._weight = torch.ops.mkldnn._reorder_convolution_weight(self._weight, *_POINTWISE, shape)

    def __call__(self, values: Tensor) -> Tensor:
        image = values.view(1, self.tiles, 1, -1).permute(0, 3, 1, 2)
        if self._weight.is_mkldnn:
            image = torch.ops.mkldnn._convolution_pointwise(image, self._weight, None, *_POINTWISE, "none", [], "")
        else:
            image = F.conv2d(image, self._weight, groups=_SPAN**3)
        return image.permute(0, 2, 3, 1).flatten()


def _along_each_axis(matrix: Tensor, values: Tensor, tiles: int, free: Tensor, other: Tensor) -> Tensor:
    """The result lies in `free`. `values` may lie in `other`, which is overwritten."""
    size = len(matrix)
    for done in (tiles, tiles * size, tiles * size * size):
        result = free[: len(values) // _SPAN * size]
        torch.bmm(matrix.expand(done, -1, -1), values.view(done, _SPAN, -1), out=result.view(done, size, -1))
        values, free, other = result, other, free
    return values


def _starts(total: int, size: int) -> list[int]:
    """Return the starts of parts that all have this size. The last may overlap the one before it."""
    return [min(start, total - size) for start in range(0, total, size)]


def _even_part(total: int, most: int) -> int:
    """Return the size of the fewest near-equal parts of at most `most`."""
    return -(-total // -(-total // most))
