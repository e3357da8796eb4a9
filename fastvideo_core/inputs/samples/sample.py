"""An `InputSample` becomes one row of a dataset, and a `Verdict` says why a sample has no row.

A content key identifies what goes into a row, such as its pixels, wherever the file lies. Ids and content keys are
stored with the rows, and decide which rows a later run can reuse.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Rejection
from fastvideo_core.inputs.samples.paired import PairedKind
from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Measures, Probe, Window

PIXELS_VERSION = 1  # raise it if decoding gives other pixels for most clips; if only for some, add a `Correction`
_MAX_VERDICT_CAPTION = 2000


def entry_id(file_name: str, occurrence: int) -> str:
    """Return a listed clip's id. `occurrence` counts the earlier entries with the same file name."""
    return key_of("clip", file_name, occurrence)


def prompt_id(caption: str, occurrence: int) -> str:
    return key_of("prompt", caption, occurrence)


def window_id(entry: str, number: int) -> str:
    """Return the id of an entry's window, counted from 0. The first window has the entry's own id."""
    return key_of(entry, number) if number else entry


@dataclass(frozen=True, slots=True)
class Clip:
    """One window of a video or image file: a run of frames, with the size and frame rate at which they are read."""

    file: File
    probe: Probe
    window: Window
    digest: str | None = None  # of the file's bytes; None until the file has been hashed
    measures: Measures | None = None  # None until the window has been decoded
    is_excerpt: bool = False  # whether `probe` describes only a range of a longer file
    sample_rate: int = 0  # at which its sound is read. 0 if none is

    @property
    def corrections(self) -> tuple[str, ...]:
        return self.probe.corrections + self.window.corrections

    @property
    def first_frame_key(self) -> str:
        """The content key of the first frame. Empty extras are left out, to keep the keys of stored rows valid."""
        assert self.digest is not None
        window = self.window
        extras = filter(None, (window.crop, self.corrections, self.file.pictures and window.fps, window.source_times))
        return key_of(PIXELS_VERSION, self.digest, window.start_seconds, window.height, window.width, *extras)

    @property
    def pixels_key(self) -> str:
        return key_of(self.first_frame_key, self.window.frames, self.window.fps if self.window.frames > 1 else 0)


@dataclass(frozen=True, slots=True)
class PairedClip:
    """The part of a second picture or video that matches a clip's window."""

    kind: PairedKind
    clip: Clip  # with its digest, if it belongs to a sample
    from_top: bool  # whether it is cropped from the top, as a photo is

    @property
    def pixels_key(self) -> str:
        return key_of(self.clip.pixels_key, self.from_top)


@dataclass(frozen=True, slots=True)
class Mask(PairedClip):
    """Says how much each pixel of a clip's window counts in the loss."""

    min_value: float  # the weight of black


@dataclass(frozen=True, slots=True)
class InputSample:
    """What becomes one row: a caption, and a clip unless it is a prompt alone."""

    id: str
    file_name: str
    caption: str
    clip: Clip | None = None
    columns: dict[str, Any] | None = None  # a validation row's own values
    kept: Mapping[str, Any] | None = None  # the values of --keep-columns
    mask: Mask | None = None
    repeats: int = 1  # how many times an epoch uses its row
    is_reg: bool = False  # whether its row is for regularisation
    control: PairedClip | None = None  # the file that its table row names, if any

    @property
    def paired(self) -> list[PairedClip]:
        return [paired for paired in (self.mask, self.control) if paired]

    @property
    def is_hashed(self) -> bool:
        """Whether its content keys can be computed: its file has been hashed, or it is a prompt without a file."""
        return self.clip is None or self.clip.digest is not None

    @property
    def has_sound(self) -> bool:
        return self.clip is not None and self.clip.sample_rate > 0

    def key_of(self, need: str) -> str:
        """Return the content key of what a part of a row is made from: "caption", "frames" or "first_frame"."""
        if need == "caption":
            return self.caption
        assert self.clip is not None
        return self.clip.pixels_key if need == "frames" else self.clip.first_frame_key

    @property
    def input_key(self) -> str:
        """A short hash of the caption and the file's bytes. Unlike the content keys, it ignores the window."""
        return key_of(self.caption, self.clip and self.clip.digest)[:12]


@dataclass(frozen=True, slots=True)
class Verdict:
    """Why a sample has no row."""

    id: str
    file_name: str
    caption: str
    verdict: Literal["reject", "failed"]  # after a `Rejection` or a `Failure`
    reason: str
    detail: str

    @classmethod
    def rejected(cls, sample: InputSample, rejection: Rejection) -> "Verdict":
        caption = sample.caption[:_MAX_VERDICT_CAPTION]
        return cls(sample.id, sample.file_name, caption, "reject", rejection.reason.value, rejection.detail)

    @classmethod
    def failed(cls, sample: InputSample, error: str) -> "Verdict":
        return cls(sample.id, sample.file_name, sample.caption[:_MAX_VERDICT_CAPTION], "failed", "failed", error)
