"""The noise levels (sigmas) that sampling passes through: in a teacher's rollout, for a student, and for one video."""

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
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.lora.experts import Expert
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.settings import (
    FASTVIDEO_SOLVER,
    ROLLOUT_SHIFT,
    STUDENT_TIMESTEPS,
    RolloutSettings,
    Solver,
    SolverSteps,
)

log = logging.getLogger(__name__)

_LABEL_TOLERANCE = 1.0  # for matching a stored timestep, since some tools truncate timesteps to integers
_BELOW_BOUNDARY = 1e-6  # the boundary itself belongs to the first expert, so the second one starts this far below it


@dataclass(frozen=True)
class Schedule:
    """The noise levels that a rollout passes through, and how it steps between them."""

    sigmas: tuple[float, ...]  # of every state, from the noise at 1 to the clean sample at 0
    kept: tuple[int, ...]  # the indices of the states that are stored
    solver: Solver = "euler"
    restart: int | None = None  # the state at which the solver forgets its history, as the second expert takes over

    @classmethod
    def from_settings(
        cls,
        settings: RolloutSettings,
        default_shift: float = ROLLOUT_SHIFT,
        boundary: float | None = None,
        solver_steps: SolverSteps | None = None,
    ) -> "Schedule":
        """`boundary` is the sigma between two experts. `solver_steps` replaces those of the settings."""
        solver, steps = solver_steps or settings.solver_steps
        shift = settings.flow_shift or default_shift
        fractions = {Fraction(timestep / 1000).limit_denominator(10_000) for timestep in settings.student_timesteps}
        student_levels = sorted(fractions, reverse=True)
        student_sigmas = _shifted(student_levels, shift)
        restart = None
        if solver == "adams":
            handover = [boundary - _BELOW_BOUNDARY] if boundary and _BELOW_BOUNDARY < boundary <= 1 else []
            sigmas = _even_sigmas(steps, [*student_sigmas, *handover], shift)
            restart = sigmas.index(handover[0]) if handover else None
        elif solver == "multistep":
            sigmas = _shifted(_fitted_levels(steps, student_levels, shift), shift)
        elif settings.has_automatic_solver and (solver, steps) == FASTVIDEO_SOLVER:
            # These are FastVideo's levels if those include the student's, and otherwise as nearly even as can be.
            sigmas = _shifted(_fitted_levels(steps, student_levels, shift=1), shift)
        else:
            sigmas = _shifted(_even_levels(steps, student_levels), shift)
        kept = range(steps + 1) if settings.keep_states == "all" else (*map(sigmas.index, student_sigmas), steps)
        return cls(tuple(sigmas), tuple(kept), solver, restart)

    @property
    def steps(self) -> int:
        return len(self.sigmas) - 1

    @property
    def timesteps(self) -> list[float]:
        """The timesteps of the stored states."""
        return [1000 * self.sigmas[state] for state in self.kept]


def expert_levels(model: Model, expert: Expert | None, shift: float) -> tuple[float, float]:
    """Return the lowest and the highest noise level, before the shift, at which an expert works. None works at all."""
    boundary = model.family.boundary(model) if expert else None
    if not boundary:
        return 0.0, 1.0
    unshifted = apply_shift(boundary, 1 / shift)
    return (unshifted, 1.0) if expert == "high" else (0.0, unshifted)


def _shifted(levels: Sequence[Fraction], shift: float) -> list[float]:
    return [apply_shift(float(level), shift) for level in levels]


