"""The flow-matching sampling loop, from noise to latents, and the ODE solvers that it steps with."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from diffusers import DPMSolverMultistepScheduler, UniPCMultistepScheduler
from torch import Tensor

from fastvideo_core.errors import RequestError
from fastvideo_core.models.audio import join_audio, split_audio
from fastvideo_core.models.denoiser import Conditions, Velocities
from fastvideo_core.models.model import Model
from fastvideo_core.models.velocities import for_one_video
from fastvideo_core.sampling.schedule import Stepping
from fastvideo_core.sampling.settings import Guidance
from fastvideo_core.sampling.skipping import denoise_with_skips
from fastvideo_core.sampling.solvers import Euler, FixedLevels, Multistep, solver_step

_FLOW_MATCHING_CONFIG: dict[str, Any] = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}


def guided_velocity(
    model: Model, velocities: Velocities, conditions: Conditions, guidance: Guidance, state: Tensor, timestep: float
) -> Tensor:
    """Return the velocity of the expert that works at the timestep, steered away from any negative prompt."""
    expert = model.expert_at(timestep / 1000)
    timesteps = state.new_full([1], timestep)
    videos = [
        replace(
            model.family.condition(model, state, timesteps, branch), text_cache=branch.text_cache, audio=branch.audio
        )
        for branch in conditions.branches
    ]
    scale = guidance.scale if expert == model.transformers[0] else guidance.low_noise_scale
    return model.family.guided_velocity(model, partial(velocities, expert), videos, scale)


def denoising_states(velocity: Callable[[Tensor, float], Tensor], noise: Tensor, scheduler: Any) -> Iterator[Tensor]:
    """Yield the noise, and then the state after each step. `velocity` takes a state and its timestep."""
    state = noise
    yield state
    for timestep, level in zip(scheduler.timesteps, scheduler.timesteps.tolist(), strict=True):
        state = solver_step(scheduler, velocity(state, level), timestep, state)
        yield state


@torch.no_grad()
def sample_with_scheduler(
    model: Model,
    velocities: Velocities,
    conditions: Conditions,
    guidance: Guidance,
    noise: Tensor,
    stepping: Stepping,
    draft_steps: int | None = None,
) -> Tensor:
    """Denoise `noise` [C, t, h, w] on its own device, and return the video's normalised latents.

    If the conditions have the noise of its audio, both are denoised, and the result is that of `join_audio`.
    With `draft_steps`, the video is a draft that runs the transformer at about that many of the steps.
    """
    appended_tokens = sum(model.geometry.tokens(clean.latents.shape) for clean in conditions.appended)
    scheduler = scheduler_for(model, stepping, noise, appended_tokens)
    conditions = for_one_video(model, conditions, noise)
    start = join_audio(noise, conditions.audio)

    def velocity(state: Tensor, timestep: float) -> Tensor:
        video, audio = split_audio(state, noise.shape)
        current = conditions
        if audio is not None and conditions.audio is not None:
            current = replace(conditions, audio=audio.view_as(conditions.audio))
        return guided_velocity(model, velocities, current, guidance, video, timestep)

    if draft_steps:
        experts = [model.expert_at(timestep / 1000) for timestep in scheduler.timesteps.tolist()]
        clean = denoise_with_skips(velocity, start, scheduler, draft_steps, experts)
    else:
        (clean,) = deque(denoising_states(velocity, start, scheduler), maxlen=1)  # keeps only the last state
    video, audio = split_audio(clean, noise.shape)
    return join_audio(conditions.put_in_place(video), audio)


def scheduler_for(model: Model, stepping: Stepping, noise: Tensor, appended_tokens: int = 0) -> Any:
    """Build the solver as a diffusers scheduler, ready for its first step from this noise [C, t, h, w]."""
    if stepping.solver == "scheduler":
        tokens = model.geometry.tokens(noise.shape) + appended_tokens  # diffusers' shift counts keyframes and controls
        scheduler = model.family.scheduler(model, stepping.steps, tokens, noise.device, stepping.flow_shift)
        if not all(high > low for high, low in pairwise(scheduler.sigmas.tolist())):
            raise RequestError(
                f"The scheduler of {model.name} gives noise levels that do not fall, for a video of this size. Give "
                "--solver euler, or a --flow-shift."
            )
        return scheduler
    kind: Any = {"unipc": _UniPC, "dpm++": _DpmPlusPlus, "multistep": Multistep, "euler": Euler}[stepping.solver]
    scheduler = kind(**_FLOW_MATCHING_CONFIG) if kind in (_UniPC, _DpmPlusPlus) else kind()
    scheduler.levels = stepping.levels(model)
    scheduler.set_timesteps(device=noise.device)
    return scheduler


class _UniPC(FixedLevels, UniPCMultistepScheduler):  # type: ignore[misc]
    highest_sigma = 1 - 1e-6  # UniPC takes the logarithm of 1 - sigma
    has_whole_timesteps = True


class _DpmPlusPlus(FixedLevels, DPMSolverMultistepScheduler):  # type: ignore[misc]
    has_whole_timesteps = True
