"""The filters that need decoded frames."""

from fastvideo_core.files.rejections import Reason, Rejection
from fastvideo_core.inputs.sample_settings import ContentSettings
from fastvideo_core.media.probe import Measures

# In 8-bit levels; compression noise on a flat or frozen picture stays below these.
BLANK_CONTRAST = 2.0
STATIC_MOTION = 0.5


def content_rejection(measures: Measures, frames: int, settings: ContentSettings) -> Rejection | None:
    if settings.reject_blank and measures.contrast < BLANK_CONTRAST:
        detail = f"Its contrast is {measures.contrast:.1f} levels, under {BLANK_CONTRAST:g}."
        return Rejection(Reason.BLANK, f"{detail} Leave out --reject-blank to keep it.")
    if settings.reject_static and frames > 1 and measures.motion < STATIC_MOTION:
        detail = f"Its frames differ by {measures.motion:.2f} levels, under {STATIC_MOTION:g}."
        return Rejection(Reason.STATIC, f"{detail} Leave out --reject-static to keep it.")
    return None
