"""Frozen weights in 8 bits, with a scale for each row. They are only stored so: products stay in 16 or 32 bits."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SCALE_SUFFIX = "_scale"
_DTYPE = torch.float8_e4m3fn


class Fp8Linear(nn.Linear):
    """A linear layer that widens its 8-bit weight for each product."""

    weight_scale: nn.Parameter

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight.to(self.weight_scale.dtype) * self.weight_scale, self.bias)


def store_in_fp8(blocks: nn.Module) -> None:
    """Change each frozen linear layer, on the meta device."""
    for layer in blocks.modules():
        if type(layer) is nn.Linear and not layer.weight.requires_grad:
            layer.__class__ = Fp8Linear
            layer.weight_scale = nn.Parameter(layer.weight.new_empty(len(layer.weight), 1), requires_grad=False)
            layer.weight = nn.Parameter(layer.weight.to(_DTYPE), requires_grad=False)


def quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return 8-bit values and their scales: powers of two, so that bf16 holds them and their products exactly."""
    largest = rows.float().abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
    scales = (largest / torch.finfo(_DTYPE).max).log2().ceil().exp2()
    return (rows / scales).to(_DTYPE), scales
