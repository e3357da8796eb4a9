"""The version of everything that is stored: datasets, checkpoints, exports, baselines and calibrations."""

from typing import Any

from fastvideo_core.errors import RequestError

FORMAT_VERSION = 2
RECIPE_KEY = "fvflow"  # in a parquet file's metadata, where its recipe and format version are


def check_format_version(stored: Any, what: str) -> None:
    """`stored` is parsed JSON. Call this before reading anything else of it, which a later version may have changed."""
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise RequestError(
            f"{what} has format version {version}, and this fvflow knows up to {FORMAT_VERSION}. "
            "Upgrade fastvideo-flows."
        )
