"""The flow-matching sampling loop, from noise to latents, and the ODE solvers that it steps with.

The same loop records a teacher's trajectories for distillation. The flow-matching loss is here too.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from diffusers import DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor

from fastvideo_core.errors import RequestError
from fastvideo_core.models.defaults import Precision
from fastvideo_core.models.denoiser import Conditions, DenoiserInput
from fastvideo_core.models.devices import without_tf32
from fastvideo_core.models.model import Model
from fastvideo_core.models.racing import Racer
from fastvideo_core.models.velocities import load_velocity_model
from fastvideo_core.sampling.schedule import Schedule, Stepping
from fastvideo_core.sampling.settings import Guidance

# Takes an expert's name and one input for each branch of guidance, and predicts each input's velocity.
Velocities = Callable[[str, Sequence[DenoiserInput]], list[Tensor]]
_FLOW_MATCHING_CONFIG: dict[str, Any] = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}


def guided_velocity(
    model: Model, velocities: Velocities, conditions: Conditions, guidance: Guidance, state: Tensor, timestep: float
) -> Tensor:
    """Return the velocity of the expert that works at the timestep, steered away from any negative prompt."""
    expert = model.expert_at(timestep / 1000)
    timesteps = state.new_full([1], timestep)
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
    model: Model, velocities: Velocities, conditions: Conditions, guidance: Guidance, noise: Tensor, stepping: Stepping
) -> Tensor:
    """Denoise `noise` [C, t, h, w] on its own device, and return the video's normalised latents."""
    scheduler = scheduler_for(model, stepping, noise)
    conditions = conditions.to(noise.device)
    velocity = partial(guided_velocity, model, velocities, conditions, guidance)
    (clean,) = deque(denoising_states(velocity, noise, scheduler), maxlen=1)  # runs every step, keeps the last state
    return conditions.put_in_place(clean)


def noisy_input_and_target(clean: Tensor, noise: Tensor, sigma: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return flow matching's input, (1 - sigma) clean + sigma noise, and its target, noise - clean."""
    return torch.lerp(clean, noise, sigma), noise - clean


def flow_loss(velocity: Tensor, target: Tensor, given_frames: int) -> Tensor:
    """Return the mean squared error of a velocity [C, t, h, w], without the first frames that the model was given."""
    return (velocity - target)[:, given_frames:].square().mean()


def solve(velocity: Callable[[Tensor, float], Tensor], noise: Tensor, schedule: Schedule) -> Tensor:
    """Roll out from noise, and stack the states that the schedule keeps. `velocity` takes a state and its timestep."""
    scheduler: Any = _Multistep() if schedule.solver == "multistep" else _Euler()
    scheduler.levels = list(schedule.sigmas[:-1])
    scheduler.set_timesteps()
    scheduler.timesteps = 1000 * torch.tensor(scheduler.levels, dtype=torch.float64)  # undoes the rounding
    states = denoising_states(velocity, noise, scheduler)
    return torch.stack([state.cpu() for index, state in enumerate(states) if index in schedule.kept])


class Teacher:
    """A model whose trajectories a student learns from."""

    def __init__(self, model: Model, precision: Precision, racer: Racer, calls: int = 0, tokens: int = 0) -> None:
        """`calls` is the expected number of steps and `tokens` the largest video's. They guide how the model loads."""
        self._model = model
        self._device = racer.device
        self._velocities = load_velocity_model(model, precision, racer, calls, tokens)

    @torch.inference_mode()
    @without_tf32()
    def roll_out(self, noise: Tensor, conditions: Conditions, schedule: Schedule, guidance: Guidance) -> Tensor:
        """Return the kept states [S, C, t, h, w] in float32, from noise [C, t, h, w]."""
        velocity = partial(guided_velocity, self._model, self._velocities, conditions.to(self._device), guidance)
        return solve(velocity, noise.to(self._device), schedule)


def scheduler_for(model: Model, stepping: Stepping, noise: Tensor) -> Any:
    """Build the solver as a diffusers scheduler, ready for its first step from this noise [C, t, h, w]."""
    if stepping.solver == "scheduler":
        tokens = model.geometry.tokens(noise.shape)
        scheduler = model.family.scheduler(model, stepping.steps, tokens, noise.device, stepping.flow_shift)
        if not all(high > low for high, low in pairwise(scheduler.sigmas.tolist())):
            raise RequestError(
                f"The scheduler of {model.name} gives noise levels that do not fall, for a video of this size. Give "
                "--solver euler, or a --flow-shift."
            )
        return scheduler
    kind: Any = {"unipc": _UniPC, "dpm++": _DpmPlusPlus, "multistep": _Multistep, "euler": _Euler}[stepping.solver]
    scheduler = kind(**_FLOW_MATCHING_CONFIG) if kind in (_UniPC, _DpmPlusPlus) else kind()
    scheduler.levels = stepping.levels(model)
    scheduler.set_timesteps(device=noise.device)
    return scheduler


class _FixedLevels:
    """A mixin that makes a diffusers scheduler step through `levels` in place of its own noise levels."""

    levels: list[float]
    highest_sigma = 1.0
    has_whole_timesteps = False

    def set_timesteps(self, num_inference_steps: int | None = None, device: Any = None) -> None:
        scheduler: Any = super()
        scheduler.set_timesteps(len(self.levels), device=device)  # this also resets the solver's history
        scheduler.set_begin_index(0)
        levels = torch.tensor([*self.levels, 0], dtype=torch.float64)
        timesteps = 1000 * levels[:-1]
        self.sigmas = levels.clamp(max=self.highest_sigma).float()
        # Without the rounding, a timestep of 899.9999999 would go to the wrong expert.
        timesteps = timesteps.round(decimals=8)
        self.timesteps = timesteps.to(device, torch.int64 if self.has_whole_timesteps else torch.float32)


class _UniPC(_FixedLevels, UniPCMultistepScheduler):  # type: ignore[misc]
    highest_sigma = 1 - 1e-6  # UniPC takes the logarithm of 1 - sigma
    has_whole_timesteps = True


class _DpmPlusPlus(_FixedLevels, DPMSolverMultistepScheduler):  # type: ignore[misc]
    has_whole_timesteps = True


class _Euler(_FixedLevels, FlowMatchEulerDiscreteScheduler):  # type: ignore[misc]
    """Euler steps between the exact noise levels. diffusers' own scheduler would first round them to float32."""

    def step(self, velocity: Tensor, timestep: Any, state: Tensor) -> Any:
        index = self.step_index or 0
        self._step_index = index + 1
        sigmas = [*self.levels, 0.0]
        state = state + (sigmas[index + 1] - sigmas[index]) * velocity
        return SchedulerOutput(state.to(velocity.dtype))


class _Multistep(_Euler):
    """Extrapolates the velocity to the middle of each step, which is the two-step Adams-Bashforth method."""

    _previous_velocity: Tensor

    def step(self, velocity: Tensor, timestep: Any, state: Tensor) -> Any:
        slope = velocity
        if index := self.step_index:  # the first step has no previous velocity, so it is an Euler step
            previous, current, following = [*self.levels, 0.0][index - 1 : index + 2]
            slope = velocity + (velocity - self._previous_velocity) * ((following - current) / (current - previous) / 2)
        self._previous_velocity = velocity
        return super().step(slope, timestep, state)
