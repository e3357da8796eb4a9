"""The models that measure videos. Every command that uses them has these settings."""

from typing import Annotated

from pydantic import BeforeValidator

from fastvideo_core.config.settings import Settings
from fastvideo_core.models.families.settings import ModelPath

PICTURE_MODEL = "facebook/dinov2-base"
TEXT_MODEL = "google/siglip2-base-patch16-224"  # unlike the first SigLIP, it also reads Chinese prompts


OptionalModel = Annotated[ModelPath | None, BeforeValidator(lambda value: None if value == "none" else value)]


class MeasureSettings(Settings):
    heading = "Measures"

    picture_model: OptionalModel = PICTURE_MODEL
    """The image model that compares pictures with each other: a Hub id, a folder, or none."""
    text_model: OptionalModel = TEXT_MODEL
    """The model that compares pictures with texts, such as SigLIP or CLIP: a Hub id, a folder, or none."""
