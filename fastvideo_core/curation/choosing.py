"""Choosing among the clips: dropping all but the best of each set of copies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastvideo_core.curation.clip import CuratedClip
from fastvideo_core.curation.duplicates import originals
from fastvideo_core.curation.settings import ChoiceSettings
from fastvideo_core.files.rejections import Reason


def is_compared(clip: CuratedClip) -> bool:
    """One that only the user has dropped still stands for its copies, or the next would take its place."""
    return clip.hashes is not None and (clip.keep or not clip.reason)


def without_copies(
    clips: Sequence[CuratedClip], embeddings: Mapping[str, Any], settings: ChoiceSettings
) -> list[CuratedClip]:
    """`embeddings` are by id. What the user has kept comes first, then what they have edited, and then the best."""

    def rank(at: int) -> tuple[Any, ...]:
        clip = clips[at]
        return not clip.edits.get("keep"), not (clip.edits and clip.keep), -clip.quality, len(clip.file_name)

    order = sorted((at for at, clip in enumerate(clips) if is_compared(clip)), key=rank)
    ranked, vectors = [clips[at] for at in order], None
    if embeddings:
        unknown = np.zeros_like(next(iter(embeddings.values())))
        vectors = np.stack([embeddings.get(each.id, unknown) for each in ranked])

    def may_be_copy(copy: int, original: int) -> bool:
        return not ranked[copy].edits.get("keep") and not _adjoin(ranked[copy], ranked[original])

    seconds = [each.hashed_seconds for each in ranked]
    limits = settings.duplicate_distance, vectors, settings.duplicate_cosine
    chosen = list(clips)
    for copy, original in originals([each.hashes for each in ranked], seconds, *limits, may_be_copy).items():
        marks: dict[str, Any] = {"detail": f"It is a copy of {ranked[original]}.", "duplicate_of": ranked[original].id}
        chosen[order[copy]] = replace(ranked[copy], reason=Reason.DUPLICATE.value, **marks)
    return chosen


def _adjoin(first: CuratedClip, second: CuratedClip) -> bool:
    """Say whether they are pieces of one long shot."""
    return first.file_name == second.file_name and first.shot == second.shot and first.range != second.range
