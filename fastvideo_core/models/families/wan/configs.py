"""All that is computed from a Wan model's configs without torch: its geometry, defaults and memory estimates.

The defaults and the cleaning of prompts follow `generate.py`, `wan/configs` and the README of Wan2.1 and Wan2.2.
"""

import html
import json
import math
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

from fastvideo_core.errors import RequestError
from fastvideo_core.models import conditions
from fastvideo_core.models.defaults import ENGLISH_NEGATIVE_PROMPT, Defaults, apply_shift
from fastvideo_core.models.geometry import BlockActivations, Geometry, TransformerSize
from fastvideo_core.models.model import Model, pipeline_class

TEXT_LENGTH = 512

Published = Literal[
    "2.1 T2V 1.3B", "2.1 T2V 14B", "2.1 I2V 14B", "2.1 FLF2V", "2.2 T2V A14B", "2.2 I2V A14B", "2.2 TI2V 5B"
]

_HEADS_OF_1_3B = 12
HEADS_OF_14B = 40
# As in FastVideo, Wan2.1 trains at shift 3, and its T2V models sample rollouts (a teacher's trajectories) at shift 5.
_DEFAULTS: dict[Published | None, Defaults] = {
    # sampling shift, guidance, low-noise guidance, training shift
    "2.1 T2V 1.3B": Defaults(5.0, 6.0, 6.0, 3.0, steps=50, solver="unipc"),
    "2.1 T2V 14B": Defaults(5.0, 5.0, 5.0, 3.0, steps=50, solver="unipc"),
    "2.1 I2V 14B": Defaults(5.0, 5.0, 5.0, 3.0, steps=40, solver="unipc"),
    "2.1 FLF2V": Defaults(16.0, 5.0, 5.0, 16.0, steps=50, solver="unipc"),
    "2.2 T2V A14B": Defaults(12.0, 4.0, 3.0, 12.0, steps=40, solver="unipc"),
    "2.2 I2V A14B": Defaults(5.0, 3.5, 3.5, 5.0, steps=40, solver="unipc"),
    "2.2 TI2V 5B": Defaults(5.0, 5.0, 5.0, 5.0, steps=50, solver="unipc"),
    None: Defaults(5.0, 6.0, 6.0, 3.0, steps=50, solver="scheduler"),
}
# Height, width, frames and fps that each generation of Wan was trained at, by its VAE's spatial compression.
_NATIVE = {8: (480, 832, 81, 16.0), 16: (704, 1280, 121, 24.0)}
_NATIVE_OF_FLF2V = 720, 1280, 81, 16.0

# The configs of the models that `fvflow init` suggests, as far as they differ from the tiny model's.
_FULL_WIDTH = {"attention_head_dim": 128, "text_dim": 4096, "freq_dim": 256}
_UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
_ENCODERS = {"vae": {"base_dim": 96}, "text_encoder": _UMT5_XXL}
_14B = _FULL_WIDTH | {"num_attention_heads": HEADS_OF_14B, "ffn_dim": 13824, "num_layers": 40}
_1_3B = _FULL_WIDTH | {"num_attention_heads": _HEADS_OF_1_3B, "ffn_dim": 8960, "num_layers": 30}
_TWO_EXPERTS = {"transformer": _14B, "transformer_2": _14B, "model_index": {"boundary_ratio": 0.875}}
SUGGESTED: dict[str, dict[str, Any]] = {
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": _ENCODERS | _TWO_EXPERTS,
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": _ENCODERS | {"transformer": _1_3B},
}

# The pipeline classes under which Wan models are published.
_GUIDED_PIPELINES = (
    *("WanPipeline", "WanImageToVideoPipeline", "WanVideoToVideoPipeline"),
    *("WanModularPipeline", "WanImage2VideoModularPipeline", "Wan22ModularPipeline", "Wan22Image2VideoModularPipeline"),
)
_DMD = ("WanDMDPipeline", "WanImageToVideoDmdPipeline")
_CAUSAL_DMD = "WanCausalDMDPipeline"
_TRANSFORMER = "WanTransformer3DModel"
_CAUSAL_TRANSFORMER = "CausalWanTransformer3DModel"

# Published with the models by the Wan team of Alibaba, under the Apache License 2.0.
NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，"
    "JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，"
    "手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
)
_CAMERA_SHAKE = "镜头晃动，"
_CAMERA_CUT = "镜头切换，"

_UNIPC_MAX_SIGMA = 0.9990000128746033  # 0.999 in float32
_PIXELS_BETWEEN_480P_AND_720P = 600_000

