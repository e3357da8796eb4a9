"""What a Wan model's configs say of it: its geometry, its defaults, its pipeline, and whether it can be trained."""

import html
import json
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal

from fastvideo_core.errors import RequestError
from fastvideo_core.models.conditions import (
    CLEAN_FIRST_FRAME,
    END_FRAMES_FEATURES,
    END_FRAMES_LATENTS,
    FIRST_FRAME_FEATURES,
    FIRST_FRAME_LATENTS,
    ConditionSet,
)
from fastvideo_core.models.defaults import ENGLISH_NEGATIVE_PROMPT, Defaults, apply_shift
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.model import Model, pipeline_class

TEXT_LENGTH = 512

Published = Literal[
    "2.1 T2V 1.3B", "2.1 T2V 14B", "2.1 I2V 14B", "2.1 FLF2V", "2.2 T2V A14B", "2.2 I2V A14B", "2.2 TI2V 5B"
]

_HEADS_OF_SMALLEST = 12
_HEADS_OF_14B = 40
# As in FastVideo, Wan2.1 trains at shift 3, and its T2V models roll out at 5.
_DEFAULTS: dict[Published | None, Defaults] = {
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

_FULL_WIDTH = {"attention_head_dim": 128, "text_dim": 4096, "freq_dim": 256}
_COMMON = {
    "vae": {"base_dim": 96},
    "text_encoder": {
        "vocab_size": 256384,
        "d_model": 4096,
        "d_kv": 64,
        "d_ff": 10240,
        "num_layers": 24,
        "num_heads": 64,
    },
}
SUGGESTED = {
    f"Wan-AI/Wan2.1-T2V-{size}-Diffusers": _COMMON
    | {"transformer": _FULL_WIDTH | {"num_attention_heads": heads, "ffn_dim": ffn, "num_layers": layers}}
    for size, heads, ffn, layers in (("14B", _HEADS_OF_14B, 13824, 40), ("1.3B", _HEADS_OF_SMALLEST, 8960, 30))
}

# The pipeline classes under which Wan models are published.
_GUIDED = (
    "WanPipeline",
    "WanImageToVideoPipeline",
    "WanVideoToVideoPipeline",
    "WanModularPipeline",
    "WanImage2VideoModularPipeline",
    "Wan22ModularPipeline",
    "Wan22Image2VideoModularPipeline",
)
_DMD = ("WanDMDPipeline", "WanImageToVideoDmdPipeline")
_CAUSAL_DMD = "WanCausalDMDPipeline"
_TRANSFORMER = "WanTransformer3DModel"
_CAUSAL_TRANSFORMER = "CausalWanTransformer3DModel"
_INDEX_FIELDS = ("boundary_ratio", "expand_timesteps")

# FastVideo keeps these in its code (configs/pipelines/wan.py), and not in the models' files.
_DMD_SIGMAS = (1.0, 0.757, 0.522)  # after the shift
_DMD_SHIFT = 8.0
_CAUSAL_TIMESTEPS = (1000.0, 750.0, 500.0, 250.0)  # before the shift
_CAUSAL_SHIFT = 5.0
_CAUSAL_BLOCK_FRAMES = 3
_CAUSAL_WINDOW_FRAMES = 21

# Published with the models by the Wan team of Alibaba, under the Apache License 2.0.
NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，"
    "JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，"
    "手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
)
_CAMERA_SHAKE = "镜头晃动，"
_CAMERA_CUT = "镜头切换，"

_HIGHEST_OF_UNIPC = 0.9990000128746033  # 0.999 in float32
_PIXELS_BETWEEN_480P_AND_720P = 600_000

# Printable ASCII but "&", with single dashes or accented letters between it. Garbled encodings have runs of those.
_ALWAYS_KEPT = re.compile("[ -%'-~]*(?:[\u2013\u2014\u2026à-ÿ](?:[ -%'-~]+|\\Z))*")
# Curly quotes, full-width ASCII and line breaks, which never survive. They are the usual reasons for a change.
_ALWAYS_REPLACED = re.compile("[\u2018-\u201f\uff01-\uff5e\r\n\t]")


