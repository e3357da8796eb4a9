"""The earlier path of these names."""

from fastvideo_core.training.network.sharding import arrange_blocks as arrange_blocks
from fastvideo_core.training.network.sharding import autocast as autocast
from fastvideo_core.training.network.sharding import build as build
from fastvideo_core.training.network.sharding import load as load
from fastvideo_core.training.network.sharding import named_weights as named_weights
