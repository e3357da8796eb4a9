"""What the report says about the nightly's history."""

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

_RUNS = 90
_POINTS = 100


def nightly_section(location: str, settings: ReportSettings) -> dict[str, Any]:
    folder = NightlyFolder(location)
    results = folder.history(_RUNS)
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
    if latest.evidence is None:
        return {}
    compared = {"this run": latest.evidence}
    if latest.baseline and (baseline := folder.result(latest.baseline)) and baseline.evidence:
        compared["baseline"] = baseline.evidence
    drawn = {}
    for name in (name for name, case in latest.evidence.cases.items() if case.loss):
        cases = {label: each.cases[name] for label, each in compared.items() if name in each.cases}
        series = {
            label: (bin_means(range(1, case.steps + 1), min(_POINTS, len(case.loss))), bin_means(case.loss, _POINTS))
            for label, case in cases.items()
            if case.loss
        }
        drawn[f"Loss of {name}"] = charts.lines(series, "step", log=True)
    return drawn


def _trends(results: list[NightlyResult]) -> dict[str, str]:
    """Chart the runs that had the newest one's device, precision and attention backend."""
    measured = [(number - len(results), each.evidence) for number, each in enumerate(results, 1) if each.evidence]
    trends: dict[str, dict[str, tuple[list[float], list[float]]]] = defaultdict(lambda: defaultdict(lambda: ([], [])))
    for age, evidence in measured:
        if evidence.environment.key != measured[-1][1].environment.key:
            continue
        for name, case in evidence.cases.items():
            values = {"Final loss": case.final_loss, "Mean SSIM against the references": case.ssim_mean}
            for title, value in (
                values | {f"Throughput: {unit}": rate for unit, rate in case.throughput.items()}
            ).items():
                if value is not None:
                    trends[title][name][0].append(age)
                    trends[title][name][1].append(value)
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
            previews += (replace(each, file_name=f"{name}/{each.file_name}") for each in shown)
    return previews
