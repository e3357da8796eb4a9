"""How many weights a model has, counted from its configs without torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastvideo_core.models.geometry import TEXT_LENGTH
from fastvideo_core.models.model import Model
from fastvideo_core.models.settings import Precision

FILE_BYTES = 5 * 10**9  # weights pass through host memory a file at a time
_TILE_SIDE = 256  # diffusers'
_VAE_WEIGHTS, _TILE_COPIES, _PIXEL_COPIES = 14_000, 70, 5  # above a trace of Wan's VAEs, for cuDNN's workspace


@dataclass(frozen=True)
class TransformerSize:
    """Counts of weights, without the biases and norms, which are under a thousandth of a published model."""

    layers: int
    width: int
    ffn_width: int
    has_image_attention: bool
    outside_blocks: int

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "TransformerSize":
        width, image = config["num_attention_heads"] * config["attention_head_dim"], config.get("image_dim") or 0
        frames, rows, columns = config["patch_size"]
        ends = (config["in_channels"] + config["out_channels"]) * frames * rows * columns
        outside = width * (ends + config["freq_dim"] + config["text_dim"] + 8 * width + image) + image**2
        return cls(config["num_layers"], width, config["ffn_dim"], bool(config.get("added_kv_proj_dim")), outside)

    @property
    def block(self) -> int:
        return self._projections * self.width**2 + 2 * self.width * self.ffn_width

    @property
    def total(self) -> int:
        return self.layers * self.block + self.outside_blocks

    def lora_block(self, rank: int) -> int:
        return 2 * rank * (self._projections * self.width + self.width + self.ffn_width)

    def forward_flops(self, tokens: int, image_tokens: int = 0) -> tuple[float, float]:
        """Of the blocks, for one video: the matrix products, and attention."""
        context = TEXT_LENGTH + image_tokens
        products = 2 * (tokens * (6 * self.width + 2 * self.ffn_width) + 2 * context * self.width) * self.width
        return self.layers * products, self.layers * 4 * tokens * (tokens + context) * self.width

    def sampling_bytes(self, tokens: float, computing: int) -> int:
        """The activations of a pass without gradients, at `computing` bytes a value."""
        return int(tokens * (3 * self.ffn_width * computing + self.width * (8 * computing + 8)))

    @property
    def _projections(self) -> int:
        return 10 if self.has_image_attention else 8


def text_encoder_weights(model: Model) -> int:
    config = model.configs["text_encoder"]
    layer = config["d_model"] * (4 * config["num_heads"] * config["d_kv"] + 3 * config["d_ff"])
    count: int = config["num_layers"] * layer + config["vocab_size"] * config["d_model"]
    return count


def decoding_bytes(model: Model, tokens: int) -> int:
    """The GPU memory in which the VAE decodes a video in tiles: its weights, one tile's activations, and the pixels."""
    config, geometry = model.configs["vae"], model.geometry
    width = config.get("decoder_base_dim") or config.get("base_dim", 96)
    tile = (_TILE_SIDE // (config.get("patch_size") or 1)) ** 2
    pixels = tokens * math.prod(geometry.patch) * geometry.temporal * geometry.spatial**2
    return 4 * int(_VAE_WEIGHTS * width**2 + _TILE_COPIES * width * tile + _PIXEL_COPIES * 3 * pixels)


def host_bytes(model: Model, precision: Precision) -> int:
    """The host memory for weights in one worker that samples on a GPU: a file on its way, and any second expert."""
    size = 4 if precision in ("fp32", "tf32") else 2
    expert = size * TransformerSize.of(model.configs["transformer"]).total
    return (len(model.transformers) - 1) * expert + min(expert, FILE_BYTES)
