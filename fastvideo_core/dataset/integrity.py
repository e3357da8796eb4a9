"""Finds damaged data files by their size or checksum, and records when `fvflow verify` last checked them."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime

from pydantic import BaseModel

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.manifest import Manifest, Shard
from fastvideo_core.files.backoff import with_backoff
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import sha256_of

MISSING_FILE = "its file is missing"
WRONG_CHECKSUM = "its file does not match its checksum"


def size_damage(storage: Storage, shard: Shard, sizes: Mapping[str, int]) -> str | None:
    """Describe the damage if a shard's file is missing or has the wrong size. `sizes` is from `paths.data_sizes`."""
    if shard.file is None or sizes.get(shard.file) == shard.size:
        return None
    for path in paths.possible_paths(shard.file):  # `sizes` may miss a file that moved while it was listed
        if (size := storage.size(path)) is not None:
            return None if size == shard.size else f"its file has {size:,} bytes, and not {shard.size:,}"
    return MISSING_FILE


def mark_missing_or_resized(storage: Storage, manifest: Manifest) -> Manifest:
    """Return the manifest with every shard marked as damaged whose file is missing or has another size."""
    sizes = paths.data_sizes(storage)

    def check(shard: Shard) -> Shard:
        damage = size_damage(storage, shard, sizes)
        return shard.damaged(damage) if damage else shard

    return manifest.model_copy(update={"shards": concurrently(check, manifest.shards)})


@with_backoff
def size_and_sha256(storage: Storage, file: str) -> tuple[int, str]:
    with paths.open_data(storage, file) as stream:
        sha256 = sha256_of(stream)
        return stream.tell(), sha256


def record_verified(storage: Storage, files: list[str]) -> None:
    record = {"at": datetime.now(UTC).isoformat(timespec="seconds"), "files": files}
    storage.write(paths.VERIFIED, json.dumps(record).encode())


class LastVerification(BaseModel):
    """When `fvflow verify` last ran, and how many of the current shards it did not find intact."""

    verified_at: str | None
    unverified_shards: int

    @property
    def verification_sentence(self) -> str:
        if not self.verified_at:
            return "Its bytes have never been verified. Until they are, only a missing or resized file is noticed."
        sentence = f"Its bytes were last verified at {self.verified_at}."
        if self.unverified_shards:
            sentence += f" {self.unverified_shards:,} of its shards were damaged then, or are newer."
        return sentence


def last_verification(storage: Storage, manifest: Manifest) -> LastVerification:
    try:
        record = json.loads(storage.read(paths.VERIFIED))
        verified_at = datetime.fromisoformat(record["at"]).isoformat()
        unverified = manifest.files.keys() - set(record["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return LastVerification(verified_at=None, unverified_shards=len(manifest.files))
    return LastVerification(verified_at=verified_at, unverified_shards=len(unverified))
