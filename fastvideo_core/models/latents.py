"""Latents and text between the form in which they are stored and that in which a transformer takes them."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fastvideo_core.models.geometry import Geometry


def normalize(latents: Tensor, geometry: Geometry) -> Tensor:
    """Scale raw [..., C, t, h, w] to zero mean and unit variance."""
    mean, std = _statistics(latents, geometry)
    return (latents - mean) / std


def normalized_latents(row: Mapping[str, Any], geometry: Geometry) -> Tensor:
    """Return a row's latents in float32, whether or not its dataset stores them normalised."""
    latents: Tensor = row["vae_latent"].float()
    return latents if row["latents_normalized"] else normalize(latents, geometry)


def denormalize(latents: Tensor, geometry: Geometry) -> Tensor:
    mean, std = _statistics(latents, geometry)
    return latents * std + mean


def _statistics(like: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor]:
    mean, std = like.new_tensor([geometry.latents_mean, geometry.latents_std])[..., None, None, None]
    return mean, std


def pad_text(embedding: Tensor, length: int) -> Tensor:
    """Cut [L, D] to [length, D], or fill it up with zeros."""
    return F.pad(embedding[:length], (0, 0, 0, max(0, length - len(embedding))))
