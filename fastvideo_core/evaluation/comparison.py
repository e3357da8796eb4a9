"""`fvflow compare`: generates the same prompts with a training run's snapshots, and picks the best snapshot.

A pair's experts work at different noise levels, so each has a loss of its own, and a grid of its own in which the other
expert stays at one step. The videos therefore grow with the sum of the experts' snapshots, and not with their product.
"""

import json
import logging
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from fastvideo_core.config.settings import flag
from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.best_step import Losses, rank_steps, step_of_lowest_loss
from fastvideo_core.evaluation.command_settings import ComparisonSettings
from fastvideo_core.evaluation.comparison_summary import ComparisonSummary, GridCell, StepChoice, choice_of_pair
from fastvideo_core.evaluation.copies import Outline
from fastvideo_core.evaluation.output_folders import COMPARISON_FILE, COMPARISON_STORE, SOME_STEPS, check_result_folder
from fastvideo_core.evaluation.row_cases import case_from_row
from fastvideo_core.evaluation.snapshots import Column, TrainedRun, open_run, with_step
from fastvideo_core.evaluation.training_clips import TrainingClips, VideoTraits, reference_rows
from fastvideo_core.evaluation.video_features import add_features, model_locations, open_features
from fastvideo_core.executor import Executor, Pool
from fastvideo_core.files.backoff import storage_errors
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.prompts.prompt_file import read_listed_prompts
from fastvideo_core.keys import key_of
from fastvideo_core.measures.features import FeatureStore
from fastvideo_core.media.encoding import PreviewVideo
from fastvideo_core.models.defaults import apply_shift
from fastvideo_core.models.exports import read_json_object, read_metadata
from fastvideo_core.models.lora.experts import EXPERTS, Expert
from fastvideo_core.models.lora.files import open_loras
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.controls import with_control_of
from fastvideo_core.sampling.draft_requests import Drafts
from fastvideo_core.sampling.metrics import MeasuredVideo, VideoFeature
from fastvideo_core.sampling.prompts import prompt_cases, with_seeds
from fastvideo_core.sampling.record import SamplingRecord
from fastvideo_core.sampling.results import mean_metrics, video_metrics
from fastvideo_core.sampling.row_checks import check_student_settings
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.video_jobs import make_videos, video_workers
from fastvideo_core.sampling.video_store import VideoRequest, VideoStore, key_of_video
from fastvideo_core.training.chosen_step import Steps, write_chosen_step

if TYPE_CHECKING:
    from fastvideo_core.evaluation.comparison_worker import ComparisonWorker

log = logging.getLogger(__name__)

_WORKER = "fastvideo_core.evaluation.comparison_worker:ComparisonWorker"
_DEFAULT_SNAPSHOTS = 8
_ROWS_OF_EACH_KIND = 2  # held-out captions, and training captions, to use when no prompt is given
_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)  # of the training's noise levels, at which the loss is measured
_FEW_STEPS = 12  # with extra LoRAs and at most this many sampling steps, the loss is measured at those steps
_SAMPLING_FLAGS = (
    "num_inference_steps",
    "sigmas",
    "guidance_scale",
    "guidance_scale_2",
    "flow_shift",
    "solver",
    "base_precision",
)
_CACHE_VERSION = 1  # of the stored losses and outlines (the small fingerprints that copies.py compares)

GridRequests = Mapping[tuple[Column, float, int], VideoRequest]  # by steps, strength and prompt


class _PagePreview(VideoFeature):
    """A small copy of a video for the report. It is stored, since a grid has dozens, and each is slow to encode."""

    def compute(self, video: MeasuredVideo) -> str:
        panes = [video.frames] if video.control is None else [video.frames, video.control]
        return PreviewVideo.from_frames(np.concatenate(panes, axis=2), video.fps, video.sound).video()


