"""Checks the config of `fvflow run` or `fvflow distill` up front, so that no mistake shows only after hours.

The checks and the dry runs here need neither Prefect, Ray nor any weights.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.scoring.metrics import user_metrics_of
from fastvideo_core.files.archives import is_archive
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import is_local
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.entry import Entry
from fastvideo_core.inputs.prompts.prompt_file import ValidationRow, read_listed_prompts, read_validation_file
from fastvideo_core.inputs.samples.controls import check_validation_controls, dataset_control_format
from fastvideo_core.inputs.samples.folders import Treatments
from fastvideo_core.inputs.samples.screening import uses_clips
from fastvideo_core.inputs.samples.selection import fill_trigger_placeholder, has_placeholder
from fastvideo_core.inputs.samples.windows import Framing
from fastvideo_core.inputs.trainers.settings import TrainerSettings
from fastvideo_core.models.families import open_model
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.lora.files import open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.preprocess.parts.choosing import check_preprocess_task
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.process.lifetime import imports_without_gc
from fastvideo_core.sampling.controls import control_entry, recorded_control
from fastvideo_core.sampling.row_checks import check_row, check_unguided, trigger_word_of
from fastvideo_core.sampling.schedule import Schedule
from fastvideo_core.sampling.video_settings import SamplingSettings
from fastvideo_core.summary import Summary
from fastvideo_core.training.checks import check_blocks, check_request
from fastvideo_core.training.common_settings import video_shape
from fastvideo_core.training.settings import with_defaults
from flows.distill_settings import DistillSettings
from flows.settings import PipelineSettings

_SMALL_LIST_BYTES = 1 << 18


def check_pipeline(settings: PipelineSettings, model: Model) -> None:
    check_stages(settings, model)
    check_prompt_files(settings, model)


def check_stages(settings: PipelineSettings, model: Model) -> None:
    """Check each stage's settings against `model`, the model that is trained."""
    dataset = settings.preprocess
    full_latent_shape(dataset, model)  # raises if the size does not suit the model
    Treatments(dataset, model.geometry)  # likewise for each folder
    check_preprocess_task(dataset.preprocess_task, model)
    if not settings.curate:
        _check_input_suits_task(dataset)
    trains_on_dataset = dataset.output_dir in dict(settings.train.datasets)
    check_request(settings.train, model, dataset.preprocess_task if trains_on_dataset else None)
    _check_sampling(settings.validation, model)
    if settings.compare:
        _check_sampling(settings.compare, model)
        open_loras(settings.compare.lora, settings.cache)  # raises if a LoRA cannot be opened
        if settings.train.method.makes_student:
            raise RequestError("A student has no base model of its kind to compare with. Remove compare.")
    if settings.evaluate:
        _check_sampling(settings.evaluate, model)
        user_metrics_of(settings.evaluate)  # raises if a metric cannot be used


def _check_input_suits_task(dataset: DatasetSettings) -> None:
    uses_clips(_entries_of_small_lists(dataset), dataset)  # raises if it finds prompts and needs clips


def _entries_of_small_lists(dataset: DatasetSettings) -> Sequence[Entry]:
    """Read the input only if it is a few small lists. Listing a large one would take long."""
    files = [stat(location) for location in dataset.input]
    are_small = all(file and 0 <= file.size <= _SMALL_LIST_BYTES and not is_archive(file.url) for file in files)
    return read_entries(dataset, dataset.cache) if are_small else []


def check_distillation(settings: DistillSettings, model: Model) -> DistillSettings:
    """Check each stage's settings, and return them with the dataset's task settled for the model."""
    settings = settings.for_model(model)
    shapes = _dataset_shapes(settings, model)
    if settings.rollouts:
        Schedule.from_settings(settings.rollouts)  # raises if the rollouts' steps do not suit the student
        open_model(settings.rollouts.model_path, settings.rollouts.cache).check_complete()
    for name, run in reversed(settings.runs_for_preflight.items()):  # report train's errors before ode_init's
        trains_on_dataset = settings.preprocess.output_dir in dict(run.datasets)
        task = settings.preprocess.preprocess_task if trains_on_dataset else None
        check_request(run, open_model(run.model_path, run.cache), task)
        _, frames, _, _ = video_shape(run, model.geometry, shapes[name])
        check_blocks(run, {min(frames, run.num_latent_t or frames)})
    if settings.preprocess.preprocess_task != "text_only":
        _check_input_suits_task(settings.preprocess)
    _check_sampling(settings.judge, model)
    if settings.judge.prompt_file:
        read_validation_file(settings.judge.prompt_file, settings.cache, settings.judge.charset)  # raises if invalid
    return settings


def _dataset_shapes(settings: DistillSettings, model: Model) -> dict[str, Shape]:
    """Return, for each run, the latents' shape in the dataset that it trains on."""
    datasets = {"train": settings.preprocess, "ode_init": settings.rollouts}
    return {name: full_latent_shape(dataset, model) for name, dataset in datasets.items() if dataset}


def check_inputs_exist(dataset: DatasetSettings) -> None:
    """Refuse a missing local input at once, for a command that would list its input only after slow imports."""
    if any(is_local(location) and not os.path.exists(location) for location in dataset.input):
        read_entries(dataset, dataset.cache)  # raises, and says what is wrong


