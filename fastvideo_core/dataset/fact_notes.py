"""The notes with what a dataset knows of its input's files. An update adds a note of the new facts alone."""

from collections.abc import Sequence
from contextlib import suppress

from fastvideo_core.dataset.manifest import Manifest
from fastvideo_core.dataset.notes import DamagedNoteError, read_note, write_note
from fastvideo_core.files.facts import Facts
from fastvideo_core.files.storage import Storage
from fastvideo_core.process.prefetch import prefetch_map

_MOST_IN_A_NOTE = 50_000


def stored_facts(storage: Storage, manifest: Manifest) -> tuple[Facts, bool]:
    """Read the facts of the notes that are sound, and say whether any is not. Those can be learned again."""

    def read(note: str) -> list[tuple[str, object]]:
        with suppress(DamagedNoteError):
            return read_note(storage, note)
        return []

    facts, lacks_some = Facts(), False
    for note, lines in zip(manifest.fact_notes, prefetch_map(read, manifest.fact_notes, 2), strict=True):
        facts.add_note(note, lines)
        lacks_some |= not lines
    return facts, lacks_some


def write_fact_notes(storage: Storage, facts: Facts, previous: Sequence[str], *, keep_unused: bool) -> list[str]:
    """Return the notes of the next version, in which a later one outranks an earlier.

    New facts take in the last notes while those are not much larger, so a fact is written a few times in all. Once
    most facts are of files that the input no longer has, the others are written anew.
    """
    counts = facts.counts()
    kept = [note for note in previous if note in counts]
    noted, used = (sum(counts[note][at] for note in kept) for at in (0, 1))
    if 2 * used < noted and not keep_unused:
        kept = []
    new = sum(count if keep_unused else used for note, (count, used) in counts.items() if note not in kept)
    while kept and counts[kept[-1]][0] <= min(2 * new, _MOST_IN_A_NOTE - new):
        new += counts[kept.pop()][0]
    written = []
    for lines in facts.outside(kept, _MOST_IN_A_NOTE, only_used=not keep_unused) if new else ():
        written.append(write_note(storage, "facts", lines))
        facts.add_note(written[-1], lines)
    return kept + written
