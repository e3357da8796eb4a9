"""The record of the latest attempt at a run: where it began, on what, and for how long it has held its ranks."""

from contextlib import suppress

from pydantic import BaseModel, ValidationError

from fastvideo_core.dataset.activity import Cost, Costs
from fastvideo_core.training.run_folder import ATTEMPT, SUMMARY, RunFolder


class Attempt(BaseModel):
    """Release 0.1 recorded no attempt, and 0.2 no times."""

    first_step: int = 0
    ranks: int = 1
    on_gpus: bool = False
    started_at: float | None = None  # in seconds since 1970
    seconds: float = 0  # up to its last checkpoint or its end, with loading, validation and saving
    earlier: Cost | None = None  # of all attempts before it

    @classmethod
    def read(cls, folder: RunFolder) -> "Attempt":
        with suppress(ValidationError):
            return cls.model_validate(folder.read_json(ATTEMPT) or folder.read_json(SUMMARY) or {})
        return cls()

    def costs(self, steps: list[float], step_seconds: list[float]) -> Costs:
        """Return the run's costs, given the time of each logged step. Those count where an attempt was killed."""
        before = sum(took for step, took in zip(steps, step_seconds, strict=True) if step <= self.first_step)
        own = max(self.seconds, sum(step_seconds) - before)
        saved = Cost.of(before * self.ranks, self.on_gpus)
        spent = Cost.of(own * self.ranks, self.on_gpus)
        return Costs(spent=spent, saved=saved, spent_in_all=(self.earlier or saved) + spent)
