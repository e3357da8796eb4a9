import os
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from fastvideo_core.config.settings import CommaSeparated, Location, Settings, as_text
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import absolute
from fastvideo_core.models.variants import checked_wishes

TINY_MODELS = {"tiny": "t2v", "tiny-i2v": "i2v"}
HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)(@(?P<revision>[\w./-]+))?")

Precision = Literal["auto", "fp32", "tf32", "bf16", "fp16"]
PlainPrecision = Literal["auto", "fp32", "bf16", "fp16"]  # only the VAE is made of convolutions, which tf32 is for
Convolutions = Literal["auto", "stock", "winograd"]


def _model_location(name: str) -> str:
    """A name that could be a relative path is a Hub id only if its first part is not a folder here."""
    match = HUB_ID.fullmatch(name)
    by_name = name in TINY_MODELS or (match and not os.path.isdir(match["owner"]))
    return name if by_name and not os.path.isfile(os.path.join(name, "model_index.json")) else absolute(name)


ModelPath = Annotated[str, BeforeValidator(as_text), AfterValidator(_model_location)]
Wishes = Annotated[tuple[str, ...], CommaSeparated, AfterValidator(checked_wishes)]


class ModelSettings(Settings):
    model_path: ModelPath
    """A Wan model in diffusers format: a Hub id (with @revision if wanted), folder, URL or archive; or `tiny`."""
    cache_dir: Location | None = None
    """Where downloads and known facts are kept. Default: $FVFLOW_CACHE_DIR, or else ~/.cache/fvflow and $HF_HOME."""
    seed: int = 42
    """All randomness derives from this."""
    variants: Wishes = ()
    """stock, race, or pins such as attention=flash. Default: the winners of a race here, if the job repays one."""

    @property
    def cache(self) -> Cache:
        return Cache(self.cache_dir)


def resolve_precision(precision: Precision, *, on_cuda: bool, is_vae: bool = False) -> Precision:
    if precision != "auto":
        return precision
    return "fp32" if not on_cuda else "tf32" if is_vae else "bf16"
