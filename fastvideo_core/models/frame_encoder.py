"""Wan2.1's VAE encoder as a stream of frames through its own layers, which allows two savings.

Convolutions can be Winograd's. And a video may stop early, its last frame standing for all that follow: each causal
convolution then lengthens the part that varies by only two frames.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from torch import Tensor, nn

from fastvideo_core.models.winograd import TILE, Winograd

Chunks = Iterator[Tensor]  # each [frames, H, W, C]

_FEWEST_CHANNELS = 16  # below this, Winograd's transforms cost more than they save
_VALUES_AT_ONCE = 1 << 16  # in a CPU's cache


def is_supported(vae: Any) -> bool:
    known = (wan.WanResidualBlock, wan.WanAttentionBlock, wan.WanResample)
    return not vae.config.patch_size and all(type(layer) in known for layer in vae.encoder.down_blocks)


class FrameEncoder:
    def __init__(self, vae: Any, *, winograd: bool) -> None:
        self._encoder, self._last = vae.encoder, vae.quant_conv
        middle = self._encoder.mid_block
        paired = zip(middle.attentions, middle.resnets[1:], strict=True)
        self._layers = [*self._encoder.down_blocks, middle.resnets[0], *chain.from_iterable(paired)]
        self._fast = {
            layer: Winograd(layer.weight, layer.bias)
            for layer in self._encoder.modules()
            if winograd and isinstance(layer, nn.Conv3d) and layer.kernel_size == (3, 3, 3) and layer.bias is not None
            if min(layer.in_channels, layer.out_channels) >= _FEWEST_CHANNELS
        }

    def encode(self, frames: Iterable[Tensor], length: int) -> Tensor:
        """From frames [3, H, W] in [-1, 1], the posterior's means and then its log variances, [2C, t, h, w].

        If there are fewer than `length`, the last stands for the rest.
        """
        scratch: dict[Any, Tensor] = {}

        def convolution(layer: Any, norm: Any = None) -> _Convolution:
            return _Convolution(layer, norm, self._fast.get(layer), scratch)

        stream: Chunks = (frame.permute(1, 2, 0)[None] for frame in frames)
        stream = map(convolution(self._encoder.conv_in), _chunked(stream, 2, length))
        for layer in self._layers:
            if isinstance(layer, wan.WanResidualBlock):
                pair = convolution(layer.conv1, layer.norm1), convolution(layer.conv2, layer.norm2)
                stream = map(_residual(*pair, layer.conv_shortcut), _chunked(stream, 4, length))
            elif isinstance(layer, wan.WanAttentionBlock):
                stream = map(_on_channels_first(layer), stream)
            else:
                stream = map(_halved_in_space(layer.resample), stream)
                if layer.mode == "downsample3d":
                    stream, length = _halved_in_time(layer.time_conv, _chunked(stream, 3, length)), (length + 1) // 2
        stream = map(convolution(self._encoder.conv_out, self._encoder.norm_out), _chunked(stream, 2, length))
        return torch.cat(list(_chunked(map(_on_channels_first(self._last), stream), length, length))).permute(
            3, 0, 1, 2
        )


def _chunked(stream: Chunks, repeats: int, length: int) -> Chunks:
    """In fours. If the stream ends short of `length`, its last frame follows again, up to `repeats` times."""

    def continued() -> Chunks:
        count = 0
        for chunk in stream:
            count += len(chunk)
            yield chunk
        yield from repeat(chunk[-1:], min(repeats, length - count))

    waiting: list[Tensor] = []
    for chunk in continued():
        if not waiting and len(chunk) == TILE:
            yield chunk
            continue
        for frame in chunk:
            waiting.append(frame)
            if len(waiting) == TILE:
                yield torch.stack(waiting)
                waiting = []
    if waiting:
        yield torch.stack(waiting)


class _Convolution:
    """A causal 3x3x3 convolution, after a norm and SiLU if there is one. It remembers its last two input frames."""

    def __init__(self, layer: Any, norm: Any, fast: Winograd | None, scratch: dict[Any, Tensor]) -> None:
        self._layer, self._norm, self._fast, self._scratch = layer, norm, fast, scratch
        self._earlier: Tensor | None = None

    def __call__(self, chunk: Tensor) -> Tensor:
        count, height, width, channels = chunk.shape
        if chunk.shape[1:] not in self._scratch:  # shared by the layers of one size, and its border stays zero
            sides = (side + -side % TILE + 2 for side in (height, width))
            self._scratch[chunk.shape[1:]] = chunk.new_zeros(TILE + 2, *sides, channels)
        padded = self._scratch[chunk.shape[1:]]
        if self._earlier is None:
            self._earlier = torch.zeros_like(padded[:2])
        padded[:2], padded[2 + count :] = self._earlier, 0
        self._activate(chunk, padded[2 : 2 + count, 1 : 1 + height, 1 : 1 + width])
        self._earlier.copy_(padded[count : count + 2])
        if self._fast:
            return self._fast(padded)[:count, :height, :width]
        inputs = padded[: 2 + count, : 2 + height, : 2 + width].permute(3, 0, 1, 2)[None]
        return F.conv3d(inputs, self._layer.weight, self._layer.bias)[0].permute(1, 2, 3, 0)

    def _activate(self, chunk: Tensor, target: Tensor) -> None:
        if self._norm is None:
            target.copy_(chunk)
            return
        gain = self._norm.gamma.flatten() * self._norm.scale
        rows = max(1, _VALUES_AT_ONCE // chunk[:, 0].numel()) if chunk.is_cpu else chunk.shape[1]
        for source, strip in zip(chunk.split(rows, dim=1), target.split(rows, dim=1), strict=True):
            lengths = torch.linalg.vector_norm(source, dim=-1, keepdim=True, dtype=torch.float32).clamp_(min=1e-12)
            F.silu(torch.div(source, lengths, out=strip).mul_(gain), inplace=True)


def _residual(first: _Convolution, second: _Convolution, shortcut: Any) -> Callable[[Tensor], Tensor]:
    def block(chunk: Tensor) -> Tensor:
        output = second(first(chunk))
        if isinstance(shortcut, nn.Identity):
            return output.add_(chunk)
        return output.add_(F.linear(chunk, shortcut.weight.flatten(1), shortcut.bias))

    return block


def _on_channels_first(layer: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda chunk: layer(chunk.permute(3, 0, 1, 2)[None])[0].permute(1, 2, 3, 0)


def _halved_in_space(resample: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda chunk: resample(chunk.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _halved_in_time(layer: Any, stream: Chunks) -> Chunks:
    """The first frame passes as it is. Frame k after it comes from frames 2k - 2, 2k - 1 and 2k."""
    weight, window = layer.weight.flatten(2).transpose(1, 2).flatten(1), list[Tensor]()
    for frame in chain.from_iterable(stream):
        window.append(frame)
        if len(window) == 1:
            yield frame[None]
        elif len(window) == 3:
            yield F.linear(torch.cat(window, dim=-1), weight, layer.bias)[None]
            window = [frame]
