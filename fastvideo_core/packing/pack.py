"""What a packed dataset yields."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from fastvideo_core.packing.grids import Form
from fastvideo_core.packing.masks import Splits
from fastvideo_core.packing.tags import Kind


@dataclass(frozen=True, eq=False)
class _Tensors:
    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        return self._mapped(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """Pin every tensor. A DataLoader with `pin_memory=True` calls this."""
        return self._mapped(lambda tensor: tensor.pin_memory())

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        def mapped(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(mapped, value))
            if isinstance(value, _Tensors):
                return value._mapped(function)
            return function(value) if isinstance(value, Tensor) else value

        return replace(self, **{field.name: mapped(getattr(self, field.name)) for field in fields(self)})


@dataclass(frozen=True, eq=False)
class TextTokens(_Tensors):
    """Every token that has an id, the markers of visual segments too."""

    indexes: Tensor  # [n], into the pack
    ids: Tensor  # [n]
    loss_indexes: Tensor  # [l], into the pack
    labels: Tensor  # [l]
    loss_weights: Tensor  # [l]


@dataclass(frozen=True, eq=False)
class VisualTokens(_Tensors):
    """The tokens of a pack's visual segments of one kind, with the tensors that they stand for."""

    indexes: Tensor  # [n], into the pack: segment by segment, each in the order of frame, row and column
    tensors: tuple[Tensor, ...]  # one for each segment
    forms: tuple[Form, ...]  # what each tensor is
    grids: Tensor  # [segments, 3], in tokens


@dataclass(frozen=True, eq=False)
class VaeTokens(VisualTokens):
    """The tokens of a pack's VAE segments, with their positions and timesteps."""

    positions: Tensor  # [n, 3]: frame, row, column
    position_ids: Tensor  # [n]: the same, flattened over the largest grid
    timesteps: Tensor  # [n]: standard normal, or -inf where clean, which a sigmoid turns into no noise
    loss_indexes: Tensor  # into the pack: the tokens that are not clean


@dataclass(frozen=True, eq=False)
class Pack(_Tensors):
    """Several samples in one sequence of tokens, with all that a model needs to tell them apart."""

    sample_ids: tuple[str, ...]
    sample_kinds: tuple[Kind, ...]
    target_counts: tuple[int, ...]  # the target segments of each sample
    splits: Splits
    max_tokens: int
    positions: Tensor  # [tokens]
    tasks: Tensor  # [tokens]
    modalities: Tensor  # [tokens]
    text: TextTokens
    vae: VaeTokens
    vit: VisualTokens
    skipped: tuple[str, ...] = ()  # the ids of samples that its reader has left out since its previous pack

    @property
    def sample_lengths(self) -> tuple[int, ...]:
        return self.splits.sample_lengths

    @property
    def tokens(self) -> int:
        return sum(self.sample_lengths)

    @property
    def fill(self) -> float:
        return self.tokens / self.max_tokens

    @property
    def padded_splits(self) -> Splits:
        return self.splits.padded(self.max_tokens)

    def dense_masks(self) -> list[Tensor]:
        """Build bool [queries, keys] for each sample, on the pack's device. They are large, so they are not kept."""
        return self.splits.dense_masks(self.positions.device)

    def block_mask(self) -> BlockMask:
        """Build flex attention's mask for the pack padded to `max_tokens`, so that one kernel serves every pack."""
        return self.padded_splits.block_mask(self.positions.device)
