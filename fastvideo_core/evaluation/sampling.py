"""From noise to normalised latents: with the model's own scheduler, or block by block as a causal student."""

from collections.abc import Callable
from typing import Any

import diffusers
import torch
from torch import Tensor

from fastvideo_core.families.wan.denoiser import Denoiser, DenoiserInput, KVCache
from fastvideo_core.models.model import Model
from fastvideo_core.rollout.schedule import Student
from fastvideo_core.rollout.teacher import Prompted


def load_scheduler(model: Model) -> Any:
    return getattr(diffusers, model.index["scheduler"][1]).from_pretrained(model.fetch(["scheduler"]) / "scheduler")


def guided(velocities: list[Tensor], scale: float) -> Tensor:  # moved: this whole file
    prompted, *negative = velocities
    return negative[0] + scale * (prompted - negative[0]) if negative else prompted


@torch.no_grad()
def sample_with_scheduler(
    velocities: Callable[[float, list[DenoiserInput]], list[Tensor]],
    scheduler: Any,
    noise: Tensor,
    prompted: Prompted,
    steps: int,
    guidance_at: Callable[[float], float],
) -> Tensor:
    """`velocities` is given the timestep, and a video for each branch of guidance."""
    scheduler.set_timesteps(steps, device=noise.device)
    state = noise
    for timestep, level in zip(scheduler.timesteps, scheduler.timesteps.tolist(), strict=True):
        velocity = guided(velocities(level, prompted.videos(state, level)), guidance_at(level))
        with torch.autocast(noise.device.type, enabled=False):
            state = scheduler.step(velocity[None], timestep, state[None]).prev_sample[0]
    return state


@torch.no_grad()
def sample_causally(
    denoiser: Denoiser, student: Student, noise: Tensor, prompted: Prompted, random: torch.Generator
) -> Tensor:
    """CausVid's sampler: predict the clean block and noise it afresh to the next level; then cache it, clean."""
    past, blocks = KVCache(), []
    for state in noise.split(student.block_frames, dim=1):
        for sigma, following in zip(student.sigmas, [*student.sigmas[1:], 0.0], strict=True):
            state = state - sigma * denoiser(prompted.videos(state, 1000 * sigma, past.frames)[:1], past)[0]
            if following:
                state = torch.lerp(state, torch.randn(state.shape, generator=random).to(state.device), following)
        blocks.append(state)
        if past.frames + state.shape[1] < noise.shape[1]:
            denoiser(prompted.videos(state, 0, past.frames)[:1], past, remember=True)
    return torch.cat(blocks, dim=1)
