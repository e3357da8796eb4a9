"""The settings that every command with a model shares."""

import os
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from fastvideo_core.config.settings import Location, Settings, as_text
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import absolute, trim_location
from fastvideo_core.models.exports import INDEX
from fastvideo_core.models.families import TINY_MODELS
from fastvideo_core.models.repositories import HUB_ID
from fastvideo_core.models.variants import VariantOverrides


def _model_location(name: str) -> str:
    """Make a path absolute. A name such as owner/name is a Hub id only if its first part is not a local folder."""
    name = trim_location(name)
    match = HUB_ID.fullmatch(name)
    by_name = name in TINY_MODELS or (match and not os.path.isdir(match["owner"]))
    return name if by_name and not os.path.isfile(os.path.join(name, INDEX)) else absolute(name)


ModelPath = Annotated[str, BeforeValidator(as_text), AfterValidator(_model_location)]


class ModelSettings(Settings):
    """Which model a command uses, where it is cached, and how it is run."""

    heading = "Model"

    model_path: ModelPath
    """A model in diffusers format: a Hub id (with @revision if wanted), folder, URL or archive; or `tiny`."""
    cache_dir: Location | None = None
    """Where downloads and file metadata are kept. Default: $FVFLOW_CACHE_DIR, or ~/.cache/fvflow and $HF_HOME."""
    seed: int = 42
    """Seed from which all random numbers derive."""
    variants: VariantOverrides = ()
    """Kernels to use: stock, race (benchmark all), or choices such as attention=flash. Default: race if it pays off."""

    @property
    def cache(self) -> Cache:
        return Cache(self.cache_dir)
