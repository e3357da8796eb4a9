"""The weights, operations and activations of LTX-2's networks, counted from their configs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fastvideo_core.models.families.ltx2.configs import TEXT_LENGTH
from fastvideo_core.models.model import Model
from fastvideo_core.models.sizes import BlockActivations, TransformerSize

_TIME_FEATURES = 256
_ENCODING, _DECODING = 45, 19  # operations for a pixel, by the square of the VAE's first width
_TILE_SIDE = 512  # diffusers'
_VAE_WEIGHTS, _TILE_COPIES, _PIXEL_COPIES = 18_700, 0.06, 2  # above a trace, for cuDNN's workspace


@dataclass(frozen=True)
class Ltx2Size(TransformerSize):
    """The size of an `LTX2VideoTransformer3DModel`, without its blocks' audio layers."""

    has_gates: bool = field(kw_only=True)  # on each attention's heads
    modulates_text: bool = field(kw_only=True)

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Ltx2Size":
        heads, head_width, layers = config["num_attention_heads"], config["attention_head_dim"], config["num_layers"]
        width, audio = heads * head_width, config["audio_num_attention_heads"] * config["audio_attention_head_dim"]
        has_gates = config.get("gated_attn", False)
        modulates_text = config.get("cross_attn_mod", False)
        projects_text = config.get("use_prompt_embeddings", True)
        audio_gates = config["audio_num_attention_heads"] * (3 * audio + width) * has_gates

        def outside(own: int, channels: int) -> int:
            outputs = [9, 4, 1, 2] if modulates_text else [6, 4, 1]  # of each embedder of the timestep, in widths
            times = sum(_TIME_FEATURES + (1 + each) * own for each in outputs)
            text: int = (config["caption_channels"] + own) * projects_text
            return own * (2 * channels + times + text)

        return cls(
            layers,
            heads,
            head_width,
            block=16 * width**2 + 2 * heads * width * has_gates,
            outside_blocks=outside(width, config["in_channels"]) + outside(audio, config["audio_in_channels"]),
            block_vectors=40 * (width + audio),
            block_tensors=36 + 4 * has_gates + 2 * modulates_text,
            lora_tensors=16,
            unused=layers * (20 * audio**2 + 4 * audio * width + audio_gates),
            has_gates=has_gates,
            modulates_text=modulates_text,
        )

    def lora_block(self, rank: int) -> int:
        return 16 * rank * self.width

    def forward_flops(self, tokens: int) -> tuple[float, float]:
        products = 2 * (14 * tokens + 2 * TEXT_LENGTH) * self.width**2
        return self.layers * products, self.layers * 4 * tokens * (tokens + TEXT_LENGTH) * self.width

    def sampling_bytes(self, tokens: float, computing: int) -> int:
        return int(tokens * self.width * (20 * computing + 16))

    def block_activations(self, tokens: int, context: int, computing: int, *, is_lora: bool) -> BlockActivations:
        """The factors are those of a trace of diffusers' block, in tensors of the video's and of the text's size."""
        hidden = tokens * self.width * computing
        text = context * self.width * computing
        in_float32 = tokens * self.width * 4  # as the norms keep their inputs
        if is_lora:
            whole = 21 * hidden + 4 * in_float32 + 6 * text
            products = 19 * hidden + 4 * text
        else:
            whole = 30 * hidden + 7 * in_float32 + 6 * text
            products = 13 * hidden + 2 * text
        if self.has_gates:  # each attention's output, before its gate
            whole += 2 * hidden
        if self.modulates_text:
            whole += 2 * text
            if not is_lora:  # the gradients of cross-attention's scale and gate need its input and its output
                whole += 2 * hidden
        return BlockActivations(hidden, whole, products, working=10 * hidden)


def text_encoder_weights(model: Model) -> int:
    """Count Gemma's language model, and the connectors."""
    gemma, connectors = model.configs["text_encoder"]["text_config"], model.configs["connectors"]
    width, heads = gemma["hidden_size"], gemma["num_attention_heads"] + gemma["num_key_value_heads"]
    layer = width * (2 * heads * gemma["head_dim"] + 3 * gemma["intermediate_size"])
    count: int = gemma["num_hidden_layers"] * layer + gemma["vocab_size"] * width

    projected: int = width
    if connectors.get("per_modality_projections"):
        projected = connectors["video_hidden_dim"] + connectors["audio_hidden_dim"]
    count += connectors["text_proj_in_factor"] * width * projected
    for name in ("video_connector", "audio_connector"):
        connector_width = connectors[f"{name}_num_attention_heads"] * connectors[f"{name}_attention_head_dim"]
        count += connectors[f"{name}_num_layers"] * 12 * connector_width**2
    return int(count)


def vae_flops(model: Model, pixels: int) -> tuple[float, float]:
    width: int = model.configs["vae"]["block_out_channels"][0]
    return _ENCODING * width**2 * pixels, _DECODING * width**2 * pixels


def decoding_bytes(model: Model, tokens: int) -> int:
    """Add up the VAE's weights, one tile's activations, and the pixels. A tile has all the frames."""
    geometry, width = model.geometry, model.configs["vae"]["block_out_channels"][0]
    pixels = tokens * geometry.temporal * geometry.spatial**2
    tile = min(pixels, _TILE_SIDE**2 * geometry.native[2])
    return 4 * int(_VAE_WEIGHTS * width**2 + _TILE_COPIES * width * tile + _PIXEL_COPIES * 3 * pixels)
