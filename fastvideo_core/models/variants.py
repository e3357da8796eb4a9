"""The hot paths, the names of their variants, and what a race between them found. It needs no torch."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, BaseModel

from fastvideo_core.config.settings import CommaSeparated

STOCK = "stock"
RACE = "race"
WINOGRAD = "winograd-64"  # what a CPU takes without a race

VARIANTS = {
    "vae": (
        STOCK,
        "channels-last",
        *("streamed-4", "streamed-8", "compiled-4", "compiled-8"),  # by the frames in a chunk
        *("winograd-16", "winograd-32", WINOGRAD, "winograd-128", "winograd-256"),  # by the tiles in a block
    ),
    "attention": (STOCK, "cudnn", "flash", "flash3"),
    "training": (STOCK, "compiled"),
    "sampling": (STOCK, "paired", "compiled", "compiled-paired"),
}


class VariantResult(BaseModel):
    """How one variant did."""

    variant: str
    speed: float | None = None  # against stock
    error: float | None = None  # the relative distance from stock's result
    dropped: str | None = None  # why


class RaceResult(BaseModel):
    """The variants of one path, on one device and at one shape."""

    path: str
    device: str
    shape: list[int]
    rounding: float  # the relative distance of stock's result from a more exact one
    variants: list[VariantResult]
    chosen: str
    seconds: float  # that it took


def _checked_overrides(overrides: Sequence[str]) -> Sequence[str]:
    """Refuse values of --variants that name no path or variant."""
    for override in overrides:
        path, is_pin, variant = override.partition("=")
        if not is_pin and override in (STOCK, RACE):
            continue
        if path not in VARIANTS or not is_pin:
            raise ValueError(f"'{override}' is not stock, race or PATH=VARIANT. The paths are {', '.join(VARIANTS)}")
        if variant not in VARIANTS[path]:
            raise ValueError(f"{path} has no variant '{variant}'. Choose from {', '.join(VARIANTS[path])}")
    return overrides


VariantOverrides = Annotated[tuple[str, ...], CommaSeparated, AfterValidator(_checked_overrides)]
"""The values of --variants: stock, race, or PATH=VARIANT."""


def convolutions_of(vae_variant: str) -> str:
    """Name the kind of convolution that a variant of the VAE uses, as datasets record it."""
    return "winograd" if vae_variant.startswith("winograd") else STOCK
