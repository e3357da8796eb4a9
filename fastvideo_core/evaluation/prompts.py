"""The cases of prompts that a user types or lists, which have no references."""

import logging
import math
from dataclasses import replace

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.cases import Case, CasePlanner, fitted_to_student
from fastvideo_core.evaluation.settings import PromptSettings, ValidationSettings
from fastvideo_core.files.file import stat
from fastvideo_core.files.locations import name_of
from fastvideo_core.models.model import Model
from fastvideo_core.rollout.schedule import Student
from fastvideo_core.samples.selection import filled_in, has_word
from fastvideo_core.sources.entry import Entry
from fastvideo_core.sources.validation_file import ValidationRow, read_validation_file

log = logging.getLogger(__name__)


def prompt_cases(settings: PromptSettings, model: Model) -> list[Case]:
    """Sizes are the flags', or a row's, or those that the model was trained at in the shape of any first frame."""
    settings.guidance_for(model)  # refuses what does not suit the model
    rows = [ValidationRow("--prompt", prompt) for prompt in settings.prompt]
    if settings.prompt_file:
        rows += read_validation_file(settings.prompt_file, settings.cache, settings.charset)
    geometry = model.geometry
    takes_picture = geometry.takes_first_frame or (geometry.can_keep_first_frame and not Student.of(model))
    if settings.image and not takes_picture:
        raise RequestError(f"{model.name} generates from text alone. Leave out --image, or use an I2V model.")
    if settings.last_image and not geometry.takes_last_frame:
        raise RequestError(f"{model.name} takes no last frame. Leave out --last-image, or use an FLF2V model.")
    image, last_image = _picture(settings.image, "--image"), _picture(settings.last_image, "--last-image")
    words = [word for note in (model.note, *(each.note for each in model.loras)) if (word := note.get("trigger_word"))]
    shared = settings.model_dump(include=ValidationSettings.model_fields.keys() - {"max_samples"})
    planner, cases = CasePlanner(ValidationSettings.parse(shared | {"output_dir": "."}), model), []
    for number, row in enumerate(rows):
        picture = (row.image_path or row.video_path or image) if takes_picture else None
        if model.geometry.takes_first_frame and not picture:
            raise RequestError(f"{model.name} needs a first frame. Give --image, or an image_path in each row.")
        row = replace(row, last_image_path=row.last_image_path or row.video_path or last_image)
        caption = filled_in(row.caption, words[0] if words else None)
        case = planner.case(number, replace(row, caption=caption, image_path=picture, video_path=None))
        if case.first_frame and not (settings.height or settings.width or row.height or row.width):
            probe, multiple = case.first_frame.probe, model.geometry.multiple
            scale = math.sqrt(case.window.height * case.window.width / (probe.height * probe.width))
            height, width = (max(1, round(side * scale / multiple)) * multiple for side in (probe.height, probe.width))
            shaped = replace(row, caption=caption, image_path=picture, video_path=None, height=height, width=width)
            case = planner.case(number, shaped)
        cases.append(fitted_to_student(case, model.geometry, Student.of(model)))
    for word in dict.fromkeys(words):
        if lacking := sum(not has_word(case.caption, word) for case in cases):
            log.warning("%d of the prompts lack the trigger word '%s'.", lacking, word)
    return cases


def _picture(location: str | None, flag: str) -> Entry | None:
    if not location:
        return None
    if not (file := stat(location)):
        raise RequestError(f"The image {location} does not exist. Check {flag}.")
    return Entry(name_of(location), (), file)
