"""The checks and the dry run of a whole config. They need neither Prefect, Ray nor any weights."""

from collections.abc import Callable

from fastvideo_core.curation.scan import require_opencv
from fastvideo_core.errors import RequestError
from fastvideo_core.files.listing import stat
from fastvideo_core.inputs.prompts.prompt_file import read_validation_file
from fastvideo_core.models.families import open_model
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.model import Model
from fastvideo_core.preflight.config_checks import (
    check_prompts,
    check_sampling,
    check_small_input,
    check_student_run,
    latent_shape_of,
)
from fastvideo_core.preprocess.parts.tasks import check_task
from fastvideo_core.sampling.schedule import Schedule
from fastvideo_core.summary import Summary
from fastvideo_core.training.checks import check_request
from flows.distill_settings import DistillSettings
from flows.settings import PipelineSettings


def check_pipeline(settings: PipelineSettings, model: Model) -> None:
    check_stages(settings, model)
    check_prompt_files(settings, model)


def check_stages(settings: PipelineSettings, model: Model) -> None:
    """`model` is the one that is trained."""
    dataset = settings.preprocess
    if settings.curate:
        require_opencv()
    latent_shape_of(dataset, model)
    check_task(dataset.preprocess_task, model)
    if not settings.curate:
        check_small_input(dataset)
    trains_on_dataset = dataset.output_dir in dict(settings.train.datasets)
    check_request(settings.train, model, dataset.preprocess_task if trains_on_dataset else None)
    check_sampling(settings.validation, model)
    if settings.compare:
        check_sampling(settings.compare, model)
        if settings.train.method.makes_student:
            raise RequestError("A student has no base model of its kind to compare with. Remove compare.")


def check_prompt_files(settings: PipelineSettings, model: Model | None = None) -> None:
    model = model or open_model(settings.train.model_path, settings.train.cache)
    check_prompts(settings.preprocess, settings.train, settings.validation, settings.compare, model)


def check_distillation(settings: DistillSettings, model: Model) -> None:
    shapes = _dataset_shapes(settings, model)
    if rollouts := settings.rollouts:
        Schedule.from_settings(rollouts)
        open_model(rollouts.model_path, rollouts.cache).check_complete()
    for name, run in reversed(settings.runs_before_their_start.items()):  # first the one that the user asked for
        check_student_run(run, model, shapes[name])
    check_sampling(settings.judge, model)
    if settings.judge.prompt_file:
        read_validation_file(settings.judge.prompt_file, settings.cache, settings.judge.charset)


def _dataset_shapes(settings: DistillSettings, model: Model) -> dict[str, Shape]:
    """Return, for each run, the latents' shape in the dataset that it trains on."""
    datasets = {"train": settings.preprocess, "ode_init": settings.rollouts}
    return {name: latent_shape_of(dataset, model) for name, dataset in datasets.items() if dataset}


def dry_run(settings: PipelineSettings, on_file: Callable[[int], None]) -> Summary:
    """Check `fvflow run`'s config, and estimate its disk, memory and hours."""
    from fastvideo_core.preflight.dry_run import forecast_pipeline  # which imports torch

    check_pipeline(settings, open_model(settings.train.model_path, settings.train.cache))
    on_actors = {"preprocess": settings.preprocess, "validation": settings.validation, "compare": settings.compare}
    return forecast_pipeline(
        settings.preprocess,
        settings.train,
        settings.validation_beside_base,
        settings.compare,
        trial=settings.as_trial(1).train,
        workers={name: stage.workers for name, stage in on_actors.items() if stage},
        has_clips=not settings.curate or bool(stat(settings.preprocess.input[0])),
        on_file=on_file,
    )


def dry_distillation(settings: DistillSettings) -> Summary:
    """Check `fvflow distill`'s config, and plan each of its runs for the size of its videos."""
    from fastvideo_core.preflight.dry_run import DistillationForecast
    from fastvideo_core.training.forecast import forecast_for

    model = open_model(settings.model_path, settings.cache)
    check_distillation(settings, model)
    shapes = _dataset_shapes(settings, model)
    runs = {}
    for name, run in settings.runs_before_their_start.items():
        samples = max(1, len(settings.prompts)) + run.held_out_samples
        start = open_model(run.model_path, run.cache)  # which stands in for what `ode_init` will export
        runs[name] = forecast_for(run, start, {shapes[name]: samples}, warns=not settings.ode_init)
    return DistillationForecast(ode_init=runs.get("ode_init"), train=runs["train"])
