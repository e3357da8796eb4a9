"""What can be refused of a job's settings at once, before its first stage has run for hours."""

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.command_settings import ComparisonSettings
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
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.sampling.row_checks import check_row, check_unguided, trigger_word_of
from fastvideo_core.sampling.video_settings import SamplingSettings, ValidationSettings
from fastvideo_core.training.checks import check_blocks, check_request
from fastvideo_core.training.common_settings import video_shape
from fastvideo_core.training.settings import TrainSettings

_SMALL_LIST_BYTES = 1 << 18


def latent_shape_of(dataset: DatasetSettings, model: Model) -> Shape:
    """Return the latents' shape at a dataset's full size and length. One that the model cannot take is refused."""
    framing = Framing(dataset, model.geometry, dataset.seed)
    return model.geometry.latent_shape(framing.frames, framing.height, framing.width)


def check_small_input(dataset: DatasetSettings) -> None:
    """Check that the input suits the task, if it is only a few small lists. Listing a large one would take long."""
    files = [stat(each) for each in dataset.input]
    if all(each and 0 <= each.size <= _SMALL_LIST_BYTES and not is_archive(each.url) for each in files):
        uses_clips(read_entries(dataset, dataset.cache), dataset)


def check_student_run(run: TrainSettings, model: Model, dataset_shape: Shape) -> None:
    """Check a run of a distillation, whose dataset will have latents of `dataset_shape`."""
    check_request(run, open_model(run.model_path, run.cache))
    frames = video_shape(run, model.geometry, dataset_shape)[1]
    check_blocks(run, {min(frames, run.num_latent_t or frames)})


def check_sampling(settings: SamplingSettings, model: Model) -> None:
    settings.guidance_for(model)
    model.geometry.check_frames("num_frames", settings.num_frames or 1)
    model.geometry.check_side("height", settings.height or 0)
    model.geometry.check_side("width", settings.width or 0)


def check_prompts(
    dataset: DatasetSettings,
    train: TrainSettings,
    validation: ValidationSettings,
    compare: ComparisonSettings | None,
    model: Model,
) -> None:
    """Refuse now what the stages that sample would refuse after training. `model` is the one that is trained."""
    rows: list[ValidationRow] = []
    for stage in (dataset, train, validation):
        if stage.validation_dataset_file:
            rows += read_validation_file(stage.validation_dataset_file, stage.cache, stage.charset or dataset.charset)
    if compare:
        rows += [ValidationRow("compare's prompt", prompt) for prompt in compare.prompt]
    if compare and compare.prompt_file:
        rows += read_validation_file(compare.prompt_file, compare.cache, compare.charset)

    is_student = train.method.makes_student
    trains_only_on_dataset = dict(train.datasets).keys() == {dataset.output_dir}
    for row in rows:
        check_row(row, model, is_student=is_student)
        if is_student:
            check_unguided(row)
        if trains_only_on_dataset:
            word = dataset.trigger_word or trigger_word_of(model)
            filled_in(row.caption, word, "Give preprocess a trigger_word, or write the word itself in its place.")
    for image in (compare.image, compare.last_image) if compare else ():
        if image and not stat(image):
            raise RequestError(f"The image {image} does not exist. Check compare's image.")
