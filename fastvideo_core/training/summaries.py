"""What a run and a dry run report."""

from typing import Any

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from fastvideo_core.models.variants import Race
from fastvideo_core.training.memory.estimate import DescribedPlan, ExplainedPlan
from fastvideo_core.training.saving.disk import Disk


class _Summary(BaseModel, frozen=True):
    @model_serializer(mode="wrap")
    def _without_absent_fields(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if name in self.model_fields_set}


class TrainSummary(_Summary, frozen=True):
    """A finished run, as its summary.json has it."""

    steps: int
    resumed_from: int
    train_loss: float | None  # of the last step
    avg_step_time: float | None
    held_out_loss: float | None
    samples: int  # in an epoch
    ranks: int
    plan: DescribedPlan | None = None  # the first release recorded neither this nor the next two
    variants: dict[str, str] = {}
    races: list[Race] = []
    export: str
    metrics: str
    experts: dict[str, dict[str, Any]] = {}  # after a pair of runs, each one's summary. The rest is the second's


class Forecast(_Summary, frozen=True):
    """What a run would train on, and the memory and disk that it would need."""

    samples: int  # in an epoch
    steps: int
    held_out: int
    dropped: int
    global_batch: int | None = None  # without packs
    fill: float | None = None  # of the packs, if there is a dataset
    packs: int | None = None  # in a step
    ranks: int
    longest_tokens: int
    fits: bool | None  # None if no card is known
    plan: ExplainedPlan
    memory_bytes: int  # on each GPU
    memory: dict[str, int]  # its parts
    gpu_bytes: int | None
    host_bytes: int  # on each node
    would_fit: list[str]  # changes to the command, each of which is enough
    disk_bytes: int
    disk: Disk
    disk_free_bytes: int | None
