"""What a curation says of itself."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Self

from fastvideo_core.curation.clip import CuratedClip
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.summary import Block, Bullet, DataTable, Panel, ShellCommand, Summary, counted

FAILED = "failed"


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
        found = f"{counted(self.clips, 'clip')} in {counted(self.videos, 'video')}"
        yield f"{found}: {self.kept:,} kept, {self.dropped:,} dropped."
        for reason, count in self.reasons.items():
            yield Bullet(f"{reason}: {count:,}, such as {self.examples[reason]}")
        yield f"Decoded {counted(self.decoded, 'video')}, and wrote {counted(self.captioned, 'caption')}."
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
