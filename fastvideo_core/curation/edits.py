"""Laying the user's edits over the clips that were found."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from fastvideo_core.curation.clip import CuratedClip, Range
from fastvideo_core.curation.table import SavedRow, checksum, in_windows_1252
from fastvideo_core.files.locations import is_local, join
from fastvideo_core.media.probe import Crop

Measure = Callable[[Range | None, Crop | None, CuratedClip], CuratedClip]

_SAME_RANGE = 50  # milliseconds


def with_edits(
    found: Mapping[str, Sequence[CuratedClip]],
    saved: Sequence[SavedRow],
    written: Collection[str],
    folder: str,
    measure: Measure,
) -> tuple[list[CuratedClip], int]:
    """Return all clips, and how many the user has deleted; those come back as dropped.

    `found` has each file's clips, and `written` the origins of the rows that the table had.
    """
    by_digest, by_file = defaultdict[str, list[str]](list), defaultdict[str, list[SavedRow]](list)
    for name, clips in found.items():
        by_digest[clips[0].digest].append(name)
    for row in saved:
        name = row.clip.file_name
        name = name if name in found or name.startswith("/") or not is_local(name) else join(folder, name)
        moved = by_digest.get(row.clip.digest) if row.clip.digest and name not in found else None
        by_file[min(moved, key=lambda each: -_common_ending(each, name)) if moved else name].append(row)

    merged, deleted = list[CuratedClip](), 0
    for name in sorted({*found, *by_file}):
        own = [_against(row, name, found.get(name, ())) for row in by_file.get(name, ())]
        clips = _merged(found.get(name, ()), own, measure)
        for clip in clips:
            is_deleted = (
                not clip.edits and clip.origin_key in written and all(each.origin != clip.origin for each in own)
            )
            deleted += is_deleted
            merged.append(replace(clip, edits={"keep": False}) if is_deleted else clip)
    return merged, deleted


def _common_ending(first: str, second: str) -> int:
    return next((at for at, (a, b) in enumerate(zip(first[::-1], second[::-1], strict=False)) if a != b), len(first))


def _against(row: SavedRow, file_name: str, found: Sequence[CuratedClip]) -> CuratedClip:
    """A row that does not say how it was written is compared with the clip that it stands for."""
    clip = replace(row.clip, file_name=file_name)
    if not row.edition and not found:  # such as a row of totals
        return replace(clip, edits={name: it for name, it in clip.edits.items() if name != "keep"})
    if row.edition or not (ours := next((each for each in found if _is_near(each.range, clip.range)), None)):
        return clip
    same = {"range": True, "crop": clip.crop == ours.crop, "keep": clip.keep == ours.keep}
    same["caption"] = checksum(clip.caption) in map(checksum, ("", ours.caption, in_windows_1252(ours.caption)))
    return replace(clip, origin=ours.origin, edits={name: it for name, it in clip.edits.items() if not same[name]})


def _is_near(first: Range | None, second: Range | None) -> bool:
    if not first or not second:
        return first == second
    return all(abs(a - b) <= _SAME_RANGE for a, b in zip(first, second, strict=True))


def _merged(found: Sequence[CuratedClip], saved: Sequence[CuratedClip], measure: Measure) -> list[CuratedClip]:
    """An edited row keeps its range whatever is found later, and takes the place of what lies mostly within it."""
    untouched = {each.origin: each for each in saved if not each.edits}
    edited, by_origin = [each for each in saved if each.edits], {each.origin: each for each in found}
    taken = [each.origin for each in edited if each.origin not in untouched]
    clips = [
        _carried_on(each, untouched.get(each.origin, each))
        for each in found
        if not any(_covers(origin, each.origin) for origin in taken)
    ]
    clips += (_edited(each, by_origin.get(each.origin), found, measure) for each in edited)
    return sorted(clips, key=lambda each: each.range or Range(0, 0))


def _carried_on(clip: CuratedClip, saved: CuratedClip) -> CuratedClip:
    """Keep the user's own columns; and a model's caption, though this run may have no captioner."""
    if saved.caption_by.startswith("model:") and not clip.caption:
        clip = replace(clip, caption=saved.caption, caption_by=saved.caption_by)
    return replace(clip, other_cells={**saved.other_cells, **clip.other_cells}) if saved.other_cells else clip


def _covers(edited: Range | None, other: Range | None) -> bool:
    return edited == other or bool(edited and other and 2 * edited.overlap(other) > other.end - other.start)


def _edited(
    saved: CuratedClip, same: CuratedClip | None, found: Sequence[CuratedClip], measure: Measure
) -> CuratedClip:
    edits = saved.edits
    if not found:
        clip = replace(
            saved, reason="not_in_input", detail="The input no longer has this file. Its row stays for your edits."
        )
    else:
        shared = saved.origin or Range(0, 0)
        like = same or max(found, key=lambda each: shared.overlap(each.range) if each.range else 0)
        span, crop = edits.get("range", saved.origin), edits.get("crop", like.crop)
        clip = like if (span, crop) == (like.range, like.crop) else measure(span, crop, like)
        clip = replace(_carried_on(clip, saved), origin=saved.origin, edits=edits)
    return replace(clip, caption=edits["caption"], caption_by="user") if "caption" in edits else clip
