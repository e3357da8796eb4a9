"""The classes that actors hold, by name: importing them would load torch."""

BUILDER = "fastvideo_core.preprocess.worker.builder.ShardBuilder"
TRAJECTORY_DECODER = "fastvideo_core.preprocess.worker.trajectory_videos.TrajectoryDecoder"
GENERATOR = "fastvideo_core.evaluation.generator.Generator"
INSPECTOR = "fastvideo_core.regression.inspector.Inspector"
