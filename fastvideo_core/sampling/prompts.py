"""Turns the prompts of `--prompt` and `--prompt-file` into cases: descriptions of the videos to generate."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import name_of
from fastvideo_core.inputs.entry import Entry
from fastvideo_core.inputs.prompts.prompt_file import ValidationRow, read_validation_file
from fastvideo_core.inputs.samples.selection import has_word
from fastvideo_core.models.conditions import FIRST_FRAME, SOURCES, ConditionSource
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.model import Model
from fastvideo_core.sampling import row_checks
from fastvideo_core.sampling.case_planner import CasePlanner
from fastvideo_core.sampling.cases import Case, adapt_to_student
from fastvideo_core.sampling.controls import control_entry
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.video_settings import PromptSettings

log = logging.getLogger(__name__)


def prompt_cases(
    settings: PromptSettings,
    model: Model,
    listed: Sequence[ValidationRow] = (),
    *,
    with_teacher: bool = False,
    student: Student | None = None,
) -> list[Case]:
    """Build one case for each prompt of the settings, and then for each that is `listed`.

    The size comes from the flags, the row, or else the model's training size in the aspect ratio of any first frame.
    `with_teacher` means that a student's teacher samples the cases too, so steps and guidance are allowed.
    Pass `student` during distillation, when the model has no such metadata yet.
    """
    settings.guidance_for(model)  # refuses guidance scales that do not suit the model
    student = student or row_checks.whole_student_of(model)
    if student and not with_teacher:
        row_checks.check_student_settings(settings, model, student)
        student = settings.adjusted(student)
    rows = [ValidationRow("--prompt", prompt) for prompt in settings.prompt]
    if settings.prompt_file:
        rows += read_validation_file(settings.prompt_file, settings.cache, settings.charset)
    rows += listed
    row_checks.check_video_count(len(rows))
    flag_images = _images_from_flags(settings, model, is_student=bool(student))
    flag_keyframes = _keyframes_from_flags(settings, model)
    flag_control = control_entry(settings.control) if settings.control else None
    planner = CasePlanner(settings, model)

    cases = []
    for number, row in enumerate(rows):
        row_checks.check_row(row, model, is_student=bool(student))
        if student and not with_teacher:
            row_checks.check_unguided(row)
            steps = len(student.timesteps)
            if not settings.given_steps and row.options.num_inference_steps not in (None, steps):
                raise RequestError(
                    f"{row.where} asks for {row.options.num_inference_steps} steps, but this student always takes "
                    f"{steps}. Remove its num_inference_steps, or give --num-inference-steps {steps}."
                )
        # Each given frame comes from the row's image, else from the row's video, else from the flag.
        of_video = dict.fromkeys([FIRST_FRAME, *model.frames_of_clips], row.video_path)
        paths: dict[str, Any] = {
            source.row_field: getattr(row, source.row_field) or of_video.get(source) or flag_image
            for source, flag_image in flag_images.items()
        }
        row = replace(row, **paths, video_path=None, keyframes={**flag_keyframes, **row.keyframes})
        row = replace(row, control_path=row.control_path or flag_control)
        if model.geometry.conditions.requires(FIRST_FRAME) and not row.image_path:
            raise RequestError(f"{model.name} needs a first frame. Give --image, or an image_path in each row.")
        row = row_checks.fill_trigger_word(row, model, settings.negative_prompt)
        case = planner.case(number, row)
        if case.clips and not (settings.height or settings.width or row.height or row.width):
            case = planner.case(number, _match_aspect_ratio(row, case, planner.geometry))
        if with_teacher and case.options.flow_shift is None:
            case = replace(case, options=replace(case.options, flow_shift=settings.flow_shift))
        cases.append(adapt_to_student(case, model, student))
    for word in row_checks.trigger_words(model):
        if count := sum(not has_word(case.caption, word) for case in cases):
            log.warning("%d of the prompts lack the trigger word '%s'.", count, word)
    return cases


def with_seeds(cases: Sequence[Case], seed: int) -> list[Case]:
    """Number the cases, and give each that has no seed of its own a different one, counting up from `seed`."""
    return [
        replace(case, number=number, seed=seed + number if case.seed is None else case.seed)
        for number, case in enumerate(cases)
    ]


def _match_aspect_ratio(row: ValidationRow, case: Case, geometry: Geometry) -> ValidationRow:
    """Size the row to the case's area, in the aspect ratio of its control, or else of its earliest picture."""
    probe = case.clips[0].probe
    scale = math.sqrt(case.window.height * case.window.width / (probe.height * probe.width))
    height, width = (geometry.scaled_side(side, scale) for side in (probe.height, probe.width))
    return replace(row, height=height, width=width)


def _images_from_flags(
    settings: PromptSettings, model: Model, *, is_student: bool
) -> dict[ConditionSource, Entry | None]:
    """Return the image, if any, that the flags give for each frame which the model can be conditioned on."""
    accepted = [source for source in SOURCES if model.accepts(source, is_student=is_student)]
    for source in SOURCES:
        if getattr(settings, source.setting) and source not in accepted:
            raise RequestError(
                f"{model.name} {source.refusal}. Leave out {source.flag}, or use an {source.kind_of_model} model."
            )
    images: dict[ConditionSource, Entry | None] = dict.fromkeys(accepted)
    for source in accepted:
        if location := getattr(settings, source.setting):
            images[source] = _image_at(location, source.flag)
    return images


def _keyframes_from_flags(settings: PromptSettings, model: Model) -> dict[int, Entry]:
    if settings.keyframe and not model.geometry.conditions.takes_keyframes:
        raise RequestError(f"{model.name} takes no keyframes. Leave out --keyframe, or use LTX-2.")
    images = dict[int, Entry]()
    for frame, location in settings.keyframe_images:
        if frame in images:
            raise RequestError(f"--keyframe gives two images for frame {frame}. Keep one.")
        images[frame] = _image_at(location, "--keyframe")
    return images


def _image_at(location: str, flag: str) -> Entry:
    file = stat(location)
    if not file:
        raise RequestError(f"The image {location} does not exist. Check {flag}.")
    return Entry(name_of(location), (), file)
