"""The formulas of adapters that change a weight by more than a LoRA's two matrices: DoRA, LoHa, LoKr, GLoRA and OFT."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Factors = Mapping[str, Tensor]  # by role, which is a tensor's kind in a LoRA's file, such as "down" or "lokr_w1"


class Factorisation(NamedTuple):
    """One way to store a change to a weight, as a few small tensors called factors."""

    # Gives the unscaled change [out, in] from the factors and the weight [out, in]. KeyError if a factor is missing.
    formula: Callable[[Factors, Tensor], Tensor]
    rank: Callable[[Factors], int | None]  # gives the divisor of alpha, or None if the change is not scaled


def _product(factors: Factors, left: str, right: str) -> Tensor:
    return factors[left].flatten(1) @ factors[right].flatten(1)


def _lokr(factors: Factors, _: Tensor) -> Tensor:
    first, second = (
        factors[name].flatten(1) if name in factors else _product(factors, f"{name}_a", f"{name}_b")
        for name in ("lokr_w1", "lokr_w2")
    )
    return torch.kron(first, second)


def _glora(factors: Factors, weight: Tensor) -> Tensor:
    """Return weight @ A + B, where A and B are each a product of two factors, the tall one first.

    Versions of LyCORIS differ in which factor they number 1, so the order is read from the shapes.
    """
    left, right = ("1", "2") if len(factors["a1"]) > len(factors["a2"]) else ("2", "1")
    on_the_input = weight @ factors[f"a{left}"].flatten(1) @ factors[f"a{right}"].flatten(1)
    return on_the_input + _product(factors, f"b{left}", f"b{right}")


def _oft(factors: Factors, weight: Tensor) -> Tensor:
    """Rotate blocks of the weight's rows. BOFT does so several times, with the rows interleaved ever more widely."""
    rotations = factors["oft_blocks"]
    size = rotations.shape[-1]
    if rotations.dim() == 3:
        rotated = (rotations.mT @ weight.unflatten(0, (-1, size))).flatten(0, 1)
    else:
        rotated = weight
        for level, rotation in enumerate(rotations):
            stride = 2**level * (size // 2)
            interleaved = rotated.unflatten(0, (-1, 2, stride)).transpose(1, 2).flatten(0, 2)
            turned = (rotation @ interleaved.unflatten(0, (-1, size))).flatten(0, 1)
            rotated = turned.unflatten(0, (-1, stride, 2)).transpose(1, 2).flatten(0, 2)
    if "rescale" in factors:
        rotated = rotated * factors["rescale"].reshape(-1, 1)
    change: Tensor = rotated - weight
    return change


def oft_rotations(blocks: Tensor, limit: float) -> Tensor:
    """Turn OFT's stored blocks [..., n, n] into rotations. `limit` is OFT's alpha, which caps their norm unless 0."""
    skew = blocks - blocks.mT
    if 0 < limit < skew.norm():
        skew = skew * limit / skew.norm()
    identity = torch.eye(skew.shape[-1])
    return (identity + skew) @ (identity - skew).inverse()


def _loha(factors: Factors, _: Tensor) -> Tensor:
    return _product(factors, "hada_w1_a", "hada_w1_b") * _product(factors, "hada_w2_a", "hada_w2_b")


def _lokr_rank(factors: Factors) -> int | None:
    return next((len(factors[name]) for name in ("lokr_w2_b", "lokr_w1_b") if name in factors), None)


LORA = Factorisation(lambda factors, _: _product(factors, "up", "down"), lambda factors: len(factors["down"]))
LOHA = Factorisation(_loha, lambda factors: len(factors["hada_w1_b"]))
LOKR = Factorisation(_lokr, _lokr_rank)
GLORA = Factorisation(_glora, lambda factors: min(len(factors["a1"]), len(factors["a2"])))
OFT = Factorisation(_oft, lambda _: None)


def factorisation_of(role: str) -> Factorisation:
    if role in ("down", "up"):
        return LORA
    if role in ("oft_blocks", "rescale"):
        return OFT
    return {"hada": LOHA, "lokr": LOKR}.get(role.partition("_")[0], GLORA)


class WeightChange(nn.Module):
    """Computes a change from its factors on demand. Stored whole, the changes would be as large as the model."""

    def __init__(
        self, factorisation: Factorisation, factors: Factors, scale: float, strength: float, magnitude: Tensor | None
    ) -> None:
        """`magnitude`, for DoRA, is the norm that each row [out, 1] or each column [1, in] has after the change."""
        super().__init__()
        self._formula = factorisation.formula
        self._scale = scale
        self._strength = strength
        self._roles = list(factors)
        for role, tensor in {**factors, "magnitude": magnitude}.items():
            self.register_buffer(role, tensor, persistent=False)

    def forward(self, weight: Tensor) -> Tensor:
        """Return the change in float32, in the shape of the weight."""
        with torch.autocast(weight.device.type, enabled=False):
            base = weight.float().reshape(len(weight), -1)
            factors = {role: getattr(self, role).to(base) for role in self._roles}
            change = self._scale * self._formula(factors, base).reshape(base.shape)
            if isinstance(self.magnitude, Tensor):
                axis = 1 if self.magnitude.shape[1] == 1 else 0
                change = F.normalize(base + change, dim=axis) * self.magnitude.to(base) - base
            return (self._strength * change).reshape(weight.shape)


class ChangedLinear(nn.Linear):
    """A linear layer that applies its changes separately, since merging into 16-bit weights would round them away."""

    def __init__(self, layer: nn.Linear, changes: Sequence[WeightChange]) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.weight = layer.weight
        self.bias = layer.bias
        self.changes = nn.ModuleList(changes).to(layer.weight.device)

    def forward(self, tokens: Tensor) -> Tensor:
        change = torch.stack([weight_change(self.weight) for weight_change in self.changes]).sum(0)
        return super().forward(tokens) + F.linear(tokens, change.to(tokens.dtype))
