"""The tasks that judge a nightly run and enter it in the history."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fastvideo_core.errors import FvflowError
from fastvideo_core.evaluation.nightly.cases import NightlyCase, write_tiny_clips
from fastvideo_core.evaluation.nightly.evidence import NightlyResult
from fastvideo_core.evaluation.nightly.folder import NightlyFolder
from fastvideo_core.evaluation.nightly.outcome import NightlySummary, enter
from fastvideo_core.files.backoff import describe
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ReportSettings
from tasks.runtime.pool import ActorPool
from tasks.task import task
from tasks.ui.run_page import show_nightly

if TYPE_CHECKING:
    from fastvideo_core.evaluation.nightly.inspector import Inspector

write_clips = task(name="generate clips")(write_tiny_clips)


@task(name="compare", retries=1)
def compare(pool: ActorPool[Inspector], run: str, cases: list[NightlyCase]) -> NightlyResult:
    return pool.worker.judge(run, cases)


@task(name="record")
def record_run(
    folder: NightlyFolder, result: NightlyResult, *, accept: bool, keep_runs: int
) -> tuple[NightlyResult, NightlySummary]:
    """Return the result as it was entered, and the run's summary."""
    result = enter(folder, result, accept=accept)
    show_nightly(result)
    summary = NightlySummary.of(result, folder.storage.root)
    try:
        folder.prune(keep_runs)
        return result, summary.model_copy(update={"report": write_report(folder.storage.root, ReportSettings()).report})
    except (FvflowError, OSError) as error:  # the status stands, and must still be notified
        warning = f"The report was not written ({describe(error)})."
        return result, summary.model_copy(update={"warnings": [*summary.warnings, warning]})
