"""Caches a run's result together with digests of the input listings that the run made.

While those listings are unchanged, repeating the request returns the cached result at once. The cache is only a
shortcut: without it, the run does the work and reaches the same result.
"""

import json
import logging
from typing import Any

from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.listing import ListingRecord, listings_unchanged
from fastvideo_core.files.locations import redact_url
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of

log = logging.getLogger(__name__)


def save_result(storage: Storage, name: str, request: str, listings: ListingRecord, result: dict[str, Any]) -> None:
    """Store a result in the file `name`. `request` is a key of everything that decides it, apart from the listings."""
    # Store nothing if a listing was not recorded, or if a listed URL may hold a credential.
    if not listings.is_complete or any(redact_url(location) != location for _, location in listings.digests):
        return
    digests = [[*key, digest] for key, digest in listings.digests.items()]
    record = json.loads(json.dumps({"request": request, "answers": digests, "result": result}))
    try:
        storage.write(name, json.dumps(record | {"checksum": key_of(record)}).encode())
    except storage_errors() as error:
        log.debug("Could not write %s (%s).", name, describe_error(error))


def load_result(storage: Storage, name: str, request: str) -> dict[str, Any] | None:
    """Return the stored result if it is for the same request and every listing is unchanged."""
    try:
        record = dict(json.loads(storage.read(name)))
        if record.pop("checksum", None) != key_of(record) or record["request"] != request:
            return None
        digests = {(kind, location): digest for kind, location, digest in record["answers"]}
        return dict(record["result"]) if listings_unchanged(ListingRecord(storage.root, digests)) else None
    except storage_errors(ValueError, TypeError):
        return None  # the full run reports whatever is wrong
