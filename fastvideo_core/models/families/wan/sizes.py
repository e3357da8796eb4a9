"""The weights, operations and activations of Wan's networks, counted from their configs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastvideo_core.models.families.wan.configs import TEXT_LENGTH
from fastvideo_core.models.geometry import BlockActivations, TransformerSize
from fastvideo_core.models.model import Model

_ENCODING, _DECODING = 530, 900  # operations for a pixel, by the square of the first width
_TILE_SIDE = 256  # diffusers'
_VAE_WEIGHTS, _TILE_COPIES, _PIXEL_COPIES = 14_000, 70, 5  # above a trace of Wan's VAEs, for cuDNN's workspace


@dataclass(frozen=True)
class WanSize(TransformerSize):
    """The size of a `WanTransformer3DModel`."""

    ffn_width: int
    has_image_attention: bool
    image_tokens: int

    @classmethod
    def of(cls, config: Mapping[str, Any], image_tokens: int) -> "WanSize":
        heads, head_width, ffn = config["num_attention_heads"], config["attention_head_dim"], config["ffn_dim"]
        width, image, attends = heads * head_width, config.get("image_dim") or 0, bool(config.get("added_kv_proj_dim"))
        ends = (config["in_channels"] + config["out_channels"]) * math.prod(config["patch_size"])
        outside = width * (ends + config["freq_dim"] + config["text_dim"] + 8 * width + image) + image**2
        block = (8 + 2 * attends) * width**2 + 2 * width * ffn
        return cls(
            config["num_layers"],
            heads,
            head_width,
            block,
            outside,
            block_vectors=30 * width,
            block_tensors=32,
            lora_tensors=24,
            ffn_width=ffn,
            has_image_attention=attends,
            image_tokens=image_tokens,
        )

    def lora_block(self, rank: int) -> int:
        return 2 * rank * ((9 + 2 * self.has_image_attention) * self.width + self.ffn_width)

    def forward_flops(self, tokens: int) -> tuple[float, float]:
        context = TEXT_LENGTH + self.image_tokens
        products = 2 * (tokens * (6 * self.width + 2 * self.ffn_width) + 2 * context * self.width) * self.width
        return self.layers * products, self.layers * 4 * tokens * (tokens + context) * self.width

    def sampling_bytes(self, tokens: float, computing: int) -> int:
        return int(tokens * (3 * self.ffn_width * computing + self.width * (8 * computing + 8)))

    def block_activations(self, tokens: int, context: int, computing: int, *, is_lora: bool) -> BlockActivations:
        hidden, seen = tokens * self.width * computing, context * self.width * computing
        ffn = tokens * self.ffn_width * computing
        # A block keeps twice the feed-forward width and 14 times the model's in the computing precision, and 8 times in
        # float32, of which half serve only the modulation's own gradients.
        exact = 4 * tokens * self.width * (4 if is_lora else 8)
        whole = 2 * ffn + (14 + self.has_image_attention) * hidden + exact + 4 * seen
        products = (ffn + 7 * hidden + 2 * seen) * (2 if is_lora else 1) + 2 * hidden
        return BlockActivations(hidden, whole, products, working=2 * ffn + 2 * hidden)


def text_encoder_weights(model: Model) -> int:
    config = model.configs["text_encoder"]
    layer = config["d_model"] * (4 * config["num_heads"] * config["d_kv"] + 3 * config["d_ff"])
    count: int = config["num_layers"] * layer + config["vocab_size"] * config["d_model"]
    return count


def vae_flops(model: Model, pixels: int) -> tuple[float, float]:
    config = model.configs["vae"]
    patches, width = pixels / (config.get("patch_size") or 1) ** 2, config.get("base_dim", 96)
    return _ENCODING * width**2 * patches, _DECODING * (config.get("decoder_base_dim") or width) ** 2 * patches


def decoding_bytes(model: Model, tokens: int) -> int:
    """Add up the VAE's weights, one tile's activations, and the pixels."""
    config, geometry = model.configs["vae"], model.geometry
    width = config.get("decoder_base_dim") or config.get("base_dim", 96)
    tile = (_TILE_SIDE // (config.get("patch_size") or 1)) ** 2
    pixels = tokens * math.prod(geometry.patch) * geometry.temporal * geometry.spatial**2
    return 4 * int(_VAE_WEIGHTS * width**2 + _TILE_COPIES * width * tile + _PIXEL_COPIES * 3 * pixels)
