"""From noise to normalised latents: with the model's own scheduler, or block by block as a causal student."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastvideo_core.models.denoiser import Conditions, Denoiser, DenoiserInput, KVCache
from fastvideo_core.models.model import Model
from fastvideo_core.models.modules import load_scheduler
from fastvideo_core.rollout.schedule import Student
from fastvideo_core.rollout.settings import Guidance

Velocities = Callable[[str, Sequence[DenoiserInput]], list[Tensor]]  # of the named expert, for each branch of guidance


def guided_velocity(
    model: Model, velocities: Velocities, conditions: Conditions, guidance: Guidance, state: Tensor, timestep: float
) -> Tensor:
    """Return the velocity of the expert that works at the timestep, steered away from any negative prompt."""
    expert, timesteps = model.expert_at(timestep / 1000), state.new_full([1], timestep)
    videos = [model.family.condition(model, state, timesteps, branch) for branch in conditions.branches]
    prompted, *negative = velocities(expert, videos)
    scale = guidance.scale if expert == model.transformers[0] else guidance.low_noise_scale
    return negative[0] + scale * (prompted - negative[0]) if negative else prompted


@torch.no_grad()
def sample_with_scheduler(
    model: Model, velocities: Velocities, conditions: Conditions, guidance: Guidance, noise: Tensor, steps: int
) -> Tensor:
    """Sample as the model's own pipeline does, on the device of the noise [C, t, h, w]."""
    scheduler, state, conditions = load_scheduler(model), noise, conditions.to(noise.device)
    scheduler.set_timesteps(steps, device=noise.device)
    for timestep, level in zip(scheduler.timesteps, scheduler.timesteps.tolist(), strict=True):
        velocity = guided_velocity(model, velocities, conditions, guidance, state, level)
        with torch.autocast(noise.device.type, enabled=False):
            state = scheduler.step(velocity[None], timestep, state[None]).prev_sample[0]
    return state


@torch.no_grad()
def sample_causally(
    model: Model, denoiser: Denoiser, conditions: Conditions, student: Student, noise: Tensor, random: torch.Generator
) -> Tensor:
    """Sample as CausVid does: predict the clean block and noise it afresh to the next level; then cache it, clean."""
    past, blocks, conditions = KVCache(), [], conditions.to(noise.device)

    def velocity(state: Tensor, sigma: float, remember: bool = False) -> Tensor:
        video = model.family.condition(model, state, state.new_full([1], 1000 * sigma), conditions, past.frames)
        found: Tensor = denoiser([video], past, remember=remember)[0]
        return found

    for state in noise.split(student.block_frames, dim=1):
        for sigma, following in zip(student.sigmas, [*student.sigmas[1:], 0.0], strict=True):
            state = state - sigma * velocity(state, sigma)
            if following:
                state = torch.lerp(state, torch.randn(state.shape, generator=random).to(state.device), following)
        blocks.append(state)
        if past.frames + state.shape[1] < noise.shape[1]:
            velocity(state, 0, remember=True)
    return torch.cat(blocks, dim=1)