def dry_run(settings: PipelineSettings, on_file: Callable[[int], None]) -> Summary:
    """Check `fvflow run`'s config, and estimate its disk, memory and hours."""
    model = open_model(settings.train.model_path, settings.train.cache)
    check_pipeline(settings, model)
    if not settings.curate:
        check_inputs_exist(settings.preprocess)
    with imports_without_gc():
        from fastvideo_core.preflight.dry_run import forecast_pipeline  # which imports torch

    on_actors = {"preprocess": settings.preprocess, "validation": settings.validation, "compare": settings.compare}
    return forecast_pipeline(
        settings.preprocess,
        settings.train,
        settings.effective_validation,
        settings.compare,
        trial=settings.as_trial(samples=1).train,
        workers={name: stage.workers for name, stage in on_actors.items() if stage},
        full_shape=full_latent_shape(settings.preprocess, model),
        has_clips=not settings.curate or bool(stat(settings.preprocess.input[0])),
        on_file=on_file,
    )


def forecast_distillation(settings: DistillSettings) -> Summary:
    """Check `fvflow distill`'s config, and plan each of its runs for the size of its videos."""
    model = open_model(settings.model_path, settings.cache)
    settings = check_distillation(settings, model)
    with imports_without_gc():
        from fastvideo_core.preflight.dry_run import DistillationForecast
        from fastvideo_core.training.forecast import forecast_for

    shapes = _dataset_shapes(settings, model)
    dataset = settings.preprocess
    from_file = TrainerSettings.of(_entries_of_small_lists(dataset), dataset, model.geometry).train
    runs = {}
    for name, run in settings.runs_for_preflight.items():
        if dataset.output_dir in dict(run.datasets):
            run = with_defaults(run, from_file)
        samples = max(1, len(settings.prompts)) + run.held_out_samples
        start = open_model(run.model_path, run.cache)  # the initial model stands in for `ode_init`'s future export
        runs[name] = forecast_for(run, start, {shapes[name]: samples}, warns=not settings.ode_init)
    return DistillationForecast(ode_init=runs.get("ode_init"), train=runs["train"])


def full_latent_shape(dataset: DatasetSettings, model: Model) -> Shape:
    """Return the latents' shape at a dataset's full size and length. Refuse a size that the model cannot take."""
    framing = Framing(dataset, model.geometry, dataset.seed)
    return model.geometry.latent_shape(framing.frames, framing.height, framing.width)


def _check_sampling(settings: SamplingSettings, model: Model) -> None:
    settings.guidance_for(model)  # raises if the guidance does not suit the model
    model.geometry.check_frames("num_frames", settings.num_frames or 1)
    model.geometry.check_side("height", settings.height or 0)
    model.geometry.check_side("width", settings.width or 0)


def check_prompt_files(settings: PipelineSettings, model: Model) -> None:
    """Check the prompts and images that will be used for sampling during and after the training of `model`."""
    dataset = settings.preprocess
    train = settings.train
    compare = settings.compare
    rows = read_listed_prompts(train.validation_prompts)
    for stage in (dataset, train, settings.validation):
        if stage.validation_dataset_file:
            rows += read_validation_file(stage.validation_dataset_file, stage.cache, stage.charset or dataset.charset)
    prompted = {name: stage for name, stage in (("compare", compare), ("evaluate", settings.evaluate)) if stage}
    for name, section in prompted.items():
        own = [ValidationRow(f"{name}'s prompt", prompt) for prompt in section.prompt]
        if section.prompt_file:
            own += read_validation_file(section.prompt_file, section.cache, section.charset)
        control = control_entry(section.control) if section.control else None
        rows += [replace(row, control_path=row.control_path or control) for row in own]

    is_student = train.method.makes_student
    learns_first_frames = train.first_frame_rate or dataset.preprocess_task == "i2v"
    trains_only_on_dataset = dict(train.datasets).keys() == {dataset.output_dir}
    word = dataset.trigger_word or trigger_word_of(model)
    if not word and not settings.curate and any(has_placeholder(row.caption) for row in rows):
        from_file = TrainerSettings.of(read_entries(dataset, dataset.cache), dataset, model.geometry)
        word = from_file.preprocess.get("trigger_word")
    for row in rows:
        check_row(row, model, is_student=is_student and not learns_first_frames)
        if is_student:
            check_unguided(row)
        if trains_only_on_dataset:
            fill_trigger_placeholder(
                row.caption, word, "Give preprocess a trigger_word, or write the word itself in its place."
            )
    has_other_loras = train.validation_lora or (compare and compare.lora) or recorded_control(model)
    if rows and trains_only_on_dataset and not has_other_loras:
        may_name_controls = model.geometry.takes_control and not (settings.curate or dataset.compute_control)
        entries = read_entries(dataset, dataset.cache) if may_name_controls else []
        check_validation_controls(rows, dataset_control_format(entries, dataset, model.geometry))
    for image in compare.images if compare else ():
        if not stat(image):
            raise RequestError(f"The image {image} does not exist. Check compare's image.")