def _even_levels(steps: int, student_levels: Sequence[Fraction]) -> list[Fraction]:
    """Space the levels evenly, as FastVideo does. Refuse a number of steps that misses one of the student's levels."""
    if missed := [level for level in student_levels if (level * steps).denominator != 1]:
        unit = math.lcm(*(level.denominator for level in student_levels))
        valid_counts = " or ".join(str(count) for count in (steps // unit * unit, (steps // unit + 1) * unit) if count)
        timesteps = ", ".join(f"{float(1000 * level):g}" for level in missed)
        raise RequestError(
            f"A rollout of {steps} steps misses the student's timesteps {timesteps}. "
            f"Use --num-inference-steps {valid_counts}."
        )
    return [1 - Fraction(step, steps) for step in range(steps + 1)]


def _fitted_levels(steps: int, student_levels: Sequence[Fraction], shift: float) -> list[Fraction]:
    """Space the levels evenly, before the shift, within each span between two of the student's levels."""
    spans = list(pairwise(sorted({Fraction(1), *student_levels, Fraction(0)}, reverse=True)))
    lengths = [
        float(high - low) + (apply_shift(float(high), shift) - apply_shift(float(low), shift)) for high, low in spans
    ]
    levels = []
    for (high, low), count in zip(spans, _steps_by_span(steps, lengths), strict=True):
        levels += [high - (high - low) * Fraction(step, count) for step in range(count)]
    return [*levels, Fraction(0)]


def _even_sigmas(steps: int, required: Sequence[float], shift: float) -> list[float]:
    """Space the sigmas evenly, after the shift, within each span between two of the required sigmas."""
    noise = apply_shift(1.0, shift)  # which may be a rounding error away from 1
    spans = list(pairwise(sorted({noise, *required, 0.0}, reverse=True)))
    lengths = [high - low + (apply_shift(high, 1 / shift) - apply_shift(low, 1 / shift)) for high, low in spans]
    sigmas = []
    for (high, low), count in zip(spans, _steps_by_span(steps, lengths), strict=True):
        sigmas += [high - (high - low) * step / count for step in range(count)]
    return [*sigmas, 0.0]


def _steps_by_span(steps: int, lengths: Sequence[float]) -> list[int]:
    """Give each span one step, and each further step to the span whose steps are then the longest.

    A span's length is the sum of its lengths before and after the shift.
    """
    spans = len(lengths)
    if steps < spans:
        raise RequestError(f"The student's timesteps need {spans} steps. Use --num-inference-steps {spans}.")
    counts = [1] * spans
    for _ in range(steps - spans):
        coarsest = max(range(spans), key=lambda span: (lengths[span] / counts[span], span))
        counts[coarsest] += 1
    return counts


@dataclass(frozen=True)
class Student:
    """How a few-step student is sampled."""

    timesteps: tuple[float, ...]  # before the shift, falling
    flow_shift: float
    block_frames: int | None = None  # latent frames in one block of a causal student
    window_frames: int | None = None  # the longest context in a causal student's training; old exports lack it

    @classmethod
    def of(cls, model: Model) -> "Student | None":
        """Return how the model is sampled if it, or one of its LoRAs, is an exported or published student."""
        published = model.family.published_student(model)  # first, since it refuses an unknown pipeline
        own, *of_loras = model.all_metadata()
        stored = next((metadata.student for metadata in (*of_loras, own) if metadata.student), published)
        return cls.from_stored(stored) if stored else None

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Student":
        fields: dict[str, Any] = stored | {"timesteps": tuple(stored["timesteps"])}
        return cls(**fields)

    def passes(self, latent_frames: int) -> float:
        """Count the transformer passes over one video. A causal student adds one for each block that it caches."""
        return len(self.timesteps) + (1 - self.block_frames / latent_frames if self.block_frames else 0)

    def cached_tokens(self, shape: Sequence[int], geometry: Geometry) -> int:
        """Count the tokens of latents [C, t, h, w] whose keys and values a causal student caches at once."""
        frames = min(shape[1], self.window_frames or shape[1]) if self.block_frames else 0
        return geometry.tokens(shape) * frames // shape[1]

    @property
    def sigmas(self) -> list[float]:
        return [apply_shift(timestep / 1000, self.flow_shift) for timestep in self.timesteps]


def student_states(
    timesteps: Sequence[float],
    student_timesteps: Sequence[float] = STUDENT_TIMESTEPS,
    flow_shift: float = ROLLOUT_SHIFT,
) -> list[int]:
    """Return the indices of the student's states, and then of the clean sample, in a row's `trajectory_timesteps`."""
    stored = [float(timestep) for timestep in timesteps]
    states = []
    for target in (*(1000 * apply_shift(timestep / 1000, flow_shift) for timestep in student_timesteps), 0.0):
        distances = [abs(timestep - target) for timestep in stored]
        state = distances.index(min(distances))
        if distances[state] > _LABEL_TOLERANCE:
            is_nearly_pure_noise = target == 1000 and stored[state] >= 990
            if not is_nearly_pure_noise:
                raise RequestError(
                    f"The trajectory has no state at timestep {target:.2f}; the nearest is {stored[state]:.2f}. "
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
    """The solver and the noise levels with which one video is sampled."""

    solver: SamplingSolver
    steps: int
    flow_shift: float | None = None  # None if `sigmas` are given, or if the model's scheduler file decides
    sigmas: tuple[float, ...] = ()  # the user's own levels, or those that the model was distilled for

    def levels(self, model: Model) -> list[float]:
        """Return the noise level before each step. The solver "scheduler" has levels of its own instead."""
        if self.sigmas:
            return list(self.sigmas)
        assert self.flow_shift is not None
        return model.family.noise_levels(model, self.steps, self.flow_shift, self.solver)
