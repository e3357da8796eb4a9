"""Checking a curation's table: that its files still hold the footage described, and its captions."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import concurrently, content_digest
from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Reason, Rejection
from fastvideo_core.inputs.captions.replies import REASONING_END, caption_or_none
from fastvideo_core.keys import key_of

AS_WRITTEN = "as_written"
CURATED_DIGEST = "curated:"  # begins the key under which the cache has the digest of a file that was curated

_DIGEST = re.compile(r"v([0-9a-f]+)/")
_CURATE_AGAIN = "Repeat the `fvflow curate` command that wrote the table."


def checksum(caption: str) -> str:
    return key_of(unicodedata.normalize("NFC", caption).split())[:8]


def curated_digest(row: Mapping[str, Any]) -> str:
    """Return the start of the digest of the video that a row was written for, or "" for a row of another table."""
    match = _DIGEST.match(str(row.get(AS_WRITTEN, "")).strip())
    return match[1] if match else ""


def caption_fault(row: Mapping[str, Any], caption: Any) -> Rejection | None:
    """Return why a curated row's caption cannot be trained on, if it cannot."""
    if not isinstance(caption, str):
        return None
    # The checksums of the caption as it was written, and of what Windows-1252 leaves of it.
    written = str(row.get(AS_WRITTEN, "")).split("/")[4:6]
    if len(set(written)) == 2 and checksum(caption) == written[1]:
        detail = f"A spreadsheet has turned letters of its caption into question marks. {_CURATE_AGAIN}"
        return Rejection(Reason.CAPTION_DESTROYED, detail)
    # Release 0.2.0 wrote any reply of a captioner into the table, a refusal or its reasoning too.
    is_reply = str(row.get("caption_by", "")).startswith("model:")
    if is_reply and (not caption_or_none(caption) or REASONING_END.search(caption)):
        return Rejection(Reason.NO_CAPTION, f"The captioner's reply is no caption. {_CURATE_AGAIN}")
    return None


def check_curated_footage(table: str, rows: Sequence[tuple[File, str, str]], cache: Cache) -> None:
    """Refuse a table whose videos were renumbered or replaced. Each row has its file, its name and its digest."""
    files = {file for file, _, _ in rows}
    curated = cache.recall(CURATED_DIGEST + file.fingerprint for file in files)
    digests = {file: curated.get(CURATED_DIGEST + file.fingerprint, "") for file in files}
    keys = {file: f"digest:{file.fingerprint}" for file in files if not digests[file]}
    digests |= cache.get_or_compute_all(keys, partial(concurrently, partial(content_digest, cache=cache)))
    changed = sorted({name for file, name, digest in rows if not digests[file].startswith(digest)})
    if changed:
        raise RequestError(
            f"{changed[0]} holds other footage than when {table} was written ({len(changed):,} such files in all), so "
            f"its captions and ranges are not of this video. {_CURATE_AGAIN} Your edits then follow their footage."
        )
