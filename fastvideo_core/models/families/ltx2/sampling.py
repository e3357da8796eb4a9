"""LTX-2's noise levels, which lie higher the more tokens a video has, and the guidance of Lightricks' pipelines."""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastvideo_core.models.denoiser import DenoiserInput
from fastvideo_core.models.families.ltx2.configs import is_2_3, log_shift
from fastvideo_core.models.families.ltx2.denoiser import PerturbedInput
from fastvideo_core.models.model import Model, shifted_scheduler

_ENDS = [NormalDist().inv_cdf(share) for share in (0.005, 0.999)]
_UNIFORM_SHARE, _LEAST = 0.1, 1e-3
_RESCALED_SHARE = 0.7
_LINE = ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")


def training_sigma(tokens: int, random: torch.Generator) -> Tensor:
    """Draw as Lightricks' trainer does: mostly from a logit-normal that is stretched to reach 0 and 1."""
    choice, uniform = torch.rand(2, generator=random, dtype=torch.float64).unbind()
    if choice < _UNIFORM_SHARE:
        return uniform.mul(1 - _LEAST).add(_LEAST).float()
    drawn, low, high = (
        torch.cat([torch.special.ndtri(uniform)[None], uniform.new_tensor(_ENDS)]) + log_shift(tokens)
    ).sigmoid()
    stretched: Tensor = _LEAST + ((drawn - low) / (high - low) - _LEAST).abs()  # mirrored at its lower end
    return stretched.clamp(max=1).float()


def scheduler(model: Model, steps: int, tokens: int, device: torch.device, flow_shift: float | None = None) -> Any:
    """Set up the model's own scheduler as diffusers' pipeline does, with a shift that grows with the tokens."""
    found = shifted_scheduler(model, flow_shift)
    shift = log_shift(tokens, *(found.config[name] for name in _LINE))
    if steps == 1:  # one level cannot be stretched to end elsewhere, and would become NaN
        found.register_to_config(shift_terminal=None)
    found.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=shift, device=device)
    found.set_begin_index(0)
    return found


def guided_velocity(
    model: Model,
    predict: Callable[[Sequence[DenoiserInput]], list[Tensor]],
    videos: Sequence[DenoiserInput],
    scale: float,
) -> Tensor:
    """Steer away from the negative prompt and from a perturbed pass, and then rescale.

    Without a negative prompt's branch there is no guidance of any kind, as distilled models need it.
    """
    if len(videos) == 1:
        return predict(videos)[0]
    video = videos[0]
    perturbed_video = PerturbedInput(**vars(video), perturbed_block=28 if is_2_3(model) else 29)
    prompted, negative, perturbed = predict([*videos, perturbed_video])
    guided = prompted + (scale - 1) * (prompted - negative) + (prompted - perturbed)

    # Guidance raises the contrast of the predicted clean video, most of which is taken back.
    sigma = video.timesteps / 1000
    prompted_clean = video.latents - sigma * prompted
    guided_clean = video.latents - sigma * guided
    factor = 1 + _RESCALED_SHARE * (prompted_clean.std() / guided_clean.std() - 1)
    velocity: Tensor = (video.latents - factor * guided_clean) / sigma
    return velocity
