"""Defines `Pack`, which a packed dataset yields, and builds a pack from arranged samples.

A query attends to a key exactly when all of these hold: they are in the same sample; the key is not after the query, or
both are in one split that is not causal; and the key is not in a noise split other than the query's own.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from fastvideo_core.packing.arrangement import Arrangement
from fastvideo_core.packing.elements import Element, Form, TextElement, TokenGrid, latent_positions
from fastvideo_core.packing.settings import TASK_TAGS, GeometrySettings, Kind, Modality, Mode, PackingSettings

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_NO_ID = -1


@dataclass(frozen=True)
class Splits:
    """The attention splits of a pack. No split spans two samples."""

    sample_lengths: tuple[int, ...]
    lengths: tuple[int, ...]
    modes: tuple[Mode, ...]

    def padded(self, tokens: int) -> "Splits":
        """Return the splits with one more sample, of padding, that brings them to `tokens` tokens."""
        padding = tokens - sum(self.lengths)
        assert padding >= 0
        if not padding:
            return self
        return Splits((*self.sample_lengths, padding), (*self.lengths, padding), (*self.modes, "causal"))

    def dense_masks(self, device: torch.device | str = "cpu") -> list[Tensor]:
        """Build, for each sample, bool [queries, keys], true where the query sees the key."""
        masks = []
        splits = zip(self.lengths, self.modes, strict=True)
        for tokens in self.sample_lengths:
            mask = torch.ones(tokens, tokens, dtype=torch.bool, device=device).tril_()
            start = 0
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
        """Return the attention rule as a `mask_mod` function for flex attention."""

        def per_token(values: Sequence[int], lengths: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32).repeat_interleave(torch.tensor(lengths)).to(device)

        # Each key is seen by one contiguous range of queries, from first[key] to stop[key], so the test is cheap.
        stops = list(itertools.accumulate(self.lengths))
        starts = [0, *stops[:-1]]
        is_causal = per_token([mode == "causal" for mode in self.modes], self.lengths).bool()
        is_noise = per_token([mode == "noise" for mode in self.modes], self.lengths).bool()
        own_index = torch.arange(stops[-1], dtype=torch.int32, device=device)
        sample_stops = per_token(list(itertools.accumulate(self.sample_lengths)), self.sample_lengths)
        first = torch.where(is_causal, own_index, per_token(starts, self.lengths))
        stop = torch.where(is_noise, per_token(stops, self.lengths), sample_stops)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (query >= first[key]) & (query < stop[key])

        return sees

    def block_mask(self, device: torch.device | str = "cpu") -> BlockMask:
        # Compile on CUDA: otherwise the whole dense mask is built first, which takes gigabytes at a usual max_tokens.
        create = torch.compile(create_block_mask) if torch.device(device).type == "cuda" else create_block_mask
        tokens = sum(self.lengths)
        return create(self.mask_mod(device), None, None, tokens, tokens, device=device)


@dataclass(frozen=True, eq=False)
class _Tensors:
    """A dataclass whose tensors, nested ones included, can be moved or pinned together."""

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """Pin every tensor. A DataLoader with `pin_memory=True` calls this."""
        return self._map_tensors(lambda tensor: tensor.pin_memory())

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        def convert(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(convert, value))
            if isinstance(value, _Tensors):
                return value._map_tensors(function)
            return function(value) if isinstance(value, Tensor) else value

        return replace(self, **{field.name: convert(getattr(self, field.name)) for field in fields(self)})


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


def build_pack(arrangements: Sequence[Arrangement], settings: PackingSettings, skipped: tuple[str, ...]) -> Pack:
    lengths = tuple(arrangement.size.tokens for arrangement in arrangements)
    splits = [split for arrangement in arrangements for split in arrangement.splits]
    modalities = [[element.modality for element in arrangement.elements] for arrangement in arrangements]
    task_tags = [TASK_TAGS[arrangement.task] for arrangement in arrangements]
    table = _TokenTable(sum(lengths))
    for split in splits:
        for element, position in split.elements:
            table.append(element, position, split.timestep)
    return Pack(
        sample_ids=tuple(arrangement.id for arrangement in arrangements),
        sample_kinds=tuple(arrangement.kind for arrangement in arrangements),
        target_counts=tuple(of_sample.count(Modality.TARGET) for of_sample in modalities),
        splits=Splits(lengths, tuple(split.tokens for split in splits), tuple(split.mode for split in splits)),
        max_tokens=settings.max_tokens,
        positions=torch.from_numpy(table.positions),
        tasks=torch.tensor(task_tags).repeat_interleave(torch.tensor(lengths)),
        modalities=torch.from_numpy(table.modalities),
        text=table.text(),
        vae=table.vae(settings.geometry),
        vit=table.visuals(vit=True),
        skipped=skipped,
    )


class _TokenTable:
    """One row for each token. Every array of the pack is selected from it, so their lengths cannot disagree."""

    def __init__(self, tokens: int) -> None:
        self.positions = np.zeros(tokens, np.int64)
        self.modalities = np.zeros(tokens, np.int64)
        self._ids = np.full(tokens, _NO_ID, np.int64)
        self._labels = np.full(tokens, _NO_ID, np.int64)
        self._weights = np.zeros(tokens, np.float32)
        self._timesteps = np.full(tokens, -np.inf, np.float32)
        self._vae_grids: list[TokenGrid] = []
        self._vit_grids: list[TokenGrid] = []
        self._filled = 0

    def append(self, element: Element, position: int, timestep: float) -> None:
        start = self._filled
        stop = start + element.tokens
        self.modalities[start:stop] = element.modality
        if isinstance(element, TextElement):
            self._ids[start:stop] = element.opening + element.body + element.closing
            self.positions[start:stop] = np.arange(position, position + element.tokens)
            if count := element.predicted:  # each label is the next token's id
                self._labels[stop - count - 1 : stop - 1] = self._ids[stop - count : stop]
                self._weights[stop - count - 1 : stop - 1] = 1 / math.sqrt(count)
        else:
            self._ids[[start, stop - 1]] = element.opening + element.closing
            self.positions[start:stop] = position
            grids = self._vit_grids if element.modality == Modality.VIT else self._vae_grids
            grids.append(element.grid)
            if element.modality == Modality.TARGET:
                by_frame = self._timesteps[start + 1 : stop - 1].reshape(element.grid.size[0], -1)
                by_frame[:] = timestep
                by_frame[list(element.clean_frames)] = -np.inf
        if element.closing_label is not None:
            self._labels[stop - 1] = element.closing_label
            self._weights[stop - 1] = 1
        self._filled = stop

    def text(self) -> TextTokens:
        indexes = np.flatnonzero(self._ids != _NO_ID)
        losses = np.flatnonzero(self._labels != _NO_ID)
        return TextTokens(
            indexes=torch.from_numpy(indexes),
            ids=torch.from_numpy(self._ids[indexes]),
            loss_indexes=torch.from_numpy(losses),
            labels=torch.from_numpy(self._labels[losses]),
            loss_weights=torch.from_numpy(self._weights[losses]),
        )

    def visuals(self, *, vit: bool) -> VisualTokens:
        """Select the ViT tokens, or else the VAE tokens, and load their tensors. Visual tokens have no id."""
        grids = self._vit_grids if vit else self._vae_grids
        indexes = torch.from_numpy(np.flatnonzero((self._ids == _NO_ID) & ((self.modalities == Modality.VIT) == vit)))
        sizes = torch.tensor([grid.size for grid in grids], dtype=torch.int64).view(-1, 3)
        return VisualTokens(indexes, tuple(grid.tensor() for grid in grids), tuple(grid.form for grid in grids), sizes)

    def vae(self, geometry: GeometrySettings) -> VaeTokens:
        tokens = self.visuals(vit=False)
        by_segment = [latent_positions(grid.size, geometry) for grid in self._vae_grids]
        positions = torch.cat([torch.empty(0, 3, dtype=torch.int64), *by_segment])
        _, rows, columns = geometry.max_grid
        timesteps = torch.from_numpy(self._timesteps)[tokens.indexes]
        return VaeTokens(
            **vars(tokens),
            positions=positions,
            position_ids=(positions[:, 0] * rows + positions[:, 1]) * columns + positions[:, 2],
            timesteps=timesteps,
            loss_indexes=tokens.indexes[timesteps.isfinite()],
        )
