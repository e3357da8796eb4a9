"""The package's version."""

import hashlib
from functools import cache
from pathlib import Path

__version__ = "0.3.0"


@cache
def package_version() -> str:
    """Return the version with a digest of the source, since two commits of one version can compute different rows."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:8]}"
