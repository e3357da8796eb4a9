"""A comparison's grid, and the jobs that fill it. Each result is stored by all that decides it, and made once."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal, NamedTuple

from fastvideo_core.dataset.reader import open_dataset
from fastvideo_core.downsample import spaced
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.comparison.run import TrainedRun, open_run
from fastvideo_core.evaluation.comparison.settings import ComparisonSettings
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Window
from fastvideo_core.models.model import Model
from fastvideo_core.report.comparison import CELLS, COMPARISON
from fastvideo_core.report.result_folder import check_result_folder
from fastvideo_core.sampling.cases import Case, DatasetRow
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.row_checks import check_student_settings
from fastvideo_core.sampling.schedule import Student, shifted
from fastvideo_core.sampling.video_keys import key_of_video

_COLUMNS = 8
_ROWS_OF_EACH_KIND = 2
_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
_VERSION = 1  # of losses and of latents' outlines

Losses = Mapping[int, Sequence[Sequence[float]]]  # by step, row and noise level


class Job(NamedTuple):
    """One result, stored as `key`.json: a cell's video, a model's held-out losses, or the training clips' outlines."""

    kind: Literal["video", "losses", "clips"]
    key: str
    step: int = 0  # 0 is the base model
    strength: float = 1.0
    case: Case | None = None


@dataclass(frozen=True)
class ComparisonPlan:
    """A run's models, the cases that each generates, and what is not stored yet."""

    settings: ComparisonSettings
    output_dir: str
    run: TrainedRun
    cases: list[Case]
    sigmas: list[float]  # at which losses are taken
    possible: list[Job]  # with the videos of every step
    shown: frozenset[int]  # the steps that have videos
    stored: frozenset[str]  # the keys that were there at the start

    @property
    def jobs(self) -> list[Job]:
        return [job for job in self.possible if not job.case or job.step in self.shown]

    @property
    def pending(self) -> list[Job]:
        """In the order of the models, so that a worker changes them seldom."""
        return list({job.key: job for job in self.jobs if job.key not in self.stored}.values())

    @property
    def results(self) -> Storage:
        return Storage(join(self.output_dir, CELLS))

    def model(self, job: Job) -> Model:
        return _at(self.run, job.step, job.strength)

    def losses(self) -> Losses:
        return {job.step: self.read(job) for job in self.jobs if job.kind == "losses"}

    def with_best_step(self) -> "ComparisonPlan":
        """Once the losses are stored, also show the step that has the lowest, unless the user has chosen the steps."""
        is_known = self.run.held_out and not self.settings.steps
        return replace(self, shown=self.shown | {lowest(self.losses())}) if is_known else self

    def fill(self, do: Callable[[list[Job]], None]) -> "ComparisonPlan":
        """Have all jobs done, in up to two rounds, and return the plan that they complete."""
        do(first := self.pending)
        whole, done = self.with_best_step(), {job.key for job in first}
        do([job for job in whole.pending if job.key not in done])
        return whole

    def read(self, job: Job) -> Any:
        return json.loads(self.results.read(f"{job.key}.json"))


def mean_loss(rows: Sequence[Sequence[float]]) -> float:
    mean = fmean(map(fmean, rows))
    return mean if math.isfinite(mean) else math.inf


def lowest(losses: Losses) -> int:
    return min((step for step in losses if step), key=lambda step: mean_loss(losses[step]))


