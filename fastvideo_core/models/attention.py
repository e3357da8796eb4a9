"""The one place of attention.

Every denoiser computes it through `attend`. This module also chooses torch's kernel for it, and lays out the tokens of
several videos in one sequence, which may be split across ranks.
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
from fastvideo_core.models.variants import STOCK

_KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "flash3": SDPBackend.FLASH_ATTENTION,
}
_FALLBACKS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # for float32, and for shapes that a kernel refuses
_SHORT = 2048  # tokens, at which stock's rounding is measured


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute attention on [batch, tokens, heads, width], in which every query sees every key.

    There is no mask, so that the fused kernels serve. For packs and causal blocks, callers slice the sequence.
    """
    output: Tensor = dispatch_attention_fn(query, key, value)
    return output


def available_attention_kernels(device: torch.device) -> list[str]:
    """Name the attention kernels that can be tried on the device."""
    has_third = importlib.util.find_spec("flash_attn_interface") is not None
    return [name for name in _KERNELS if device.type == "cuda" and (name != "flash3" or has_third)]


@contextmanager
def use_attention_kernel(variant: str, device: torch.device, *, only: bool = False) -> Iterator[None]:
    """Prefer one of torch's kernels in the whole process, backward passes included. An absent one is ignored.

    diffusers' backends for these kernels would not do: they have no fallback for the shapes and dtypes that a kernel
    refuses, and its FlashAttention 3 bypasses the operators whose results recomputation keeps.
    """
    with ExitStack() as stack:
        if variant in available_attention_kernels(device):
            if variant == "flash3":
                attention.activate_flash_attention_impl("FA3")
                stack.callback(attention.restore_flash_attention_impl)
            stack.enter_context(attention.sdpa_kernel([_KERNELS[variant], *_FALLBACKS * (not only)], set_priority=True))
        yield


def choose_attention(
    racer: Racer, shape: tuple[int, int, int], dtype: torch.dtype, flops: float, *, trains: bool
) -> str:
    """Choose the kernel for self-attention on [tokens, heads, width]."""
    device = racer.device
    suited = [STOCK, *available_attention_kernels(device) * (dtype != torch.float32)]  # which has only one fast kernel

    def attended(variant: str, inputs: Tensor) -> list[Tensor]:
        *given, gradient = (each[None].requires_grad_(trains) for each in inputs)
        with use_attention_kernel(variant, device, only=True), torch.set_grad_enabled(trains):
            output = attend(*given)
            return [output.detach(), *(torch.autograd.grad(output, given, gradient) if trains else ())]

    def contestants() -> RaceCandidates:
        inputs = torch.randn(4, *shape, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)
        rounding = relative_error(attended(STOCK, inputs[:, :_SHORT]), attended(STOCK, inputs[:, :_SHORT].float()))
        return RaceCandidates({name: partial(attended, name, inputs) for name in suited}, rounding)

    return racer.choose("attention", [str(dtype), trains], shape, flops, contestants, suited=suited)


class Segments:
    """Consecutive runs of tokens. Neighbours of equal length are computed as one batch."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._groups = [(len(list(same)), length) for length, same in groupby(lengths)]
        self.batch = len(lengths) if len(self._groups) == 1 else 0  # how many runs there are, if all are equal

    def map(self, function: Callable[..., Tensor], tokens: Sequence[Tensor], by_run: Sequence[Tensor] = ()) -> Tensor:
        """Call `function` with each of `tokens` as [runs, length, ...], and those runs' rows of each of `by_run`."""
        if self.batch:  # without naming their length, so that one compiled graph serves all
            return function(*(each.unflatten(0, (self.batch, -1)) for each in tokens), *by_run).flatten(0, 1)
        pieces = [each.split([count * length for count, length in self._groups]) for each in tokens]
        rows = [each.split([count for count, _ in self._groups]) for each in by_run]
        outputs = [
            function(*(each[at].unflatten(0, group) for each in pieces), *(each[at] for each in rows)).flatten(0, 1)
            for at, group in enumerate(self._groups)
            if group[1]
        ]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class SequenceSlice:
    """This rank's part of a sequence (Ulysses). Padding makes the parts equal, and no token ever attends to it."""

    def __init__(self, total: int, group: dist.ProcessGroup | None) -> None:
        self._total, self._group = total, group
        self._ranks, rank = (group.size(), group.rank()) if group else (1, 0)
        self._size = -(-total // self._ranks)
        self._start = rank * self._size

    def of(self, tokens: Tensor) -> Tensor:
        """Cut this rank's part from the whole sequence."""
        return self._padded(tokens)[self._start : self._start + self._size] if self._group else tokens

    def runs(self, lengths: Sequence[int]) -> Segments:
        """Return what lies here of runs of these lengths. The padding counts as part of the last."""
        edges = [0, *accumulate(lengths[:-1]), self._size * self._ranks]
        clipped = [min(max(edge, self._start), self._start + self._size) for edge in edges]
        return Segments([end - start for start, end in pairwise(clipped)])

    def by_heads(self, tokens: Tensor) -> Tensor:
        """Trade our tokens with all heads, [n, H, d], for all tokens with our heads, [N, H / ranks, d]."""
        if not self._group:
            return tokens
        exchanged = _exchange(tokens.unflatten(1, (self._ranks, -1)).transpose(0, 1), self._group)
        return exchanged.flatten(0, 1)[: self._total]

    def by_tokens(self, tokens: Tensor) -> Tensor:
        """Undo `by_heads`."""
        if not self._group:
            return tokens
        exchanged = _exchange(self._padded(tokens).unflatten(0, (self._ranks, -1)), self._group)
        return exchanged.transpose(0, 1).flatten(1, 2)

    def gathered(self, tokens: Tensor) -> Tensor:
        """Gather the whole sequence. Gradients reach only our own tokens, so the ranks' add up to the whole."""
        if not self._group:
            return tokens
        parts = [torch.empty_like(tokens) for _ in range(self._ranks)]
        dist.all_gather(parts, tokens.detach().contiguous(), self._group)
        parts[self._group.rank()] = tokens
        return torch.cat(parts)[: self._total]

    def _padded(self, tokens: Tensor) -> Tensor:
        return F.pad(tokens, (0, 0) * (tokens.ndim - 1) + (0, self._size * self._ranks - self._total))


class _Exchange(torch.autograd.Function):
    """Row i goes to rank i. It is its own adjoint."""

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
