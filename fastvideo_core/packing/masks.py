"""Who sees whom.

A query sees a key exactly when they are in one sample; and the key is not after the query, or both are in one split
that is not causal; and the key is not in a noise split other than the query's own.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from fastvideo_core.packing.tags import Mode

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Splits:
    """The attention splits of a pack. No split spans two samples."""

    sample_lengths: tuple[int, ...]
    lengths: tuple[int, ...]
    modes: tuple[Mode, ...]

    def padded(self, tokens: int) -> "Splits":
        """Add one more sample, of padding, unless there is no room for it."""
        padding = tokens - sum(self.lengths)
        assert padding >= 0
        if not padding:
            return self
        return Splits((*self.sample_lengths, padding), (*self.lengths, padding), (*self.modes, "causal"))

    def dense_masks(self, device: torch.device | str = "cpu") -> list[Tensor]:
        """Build, for each sample, bool [queries, keys], true where the query sees the key."""
        masks, splits = [], zip(self.lengths, self.modes, strict=True)
        for tokens in self.sample_lengths:
            mask, start = torch.ones(tokens, tokens, dtype=torch.bool, device=device).tril_(), 0
            while start < tokens:
                length, mode = next(splits)
                stop = start + length
                if mode != "causal":
                    mask[start:stop, start:stop] = True
                if mode == "noise":
                    mask[stop:, start:stop] = False
                start = stop
            masks.append(mask)
        return masks

    def mask_mod(self, device: torch.device | str = "cpu") -> MaskMod:
        """Return the rule as flex attention takes it."""

        def per_token(values: Sequence[int], lengths: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32).repeat_interleave(torch.tensor(lengths)).to(device)

        # Each token is seen by one range of queries, which makes the kernel's test two look-ups.
        stops = list(itertools.accumulate(self.lengths))
        starts = [0, *stops[:-1]]
        is_causal, is_noise = (
            per_token([mode == wanted for mode in self.modes], self.lengths).bool() for wanted in ("causal", "noise")
        )
        own = torch.arange(stops[-1], dtype=torch.int32, device=device)
        sample_stops = per_token(list(itertools.accumulate(self.sample_lengths)), self.sample_lengths)
        first = torch.where(is_causal, own, per_token(starts, self.lengths))
        stop = torch.where(is_noise, per_token(stops, self.lengths), sample_stops)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (query >= first[key]) & (query < stop[key])

        return sees

    def block_mask(self, device: torch.device | str = "cpu") -> BlockMask:
        # Uncompiled, this holds the whole dense mask for a moment: gigabytes at a real cap.
        create = torch.compile(create_block_mask) if torch.device(device).type == "cuda" else create_block_mask
        tokens = sum(self.lengths)
        return create(self.mask_mod(device), None, None, tokens, tokens, device=device)
