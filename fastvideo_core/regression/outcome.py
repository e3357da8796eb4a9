"""Entering a run in the history, and what that means for whoever started it."""

import shlex
from typing import Any

from fastvideo_core.regression.archive import Archive
from fastvideo_core.regression.evidence import OVERFIT, Check, Record

_NAMED = 3


def broken_off(run: str, case: str, error: str) -> Record:
    check = Check(case=case, subject="run", outcome="regressed", finding=f"it broke off with {error}")
    return Record(run=run, status="regressed", checks=[check])


def enter(archive: Archive, record: Record, *, accept: bool) -> Record:
    """A run that broke off, or that did not learn its clips, is never accepted."""
    has_learned = all(check.subject != OVERFIT for check in record.with_outcome("regressed"))
    if accept and record.evidence and has_learned:
        archive.accept(record.evidence)
        record = record.model_copy(update={"accepted": True})
    archive.add(record)
    return record


def objection(record: Record, location: str) -> str | None:
    """Why the run fails, if it does."""
    if record.accepted or record.status == "passed":
        return None
    command = f"fvflow nightly --output-dir {shlex.quote(location)} --accept"
    regressed = record.with_outcome("regressed")
    if not regressed and record.evidence:
        environment = record.evidence.environment
        return (
            f"There is no baseline for {environment.device} with {environment.attention_backend} attention at these "
            f"precisions, so nothing was compared. To store one, run again with --accept: {command}"
        )
    named = "; ".join(map(str, regressed[:_NAMED]))
    more = f"; and {len(regressed) - _NAMED} more" if len(regressed) > _NAMED else ""
    remedy = f"If the change is intended, run again with --accept: {command}"
    if not record.evidence or any(check.subject == OVERFIT for check in regressed):
        remedy = "A run like this cannot be accepted as a baseline."
    return f"The nightly did not pass: {named}{more}. See {location}/report.html. {remedy}"


def summarise(record: Record, location: str) -> dict[str, Any]:
    return record.model_dump(mode="json", exclude={"evidence"}) | {
        "environment": record.evidence and record.evidence.environment.model_dump(),
        "output_dir": location,
        "report": None,
        "warnings": [str(check) for check in record.with_outcome("warning")],
    }
