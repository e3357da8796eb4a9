"""The results of a training run and of a dry run, as they are stored, returned and printed."""

from collections.abc import Iterator
from typing import Any

from pydantic import SerializerFunctionWrapHandler, model_serializer

from fastvideo_core.models.variants import RaceResult
from fastvideo_core.summary import Block, Summary, format_bytes, format_count
from fastvideo_core.training.memory.planner import DescribedPlan, ExplainedPlan
from fastvideo_core.training.saving.disk import DiskUsage


class _Summary(Summary):
    @model_serializer(mode="wrap")
    def _without_absent_fields(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if name in self.model_fields_set}


class TrainSummary(_Summary):
    """A finished run, as its summary.json has it."""

    steps: int
    resumed_from: int
    train_loss: float | None  # of the last step
    avg_step_time: float | None
    held_out_loss: float | None
    samples: int  # in an epoch
    ranks: int
    plan: DescribedPlan | None = None  # release 0.1 stored no plan, variants or races
    variants: dict[str, str] = {}
    races: list[RaceResult] = []
    backward_share: float | None = None  # of the rows of attention, for the longest sequences. None if all were exact
    added_variance: float | None = None  # by that share, relative to the exact gradient's mean square
    export: str
    metrics: str
    experts: dict[str, dict[str, Any]] = {}  # by expert, if both were trained. The rest describes the low-noise run

    def describe(self) -> Iterator[Block]:
        if self.resumed_from:
            yield f"Resumed from step {self.resumed_from:,}."
        if self.train_loss is not None:
            speed = f" at {self.avg_step_time:.2f} s each" if self.avg_step_time else ""
            verb = "Trained" if self.resumed_from < self.steps else "Already trained"
            yield f"{verb} to step {self.steps:,}{speed}; last loss {self.train_loss:.4f}."
        if self.backward_share and self.backward_share < 1:
            yield (
                f"Attention's backward pass visited 1 row in {1 / self.backward_share:.0f}, which added "
                f"{self.added_variance:.0%} to the gradient's variance."
            )
        yield f"Both experts: {self.export}" if self.experts else f"Model: {self.export}"


class Forecast(_Summary):
    """What a run would train on, and the memory and disk that it would need."""

    samples: int  # in an epoch
    steps: int
    held_out: int
    dropped: int  # rows that are neither trained on nor held out
    global_batch: int | None = None  # samples in a step, unless they are packed
    fill: float | None = None  # how full the packs are, from 0 to 1. None without a dataset
    packs: int | None = None  # in a step
    ranks: int
    longest_tokens: int
    fits: bool | None  # None if the GPU's size is unknown
    plan: ExplainedPlan
    memory_bytes: int  # on each GPU
    memory: dict[str, int]  # memory_bytes by use
    gpu_bytes: int | None
    host_bytes: int  # on each node
    mapped_bytes: int = 0  # of the streamed blocks' files. The host keeps as much of them in memory as it has room for
    reread_bytes: int = 0  # the part of mapped_bytes that it has no room for, and reads from disk for each pass
    would_fit: list[str]  # changes to the command, each of which is enough
    disk_bytes: int
    disk: DiskUsage
    disk_free_bytes: int | None

    def describe(self) -> Iterator[Block]:
        yield f"{format_count(self.samples, 'sample')} in an epoch, of up to {self.longest_tokens:,} tokens."
        yield from self.describe_needs()

    def describe_needs(self) -> Iterator[Block]:
        """Describe the steps, the memory and the storage."""
        step = format_count(self.packs, "pack") if self.packs else format_count(self.global_batch or 0, "sample")
        if self.fill:
            step += f", {self.fill:.1%} full"
        yield f"{format_count(self.steps, 'step')}, each of {step}, on {format_count(self.ranks, 'rank')}."
        yield f"Memory plan: {self.plan.description}. {self.plan.reason}"
        if self.fits is False:
            yield f"It does not fit. What would: {'; or '.join(self.would_fit)}."
        parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in self.memory.items() if size)
        subject = "Memory on each GPU:" if self.gpu_bytes else "No GPU was found. On one, a rank would take"
        yield f"{subject} about {format_bytes(self.memory_bytes)} ({parts})."
        mapped = (
            f", and {format_bytes(self.mapped_bytes)} of mapped files as far as there is room"
            if self.mapped_bytes
            else ""
        )
        yield f"Host memory on each node: about {format_bytes(self.host_bytes)}{mapped}."
        disk = self.disk
        files = f"{format_count(disk.checkpoints, 'checkpoint')} of {format_bytes(disk.checkpoint)}"
        files += f" and {format_count(disk.exports, 'export')} of {format_bytes(disk.export)}"
        if disk.snapshots:
            files += f", and {format_count(disk.snapshots, 'snapshot')} of {format_bytes(disk.snapshot)}"
        free = "" if self.disk_free_bytes is None else f" The disk has {format_bytes(self.disk_free_bytes)} free."
        yield f"Storage: up to {format_bytes(self.disk_bytes)}, for {files}.{free}"
