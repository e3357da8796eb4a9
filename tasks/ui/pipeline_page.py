"""The summaries on the pages of staged flows, comparisons and judgements, with links to the stages and the report."""

import logging
import os
import shutil
from typing import Any

from prefect.settings import get_current_settings
from prefect.utilities.urls import url_for

from fastvideo_core.errors import FvflowError
from fastvideo_core.files.backoff import describe, storage_errors
from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.report.settings import WithoutModel
from tasks.runtime.prefect_server import REPORTS_FOLDER
from tasks.ui.artifacts import command_block, literal, publish_markdown
from tasks.ui.run_page import clip_counts, sample_counts, ssim_sentence
from tasks.ui.runs import Run, watched_runs

log = logging.getLogger("fastvideo_core.report")


def show_pipeline(summary: dict[str, Any], output_dir: str) -> None:
    """`summary` has the stages that have ended."""
    for run in watched_runs()[:1]:
        said = dict.fromkeys(run.stages, "It did not finish. See its page.")
        if curated := summary.get("curate"):
            said["curate"] = clip_counts(curated)
        for name in filter(summary.get, ("preprocess", "rollouts")):
            said[name] = f"Samples: {sample_counts(summary[name])}. Dataset: {literal(summary[name]['output_dir'])}"
        for name in filter(summary.get, ("ode_init", "train")):
            loss = "" if summary[name]["train_loss"] is None else f", last loss {summary[name]['train_loss']:.4f}"
            said[name] = f"{summary[name]['steps']:,} steps{loss}. Model: {literal(summary[name]['export'])}"
        if judged := summary.get("judge"):
            said["judge"] = _verdict(judged)
        if "videos" in summary:
            said["validate"] = f"{ssim_sentence(summary)} Videos: {literal(summary['output_dir'])}"
        if compared := summary.get("compare"):
            said["compare"] = _best_step(compared)
        paragraphs = [f"**[{name}]({url_for('flow-run', run.stages[name])})**: {text}" for name, text in said.items()]
        if "preprocess" in summary and (report := _report(run, output_dir)):
            paragraphs.append(report)
        if paragraphs:
            publish_markdown(
                "summary", paragraphs, ssim_sentence(summary) if "videos" in summary else "The stages so far."
            )


def show_comparison(summary: dict[str, Any]) -> None:
    for run in watched_runs()[:1]:
        paragraphs = [_best_step(summary), command_block(summary["command"]), _link(run, summary["report"])]
        publish_markdown("comparison", paragraphs, f"The best step is {summary['best_step']:,}.", only_here=True)


def show_judgement(summary: dict[str, Any]) -> None:
    for run in watched_runs()[:1]:
        findings = [
            f"- {'passed' if each['passed'] else '**failed**'}: {each['finding']}" for each in summary["criteria"]
        ]
        paragraphs = [_verdict(summary), "\n".join(findings), _link(run, summary["report"])]
        publish_markdown("judgement", paragraphs, _verdict(summary), only_here=True)


def _verdict(summary: dict[str, Any]) -> str:
    return f"The student {'passed' if summary['passed'] else 'did not pass'}."


def _best_step(summary: dict[str, Any]) -> str:
    return f"The best step is {summary['best_step']:,}. {summary['basis']}"


def _report(run: Run, output_dir: str) -> str | None:
    from fastvideo_core.report.page import write_report

    try:
        return _link(run, write_report(output_dir, WithoutModel()).report)
    except storage_errors(FvflowError) as error:
        log.warning("The report was not written (%s).", describe(error))
        return None


def _link(run: Run, file: str) -> str:
    """Say where a report is. A browser follows no link to a disk, so `fvflow serve` is given a copy."""
    if not (folder := os.environ.get(REPORTS_FOLDER)):
        return f"**Report**: {literal(file)}"
    with Storage(parent(file)).open(name_of(file)) as page, open(f"{folder}/{run.id}.html", "wb") as copy:
        shutil.copyfileobj(page, copy)
    server = str(get_current_settings().api.url).removesuffix("/api")
    return f"**[Report]({server}/reports/{run.id}.html)**: {literal(file)}"
