"""A faster way to run the encoder of Wan2.1's VAE: frames stream through its layers a few at a time.

This allows two savings. Convolutions can use Winograd's algorithm. And a video that ends in identical frames can stop
early, since each causal convolution lengthens the part that varies by only two frames.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, repeat
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from torch import Tensor, nn

from fastvideo_core.models.devices import compile_with_fallback

Chunks = Iterator[Tensor]  # each [frames, H, W, C]

_MIN_WINOGRAD_CHANNELS = 16  # below this, Winograd's transforms cost more than they save
_VALUES_AT_ONCE = 1 << 16  # as many as fit a CPU's cache

TILE = 4  # the outputs of one Winograd tile, along each axis
_SPAN = TILE + 2  # the inputs of one tile, along each axis
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # Winograd's points, with infinity. They round less than the usual 1 and 2
_POINTWISE = [0, 0], [1, 1], [1, 1], _SPAN**3  # a convolution's padding, stride, dilation and groups


def is_supported(vae: Any) -> bool:
    """Tell whether a VAE has only layers that `FrameEncoder` knows."""
    supported = (wan.WanResidualBlock, wan.WanAttentionBlock, wan.WanResample)
    return not vae.config.patch_size and all(type(layer) in supported for layer in vae.encoder.down_blocks)


class FrameEncoder:
    def __init__(self, vae: Any, *, winograd: int = 0, chunk: int = TILE, compiles: bool = False) -> None:
        """`winograd` is how many tiles to transform at once. With 0, torch convolves `chunk` frames at a time."""
        self._chunk = TILE if winograd else chunk
        self._activate = activation(compiles=compiles)
        self._add = _compile_for_rows(_add) if compiles else _add
        self._encoder = vae.encoder
        self._quant_conv = vae.quant_conv
        middle = self._encoder.mid_block
        paired = zip(middle.attentions, middle.resnets[1:], strict=True)
        self._layers = [*self._encoder.down_blocks, middle.resnets[0], *chain.from_iterable(paired)]
        self._winograd: dict[nn.Module, Winograd] = {}
        self._weights: dict[nn.Module, Tensor] = {}
        for layer in self._encoder.modules():
            if not isinstance(layer, nn.Conv3d):
                continue
            is_wide = min(layer.in_channels, layer.out_channels) >= _MIN_WINOGRAD_CHANNELS
            if winograd and is_wide and layer.kernel_size == (3, 3, 3) and layer.bias is not None:
                self._winograd[layer] = Winograd(layer.weight, layer.bias, winograd)
            else:
                self._weights[layer] = layer.weight.contiguous(memory_format=torch.channels_last_3d)

    def encode(self, frames: Iterable[Tensor], length: int) -> Tensor:
        """Return the posterior's means and then its log variances, [2C, t, h, w], for frames [3, H, W] in [-1, 1].

        If there are fewer than `length` frames, the last frame counts as repeated.
        """
        scratch: dict[Any, Tensor] = {}

        def convolution(layer: Any, norm: Any = None) -> _Convolution:
            if length == 1:  # a photo: two thirds of each kernel would only see the zeros before it
                return _DirectConvolution(layer.weight[:, :, -1:], layer.bias, norm, self._activate)
            if winograd := self._winograd.get(layer):
                return _WinogradConvolution(norm, winograd, scratch)
            return _DirectConvolution(self._weights[layer], layer.bias, norm, self._activate)

        def rechunk(stream: Chunks, repeats: int) -> Chunks:
            return _rechunk(stream, repeats, length, self._chunk)

        # A stream that ends early is extended before each layer, by as many frames as that layer lengthens the part
        # that varies: 2 for each causal convolution in it, and 3 where time is halved.
        stream: Chunks = (frame.permute(1, 2, 0)[None] for frame in frames)
        stream = map(_with_bias(convolution(self._encoder.conv_in)), rechunk(stream, 2))
        for layer in self._layers:
            if isinstance(layer, wan.WanResidualBlock):
                convolutions = convolution(layer.conv1, layer.norm1), convolution(layer.conv2, layer.norm2)
                stream = map(partial(_residual, *convolutions, layer.conv_shortcut, self._add), rechunk(stream, 4))
            elif isinstance(layer, wan.WanAttentionBlock):
                stream = map(_on_channels_first(layer), stream)
            else:
                stream = map(_downsample_space(layer.resample), stream)
                if layer.mode == "downsample3d":
                    stream = _downsample_time(layer.time_conv, rechunk(stream, 3))
                    length = (length + 1) // 2
        stream = map(_with_bias(convolution(self._encoder.conv_out, self._encoder.norm_out)), rechunk(stream, 2))
        return torch.cat(list(rechunk(map(_on_channels_first(self._quant_conv), stream), length))).permute(3, 0, 1, 2)


def _rechunk(stream: Chunks, repeats: int, length: int, size: int) -> Chunks:
    """Yield `size` frames at a time. A stream shorter than `length` repeats its last frame up to `repeats` times."""

    def with_repeats() -> Chunks:
        count = 0
        for chunk in stream:
            count += len(chunk)
            yield chunk
        yield from repeat(chunk[-1:], min(repeats, length - count))

    waiting: list[Tensor] = []
    for chunk in with_repeats():
        if not waiting and len(chunk) == size:
            yield chunk
            continue
        for frame in chunk:
            waiting.append(frame)
            if len(waiting) == size:
                yield torch.stack(waiting)
                waiting = []
    if waiting:
        yield torch.stack(waiting)


class _Convolution(Protocol):
    """A causal 3x3x3 convolution, after a norm and SiLU if there is one. It keeps its last two input frames."""

    bias: Tensor | None  # not yet added to the output. The next layer adds it, which saves a pass over memory

    def __call__(self, chunk: Tensor, pending_bias: Tensor | None = None) -> Tensor: ...


class _DirectConvolution:
    def __init__(self, weight: Tensor, bias: Tensor | None, norm: Any, activate: Callable[..., None]) -> None:
        self._weight = weight
        self.bias = bias
        self._activate = activate
        self._gain = norm and norm.gamma.flatten().float() * norm.scale
        self._previous_frames: Tensor | None = None

    def __call__(self, chunk: Tensor, pending_bias: Tensor | None = None) -> Tensor:
        earlier = self._weight.shape[2] - 1  # how many frames before the chunk the kernel sees
        inputs = chunk.new_empty(earlier + len(chunk), *chunk.shape[1:])
        inputs[:earlier] = 0 if self._previous_frames is None else self._previous_frames
        if self._gain is None:
            inputs[earlier:] = chunk
        else:
            bias = torch.zeros_like(self._gain) if pending_bias is None else pending_bias.detach()
            self._activate(chunk.flatten(0, 2), inputs[earlier:].flatten(0, 2), bias, self._gain)
        self._previous_frames = inputs[len(chunk) :].clone()
        return F.conv3d(inputs[None].permute(0, 4, 1, 2, 3), self._weight, padding=(0, 1, 1))[0].permute(1, 2, 3, 0)


def activation(*, compiles: bool) -> Callable[..., None]:
    """Return `_activate`, either as it is or compiled into one kernel."""
    return _compile_for_rows(_activate) if compiles else _activate


def _activate(source: Tensor, target: Tensor, bias: Tensor, gain: Tensor) -> None:
    """Add the bias to [rows, C], apply Wan's RMS norm and SiLU in float32, and write the result to `target`."""
    values = source + bias.float()
    target.copy_(F.silu(values / values.norm(dim=-1, keepdim=True).clamp(min=1e-12) * gain))


