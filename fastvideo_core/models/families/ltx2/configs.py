"""All that is computed from an LTX-2 model's configs without torch: its geometry, defaults and memory estimates.

This module also translates diffusers' layer names to those of Lightricks, the model's authors.
"""

import math
import re
from dataclasses import dataclass, field, replace

from fastvideo_core.errors import RequestError
from fastvideo_core.models.conditions import CLEAN_FIRST_FRAME, KEYFRAMES, ConditionSet
from fastvideo_core.models.defaults import Defaults
from fastvideo_core.models.geometry import BlockActivations, Geometry, TransformerSize
from fastvideo_core.models.model import Model, pipeline_class
from fastvideo_core.models.single_files.components import announce

TEXT_LENGTH = 1024
ADVICE = "Use LTX-2, LTX-2.3 or LTX-2.5."
GEMMA_3 = "Gemma3ForConditionalGeneration"
GEMMA_4 = "Gemma4UnifiedForConditionalGeneration"  # the text encoder of LTX-2.5
_DISTILLED_NAME = re.compile(r"(?<!un)(?<!de)(?<!non)(?<!non[-_])distill", re.IGNORECASE)
_DISTILLED_SIGMAS = (1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875)  # of Lightricks' pipeline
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
_NEGATIVE_TAGS_OF_2_5 = "has_subtitles, has_blurbox, transition from black, transition to black, speech_ending_short, "

_SAMPLING_TOKENS = 4096  # Lightricks' pipelines sample a video of any size with the shift of one of this size
_LAST_SIGMA = 0.1
_PIPELINES = ("LTX2Pipeline", "LTX2ImageToVideoPipeline", "LTX2ConditionPipeline", "LTX2ModularPipeline")
_FULL_TRANSFORMER = "transformer_full"
# Parts of LTX-2.5's repository that are never run, so they are neither needed nor copied into exports.
_EXTRAS = (_FULL_TRANSFORMER, "prompt_enhancer", "processor", "duration_head", "diffusion_decoder")

