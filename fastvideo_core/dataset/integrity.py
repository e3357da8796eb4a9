"""Tells whether what is stored can still be trusted: data files by size or checksum, a run's result by its listings.

While a run's input listings are unchanged, repeating its request returns its cached result at once. That cache is only
a shortcut: without it, the run does the work and reaches the same result.
"""

import json
import logging
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.manifest import Manifest, Shard
from fastvideo_core.files.backoff import describe_error, storage_errors, with_backoff
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.listing import ListingRecord, listings_unchanged
from fastvideo_core.files.locations import redact_url
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of, sha256_of

log = logging.getLogger(__name__)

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


def save_result(storage: Storage, request: str, listings: ListingRecord, result: dict[str, Any]) -> None:
    """Store a run's result. `request` is a key of everything that decides it, apart from the listings."""
    # Store nothing if a listing was not recorded, or if a listed URL may hold a credential.
    if not listings.is_complete or any(redact_url(location) != location for _, location in listings.digests):
        return
    digests = [[*key, digest] for key, digest in listings.digests.items()]
    record = json.loads(json.dumps({"request": request, "answers": digests, "result": result}))
    try:
        storage.write(paths.LAST_RESULT, json.dumps(record | {"checksum": key_of(record)}).encode())
    except storage_errors() as error:
        log.debug("Could not write %s (%s).", paths.LAST_RESULT, describe_error(error))


def load_result(storage: Storage, request: str) -> dict[str, Any] | None:
    """Return the stored result if it is for the same request and every listing is unchanged."""
    try:
        record = dict(json.loads(storage.read(paths.LAST_RESULT)))
        if record.pop("checksum", None) != key_of(record) or record["request"] != request:
            return None
        digests = {(kind, location): digest for kind, location, digest in record["answers"]}
        return dict(record["result"]) if listings_unchanged(ListingRecord(storage.root, digests)) else None
    except storage_errors(ValueError, TypeError):
        return None  # the full run reports whatever is wrong
