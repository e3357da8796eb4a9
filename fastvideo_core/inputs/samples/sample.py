"""A sample is what becomes one row; a verdict says why one does not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Rejection
from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Measures, Probe, Window

PIXELS_VERSION = 1  # raise it when reading gives other pixels for most clips; else add a Correction
_CAPTION_SHOWN = 2000


def entry_id(file_name: str, occurrence: int) -> str:
    return key_of("clip", file_name, occurrence)


def prompt_id(caption: str, occurrence: int) -> str:
    return key_of("prompt", caption, occurrence)


def window_id(entry: str, number: int) -> str:
    return key_of(entry, number) if number else entry


@dataclass(frozen=True, slots=True)
class Clip:
    """One window of a video or image file."""

    file: File
    probe: Probe
    window: Window
    digest: str | None = None  # of the file; None until someone has read it
    measures: Measures | None = None  # None until someone has decoded the window
    is_excerpt: bool = False  # whether `probe` is of a range, and the file longer

    @property
    def corrections(self) -> tuple[str, ...]:
        return self.probe.corrections + self.window.corrections

    @property
    def first_frame_key(self) -> str:
        """What a whole, plain video lacks is left out, so that its key is the one that was released."""
        assert self.digest is not None
        window = self.window
        extras = filter(None, (window.crop, self.corrections, self.file.pictures and window.fps))
        return key_of(PIXELS_VERSION, self.digest, window.start_seconds, window.height, window.width, *extras)

    @property
    def pixels_key(self) -> str:
        return key_of(self.first_frame_key, self.window.frames, self.window.fps if self.window.frames > 1 else 0)


@dataclass(frozen=True, slots=True)
class Sample:
    """What becomes one row: a caption, and a clip unless it is a prompt alone."""

    id: str
    file_name: str
    caption: str
    clip: Clip | None = None
    columns: dict[str, Any] | None = None  # a validation row's own values
    kept: Mapping[str, Any] | None = None  # those of --keep-columns

    @property
    def is_identified(self) -> bool:
        """Whether its content, and so its keys, are known."""
        return self.clip is None or self.clip.digest is not None

    def key_of(self, need: str) -> str:
        """Identify its "caption", "frames" or "first_frame" by content."""
        if need == "caption":
            return self.caption
        assert self.clip is not None
        return self.clip.pixels_key if need == "frames" else self.clip.first_frame_key

    @property
    def input_key(self) -> str:
        return key_of(self.caption, self.clip and self.clip.digest)[:12]


@dataclass(frozen=True, slots=True)
class Verdict:
    """Why a sample has no row."""

    id: str
    file_name: str
    caption: str
    verdict: Literal["reject", "failed"]
    reason: str
    detail: str

    @classmethod
    def rejected(cls, sample: Sample, rejection: Rejection) -> "Verdict":
        caption = sample.caption[:_CAPTION_SHOWN]
        return cls(sample.id, sample.file_name, caption, "reject", rejection.reason.value, rejection.detail)

    @classmethod
    def failed(cls, sample: Sample, error: str) -> "Verdict":
        return cls(sample.id, sample.file_name, sample.caption[:_CAPTION_SHOWN], "failed", "failed", error)
