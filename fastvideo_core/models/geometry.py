"""The sizes of a model, which its family reads from the configs without torch.

`Geometry` has the shapes of the inputs and outputs. `TransformerSize` estimates memory and operations.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fastvideo_core.errors import RequestError
from fastvideo_core.models.conditions import ConditionSet

Shape = tuple[int, ...]  # of a video's latents: channels, frames, rows, columns

FILE_BYTES = 5 * 10**9  # weights pass through host memory a file at a time


# The columns of a row with sound.
AUDIO_LATENT = "audio_latent"  # normalised [tokens, C]. Zeros stand for a track that is silent throughout the window
AUDIO_TEXT = "audio_text_embedding"  # [L, D]


@dataclass(frozen=True)
class AudioGeometry:
    sample_rate: int  # of the sound that is encoded
    tokens_per_second: float
    channels: int  # of a token
    text_dim: int

    def tokens(self, frames: int, fps: float) -> int:
        """Count the audio tokens of a video."""
        return max(1, round(frames / fps * self.tokens_per_second))


@dataclass(frozen=True)
class Geometry:
    spatial: int  # the VAE's spatial compression: pixels per latent, along one side
    temporal: int  # the VAE's temporal compression: frames per latent frame, after the first
    patch: tuple[int, ...]  # the latent frames, rows and columns of one token
    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]
    text_length: int  # the maximum number of tokens in a caption
    text_dim: int
    native: tuple[int, int, int, float]  # the height, width, frames and fps that the model was trained at
    conditions: ConditionSet = field(default_factory=ConditionSet)
    image_tokens: int = 0  # the length of the image encoder's output, for all of a sample's images together
    image_dim: int = 0
    least_side: int = 0  # the minimum height and width, in pixels
    takes_fps: bool = False  # if so, a row's `fps` is that of its latents. Otherwise it is that of the source video
    # Whether every text embedding has `text_length` tokens. If so, an embedding of zeros cannot stand for "no caption".
    fills_text: bool = False
    is_normalized: bool = False  # whether the `Vae` normalises by itself, so that the mean is 0 and the deviation 1
    # The H.264 CRF at which the authors compress a given picture, so that it looks like a video's frame. 0 for none.
    picture_crf: int = 0
    audio: AudioGeometry | None = None  # for a model that can make sound
    takes_control: bool = False  # whether a LoRA can learn to follow a second video. See `models/control.py`
    control_downscale: int = 1  # set by `with_control_downscale`

    def with_control_downscale(self, factor: int) -> "Geometry":
        """Allow only those sizes of which a control that is `factor` times smaller is a valid video too."""
        return replace(self, control_downscale=factor, least_side=self.least_side // self.control_downscale * factor)

    @property
    def task(self) -> str:
        """The task whose rows flow matching can train this model on."""
        return next((condition.task for condition in self.conditions.required), "t2v")

    @property
    def tasks(self) -> tuple[str, ...]:
        """All tasks whose rows can train this model, with `task` first."""
        return (self.task, *(condition.task for condition in self.conditions.optional))

    @property
    def channels(self) -> int:
        return len(self.latents_mean)

    @property
    def multiple(self) -> int:
        """The number of pixels that heights and widths must be a multiple of."""
        return self.spatial * self.patch[-1] * self.control_downscale

    @property
    def native_fps(self) -> float:
        return self.native[3]

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        return self.channels, (frames - 1) // self.temporal + 1, height // self.spatial, width // self.spatial

    def video_frames(self, latent_frames: int) -> int:
        """Count the frames that this many latent frames decode to."""
        return (latent_frames - 1) * self.temporal + 1

    def tokens(self, shape: Sequence[int]) -> int:
        """Count the transformer's tokens for latents [..., t, h, w]."""
        return math.prod(shape[-3:]) // math.prod(self.patch)

    def scaled_side(self, pixels: int, scale: float) -> int:
        """Scale a height or width, to the nearest that the model can take."""
        nearest = round(pixels * scale / self.multiple) * self.multiple
        return max(nearest, self.multiple, self.least_side)

    def side_within(self, pixels: int) -> int:
        """Round a height or width down to one that the model can take, or up to its smallest."""
        return max(pixels - pixels % self.multiple, self.multiple, self.least_side)

    def max_valid_frames(self, frames: int) -> int:
        """Round a number of frames down to a length that the VAE can encode."""
        return frames - (frames - 1) % self.temporal

    def check_side(self, what: str, pixels: int) -> None:
        """Refuse a height or width that the model cannot take. `what` names it in the message."""
        subject = "this model"
        if self.control_downscale > 1:
            subject += f", with a control at 1/{self.control_downscale} of the size,"
        if 0 < pixels < self.least_side:
            raise RequestError(f"{what} is {pixels}, but {subject} needs at least {self.least_side}. Use that.")
        if pixels % self.multiple:
            below = pixels - pixels % self.multiple
            options = " or ".join(str(side) for side in (below, below + self.multiple) if side)
            raise RequestError(f"{what} is {pixels}, but {subject} needs a multiple of {self.multiple}. Use {options}.")

    def check_frames(self, what: str, frames: int) -> None:
        """Refuse a number of frames that the model cannot take. `what` names it in the message."""
        below = self.max_valid_frames(frames)
        if below != frames:
            raise RequestError(
                f"{what} is {frames}, but this model needs {self.temporal}k+1 frames. "
                f"Use {below} or {below + self.temporal}."
            )


@dataclass(frozen=True)
class BlockActivations:
    """The bytes that one block takes in a training pass."""

    hidden: int  # the block's input, and likewise self-attention's output
    whole: int  # all that is kept for the backward pass if nothing is recomputed
    products: int  # the results of matrix products and of attention
    working: int  # temporary memory while the block runs


@dataclass(frozen=True)
class TransformerSize(ABC):
    """A transformer's shape and parameter counts. `block` and `total` leave out biases and norms, under 0.1%."""

    layers: int
    heads: int
    head_width: int
    block: int  # the number of weights in each block
    outside_blocks: int  # the number of weights in all other layers
    block_vectors: int  # the maximum number of weights in a block's biases, norms and modulation
    block_tensors: int  # the maximum number of tensors in a block
    lora_tensors: int  # the maximum number of tensors that a LoRA adds to a block
    unused: int = field(default=0, kw_only=True)  # weights that the denoiser leaves out, and only an export holds

    @property
    def width(self) -> int:
        return self.heads * self.head_width

    @property
    def total(self) -> int:
        return self.layers * self.block + self.outside_blocks

    def self_attention_flops(self, tokens: int) -> int:
        """Count the operations of dense self-attention in all blocks, in one video's forward pass."""
        return 4 * self.layers * self.width * tokens**2

    def token_modulation_bytes(self, tokens: int, computing: int) -> tuple[int, int]:
        """Estimate what a pass takes besides if some of its tokens are clean: in each block, and once."""
        return 0, 0

    @abstractmethod
    def lora_block(self, rank: int) -> int:
        """Count the weights that a LoRA adds to each block."""

    @abstractmethod
    def forward_flops(self, tokens: int) -> tuple[float, float]:
        """Count the operations of all blocks on one video: in the matrix products, and in attention."""

    @abstractmethod
    def sampling_bytes(self, tokens: float, computing: int) -> int:
        """Estimate the activations of a pass without gradients, at `computing` bytes per value."""

    @abstractmethod
    def block_activations(self, tokens: int, context: int, computing: int, *, is_lora: bool) -> BlockActivations:
        """Estimate one block's training pass on `tokens`, at `computing` bytes per value.

        `context` is the number of text and image tokens that they attend to.
        """
