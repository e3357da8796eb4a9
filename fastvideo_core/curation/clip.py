"""A clip: one row of the table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Crop

TO_THE_END = 10**9  # of a range whose end was left blank
NOT_IN_INPUT = "not_in_input"


class Range(NamedTuple):
    """Milliseconds of a video, rounded down. Its end is not part of it."""

    start: int
    end: int

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1000

    def overlap(self, other: "Range") -> int:
        return max(0, min(self.end, other.end) - max(self.start, other.start))


WHOLE_VIDEO = Range(0, TO_THE_END)
ADDED = Range(0, 0)  # the origin of a clip that the user has added beside those that were found


def remaining_seconds(span: Range, taken: Iterable[Range]) -> list[Range]:
    """Return the parts of a range that none of the `taken` ones covers."""
    pieces = []
    start = span.start
    for each in sorted(each for each in taken if each.overlap(span)):
        if each.start > start:
            pieces.append(Range(start, each.start))
        start = max(start, each.end)
    if start < span.end:
        pieces.append(Range(start, span.end))
    return pieces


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
    first_frame: int = field(default=0, compare=False)  # the number of the first of those frames
    hashed_seconds: float = field(default=0, compare=False)  # of those frames. A user's range may reach past them
    shot: int | None = None  # the frame at which its shot begins. None if it has no frames
    quality: float = 0  # the higher of two copies is kept
    was_kept: bool = False  # whether the table that the user saved kept all of its seconds
    was_deleted: bool = False  # whether the user deleted its row from that table

    @property
    def id(self) -> str:
        source = self.digest if self.reason == NOT_IN_INPUT and self.digest else self.file_name
        return f"clip-{key_of(source, self.range, self.crop)[:12]}"

    @property
    def known_seconds(self) -> float:
        """Its length, or 0 if its range does not tell."""
        return self.range.seconds if self.range and self.range.end != TO_THE_END else 0

    @property
    def keep(self) -> bool:
        return self.reason != NOT_IN_INPUT and bool(self.edits.get("keep", not self.reason))

    @property
    def is_dropped_by_user(self) -> bool:
        return self.edits.get("keep") is False

    @property
    def is_listed(self) -> bool:
        """Whether the table shows it. A deleted row stays out of sight while its footage is away."""
        return not (self.was_deleted and self.reason == NOT_IN_INPUT)

    @property
    def shown_reason(self) -> str:
        if self.keep:
            return ""
        return "edited" if self.is_dropped_by_user and self.reason != NOT_IN_INPUT else self.reason

    def shares_seconds(self, span: Range | None) -> bool:
        """No range stands for the whole file."""
        return not self.range or not span or self.range.overlap(span) > 0

    def with_cells(self, cells: Mapping[str, str]) -> "CuratedClip":
        """Fill those of the user's own columns that it lacks."""
        return replace(self, other_cells={**cells, **self.other_cells}) if cells else self

    def __str__(self) -> str:
        return self.file_name + (f" at {self.range.start / 1000:g} s" if self.range else "")
