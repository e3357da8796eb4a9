"""What a calibration found, and how long it says that a run would take."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.format_version import FORMAT_VERSION, check_format_version
from fastvideo_core.preprocess.parts.recipe import Recipe
from fastvideo_core.sampling.settings import Solver
from fastvideo_core.summary import Block, DataTable, Summary, format_count


class SolverTrial(BaseModel):
    """How one solver did with one number of steps."""

    solver: Solver
    steps: int
    model_calls: int
    error: float  # of the clean sample, relative to the reference's norm; the mean over the samples
    worst_error: float
    seconds: float  # for one rollout


class Calibration(Summary):
    """The times and errors that `fvflow calibrate` measured on one device."""

    format_version: int = FORMAT_VERSION
    device: str
    measured_on: dict[str, Any]
    samples: int
    seconds: dict[str, float]  # for one sample in each encoder, and for one call of the teacher as `rollout`
    trials: list[SolverTrial]
    recommended: SolverTrial | None

    @classmethod
    def read(cls, location: str) -> "Calibration":
        refusal = RequestError(f"{location} is not a calibration. Write one with `fvflow calibrate --output-file`.")
        if (file := stat(location)) and file.size > limits.MAX_CONFIG_BYTES:
            raise refusal
        try:
            stored = json.loads(Storage(parent(location)).read(name_of(location)))
        except (FileNotFoundError, IsADirectoryError, ValueError, RecursionError):
            raise refusal from None
        check_format_version(stored, location)
        try:
            return cls.model_validate(stored)
        except ValidationError:
            raise refusal from None

    def describe(self) -> Iterator[Block]:
        encoders = ", ".join(f"{name} {seconds:.3g} s" for name, seconds in self.seconds.items() if name != "rollout")
        yield f"On {self.device}, over {format_count(self.samples, 'sample')}, each takes: {encoders}."
        rows = [
            (
                each.solver,
                each.steps,
                each.model_calls,
                f"{each.error:.4f}",
                f"{each.worst_error:.4f}",
                f"{each.seconds:.1f}",
            )
            for each in self.trials
        ]
        yield DataTable.of(("solver", "steps", "calls", "error", "worst", "seconds"), rows)
        if self.recommended:
            flags = f"--solver {self.recommended.solver} --num-inference-steps {self.recommended.steps}"
            yield f"The cheapest that is as exact as these flags: {flags}"

    def hours(self, recipe: Recipe, to_encode: Mapping[str, int]) -> float:
        """Estimate one worker's time in the models."""
        for name, value in conditions_of(recipe).items():
            if self.measured_on.get(name) != value:
                raise RequestError(
                    f"The calibration was measured with the {name} {self.measured_on.get(name)}, and this run has "
                    f"{value}. Run `fvflow calibrate` with this run's flags."
                )
        calls = {"rollout": model_calls(recipe, recipe.settings.rollout_steps)}
        return (
            sum(to_encode.get(name, 0) * calls.get(name, 1) * seconds for name, seconds in self.seconds.items()) / 3600
        )


def conditions_of(recipe: Recipe) -> dict[str, Any]:
    """Return what the times depend on, besides the device."""
    framing = recipe.framing
    return {
        "model": recipe.model.name,
        "rows": recipe.schema.name,
        "size": f"{framing.width}x{framing.height}x{framing.frames}",
    }


def model_calls(recipe: Recipe, steps: int) -> int:
    return steps * (1 if recipe.negative_prompt is None else 2)
