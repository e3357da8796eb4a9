"""The digest of a model's or a LoRA's file on this machine."""

from pathlib import Path

from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import content_digest
from fastvideo_core.files.file import local_file


def local_digest(path: Path, cache: Cache) -> str:
    """Return the file's SHA-256, which is computed once for each version of it."""
    file = local_file(str(path), path.stat())
    key = f"digest:{file.fingerprint}"
    digest: str = cache.recall([key]).get(key) or content_digest(file, cache)
    cache.remember({key: digest})
    return digest
