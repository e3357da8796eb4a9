"""What the report says about a comparison of snapshots."""

import json
from statistics import fmean
from typing import Any

from fastvideo_core.evaluation.output_folders import COMPARISON, COMPARISON_STORE
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.report import charts
from fastvideo_core.report.settings import ReportSettings
from fastvideo_core.sampling.video_store import read_record


def comparison_section(location: str, _: ReportSettings) -> dict[str, Any]:
    storage = Storage(location)
    found: dict[str, Any] = json.loads(storage.read(COMPARISON))

    def preview(cell: dict[str, Any]) -> str | None:
        """The folder may have been moved since, or the store may lie outside it."""
        for store in (join(location, COMPARISON_STORE), parent(cell["video"])):
            if record := read_record(Storage(store), name_of(cell["video"]).removesuffix(".mp4")):
                return record.values.get("preview:1")
        return None

    rows: dict[tuple[int, float], list[dict[str, Any]]] = {}
    for cell, shown in zip(found["cells"], concurrently(preview, found["cells"]), strict=True):
        rows.setdefault((cell["prompt"], cell["strength"]), []).append(cell | {"preview": shown})
    return found | {
        "steps": sorted({cell["step"] for cell in found["cells"]}),
        "rows": [
            {"prompt": found["prompts"][at], "strength": each, "cells": rows[at, each]} for at, each in sorted(rows)
        ],
        "has_strengths": {strength for _, strength in rows} != {1},
        "charts": _charts(found) | _metric_charts(found.get("metrics", {})),
    }


def _charts(found: dict[str, Any]) -> dict[str, str]:
    if not (losses := {int(step): levels for step, levels in found["held_out_loss"].items() if None not in levels}):
        return {}
    steps, base = list(losses), losses[0]
    relative = {
        f"σ {sigma:.2f}": (steps, [losses[step][at] / base[at] for step in steps])
        for at, sigma in enumerate(found["sigmas"])
    }
    means = [fmean(each) for each in losses.values()]
    return {
        "Held-out loss": charts.lines({"": (steps, means)}, "step", span=_span(means)),
        "Held-out loss by noise level, relative to the base model's": charts.lines(
            relative, "step", span=_span([value for _, values in relative.values() for value in values])
        ),
    }


def _metric_charts(by_step: dict[str, dict[str, float]]) -> dict[str, str]:
    drawn = {}
    for name in dict.fromkeys(name for means in by_step.values() for name in means):
        values = {int(step): means[name] for step, means in by_step.items() if name in means}
        series = list(values), list(values.values())
        drawn[f"Mean {name}"] = charts.lines({"": series}, "step", span=_span(series[1]))
    return drawn


def _span(values: list[float]) -> tuple[float, float]:
    """Real losses differ by a few percent, which an axis from 0 would hide."""
    margin = 0.1 * (max(values) - min(values)) or 0.01
    return min(values) - margin, max(values) + margin