@dataclass(frozen=True)
class ComparisonPlan:
    """A run's models, and the cases that each generates. Losses and outlines are stored as KEY.json beside videos."""

    settings: ComparisonSettings
    output_dir: str
    store: VideoStore
    run: TrainedRun
    cases: list[Case]
    sigmas: list[list[float]]  # for each series of snapshots, the noise levels at which its held-out loss is measured
    loss_keys: list[dict[int, str]]  # for each series and by step, the store's key for the losses
    outline: Outline
    outlines_key: str | None  # the store's key for the training clips' outlines
    features: FeatureStore

    def requests(self, columns: Iterable[Column], drafts: Drafts | None = None) -> GridRequests:
        """Request the videos of these steps, in an order in which a worker seldom changes its model."""
        requests = {}
        for column, strength in product(sorted(columns), dict.fromkeys(self.settings.strengths)):
            model = self.run.model(column, strength)
            weights_hash = model.weights_key()
            for case in self.cases:
                key = key_of_video(self.settings, model, weights_hash, case)
                label = f"step {_as_steps(column)}, prompt {case.number}"
                request = VideoRequest(key, label, self.settings, model, case)
                requests[column, strength, case.number] = drafts.applied_to(request) if drafts else request
        return requests

    def grid(self, series: int, steps: set[int], held: Column, drafts: Drafts) -> GridRequests:
        """Request the base model's videos, and those of one series' steps while any other expert stays as `held`."""
        return self.requests({self.run.untrained, *(with_step(held, series, step) for step in steps)}, drafts)

    def drafts(self, last: Column) -> Drafts:
        """Measure on the base model and on the snapshot furthest from it. Every model then skips the same steps."""
        if not self.settings.draft:
            return Drafts.of(self.store, [])
        strongest = max(self.settings.strengths, key=abs)
        requests = self.requests({self.run.untrained, last}).items()
        return Drafts.of(self.store, [request for (_, strength, _), request in requests if strength == strongest])

    def stored_losses(self) -> list[Losses]:
        """Return each series' losses, of those steps that have been measured."""
        stored = set(self.store.storage.children())
        return [
            {step: self.read(key) for step, key in keys.items() if f"{key}.json" in stored} for keys in self.loss_keys
        ]

    def read(self, key: str) -> Any:
        return json.loads(self.store.storage.read(f"{key}.json"))

    def write(self, key: str, value: Any) -> None:
        self.store.storage.write(f"{key}.json", json.dumps(value).encode())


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


def plan_comparison(settings: ComparisonSettings) -> ComparisonPlan:
    run = open_run(settings.run, settings.cache, settings.model_path)
    is_own_lora = bool(settings.lora)
    settings = settings.with_sampling_of(run.settings).model_copy(update={"model_path": run.base.name})
    try:
        extra_loras = open_loras(settings.lora, settings.cache)
    except RequestError as error:
        if is_own_lora:
            raise
        remedy = "The run sampled with it. Give its new place as --lora, or give --inherit-sampling false."
        raise RequestError(f"{error} {remedy}") from None
    run = run.sampled_with(extra_loras, settings.VSA_sparsity, settings.cache)
    run = replace(run, base=run.base.with_audio_as_trained(settings.with_audio))
    output_dir = settings.output_folder
    check_result_folder(output_dir, "`fvflow compare`", COMPARISON_STORE, COMPARISON_FILE)
    _check_steps(settings.steps, run)
    if not run.settings.lora_training and settings.strengths != (1,):
        raise RequestError("Only a LoRA has a strength. Leave out --strengths.")
    run = replace(run, base=with_control_of(run.base, run.model(run.untrained)))  # an extra LoRA may take one
    cases = with_seeds(_cases(settings, run), settings.seed)
    sigmas = [_noise_levels(settings, run, series.expert, cases[0]) for series in run.series]
    outline = Outline(run.base.starts_from_image)
    required = {"preview": _PagePreview(), outline.name: outline}
    store = VideoStore.of(settings, join(output_dir, COMPARISON_STORE), required)
    loss_keys = []
    for number, series in enumerate(run.series):
        steps = (0, *series.models) if run.held_out else ()
        weights = {step: run.model_for_loss(number, step).weights_key() for step in steps}
        loss_keys.append({step: _key_of_losses(settings, run, weights[step], sigmas[number]) for step in steps})
    outlines_key = key_of(_CACHE_VERSION, [row.key for row in run.trained]) if run.trained else None
    features = open_features(store.root, settings, run.base, settings.cache)
    return ComparisonPlan(settings, output_dir, store, run, cases, sigmas, loss_keys, outline, outlines_key, features)


