"""Builds cases from the rows of the dataset that a model was trained on, for `compare` and `judge`."""

from contextlib import closing
from dataclasses import replace

from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.command_settings import JudgingSettings
from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Window
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.cases import Case, DatasetRow, with_control_of_row
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.video_settings import SamplingSettings


def case_from_row(row: DatasetRow, origin: str, settings: SamplingSettings, model: Model) -> Case:
    """Build the case of a row that has latents: its caption, its size, and its first frame if the model takes one."""
    from fastvideo_core.dataset.reader import open_dataset  # which imports torch

    with closing(open_dataset(row.dataset, version=row.version)) as dataset:
        caption, fps, shape = (dataset.cell(row.position, name) for name in ("caption", "fps", "vae_latent_shape"))
        fps = dataset.recipe.get("fps", fps)  # the row's column has the source video's rate, before retiming
    geometry = model.geometry
    frames = settings.num_frames or geometry.video_frames(shape[-3])
    height = settings.height or shape[-2] * geometry.spatial
    width = settings.width or shape[-1] * geometry.spatial
    geometry.check_frames("--num-frames", frames)
    geometry.check_side("--height", height)
    geometry.check_side("--width", width)
    window = Window(0, frames, height, width, settings.fps or fps or geometry.native_fps)
    case = Case(0, caption, settings.steps_for(model), window, origin=origin)
    row_frames = model.frames_of_clips if frames > 1 or geometry.conditions.required else ()
    if row_frames:
        case = replace(case, first_row=row, row_frames=row_frames)
    return with_control_of_row(case, row, model)


def judged_cases(settings: JudgingSettings, student: Model) -> list[Case]:
    """Build the cases on which a student is judged: the user's prompts, or else rows of its dataset."""
    if settings.has_prompts:
        return prompt_cases(settings, student, with_teacher=True)
    if settings.control or settings.compute_control:
        raise RequestError("A student follows no control. Leave out --control and --compute-control.")
    captions = _candidate_rows(settings, student)
    if settings.images or not student.starts_from_image:
        prompts = tuple(evenly_spaced(sorted(set(captions.values())), settings.max_prompts))
        return prompt_cases(settings.model_copy(update={"prompt": prompts}), student, with_teacher=True)

    if student.metadata.size and not settings.num_frames:  # its rows may be longer than its videos, or be stills
        settings = settings.model_copy(update={"num_frames": student.metadata.size.frames})
    rate = student.metadata.first_frame_rate or 1
    cases = []
    for number, row in enumerate(evenly_spaced(sorted(captions, key=captions.__getitem__), settings.max_prompts)):
        case = case_from_row(row, "a row of the dataset", settings, student)
        if rate < 1 and number % 2 == 1:  # a student that has learned both ways is judged on both
            case = replace(case, first_row=None, row_frames=())
        options = replace(case.options, flow_shift=settings.flow_shift)
        cases.append(replace(case, number=number, options=options))
    return cases


def _candidate_rows(settings: JudgingSettings, student: Model) -> dict[DatasetRow, str]:
    """Return the caption of each row of the student's dataset, or only of the held-out rows if there are any."""
    from fastvideo_core.dataset.reader import open_dataset  # which imports torch

    location = student.metadata.data_path
    if not location:
        raise RequestError("The dataset that the student was trained on is not known. Give --prompt or --prompt-file.")
    try:
        with closing(open_dataset(location)) as dataset:
            version = dataset.version
            rows = list(zip(dataset.identities(settings.cache), dataset.column("caption"), strict=True))
    except RequestError as error:
        raise RequestError(f"The student's prompts cannot be read. Give --prompt or --prompt-file. {error}") from None
    captions = {}
    held_out = {}
    held_out_ids = set(student.metadata.held_out)
    for position, (identity, caption) in enumerate(rows):
        if caption and not identity.is_reg:
            row = DatasetRow(location, version, position, key_of(identity.content))
            captions[row] = caption
            if identity.id in held_out_ids:
                held_out[row] = caption
    if not captions:
        raise RequestError("The student's dataset has no captions. Give --prompt or --prompt-file.")
    return held_out or captions
