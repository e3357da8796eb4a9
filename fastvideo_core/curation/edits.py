"""Laying the user's edits over the clips that were found. An edit belongs to seconds of a video's content."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from fastvideo_core.curation.clip import ADDED, NOT_IN_INPUT, WHOLE_VIDEO, CuratedClip, Range, remaining_seconds
from fastvideo_core.curation.matching import Found, match_rows
from fastvideo_core.curation.stored_table import SavedTable
from fastvideo_core.inputs.captions.replies import caption_or_none
from fastvideo_core.media.probe import Crop

Measure = Callable[[Range | None, Crop | None, CuratedClip], CuratedClip]

_WAITING = "The input no longer has this footage. The row stays, so that your edits apply if it comes back."


def with_edits(found: Found, table: SavedTable, measure: Measure) -> list[CuratedClip]:
    """Return every clip in the table's order. A deleted row comes back as dropped."""
    matched = match_rows(found, table)
    clips = list[CuratedClip]()
    for name, found_in_file in found.items():
        rows = [replace(row, file_name=name) for row in matched.by_file.get(name, ())]
        clips += _clips_of_video(found_in_file, rows, measure) if rows else found_in_file
    for row in matched.without_video:
        if (row.edits or row.other_cells) and (row.digest or not row.was_deleted):
            caption_by = "user" if "caption" in row.edits else row.caption_by
            clips.append(replace(row, reason=NOT_IN_INPUT, detail=_WAITING, caption_by=caption_by))
    return sorted(clips, key=lambda clip: (clip.file_name, clip.reason != NOT_IN_INPUT, clip.range or Range(0, 0)))


def _clips_of_video(found: Sequence[CuratedClip], rows: Sequence[CuratedClip], measure: Measure) -> list[CuratedClip]:
    """An edited row keeps its seconds whatever cuts are found later, and the other clips are trimmed around it."""
    rows = [each for row in rows for each in _for_each_shot(row, found)]
    untouched = _by_origin([row for row in rows if not row.edits])
    unclaimed = _by_origin(found)
    edited = []
    claimed = list[Range]()  # the seconds of edited rows that are no longer one of the clips found
    for row in (each for each in rows if each.edits):
        same_clips = unclaimed.get(row.origin, [])
        # A row without a digest only stood for the video while it could not be read.
        same_rows = [each for each in untouched.get(row.origin, []) if each.digest]
        like = max(found, key=lambda clip: (row.origin or row.range or WHOLE_VIDEO).overlap(clip.range or WHOLE_VIDEO))
        if len(same_clips) > len(same_rows):
            # An input may list the same seconds with several crops.
            other_crops = [each.crop for each in same_rows]
            like = max(same_clips, key=lambda clip: (clip.crop == row.crop, clip.crop not in other_crops))
            same_clips.remove(like)
        elif row.origin and (same_rows or row.origin == ADDED):
            row = _as_added(row)
        elif row.origin:
            claimed.append(row.origin)
        edited.append(_edited(row, like, measure))

    dropped = [clip.range or WHOLE_VIDEO for clip in edited if clip.is_dropped_by_user and "range" in clip.edits]
    clips = []
    for clip in (each for same_clips in unclaimed.values() for each in same_clips):
        for piece in _trimmed(clip, claimed + dropped, measure):
            same_rows = [row for row in untouched.get(piece.origin, ()) if row.crop == piece.crop]
            clips.append(_carried_over(piece, same_rows or untouched.get(piece.origin, []), rows))
    for clip in edited:
        has_own_seconds = "range" in clip.edits or "keep" in clip.edits
        clips += [clip] if has_own_seconds else _trimmed(clip, dropped, measure)
    return clips


def _by_origin(clips: Sequence[CuratedClip]) -> dict[Range | None, list[CuratedClip]]:
    groups = defaultdict[Range | None, list[CuratedClip]](list)
    for clip in clips:
        groups[clip.origin].append(clip)
    return groups


def _for_each_shot(row: CuratedClip, found: Sequence[CuratedClip]) -> list[CuratedClip]:
    """The one row of a video that could not be read stands for all of its shots, once it can be."""
    if row.origin or "range" in row.edits or any(clip.origin is None for clip in found):
        return [row]
    return [replace(row, range=clip.range, origin=clip.origin) for clip in found]


def _as_added(row: CuratedClip) -> CuratedClip:
    """A copy of a row is a clip of its own, and takes nothing from the others unless it is dropped."""
    origin = row.range if row.is_dropped_by_user else ADDED
    return replace(row, origin=origin, edits={**row.edits, "range": row.range})


def _edited(row: CuratedClip, like: CuratedClip, measure: Measure) -> CuratedClip:
    """Apply a row's edits to `like`, the clip that is nearest to it."""
    span = row.edits.get("range", row.origin)
    crop = row.edits.get("crop", like.crop)
    clip = like if (span, crop) == (like.range, like.crop) else measure(span, crop, like)
    clip = replace(_carried_over(clip, [row], [row]), origin=row.origin, edits=row.edits, was_deleted=row.was_deleted)
    if row.is_dropped_by_user:
        clip = replace(clip, duplicate_of=row.duplicate_of)
    if "caption" in row.edits:
        clip = replace(clip, caption=row.edits["caption"], caption_by="user")
    return clip


def _trimmed(clip: CuratedClip, taken: Sequence[Range], measure: Measure) -> Iterator[CuratedClip]:
    """Yield what is left of a clip without these seconds."""
    if not clip.range or clip.shot is None:
        yield clip
        return
    for span in remaining_seconds(clip.range, taken):
        if span == clip.range:
            yield clip
        elif (piece := measure(span, clip.crop, clip)).shot is not None:  # it has at least one frame
            yield replace(piece, origin=span)


def _carried_over(clip: CuratedClip, same_rows: Sequence[CuratedClip], rows: Sequence[CuratedClip]) -> CuratedClip:
    """Give a clip what the table had for its seconds: the user's own columns, and a model's caption."""
    if same_rows and not clip.caption and same_rows[0].caption_by.startswith("model:"):
        caption = caption_or_none(same_rows[0].caption)  # release 0.2.0 wrote any reply into the table
        clip = replace(clip, caption=caption, caption_by=same_rows[0].caption_by) if caption else clip
    earlier = same_rows[:1] or [row for row in rows if row.shares_seconds(clip.range)]
    cells = defaultdict[str, dict[str, None]](dict)
    for row in earlier:
        for column, cell in row.other_cells.items():
            cells[column].update(dict.fromkeys(cell.split("; ") if len(earlier) > 1 else [cell]))
    clip = clip.with_cells({column: "; ".join(values) for column, values in cells.items()})
    return replace(clip, was_kept=bool(earlier) and all(row.keep for row in earlier))
