"""`fvflow compare`: generates the same prompts with a training run's snapshots, and picks the best snapshot.

A pair's experts work at different noise levels, so each has a loss of its own, and a grid of its own in which the other
expert stays at one step. The videos therefore grow with the sum of the experts' snapshots, and not with their product.
"""

import logging
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any

from fastvideo_core.config.settings import flag
from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.evaluation.best_step import Losses, rank_steps, step_of_lowest_loss
from fastvideo_core.evaluation.command_settings import ComparisonSettings
from fastvideo_core.evaluation.comparison_plan import ComparisonPlan, GridRequests, plan_comparison
from fastvideo_core.evaluation.comparison_summary import ComparisonSummary, GridCell, StepChoice, choice_of_pair
from fastvideo_core.evaluation.output_folders import COMPARISON_FILE, SOME_STEPS
from fastvideo_core.evaluation.snapshots import Column, as_steps, with_step
from fastvideo_core.evaluation.training_clips import CLIP_FEATURES, TrainingClips, VideoTraits, reference_rows
from fastvideo_core.evaluation.video_features import add_features, model_locations
from fastvideo_core.executor import Executor, Pool
from fastvideo_core.files.backoff import storage_errors
from fastvideo_core.files.fetch import concurrently, filter_concurrently
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.exports import read_json_object, read_metadata
from fastvideo_core.models.lora.adding import other_base_warnings
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.sampling.draft_requests import Drafts
from fastvideo_core.sampling.record import SamplingRecord
from fastvideo_core.sampling.results import mean_metrics, video_metrics
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.video_jobs import make_videos, video_workers
from fastvideo_core.sampling.video_store import VideoRequest
from fastvideo_core.training.chosen_step import write_chosen_step

if TYPE_CHECKING:
    from fastvideo_core.evaluation.comparison_worker import ComparisonWorker

log = logging.getLogger(__name__)

_WORKER = "fastvideo_core.evaluation.comparison_worker:ComparisonWorker"
DEFAULT_SNAPSHOTS = 8
_SAMPLING_FLAGS = (
    "num_inference_steps",
    "sigmas",
    "guidance_scale",
    "guidance_scale_2",
    "flow_shift",
    "solver",
    "base_precision",
)


def compare_run(settings: ComparisonSettings, executor: Executor) -> ComparisonSummary:
    """Measure the held-out losses, generate the videos of the steps to show, and write comparison.json."""
    plan = executor.step("plan comparison", lambda: plan_comparison(ComparisonSettings.extract_from(settings)))
    run = plan.run
    shown, _ = _steps_to_show(plan, [{} for _ in run.series])
    drafts = plan.drafts(tuple(map(max, shown)))
    shown, held = _steps_to_show(plan, plan.stored_losses())
    likely = [
        request for series, steps in enumerate(shown) for request in plan.grid(series, steps, held, drafts).values()
    ]
    pending = plan.store.incomplete(likely)
    # The best step is not known yet and may need any case, so include step 0's requests, which cover every case.
    expected = [*plan.requests({run.untrained}).values(), *pending, *drafts.unmeasured_probes]
    other_paths = [run.location, *(row.dataset for row in run.trained), *model_locations(plan.features)]
    base = run.model(run.untrained)
    workers = video_workers(plan.store, expected, base, class_name=_WORKER, other_paths=other_paths)
    choices = []
    cells = []
    keys = set[str]()
    with executor.pool(workers, len(pending)) as pool:
        _measure_rows(plan, pool)
        losses = plan.stored_losses()
        clips = TrainingClips(plan.features, run.trained, plan.read(plan.outlines_key) if plan.outlines_key else [])
        shown, held = _steps_to_show(plan, losses)
        measured_keys = drafts.measure(pool, "compare")
        generated = 0
        for series, steps in enumerate(shown):
            requests = plan.grid(series, steps, held, drafts)
            generated += make_videos(pool, plan.store.incomplete(list(requests.values())), "compare")
            add_features(pool, plan.features, list(requests.values()), "compare")
            keys |= {request.key for request in requests.values()}
            grid = _cells(plan, series, requests, clips)
            cells += grid
            choices.append(_choose(plan, series, grid, losses[series], held))
            held = with_step(held, series, choices[-1].best_step)  # for the next expert's grid
    generated += len(measured_keys & keys)
    return executor.step("name the best step", lambda: _finish_comparison(plan, choices, cells, generated, drafts))


