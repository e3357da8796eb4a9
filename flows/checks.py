"""What can be refused of a whole config at once, before Prefect, Ray or the first stage."""

from fastvideo_core.errors import RequestError
from fastvideo_core.families import open_model
from fastvideo_core.files.archives import is_archive
from fastvideo_core.files.file import stat
from fastvideo_core.models.model import Model
from fastvideo_core.parts.tasks import check_task
from fastvideo_core.rollout.schedule import Schedule
from fastvideo_core.samples.screening import uses_clips
from fastvideo_core.samples.windows import Framing
from fastvideo_core.sources.detect import read_entries
from fastvideo_core.sources.validation_file import read_validation_file
from fastvideo_core.training.checks import check_blocks, check_request
from fastvideo_core.training.distillation.starts import video_shape
from flows.distill_settings import DistillSettings
from flows.settings import PipelineSettings

_SMALL_LIST_BYTES = 1 << 18


def check_pipeline(settings: PipelineSettings, model: Model) -> None:
    check_stages(settings, model)
    check_prompt_files(settings)


def check_stages(settings: PipelineSettings, model: Model) -> None:
    """`model` is the one that is trained."""
    dataset, compare = settings.preprocess, settings.compare
    Framing(dataset, model.geometry, dataset.seed)
    check_task(dataset.preprocess_task, model)
    files = [] if settings.curate else [stat(each) for each in dataset.input]
    if files and all(each and 0 <= each.size <= _SMALL_LIST_BYTES and not is_archive(each.url) for each in files):
        uses_clips(read_entries(dataset, dataset.cache), dataset)
    is_own = dataset.output_dir in dict(settings.train.datasets)
    check_request(settings.train, model, dataset.preprocess_task if is_own else None)
    for sampling in filter(None, (settings.validation, compare)):
        sampling.guidance_for(model)
        model.geometry.check_frames("num_frames", sampling.num_frames or 1)
        for side in ("height", "width"):
            model.geometry.check_side(side, getattr(sampling, side) or 0)
    if compare and (settings.train.method.causal or settings.train.method.distils):
        raise RequestError("A student has no base model of its kind to compare with. Remove compare.")


def check_distillation(settings: DistillSettings, model: Model) -> None:
    for stage in settings.datasets.values():
        framing = Framing(stage, model.geometry, stage.seed)
    if rollouts := settings.rollouts:
        Schedule.from_settings(rollouts)
        open_model(rollouts.model_path, rollouts.cache).check_complete()
    for run in settings.runs_before_their_start.values():
        check_request(run, open_model(run.model_path, run.cache))
        shape = video_shape(run, model.geometry, model.geometry.latent_shape(framing.frames, 0, 0))
        check_blocks(run, {min(shape[1], run.num_latent_t or shape[1])})
    if settings.judge.prompt_file:
        read_validation_file(settings.judge.prompt_file, settings.cache, settings.judge.charset)


def check_prompt_files(settings: PipelineSettings) -> None:
    dataset, compare = settings.preprocess, settings.compare
    for stage in (dataset, settings.train, settings.validation):
        if stage.validation_dataset_file:
            read_validation_file(stage.validation_dataset_file, stage.cache, stage.charset or dataset.charset)
    if compare and compare.prompt_file:
        read_validation_file(compare.prompt_file, compare.cache, compare.charset)
    for image in filter(None, (compare.image, compare.last_image) if compare else ()):
        if not stat(image):
            raise RequestError(f"The image {image} does not exist. Check compare's image.")
