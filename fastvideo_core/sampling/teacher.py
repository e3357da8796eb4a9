"""A teacher's rollouts: the states on its way from noise to a video."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastvideo_core.models.defaults import Precision
from fastvideo_core.models.denoiser import Conditions
from fastvideo_core.models.devices import without_tf32
from fastvideo_core.models.model import Model
from fastvideo_core.models.racing import Racer
from fastvideo_core.models.velocities import load_velocity_model
from fastvideo_core.sampling.loop import denoising_states, guided_velocity
from fastvideo_core.sampling.schedule import Schedule
from fastvideo_core.sampling.settings import Guidance
from fastvideo_core.sampling.solvers import rollout_scheduler


def solve(velocity: Callable[[Tensor, float], Tensor], noise: Tensor, schedule: Schedule) -> Tensor:
    """Return the kept states, stacked. State i is the one at sigma i. `velocity` takes a state and its timestep."""
    states = denoising_states(velocity, noise, rollout_scheduler(schedule))
    return torch.stack([state.cpu() for index, state in enumerate(states) if index in schedule.kept])


class Teacher:
    """A model whose trajectories a student learns from."""

    def __init__(self, model: Model, precision: Precision, racer: Racer, calls: int = 0, tokens: int = 0) -> None:
        """The job has about so many `calls` of the model ahead of it, each for both branches of guidance.

        Its largest video has so many `tokens`.
        """
        self._model, self._device = model, racer.device
        self._velocities = load_velocity_model(model, precision, racer, calls, tokens)

    @torch.inference_mode()
    @without_tf32()
    def roll_out(self, noise: Tensor, conditions: Conditions, schedule: Schedule, guidance: Guidance) -> Tensor:
        """Return the kept states [S, C, t, h, w] in float32, from noise [C, t, h, w]."""
        velocity = partial(guided_velocity, self._model, self._velocities, conditions.to(self._device), guidance)
        return solve(velocity, noise.to(self._device), schedule)