def geometry(model: Model) -> Geometry:
    vae, transformer, image = model.configs["vae"], model.configs["transformer"], model.configs.get("image_encoder")
    pictures = 2 if transformer.get("pos_embed_seq_len") else 1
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
        image_tokens=pictures * ((image["image_size"] // image["patch_size"]) ** 2 + 1) if image else 0,
        image_dim=image["hidden_size"] if image else 0,
        native=_NATIVE_OF_FLF2V if pictures == 2 else _NATIVE.get(spatial, _NATIVE[8]),
        conditions=_conditions(model),
    )


def _conditions(model: Model) -> ConditionSet:
    transformer = model.configs["transformer"]
    if transformer.get("pos_embed_seq_len"):
        return ConditionSet((END_FRAMES_LATENTS, END_FRAMES_FEATURES))
    declared = []
    if transformer["in_channels"] > len(model.configs["vae"]["latents_mean"]):
        declared.append(FIRST_FRAME_LATENTS)
    if transformer.get("image_dim") and "image_encoder" in model.configs:
        declared.append(FIRST_FRAME_FEATURES)
    if not declared and model.index.get("expand_timesteps"):
        declared.append(CLEAN_FIRST_FRAME)
    return ConditionSet(tuple(declared))


def published_as(model: Model) -> Published | None:
    """Tell by its architecture which of Wan's models it is, or is a fine-tune of. The tiny models are none of them."""
    conditions = model.geometry.conditions.declared
    is_i2v = FIRST_FRAME_LATENTS in conditions
    if len(model.transformers) > 1:
        return "2.2 I2V A14B" if is_i2v else "2.2 T2V A14B"
    if END_FRAMES_LATENTS in conditions:
        return "2.1 FLF2V"
    if CLEAN_FIRST_FRAME in conditions:
        return "2.2 TI2V 5B"
    heads = model.configs["transformer"]["num_attention_heads"]
    if heads == _HEADS_OF_14B:
        return "2.1 I2V 14B" if is_i2v else "2.1 T2V 14B"
    return "2.1 T2V 1.3B" if heads == _HEADS_OF_SMALLEST else None


def defaults(model: Model) -> Defaults:
    name = published_as(model)
    if name == "2.1 I2V 14B":  # the models for 480p and 720p differ only in their weights and in this
        return replace(_DEFAULTS[name], sampling_shift=shift_of_scheduler_file(model))
    return _DEFAULTS[name]


def shift_of_scheduler_file(model: Model) -> float:
    name = "scheduler/scheduler_config.json"
    is_there = name in model.files.get("scheduler", ())
    scheduler = json.loads((model.repository.fetch([name]) / name).read_bytes()) if is_there else {}
    return float(scheduler.get("flow_shift", 5.0))


def check_trainable(model: Model, component: str) -> None:
    check_pipeline(model)
    config, sizes = model.configs[component], model.geometry
    taken, known = config["in_channels"], (sizes.channels, 2 * sizes.channels + sizes.temporal)
    obstacles = {
        f"it takes {taken} channels, which is neither T2V nor I2V": taken not in known,
        "its patches span several frames": sizes.patch[0] != 1,
        "its weights are quantised": config.get("quantization_config"),
        "it needs image features and has no image_encoder": config.get("image_dim") and not sizes.image_tokens,
        "its image encoder does not suit its pos_embed_seq_len": config.get("pos_embed_seq_len")
        not in (None, 0, sizes.image_tokens),
    }
    for obstacle in (reason for reason, holds in obstacles.items() if holds):
        raise RequestError(f"{model.name} cannot be trained: {obstacle}. {model.family.advice}")


def check_pipeline(model: Model) -> str | None:
    """Return the model's pipeline class. Refuse one that we do not implement."""
    name = pipeline_class(model, (*_GUIDED, *_DMD, _CAUSAL_DMD), _INDEX_FIELDS)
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
    if name in _DMD:
        timesteps = [1000 * sigma / (_DMD_SHIFT - (_DMD_SHIFT - 1) * sigma) for sigma in _DMD_SIGMAS]
        return {"timesteps": timesteps, "flow_shift": _DMD_SHIFT}
    config = model.configs["transformer"]
    return {
        "timesteps": _CAUSAL_TIMESTEPS,
        "flow_shift": _CAUSAL_SHIFT,
        "block_frames": config.get("num_frames_per_block", _CAUSAL_BLOCK_FRAMES),
        "window_frames": config.get("sliding_window_num_frames", _CAUSAL_WINDOW_FRAMES),
    }


def negative_prompt(model: Model) -> str:
    """Wan2.1's models that are given pictures have additions. Wan2.2's have none."""
    name = published_as(model)
    if name is None:  # the tiny models' tokenizer has no Chinese
        return ENGLISH_NEGATIVE_PROMPT
    if name == "2.1 FLF2V":
        return _CAMERA_CUT + _CAMERA_SHAKE + NEGATIVE_PROMPT
    if name == "2.1 I2V 14B":
        return _CAMERA_SHAKE + NEGATIVE_PROMPT
    return NEGATIVE_PROMPT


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
    highest = _HIGHEST_OF_UNIPC if solver == "unipc" else 1.0
    return [apply_shift(highest * (1 - step / steps), flow_shift) for step in range(steps)]


def cleaned(text: str) -> str:
    import ftfy  # its import is slow, and most commands never need it

    repaired = html.unescape(html.unescape(ftfy.fix_text(text)))
    return " ".join(repaired.split())


def needs_cleaning(text: str) -> bool:
    """Tell whether `cleaned` changes the text. ftfy is too slow for a million captions, so it is asked last."""
    if "  " in text or text != text.strip():
        return True
    if _ALWAYS_KEPT.fullmatch(text):
        return False
    return bool(_ALWAYS_REPLACED.search(text)) or _is_changed(text)


@lru_cache(maxsize=2**20)  # a plan asks about each caption several times
def _is_changed(text: str) -> bool:
    return cleaned(text) != text
