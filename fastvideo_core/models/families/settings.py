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
    """Make a path absolute. A name that could be one is a Hub id only if its first part is not a folder here."""
    match = HUB_ID.fullmatch(name := trim_location(name))
    by_name = name in TINY_MODELS or (match and not os.path.isdir(match["owner"]))
    return name if by_name and not os.path.isfile(os.path.join(name, INDEX)) else absolute(name)


ModelPath = Annotated[str, BeforeValidator(as_text), AfterValidator(_model_location)]


class ModelSettings(Settings):
    """Which model a command works with, and what all work with one needs."""

    heading = "Model"

    model_path: ModelPath
    """A model in diffusers format: a Hub id (with @revision if wanted), folder, URL or archive; or `tiny`."""
    cache_dir: Location | None = None
    """Where downloads and file metadata are kept. Default: $FVFLOW_CACHE_DIR, or ~/.cache/fvflow and $HF_HOME."""
    seed: int = 42
    """All randomness derives from this."""
    variants: VariantOverrides = ()
    """stock, race, or pins such as attention=flash. Default: the winners of a race here, if the job repays one."""

    @property
    def cache(self) -> Cache:
        return Cache(self.cache_dir)
