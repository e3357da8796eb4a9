"""The precisions that a network can be loaded in."""

from typing import Literal

Precision = Literal["auto", "fp32", "tf32", "bf16", "fp16"]
PlainPrecision = Literal["auto", "fp32", "bf16", "fp16"]  # only the VAE is made of convolutions, which tf32 is for
Convolutions = Literal["auto", "stock", "winograd"]


def resolve_precision(precision: Precision, *, on_cuda: bool, is_vae: bool = False) -> Precision:
    """Replace auto: by fp32 on a CPU, and on CUDA by tf32 for the VAE and bf16 for the rest."""
    if precision != "auto":
        return precision
    return "fp32" if not on_cuda else "tf32" if is_vae else "bf16"