def plan_comparison(settings: ComparisonSettings) -> ComparisonPlan:
    run = open_run(settings.run, settings.cache, settings.model_path)
    settings = settings.model_copy(update={"model_path": run.base.name})
    output_dir = settings.output_dir or join(settings.run, "comparison")
    check_result_folder(output_dir, CELLS, COMPARISON)
    if missing := sorted({*settings.steps} - run.snapshots.keys()):
        raise RequestError(
            f"There is no snapshot of step {missing[0]}. Choose from {', '.join(map(str, run.snapshots))}."
        )
    if not run.settings.lora_training and settings.strengths != (1,):
        raise RequestError("Only a LoRA has a strength. Leave out --strengths.")
    cases = [
        replace(case, number=at, seed=settings.seed + at if case.seed is None else case.seed)
        for at, case in enumerate(_cases(settings, run))
    ]
    sigmas = _noise_levels(run)
    shown = frozenset((0, *(settings.steps or spaced(list(run.snapshots), _COLUMNS))))

    jobs = [Job("clips", key_of(_VERSION, [row.key for row in run.trained]))] if run.trained else []
    for step in (0, *run.snapshots):
        for strength in dict.fromkeys((1.0, *settings.strengths)):
            model = _at(run, step, strength)
            weights = model.weights_key()
            if run.held_out and strength == 1:
                jobs.append(Job("losses", _key_of_losses(settings, run, weights, sigmas), step))
            if strength in settings.strengths:
                keys = (key_of_video(settings, model, weights, case) for case in cases)
                jobs += [Job("video", key, step, strength, case) for key, case in zip(keys, cases, strict=True)]
    files = set(Storage(join(output_dir, CELLS)).children())
    stored = (job.key for job in jobs if f"{job.key}.json" in files and (not job.case or f"{job.key}.mp4" in files))
    return ComparisonPlan(settings, output_dir, run, cases, sigmas, jobs, shown, frozenset(stored))


def _noise_levels(run: TrainedRun) -> list[float]:
    """Spread the levels as training does. A run of one expert has only those on its side of the boundary."""
    shift = run.settings.flow_shift or run.base.defaults.training_shift or run.base.defaults.sampling_shift
    low, high = 0.0, 1.0
    if run.expert and (boundary := run.base.family.boundary(run.base)):
        edge = shifted(boundary, 1 / shift)
        low, high = (edge, 1.0) if run.expert == "high" else (0.0, edge)
    return [shifted(low + (high - low) * quantile, shift) for quantile in _QUANTILES]


def _key_of_losses(settings: ComparisonSettings, run: TrainedRun, weights: str, sigmas: list[float]) -> str:
    inputs = [weights, [row.key for row in run.held_out], sigmas, settings.transformer_precision, settings.seed]
    if run.keeps_first_frame:
        inputs.append("given the first frame")
    return key_of(_VERSION, *inputs)


def _at(run: TrainedRun, step: int, strength: float) -> Model:
    model = run.snapshots[step] if step else run.base
    return replace(model, loras=tuple(replace(each, strength=strength) for each in model.loras))


def _cases(settings: ComparisonSettings, run: TrainedRun) -> list[Case]:
    """Without prompts, held-out captions show what the model makes of new ones, and trained ones whether it copies."""
    if settings.prompt or settings.prompt_file:
        return [replace(case, origin="your prompt") for case in prompt_cases(settings, run.base)]
    if not run.trained:
        raise RequestError("The run's dataset is gone, so it has no captions to offer. Give --prompt or --prompt-file.")
    if settings.image or settings.last_image:
        raise RequestError("--image is the first frame of your own prompts. Give --prompt too, or leave it out.")
    settings.guidance_for(run.base)
    if student := Student.of(run.base):
        check_student_settings(settings, run.base, student)
    held_out = spaced(run.held_out, _ROWS_OF_EACH_KIND)
    trained = spaced(run.trained, 2 * _ROWS_OF_EACH_KIND - len(held_out))
    return [
        _case_of(row, origin, settings, run.base)
        for rows, origin in ((held_out, "a held-out caption"), (trained, "a training caption"))
        for row in rows
    ]


def _case_of(row: DatasetRow, origin: str, settings: ComparisonSettings, model: Model) -> Case:
    with closing(open_dataset(row.dataset, version=row.version)) as dataset:
        caption, fps, shape = (dataset.cell(row.position, name) for name in ("caption", "fps", "vae_latent_shape"))
        fps = dataset.recipe.get("fps", fps)  # a row's own is its source's, before retiming
    geometry = model.geometry
    frames = settings.num_frames or (shape[-3] - 1) * geometry.temporal + 1
    height, width = settings.height or shape[-2] * geometry.spatial, settings.width or shape[-1] * geometry.spatial
    geometry.check_frames("--num-frames", frames)
    geometry.check_side("--height", height)
    geometry.check_side("--width", width)
    window = Window(0, frames, height, width, settings.fps or fps or geometry.native[3])
    first_row = row if model.starts_from_pictures and (frames > 1 or geometry.takes_first_frame) else None
    return Case(0, caption, settings.steps_for(model), window, first_row=first_row, origin=origin)
