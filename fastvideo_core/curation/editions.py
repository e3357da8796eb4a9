"""Which rows each edition of clips.csv had. A row that is missing from a saved table is one that the user deleted."""

import gzip
import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fastvideo_core.curation.clip import ADDED, CuratedClip, Range
from fastvideo_core.files.listing import OWN_FOLDER
from fastvideo_core.files.locations import redact_url
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.probe import Crop

EDITIONS = f"{OWN_FOLDER}/editions"


class WrittenRow(NamedTuple):
    """What is needed to put a deleted row back."""

    file_name: str
    digest: str
    origin: Range | None
    range: Range | None
    crop: Crop | None
    keep: bool
    duplicate_of: str

    @classmethod
    def of(cls, clip: CuratedClip) -> "WrittenRow":
        name = redact_url(clip.file_name)
        return cls(name, clip.digest, clip.origin, clip.range, clip.crop, clip.keep, clip.duplicate_of)

    def as_dropped(self) -> CuratedClip:
        """Return the row as if the user had set its `keep` to false."""
        edits: dict[str, object] = {"keep": False}
        if self.range != self.origin and not self.keep:
            edits["range"] = self.range
        return CuratedClip(
            self.file_name,
            self.digest,
            range=self.range if "range" in edits else self.origin,
            origin=self.origin,
            crop=self.crop,
            duplicate_of=self.duplicate_of,
            edits=edits,
            was_deleted=True,
        )


def read_edition(storage: Storage, edition: int) -> list[WrittenRow] | None:
    """Return None if the edition's file is missing or damaged. Format 2 wrote no such files."""
    try:
        stored = json.loads(gzip.decompress(storage.read(f"{EDITIONS}/{edition}.json.gz")))
    except (FileNotFoundError, gzip.BadGzipFile, zlib.error, EOFError):
        return None
    return [
        WrittenRow(name, digest, origin and Range(*origin), span and Range(*span), crop and Crop(*crop), *rest)
        for name, digest, origin, span, crop, *rest in stored
    ]


def write_edition(storage: Storage, edition: int, rows: Sequence[WrittenRow]) -> None:
    storage.write(f"{EDITIONS}/{edition}.json.gz", gzip.compress(json.dumps(rows).encode(), compresslevel=1))


def newest_edition(storage: Storage) -> int:
    numbers = (name.partition(".")[0] for name in storage.children(EDITIONS))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def deleted_rows(written: Sequence[WrittenRow], saved: Sequence[CuratedClip]) -> list[CuratedClip]:
    """Return the written rows that the saved table lacks, as dropped clips. A clip that the user added just goes."""
    missing = defaultdict[tuple[str, Range | None], list[WrittenRow]](list)
    for row in written:
        missing[row.digest or row.file_name, row.origin].append(row)
    for clip in saved:
        # Identical files have the same digest, and the user may have corrected a file's name in the table.
        if alike := missing.get((clip.digest or clip.file_name, clip.origin)):
            alike.remove(
                max(alike, key=lambda row: (common_ending(row.file_name, clip.file_name), row.crop == clip.crop))
            )
    return [row.as_dropped() for rows in missing.values() for row in rows if row.origin != ADDED]


def common_ending(first: str, second: str) -> int:
    """Count the characters in which two paths end alike."""
    if first == second:
        return len(first) + 1
    pairs = zip(reversed(first), reversed(second), strict=False)
    return next((count for count, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
