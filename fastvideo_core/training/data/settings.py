"""The settings that say which samples a run trains on."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt

from fastvideo_core.config.settings import Settings, as_text
from fastvideo_core.files.locations import absolute, is_local, trim_location

_BEFORE_ABSOLUTE = re.compile(r",(?=/|\w+://)")


def datasets_in(data_path: str) -> list[tuple[str, int]]:
    """Parse `a:2,b` into locations and repeat counts. A comma within an absolute path or an existing one is its own."""
    if os.path.exists(data_path := trim_location(data_path)):
        return [(absolute(data_path), 1)]
    is_absolute = os.path.isabs(data_path) or not is_local(data_path)
    found = []
    for part in re.sub(r"(:\d+),", "\\1\0", data_path).split("\0"):
        for item in _BEFORE_ABSOLUTE.split(part) if is_absolute else part.split(","):
            counted = re.fullmatch(r"(.+):(-?[\d.]+)", item.strip())
            location, count = counted.groups() if counted else (item.strip(), "1")
            if not count.isdigit() or not int(count):
                raise ValueError(f"the repeat count of {location} is {count}; it must be a whole number of at least 1")
            found.append((absolute(location), int(count)))
    return found


def _absolute_data_path(given: Any) -> str:
    text = ",".join(map(str, given)) if isinstance(given, list | tuple) else as_text(given)
    return ",".join(location if count == 1 else f"{location}:{count}" for location, count in datasets_in(text))


DataPath = Annotated[str, BeforeValidator(_absolute_data_path)]


class SampleSettings(Settings):
    heading = "Samples"

    num_latent_t: PositiveInt | None = None
    """Train on only the first so many latent frames of each sample."""
    loader: Literal["map", "streaming"] = "map"
    """map shuffles all rows. streaming shuffles files and reads each in order, which suits large row groups and S3."""
    pack_tokens: PositiveInt | None = None
    """Fill each forward pass with samples of any size, up to this many tokens, instead of --train-batch-size."""
    held_out_samples: NonNegativeInt = 0
    """Leave this many samples out of training, as whole source videos never trained on, and report their loss."""
