"""Attention: the one function through which every denoiser computes it, and the choice of torch's kernel."""

import importlib.util
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor
from torch.nn import attention
from torch.nn.attention import SDPBackend

from fastvideo_core.models.devices import distance
from fastvideo_core.models.racing import Contestants, Racer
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


def present_kernels(device: torch.device) -> list[str]:
    """Name the attention kernels that can be tried on the device."""
    has_third = importlib.util.find_spec("flash_attn_interface") is not None
    return [name for name in _KERNELS if device.type == "cuda" and (name != "flash3" or has_third)]


@contextmanager
def attention_by(variant: str, device: torch.device, *, only: bool = False) -> Iterator[None]:
    """Prefer one of torch's kernels in the whole process, backward passes included. An absent one is ignored.

    diffusers' backends for these kernels would not do: they have no fallback for the shapes and dtypes that a kernel
    refuses, and its FlashAttention 3 bypasses the operators whose results recomputation keeps.
    """
    with ExitStack() as stack:
        if variant in present_kernels(device):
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
    suited = [STOCK, *present_kernels(device) * (dtype != torch.float32)]  # which has only one fast kernel

    def attended(variant: str, inputs: Tensor) -> list[Tensor]:
        *given, gradient = (each[None].requires_grad_(trains) for each in inputs)
        with attention_by(variant, device, only=True), torch.set_grad_enabled(trains):
            output = attend(*given)
            return [output.detach(), *(torch.autograd.grad(output, given, gradient) if trains else ())]

    def contestants() -> Contestants:
        inputs = torch.randn(4, *shape, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)
        rounding = distance(attended(STOCK, inputs[:, :_SHORT]), attended(STOCK, inputs[:, :_SHORT].float()))
        return Contestants({name: partial(attended, name, inputs) for name in suited}, rounding)

    return racer.choose("attention", [str(dtype), trains], shape, flops, contestants, suited=suited)
