"""What the report says about a training run."""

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

_POINTS = 300
_VALIDATIONS = 100
_CHARTS = {
    "Loss": {"train_loss": "training", "held_out_loss": "held out"},
    "Gradient norm": {"grad_norm": ""},
    "Learning rate": {"learning_rate": ""},
    "Seconds in a step": {"step_time": ""},
}
_STUDENTS_CHARTS = _CHARTS | {
    "Loss": {"train_loss": "critic", "student_loss": "student", "held_out_loss": "critic, held out"},
    "Gradient norm": {"grad_norm": "critic", "student_grad_norm": "student"},
    "Learning rate": {"learning_rate": "critic", "student_learning_rate": "student"},
}


def metric_chart(title: str, metrics: Mapping[str, charts.Series]) -> str | None:
    """Draw one of a run's charts, such as "Loss", unless it has no values yet."""
    labels = (_STUDENTS_CHARTS if "student_loss" in metrics else _CHARTS)[title]
    series = {label: metrics[name] for name, label in labels.items() if name in metrics}
    series = {label: (bin_means(x, _POINTS), bin_means(y, _POINTS)) for label, (x, y) in series.items()}
    return charts.lines(series, "step", log=title in ("Loss", "Gradient norm")) if series else None


def training_section(location: str, settings: ReportSettings) -> dict[str, Any]:
    storage = Storage(location)
    metrics = RunFolder(location).metrics()
    drawn = {title: chart for title in _CHARTS if (chart := metric_chart(title, metrics))}
    found = (re.fullmatch(r"step_(\d+)\.json", name) for name in storage.children(VALIDATION))
    names = [match[0] for match in sorted(filter(None, found), key=lambda match: int(match[1]))]
    videos = join(location, VALIDATION)
    validations = concurrently(lambda name: StoredScores.read(videos, name), evenly_spaced(names, _VALIDATIONS))
    if ssim := {each.step or 0: each.ssim_mean for each in validations if each.ssim_mean is not None}:
        curve = list(ssim), list(ssim.values())
        drawn["Mean SSIM against the references"] = charts.lines({"": curve}, "step", span=(0, 1))

    return {
        "settings": json.loads(storage.read(SETTINGS)),
        "last": {name: values[-1] for name, (_, values) in metrics.items()},
        "step_time": median(metrics["step_time"].values) if "step_time" in metrics else None,
        "seconds": sum(metrics["step_time"].values) if "step_time" in metrics else None,
        "is_exported": is_exported(location),
        "charts": drawn,
        "previews": validations[-1].previews(videos, settings.previews) if validations else [],
        "previews_step": validations[-1].step if validations else None,
    }
