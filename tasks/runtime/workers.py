"""The classes that actors hold, by name: importing them would load torch."""

BUILDER = "fastvideo_core.building.builder.ShardBuilder"
TRAJECTORY_DECODER = "fastvideo_core.building.trajectory_videos.TrajectoryDecoder"
GENERATOR = "fastvideo_core.evaluation.generator.Generator"
INSPECTOR = "fastvideo_core.regression.inspector.Inspector"
