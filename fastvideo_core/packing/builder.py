"""Arrangements to a pack's tensors."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastvideo_core.packing.arrangement import Arrangement
from fastvideo_core.packing.elements import Element, Picture, Words
from fastvideo_core.packing.grids import TokenGrid, latent_positions
from fastvideo_core.packing.masks import Splits
from fastvideo_core.packing.pack import Pack, TextTokens, VaeTokens, VisualTokens
from fastvideo_core.packing.settings import GeometrySettings
from fastvideo_core.packing.tags import TASK_TAGS, Modality

_NONE = -1


def build_pack(arrangements: Sequence[Arrangement], geometry: GeometrySettings, max_tokens: int) -> Pack:
    lengths = tuple(arrangement.size.tokens for arrangement in arrangements)
    splits = [split for arrangement in arrangements for split in arrangement.splits]
    table = _Table(sum(lengths))
    for split in splits:
        for element, position in split.elements:
            table.append(element, position, split.timestep)
    return Pack(
        sample_ids=tuple(arrangement.id for arrangement in arrangements),
        sample_kinds=tuple(arrangement.kind for arrangement in arrangements),
        target_counts=tuple(
            sum(element.modality == Modality.TARGET for element in each.elements) for each in arrangements
        ),
        splits=Splits(lengths, tuple(split.tokens for split in splits), tuple(split.mode for split in splits)),
        max_tokens=max_tokens,
        positions=torch.from_numpy(table.positions),
        tasks=torch.tensor([TASK_TAGS[each.task] for each in arrangements]).repeat_interleave(torch.tensor(lengths)),
        modalities=torch.from_numpy(table.modalities),
        text=table.text(),
        vae=table.vae(geometry),
        vit=table.vit(),
    )


class _Table:
    """One row for each token. Every array of the pack is selected from it, so their lengths cannot disagree."""

    def __init__(self, tokens: int) -> None:
        self.positions, self.modalities = np.zeros(tokens, np.int64), np.zeros(tokens, np.int64)
        self._ids, self._labels = np.full(tokens, _NONE, np.int64), np.full(tokens, _NONE, np.int64)
        self._weights, self._timesteps = np.zeros(tokens, np.float32), np.full(tokens, -np.inf, np.float32)
        self._vae_grids: list[TokenGrid] = []
        self._vit_grids: list[TokenGrid] = []
        self._filled = 0

    def append(self, element: Element, position: int, timestep: float) -> None:
        start, stop = self._filled, self._filled + element.tokens
        self.modalities[start:stop] = element.modality
        if isinstance(element, Words):
            self._write_words(element, start, stop, position)
        else:
            self._write_picture(element, start, stop, position, timestep)
        if element.closing_label is not None:
            self._labels[stop - 1], self._weights[stop - 1] = element.closing_label, 1
        self._filled = stop

    def text(self) -> TextTokens:
        indexes, losses = np.flatnonzero(self._ids != _NONE), np.flatnonzero(self._labels != _NONE)
        columns = indexes, self._ids[indexes], losses, self._labels[losses], self._weights[losses]
        return TextTokens(*map(torch.from_numpy, columns))

    def vit(self) -> VisualTokens:
        return _visual_tokens(self._vit_grids, self._visual_indexes(vit=True))

    def vae(self, geometry: GeometrySettings) -> VaeTokens:
        indexes = self._visual_indexes(vit=False)
        by_segment = [latent_positions(grid.size, geometry) for grid in self._vae_grids]
        positions = torch.cat([torch.empty(0, 3, dtype=torch.int64), *by_segment])
        _, rows, columns = geometry.max_grid
        timesteps = torch.from_numpy(self._timesteps)[indexes]
        return VaeTokens(
            **vars(_visual_tokens(self._vae_grids, indexes)),
            positions=positions,
            position_ids=(positions[:, 0] * rows + positions[:, 1]) * columns + positions[:, 2],
            timesteps=timesteps,
            loss_indexes=indexes[timesteps.isfinite()],
        )

    def _write_words(self, words: Words, start: int, stop: int, position: int) -> None:
        self._ids[start:stop] = words.opening + words.body + words.closing
        self.positions[start:stop] = np.arange(position, position + words.tokens)
        if count := words.predicted:
            self._labels[stop - count - 1 : stop - 1] = self._ids[stop - count : stop]
            self._weights[stop - count - 1 : stop - 1] = 1 / math.sqrt(count)

    def _write_picture(self, picture: Picture, start: int, stop: int, position: int, timestep: float) -> None:
        self._ids[[start, stop - 1]] = picture.opening + picture.closing
        self.positions[start:stop] = position
        (self._vit_grids if picture.modality == Modality.VIT else self._vae_grids).append(picture.grid)
        if picture.modality == Modality.TARGET:
            by_frame = self._timesteps[start + 1 : stop - 1].reshape(picture.grid.size[0], -1)
            by_frame[:] = timestep
            by_frame[list(picture.clean_frames)] = -np.inf

    def _visual_indexes(self, *, vit: bool) -> Tensor:
        return torch.from_numpy(np.flatnonzero((self._ids == _NONE) & ((self.modalities == Modality.VIT) == vit)))


def _visual_tokens(grids: Sequence[TokenGrid], indexes: Tensor) -> VisualTokens:
    sizes = torch.tensor([grid.size for grid in grids], dtype=torch.int64).view(-1, 3)
    return VisualTokens(indexes, tuple(grid.tensor() for grid in grids), tuple(grid.form for grid in grids), sizes)
