"""The weights, operations and activations of LTX-2's networks, counted from their configs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastvideo_core.families.ltx2.configs import TEXT_LENGTH
from fastvideo_core.models.model import Model
from fastvideo_core.models.sizes import BlockActivations, TransformerSize

_TIME_FEATURES = 256
_ENCODING, _DECODING = 45, 19  # operations for a pixel, by the square of the VAE's first width
_TILE_SIDE = 512  # diffusers'
_VAE_WEIGHTS, _TILE_COPIES, _PIXEL_COPIES = 18_700, 0.06, 2  # above a trace, for cuDNN's workspace


@dataclass(frozen=True)
class Ltx2Size(TransformerSize):
    """The size of an `LTX2VideoTransformer3DModel`, without its blocks' audio layers."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Ltx2Size":
        heads, head_width, layers = config["num_attention_heads"], config["attention_head_dim"], config["num_layers"]
        width, audio = heads * head_width, config["audio_num_attention_heads"] * config["audio_attention_head_dim"]
        modulates_text, projects_text = config.get("cross_attn_mod", False), config.get("use_prompt_embeddings", True)

        def outside(own: int, channels: int) -> int:
            outputs = [9, 4, 1, 2] if modulates_text else [6, 4, 1]  # of each embedder of the timestep, in widths
            times = sum(_TIME_FEATURES + (1 + each) * own for each in outputs)
            text: int = (config["caption_channels"] + own) * projects_text
            return own * (2 * channels + times + text)

        return cls(
            layers,
            heads,
            head_width,
            block=16 * width**2 + 2 * heads * width * config.get("gated_attn", False),
            outside_blocks=outside(width, config["in_channels"]) + outside(audio, config["audio_in_channels"]),
            block_vectors=40 * (width + audio),
            block_tensors=36,
            lora_tensors=16,
            unused=layers * (20 * audio**2 + 4 * audio * width),
        )

    def lora_block(self, rank: int) -> int:
        return 16 * rank * self.width

    def forward_flops(self, tokens: int, image_tokens: int = 0) -> tuple[float, float]:
        products = 2 * (14 * tokens + 2 * TEXT_LENGTH) * self.width**2
        return self.layers * products, self.layers * 4 * tokens * (tokens + TEXT_LENGTH) * self.width

    def sampling_bytes(self, tokens: float, computing: int) -> int:
        return int(tokens * self.width * (20 * computing + 16))

    def block_activations(self, tokens: int, context: int, computing: int, *, is_lora: bool) -> BlockActivations:
        hidden, seen, exact = tokens * self.width * computing, context * self.width * computing, 4 * tokens * self.width
        whole = (21 if is_lora else 26) * hidden + 4 * exact + 6 * seen  # fitted to a trace of diffusers' block
        products = 13 * hidden + 2 * seen + (6 * hidden + 2 * seen) * is_lora
        return BlockActivations(hidden, whole, products, working=10 * hidden)


def text_encoder_weights(model: Model) -> int:
    """Count Gemma's language model, and the connectors."""
    gemma, connectors = model.configs["text_encoder"]["text_config"], model.configs["connectors"]
    width, heads = gemma["hidden_size"], gemma["num_attention_heads"] + gemma["num_key_value_heads"]
    layer = width * (2 * heads * gemma["head_dim"] + 3 * gemma["intermediate_size"])
    joining = width**2 * (connectors["text_proj_in_factor"] + 24 * connectors["video_connector_num_layers"])
    count: int = gemma["num_hidden_layers"] * layer + gemma["vocab_size"] * width + joining
    return count


def vae_flops(model: Model, pixels: int) -> tuple[float, float]:
    width: int = model.configs["vae"]["block_out_channels"][0]
    return _ENCODING * width**2 * pixels, _DECODING * width**2 * pixels


def decoding_bytes(model: Model, tokens: int) -> int:
    """Add up the VAE's weights, one tile's activations, and the pixels. A tile has all the frames."""
    geometry, width = model.geometry, model.configs["vae"]["block_out_channels"][0]
    pixels = tokens * geometry.temporal * geometry.spatial**2
    tile = min(pixels, _TILE_SIDE**2 * geometry.native[2])
    return 4 * int(_VAE_WEIGHTS * width**2 + _TILE_COPIES * width * tile + _PIXEL_COPIES * 3 * pixels)
