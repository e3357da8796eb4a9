"""The earlier path of these names."""

from fastvideo_core.training.methods.flow_matching.objective import FlowMatching as FlowMatching
from fastvideo_core.training.objective import Example as Example
