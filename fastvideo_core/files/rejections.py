"""The reasons why a sample is left out of a dataset.

A rejection is the input's fault, so it is not retried and does not fail the run. A `Failure` may be temporary.
"""

from dataclasses import dataclass
from enum import StrEnum


class Reason(StrEnum):
    """The stable code of a rejection."""

    NO_CAPTION = "no_caption"
    CAPTION_TOO_LONG = "caption_too_long"
    CAPTION_UNREADABLE = "caption_unreadable"
    CAPTION_DESTROYED = "caption_destroyed"
    MISSING = "missing"
    AMBIGUOUS = "ambiguous"
    ARCHIVE_LIMIT = "archive_limit"
    EMPTY = "empty"
    LFS_POINTER = "lfs_pointer"
    PLAYLIST = "playlist"
    NOT_MEDIA = "not_media"
    UNSUPPORTED = "unsupported"
    NO_VIDEO = "no_video"
    NO_INDEX = "no_index"
    TRUNCATED = "truncated"
    CORRUPT = "corrupt"
    DECODER_CRASH = "decoder_crash"
    HDR = "hdr"
    FRAME_TOO_LARGE = "frame_too_large"
    LOW_RESOLUTION = "low_resolution"
    ASPECT = "aspect"
    SHAPE_CHANGES = "shape_changes"
    BAD_RANGE = "bad_range"
    BAD_CROP = "bad_crop"
    BAD_MASK = "bad_mask"
    BAD_CONTROL = "bad_control"
    BAD_SOUND = "bad_sound"
    TOO_SHORT = "too_short"
    TOO_LONG = "too_long"
    STILL = "still"
    DUPLICATE = "duplicate"
    BLANK = "blank"
    STATIC = "static"


@dataclass(frozen=True, slots=True)
class Rejection:
    """Why one sample is left out: a code, and a sentence for people."""

    reason: Reason
    detail: str  # a sentence with the numbers and the remedy


class Failure(str):
    """The message of an error that may be temporary or the machine's fault, and is therefore never cached."""


class RejectedError(Exception):
    """Carries a rejection out of the code that found it."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(reason, detail)
        self.rejection = Rejection(reason, detail)
