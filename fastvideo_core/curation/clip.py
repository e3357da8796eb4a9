"""A clip: one row of the table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Crop

TO_THE_END = 10**9  # of a range whose end was left blank


class Range(NamedTuple):
    """Milliseconds of a video, rounded down. Its end is not part of it."""

    start: int
    end: int

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1000

    def overlap(self, other: "Range") -> int:
        return max(0, min(self.end, other.end) - max(self.start, other.start))


@dataclass(frozen=True, slots=True)
class CuratedClip:
    """A shot, or what stands for a file without any. It is dropped if it has a `reason`."""

    file_name: str
    digest: str = ""  # of the file, if it could be read
    range: Range | None = None  # None for a picture, a folder of frames and a file that could not be read
    origin: Range | None = None  # the range before the user changed it
    crop: Crop | None = None
    caption: str = ""
    caption_by: str = ""  # input, user, or model:NAME
    scores: Mapping[str, float] = field(default_factory=dict)
    reason: str = ""
    detail: str = ""
    duplicate_of: str = ""
    edits: Mapping[str, Any] = field(default_factory=dict)  # the user's caption, keep, range and crop
    other_cells: Mapping[str, str] = field(default_factory=dict)
    hashes: Any = field(default=None, compare=False)  # of its frames, uint64
    hashed_seconds: float = field(default=0, compare=False)  # of those frames. A user's range may reach past them
    shot: int | None = None  # the frame at which its shot begins. None if it has no frames
    quality: float = 0  # the higher of two copies is kept

    @property
    def id(self) -> str:
        return f"clip-{key_of(self.file_name, self.range, self.crop)[:12]}"

    @property
    def origin_key(self) -> str:
        return key_of(self.file_name, self.origin)

    @property
    def known_seconds(self) -> float:
        """Its length, or 0 if its range does not tell."""
        return self.range.seconds if self.range and self.range.end != TO_THE_END else 0

    @property
    def keep(self) -> bool:
        return bool(self.edits.get("keep", not self.reason))

    @property
    def shown_reason(self) -> str:
        return "" if self.keep else "edited" if "keep" in self.edits else self.reason

    def __str__(self) -> str:
        return self.file_name + (f" at {self.range.start / 1000:g} s" if self.range else "")
