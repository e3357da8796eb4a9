"""The teacher's guided velocity, and the solvers that follow it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from fastvideo_core.models.experts import load_experts
from fastvideo_core.models.latents import pad_text, with_mask
from fastvideo_core.models.model import Model
from fastvideo_core.models.settings import Precision
from fastvideo_core.models.tf32 import without_tf32
from fastvideo_core.rollout.schedule import Schedule
from fastvideo_core.rollout.settings import Guidance

Velocity = Callable[[Tensor, float], Tensor]


@dataclass(frozen=True)
class Conditions:
    text: Tensor  # [L, D]
    negative_text: Tensor | None  # None without guidance
    first_frame: Tensor | None  # normalised [C, t, h, w]
    image_features: Tensor | None  # [tokens, D]


def solve(velocity: Velocity, noise: Tensor, schedule: Schedule) -> Tensor:
    """The kept states, stacked. State i is the one at sigma i, before step i."""
    state, kept = noise, []
    previous: tuple[float, Tensor] | None = None
    for index, (sigma, following) in enumerate(pairwise(schedule.sigmas)):
        if index in schedule.kept:
            kept.append(state.cpu())
        slope = current = velocity(state, sigma)
        if previous:  # two-step Adams-Bashforth: the velocity at the middle of the step, extrapolated
            slope = current + (current - previous[1]) * ((following - sigma) / (sigma - previous[0]) / 2)
        if schedule.solver == "multistep":
            previous = sigma, current
        state = state + (following - sigma) * slope
    return torch.stack([*kept, state.cpu()])


class Teacher:
    def __init__(self, model: Model, precision: Precision, device: torch.device) -> None:
        self._geometry, self._device = model.geometry, device
        self._experts = list(load_experts(model, precision, device).values())
        self._boundary = model.index.get("boundary_ratio") or 0.0

    @torch.inference_mode()
    @without_tf32()
    def roll_out(self, noise: Tensor, conditions: Conditions, schedule: Schedule, guidance: Guidance) -> Tensor:
        """From noise [C, t, h, w], the kept states [S, C, t, h, w] in float32."""
        texts = [conditions.text] if conditions.negative_text is None else [conditions.text, conditions.negative_text]
        texts = [pad_text(text)[None].to(self._device) for text in texts]
        extra, image = [], None
        if conditions.first_frame is not None:
            extra = [with_mask(conditions.first_frame[None].to(self._device, torch.float32), self._geometry)]
        if conditions.image_features is not None:
            image = conditions.image_features[None].to(self._device)

        def velocity(state: Tensor, sigma: float) -> Tensor:
            is_noisy = sigma >= self._boundary - 1e-9
            expert = self._experts[0 if is_noisy else -1]
            scale = guidance.scale if is_noisy else guidance.low_noise_scale
            dtype = expert.patch_embedding.weight.dtype
            inputs = torch.cat([state[None], *extra], dim=1).to(dtype)
            timestep = torch.tensor([1000 * sigma], device=self._device)
            features = None if image is None else image.to(dtype)
            outputs: list[Tensor] = [
                expert(inputs, timestep, text.to(dtype), features).sample[0].float() for text in texts
            ]
            return outputs[0] if len(outputs) == 1 else outputs[1] + scale * (outputs[0] - outputs[1])

        return solve(velocity, noise.to(self._device), schedule)
