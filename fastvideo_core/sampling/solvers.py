"""Each solver as one of diffusers' schedulers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from diffusers import DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor

from fastvideo_core.errors import RequestError
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.schedule import Schedule, Stepping

_BELOW_ONE = 1 - 1e-6  # UniPC takes the logarithm of 1 - sigma
_FLOW: dict[str, Any] = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}


def scheduler_for(model: Model, stepping: Stepping, noise: Tensor) -> Any:
    """Return a scheduler that is ready for its first step from this noise [C, t, h, w]."""
    if stepping.solver == "scheduler":
        tokens = model.geometry.tokens(noise.shape)
        scheduler = model.family.scheduler(model, stepping.steps, tokens, noise.device, stepping.flow_shift)
        if not all(high > low for high, low in pairwise(scheduler.sigmas.tolist())):
            raise RequestError(
                f"The scheduler of {model.name} gives noise levels that do not fall, for a video of this size. Give "
                "--solver euler, or a --flow-shift."
            )
        return scheduler
    if stepping.solver == "unipc":
        scheduler = _UniPC(**_FLOW)
    elif stepping.solver == "dpm++":
        scheduler = _DpmPlusPlus(**_FLOW)
    elif stepping.solver == "multistep":
        scheduler = _Multistep()
    else:
        scheduler = _Euler()
    scheduler.levels = stepping.levels(model)
    scheduler.set_timesteps(device=noise.device)
    return scheduler


def rollout_scheduler(schedule: Schedule) -> Any:
    """Return a scheduler for a teacher's rollout, whose timesteps are not rounded."""
    scheduler = _Multistep() if schedule.solver == "multistep" else _Euler()
    scheduler.levels = list(schedule.sigmas[:-1])
    scheduler.set_timesteps()
    scheduler.timesteps = 1000 * torch.tensor(scheduler.levels, dtype=torch.float64)
    return scheduler


class _FixedLevels:
    """Makes a scheduler step through our noise levels, in place of its own."""

    levels: list[float]
    highest_sigma = 1.0
    has_whole_timesteps = False

    def set_timesteps(self, num_inference_steps: int | None = None, device: Any = None) -> None:
        scheduler: Any = super()
        scheduler.set_timesteps(len(self.levels), device=device)  # which forgets any earlier steps
        scheduler.set_begin_index(0)
        levels = torch.tensor([*self.levels, 0], dtype=torch.float64)
        timesteps = 1000 * levels[:-1]
        self.sigmas = levels.clamp(max=self.highest_sigma).float()
        # Without the rounding, a timestep of 899.9999999 would go to the wrong expert.
        timesteps = timesteps.round(decimals=8)
        self.timesteps = timesteps.to(device, torch.int64 if self.has_whole_timesteps else torch.float32)


class _UniPC(_FixedLevels, UniPCMultistepScheduler):  # type: ignore[misc]
    highest_sigma = _BELOW_ONE
    has_whole_timesteps = True


class _DpmPlusPlus(_FixedLevels, DPMSolverMultistepScheduler):  # type: ignore[misc]
    has_whole_timesteps = True


class _Euler(_FixedLevels, FlowMatchEulerDiscreteScheduler):  # type: ignore[misc]
    """Steps by the levels themselves, where diffusers' own would first round them to float32."""

    def step(self, velocity: Tensor, timestep: Any, state: Tensor) -> Any:
        index = self.step_index or 0
        self._step_index = index + 1
        sigmas = [*self.levels, 0.0]
        state = state + (sigmas[index + 1] - sigmas[index]) * self._slope(velocity, sigmas, index)
        state = state.to(velocity.dtype)
        return SchedulerOutput(state)

    def _slope(self, velocity: Tensor, sigmas: Sequence[float], index: int) -> Tensor:
        return velocity


class _Multistep(_Euler):
    """Extrapolates the velocity to the middle of each step, which is the two-step Adams-Bashforth method."""

    _previous_velocity: Tensor

    def _slope(self, velocity: Tensor, sigmas: Sequence[float], index: int) -> Tensor:
        slope = velocity
        if index:
            previous, present, following = sigmas[index - 1 : index + 2]
            slope = velocity + (velocity - self._previous_velocity) * ((following - present) / (present - previous) / 2)
        self._previous_velocity = velocity
        return slope
