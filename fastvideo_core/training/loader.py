"""The earlier path of these names."""

from fastvideo_core.training.data.loader import Batch as Batch
from fastvideo_core.training.data.loader import Loader as Loader