def _add(target: Tensor, other: Tensor, bias: Tensor) -> None:
    target.add_(other).add_(bias)


def _compile_for_rows(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function(first, second, *vectors)` for tensors [rows, C], with one graph for each C and any rows."""
    graph = compile_with_fallback(function)

    def call(first: Tensor, second: Tensor, *vectors: Tensor) -> None:
        # Detach the views, or the compiler would treat their base tensors as inputs too.
        first = first.detach()
        second = second.detach()
        for rows in (first, second):
            torch._dynamo.maybe_mark_dynamic(rows, 0)
            torch._dynamo.mark_static(rows, 1)
        graph(first, second, *vectors)

    return call


class _WinogradConvolution:
    """Always has a norm: only the first convolution lacks one, and its 3 channels are too few for Winograd."""

    bias: Tensor | None = None

    def __init__(self, norm: Any, winograd: "Winograd", scratch: dict[Any, Tensor]) -> None:
        self._norm = norm
        self._winograd = winograd
        self._scratch = scratch
        self._previous_frames: Tensor | None = None

    def __call__(self, chunk: Tensor, pending_bias: Tensor | None = None) -> Tensor:
        chunk = chunk if pending_bias is None else chunk + pending_bias
        count, height, width, channels = chunk.shape
        if chunk.shape[1:] not in self._scratch:  # shared by the layers of one size, and its border stays zero
            sides = (side + -side % TILE + 2 for side in (height, width))  # whole tiles, and a border of 1
            self._scratch[chunk.shape[1:]] = chunk.new_zeros(TILE + 2, *sides, channels)
        padded = self._scratch[chunk.shape[1:]]
        if self._previous_frames is None:
            self._previous_frames = torch.zeros_like(padded[:2])
        padded[:2] = self._previous_frames
        padded[2 + count :] = 0
        self._activate(chunk, padded[2 : 2 + count, 1 : 1 + height, 1 : 1 + width])
        self._previous_frames.copy_(padded[count : count + 2])
        return self._winograd(padded)[:count, :height, :width]

    def _activate(self, chunk: Tensor, target: Tensor) -> None:
        gain = self._norm.gamma.flatten() * self._norm.scale
        rows = max(1, _VALUES_AT_ONCE // chunk[:, 0].numel()) if chunk.is_cpu else chunk.shape[1]
        for source, strip in zip(chunk.split(rows, dim=1), target.split(rows, dim=1), strict=True):
            lengths = torch.linalg.vector_norm(source, dim=-1, keepdim=True, dtype=torch.float32).clamp_(min=1e-12)
            F.silu(torch.div(source, lengths, out=strip).mul_(gain), inplace=True)


def _with_bias(convolution: _Convolution) -> Callable[[Tensor], Tensor]:
    return lambda chunk: convolution(chunk) if convolution.bias is None else convolution(chunk).add_(convolution.bias)


def _residual(
    first: _Convolution, second: _Convolution, shortcut: Any, add: Callable[..., None], chunk: Tensor
) -> Tensor:
    output = second(first(chunk), first.bias)
    if not isinstance(shortcut, nn.Identity):  # conv2d may use TF32 here, whereas a matmul may not
        chunk = F.conv2d(chunk.permute(0, 3, 1, 2), shortcut.weight[:, :, 0], shortcut.bias).permute(0, 2, 3, 1)
    if second.bias is None:
        return output.add_(chunk)
    output = output.contiguous()
    add(output.flatten(0, 2), chunk.flatten(0, 2), second.bias.detach())
    return output


def _on_channels_first(layer: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda chunk: layer(chunk.permute(3, 0, 1, 2)[None])[0].permute(1, 2, 3, 0)


def _downsample_space(resample: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda chunk: resample(chunk.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _downsample_time(layer: Any, stream: Chunks) -> Chunks:
    """Downsample in time. The first frame passes unchanged, and frame k comes from frames 2k - 2, 2k - 1 and 2k."""
    weight = layer.weight.flatten(2).transpose(1, 2).flatten(1)
    window = list[Tensor]()
    for frame in chain.from_iterable(stream):
        window.append(frame)
        if len(window) == 1:
            yield frame[None]
        elif len(window) == 3:
            yield F.linear(torch.cat(window, dim=-1), weight, layer.bias)[None]
            window = [frame]


def _evaluation_matrix(terms: int) -> Tensor:
    """Return the [6, terms] matrix from a polynomial's coefficients to its values at the points."""
    rows = [[point**power for power in range(terms)] for point in _POINTS]
    return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64)


class Winograd:
    """A 3x3x3 convolution by Winograd's F(4, 3) along each axis: 216 products for 64 outputs, in place of 1,728.

    A CPU's ordinary convolution already runs near its peak, so only fewer multiplications can beat it.
    """

    def __init__(self, weight: Tensor, bias: Tensor, tiles_at_once: int = 64) -> None:
        """`weight` is [out, in, 3, 3, 3]. Too few tiles spend their time reading weights; too many leave the cache."""
        self._tiles_at_once = tiles_at_once
        self._weight = weight
        self._bias = bias
        self._input_transform = torch.linalg.inv(_evaluation_matrix(_SPAN)).T.contiguous().to(weight)
        self._output_transform = _evaluation_matrix(TILE).T.contiguous().to(weight)
        self._products: _Products | None = None

    def __call__(self, padded: Tensor) -> Tensor:
        """Convolve [6, 4m + 2, 4n + 2, in] without further padding, to [4, 4m, 4n, out]."""
        tiles = padded.unfold(1, _SPAN, TILE).unfold(2, _SPAN, TILE).permute(1, 2, 0, 4, 5, 3)
        rows, columns = tiles.shape[:2]
        output = padded.new_empty(TILE, rows, TILE, columns, TILE, len(self._bias))
        across = _even_part_size(columns, self._tiles_at_once)
        down = _even_part_size(rows, self._tiles_at_once // across)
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
        values = products(_along_each_axis(self._input_transform, values, products.tiles, second, first))
        output = _along_each_axis(self._output_transform, values, products.tiles, second, first)
        return output.view(*tiles.shape[:2], TILE, TILE, TILE, -1)


class _Products:
    """Multiplies the channels at each of a tile's 216 positions by that position's matrix, as a grouped convolution.

    A convolution runs on oneDNN. A batched product would run on MKL, which uses no AVX-512 on AMD's CPUs.
    """

    def __init__(self, weight: Tensor, tiles: int) -> None:
        self.tiles = tiles
        kernel = _evaluation_matrix(3)
        along_all = torch.kron(kernel, torch.kron(kernel, kernel)).to(weight)
        self._weight = (along_all @ weight.flatten(0, 1).flatten(1).T).view(-1, weight.shape[1], 1, 1)
        if weight.is_cpu and torch.backends.mkldnn.is_available():  # reorder the weight once, not in every call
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
    """Transform a tile's three axes, into `free`. `other`, which may hold `values`, is overwritten."""
    size = len(matrix)
    for batch in (tiles, tiles * size, tiles * size * size):
        result = free[: len(values) // _SPAN * size]
        torch.bmm(matrix.expand(batch, -1, -1), values.view(batch, _SPAN, -1), out=result.view(batch, size, -1))
        values = result
        free, other = other, free
    return values


def _starts(total: int, size: int) -> list[int]:
    """Return the starts of parts that all have this size. The last may overlap the one before it."""
    return [min(start, total - size) for start in range(0, total, size)]


def _even_part_size(total: int, max_size: int) -> int:
    """Split `total` into the fewest near-equal parts of at most `max_size`, and return their size."""
    return -(-total // -(-total // max_size))
