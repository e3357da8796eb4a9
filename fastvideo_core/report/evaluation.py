"""Gathers the values for the report's sections on `fvflow validate`, `generate`, `compare` and `judge`."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.evaluation import output_folders
from fastvideo_core.evaluation.comparison_summary import GridCell, StepChoice, headline
from fastvideo_core.evaluation.judging import JudgingSummary
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.file import File
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.encoding import PreviewVideo
from fastvideo_core.models.exports import read_json_object
from fastvideo_core.models.lora.experts import Expert
from fastvideo_core.report import charts
from fastvideo_core.report.choice import ComparedRun
from fastvideo_core.report.settings import ReportSettings
from fastvideo_core.sampling.results import Preview, ScoredVideo
from fastvideo_core.sampling.video_store import read_video_record

_SEEDS_SHOWN = 2  # of each prompt, so that a lack of diversity shows


class StoredScores(BaseModel):
    """The fields that a report reads from ssim.json or a training step's scores. An unfinished validation has none."""

    step: int | None = None
    passed: bool = False
    min_ssim: float | None = None
    ssim_mean: float | None = None
    ssim_min: float | None = None
    ms_ssim_mean: float | None = None
    base_ssim_mean: float | None = None
    metrics: dict[str, float] = {}
    videos: list[ScoredVideo] = []

    @classmethod
    def read(cls, folder: str, name: str = output_folders.SCORES_FILE) -> "StoredScores":
        return cls.model_validate(json.loads(Storage(folder).read(name)))

    def previews(self, folder: str, count: int) -> list[Preview]:
        return [video.preview(folder) for video in evenly_spaced(self.videos, count)]


def validation_section(location: str, settings: ReportSettings) -> dict[str, Any]:
    scores = StoredScores.read(location)
    if scores.videos:
        return dict(scores, count=len(scores.videos), previews=scores.previews(location, settings.previews))
    prompts = output_folders.planned_prompts(location)
    videos = [name for name in Storage(location).newest_first() if name in prompts]
    return _videos_so_far(location, videos, prompts.__getitem__, settings.previews)


def generation_section(location: str, settings: ReportSettings) -> dict[str, Any]:
    def prompt_of(video: str) -> str:
        return str(read_json_object(location, video.replace(".mp4", ".json")).get("prompt", ""))

    videos = output_folders.generated_videos(Storage(location).newest_first())
    return _videos_so_far(location, videos, prompt_of, settings.previews)


def _videos_so_far(location: str, names: list[str], prompt_of: Callable[[str], str], limit: int) -> dict[str, Any]:
    """Count the videos that a job has written, and preview the first `limit` of them."""
    files = {name: stat(join(location, name)) for name in names[:limit]}
    previews = [_preview(file, prompt_of(name)) for name, file in files.items() if file]
    return {"count": len(names), "previews": previews}


@lru_cache(8)
def _preview(video: File, prompt: str) -> Preview:
    """Load a video's preview. It is kept, since a served page is redrawn for each new video."""
    name = output_folders.GENERATED_NAME.fullmatch(name_of(video.url))
    is_draft = bool(name and name["draft"])
    return ScoredVideo(caption=prompt, video=video.url, draft=is_draft).preview(parent(video.url))


def comparison_section(location: str, _: ReportSettings) -> dict[str, Any]:
    run = ComparedRun(location)
    summary = run.summary

    def preview(cell: GridCell) -> str | None:
        """Look in this folder's store first, since the folder may have moved, and then at the video's stored path."""
        folder = parent(location) if name_of(location) == output_folders.SOME_STEPS else location
        for store in (join(folder, output_folders.COMPARISON_STORE), parent(cell.video)):
            if record := read_video_record(Storage(store), name_of(cell.video).removesuffix(".mp4")):
                return record.values.get("preview:1")  # the feature's name and version
        return None

    previews = concurrently(preview, summary.cells)
    cells = [dict(cell, preview=video) for cell, video in zip(summary.cells, previews, strict=True)]
    return dict(
        summary,
        grids=[_grid(run, expert, cells) for expert in summary.choices],
        has_strengths=any(cell.strength != 1 for cell in summary.cells),
        run=run.location,
        command=run.with_present_paths(summary.command),
        export_command=run.with_present_paths(summary.export_command or ""),
    )


