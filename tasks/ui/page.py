"""Fills a flow run's page in Prefect: its summary, its costs, its warnings and the loss curve."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from fastvideo_core.downsample import shorten
from fastvideo_core.errors import FvflowError
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.markdown import escape_markdown
from fastvideo_core.files.storage import Storage
from fastvideo_core.report.costs import CostSummary
from fastvideo_core.summary import DataTable, Panel, ReportLink, StagedSummary, Summary
from fastvideo_core.training.run_folder import RunFolder
from tasks.runtime.prefect_server import REPORTS_FOLDER
from tasks.ui.markdown import as_markdown
from tasks.ui.runs import Artifact, WatchedRun, current_run, warn, watched_runs

log = logging.getLogger("fastvideo_core.report")

_MAX_ROWS = 500


def show_summary(summary: Summary) -> None:
    """Show a flow's result on its run's page, if a Prefect UI is in use, and log the result's warnings."""
    run = current_run()
    if not run:
        return
    for warning in summary.all_warnings():
        warn(warning)
    with _log_failure("The run's page is incomplete"):
        blocks = list(summary.describe())
        if isinstance(summary, StagedSummary):
            text = _stages_markdown(summary, run)
        else:
            text = as_markdown(blocks[:_MAX_ROWS], _report_url)
        first_line = next((block for block in blocks if isinstance(block, str)), "")
        Artifact("markdown", summary.panel_name, only_here=True).publish(text, escape_markdown(first_line))
        for panel in summary.panels():
            show_panel(panel)


def show_panel(panel: Panel) -> None:
    """Show a panel on the page of the current run, and on that of its pipeline."""
    description = panel.description
    blocks = panel.content
    if isinstance(blocks, DataTable):  # as Markdown, since Prefect's own tables cut off long cells
        if len(blocks.rows) > _MAX_ROWS:
            description += f" The first {_MAX_ROWS} are listed."
        blocks = [DataTable(blocks.rows[:_MAX_ROWS])]
    Artifact("markdown", panel.name).publish(as_markdown(blocks, _report_url), as_markdown([description], _report_url))


def show_costs(costs: CostSummary) -> None:
    """Show the hours of the current run and of its stages, however it has ended."""
    if table := list(costs.describe()):
        Artifact("markdown", "costs", only_here=True).publish(as_markdown(table, _report_url), costs.headline)


def show_warnings() -> None:
    run = current_run()
    if run and run.warnings:
        warnings = list(run.warnings)
        text = "\n".join(f"- {escape_markdown(warning)}" for warning in warnings[:_MAX_ROWS])
        description = f"{len(warnings):,} in all. The first: {escape_markdown(shorten(warnings[0], 200))}"
        Artifact("markdown", "warnings", only_here=True).publish(text, description)


class LossCurve:
    """A training run's loss, which is drawn again as the run goes on."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self._folder = folder
        self._artifact = Artifact("markdown", name) if watched_runs() else None

    def show(self) -> None:
        metrics = self._folder.metrics() if self._artifact else {}
        if self._artifact and "train_loss" in metrics:
            from fastvideo_core.report.training import metric_chart  # matplotlib takes a second

            steps, losses = metrics["train_loss"]
            description = f"Loss {losses[-1]:.4f} at step {steps[-1]:,}."
            self._artifact.publish(f"![loss]({metric_chart('Loss', metrics)})\n\n{description}", description)


def _stages_markdown(summary: StagedSummary, run: WatchedRun) -> str:
    """Describe each stage below a link to its page, and end with the report on them all."""
    from prefect.utilities.urls import url_for

    from fastvideo_core.report.page import write_report  # matplotlib takes a second
    from fastvideo_core.report.settings import ModelFreeReportSettings

    paragraphs = []
    for name in dict.fromkeys([*summary.stages, *run.stages]):
        paragraphs.append(f"**[{name}]({url_for('flow-run', run.stages[name])})**" if name in run.stages else name)
        if name in summary.stages:
            blocks = [block for block in summary.stages[name].describe() if not isinstance(block, ReportLink)]
            paragraphs.append(as_markdown(blocks, _report_url))
        else:
            paragraphs.append("It did not finish. See its page.")
    if summary.stages:
        with _log_failure("The report was not written"):
            link = ReportLink(write_report(summary.output_dir, ModelFreeReportSettings()).report)
            paragraphs.append(as_markdown([link], _report_url))
    return "\n\n".join(paragraphs)


def _report_url(location: str) -> str | None:
    """Copy a report to where `fvflow serve` serves it, and return its URL. A browser follows no link to a disk."""
    folder = os.environ.get(REPORTS_FOLDER)
    if not folder:
        return None
    from prefect.settings import get_current_settings

    name = f"{watched_runs()[0].id}.html"
    with Storage(parent(location)).open(name_of(location)) as page, open(f"{folder}/{name}", "wb") as copy:
        shutil.copyfileobj(page, copy)
    return f"{get_current_settings().ui_url}/reports/{name}"


@contextmanager
def _log_failure(consequence: str) -> Iterator[None]:
    """Log a storage error instead of raising it. The page must not fail the run, nor hide the run's own error."""
    try:
        yield
    except storage_errors(FvflowError) as error:
        log.warning("%s (%s).", consequence, describe_error(error))
