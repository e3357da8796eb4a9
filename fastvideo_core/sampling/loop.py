"""From noise to normalised latents: with guidance and a solver."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from fastvideo_core.models.denoiser import Conditions, DenoiserInput
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.schedule import Stepping
from fastvideo_core.sampling.settings import Guidance
from fastvideo_core.sampling.solvers import scheduler_for

Velocities = Callable[[str, Sequence[DenoiserInput]], list[Tensor]]  # of the named expert, for each branch of guidance


def guided_velocity(
    model: Model, velocities: Velocities, conditions: Conditions, guidance: Guidance, state: Tensor, timestep: float
) -> Tensor:
    """Return the velocity of the expert that works at the timestep, steered away from any negative prompt."""
    expert, timesteps = model.expert_at(timestep / 1000), state.new_full([1], timestep)
    videos = [model.family.condition(model, state, timesteps, branch) for branch in conditions.branches]
    scale = guidance.scale if expert == model.transformers[0] else guidance.low_noise_scale
    return model.family.guided_velocity(model, partial(velocities, expert), videos, scale)


@torch.no_grad()
def sample_with_scheduler(
    model: Model,
    velocities: Velocities,
    conditions: Conditions,
    guidance: Guidance,
    noise: Tensor,
    stepping: Stepping,
) -> Tensor:
    """Sample on the device of the noise [C, t, h, w]."""
    scheduler = scheduler_for(model, stepping, noise)
    state, conditions = noise, conditions.to(noise.device)
    for timestep, level in zip(scheduler.timesteps, scheduler.timesteps.tolist(), strict=True):
        velocity = guided_velocity(model, velocities, conditions, guidance, state, level)
        with torch.autocast(noise.device.type, enabled=False):
            state = scheduler.step(velocity[None], timestep, state[None]).prev_sample[0]
    if conditions.first_frame is not None and not model.geometry.takes_first_frame:
        state[:, :1] = conditions.first_frame
    return state
