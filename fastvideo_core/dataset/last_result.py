"""A run's result, with the listings that it rests on. While they hold, the same request need not be worked out again.

The record is only ever a shortcut: without it, the request takes the long way to the same result.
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


def save_result(storage: Storage, name: str, request: str, seen: ListingRecord, result: dict[str, Any]) -> None:
    """`request` is a key of all that decides the result, apart from the files that were seen."""
    if not seen.is_complete or any(redact_url(location) != location for _, location in seen.answers):
        return
    answers = [[*asked, answer] for asked, answer in seen.answers.items()]
    record = json.loads(json.dumps({"request": request, "answers": answers, "result": result}))
    try:
        storage.write(name, json.dumps(record | {"checksum": key_of(record)}).encode())
    except storage_errors() as error:
        log.debug("Could not write %s (%s).", name, describe_error(error))


def load_result(storage: Storage, name: str, request: str) -> dict[str, Any] | None:
    """Return the result of the same request, if every listing is as it was."""
    try:
        record = dict(json.loads(storage.read(name)))
        if record.pop("checksum", None) != key_of(record) or record["request"] != request:
            return None
        answers = {(question, location): answer for question, location, answer in record["answers"]}
        return dict(record["result"]) if listings_unchanged(ListingRecord(storage.root, answers)) else None
    except storage_errors(ValueError, TypeError):
        return None  # the long way explains what is wrong
