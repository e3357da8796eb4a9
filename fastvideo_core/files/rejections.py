"""The reasons why a sample is left out of a dataset.

A rejection is the input's fault, so it is not retried and does not fail the run. A `Failure` may be temporary.
"""

from dataclasses import dataclass
from enum import StrEnum


class Reason(StrEnum):
    """The stable code of a rejection. The docstrings of the codes are shown in the reference."""

    NO_CAPTION = "no_caption"
    """The caption is empty or missing, and there is no `--default-caption`."""
    CAPTION_TOO_LONG = "caption_too_long"
    """The caption has over 100,000 characters, or its file has over 4 MiB."""
    CAPTION_UNREADABLE = "caption_unreadable"
    """The caption file is in an unknown encoding, is rich text, or is broken JSON."""
    CAPTION_DESTROYED = "caption_destroyed"
    """A spreadsheet or a wrong encoding has destroyed the caption."""
    MISSING = "missing"
    """The input lists the file, but the file does not exist."""
    AMBIGUOUS = "ambiguous"
    """Two files match the name, the row lists several files, or the folder has two series of pictures."""
    ARCHIVE_LIMIT = "archive_limit"
    """A member of an archive expands past the limit."""
    EMPTY = "empty"
    """The file has no bytes."""
    LFS_POINTER = "lfs_pointer"
    """The file is a Git LFS pointer."""
    PLAYLIST = "playlist"
    """The file is a playlist or a concat script. Nothing that it refers to is opened."""
    NOT_MEDIA = "not_media"
    """The file is in no known video or image format."""
    UNSUPPORTED = "unsupported"
    """The format, codec or colour matrix cannot be read, as with JPEG XL, OpenEXR or a camera's raw image."""
    NO_VIDEO = "no_video"
    """The file has only sound."""
    NO_INDEX = "no_index"
    """The mp4 lacks its `moov` box."""
    TRUNCATED = "truncated"
    """The file or its frames end earlier than its header says."""
    CORRUPT = "corrupt"
    """The data is damaged."""
    DECODER_CRASH = "decoder_crash"
    """The file crashed two decoder processes in a row."""
    HDR = "hdr"
    """The video is Dolby Vision profile 5, which has no PQ or HLG layer."""
    FRAME_TOO_LARGE = "frame_too_large"
    """A frame is larger than the area of 16,384 x 16,384 pixels."""
    LOW_RESOLUTION = "low_resolution"
    """The shorter side is under `--min-resolution`."""
    ASPECT = "aspect"
    """Without aspect buckets, the video's shape is further from the target's than `--aspect-tolerance` allows."""
    SHAPE_CHANGES = "shape_changes"
    """The aspect ratio changes within the sample, as when a phone is turned."""
    BAD_RANGE = "bad_range"
    """The range is unreadable, empty or past the video's end, or the ranges and captions do not pair up."""
    BAD_CROP = "bad_crop"
    """The crop is unreadable, or lies outside the picture."""
    BAD_MASK = "bad_mask"
    """The mask is unreadable, black, of another shape or length, or one of several."""
    BAD_CONTROL = "bad_control"
    """The control is missing, unreadable, or of another shape or length."""
    BAD_SOUND = "bad_sound"
    """The sound is damaged, or has no decoder."""
    TOO_SHORT = "too_short"
    """The video has too few frames after retiming."""
    TOO_LONG = "too_long"
    """The video is longer than `--video-length-tolerance-range` allows."""
    STILL = "still"
    """The clip is a single picture, and the model is always given the first frame."""
    DUPLICATE = "duplicate"
    """Another clip with the same settings has the same bytes, range, crop and caption."""
    BLANK = "blank"
    """With `--reject-blank`, every frame is one flat colour."""
    STATIC = "static"
    """With `--reject-static`, no frame differs noticeably from the first."""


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
