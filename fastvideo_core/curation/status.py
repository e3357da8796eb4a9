"""`fvflow status` on a curation."""

from typing import Literal

from pydantic import BaseModel

from fastvideo_core.curation.folder import CurationFolder
from fastvideo_core.dataset.activity import Activity
from fastvideo_core.dataset.lease import current_holder


class CurationStatus(BaseModel, frozen=True):
    """What a curation is doing, and the counts of its table as that was last written."""

    kind: Literal["curation"] = "curation"
    output_dir: str
    state: Literal["running", "complete", "incomplete"]
    activity: Activity | None
    clips: int = 0
    kept: int = 0
    failed: int = 0


def curation_status(location: str) -> CurationStatus:
    record, holder = (folder := CurationFolder(location)).record(), current_holder(folder.storage)[1]
    counts = {name: record.summary.get(name, 0) for name in ("clips", "kept", "failed")}
    is_complete = record.is_final and holder.released and not counts["failed"]
    return CurationStatus(
        output_dir=location,
        state="running" if holder.is_active else "complete" if is_complete else "incomplete",
        activity=holder.activity if holder.is_active else None,
        **counts,
    )
