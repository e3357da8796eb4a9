"""The record of when all of a dataset's bytes were last checked."""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.manifest import Manifest
from fastvideo_core.files.storage import Storage


def record_verified(storage: Storage, files: list[str]) -> None:
    record = {"at": datetime.now(UTC).isoformat(timespec="seconds"), "files": files}
    storage.write(paths.VERIFIED, json.dumps(record).encode())


def verification_of(storage: Storage, manifest: Manifest) -> dict[str, Any]:
    """Say when `verify` last ran, and how many of the manifest's files it did not find sound then."""
    at, files = None, set[str]()
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        record = json.loads(storage.read(paths.VERIFIED))
        at, files = datetime.fromisoformat(record["at"]).isoformat(), set(record["files"])
    return {"verified_at": at, "unverified_shards": len(manifest.files.keys() - files)}


def verification_sentence(status: Mapping[str, Any]) -> str:
    """Say when the bytes were last verified, from the fields of `verification_of`."""
    if not status["verified_at"]:
        return "Its bytes have never been verified. Without `verify`, only a missing or resized file is noticed."
    others = (
        f" {count:,} of its shards were damaged then, or are newer." if (count := status["unverified_shards"]) else ""
    )
    return f"Its bytes were last verified at {status['verified_at']}.{others}"
