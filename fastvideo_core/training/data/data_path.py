"""Parses --data-path, which lists datasets with their repeat counts, as in a:2,b."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from fastvideo_core.config.settings import as_text
from fastvideo_core.files.locations import absolute, is_local, trim_location

_COMMA_BEFORE_ABSOLUTE_PATH = re.compile(r",(?=/|\w+://)")


def parse_data_path(data_path: str) -> list[tuple[str, int]]:
    """Parse `a:2,b` into locations and repeat counts. Absolute and existing paths may contain commas."""
    data_path = trim_location(data_path)
    if os.path.exists(data_path):
        return [(absolute(data_path), 1)]
    is_absolute = os.path.isabs(data_path) or not is_local(data_path)
    datasets = []
    # A comma after a repeat count always separates two datasets, so split at those commas first.
    for part in re.sub(r"(:\d+),", "\\1\0", data_path).split("\0"):
        for item in _COMMA_BEFORE_ABSOLUTE_PATH.split(part) if is_absolute else part.split(","):
            match = re.fullmatch(r"(.+):(-?[\d.]+)", item.strip())
            location, count = match.groups() if match else (item.strip(), "1")
            if not count.isdigit() or not int(count):
                raise ValueError(f"the repeat count of {location} is {count}; it must be a whole number of at least 1")
            datasets.append((absolute(location), int(count)))
    return datasets


def stored_locations(settings: Mapping[str, Any]) -> list[str]:
    """Return the datasets' locations in a run's stored settings, which may be empty."""
    data_path = settings.get("data_path")
    return [location for location, _ in parse_data_path(data_path)] if data_path else []


def _absolute_data_path(value: Any) -> str:
    if isinstance(value, list | tuple) and value:
        return ",".join(_absolute_data_path(str(item)) for item in value)
    datasets = parse_data_path(as_text(value))
    return ",".join(location if count == 1 else f"{location}:{count}" for location, count in datasets)


DataPath = Annotated[str, BeforeValidator(_absolute_data_path)]