# Text that `cleaned` never changes: printable ASCII except "&", and lone long dashes, ellipses or accented letters.
# Two of those in a row do not match, since they may be a garbled encoding.
_ALWAYS_KEPT = re.compile("[ -%'-~]*(?:[\u2013\u2014\u2026à-ÿ](?:[ -%'-~]+|\\Z))*")
# Characters that `cleaned` always replaces: curly quotes, full-width ASCII, line breaks and tabs.
_ALWAYS_REPLACED = re.compile("[\u2018-\u201f\uff01-\uff5e\r\n\t]")

_ENCODE_FLOPS = 530  # per pixel and per squared width of the VAE's first block
_DECODE_FLOPS = 900
_TILE_SIDE = 256  # of diffusers' tiled decoding, in pixels
# The factors of `decoding_bytes`. They exceed what a memory trace showed, to leave room for cuDNN's workspace.
_VAE_WEIGHTS = 14_000
_TILE_COPIES = 70
_PIXEL_COPIES = 5


def geometry(model: Model) -> Geometry:
    vae = model.configs["vae"]
    transformer = model.configs["transformer"]
    image = model.configs.get("image_encoder")
    input_images = 2 if transformer.get("pos_embed_seq_len") else 1  # only FLF2V, with its two images, sets this field
    # Each entry is a layer that halves height and width, and is True if it halves time too. The typo is diffusers'.
    halvings = vae.get("temperal_downsample", [False, True, True])
    spatial = 2 ** len(halvings) * (vae.get("patch_size") or 1)
    return Geometry(
        spatial=spatial,
        temporal=2 ** sum(halvings),
        patch=tuple(transformer["patch_size"]),
        latents_mean=tuple(vae["latents_mean"]),
        latents_std=tuple(vae["latents_std"]),
        text_length=TEXT_LENGTH,
        text_dim=transformer["text_dim"],
        image_tokens=input_images * ((image["image_size"] // image["patch_size"]) ** 2 + 1) if image else 0,
        image_dim=image["hidden_size"] if image else 0,
        native=_NATIVE_OF_FLF2V if input_images == 2 else _NATIVE.get(spatial, _NATIVE[8]),
        conditions=_conditions(model),
    )


def _conditions(model: Model) -> conditions.ConditionSet:
    transformer = model.configs["transformer"]
    if transformer.get("pos_embed_seq_len"):
        return conditions.ConditionSet((conditions.END_FRAMES_LATENTS, conditions.END_FRAMES_FEATURES))
    declared = []
    if transformer["in_channels"] > len(model.configs["vae"]["latents_mean"]):
        declared.append(conditions.FIRST_FRAME_LATENTS)
    if transformer.get("image_dim") and "image_encoder" in model.configs:
        declared.append(conditions.FIRST_FRAME_FEATURES)
    if not declared and model.index.get("expand_timesteps"):
        declared.append(conditions.CLEAN_FIRST_FRAME)
    return conditions.ConditionSet(tuple(declared))


def published_as(model: Model) -> Published | None:
    """Identify by its architecture the published model that this is, or was fine-tuned from. None for a tiny model."""
    declared = model.geometry.conditions.declared
    is_i2v = conditions.FIRST_FRAME_LATENTS in declared
    if len(model.transformers) > 1:
        return "2.2 I2V A14B" if is_i2v else "2.2 T2V A14B"
    if conditions.END_FRAMES_LATENTS in declared:
        return "2.1 FLF2V"
    if conditions.CLEAN_FIRST_FRAME in declared:
        return "2.2 TI2V 5B"
    heads = model.configs["transformer"]["num_attention_heads"]
    if heads == HEADS_OF_14B:
        return "2.1 I2V 14B" if is_i2v else "2.1 T2V 14B"
    return "2.1 T2V 1.3B" if heads == _HEADS_OF_1_3B else None


def defaults(model: Model) -> Defaults:
    name = published_as(model)
    if name == "2.1 I2V 14B":  # the 480p and 720p models differ only in their weights and their scheduler's shift
        return replace(_DEFAULTS[name], sampling_shift=shift_of_scheduler_file(model))
    return _DEFAULTS[name]


def shift_of_scheduler_file(model: Model) -> float:
    name = "scheduler/scheduler_config.json"
    has_file = name in model.files.get("scheduler", ())
    scheduler = json.loads((model.repository.fetch([name]) / name).read_bytes()) if has_file else {}
    return float(scheduler.get("flow_shift", 5.0))


def check_trainable(model: Model, component: str) -> None:
    check_pipeline(model)
    config = model.configs[component]
    sizes = model.geometry
    if config["in_channels"] not in (sizes.channels, 2 * sizes.channels + sizes.temporal):
        obstacle = f"it takes {config['in_channels']} channels, which is neither T2V nor I2V"
    elif sizes.patch[0] != 1:
        obstacle = "its patches span several frames"
    elif config.get("quantization_config"):
        obstacle = "its weights are quantised"
    elif config.get("image_dim") and not sizes.image_tokens:
        obstacle = "it needs image features and has no image_encoder"
    elif config.get("pos_embed_seq_len") not in (None, 0, sizes.image_tokens):
        obstacle = "its image encoder does not suit its pos_embed_seq_len"
    else:
        return
    raise RequestError(f"{model.name} cannot be trained: {obstacle}. {model.family.advice}")


def check_pipeline(model: Model) -> str | None:
    """Return the model's pipeline class. Refuse a class that fvflow does not implement."""
    classes = (*_GUIDED_PIPELINES, *_DMD, _CAUSAL_DMD)
    name = pipeline_class(model, classes, fields=("boundary_ratio", "expand_timesteps"))
    # FastVideo goes by the class in the transformer's own config, whatever the index calls it.
    transformer = model.configs["transformer"].get("_class_name", _TRANSFORMER)
    if transformer != _TRANSFORMER and (transformer, name) != (_CAUSAL_TRANSFORMER, _CAUSAL_DMD):
        raise RequestError(
            f"The transformer of {model.name} is a {transformer}, which fvflow cannot run in this pipeline. "
            f"Use a {_TRANSFORMER}, or a {_CAUSAL_TRANSFORMER} whose model_index.json names {_CAUSAL_DMD}."
        )
    return name


def published_student(model: Model) -> dict[str, Any] | None:
    """Return the fields of a `Student`, if the model's pipeline class is a few-step one."""
    name = check_pipeline(model)
    if name not in (*_DMD, _CAUSAL_DMD):
        return None
    if len(model.transformers) > 1:
        raise RequestError(
            f"{model.name} is a {name} with two experts, and fvflow samples few-step models only with one "
            "transformer. Use such a model, or sample this one with FastVideo."
        )
    # FastVideo keeps the numbers below in its code (configs/pipelines/wan.py), and not in the models' files.
    if name in _DMD:
        shift = 8.0
        sigmas = (1.0, 0.757, 0.522)  # after the shift. A `Student` has its timesteps before it, so invert the shift
        return {"timesteps": [1000 * sigma / (shift - (shift - 1) * sigma) for sigma in sigmas], "flow_shift": shift}
    config = model.configs["transformer"]
    return {
        "timesteps": (1000.0, 750.0, 500.0, 250.0),  # before the shift
        "flow_shift": 5.0,
        "block_frames": config.get("num_frames_per_block", 3),
        "window_frames": config.get("sliding_window_num_frames", 21),
    }


def published_sparsity(model: Model) -> float:
    """Return the sparsity in FastVideo's scripts: 0.8 for FastWan's students under 14B, and 0.9 for all others."""
    is_student = model.index.get("_class_name") in _DMD
    return 0.8 if is_student and model.configs["transformer"]["num_attention_heads"] < HEADS_OF_14B else 0.9


def negative_prompt(model: Model) -> str:
    """Return the authors' negative prompt. Wan2.1's models that take images add terms to it, and Wan2.2's do not."""
    name = published_as(model)
    if name is None:  # the tiny models' tokenizer has no Chinese
        return ENGLISH_NEGATIVE_PROMPT
    added_terms = {"2.1 FLF2V": _CAMERA_CUT + _CAMERA_SHAKE, "2.1 I2V 14B": _CAMERA_SHAKE}
    return added_terms.get(name, "") + NEGATIVE_PROMPT


def flow_shift(model: Model, height: int, width: int) -> float:
    name = published_as(model)
    if name is None:
        return shift_of_scheduler_file(model)
    if name == "2.1 T2V 1.3B":
        return 8.0
    if name == "2.1 I2V 14B":
        return 3.0 if height * width < _PIXELS_BETWEEN_480P_AND_720P else 5.0
    return model.defaults.sampling_shift


def noise_levels(model: Model, steps: int, flow_shift: float, solver: str) -> list[float]:
    """Space the levels evenly, and shift them. Only Wan's UniPC starts below 1."""
    highest = _UNIPC_MAX_SIGMA if solver == "unipc" else 1.0
    return [apply_shift(highest * (1 - step / steps), flow_shift) for step in range(steps)]


def cleaned(text: str) -> str:
    """Clean a prompt as Wan's tokenizer does: apply ftfy's repairs, unescape HTML, and collapse whitespace."""
    import ftfy  # its import is slow, and most commands never need it

    repaired = html.unescape(html.unescape(ftfy.fix_text(text)))
    return " ".join(repaired.split())


def needs_cleaning(text: str) -> bool:
    """Tell whether `cleaned` changes the text. ftfy is too slow for a million captions, so it is asked last."""
    if "  " in text or text != text.strip():
        return True
    if _ALWAYS_KEPT.fullmatch(text):
        return False
    return bool(_ALWAYS_REPLACED.search(text)) or _cleaning_changes(text)


@lru_cache(maxsize=2**20)  # a plan asks about each caption several times
def _cleaning_changes(text: str) -> bool:
    return cleaned(text) != text


@dataclass(frozen=True)
class WanSize(TransformerSize):
    ffn_width: int
    has_image_attention: bool
    image_tokens: int
    has_gates: bool  # VSA's

    def lora_block(self, rank: int) -> int:
        return 2 * rank * ((9 + 2 * self.has_image_attention + self.has_gates) * self.width + self.ffn_width)

    def forward_flops(self, tokens: int) -> tuple[float, float]:
        context = TEXT_LENGTH + self.image_tokens
        per_token = (6 + self.has_gates) * self.width + 2 * self.ffn_width
        products = 2 * (tokens * per_token + 2 * context * self.width) * self.width
        return self.layers * products, self.layers * 4 * tokens * (tokens + context) * self.width

    def sampling_bytes(self, tokens: float, computing: int) -> int:
        return int(tokens * (3 * self.ffn_width * computing + self.width * (8 * computing + 8)))

    def block_activations(self, tokens: int, context: int, computing: int, *, is_lora: bool) -> BlockActivations:
        hidden = tokens * self.width * computing
        context_bytes = context * self.width * computing
        ffn = tokens * self.ffn_width * computing
        # For each token, a block keeps 2 * ffn_width + 14 * width values in the computing precision, and 8 * width in
        # float32. Half of the latter serve only the modulation's gradients, which a LoRA does not need.
        in_float32 = 4 * tokens * self.width * (4 if is_lora else 8)
        whole = 2 * ffn + (14 + self.has_image_attention) * hidden + in_float32 + 4 * context_bytes
        whole += 4 * hidden * self.has_gates  # the gate, both branches' outputs, and the padding of partial tiles
        products = (ffn + (7 + self.has_gates) * hidden + 2 * context_bytes) * (2 if is_lora else 1) + 2 * hidden
        return BlockActivations(hidden, whole, products, working=2 * ffn + 2 * hidden)


def transformer_size(model: Model, component: str = "transformer") -> WanSize:
    config = model.configs[component]
    width = config["num_attention_heads"] * config["attention_head_dim"]
    image_dim = config.get("image_dim") or 0
    has_image_attention = bool(config.get("added_kv_proj_dim"))
    has_gates = model.sparsity is not None
    patch_values = (config["in_channels"] + config["out_channels"]) * math.prod(config["patch_size"])
    embedded_values = patch_values + config["freq_dim"] + config["text_dim"] + image_dim
    return WanSize(
        layers=config["num_layers"],
        heads=config["num_attention_heads"],
        head_width=config["attention_head_dim"],
        block=(8 + 2 * has_image_attention + has_gates) * width**2 + 2 * width * config["ffn_dim"],
        outside_blocks=width * (embedded_values + 8 * width) + image_dim**2,
        block_vectors=30 * width,
        block_tensors=32 + 2 * has_gates,
        lora_tensors=24 + 2 * has_gates,
        ffn_width=config["ffn_dim"],
        has_image_attention=has_image_attention,
        image_tokens=model.geometry.image_tokens,
        has_gates=has_gates,
    )


def text_encoder_weights(model: Model) -> int:
    config = model.configs["text_encoder"]
    layer = config["d_model"] * (4 * config["num_heads"] * config["d_kv"] + 3 * config["d_ff"])
    return int(config["num_layers"] * layer + config["vocab_size"] * config["d_model"])


def vae_flops(model: Model, pixels: int) -> tuple[float, float]:
    config = model.configs["vae"]
    patches = pixels / (config.get("patch_size") or 1) ** 2
    width = config.get("base_dim", 96)
    return _ENCODE_FLOPS * width**2 * patches, _DECODE_FLOPS * (config.get("decoder_base_dim") or width) ** 2 * patches


def decoding_bytes(model: Model, tokens: int) -> int:
    """Add up the VAE's weights, one tile's activations, and the pixels."""
    config = model.configs["vae"]
    geometry = model.geometry
    width = config.get("decoder_base_dim") or config.get("base_dim", 96)
    tile = (_TILE_SIDE // (config.get("patch_size") or 1)) ** 2
    pixels = tokens * math.prod(geometry.patch) * geometry.temporal * geometry.spatial**2
    return 4 * int(_VAE_WEIGHTS * width**2 + _TILE_COPIES * width * tile + _PIXEL_COPIES * 3 * pixels)