def _check_steps(steps: Sequence[int], run: TrainedRun) -> None:
    """Refuse a step that no expert has, and steps of which an expert has none."""
    unknown = set(steps).difference(*(series.models for series in run.series))
    for series in run.series:
        if steps and (unknown or series.models.keys().isdisjoint(steps)):
            available = ", ".join(map(str, series.models))
            scope = f" of the {series.expert}-noise expert" if run.is_pair else ""
            raise RequestError(f"There is no snapshot{scope} of step {min(unknown or steps)}. Choose from {available}.")


def _steps_to_show(plan: ComparisonPlan, losses: Sequence[Losses]) -> tuple[list[set[int]], Column]:
    """Return the steps of each series' grid, and the best of them by the losses so far, or else the last."""
    shown = []
    held = []
    for series, by_step in zip(plan.run.series, losses, strict=True):
        steps = set(plan.settings.steps or evenly_spaced(list(series.models), _DEFAULT_SNAPSHOTS))
        steps &= series.models.keys()
        best = max(steps)
        if by_step.keys() >= series.models.keys():
            best = step_of_lowest_loss(by_step, steps if plan.settings.steps else series.models)
        shown.append(steps | {best})
        held.append(best)
    return shown, tuple(held)


def _noise_levels(settings: ComparisonSettings, run: TrainedRun, expert: Expert | None, case: Case) -> list[float]:
    """Return the noise levels of an expert's losses, from low to high.

    A LoRA for few steps knows only the levels of those steps, so they are used. Otherwise they spread as in training.
    """
    base = run.base
    stepping = settings.with_options(case.options).stepping(base, case.steps, case.window.height, case.window.width)
    if run.extra_loras and stepping.steps <= _FEW_STEPS and stepping.solver != "scheduler":
        components = [base.transformers[EXPERTS.index(expert)]] if expert else base.transformers
        if levels := [sigma for sigma in stepping.levels(base) if base.expert_at(sigma) in components]:
            return sorted(levels)
    shift = run.settings.flow_shift or base.defaults.training_shift or base.defaults.sampling_shift
    low = 0.0
    high = 1.0
    boundary = base.family.boundary(base) if expert else None
    if boundary:
        edge = apply_shift(boundary, 1 / shift)  # the boundary between the experts, before the shift
        low, high = (edge, 1.0) if expert == "high" else (0.0, edge)
    return [apply_shift(low + (high - low) * quantile, shift) for quantile in _QUANTILES]


def _key_of_losses(settings: ComparisonSettings, run: TrainedRun, weights_hash: str, sigmas: list[float]) -> str:
    inputs = [weights_hash, [row.key for row in run.held_out], sigmas, settings.transformer_precision, settings.seed]
    if run.keeps_first_frame:
        inputs.append("given the first frame")
    if settings.base_precision:
        inputs.append(settings.base_precision)
    return key_of(_CACHE_VERSION, *inputs)


