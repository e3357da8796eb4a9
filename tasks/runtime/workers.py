"""The classes that actors hold. They are named rather than imported, which would load torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, TypeVar

from fastvideo_core.process.actor import WorkerActor

if TYPE_CHECKING:
    from fastvideo_core.curation.worker import Annotator
    from fastvideo_core.dataset.shard_checker import ShardChecker
    from fastvideo_core.evaluation.comparison.worker import Comparer
    from fastvideo_core.evaluation.generation.worker import VideoMaker
    from fastvideo_core.evaluation.generator import VideoGenerator
    from fastvideo_core.evaluation.judging.worker import Measurer
    from fastvideo_core.evaluation.nightly.inspector import Inspector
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
GENERATOR: WorkerClass[VideoGenerator] = WorkerClass("fastvideo_core.evaluation.generator.VideoGenerator")
VIDEO_MAKER: WorkerClass[VideoMaker] = WorkerClass("fastvideo_core.evaluation.generation.worker.VideoMaker")
COMPARER: WorkerClass[Comparer] = WorkerClass("fastvideo_core.evaluation.comparison.worker.Comparer")
MEASURER: WorkerClass[Measurer] = WorkerClass("fastvideo_core.evaluation.judging.worker.Measurer")
SHARD_CHECKER: WorkerClass[ShardChecker] = WorkerClass("fastvideo_core.dataset.shard_checker.ShardChecker")
ANNOTATOR: WorkerClass[Annotator] = WorkerClass("fastvideo_core.curation.worker.Annotator")
INSPECTOR: WorkerClass[Inspector] = WorkerClass("fastvideo_core.evaluation.nightly.inspector.Inspector")