# From diffusers' names to Lightricks', which ComfyUI and most trainers use.
TRANSFORMER_NAMES = {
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
CONNECTOR_NAMES = {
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
_ENCODE_FLOPS = 45  # per pixel and per squared width of the VAE's first block
_DECODE_FLOPS = 19
_TILE_SIDE = 512  # of diffusers' tiled decoding, in pixels
# The factors of `decoding_bytes`. They exceed what a memory trace showed, to leave room for cuDNN's workspace.
_VAE_WEIGHTS = 18_700
_TILE_COPIES = 0.06
_PIXEL_COPIES = 2


def log_shift(
    tokens: int, low_tokens: int = 1024, high_tokens: int = 4096, low: float = 0.95, high: float = 2.05
) -> float:
    """Return the logarithm of a video's flow shift. It is linear in the tokens, also beyond the two given points."""
    return low + (high - low) * (tokens - low_tokens) / (high_tokens - low_tokens)


def is_2_3(model: Model) -> bool:
    """Tell LTX-2.3 and its successors from LTX-2, whose blocks do not modulate the text."""
    return bool(model.configs["transformer"].get("cross_attn_mod"))


def is_2_5(model: Model) -> bool:
    return bool(model.index["text_encoder"][-1] == GEMMA_4)


def negative_prompt(model: Model) -> str:
    """Return the negative prompt that Lightricks published with the model's version."""
    return _NEGATIVE_TAGS_OF_2_5 + NEGATIVE_PROMPT if is_2_5(model) else NEGATIVE_PROMPT


def component_folders(model: Model) -> dict[str, str | None]:
    """In LTX-2.5's repository, transformer/ is a few-step model. The full one lies beside it."""
    if not is_2_5(model):
        return {}
    folders: dict[str, str | None] = dict.fromkeys(name for name in _EXTRAS if name in model.files)
    if f"{_FULL_TRANSFORMER}/config.json" in model.repository.names():
        folders["transformer"] = _FULL_TRANSFORMER
    return folders


def geometry(model: Model) -> Geometry:
    transformer = model.configs["transformer"]
    temporal, spatial, _ = transformer["vae_scale_factors"]
    channels = model.configs["vae"]["latent_channels"]
    projects_text = transformer.get("use_prompt_embeddings", True)
    return Geometry(
        spatial=spatial,
        temporal=temporal,
        patch=(transformer["patch_size_t"], transformer["patch_size"], transformer["patch_size"]),
        latents_mean=(0.0,) * channels,  # the real ones are among the VAE's weights
        latents_std=(1.0,) * channels,
        text_length=TEXT_LENGTH,
        text_dim=transformer["caption_channels" if projects_text else "cross_attention_dim"],
        native=(512, 768, 121, 24.0),  # height, width, frames and fps
        conditions=ConditionSet((CLEAN_FIRST_FRAME, KEYFRAMES)),
        least_side=2 * spatial,  # the decoder pads by reflection
        takes_fps=True,
        fills_text=True,
        is_normalized=True,
        picture_crf=18 if is_2_5(model) else 33,
        takes_control=True,
    )


def defaults(model: Model) -> Defaults:
    """A distilled model's file has the tensors and the metadata of the full model, so only its name shows it."""
    full = Defaults(
        sampling_shift=math.exp(log_shift(_SAMPLING_TOKENS)),
        guidance=3.0,
        low_noise_guidance=3.0,
        training_shift=None,
        steps=30 if is_2_3(model) else 40,
        caption_dropout=0.0,
        solver="euler",
    )
    files = model.single_files.get("transformer")
    if not files or not _DISTILLED_NAME.search(files[0].name):
        return full
    steps = len(_DISTILLED_SIGMAS)
    announce(
        f"By its name, {files[0].name} is a distilled model, so by default it is sampled in Lightricks' {steps} steps, "
        "without guidance. To train, use the model with dev in its name."
    )
    return replace(full, guidance=1.0, low_noise_guidance=1.0, steps=steps, sigmas=_DISTILLED_SIGMAS)


def noise_levels(model: Model, steps: int, flow_shift: float, solver: str) -> list[float]:
    """Shift evenly spaced noise levels, and stretch them so that the last step starts at 0.1."""
    if steps == 1:
        return [1.0]
    # The clean video's weight at each level. Unlike 1 - sigma, this keeps its precision under a large shift.
    signals = [step / (step + flow_shift * (steps - step)) for step in range(steps)]
    return [1 - (1 - _LAST_SIGMA) * signal / signals[-1] for signal in signals]


def check_pipeline(model: Model) -> None:
    """Refuse a pipeline class that we do not implement."""
    pipeline_class(model, _PIPELINES)


def check_trainable(model: Model, component: str) -> None:
    check_pipeline(model)
    config = model.configs[component]
    if set(model.geometry.patch) != {1}:
        obstacle = "its tokens span several latents"
    elif config.get("quantization_config"):
        obstacle = "its weights are quantised"
    elif config["in_channels"] != model.geometry.channels:
        obstacle = "it has other channels than its VAE"
    else:
        return
    raise RequestError(f"{model.name} cannot be trained: {obstacle}. {model.family.advice}")


def original_name(name: str) -> str:
    """Translate a name in the transformer, or one in the connectors that begins with `connectors.`."""
    renamed = CONNECTOR_NAMES if name.startswith("connectors.") else TRANSFORMER_NAMES
    return re.sub(rf"({'|'.join(map(re.escape, renamed))})\b", lambda match: renamed[match[0]], name)


@dataclass(frozen=True)
class Ltx2Size(TransformerSize):
    """The size of an `LTX2VideoTransformer3DModel`, without its blocks' audio layers."""

    has_gates: bool = field(kw_only=True)  # on each attention's heads
    modulates_text: bool = field(kw_only=True)

    def lora_block(self, rank: int) -> int:
        return 16 * rank * self.width

    def forward_flops(self, tokens: int) -> tuple[float, float]:
        products = 2 * (14 * tokens + 2 * TEXT_LENGTH) * self.width**2
        return self.layers * products, self.layers * 4 * tokens * (tokens + TEXT_LENGTH) * self.width

    def sampling_bytes(self, tokens: float, computing: int) -> int:
        return int(tokens * self.width * (20 * computing + 16))

    def token_modulation_bytes(self, tokens: int, computing: int) -> tuple[int, int]:
        """diffusers' blocks then hold their scales, shifts and gates for each token. The factors come from a trace."""
        hidden = tokens * self.width * computing
        vectors = 9 if self.modulates_text else 6
        return (vectors + vectors // 3) * hidden, (vectors + 4) * hidden

    def block_activations(self, tokens: int, context: int, computing: int, *, is_lora: bool) -> BlockActivations:
        """The factors come from a trace of diffusers' block. They count tensors of the video's and the text's size."""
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


def transformer_size(model: Model, component: str = "transformer") -> Ltx2Size:
    config = model.configs[component]
    heads = config["num_attention_heads"]
    width = heads * config["attention_head_dim"]
    audio = config["audio_num_attention_heads"] * config["audio_attention_head_dim"]
    has_gates = config.get("gated_attn", False)
    modulates_text = config.get("cross_attn_mod", False)
    audio_gates = config["audio_num_attention_heads"] * (3 * audio + width) if has_gates else 0

    def outside_blocks(branch_width: int, channels: int) -> int:
        outputs = [9 if modulates_text else 6, 4, 1]  # of each timestep embedder, in widths
        if modulates_text and config.get("use_prompt_adaln_single", True):
            outputs.append(2)
        times = sum(_TIME_FEATURES + (1 + output) * branch_width for output in outputs)
        text: int = config["caption_channels"] + branch_width if config.get("use_prompt_embeddings", True) else 0
        return branch_width * (2 * channels + times + text)

    return Ltx2Size(
        layers=config["num_layers"],
        heads=heads,
        head_width=config["attention_head_dim"],
        block=16 * width**2 + 2 * heads * width * has_gates,
        outside_blocks=outside_blocks(width, config["in_channels"])
        + outside_blocks(audio, config["audio_in_channels"]),
        block_vectors=40 * (width + audio),
        block_tensors=36 + 4 * has_gates + 2 * modulates_text,
        lora_tensors=16,
        unused=config["num_layers"] * (20 * audio**2 + 4 * audio * width + audio_gates),
        has_gates=has_gates,
        modulates_text=modulates_text,
    )


def text_encoder_weights(model: Model) -> int:
    """Count Gemma's language model, and the connectors."""
    gemma = model.configs["text_encoder"]["text_config"]
    connectors = model.configs["connectors"]
    width = gemma["hidden_size"]
    heads = gemma["num_attention_heads"] + gemma["num_key_value_heads"]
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
    return _ENCODE_FLOPS * width**2 * pixels, _DECODE_FLOPS * width**2 * pixels


def decoding_bytes(model: Model, tokens: int) -> int:
    """Add up the VAE's weights, one tile's activations, and the pixels. A tile has all the frames."""
    geometry = model.geometry
    width = model.configs["vae"]["block_out_channels"][0]
    pixels = tokens * geometry.temporal * geometry.spatial**2
    _, _, native_frames, _ = geometry.native
    tile = min(pixels, _TILE_SIDE**2 * native_frames)
    return 4 * int(_VAE_WEIGHTS * width**2 + _TILE_COPIES * width * tile + _PIXEL_COPIES * 3 * pixels)
