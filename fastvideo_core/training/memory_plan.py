"""The earlier path of these names."""

from fastvideo_core.training.memory.planner import Hardware as Hardware
from fastvideo_core.training.memory.planner import Planner as Planner
