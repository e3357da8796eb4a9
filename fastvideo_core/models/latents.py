"""The forms in which Wan's transformer takes latents, text and the first-frame condition."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvideo_core.models.geometry import TEXT_LENGTH, Geometry


def normalize(latents: Tensor, geometry: Geometry) -> Tensor:
    """Raw [..., C, t, h, w] to zero mean and unit variance."""
    mean, std = _statistics(latents, geometry)
    return (latents - mean) / std


def denormalize(latents: Tensor, geometry: Geometry) -> Tensor:
    mean, std = _statistics(latents, geometry)
    return latents * std + mean


def _statistics(like: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor]:
    return like.new_tensor(geometry.latents_mean).view(-1, 1, 1, 1), like.new_tensor(geometry.latents_std).view(
        -1, 1, 1, 1
    )


def with_mask(condition: Tensor, geometry: Geometry) -> Tensor:
    """Put the mask channels, which mark the first frame as given, in front of a [B, C, t, h, w] condition."""
    mask = torch.zeros_like(condition[:, : geometry.temporal])
    mask[:, :, 0] = 1
    return torch.cat([mask, condition], dim=1)


def pad_text(embedding: Tensor, length: int = TEXT_LENGTH) -> Tensor:
    """[L, D] to [length, D]. Wan attends to these zeros, so their number matters."""
    return F.pad(embedding[:length], (0, 0, 0, max(0, length - len(embedding))))
