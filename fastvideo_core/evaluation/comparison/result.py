"""Judging a comparison whose jobs are done, and writing its page."""

import math
import shlex
from collections.abc import Sequence
from statistics import fmean, stdev

from pydantic import BaseModel

from fastvideo_core.evaluation.comparison.copies import TrainingClips
from fastvideo_core.evaluation.comparison.plan import ComparisonPlan, Losses, lowest, mean_loss
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.report.comparison import COMPARISON
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import WithoutModel


class Cell(BaseModel, frozen=True):
    """One video of the grid. Step 0 is the base model."""

    prompt: int  # its place among the prompts
    step: int
    strength: float
    video: str
    nearest_clip: str | None = None  # among those that were trained on
    likeness: float | None = None  # to that, from -1 to 1
    is_copy: bool = False


class ComparisonSummary(BaseModel, frozen=True):
    """What a comparison found, as its comparison.json has it."""

    best_step: int
    best_snapshots: list[str]  # its folder, or a pair's two
    command: str  # that generates with it
    basis: str  # what that choice rests on
    warnings: list[str]
    prompts: list[dict[str, str]]  # each one's `text` and `origin`
    cells: list[Cell]
    generated: int
    reused: int
    sigmas: list[float]
    held_out_loss: dict[int, list[float]]  # by step, at each of the sigmas
    run: str
    report: str


def finish_comparison(plan: ComparisonPlan) -> ComparisonSummary:
    results = dict(zip((job.key for job in plan.jobs), concurrently(plan.read, plan.jobs), strict=True))
    losses = plan.losses()
    clips = next((TrainingClips(results[job.key]) for job in plan.jobs if job.kind == "clips"), None)
    videos = [(job, job.case.number, results[job.key]["outline"]) for job in plan.jobs if job.case]
    of_the_base = {prompt: outline for job, prompt, outline in videos if not job.step}
    cells = [
        Cell(
            prompt=prompt,
            step=job.step,
            strength=job.strength,
            video=join(plan.results.root, f"{job.key}.mp4"),
            **(clips.nearest(outline, of_the_base[prompt]) if clips else {}),
        )
        for job, prompt, outline in videos
    ]
    copies = [cell for cell in cells if cell.is_copy]
    step, basis = _by_loss(losses) if losses else _by_copies(sorted({cell.step for cell in cells} - {0}), copies)
    generated = sum(job.kind == "video" for job in plan.pending)
    summary = ComparisonSummary(
        best_step=step,
        best_snapshots=plan.run.places[step],
        command="fvflow generate --model-path " + " --lora ".join(map(shlex.quote, plan.run.places[step])),
        basis=basis,
        warnings=[*_copy_warning(copies, step), *_base_warning(losses, step)],
        prompts=[{"text": case.caption, "origin": case.origin} for case in plan.cases],
        cells=cells,
        generated=generated,
        reused=len({cell.video for cell in cells}) - generated,
        sigmas=plan.sigmas,
        held_out_loss={at: [fmean(level) for level in zip(*rows, strict=True)] for at, rows in losses.items()},
        run=plan.run.location,
        report=join(plan.output_dir, "report.html"),
    )
    Storage(plan.output_dir).write(COMPARISON, summary.model_dump_json(indent=2).encode())
    write_report(plan.output_dir, WithoutModel())
    return summary


def _by_loss(losses: Losses) -> tuple[int, str]:
    steps = [step for step in losses if step]
    best, count = lowest(losses), len(losses[0])
    basis = (
        f"It has the lowest loss on {count} held-out sample{'s' * (count > 1)}, at {len(losses[0][0])} noise levels: "
        f"{mean_loss(losses[best]):.4f}, against the base model's {mean_loss(losses[0]):.4f}."
    )
    if count < 3:
        basis += " So few cannot tell chance from a difference."
    elif tied := [str(step) for step in steps if step != best and _is_tied(losses[step], losses[best])]:
        basis += f" Within two standard errors, these steps are as good: {', '.join(tied)}."
    if best == steps[-1]:
        basis += " It is the last, so more steps may do better."
    return best, f"{basis} The loss does not see looks, so watch its neighbours too."


def _is_tied(rows: Sequence[Sequence[float]], best: Sequence[Sequence[float]]) -> bool:
    gaps = [fmean(one) - fmean(other) for one, other in zip(rows, best, strict=True)]
    return all(map(math.isfinite, gaps)) and fmean(gaps) <= 2 * stdev(gaps) / math.sqrt(len(gaps))


def _by_copies(steps: Sequence[int], copies: Sequence[Cell]) -> tuple[int, str]:
    before = [step for step in steps if all(step < cell.step for cell in copies)]
    reason = "It is the first, and already copies training clips"
    if before:
        reason = "It is the last before the videos copy training clips" if copies else "It is simply the last"
    remedy = "That is a weak ground. To measure it, train with --held-out-samples."
    return (before or steps[:1])[-1], f"{reason}, since the run has no held-out loss. {remedy}"


def _copy_warning(copies: Sequence[Cell], best: int) -> list[str]:
    if not copies:
        return []
    first = min(copies, key=lambda cell: cell.step)
    remedy = "Take an earlier step" if first.step > best else "Take an earlier step or a lower strength"
    return [
        f"From step {first.step}, videos have become copies of training clips: {len(copies)} of them, such as one of "
        f"{first.nearest_clip}. {remedy}, or train on more clips."
    ]


def _base_warning(losses: Losses, best: int) -> list[str]:
    is_worse = losses and mean_loss(losses[best]) >= mean_loss(losses[0])
    said = "No snapshot has a lower held-out loss than the base model. Take earlier ones, or lower --learning-rate."
    return [said] if is_worse else []
