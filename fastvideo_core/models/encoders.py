"""The interfaces of a family's encoders, which take and return CPU tensors, and the normalisation of latents."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch.nn.functional as F
from torch import Tensor

from fastvideo_core.media.frames import Sound
from fastvideo_core.models.conditions import Condition
from fastvideo_core.models.geometry import Geometry


class TextEncoder(Protocol):
    """Turns captions into embeddings. Its weights are loaded by the first `encode`."""

    def encode(self, captions: Sequence[str]) -> list[Tensor]:
        """Return one float32 [L, D] for each caption, as it is stored. With audio, its features follow in D."""

    def is_truncated(self, caption: str) -> bool:
        """Tell whether `encode` cuts the caption off. This loads only the tokenizer."""


class AudioTextEncoder(TextEncoder, Protocol):
    """The text encoder of a model that can make sound."""

    def encode_for_audio(self, captions: Sequence[str]) -> list[Tensor]:
        """Return only the audio's features of each caption, as they are stored."""


class ImageEncoder(Protocol):
    """Turns first frames into the features that a transformer attends to."""

    def encode(self, frames: Tensor) -> Tensor:
        """Return float32 [B, tokens, D] for uint8 [B, 3, H, W]."""


class Vae(Protocol):
    """Turns pixels into latents, and back."""

    @property
    def module(self) -> Any:
        """diffusers' autoencoder."""

    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior's unnormalised mean and std, each [B, C, t, h, w], for uint8 [B, T, 3, H, W]."""

    def encode_condition(self, first_frames: Tensor, length: int, last_frames: Tensor | None = None) -> Tensor:
        """Encode first frames, uint8 [B, 3, H, W], as the normalised condition of videos of `length` frames.

        Only a model that has a condition with the role "channels" needs this.
        """

    def decode(self, latents: Tensor, *, tiled: bool = False) -> Tensor:
        """Return uint8 [T, 3, H, W] for normalised [C, t, h, w]."""


class CheckableVae(Vae, Protocol):
    """A VAE that may run in fp16 by default, because an overflow in any layer leaves NaN or infinity in its result.

    Loaded in "fp32", it must not use TF32, since it is then the reference for the other precisions.
    """

    def decode_to_floats(self, latents: Tensor, *, tiled: bool = False) -> Tensor:
        """Return what `decode` rounds to bytes: [T, 3, H, W] from -1 to 1, on the device."""


class AudioCodec(Protocol):
    """Turns sound into latents, and back. Its weights are loaded when they are first used."""

    def encode(self, samples: Tensor) -> Tensor:
        """Return normalised [tokens, C] for float32 [2, N] at the geometry's rate. It may have a token too many."""

    def decode(self, latents: Tensor) -> Sound:
        """Decode normalised [tokens, C], which may be flattened."""


class ConditionEncoders(Protocol):
    """The encoders that conditions are made with. Each may be loaded only when it is first used."""

    @property
    def vae(self) -> Vae: ...

    @property
    def image_encoder(self) -> ImageEncoder: ...


def encode_images(
    condition: Condition, images: Tensor, frames: int, encoders: ConditionEncoders, geometry: Geometry
) -> Tensor:
    """Encode a condition, in the form that rows store, for a batch of videos that have `frames` frames.

    `images` is uint8 [B, N, 3, H, W], with one image for each of the condition's N sources, or for each keyframe.
    """
    if condition.role == "features":
        features = encoders.image_encoder.encode(images.flatten(0, 1))
        by_video: Tensor = features.unflatten(0, images.shape[:2])
        return by_video.squeeze(1)
    if condition.role == "channels":
        last_frames = images[:, 1] if len(condition.sources) > 1 else None
        return encoders.vae.encode_condition(images[:, 0], frames, last_frames)
    if condition.role == "appended":
        each_alone = encode_clean(images.flatten(0, 1)[:, None], encoders.vae, geometry)
        keyframes: Tensor = each_alone[:, :, 0].unflatten(0, images.shape[:2])
        return keyframes.transpose(1, 2).contiguous()
    return encode_clean(images, encoders.vae, geometry)


def encode_clean(videos: Tensor, vae: Vae, geometry: Geometry) -> Tensor:
    """Encode uint8 [B, T, 3, H, W] to the normalised latents that a transformer is given without noise."""
    means, _ = vae.encode(videos)
    return normalize(means, geometry)


def normalize(latents: Tensor, geometry: Geometry) -> Tensor:
    """Scale raw [..., C, t, h, w] to zero mean and unit variance."""
    mean, std = _mean_and_std(latents, geometry)
    return (latents - mean) / std


def normalized_latents(row: Mapping[str, Any], geometry: Geometry) -> Tensor:
    """Return a row's latents in float32, whether or not its dataset stores them normalised."""
    latents: Tensor = row["vae_latent"].float()
    return latents if row["latents_normalized"] else normalize(latents, geometry)


def denormalize(latents: Tensor, geometry: Geometry) -> Tensor:
    """Undo `normalize`."""
    mean, std = _mean_and_std(latents, geometry)
    return latents * std + mean


def _mean_and_std(like: Tensor, geometry: Geometry) -> tuple[Tensor, ...]:
    return like.new_tensor([geometry.latents_mean, geometry.latents_std])[..., None, None, None].unbind()


def pad_text(embedding: Tensor, length: int) -> Tensor:
    """Cut [L, D] to [length, D], or pad it with zeros."""
    return F.pad(embedding[:length], (0, 0, 0, max(0, length - len(embedding))))
