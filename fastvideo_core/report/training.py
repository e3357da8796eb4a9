"""Gathers the values for the report's section on a training run: its charts, settings and validation videos."""

import json
import re
from collections.abc import Mapping
from statistics import median
from typing import Any

from fastvideo_core.downsample import bin_means, evenly_spaced
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.exports import is_exported
from fastvideo_core.report import charts
from fastvideo_core.report.evaluation import StoredScores
from fastvideo_core.report.settings import ReportSettings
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
    return charts.lines(series, "step", log=title in ("Loss", "Gradient norm")) if series else None


def training_section(location: str, settings: ReportSettings) -> dict[str, Any]:
    storage = Storage(location)
    metrics = RunFolder(location).metrics()
    all_charts = {title: metric_chart(title, metrics) for title in _CHARTS}
    matches = (re.fullmatch(r"step_(\d+)\.json", name) for name in storage.children(VALIDATION))
    names = [match[0] for match in sorted(filter(None, matches), key=lambda match: int(match[1]))]
    videos = join(location, VALIDATION)
    validations = concurrently(lambda name: StoredScores.read(videos, name), evenly_spaced(names, _MAX_VALIDATIONS))
    if ssim := {scores.step or 0: scores.ssim_mean for scores in validations if scores.ssim_mean is not None}:
        curve = list(ssim), list(ssim.values())
        all_charts["Mean SSIM against the references"] = charts.lines({"": curve}, "step", span=(0, 1))

    return {
        "settings": json.loads(storage.read(SETTINGS)),
        "last": {name: values[-1] for name, (_, values) in metrics.items()},
        "step_time": median(metrics["step_time"].values) if "step_time" in metrics else None,
        "seconds": sum(metrics["step_time"].values) if "step_time" in metrics else None,
        "is_exported": is_exported(location),
        "charts": {title: chart for title, chart in all_charts.items() if chart},
        "previews": validations[-1].previews(videos, settings.previews) if validations else [],
        "previews_step": validations[-1].step if validations else None,
    }
