from fastvideo_core.families.wan.configs import defaults as defaults_of  # moved
from fastvideo_core.models.defaults import FORMAT_1, Defaults

__all__ = ["FORMAT_1", "Defaults", "defaults_of"]
