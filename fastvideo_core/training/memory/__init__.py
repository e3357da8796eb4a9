"""How much memory a rank needs, and the plan that makes it fit."""

from fastvideo_core.training.memory.estimate import MemoryPlan as MemoryPlan
from fastvideo_core.training.memory.estimate import Workload as Workload
