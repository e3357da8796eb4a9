"""A clip: one row of the table."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Crop
from fastvideo_core.summary import Block, Bullet, DataTable, Panel, ShellCommand, Summary, format_count

TO_THE_END = 10**9  # of a range whose end was left blank
NOT_IN_INPUT = "not_in_input"
FAILED = "failed"


class TimeRange(NamedTuple):
    """Milliseconds of a video, rounded down. Its end is not part of it."""

    start: int
    end: int

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1000

    def overlap(self, other: "TimeRange") -> int:
        return max(0, min(self.end, other.end) - max(self.start, other.start))


WHOLE_VIDEO = TimeRange(0, TO_THE_END)
ADDED = TimeRange(0, 0)  # the origin of a clip that the user has added beside those that were found


def remaining_seconds(span: TimeRange, taken: Iterable[TimeRange]) -> list[TimeRange]:
    """Return the parts of a range that none of the `taken` ones covers."""
    pieces = []
    start = span.start
    for each in sorted(each for each in taken if each.overlap(span)):
        if each.start > start:
            pieces.append(TimeRange(start, each.start))
        start = max(start, each.end)
    if start < span.end:
        pieces.append(TimeRange(start, span.end))
    return pieces


@dataclass(frozen=True, slots=True)
class CuratedClip:
    """A shot, or what stands for a file without any. It is dropped if it has a `reason`."""

    file_name: str
    digest: str = ""  # of the file, if it could be read
    range: TimeRange | None = None  # None for a picture, a folder of frames and a file that could not be read
    origin: TimeRange | None = None  # the range before the user changed it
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

    def shares_seconds(self, span: TimeRange | None) -> bool:
        """No range stands for the whole file."""
        return not self.range or not span or self.range.overlap(span) > 0

    def with_cells(self, cells: Mapping[str, str]) -> "CuratedClip":
        """Fill those of the user's own columns that it lacks."""
        return replace(self, other_cells={**cells, **self.other_cells}) if cells else self

    def __str__(self) -> str:
        return self.file_name + (f" at {self.range.start / 1000:g} s" if self.range else "")


class CurationSummary(Summary):
    """The counts of a curation. `clips` is `kept` and `dropped` together, and each video has at least one."""

    videos: int
    clips: int
    kept: int
    dropped: int
    decoded: int
    """The videos that this run decoded."""
    captioned: int
    """The captions that this run's model wrote."""
    edited: int
    failed: int
    """The clips whose scan, embedding or caption failed. The next run tries them again."""
    kept_seconds: float
    reasons: dict[str, int]
    examples: dict[str, str]
    output_dir: str
    table: str
    warnings: list[str]

    @classmethod
    def of(cls, clips: Sequence[CuratedClip], warnings: Sequence[str], **others: Any) -> Self:
        kept, dropped = [each for each in clips if each.keep], [each for each in clips if not each.keep]
        return cls(
            clips=len(clips),
            kept=len(kept),
            dropped=len(dropped),
            edited=sum(bool(each.edits) for each in clips),
            failed=sum(each.reason == FAILED for each in clips),
            kept_seconds=round(sum(each.known_seconds for each in kept), 3),
            reasons=dict(Counter(each.shown_reason for each in dropped).most_common()),
            examples={each.shown_reason: f"{each}: {each.detail}".strip(": ") for each in reversed(dropped)},
            warnings=[*warnings, *_about(kept)],
            **others,
        )

    def describe(self) -> Iterator[Block]:
        found = f"{format_count(self.clips, 'clip')} in {format_count(self.videos, 'video')}"
        yield f"{found}: {self.kept:,} kept, {self.dropped:,} dropped."
        for reason, count in self.reasons.items():
            yield Bullet(f"{reason}: {count:,}, such as {self.examples[reason]}")
        yield f"Decoded {format_count(self.decoded, 'video')}, and wrote {format_count(self.captioned, 'caption')}."
        yield f"Table: {self.table}"
        yield ShellCommand("To see the clips", f"fvflow report {shlex.quote(self.output_dir)}")

    def panels(self) -> Iterator[Panel]:
        dropped = [(reason, count, self.examples[reason]) for reason, count in self.reasons.items()]
        table = DataTable.of(("reason", "clips", "example"), [("kept", self.kept, ""), *dropped])
        counts = f"{self.kept:,} of {self.clips:,} clips from {self.videos:,} videos are kept."
        yield Panel("clips", f"{counts} Table: {self.table}", table)

    def checked(self) -> Self:
        if self.failed:
            cause = self.examples.get(FAILED, "")
            raise WorkError(f"{self.failed:,} clips failed. {cause} Run again to do only those.", self)
        return self

    def check_any_kept(self) -> None:
        if not self.kept:
            why = ", ".join(f"{count:,} {reason}" for reason, count in self.reasons.items())
            raise RequestError(f"No clip was kept ({why}). Lower a threshold, or change keep in {self.table}.")


def _about(kept: Sequence[CuratedClip]) -> Iterator[str]:
    if bare := sum(not each.caption for each in kept):
        yield f"{bare:,} kept clips lack the caption that preprocess needs. Give --captioner, or write them in."
