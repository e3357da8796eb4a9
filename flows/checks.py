"""What can be refused of a whole config at once, before Prefect, Ray or the first stage."""

from fastvideo_core.curation.scan import require_opencv
from fastvideo_core.errors import RequestError
from fastvideo_core.files.archives import is_archive
from fastvideo_core.files.listing import stat
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.prompts.prompt_file import ValidationRow, read_validation_file
from fastvideo_core.inputs.samples.screening import uses_clips
from fastvideo_core.inputs.samples.selection import filled_in
from fastvideo_core.inputs.samples.windows import Framing
from fastvideo_core.models.families import open_model
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.model import Model
from fastvideo_core.preprocess.parts.tasks import check_task
from fastvideo_core.sampling.row_checks import check_row, check_unguided
from fastvideo_core.sampling.schedule import Schedule
from fastvideo_core.sampling.trigger_words import trigger_word_of
from fastvideo_core.sampling.video_settings import SamplingSettings
from fastvideo_core.training.checks import check_blocks, check_request
from fastvideo_core.training.monitoring.settings import video_shape
from flows.distill_settings import DistillSettings
from flows.settings import PipelineSettings

_SMALL_LIST_BYTES = 1 << 18


def check_pipeline(settings: PipelineSettings, model: Model) -> None:
    check_stages(settings, model)
    check_prompt_files(settings, model)


def check_stages(settings: PipelineSettings, model: Model) -> None:
    """`model` is the one that is trained."""
    if settings.curate:
        require_opencv()
    dataset, compare = settings.preprocess, settings.compare
    Framing(dataset, model.geometry, dataset.seed)
    check_task(dataset.preprocess_task, model)
    files = [] if settings.curate else [stat(each) for each in dataset.input]
    if files and all(each and 0 <= each.size <= _SMALL_LIST_BYTES and not is_archive(each.url) for each in files):
        uses_clips(read_entries(dataset, dataset.cache), dataset)
    is_own = dataset.output_dir in dict(settings.train.datasets)
    check_request(settings.train, model, dataset.preprocess_task if is_own else None)
    for sampling in filter(None, (settings.validation, compare)):
        _check_sampling(sampling, model)
    if compare and settings.train.method.makes_student:
        raise RequestError("A student has no base model of its kind to compare with. Remove compare.")


def check_distillation(settings: DistillSettings, model: Model) -> None:
    shapes = dataset_shapes(settings, model)
    if rollouts := settings.rollouts:
        Schedule.from_settings(rollouts)
        open_model(rollouts.model_path, rollouts.cache).check_complete()
    for name, run in reversed(settings.runs_before_their_start.items()):  # first the one that the user asked for
        check_request(run, open_model(run.model_path, run.cache))
        shape = video_shape(run, model.geometry, shapes[name])
        check_blocks(run, {min(shape[1], run.num_latent_t or shape[1])})
    _check_sampling(settings.judge, model)
    if settings.judge.prompt_file:
        read_validation_file(settings.judge.prompt_file, settings.cache, settings.judge.charset)


def dataset_shapes(settings: DistillSettings, model: Model) -> dict[str, Shape]:
    """Return, for each run, the latents' shape in the dataset that it trains on."""
    shapes = dict[str, Shape]()
    for name, dataset in (("train", settings.preprocess), ("ode_init", settings.rollouts)):
        if dataset:
            framing = Framing(dataset, model.geometry, dataset.seed)
            shapes[name] = model.geometry.latent_shape(framing.frames, framing.height, framing.width)
    return shapes


def check_prompt_files(settings: PipelineSettings, model: Model | None = None) -> None:
    """Refuse now what the stages that sample would refuse after training. `model` is the one that is trained."""
    dataset, compare = settings.preprocess, settings.compare
    model = model or open_model(settings.train.model_path, settings.train.cache)
    is_student = settings.train.method.makes_student
    rows: list[ValidationRow] = []
    for stage in (dataset, settings.train, settings.validation):
        if stage.validation_dataset_file:
            rows += read_validation_file(stage.validation_dataset_file, stage.cache, stage.charset or dataset.charset)
    if compare:
        rows += [ValidationRow("compare's prompt", prompt) for prompt in compare.prompt]
    if compare and compare.prompt_file:
        rows += read_validation_file(compare.prompt_file, compare.cache, compare.charset)
    trains_only_on_dataset = dict(settings.train.datasets).keys() == {dataset.output_dir}
    for row in rows:
        check_row(row, model, is_student=is_student)
        if is_student:
            check_unguided(row)
        if trains_only_on_dataset:
            word = dataset.trigger_word or trigger_word_of(model)
            filled_in(row.caption, word, "Give preprocess a trigger_word, or write the word itself in its place.")
    for image in filter(None, (compare.image, compare.last_image) if compare else ()):
        if not stat(image):
            raise RequestError(f"The image {image} does not exist. Check compare's image.")


def _check_sampling(settings: SamplingSettings, model: Model) -> None:
    settings.guidance_for(model)
    model.geometry.check_frames("num_frames", settings.num_frames or 1)
    for side in ("height", "width"):
        model.geometry.check_side(side, getattr(settings, side) or 0)
