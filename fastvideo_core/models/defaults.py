"""The precision, shift, guidance, steps and solver that a model is meant to be used with."""

from dataclasses import dataclass
from typing import Any, Final, Literal, TypeVar

Precision = Literal["auto", "fp32", "tf32", "bf16", "fp16", "checked-fp16"]
PlainPrecision = Literal["auto", "fp32", "bf16", "fp16"]  # for all but the VAE: tf32 applies only to convolutions
SamplingSolver = Literal["unipc", "dpm++", "euler", "multistep", "scheduler"]
Level = TypeVar("Level")

CHECKED_FP16: Final = "checked-fp16"  # for a VAE: fp16 where `CheckedVae` finds it safe, and float32 elsewhere


def resolve_precision(precision: Precision, *, on_cuda: bool, is_vae: bool = False) -> Precision:
    """Replace auto: by fp32 on a CPU, and on CUDA by checked-fp16 for the VAE and bf16 for the rest."""
    if precision != "auto":
        return precision
    if not on_cuda:
        return "fp32"
    return CHECKED_FP16 if is_vae else "bf16"


def apply_shift(level: Level, shift: Any) -> Level:
    """Apply a flow shift to a noise level in [0, 1], which may be a number or a tensor, and return the sigma."""
    return shift * level / (1 + (shift - 1) * level)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Defaults:
    """A model's own values for the settings that a user leaves open."""

    sampling_shift: float  # for rollouts and students, and for videos unless `Family.flow_shift` says otherwise
    guidance: float
    low_noise_guidance: float  # the guidance scale of the low-noise expert, in a model with two experts
    training_shift: float | None  # None if `Family.training_sigma` draws the noise levels
    steps: int = 50
    caption_dropout: float = 0.1
    solver: SamplingSolver = "scheduler"  # "scheduler" runs the model's scheduler file, as diffusers does
    sigmas: tuple[float, ...] = ()  # the noise level before each of `steps`, if the model was distilled for fixed ones


FORMAT_1 = Defaults(sampling_shift=5.0, guidance=6.0, low_noise_guidance=6.0, training_shift=3.0)
"""Release 0.1.0 used these defaults for every model. They still apply to the datasets and runs that it stored."""

ENGLISH_NEGATIVE_PROMPT = (
    "Bright tones, overexposed, static, blurred details, subtitles, style, works, paintings, images, static, "
    "overall gray, worst quality, low quality, JPEG compression residue, ugly, incomplete, extra fingers, poorly "
    "drawn hands, poorly drawn faces, deformed, disfigured, misshapen limbs, fused fingers, still picture, messy "
    "background, three legs, many people in the background, walking backwards"
)
"""The Wan team's translation of their negative prompt. FastVideo uses it, and so did releases up to 0.2.0."""