def _cases(settings: ComparisonSettings, run: TrainedRun) -> list[Case]:
    """Build the cases. Without prompts, held-out captions test new content, and trained captions test for copying."""
    if settings.prompt or settings.prompt_file:
        return [replace(case, origin="your prompt") for case in prompt_cases(settings, run.base)]
    if listed := settings.inherited_prompts(run.settings):
        cases = prompt_cases(settings, run.base, read_listed_prompts(listed))
        return [replace(case, origin="a prompt of the run") for case in cases]
    if not run.trained:
        raise RequestError("The run's dataset is gone, so it has no captions to offer. Give --prompt or --prompt-file.")
    if settings.images:
        raise RequestError(
            "--image is the first frame of your own prompts, and --last-image and --keyframe "
            "are later ones. Give --prompt too, or leave them out."
        )
    if settings.control or settings.compute_control:
        raise RequestError("--control and --compute-control are for your own prompts. Give --prompt too, or neither.")
    settings.guidance_for(run.base)  # refuses guidance scales that do not suit the model
    if student := Student.of(run.base):
        check_student_settings(settings, run.base, student)
    held_out = evenly_spaced(run.held_out, _ROWS_OF_EACH_KIND)
    trained = evenly_spaced(run.trained, 2 * _ROWS_OF_EACH_KIND - len(held_out))
    cases = [case_from_row(row, "a held-out caption", settings, run.base) for row in held_out]
    return cases + [case_from_row(row, "a training caption", settings, run.base) for row in trained]


def _measure_rows(plan: ComparisonPlan, pool: Pool["ComparisonWorker"]) -> None:
    """Store the training clips' outlines and features, and each snapshot's held-out losses, unless they are there."""
    run = plan.run
    references = reference_rows(run.trained)
    missing = concurrently(lambda row: plan.features.missing(row.key), references)
    unmeasured = [row for row, kinds in zip(references, missing, strict=True) if kinds]
    stored = set(plan.store.storage.children())
    lacks_outlines = bool(plan.outlines_key) and f"{plan.outlines_key}.json" not in stored

    def measure(worker: "ComparisonWorker", job: tuple[int, int] | None) -> None:
        if job:
            series, step = job
            model = run.model_for_loss(series, step)
            losses = worker.losses(plan.settings, model, run.held_out, plan.sigmas[series], run.keeps_first_frame)
            plan.write(plan.loss_keys[series][step], losses)
            return
        if plan.outlines_key and lacks_outlines:
            plan.write(plan.outlines_key, worker.outlines(run.base, run.trained, plan.outline))
        if unmeasured:
            worker.add_clip_features(plan.features, plan.settings, run.model(run.untrained), unmeasured)

    def name(job: tuple[int, int] | None) -> str:
        if not job:
            return "compare training clips"
        series, step = job
        return f"compare {EXPERTS[series]} step {step}, losses" if run.is_pair else f"compare step {step}, losses"

    jobs: list[tuple[int, int] | None] = [None] if lacks_outlines or unmeasured else []  # None measures the clips
    for series, by_step in enumerate(plan.loss_keys):
        jobs += [(series, step) for step, key in by_step.items() if f"{key}.json" not in stored]
    pool.map(measure, jobs, label="compare losses", name=name)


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
    export = shlex.join(["fvflow", "export", plan.settings.run, "--step", str(_as_steps(best))])
    earlier = read_json_object(plan.output_dir, COMPARISON_FILE)
    is_excerpt = bool(plan.settings.steps and earlier and earlier.get("has_all_steps", True))
    folder = join(plan.output_dir, SOME_STEPS) if is_excerpt else plan.output_dir
    summary = ComparisonSummary(
        **dict(choice_of_pair(*choices) if run.is_pair else choices[0]),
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
        write_chosen_step(run.location, _as_steps(best))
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


def _as_steps(column: Column) -> Steps:
    return Steps(column[0], column[-1])


def _sampling_flags(plan: ComparisonPlan) -> str:
    """Spell the extra LoRAs and the given sampling settings as `fvflow generate` takes them."""
    words = [word for lora in plan.run.extra_loras for word in ("--lora", lora.as_argument)]
    for name in _SAMPLING_FLAGS:
        value = getattr(plan.settings, name)
        if value not in (None, ()):
            parts = value if isinstance(value, tuple) else (value,)
            words += [flag(name), ",".join(str(part).removesuffix(".0") for part in parts)]
    return shlex.join(words)
