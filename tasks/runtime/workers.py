"""The classes that actors hold. They are named rather than imported, which would load torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from fastvideo_core.evaluation.generator import VideoGenerator
    from fastvideo_core.preprocess.worker.builder import ShardBuilder
    from fastvideo_core.preprocess.worker.trajectory_videos import TrajectoryDecoder
    from fastvideo_core.regression.inspector import Inspector

Worker = TypeVar("Worker")


class WorkerClass(str, Generic[Worker]):
    """A class's dotted name, which gives its type to a pool's calls."""


BUILDER: WorkerClass[ShardBuilder] = WorkerClass("fastvideo_core.preprocess.worker.builder.ShardBuilder")
TRAJECTORY_DECODER: WorkerClass[TrajectoryDecoder] = WorkerClass(
    "fastvideo_core.preprocess.worker.trajectory_videos.TrajectoryDecoder"
)
GENERATOR: WorkerClass[VideoGenerator] = WorkerClass("fastvideo_core.evaluation.generator.VideoGenerator")
INSPECTOR: WorkerClass[Inspector] = WorkerClass("fastvideo_core.regression.inspector.Inspector")
