"""From noise to normalised latents: with the model's own scheduler, or block by block as a causal student."""

from collections.abc import Callable
from typing import Any

import diffusers
import torch
from torch import Tensor

from fastvideo_core.models.denoiser import Denoiser, Past, Video
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.latents import pad_text, with_mask
from fastvideo_core.models.model import Model
from fastvideo_core.rollout.schedule import Student
from fastvideo_core.rollout.teacher import Conditions


def load_scheduler(model: Model) -> Any:
    return getattr(diffusers, model.index["scheduler"][1]).from_pretrained(model.fetch(["scheduler"]) / "scheduler")


class Prompted:
    """Makes the denoiser's input from a state, on one device."""

    def __init__(self, conditions: Conditions, geometry: Geometry, device: torch.device) -> None:
        texts = [text for text in (conditions.text, conditions.negative_text) if text is not None]
        self._texts = [pad_text(text).to(device, torch.float32) for text in texts]
        first_frame, image = conditions.first_frame, conditions.image_features
        self._extra = [] if first_frame is None else [with_mask(first_frame[None].float(), geometry)[0].to(device)]
        self._image = None if image is None else image.to(device, torch.float32)

    def videos(self, state: Tensor, timestep: float, first: int = 0) -> list[Video]:
        """For the prompt, and then for any negative prompt. `state` begins at latent frame `first`."""
        latents = torch.cat([state, *(extra[:, first : first + state.shape[1]] for extra in self._extra)])
        return [Video(latents, state.new_tensor([timestep]), text, self._image) for text in self._texts]


@torch.no_grad()
def sample_with_scheduler(
    expert_at: Callable[[float], Denoiser],
    scheduler: Any,
    noise: Tensor,
    prompted: Prompted,
    steps: int,
    guidance_at: Callable[[float], float],
) -> Tensor:
    scheduler.set_timesteps(steps, device=noise.device)
    state = noise
    for timestep in scheduler.timesteps:
        velocity, *negative = (
            expert_at(float(timestep))([video])[0] for video in prompted.videos(state, float(timestep))
        )
        velocity = negative[0] + guidance_at(float(timestep)) * (velocity - negative[0]) if negative else velocity
        with torch.autocast(noise.device.type, enabled=False):
            state = scheduler.step(velocity[None], timestep, state[None]).prev_sample[0]
    return state


@torch.no_grad()
def sample_causally(
    denoiser: Denoiser, student: Student, noise: Tensor, prompted: Prompted, random: torch.Generator
) -> Tensor:
    """CausVid's sampler: predict the clean block and noise it afresh to the next level; then cache it, clean."""
    past, blocks = Past(), []
    for state in noise.split(student.block_frames, dim=1):
        for sigma, following in zip(student.sigmas, [*student.sigmas[1:], 0.0], strict=True):
            state = state - sigma * denoiser(prompted.videos(state, 1000 * sigma, past.frames)[:1], past)[0]
            if following:
                state = torch.lerp(state, torch.randn(state.shape, generator=random).to(state.device), following)
        blocks.append(state)
        if past.frames + state.shape[1] < noise.shape[1]:
            denoiser(prompted.videos(state, 0, past.frames)[:1], past, remember=True)
    return torch.cat(blocks, dim=1)
