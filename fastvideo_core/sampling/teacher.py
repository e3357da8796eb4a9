"""The solvers that follow a teacher's guided velocity."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from fastvideo_core.models.defaults import Precision
from fastvideo_core.models.denoiser import Conditions
from fastvideo_core.models.devices import without_tf32
from fastvideo_core.models.model import Model
from fastvideo_core.models.racing import Racer
from fastvideo_core.sampling.loop import guided_velocity
from fastvideo_core.sampling.schedule import Schedule
from fastvideo_core.sampling.settings import Guidance
from fastvideo_core.sampling.solvers import slope_at_middle

Velocity = Callable[[Tensor, float], Tensor]


def solve(velocity: Velocity, noise: Tensor, schedule: Schedule) -> Tensor:
    """Return the kept states, stacked. State i is the one at sigma i, before step i."""
    state, kept = noise, []
    previous: Tensor | None = None
    for index, (sigma, following) in enumerate(pairwise(schedule.sigmas)):
        if index in schedule.kept:
            kept.append(state.cpu())
        slope = current = velocity(state, sigma)
        if previous is not None:
            slope = slope_at_middle(current, previous, schedule.sigmas[index - 1 : index + 2])
        if schedule.solver == "multistep":
            previous = current
        state = state + (following - sigma) * slope
    return torch.stack([*kept, state.cpu()])


class Teacher:
    """A model whose trajectories a student learns from."""

    def __init__(self, model: Model, precision: Precision, racer: Racer, calls: int = 0, tokens: int = 0) -> None:
        """The job has about so many `calls` of the model ahead of it, each for both branches of guidance.

        Its largest video has so many `tokens`.
        """
        self._model, self._device = model, racer.device
        self._velocities = model.family.velocity_model(model, precision, racer, calls, tokens)

    @torch.inference_mode()
    @without_tf32()
    def roll_out(self, noise: Tensor, conditions: Conditions, schedule: Schedule, guidance: Guidance) -> Tensor:
        """Return the kept states [S, C, t, h, w] in float32, from noise [C, t, h, w]."""
        velocity = partial(guided_velocity, self._model, self._velocities, conditions.to(self._device), guidance)
        return solve(lambda state, sigma: velocity(state, 1000 * sigma), noise.to(self._device), schedule)
