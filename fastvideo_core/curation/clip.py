"""Defines a clip, which is one row of a curation's table, and the summary that counts a curation's clips."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Crop
from fastvideo_core.summary import Block, Bullet, DataTable, Panel, ShellCommand, Summary, format_count

TO_THE_END = 10**9  # the end of a range whose end was left blank
NOT_IN_INPUT = "not_in_input"  # the drop reason of an edited row whose video has left the input
FAILED = "failed"  # the drop reason of a clip whose scan, embedding or caption failed
CAPTION_FIT = "caption_fit"  # the score that says how well a clip's caption matches it


class TimeRange(NamedTuple):
    """A range of a video in milliseconds, rounded down. The end is exclusive."""

    start: int
    end: int

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1000

    def overlap(self, other: "TimeRange") -> int:
        return max(0, min(self.end, other.end) - max(self.start, other.start))


WHOLE_VIDEO = TimeRange(0, TO_THE_END)
ADDED = TimeRange(0, 0)  # the `origin` of a clip that the user has added to the table


def subtract_ranges(span: TimeRange, removed: Iterable[TimeRange]) -> list[TimeRange]:
    """Return the parts of `span` that no range of `removed` covers."""
    remaining = []
    start = span.start
    for gap in sorted(filter(span.overlap, removed)):
        if gap.start > start:
            remaining.append(TimeRange(start, gap.start))
        start = max(start, gap.end)
    if start < span.end:
        remaining.append(TimeRange(start, span.end))
    return remaining


def _in_words(reason: str) -> str:
    return "dropped by you" if reason == "edited" else reason


@dataclass(frozen=True, slots=True)
class CuratedClip:
    """One shot of a video, or a placeholder for a file without shots. A clip with a `reason` is dropped."""

    file_name: str
    digest: str = ""  # of the file's content, if the file could be read
    range: TimeRange | None = None  # None for a photo, a folder of frames and a file that could not be read
    origin: TimeRange | None = None  # the range before the user changed it
    crop: Crop | None = None
    caption: str = ""
    caption_by: str = ""  # input, user, or model:NAME
    scores: Mapping[str, float] = field(default_factory=dict)
    reason: str = ""
    detail: str = ""
    duplicate_of: str = ""
    edits: Mapping[str, Any] = field(default_factory=dict)  # the user's caption, keep, range and crop
    other_cells: Mapping[str, str] = field(default_factory=dict)  # the user's own columns
    hashes: Any = field(default=None, compare=False)  # a uint64 perceptual hash of each frame
    first_frame: int = field(default=0, compare=False)  # the number of the first hashed frame
    hashed_seconds: float = field(default=0, compare=False)  # the hashed frames' duration. `range` may be longer
    hashed_aspect: float = field(default=1, compare=False)  # their width divided by their height, without black bars
    shot: int | None = None  # the frame at which its shot begins. None if it has no frames
    quality: float = 0  # of two duplicates, the one with the higher quality is kept
    was_kept: bool = False  # whether, in the saved table, the rows for this clip's range all had `keep` true
    was_deleted: bool = False  # whether the user deleted the clip's row from the table

    @property
    def id(self) -> str:
        source = self.digest if self.reason == NOT_IN_INPUT and self.digest else self.file_name
        return f"clip-{key_of(source, self.range, self.crop)[:12]}"

    @property
    def sheet_key(self) -> str:
        """Identifies the clip on the served sheet. Unlike `id`, it changes when other footage takes the file's name."""
        return f"{self.id}-{self.digest[:8]}"

    @property
    def known_seconds(self) -> float:
        """The clip's duration, or 0 if its range is missing or has no end."""
        return self.range.seconds if self.range and self.range.end != TO_THE_END else 0

    @property
    def keep(self) -> bool:
        return self.reason != NOT_IN_INPUT and bool(self.edits.get("keep", not self.reason))

    @property
    def is_dropped_by_user(self) -> bool:
        return self.edits.get("keep") is False

    @property
    def is_listed(self) -> bool:
        """Whether the table shows the clip. A deleted row stays hidden while its video is missing from the input."""
        return not (self.was_deleted and self.reason == NOT_IN_INPUT)

    @property
    def shown_reason(self) -> str:
        if self.keep:
            return ""
        return "edited" if self.is_dropped_by_user and self.reason != NOT_IN_INPUT else self.reason

    @property
    def verdict(self) -> str:
        """What a page calls the clip: "kept", or why it is dropped."""
        return _in_words(self.shown_reason) or "kept"

    def has_doubtful_caption(self, threshold: float) -> bool:
        """Say whether the clip is kept with a caption that does not seem to fit. The user's own is never doubted."""
        return self.keep and "caption" not in self.edits and self.scores.get(CAPTION_FIT, threshold) < threshold

    def overlaps(self, span: TimeRange | None) -> bool:
        """Say whether the clip overlaps the range. A missing range stands for the whole file."""
        return not self.range or not span or self.range.overlap(span) > 0

    def with_default_cells(self, cells: Mapping[str, str]) -> "CuratedClip":
        """Return a copy that takes from `cells` each user column that the clip has no value for."""
        return replace(self, other_cells={**cells, **self.other_cells}) if cells else self

    def __str__(self) -> str:
        return self.file_name + (f" at {self.range.start / 1000:g} s" if self.range else "")