def _grid(run: ComparedRun, expert: Expert | None, cells: list[dict[str, Any]]) -> dict[str, Any]:
    """Gather one expert's videos, in a row for each prompt and strength, and the charts of its steps."""
    choice = run.summary.choices[expert]
    by_row = defaultdict[tuple[int, float], list[dict[str, Any]]](list)
    for cell in cells:
        if cell["expert"] == expert:
            by_row[cell["prompt"], cell["strength"]].append(cell)
    rows = [
        {"prompt": run.summary.prompts[prompt], "strength": strength, "cells": by_row[prompt, strength]}
        for prompt, strength in sorted(by_row)
    ]
    series = _comparison_series(choice)
    return dict(
        choice,
        expert=expert,
        rows=rows,
        headline=headline(expert, choice),
        trade_off=choice.trade_off(),
        charts={title: _chart_by_step(lines, label, choice.best_step) for title, label, lines in series},
        choosable=run.choosable[expert],
        chosen=run.chosen.get(expert),
    )


def judgement_section(location: str, settings: ReportSettings) -> dict[str, Any]:
    summary = JudgingSummary.model_validate(json.loads(Storage(location).read(output_folders.JUDGEMENT_FILE)))

    def preview(video: str) -> str | None:
        """Look in this folder's store first, since the folder may have moved, and then at the video's stored path."""
        for store in (Storage(join(location, output_folders.JUDGEMENT_STORE)), Storage(parent(video))):
            if store.size(name_of(video)):
                return PreviewVideo.from_mp4(store.read(name_of(video))).video()
        return None

    rows = []
    for prompt in evenly_spaced(range(len(summary.prompts)), math.ceil(settings.previews / _SEEDS_SHOWN)):
        seeds = [
            {name: preview(scores.videos[prompt][seed]) for name, scores in summary.scores.items()}
            for seed in range(_SEEDS_SHOWN)
        ]
        rows.append({"prompt": summary.prompts[prompt], "seeds": seeds})
    return dict(summary, rows=rows, metrics=list(summary.scores["student"].metrics))


def _comparison_series(choice: StepChoice) -> Iterator[tuple[str, str, Mapping[str, charts.Series]]]:
    """Yield the title, the y label and the lines of each chart: the held-out losses, and then each of --metrics."""
    if losses := choice.held_out_loss:
        steps = list(losses)
        yield "Held-out loss", "loss", {"": (steps, [fmean(levels) for levels in losses.values()])}
        relative = {
            f"σ {sigma:.2f}": (steps, [losses[step][level] / losses[0][level] for step in steps])
            for level, sigma in enumerate(choice.sigmas)
        }
        yield "Held-out loss by noise level, relative to the base model's", "relative loss", relative
    for name in dict.fromkeys(name for means in choice.metrics.values() for name in means):
        by_step = {step: means[name] for step, means in choice.metrics.items() if name in means}
        yield f"Mean {name}", name, {"": (list(by_step), list(by_step.values()))}


def _chart_by_step(series: Mapping[str, charts.Series], y_label: str, best_step: int) -> str:
    """Chart values by step, on an axis fitted to them. Losses differ by a few percent, which an axis from 0 hides."""
    values = [value for _, line in series.values() for value in line]
    margin = 0.1 * (max(values) - min(values)) or 0.01
    span = min(values) - margin, max(values) + margin
    steps = sorted({int(step) for steps, _ in series.values() for step in steps})
    return charts.lines(series, "step", y_label, ticks=steps, best=best_step, span=span)
