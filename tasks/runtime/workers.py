"""The classes that actors hold. They are named rather than imported, which would load torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, TypeVar

from fastvideo_core.process.actor import WorkerActor

if TYPE_CHECKING:
    from fastvideo_core.curation.worker import Annotator
    from fastvideo_core.dataset.shard_checker import ShardChecker
    from fastvideo_core.preprocess.worker.builder import ShardBuilder
    from fastvideo_core.preprocess.worker.previews import TrajectoryDecoder

Worker = TypeVar("Worker")

BESIDE_CALLS = "progress"  # an actor's second thread


def actor_class() -> Any:
    import ray

    options: dict[str, Any] = {"concurrency_groups": {BESIDE_CALLS: 1}}
    return ray.remote(**options)(WorkerActor)


class WorkerClass(str, Generic[Worker]):
    """A class's dotted name, which gives its type to a pool's calls."""


BUILDER: WorkerClass[ShardBuilder] = WorkerClass("fastvideo_core.preprocess.worker.builder.ShardBuilder")
TRAJECTORY_DECODER: WorkerClass[TrajectoryDecoder] = WorkerClass(
    "fastvideo_core.preprocess.worker.previews.TrajectoryDecoder"
)
SHARD_CHECKER: WorkerClass[ShardChecker] = WorkerClass("fastvideo_core.dataset.shard_checker.ShardChecker")
ANNOTATOR: WorkerClass[Annotator] = WorkerClass("fastvideo_core.curation.worker.Annotator")
