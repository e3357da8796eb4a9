"""The nodes that judge a nightly run and enter it in the history."""

from typing import Any

from fastvideo_core.errors import FvflowError
from fastvideo_core.files.backoff import describe
from fastvideo_core.regression.archive import Archive
from fastvideo_core.regression.cases import Case, write_tiny_clips
from fastvideo_core.regression.evidence import Record
from fastvideo_core.regression.outcome import enter, summarise
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ReportSettings
from tasks.node import node
from tasks.pool import ActorPool
from tasks.run_page import show_nightly

write_clips = node(name="generate clips")(write_tiny_clips)


@node(name="compare", retries=1)
def compare(pool: ActorPool, run: str, cases: list[Case]) -> Record:
    record: Record = pool.call("judge", run, cases)
    return record


@node(name="record")
def record_run(archive: Archive, record: Record, *, accept: bool, keep_runs: int) -> tuple[Record, dict[str, Any]]:
    """The record as it was entered, and the run's summary."""
    record = enter(archive, record, accept=accept)
    show_nightly(record)
    summary = summarise(record, archive.objects.root)
    try:
        archive.prune(keep_runs)
        summary["report"] = write_report(archive.objects.root, ReportSettings())["report"]
    except (FvflowError, OSError) as error:  # the status stands, and must still be notified
        summary["warnings"].append(f"The report was not written ({describe(error)}).")
    return record, summary
