"""Describes a run's current step and its cost in worker-hours, as `fvflow status` reports them."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Literal, Self

from pydantic import BaseModel

from fastvideo_core.process.meter import Meter, format_rate
from fastvideo_core.summary import Summary, format_hours


class Cost(BaseModel, frozen=True):
    """Hours used by workers or training ranks, and the GPU-hours among them."""

    worker_hours: float = 0
    gpu_hours: float = 0

    @classmethod
    def of(cls, worker_seconds: float, gpus_per_worker: float) -> Self:
        return cls(worker_hours=worker_seconds / 3600, gpu_hours=worker_seconds * gpus_per_worker / 3600)

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(worker_hours=self.worker_hours + other.worker_hours, gpu_hours=self.gpu_hours + other.gpu_hours)


class Costs(BaseModel, frozen=True):
    """What the current or last run has spent, what it has saved by reusing earlier work, and what all runs spent."""

    spent: Cost = Cost()
    saved: Cost = Cost()
    spent_in_all: Cost = Cost()

    def describe_costs(self, *, is_running: bool) -> Iterator[str]:
        on_gpus = bool(self.spent_in_all.gpu_hours)
        costs = (self.spent, self.saved, self.spent_in_all)
        spent, saved, total = (format_hours(cost.gpu_hours if on_gpus else cost.worker_hours) for cost in costs)
        if on_gpus or self.spent_in_all.worker_hours:
            unit = "GPU-hours" if on_gpus else "Worker-hours on CPUs"
            run = "this run" if is_running else "the last run"
            yield f"{unit}: {spent} spent by {run}, {saved} saved by reuse, {total} spent in all."


class Activity(BaseModel, frozen=True):
    """A run's current step and progress. It is stored each time the run's lease is renewed, every few seconds."""

    step: str
    done: int = 0
    total: int | None = None
    per_second: float | None = None
    seconds_left: float | None = None
    costs: Costs | None = None

    @classmethod
    def of(cls, meter: Meter, costs: Costs | None = None) -> Self:
        reading = meter.reading()
        counts = {"done": reading.done, "total": reading.total, "per_second": reading.per_second}
        return cls(step=meter.label, **counts, seconds_left=reading.seconds_left, costs=costs)

    def __str__(self) -> str:
        parts = [f"{self.step} {self.done:,}/{self.total:,}" if self.total else self.step]
        if self.per_second:
            parts.append(format_rate(self.per_second))
        if self.seconds_left:
            parts.append(f"{timedelta(seconds=round(self.seconds_left))} left")
        return ", ".join(parts)


class FolderStatus(Summary):
    """The fields that `fvflow status` reports for every kind of folder: a curation, a dataset or a training run."""

    output_dir: str
    state: Literal["running", "complete", "incomplete"]
    activity: Activity | None

    def describe_activity(self) -> Iterator[str]:
        """Describe the current step of a running run, and the cost of that run or else of the last one."""
        if self.activity:
            yield f"Now: {self.activity}."
        if isinstance(self, Costs):
            yield from self.describe_costs(is_running=self.activity is not None)
