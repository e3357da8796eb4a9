"""Choosing among the clips: dropping all but the best of each set of copies."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastvideo_core.curation.clip import CuratedClip
from fastvideo_core.curation.duplicates import originals
from fastvideo_core.curation.settings import ChoiceSettings
from fastvideo_core.files.rejections import Reason


def is_compared(clip: CuratedClip) -> bool:
    """Footage that the user has dropped is compared too, or a copy of it would take its place."""
    return clip.hashes is not None and (clip.keep or _is_unwanted(clip))


def without_copies(
    clips: Sequence[CuratedClip],
    embeddings: Mapping[str, Any],
    settings: ChoiceSettings,
    miniatures_of: Callable[[CuratedClip], Any],
) -> list[CuratedClip]:
    """Mark each copy as a duplicate of the clip that stands for it. `embeddings` are by the clips' ids."""
    chosen = _without_identical_to_unwanted(clips)
    order = sorted((at for at, clip in enumerate(chosen) if is_compared(clip)), key=lambda at: _rank(chosen[at]))
    ranked = [chosen[at] for at in order]
    vectors = None
    if embeddings:
        unknown = np.zeros_like(next(iter(embeddings.values())))
        vectors = np.stack([embeddings.get(each.id, unknown) for each in ranked])

    def may_be_copy(copy: int, original: int) -> bool:
        return _may_give_way(ranked[copy], ranked[original])

    seconds = [each.hashed_seconds for each in ranked]
    limits = settings.duplicate_distance, vectors, settings.duplicate_cosine
    hashes = [each.hashes for each in ranked]
    copies = originals(hashes, seconds, *limits, may_be_copy, lambda at: miniatures_of(ranked[at]))
    for copy, original in copies.items():
        chosen[order[copy]] = _as_copy(ranked[copy], ranked[original])
    return chosen


def _is_unwanted(clip: CuratedClip) -> bool:
    """Say whether the user has dropped the footage itself. To delete a duplicate's row drops only that copy."""
    return clip.is_dropped_by_user and not clip.duplicate_of


def _rank(clip: CuratedClip) -> tuple[bool, bool, float, int]:
    """Unwanted footage comes first, then a clip that was in use when the user edited it, and then the best."""
    is_edited_in_use = bool(clip.edits) and clip.was_kept and "keep" not in clip.edits
    return not _is_unwanted(clip), not is_edited_in_use, -clip.quality, len(clip.file_name)


def _may_give_way(copy: CuratedClip, original: CuratedClip) -> bool:
    """To set `keep` on one clip never drops another that the table kept."""
    if "keep" in copy.edits or ("keep" in original.edits and copy.was_kept):
        return False
    are_pieces_of_one_shot = (copy.file_name, copy.shot) == (original.file_name, original.shot)
    return not are_pieces_of_one_shot or copy.range == original.range


def _without_identical_to_unwanted(clips: Sequence[CuratedClip]) -> list[CuratedClip]:
    """Unwanted seconds stay out of every file with the same bytes, even when no duplicates are looked for."""
    unwanted = defaultdict[str, list[CuratedClip]](list)
    for clip in clips:
        if clip.digest and _is_unwanted(clip):
            unwanted[clip.digest].append(clip)
    chosen = []
    for clip in clips:
        others = (each for each in unwanted.get(clip.digest, ()) if each.file_name != clip.file_name)
        original = next((each for each in others if each.shares_seconds(clip.range)), None) if clip.keep else None
        chosen.append(_as_copy(clip, original) if original and _may_give_way(clip, original) else clip)
    return chosen


def _as_copy(clip: CuratedClip, original: CuratedClip) -> CuratedClip:
    detail = f"It is a copy of {original}{', which you dropped' if original.is_dropped_by_user else ''}."
    return replace(clip, reason=Reason.DUPLICATE.value, detail=detail, duplicate_of=original.id)
