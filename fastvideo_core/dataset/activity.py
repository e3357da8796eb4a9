"""What a run is doing now, and what it has cost."""

from typing import Self

from pydantic import BaseModel

from fastvideo_core.process.meter import Meter


class Cost(BaseModel, frozen=True):
    """Hours of workers or ranks, and the hours of GPUs among them."""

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


class Activity(BaseModel, frozen=True):
    """The step that a run is at. It is stored with the run's lease, and so is a few seconds old at most."""

    step: str
    done: int = 0
    total: int | None = None
    per_second: float | None = None
    seconds_left: float | None = None
    costs: Costs | None = None

    @classmethod
    def of(cls, meter: Meter, costs: Costs | None = None) -> Self:
        now = meter.reading()
        counts = {"done": now.done, "total": now.total, "per_second": now.per_second}
        return cls(step=meter.label, **counts, seconds_left=now.seconds_left, costs=costs)
