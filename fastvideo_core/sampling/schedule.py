"""The noise levels of a rollout, and which of its states a student needs."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from itertools import pairwise
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.models.defaults import SamplingSolver, apply_shift
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.settings import ROLLOUT_SHIFT, STUDENT_TIMESTEPS, RolloutSettings, Solver

log = logging.getLogger(__name__)

_LABEL_TOLERANCE = 1.0  # some writers truncate timesteps to integers


@dataclass(frozen=True)
class Schedule:
    """The noise levels that a rollout passes through, and how it steps between them."""

    sigmas: tuple[float, ...]  # of every state, from the noise at 1 to the clean sample at 0
    kept: tuple[int, ...]  # the states that are stored

    solver: Solver = "euler"

    @classmethod
    def from_settings(cls, settings: RolloutSettings, default_shift: float = ROLLOUT_SHIFT) -> "Schedule":
        steps, shift = settings.rollout_steps, settings.flow_shift or default_shift
        marks = sorted({Fraction(each / 1000).limit_denominator(10_000) for each in settings.student_timesteps})[::-1]
        levels = _even_levels(steps, marks) if settings.solver == "euler" else _fitted_levels(steps, marks, shift)
        kept = range(steps + 1) if settings.keep_states == "all" else (*map(levels.index, marks), steps)
        return cls(tuple(apply_shift(float(level), shift) for level in levels), tuple(kept), settings.solver)

    @property
    def timesteps(self) -> list[float]:
        """The timesteps of the stored states."""
        return [1000 * self.sigmas[state] for state in self.kept]


def _even_levels(steps: int, marks: Sequence[Fraction]) -> list[Fraction]:
    """Make FastVideo's grid, which must happen to pass through the student's levels."""
    if missed := [mark for mark in marks if (mark * steps).denominator != 1]:
        unit = math.lcm(*(mark.denominator for mark in marks))
        fitting = " or ".join(str(count) for count in (steps // unit * unit, (steps // unit + 1) * unit) if count)
        timesteps = ", ".join(f"{float(1000 * mark):g}" for mark in missed)
        raise RequestError(
            f"A rollout of {steps} steps misses the student's timesteps {timesteps}. "
            f"Use --num-inference-steps {fitting}."
        )
    return [1 - Fraction(step, steps) for step in range(steps + 1)]


def _fitted_levels(steps: int, marks: Sequence[Fraction], shift: float) -> list[Fraction]:
    """Make even steps between each two of the student's levels.

    Each further step goes where they are longest, in level and sigma together.
    """
    spans = list(pairwise(sorted({Fraction(1), *marks, Fraction(0)}, reverse=True)))
    if steps < len(spans):
        raise RequestError(f"The student's timesteps need {len(spans)} steps. Use --num-inference-steps {len(spans)}.")
    lengths = [
        float(high - low) + (apply_shift(float(high), shift) - apply_shift(float(low), shift)) for high, low in spans
    ]
    counts = [1] * len(spans)
    for _ in range(steps - len(spans)):
        counts[max(range(len(spans)), key=lambda at: (lengths[at] / counts[at], at))] += 1
    inner = (
        high - (high - low) * Fraction(at, count)
        for (high, low), count in zip(spans, counts, strict=True)
        for at in range(count)
    )
    return [*inner, Fraction(0)]


@dataclass(frozen=True)
class Student:
    """How a few-step student is sampled."""

    timesteps: tuple[float, ...]  # before the shift, falling
    flow_shift: float
    block_frames: int | None = None  # if it is causal
    window_frames: int | None = None  # the most that a causal one has seen in training. The first release noted none

    @classmethod
    def of(cls, model: Model) -> "Student | None":
        """Return the student that the model or one of its LoRAs is an export of, or that it is published as, if any."""
        published = model.family.published_student(model)  # first, since it refuses an unknown pipeline
        sources = (*(each.metadata for each in model.loras if each.strength), model.metadata)
        stored = next((each.student for each in sources if each.student), published)
        if not stored:
            return None
        fields: dict[str, Any] = stored | {"timesteps": tuple(stored["timesteps"])}
        return cls(**fields)

    def passes(self, latent_frames: int) -> float:
        """Count the calls for a video, in passes over all its frames. Each block but the last is also cached."""
        return len(self.timesteps) + (1 - self.block_frames / latent_frames if self.block_frames else 0)

    def cached_frames(self, latent_frames: int) -> int:
        """Count the latent frames of a video whose keys and values it keeps at once."""
        return min(latent_frames, self.window_frames or latent_frames) if self.block_frames else 0

    @property
    def sigmas(self) -> list[float]:
        return [apply_shift(timestep / 1000, self.flow_shift) for timestep in self.timesteps]


def student_states(
    timesteps: Sequence[float],
    student_timesteps: Sequence[float] = STUDENT_TIMESTEPS,
    flow_shift: float = ROLLOUT_SHIFT,
) -> list[int]:
    """Find the student's states, and then the clean sample, among a row's `trajectory_timesteps`."""
    stored = [float(timestep) for timestep in timesteps]
    states = []
    for wanted in (*(1000 * apply_shift(timestep / 1000, flow_shift) for timestep in student_timesteps), 0.0):
        distances = [abs(timestep - wanted) for timestep in stored]
        state = distances.index(min(distances))
        if distances[state] > _LABEL_TOLERANCE:
            if wanted != 1000 or stored[state] < 990:
                raise RequestError(
                    f"The trajectory has no state at timestep {wanted:.2f}; the nearest is {stored[state]:.2f}. "
                    "Use the student timesteps and the shift that it was rolled out for."
                )
            _notice_lost_noise(round(stored[state], 2))
        states.append(state)
    return states


@cache
def _notice_lost_noise(timestep: float) -> None:
    log.warning("These trajectories lack their starting noise; the state at timestep %s stands in for it.", timestep)


@dataclass(frozen=True)
class Stepping:
    """How one video is sampled, apart from its guidance."""

    solver: SamplingSolver
    steps: int
    flow_shift: float | None = None  # None beside `sigmas`, and where the model's scheduler file decides
    sigmas: tuple[float, ...] = ()  # the user's own levels

    def levels(self, model: Model) -> list[float]:
        """Return the noise level before each step. The solver "scheduler" has levels of its own instead."""
        if self.sigmas:
            return list(self.sigmas)
        assert self.flow_shift is not None
        return model.family.noise_levels(model, self.steps, self.flow_shift, self.solver)
