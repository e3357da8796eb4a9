"""Showing summaries on a run's page in Prefect, as Markdown in which users' text stays text."""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Sequence

from prefect.settings import get_current_settings
from prefect.utilities.urls import url_for

from fastvideo_core.downsample import shortened
from fastvideo_core.errors import FvflowError
from fastvideo_core.files.backoff import describe, storage_errors
from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.summary import (
    Block,
    Bullet,
    DataTable,
    Heading,
    InlineImages,
    Panel,
    ReportLink,
    ShellCommand,
    StagedSummary,
    Summary,
)
from tasks.runtime.prefect_server import REPORTS_FOLDER
from tasks.ui.artifacts import Artifact, command_block, literal
from tasks.ui.runs import Run, watched_runs

log = logging.getLogger("fastvideo_core.report")

_MOST_ROWS = 500
_LONGEST_CELL = 1000
_MARKUP = re.compile(r"""[^\w ,.:;()'"/=%+-]|\b_|_\b|://|www\.|^\W|^\d+[.)] """)


def show_summary(summary: Summary) -> None:
    """Show a flow's result on the page of its run, if that has one."""
    for run in watched_runs()[:1]:
        blocks = list(summary.describe())
        lines = [block for block in blocks if isinstance(block, str)]
        paragraphs = _stages(summary, run) if isinstance(summary, StagedSummary) else [_markdown(blocks)]
        if paragraphs:
            description = _quoted(lines[0]) if lines else ""
            Artifact("markdown", summary.panel_name, only_here=True).publish("\n\n".join(paragraphs), description)
        for panel in summary.panels():
            show_panel(panel)


def show_panel(panel: Panel, *, only_here: bool = False) -> None:
    """Unless `only_here`, the panel is on a pipeline's page as well as on its stage's."""
    description = _quoted(panel.description)
    if not isinstance(panel.content, DataTable):
        Artifact("markdown", panel.name, only_here=only_here).publish(_markdown(panel.content), description)
        return
    rows = panel.content.rows
    if len(rows) > _MOST_ROWS:
        description += f" The first {_MOST_ROWS} are listed."
    cells = [{title: _cell(value) for title, value in row.items()} for row in rows[:_MOST_ROWS]]
    Artifact("table", panel.name, only_here=only_here).publish(json.dumps(cells), description)


def _stages(summary: StagedSummary, run: Run) -> list[str]:
    """Describe each stage below a link to its page, and end with the report on them all."""
    paragraphs = []
    for name in dict.fromkeys([*run.stages, *summary.stages]):
        paragraphs.append(f"**[{name}]({url_for('flow-run', run.stages[name])})**" if name in run.stages else name)
        if name in summary.stages:
            blocks = summary.stages[name].describe()
            paragraphs.append(_markdown(block for block in blocks if not isinstance(block, ReportLink)))
        else:
            paragraphs.append("It did not finish. See its page.")
    if summary.stages:
        from fastvideo_core.report.page import write_report
        from fastvideo_core.report.settings import WithoutModel

        try:
            paragraphs.append(_report_link(write_report(summary.output_dir, WithoutModel()).report))
        except storage_errors(FvflowError) as error:
            log.warning("The report was not written (%s).", describe(error))
    return paragraphs


def _markdown(blocks: Iterable[Block]) -> str:
    text = ""
    previous = None
    for block in blocks:
        continues_list = isinstance(block, Bullet) and isinstance(previous, Bullet)
        text += ("\n" if continues_list else "\n\n") + _paragraph(block)
        previous = block
    return text.strip()


def _paragraph(block: Block) -> str:
    match block:
        case str():
            return _quoted(block)
        case Bullet(text):
            return f"- {_quoted(text)}"
        case Heading(text):
            return f"### {_quoted(text)}"
        case ShellCommand(purpose, command):
            return f"{_quoted(purpose)}:\n\n{command_block(command)}"
        case ReportLink(location):
            return _report_link(location)
        case InlineImages(images):
            return " ".join(f"![{label}]({uri})" for label, uri in images)
        case DataTable(rows):
            titles = list(rows[0]) if rows else []
            return "\n".join([_row(titles), "|---" * len(titles) + "|", *(_row(list(row.values())) for row in rows)])


def _row(cells: Sequence[object]) -> str:
    return "| " + " | ".join(_quoted(str(cell)).replace("|", r"\|") for cell in cells) + " |"


def _quoted(text: str) -> str:
    """Set as code the stretch of words from the first to the last that could be taken for Markdown."""
    words = text.split()
    marked = [at for at, word in enumerate(words) if _MARKUP.search(f"a {word}" if at else f"{word} ")]
    if not marked:
        return " ".join(words)
    start, stop = marked[0], marked[-1] + 1
    return " ".join([*words[:start], literal(" ".join(words[start:stop])), *words[stop:]])


def _cell(value: str | float | None) -> str | float | None:
    """Quote a cell only if need be: one of Prefect's two UIs takes it as Markdown, and the other shows backticks."""
    if not isinstance(value, str):
        return value
    text = shortened(value, _LONGEST_CELL)
    return literal(text) if _MARKUP.search(text) else text


def _report_link(location: str) -> str:
    """Say where a report is. A browser follows no link to a disk, so `fvflow serve` is given a copy."""
    folder = os.environ.get(REPORTS_FOLDER)
    if not folder:
        return f"**Report**: {literal(location)}"
    name = f"{watched_runs()[0].id}.html"
    with Storage(parent(location)).open(name_of(location)) as page, open(f"{folder}/{name}", "wb") as copy:
        shutil.copyfileobj(page, copy)
    server = str(get_current_settings().api.url).removesuffix("/api")
    return f"**[Report]({server}/reports/{name})**: {literal(location)}"
