"""What a family's text encoder, image encoder and VAE can do. Each takes and returns CPU tensors."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from fastvideo_core.models.settings import Convolutions


class TextEncoder(Protocol):
    """Turns captions into embeddings. Its weights are loaded by the first `encode`."""

    def encode(self, captions: Sequence[str]) -> list[Tensor]:
        """Return one float32 [L, D] for each caption, as it is stored."""

    def is_truncated(self, caption: str) -> bool:
        """Tell whether `encode` cuts the caption off. This loads only the tokenizer."""


class ImageEncoder(Protocol):
    """Turns first frames into the features that a transformer attends to."""

    def encode(self, frames: Tensor) -> Tensor:
        """Return float32 [B, tokens, D] for uint8 [B, 3, H, W]."""


class Vae(Protocol):
    """Turns pixels into latents, and back."""

    module: Any  # diffusers'

    @property
    def convolutions(self) -> Convolutions:
        """The convolutions that it encodes with."""

    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior's raw mean and deviation, each [B, C, t, h, w], for uint8 [B, T, 3, H, W]."""

    def encode_condition(self, first_frames: Tensor, length: int, last_frames: Tensor | None = None) -> Tensor:
        """Return the normalised latents by which uint8 [B, 3, H, W] condition videos of `length` frames."""

    def decode(self, latents: Tensor, *, tiled: bool = False) -> Tensor:
        """Return uint8 [T, 3, H, W] for normalised [C, t, h, w]."""