class CurationSummary(Summary):
    """The counts of a curation. `clips` is `kept` plus `dropped`. Each video has at least one clip."""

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
    def of(cls, clips: Sequence[CuratedClip], warnings: list[str], **other_fields: Any) -> Self:
        kept = [clip for clip in clips if clip.keep]
        dropped = [clip for clip in clips if not clip.keep]
        if uncaptioned := sum(not clip.caption for clip in kept):
            remedy = "Give --captioner, or write them in."
            warnings = [*warnings, f"{uncaptioned:,} kept clips lack the caption that preprocess needs. {remedy}"]
        return cls(
            clips=len(clips),
            kept=len(kept),
            dropped=len(dropped),
            edited=sum(bool(clip.edits) for clip in clips),
            failed=sum(clip.reason == FAILED for clip in clips),
            kept_seconds=round(sum(clip.known_seconds for clip in kept), 3),
            reasons=dict(Counter(clip.shown_reason for clip in dropped).most_common()),
            examples={clip.shown_reason: f"{clip}: {clip.detail}".strip(": ") for clip in reversed(dropped)},
            warnings=warnings,
            **other_fields,
        )

    def describe(self) -> Iterator[Block]:
        found = f"{format_count(self.clips, 'clip')} in {format_count(self.videos, 'video')}"
        yield f"{found}: {self.kept:,} kept, {self.dropped:,} dropped."
        for reason, count in self.reasons.items():
            yield Bullet(f"{_in_words(reason)}: {count:,}, such as {self.examples[reason]}")
        yield f"Decoded {format_count(self.decoded, 'video')}, and wrote {format_count(self.captioned, 'caption')}."
        yield f"Table: {self.table}"
        yield ShellCommand("To see the clips", f"fvflow report {shlex.quote(self.output_dir)}")

    def panels(self) -> Iterator[Panel]:
        dropped = [(_in_words(reason), count, self.examples[reason]) for reason, count in self.reasons.items()]
        table = DataTable.of(("reason", "clips", "example"), [("kept", self.kept, ""), *dropped])
        counts = f"{self.kept:,} of {self.clips:,} clips from {self.videos:,} videos are kept."
        yield Panel("clips", f"{counts} Table: {self.table}", table)

    def checked(self) -> Self:
        """Return the summary, or raise an error that carries it if any clip failed."""
        if self.failed:
            cause = self.examples.get(FAILED, "")
            raise WorkError(f"{self.failed:,} clips failed. {cause} Run again to do only those.", self)
        return self

    def check_any_kept(self) -> None:
        if not self.kept:
            why = ", ".join(f"{count:,} {reason}" for reason, count in self.reasons.items())
            raise RequestError(f"No clip was kept ({why}). Lower a threshold, or change keep in {self.table}.")
