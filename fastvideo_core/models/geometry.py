"""Sizes and statistics, read from a model's configs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from fastvideo_core.errors import RequestError
from fastvideo_core.models.conditions import ConditionSet

Shape = tuple[int, ...]  # of a video's latents: channels, frames, rows, columns

FILE_BYTES = 5 * 10**9  # weights pass through host memory a file at a time


@dataclass(frozen=True)
class Geometry:
    """The shapes of what a model takes and gives."""

    spatial: int  # pixels to a latent's side
    temporal: int  # frames to each latent frame after the first
    patch: tuple[int, ...]
    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]
    text_length: int  # the most tokens of a caption
    text_dim: int
    native: tuple[int, int, int, float]  # the height, width, frames and fps that it was trained at
    conditions: ConditionSet = field(default_factory=ConditionSet)
    image_tokens: int = 0  # that its image encoder makes of all of a sample's pictures
    image_dim: int = 0
    least_side: int = 0  # in pixels
    takes_fps: bool = False  # then a row's `fps` is that of its latents, and otherwise that of its source
    fills_text: bool = False  # whether every embedding has `text_length` tokens. Zeros then do not stand for no caption
    is_normalized: bool = False  # whether its `Vae` normalises by itself, which leaves a mean of 0 and a deviation of 1

    @property
    def task(self) -> str:
        """The task whose rows flow matching can train this model on."""
        return next((condition.task for condition in self.conditions.required), "t2v")

    @property
    def tasks(self) -> tuple[str, ...]:
        """That task, and any other whose rows serve as well."""
        return (self.task, *(condition.task for condition in self.conditions.optional))

    @property
    def channels(self) -> int:
        return len(self.latents_mean)

    @property
    def context_tokens(self) -> int:
        """The number of tokens, of text and of image features, that a video attends to besides its own."""
        return self.text_length + self.image_tokens

    @property
    def multiple(self) -> int:
        """Heights and widths are multiples of this."""
        return self.spatial * self.patch[-1]

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        return self.channels, (frames - 1) // self.temporal + 1, height // self.spatial, width // self.spatial

    def tokens(self, shape: Sequence[int]) -> int:
        """Count the transformer's tokens for latents [..., t, h, w]."""
        return math.prod(shape[-3:]) // math.prod(self.patch)

    def max_valid_frames(self, frames: int) -> int:
        """Return the longest video that the VAE can take from so many frames."""
        return frames - (frames - 1) % self.temporal

    def check_side(self, what: str, pixels: int) -> None:
        if 0 < pixels < self.least_side:
            raise RequestError(f"{what} is {pixels}, but this model needs at least {self.least_side}. Use that.")
        if pixels % self.multiple:
            below = pixels - pixels % self.multiple
            options = " or ".join(str(side) for side in (below, below + self.multiple) if side)
            raise RequestError(
                f"{what} is {pixels}, but this model needs a multiple of {self.multiple}. Use {options}."
            )

    def check_frames(self, what: str, frames: int) -> None:
        if (below := self.max_valid_frames(frames)) != frames:
            raise RequestError(
                f"{what} is {frames}, but this model needs {self.temporal}k+1 frames. "
                f"Use {below} or {below + self.temporal}."
            )


@dataclass(frozen=True)
class BlockActivations:
    """The bytes that one block takes in a training pass."""

    hidden: int  # its input, and likewise self-attention's output
    whole: int  # what it keeps for the backward pass if nothing is recomputed
    products: int  # the results of its matrix products and of attention
    working: int  # what it needs besides while it runs


@dataclass(frozen=True)
class TransformerSize(ABC):
    """A transformer's shape and its counts of weights. Biases and norms are under a thousandth, and counted apart."""

    layers: int
    heads: int
    head_width: int
    block: int  # the weights in each
    outside_blocks: int
    block_vectors: int  # the most weights in a block's biases, norms and modulation
    block_tensors: int  # at the most
    lora_tensors: int  # in a block, at the most
    unused: int = field(default=0, kw_only=True)  # further weights, which only an export holds

    @property
    def width(self) -> int:
        return self.heads * self.head_width

    @property
    def total(self) -> int:
        return self.layers * self.block + self.outside_blocks

    @abstractmethod
    def lora_block(self, rank: int) -> int:
        """Count the weights that a LoRA adds to each block."""

    @abstractmethod
    def forward_flops(self, tokens: int) -> tuple[float, float]:
        """Count the operations of all blocks on one video: in the matrix products, and in attention."""

    @abstractmethod
    def sampling_bytes(self, tokens: float, computing: int) -> int:
        """Estimate the activations of a pass without gradients, at `computing` bytes a value."""

    @abstractmethod
    def block_activations(self, tokens: int, context: int, computing: int, *, is_lora: bool) -> BlockActivations:
        """Estimate a training pass on so many `tokens`, which attend to `context` tokens of text and pictures."""
