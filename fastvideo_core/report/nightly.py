"""Gathers the values for the report's section on the nightly regression test: its history, charts and videos."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from fastvideo_core.downsample import bin_means, evenly_spaced
from fastvideo_core.evaluation.nightly.evidence import NightlyResult
from fastvideo_core.evaluation.nightly.folder import NightlyFolder
from fastvideo_core.evaluation.output_folders import SCORES_FILE
from fastvideo_core.files.locations import join
from fastvideo_core.report import charts
from fastvideo_core.report.evaluation import StoredScores
from fastvideo_core.report.settings import ReportSettings
from fastvideo_core.sampling.results import Preview

_MAX_RUNS = 90
_MAX_CHART_POINTS = 100


def nightly_section(location: str, settings: ReportSettings) -> dict[str, Any]:
    folder = NightlyFolder(location)
    results = folder.history(_MAX_RUNS)
    if not results:
        return {"results": []}
    latest = results[-1]
    return {
        "results": results,
        "runs": len(folder.runs()),
        "latest": latest,
        "charts": _loss_curves(folder, latest) | _trends(results),
        "previews": evenly_spaced(_videos(folder, latest, settings), settings.previews),
    }


def _loss_curves(folder: NightlyFolder, latest: NightlyResult) -> dict[str, str]:
    """Chart each case's loss in the latest run and in its baseline."""
    if latest.evidence is None:
        return {}
    baseline = folder.result(latest.baseline) if latest.baseline else None
    baseline_cases = baseline.evidence.cases if baseline and baseline.evidence else {}
    curves = {}
    for name, latest_case in latest.evidence.cases.items():
        series = {}
        for label, case in (("this run", latest_case), ("baseline", baseline_cases.get(name))):
            if case and case.loss:
                steps = bin_means(range(1, case.steps + 1), min(_MAX_CHART_POINTS, len(case.loss)))
                series[label] = (steps, bin_means(case.loss, _MAX_CHART_POINTS))
        if latest_case.loss:
            curves[f"Loss of {name}"] = charts.lines(series, "step", "loss", log=True)
    return curves


def _trends(results: list[NightlyResult]) -> dict[str, str]:
    """Chart the runs that had the newest one's device, precision and attention backend."""
    # Each run's x value is 0 for the newest, and negative for earlier ones.
    measured = [(number - len(results), run.evidence) for number, run in enumerate(results, 1) if run.evidence]
    trends: dict[str, dict[str, tuple[list[float], list[float]]]] = defaultdict(lambda: defaultdict(lambda: ([], [])))
    for age, evidence in measured:
        if evidence.environment.key != measured[-1][1].environment.key:
            continue
        for name, case in evidence.cases.items():
            values = {"Final loss": case.final_loss, "Mean SSIM against the references": case.ssim_mean}
            values |= {f"Mean {measure}": mean for measure, mean in case.measures.items()}
            values |= {f"A student's {score}": value for score, value in case.student.items()}
            values |= {f"Throughput: {unit}": rate for unit, rate in case.throughput.items()}
            for title, value in values.items():
                if value is not None:
                    x_values, y_values = trends[title][name]
                    x_values.append(age)
                    y_values.append(value)
    return {
        title: charts.lines(series, "runs before the newest")
        for title, series in trends.items()
        if any(len(ages) > 1 for ages, _ in series.values())
    }


def _videos(folder: NightlyFolder, latest: NightlyResult, settings: ReportSettings) -> list[Preview]:
    previews: list[Preview] = []
    for name in latest.evidence.cases if latest.evidence else ():
        if folder.storage.size(f"{folder.work(latest.run)}/{name}/validation/{SCORES_FILE}"):
            videos = join(folder.storage.root, folder.work(latest.run), name, "validation")
            shown = StoredScores.read(videos).previews(videos, settings.previews)
            previews += (replace(preview, file_name=f"{name}/{preview.file_name}") for preview in shown)
    return previews