def _steps_to_show(plan: ComparisonPlan, losses: Sequence[Losses]) -> tuple[list[set[int]], Column]:
    """Return the steps of each series' grid, and the best of them by the losses so far, or else the last."""
    shown = []
    held = []
    for series, by_step in zip(plan.run.series, losses, strict=True):
        steps = set(plan.settings.steps or evenly_spaced(list(series.models), DEFAULT_SNAPSHOTS))
        steps &= series.models.keys()
        best = max(steps)
        if by_step.keys() >= series.models.keys():
            best = step_of_lowest_loss(by_step, steps if plan.settings.steps else series.models)
        shown.append(steps | {best})
        held.append(best)
    return shown, tuple(held)


def _measure_rows(plan: ComparisonPlan, pool: Pool["ComparisonWorker"]) -> None:
    """Store the training clips' outlines and features, and each snapshot's held-out losses, unless they are there."""
    run = plan.run
    unmeasured = filter_concurrently(
        lambda row: plan.features.missing(row.key, CLIP_FEATURES), reference_rows(run.trained)
    )
    stored = set(plan.store.storage.children())
    lacks_outlines = bool(plan.outlines_key) and f"{plan.outlines_key}.json" not in stored

    def measure_clips(worker: "ComparisonWorker") -> None:
        if plan.outlines_key and lacks_outlines:
            plan.write(plan.outlines_key, worker.outlines(run.base, run.trained, plan.outline))
        if unmeasured:
            worker.add_clip_features(plan.features, plan.settings, run.model(run.untrained), unmeasured)

    def measure_losses(series: int, step: int, worker: "ComparisonWorker") -> None:
        model = run.model_for_loss(series, step)
        losses = worker.losses(plan.settings, model, run.held_out, plan.sigmas[series], run.keeps_first_frame)
        plan.write(plan.loss_keys[series][step], losses)

    jobs: dict[str, Callable[[ComparisonWorker], None]] = {}  # by name
    if lacks_outlines or unmeasured:
        jobs["compare training clips"] = measure_clips
    for series, keys in enumerate(plan.loss_keys):
        subject = f"{EXPERTS[series]} step" if run.is_pair else "step"
        for step, key in keys.items():
            if f"{key}.json" not in stored:
                jobs[f"compare {subject} {step}, losses"] = partial(measure_losses, series, step)
    pool.map(lambda worker, name: jobs[name](worker), list(jobs), label="compare losses", name=str)


def _cells(plan: ComparisonPlan, series: int, requests: GridRequests, clips: TrainingClips) -> list[GridCell]:
    store = plan.store
    stored = concurrently(lambda request: store.values(request, store.record(request)), list(requests.values()))
    values = dict(zip(requests, stored, strict=True))
    read = concurrently(lambda request: plan.features.read(request.key, request.case.caption), list(requests.values()))
    traits = {
        place: VideoTraits(features, values[place][plan.outline.name])
        for place, features in zip(requests, read, strict=True)
    }
    expert = EXPERTS[series] if plan.run.is_pair else None
    cells = []
    for (column, strength, prompt), request in requests.items():
        of_base = traits[plan.run.untrained, strength, prompt]
        measured = clips.measure(traits[column, strength, prompt], of_base, request.case)
        metrics = video_metrics(values[column, strength, prompt], store.user_metrics)
        video: dict[str, Any] = {"video": store.mp4(request), "draft": bool(request.draft_steps), "metrics": metrics}
        video["beside_control"] = store.mp4_beside_control(request)
        video["sampling"] = _sampling_record(plan, request, column)
        cells.append(GridCell(prompt=prompt, step=column[series], expert=expert, strength=strength, **video | measured))
    return cells


def _sampling_record(plan: ComparisonPlan, request: VideoRequest, column: Column) -> SamplingRecord:
    folders = [series.folders[step] for series, step in zip(plan.run.series, column, strict=True) if step]
    return SamplingRecord.of(
        plan.settings,
        request.model,
        request.case,
        Student.of(request.model),
        extra_loras=plan.run.extra_loras,
        snapshots=list(map(read_metadata, folders)),
    )


