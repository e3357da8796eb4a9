"""The earlier path of these names."""

from fastvideo_core.training.network.variants import choose_variants as choose_variants
from fastvideo_core.training.network.variants import first_block as first_block
