"""Gathers the values for the report's section on a training run: its charts, settings and validation videos."""

import json
from collections.abc import Mapping
from functools import lru_cache
from statistics import median
from typing import Any

from fastvideo_core.downsample import bin_means, evenly_spaced
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.file import File
from fastvideo_core.files.listing import existing_file
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.models.exports import is_exported
from fastvideo_core.report import charts
from fastvideo_core.report.evaluation import StoredScores
from fastvideo_core.report.settings import ReportSettings
from fastvideo_core.sampling.results import Preview
from fastvideo_core.training.run_folder import SETTINGS, VALIDATION, RunFolder

_MAX_CHART_POINTS = 300
_MAX_VALIDATIONS = 100
# By title, the metrics in each chart and their labels.
_CHARTS = {
    "Loss": {"train_loss": "training", "held_out_loss": "held out"},
    "Gradient norm": {"grad_norm": ""},
    "Learning rate": {"learning_rate": ""},
    "Seconds in a step": {"step_time": ""},
}
_DISTILLATION_CHARTS = _CHARTS | {
    "Loss": {"train_loss": "critic", "student_loss": "student", "held_out_loss": "critic, held out"},
    "Gradient norm": {"grad_norm": "critic", "student_grad_norm": "student"},
    "Learning rate": {"learning_rate": "critic", "student_learning_rate": "student"},
}


def metric_chart(title: str, metrics: Mapping[str, charts.Series]) -> str | None:
    """Draw one of a run's charts, such as "Loss", unless it has no values yet."""
    labels = (_DISTILLATION_CHARTS if "student_loss" in metrics else _CHARTS)[title]
    series = {label: metrics[name] for name, label in labels.items() if name in metrics}
    series = {
        label: (bin_means(x, _MAX_CHART_POINTS), bin_means(y, _MAX_CHART_POINTS)) for label, (x, y) in series.items()
    }
    return charts.lines(series, "step", title.lower(), log=title in ("Loss", "Gradient norm")) if series else None


def training_section(location: str, settings: ReportSettings) -> dict[str, Any]:
    folder = RunFolder(location)
    metrics = folder.metrics()
    all_charts = {title: metric_chart(title, metrics) for title in _CHARTS}
    names = [f"step_{step}.json" for step in folder.validated_steps()]
    videos = join(location, VALIDATION)
    validations = concurrently(lambda name: StoredScores.read(videos, name), evenly_spaced(names, _MAX_VALIDATIONS))
    if ssim := {scores.step or 0: scores.ssim_mean for scores in validations if scores.ssim_mean is not None}:
        curve = list(ssim), list(ssim.values())
        chart = charts.lines({"": curve}, "step", "SSIM", ticks=list(ssim), span=(0, 1))
        all_charts["Mean SSIM against the references"] = chart

    return {
        "settings": json.loads(folder.storage.read(SETTINGS)) if folder.has_started() else {},
        "last": {name: values[-1] for name, (_, values) in metrics.items()},
        "step_time": median(metrics["step_time"].values) if "step_time" in metrics else None,
        "seconds": sum(metrics["step_time"].values) if "step_time" in metrics else None,
        "is_exported": is_exported(location),
        "charts": {title: chart for title, chart in all_charts.items() if chart},
        "previews": _previews(existing_file(join(videos, names[-1])), settings.previews) if names else [],
        "previews_step": validations[-1].step if validations else None,
    }


@lru_cache(2)
def _previews(scores: File, count: int) -> list[Preview]:
    """Load a validation's videos. They are kept, since a served page is redrawn many times between validations."""
    folder = parent(scores.url)
    return StoredScores.read(folder, name_of(scores.url)).previews(folder, count)
