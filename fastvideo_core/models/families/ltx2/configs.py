"""What an LTX-2 model's configs say of it, and Lightricks' own names for the layers that diffusers has renamed."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.models.defaults import Defaults
from fastvideo_core.models.geometry import BlockActivations, Geometry, TransformerSize
from fastvideo_core.models.model import Model, pipeline_class

TEXT_LENGTH = 1024
# Published with the model by Lightricks.
NEGATIVE_PROMPT = (
    "blurry, out of focus, overexposed, underexposed, low contrast, washed out colors, excessive noise, grainy "
    "texture, poor lighting, flickering, motion blur, distorted proportions, unnatural skin tones, deformed facial "
    "features, asymmetrical face, missing facial features, extra limbs, disfigured hands, wrong hand count, artifacts"
    " around text, inconsistent perspective, camera shake, incorrect depth of field, background too sharp, background"
    " clutter, distracting reflections, harsh shadows, inconsistent lighting direction, color banding, cartoonish "
    "rendering, 3D CGI look, unrealistic materials, uncanny valley effect, incorrect ethnicity, wrong gender, "
    "exaggerated expressions, wrong gaze direction, mismatched lip sync, silent or muted audio, distorted voice, "
    "robotic voice, echo, background noise, off-sync audio, incorrect dialogue, added dialogue, repetitive speech, "
    "jittery movement, awkward pauses, incorrect timing, unnatural transitions, inconsistent framing, tilted camera, "
    "flat lighting, inconsistent tone, cinematic oversaturation, stylized filters, or AI artifacts."
)

_NATIVE = 512, 768, 121, 24.0
_SAMPLING_TOKENS = 4096  # Lightricks' pipelines sample a video of any size with the shift of one of this size
_LAST_LEVEL = 0.1
_PIPELINES = ("LTX2Pipeline", "LTX2ImageToVideoPipeline", "LTX2ConditionPipeline", "LTX2ModularPipeline")

# From diffusers' names to Lightricks', which ComfyUI and most trainers use.
_IN_THE_TRANSFORMER = {
    "proj_in": "patchify_proj",
    "time_embed": "adaln_single",
    "prompt_adaln": "prompt_adaln_single",
    "av_cross_attn_video_scale_shift": "av_ca_video_scale_shift_adaln_single",
    "av_cross_attn_audio_scale_shift": "av_ca_audio_scale_shift_adaln_single",
    "av_cross_attn_video_a2v_gate": "av_ca_a2v_gate_adaln_single",
    "av_cross_attn_audio_v2a_gate": "av_ca_v2a_gate_adaln_single",
    "video_a2v_cross_attn_scale_shift_table": "scale_shift_table_a2v_ca_video",
    "audio_a2v_cross_attn_scale_shift_table": "scale_shift_table_a2v_ca_audio",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
}
_IN_THE_CONNECTORS = {
    "connectors.text_proj_in": "text_embedding_projection.aggregate_embed",
    "connectors.video_text_proj_in": "text_embedding_projection.video_aggregate_embed",
    "connectors.audio_text_proj_in": "text_embedding_projection.audio_aggregate_embed",
    "connectors.video_connector": "video_embeddings_connector",
    "connectors.audio_connector": "audio_embeddings_connector",
    "transformer_blocks": "transformer_1d_blocks",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
}

_TIME_FEATURES = 256
_ENCODING, _DECODING = 45, 19  # operations for a pixel, by the square of the VAE's first width
_TILE_SIDE = 512  # diffusers'
_VAE_WEIGHTS, _TILE_COPIES, _PIXEL_COPIES = 18_700, 0.06, 2  # above a trace, for cuDNN's workspace


def log_shift(tokens: int, fewest: int = 1024, most: int = 4096, low: float = 0.95, high: float = 2.05) -> float:
    """Return the logarithm of the shift for a video: on a line through two points, which goes on beyond them."""
    return low + (high - low) * (tokens - fewest) / (most - fewest)


def is_2_3(model: Model) -> bool:
    """Tell LTX-2.3 from LTX-2, whose blocks do not modulate the text."""
    return bool(model.configs["transformer"].get("cross_attn_mod"))


def geometry(model: Model) -> Geometry:
    transformer = model.configs["transformer"]
    temporal, spatial, _ = transformer["vae_scale_factors"]
    channels, projects_text = model.configs["vae"]["latent_channels"], transformer.get("use_prompt_embeddings", True)
    return Geometry(
        spatial=spatial,
        temporal=temporal,
        patch=(transformer["patch_size_t"], transformer["patch_size"], transformer["patch_size"]),
        latents_mean=(0.0,) * channels,  # the real ones are among the VAE's weights
        latents_std=(1.0,) * channels,
        text_length=TEXT_LENGTH,
        text_dim=transformer["caption_channels" if projects_text else "cross_attention_dim"],
        native=_NATIVE,
        least_side=2 * spatial,  # the decoder pads by reflection
        takes_fps=True,
        fills_text=True,
        is_normalized=True,
    )


def defaults(model: Model) -> Defaults:
    return Defaults(
        sampling_shift=math.exp(log_shift(_SAMPLING_TOKENS)),
        guidance=3.0,
        low_noise_guidance=3.0,
        training_shift=None,
        steps=30 if is_2_3(model) else 40,
        caption_dropout=0.0,
        solver="euler",
    )


def noise_levels(steps: int, flow_shift: float) -> list[float]:
    """Shift even levels, and stretch them so that the last step starts at 0.1."""
    if steps == 1:
        return [1.0]
    # The share of the clean video at each level. Unlike 1 - sigma, this keeps its precision under a large shift.
    signals = [step / (step + flow_shift * (steps - step)) for step in range(steps)]
    return [1 - (1 - _LAST_LEVEL) * signal / signals[-1] for signal in signals]


def check_pipeline(model: Model) -> None:
    """Refuse a pipeline class that we do not implement."""
    pipeline_class(model, _PIPELINES)


def check_trainable(model: Model, component: str) -> None:
    check_pipeline(model)
    config = model.configs[component]
    obstacles = {
        "its tokens span several latents": set(model.geometry.patch) != {1},
        "its weights are quantised": config.get("quantization_config"),
        "it has other channels than its VAE": config["in_channels"] != model.geometry.channels,
    }
    for obstacle in (reason for reason, holds in obstacles.items() if holds):
        raise RequestError(f"{model.name} cannot be trained: {obstacle}. {model.family.advice}")


def original_name(name: str) -> str:
    """Translate a name in the transformer, or one in the connectors that begins with `connectors.`."""
    renamed = _IN_THE_CONNECTORS if name.startswith("connectors.") else _IN_THE_TRANSFORMER
    return re.sub(rf"({'|'.join(map(re.escape, renamed))})\b", lambda match: renamed[match[0]], name)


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
