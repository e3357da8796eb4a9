"""Records a teacher's trajectories from noise to a clean sample, which a student learns from.

As in CausVid, a trajectory follows the guided velocity: v_negative + guidance * (v_prompt - v_negative).
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor

from fastvideo_core.models.defaults import Precision
from fastvideo_core.models.denoiser import Conditions
from fastvideo_core.models.devices import without_tf32
from fastvideo_core.models.model import Model
from fastvideo_core.models.racing import Racer
from fastvideo_core.models.velocities import for_one_video, load_velocity_model
from fastvideo_core.sampling.adams import Velocity, adams_steps
from fastvideo_core.sampling.loop import denoising_states, guided_velocity
from fastvideo_core.sampling.schedule import Schedule
from fastvideo_core.sampling.settings import Guidance, Solver
from fastvideo_core.sampling.solvers import Euler, Multistep


def solve(velocity: Velocity, noise: Tensor, schedule: Schedule) -> Tensor:
    """Roll out from noise, and stack the states that the schedule keeps."""
    states = _all_states(velocity, noise, schedule)
    return torch.stack([state.cpu() for index, state in enumerate(states) if index in schedule.kept])


def _all_states(velocity: Velocity, noise: Tensor, schedule: Schedule) -> Iterator[Tensor]:
    """Yield the noise and the state after each step. The solver starts afresh at the schedule's restart."""
    state = noise
    yield state
    for first, last in pairwise(sorted({0, schedule.restart or 0, schedule.steps})):
        start = state
        for state in _take_steps(schedule.solver, velocity, start, schedule.sigmas[first : last + 1]):
            yield state


def _take_steps(solver: Solver, velocity: Velocity, start: Tensor, sigmas: Sequence[float]) -> Iterator[Tensor]:
    """Yield the state at each sigma after the first, which is that of `start`."""
    if solver == "adams":
        return adams_steps(velocity, start, sigmas)
    scheduler: Any = Multistep() if solver == "multistep" else Euler()
    scheduler.levels = list(sigmas)
    scheduler.set_timesteps()
    scheduler.timesteps = 1000 * torch.tensor(sigmas[:-1], dtype=torch.float64)  # not rounded, and one for each step
    return islice(denoising_states(velocity, start, scheduler), 1, None)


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
        noise = noise.to(self._device)
        conditions = for_one_video(self._model, conditions, noise)
        return solve(partial(guided_velocity, self._model, self._velocities, conditions, guidance), noise, schedule)
