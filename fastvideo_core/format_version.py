"""The version of everything that is stored: datasets, checkpoints, exports, baselines and calibrations."""

from typing import Any

from fastvideo_core.errors import RequestError

FORMAT_VERSION = 3
RECIPE_KEY = "fvflow"  # the key, in a parquet file's metadata, of its build settings and format version


def check_format_version(stored: Any, description: str) -> None:
    """Refuse parsed JSON that a later release wrote. Call this before reading any of its other fields."""
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise RequestError(
            f"{description} has format version {version}, and this fvflow knows up to {FORMAT_VERSION}. "
            "Upgrade fastvideo-flows."
        )