def _choose(plan: ComparisonPlan, series: int, cells: Sequence[GridCell], losses: Losses, held: Column) -> StepChoice:
    steps = sorted({cell.step for cell in cells})
    metrics = {step: mean_metrics(cell.metrics for cell in cells if cell.step == step) for step in steps}
    return StepChoice(
        **dict(rank_steps(cells, losses)),
        other_step=held[1 - series] if plan.run.is_pair else None,
        sigmas=plan.sigmas[series],
        held_out_loss={step: [fmean(level) for level in zip(*rows, strict=True)] for step, rows in losses.items()},
        metrics=metrics if plan.store.user_metrics else {},
    )


def _finish_comparison(
    plan: ComparisonPlan, choices: Sequence[StepChoice], cells: list[GridCell], generated: int, drafts: Drafts
) -> ComparisonSummary:
    run = plan.run
    best = tuple(choice.best_step for choice in choices)
    snapshots = [series.folders[step] for series, step in zip(run.series, best, strict=True)]
    command = "fvflow generate --model-path " + " --lora ".join(map(shlex.quote, snapshots))
    sampling = _sampling_flags(plan)
    export = shlex.join(["fvflow", "export", plan.settings.run, "--step", str(as_steps(best))])
    earlier = read_json_object(plan.output_dir, COMPARISON_FILE)
    is_excerpt = bool(plan.settings.steps and earlier and earlier.get("has_all_steps", True))
    folder = join(plan.output_dir, SOME_STEPS) if is_excerpt else plan.output_dir
    choice = choice_of_pair(*choices) if run.is_pair else choices[0]
    warnings = [*other_base_warnings(run.model(run.untrained), plan.settings.cache), *choice.warnings]
    summary = ComparisonSummary(
        **dict(choice, warnings=warnings),
        experts=dict(zip(EXPERTS, choices, strict=True)) if run.is_pair else {},
        best_snapshots=snapshots,
        command=f"{command} {sampling}" if run.extra_loras else command,
        export_command=export if run.settings.lora_training else None,
        sampling=sampling,
        prompts=[{"text": case.caption, "origin": case.origin} for case in plan.cases],
        cells=cells,
        generated=generated,
        reused=len({cell.video for cell in cells}) - generated,
        run=run.location,
        report=join(folder, "report.html"),
        drafts=drafts.measurements,
        not_measured=_not_measured(plan),
        has_all_steps=not plan.settings.steps,
    )
    Storage(folder).write(COMPARISON_FILE, summary.model_dump_json(indent=2).encode())
    if is_excerpt:  # the comparison of the whole run keeps its page, and its best step stays the one to export
        return summary
    Storage(plan.output_dir).delete(f"{SOME_STEPS}/{COMPARISON_FILE}")
    try:
        write_chosen_step(run.location, as_steps(best))
    except storage_errors():
        log.warning("The best step is not recorded in %s, which cannot be written to.", run.location)
    return summary


def _not_measured(plan: ComparisonPlan) -> dict[str, str]:
    unavailable = plan.features.unavailable
    reasons = {"likeness": unavailable.get("picture_model"), "text_alignment": unavailable.get("text_model")}
    if not plan.run.trained:
        reasons |= dict.fromkeys(["likeness", "copying"], "The run's dataset cannot be read.")
    if all(case.has_control for case in plan.cases):
        reasons["copying"] = "A video that follows a clip's control should look like that clip."
    if all(case.window.frames == 1 for case in plan.cases):
        reasons["motion"] = "The samples are still pictures. To see whether the snapshots move, give --num-frames."
    return {name: reason for name, reason in reasons.items() if reason}


def _sampling_flags(plan: ComparisonPlan) -> str:
    """Spell the extra LoRAs and the given sampling settings as `fvflow generate` takes them."""
    words = [word for lora in plan.run.extra_loras for word in ("--lora", lora.as_argument)]
    for name in _SAMPLING_FLAGS:
        value = getattr(plan.settings, name)
        if value not in (None, ()):
            parts = value if isinstance(value, tuple) else (value,)
            words += [flag(name), ",".join(str(part).removesuffix(".0") for part in parts)]
    return shlex.join(words)
