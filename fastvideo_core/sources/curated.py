"""Checking a curation's table: that its files still hold the footage described, and its model's captions."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import concurrently, content_digest
from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Reason, Rejection
from fastvideo_core.sources.replies import REASONING_END, caption_or_none

AS_WRITTEN = "as_written"
CURATED_DIGEST = "curated:"  # begins the key under which the cache has the digest of a file that was curated

_HASHED = "digest:"  # the same for a file that preprocessing has hashed
_DIGEST = re.compile(r"v([0-9a-f]+)/")


def curated_digest(row: Mapping[str, Any]) -> str:
    """Return the start of the digest of the video that a row was written for, or "" for a row of another table."""
    match = _DIGEST.match(str(row.get(AS_WRITTEN, "")).strip())
    return match[1] if match else ""


def caption_fault(row: Mapping[str, Any], caption: Any) -> Rejection | None:
    """Release 0.2.0 wrote any reply of a captioner into the table, a refusal or its reasoning too."""
    if not isinstance(caption, str) or not str(row.get("caption_by", "")).startswith("model:"):
        return None
    if caption_or_none(caption) and not REASONING_END.search(caption):
        return None
    detail = "The captioner's reply is no caption. Repeat the `fvflow curate` command that wrote the table."
    return Rejection(Reason.NO_CAPTION, detail)


def check_curated_footage(table: str, rows: Sequence[tuple[File, str, str]], cache: Cache) -> None:
    """Refuse a table whose videos were renumbered or replaced. Each row has its file, its name and its digest."""
    files = {file.fingerprint: file for file, _, _ in rows}
    known = cache.recall(kind + fingerprint for fingerprint in files for kind in (CURATED_DIGEST, _HASHED))
    digests = {key.partition(":")[2]: digest for key, digest in known.items()}
    unknown = [file for fingerprint, file in files.items() if fingerprint not in digests]
    for file, digest in zip(unknown, concurrently(partial(content_digest, cache=cache), unknown), strict=True):
        digests[file.fingerprint] = digest
    cache.remember({_HASHED + file.fingerprint: digests[file.fingerprint] for file in unknown})
    changed = sorted({name for file, name, digest in rows if not digests[file.fingerprint].startswith(digest)})
    if changed:
        raise RequestError(
            f"{changed[0]} holds other footage than when {table} was written ({len(changed):,} such files in all), so "
            "its captions and ranges are not of this video. Repeat the `fvflow curate` command that wrote the table. "
            "Your edits then follow their footage."
        )
