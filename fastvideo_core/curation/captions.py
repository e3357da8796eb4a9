"""What a captioner is asked about a clip, and how its captions are stored."""

from dataclasses import replace
from typing import Any

from fastvideo_core.curation.folder import Annotation, CurationFolder
from fastvideo_core.curation.settings import CaptionSettings
from fastvideo_core.inputs.replies import caption_or_none, ends_within_a_sentence

_VIDEO_INSTRUCTION = CaptionSettings.model_fields["caption_instruction"].default
_PHOTO_INSTRUCTION = "Describe this photo in one paragraph: the subject, the setting, the light and the framing."


def instruction_for(settings: CaptionSettings, *, is_photo: bool) -> str:
    """The user's own instruction is for videos and photos alike."""
    if is_photo and settings.caption_instruction == _VIDEO_INSTRUCTION:
        return _PHOTO_INSTRUCTION
    return settings.caption_instruction


def write_caption(folder: CurationFolder, annotation: Annotation, caption: str) -> None:
    folder.write(_judged(annotation), caption)


def read_annotation(folder: CurationFolder, annotation: Annotation) -> Any:
    """Return a stored embedding or caption, or None. Release 0.2.0 stored any reply, so those are judged here."""
    if annotation.kind != "caption":
        return folder.read(annotation)
    caption = folder.read(_judged(annotation))
    if caption is not None:
        return caption
    reply = folder.read(annotation)
    if reply is None:
        return None
    instruction = annotation.made_by["instruction"]
    caption = caption_or_none(reply, instruction)
    # Why the reply ended was not stored. A paragraph that breaks off was cut, by a filter or by the limit.
    if caption and instruction == _VIDEO_INSTRUCTION and ends_within_a_sentence(caption):
        return None
    return caption


def _judged(annotation: Annotation) -> Annotation:
    return replace(annotation, made_by={**annotation.made_by, "judged": True})
