"""Attention for all denoisers, which compute it through `attend`.

This module also chooses torch's attention kernel, and handles sequences that pack several videos or are split across
ranks.
"""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor
from torch.nn import attention
from torch.nn.attention import SDPBackend

from fastvideo_core.models.devices import relative_error
from fastvideo_core.models.racing import RaceCandidates, Racer
from fastvideo_core.models.sampled_attention import attend_with_sampled_backward, samples_rows
from fastvideo_core.models.variants import STOCK

_KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "flash3": SDPBackend.FLASH_ATTENTION,
}
_FALLBACKS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # for float32, and for shapes that a kernel refuses
_ROUNDING_TOKENS = 2048  # the length at which the default kernel's rounding error is measured


def attend(query: Tensor, key: Tensor, value: Tensor, *, exact_backward: bool = False) -> Tensor:
    """Compute attention on [batch, tokens, heads, width], in which every query sees every key.

    It takes no mask, which would rule out fused kernels. For packed videos or causal blocks, callers slice the input.
    """
    if samples_rows(key) and not exact_backward:
        return attend_with_sampled_backward(query, key, value)
    output: Tensor = dispatch_attention_fn(query, key, value)
    return output


def available_attention_kernels(device: torch.device) -> list[str]:
    has_flash3 = importlib.util.find_spec("flash_attn_interface") is not None
    return [name for name in _KERNELS if device.type == "cuda" and (name != "flash3" or has_flash3)]


@contextmanager
def use_attention_kernel(variant: str, device: torch.device, *, only: bool = False) -> Iterator[None]:
    """Prefer one of torch's kernels in the whole process, backward passes included. An unavailable kernel is ignored.

    With `only`, there is no fallback for the shapes and dtypes that the kernel refuses. diffusers' backends are not
    used: they never fall back, and its FlashAttention 3 bypasses the operators that activation checkpointing saves.
    """
    with ExitStack() as stack:
        if variant in available_attention_kernels(device):
            if variant == "flash3":
                attention.activate_flash_attention_impl("FA3")
                stack.callback(attention.restore_flash_attention_impl)
            fallbacks = [] if only else _FALLBACKS
            stack.enter_context(attention.sdpa_kernel([_KERNELS[variant], *fallbacks], set_priority=True))
        yield


def choose_attention(
    racer: Racer, shape: tuple[int, int, int], dtype: torch.dtype, flops: float, *, trains: bool
) -> str:
    """Choose the kernel for self-attention on [tokens, heads, width]."""
    device = racer.device
    # float32 has only one fast kernel.
    usable = [STOCK] if dtype == torch.float32 else [STOCK, *available_attention_kernels(device)]

    def run(variant: str, inputs: Tensor) -> list[Tensor]:
        *qkv, gradient = (tensor[None].requires_grad_(trains) for tensor in inputs)
        with use_attention_kernel(variant, device, only=True), torch.set_grad_enabled(trains):
            output = attend(*qkv)
            gradients = torch.autograd.grad(output, qkv, gradient) if trains else ()
            return [output.detach(), *gradients]

    def make_candidates() -> RaceCandidates:
        inputs = torch.randn(4, *shape, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)
        short = inputs[:, :_ROUNDING_TOKENS]
        rounding = relative_error(run(STOCK, short), run(STOCK, short.float()))
        return RaceCandidates({name: partial(run, name, inputs) for name in usable}, rounding)

    return racer.choose("attention", [str(dtype), trains], shape, flops, make_candidates, usable=usable)


class Segments:
    """Consecutive segments of a token sequence, such as its videos. Neighbours of equal length form one batch."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._groups = [(len(list(same)), length) for length, same in groupby(lengths)]
        self.batch = len(lengths) if len(self._groups) == 1 else 0  # the number of segments, or 0 if they differ

    def map(self, function: Callable[..., Tensor], tokens: Sequence[Tensor], rows: Sequence[Tensor] = ()) -> Tensor:
        """Call `function(*tokens, *rows)` on each batch of segments, and join the outputs into one sequence.

        Each of `tokens` is [n, ...], and is passed as [segments, length, ...]. Each of `rows` has a row per segment.
        """
        if self.batch:  # the length is given as -1, so that one compiled graph serves all lengths
            return function(*(tensor.unflatten(0, (self.batch, -1)) for tensor in tokens), *rows).flatten(0, 1)
        token_splits = [tensor.split([count * length for count, length in self._groups]) for tensor in tokens]
        row_splits = [tensor.split([count for count, _ in self._groups]) for tensor in rows]
        outputs = []
        for index, (count, length) in enumerate(self._groups):
            if length:
                batches = [split[index].unflatten(0, (count, length)) for split in token_splits]
                outputs.append(function(*batches, *(split[index] for split in row_splits)).flatten(0, 1))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class SequenceSlice:
    """This rank's slice of a sequence (Ulysses parallelism). Padding makes slices equal, and is never attended to."""

    def __init__(self, total: int, group: dist.ProcessGroup | None) -> None:
        self._total = total
        self._group = group
        self._ranks = group.size() if group else 1
        self._size = -(-total // self._ranks)  # divides, rounding up
        self._start = group.rank() * self._size if group else 0

    def take(self, tokens: Tensor) -> Tensor:
        """Cut this rank's slice from the whole sequence."""
        return self._pad(tokens)[self._start : self._start + self._size] if self._group else tokens

    def segments(self, lengths: Sequence[int]) -> Segments:
        """Clip segments of the whole sequence to this slice. The padding counts as part of the last segment."""
        edges = [0, *accumulate(lengths[:-1]), self._size * self._ranks]
        clipped = [min(max(edge, self._start), self._start + self._size) for edge in edges]
        return Segments([end - start for start, end in pairwise(clipped)])

    def by_heads(self, tokens: Tensor) -> Tensor:
        """Turn [this rank's tokens, all heads, d] into [all tokens, this rank's heads, d], by an all-to-all."""
        if not self._group:
            return tokens
        exchanged = _exchange(tokens.unflatten(1, (self._ranks, -1)).transpose(0, 1), self._group)
        return exchanged.flatten(0, 1)[: self._total]

    def by_tokens(self, tokens: Tensor) -> Tensor:
        """Undo `by_heads`."""
        if not self._group:
            return tokens
        exchanged = _exchange(self._pad(tokens).unflatten(0, (self._ranks, -1)), self._group)
        return exchanged.transpose(0, 1).flatten(1, 2)

    def gather(self, tokens: Tensor) -> Tensor:
        """Gather the whole sequence. Gradients reach only this rank's tokens, so all ranks' add up to the total."""
        if not self._group:
            return tokens
        parts = [torch.empty_like(tokens) for _ in range(self._ranks)]
        dist.all_gather(parts, tokens.detach().contiguous(), self._group)
        parts[self._group.rank()] = tokens
        return torch.cat(parts)[: self._total]

    def _pad(self, tokens: Tensor) -> Tensor:
        return F.pad(tokens, (0, 0) * (tokens.ndim - 1) + (0, self._size * self._ranks - self._total))


class _Exchange(torch.autograd.Function):
    """An all-to-all that sends row i to rank i. Its backward pass is the same exchange."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        received = rows.new_empty(rows.shape)
        dist.all_to_all_single(received, rows.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _exchange(gradients[0], ctx.group), None


_exchange: Callable[[Tensor, dist.ProcessGroup], Tensor] = _Exchange.apply
