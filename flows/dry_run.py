"""--dry-run: a whole config checked and sized, without Prefect, Ray or any weights."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from pydantic import Field
from rich.filesize import decimal

from fastvideo_core.files.listing import stat
from fastvideo_core.inputs.prompts.prompt_file import read_validation_file
from fastvideo_core.models.families import open_model
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.model import Model
from fastvideo_core.preflight.calibration_file import model_calls
from fastvideo_core.preflight.hours import Hours, Speed, measured_hours
from fastvideo_core.preprocess.forecast import forecast
from fastvideo_core.preprocess.screened_input import check_usable, list_input, resolve, screen_input
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.summaries import PlanSummary
from fastvideo_core.summary import Block, Heading, Summary, rounded_hours
from fastvideo_core.training.defaults import with_defaults
from fastvideo_core.training.experts import runs_of
from fastvideo_core.training.forecast import forecast_for
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.summaries import Forecast
from flows.checks import check_distillation, check_pipeline, dataset_shapes
from flows.distill_settings import DistillSettings
from flows.settings import PipelineSettings

_USUAL_VIDEOS, _MOST_COLUMNS = 4, 9


class PipelineForecast(Summary):
    """What `fvflow run` would do, and the disk, memory and hours that it would take."""

    dry_run: Literal[True] = True
    plan: PlanSummary | None  # None while the clips are not cut
    train: Forecast
    disk_bytes: int
    memory_bytes: int
    fits: bool | None
    hours: float
    stage_hours: dict[str, float]
    hours_basis: str
    warnings: list[str]

    def describe(self) -> Iterator[Block]:
        if self.plan:
            yield from self.plan.describe()
        yield from self.train.describe()
        stages = ", ".join(f"{stage} {rounded_hours(hours)}" for stage, hours in self.stage_hours.items())
        yield f"In all: {decimal(self.disk_bytes)}, and roughly {rounded_hours(self.hours)} hours ({stages})."
        yield f"The hours leave out downloads and loading, and go by {self.hours_basis}."


class DistillationForecast(Summary):
    """The memory and disk that each training run of `fvflow distill` would take."""

    dry_run: Literal[True] = True
    ode_init: Forecast | None = Field(None, exclude_if=lambda run: run is None)
    train: Forecast

    def describe(self) -> Iterator[Block]:
        for name, run in (("ode_init", self.ode_init), ("train", self.train)):
            if run:
                yield Heading(name)
                yield from run.describe_needs()  # its samples are a guess, since the prompts are not read


def dry_run(settings: PipelineSettings, on_file: Callable[[int], None]) -> PipelineForecast:
    dataset: DatasetSettings = settings.preprocess
    train = settings.train
    model = open_model(train.model_path, train.cache)
    check_pipeline(settings, model)
    request, plan, calls = resolve(dataset, open_model(dataset.model_path, dataset.cache)), None, 0
    if settings.curate and not stat(dataset.input[0]):
        warnings = ["The clips are not cut yet, so their encoding is not counted. `fvflow curate` cuts them."]
        shape = model.geometry.latent_shape(request.framing.frames, request.framing.height, request.framing.width)
        shapes = Counter[Shape]({shape: 1 + train.held_out_samples})
    else:
        input = screen_input(list_input(request), on_file)
        check_usable(input)
        plan, calls = forecast(input), model_calls(input.recipe, dataset.rollout_steps)
        warnings, shapes = plan.warnings, Counter(map(input.recipe.latent_shape, input.screened.samples))
        train = with_defaults(train, input.trainer.train)
        dataset = input.settings
    run = _forecast_with_repeats(train, model, shapes, dataset.num_repeats or 1)
    disk = run.disk_bytes + (plan.disk_bytes if plan else 0)
    if run.disk_free_bytes is not None and disk > run.disk_free_bytes:
        warnings = [*warnings, "The disk has less room than the job needs."]

    speed, gpus = Speed.here(plans_for_a_gpu=bool(train.gpu_memory)), max(1, torch.cuda.device_count())
    count, hours = Hours(model, shapes, speed), dict[str, float]()
    if plan:
        hours["preprocess"] = count.preprocessing(plan.to_encode, calls, settings.preprocess.workers or gpus)
    runs = zip(runs_of(train, model), runs_of(settings.as_trial(1).train, model), strict=True)
    measured = [measured_hours(own.output_dir, trial.output_dir, run.steps) for own, trial in runs]
    hours["train"] = sum(count.training(train, run) if each is None else each for each in measured)
    for stage, (videos, sampling) in _videos(settings, 1 + run.disk.snapshots // len(measured)).items():
        passes = model.family.guided_passes if sampling.guidance_for(model).scale > 1 else 1
        calls = sampling.steps_for(model) * passes
        hours[stage] = count.sampling(videos, calls, sampling.workers or gpus)
    is_timed = any(each is not None for each in measured)
    return PipelineForecast(
        plan=plan,
        train=run,
        disk_bytes=disk,
        memory_bytes=run.memory_bytes,
        fits=run.fits,
        hours=sum(hours.values()),
        stage_hours=hours,
        hours_basis=f"{speed.basis}, and steps that were timed" if is_timed else speed.basis,
        warnings=warnings,
    )


def _forecast_with_repeats(train: TrainSettings, model: Model, shapes: Counter[Shape], repeats: int) -> Forecast:
    """`shapes` counts each row once, and an epoch takes it `repeats` times."""
    if train.max_train_epochs:
        train = train.model_copy(update={"max_train_epochs": train.max_train_epochs * repeats})
    run = forecast_for(train, model, shapes)
    return run.model_copy(update={"samples": run.samples * repeats})


def dry_distillation(settings: DistillSettings) -> DistillationForecast:
    """Check `fvflow distill`'s config, and plan each of its runs for the size of its videos."""
    check_distillation(settings, model := open_model(settings.model_path, settings.cache))
    shapes, runs = dataset_shapes(settings, model), {}
    for name, run in settings.runs_before_their_start.items():
        planned = {shapes[name]: max(1, len(settings.prompts)) + run.held_out_samples}
        start = open_model(run.model_path, run.cache)  # which stands in for what `ode_init` will export
        runs[name] = forecast_for(run, start, planned, warns=not settings.ode_init)
    return DistillationForecast(ode_init=runs.get("ode_init"), train=runs["train"])


def _videos(settings: PipelineSettings, models: int) -> dict[str, tuple[int, Any]]:
    """Count the videos of the stages that sample, beside their settings."""
    validation, compare = settings.validation_beside_base, settings.compare

    def rows(file: str | None, charset: str | None) -> int:
        return len(read_validation_file(file, settings.cache, charset or settings.preprocess.charset)) if file else 0

    listed = rows(validation.validation_dataset_file or settings.preprocess.validation_dataset_file, validation.charset)
    cases = min(listed, validation.max_samples or listed) or validation.max_samples or _USUAL_VIDEOS
    videos: dict[str, tuple[int, Any]] = {"validation": (cases * (1 + bool(validation.compare_with_base)), validation)}
    if compare:
        prompts = len(compare.prompt) + rows(compare.prompt_file, compare.charset) or _USUAL_VIDEOS
        columns = 1 + len(compare.steps) if compare.steps else min(_MOST_COLUMNS, max(2, models))
        videos["compare"] = prompts * len(compare.strengths) * columns, compare
    return videos
