"""Keyframes: pictures of a video's later frames, each of which is encoded by itself and appended to its tokens.

A row stores one for each latent frame but the first. Training gives a sample the last of them, and at times a few more.
"""

from collections.abc import Mapping
from typing import Any

import torch

from fastvideo_core.models.conditions import KEYFRAMES, MAX_TRAINED_KEYFRAMES
from fastvideo_core.models.denoiser import CleanLatents
from fastvideo_core.models.geometry import Geometry

_INNER_KEYFRAMES_RATE = 0.5  # the share of samples that get keyframes before their last frame


def row_keyframes(
    row: Mapping[str, Any], latent_frames: int, geometry: Geometry, random: torch.Generator | None = None
) -> tuple[CleanLatents, ...]:
    """Choose among a row's keyframes, if it has any, for a video of its first `latent_frames`.

    Without `random`, only the last frame is chosen.
    """
    stored = row.get(KEYFRAMES.column_in(row))
    if stored is None or latent_frames == 1:
        return ()
    last = latent_frames - 2
    chosen = [last]
    if random and torch.rand((), generator=random) < _INNER_KEYFRAMES_RATE:
        count = int(torch.randint(1, MAX_TRAINED_KEYFRAMES, (), generator=random))
        chosen += torch.randperm(last, generator=random)[:count].tolist()
    return tuple(CleanLatents(stored[:, [index]].float(), (index + 1) * geometry.temporal) for index in sorted(chosen))
