"""Flow matching in both directions: the one loop from noise to latents, and the loss of a noised video."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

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


def denoising_states(velocity: Callable[[Tensor, float], Tensor], noise: Tensor, scheduler: Any) -> Iterator[Tensor]:
    """Yield the noise, and then the state after each step. `velocity` takes a state and its timestep."""
    state = noise
    yield state
    for timestep, level in zip(scheduler.timesteps, scheduler.timesteps.tolist(), strict=True):
        slope = velocity(state, level)
        with torch.autocast(noise.device.type, enabled=False):
            state = scheduler.step(slope[None], timestep, state[None]).prev_sample[0]
        yield state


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
    conditions = conditions.to(noise.device)
    velocity = partial(guided_velocity, model, velocities, conditions, guidance)
    (clean,) = deque(denoising_states(velocity, noise, scheduler), maxlen=1)
    return conditions.put_in_place(clean)


def noised_with_target(clean: Tensor, noise: Tensor, sigma: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return flow matching's input, (1 - sigma) clean + sigma noise, and its target, noise - clean."""
    return torch.lerp(clean, noise, sigma), noise - clean


def flow_loss(velocity: Tensor, target: Tensor, given_frames: int) -> Tensor:
    """Return the mean squared error of a velocity [C, t, h, w], without the first frames that the model was given."""
    return (velocity - target)[:, given_frames:].square().mean()
