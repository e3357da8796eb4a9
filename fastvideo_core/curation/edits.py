"""Applies the edits that the user made in clips.csv to the clips that this run found. An edit belongs to a time range
of a video's content, so it survives when the file is renamed or other cuts are found.

*Found* clips come from this run's scan. *Written* rows are what an earlier run put in clips.csv, and *saved* rows are
what the file holds now. A saved row is a `CuratedClip` too. Its `origin` is its range before the user edited it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.curation.clip import ADDED, NOT_IN_INPUT, WHOLE_VIDEO, CuratedClip, TimeRange, subtract_ranges
from fastvideo_core.curation.table import SavedRow, SavedTable, WrittenRow, in_windows_1252
from fastvideo_core.files.locations import is_local, join, name_of
from fastvideo_core.inputs.captions.replies import caption_or_none
from fastvideo_core.inputs.tables.rows import checksum
from fastvideo_core.media.probe import Crop

Clips = Sequence[CuratedClip]
ClipsByFile = Mapping[str, Clips]  # the clips of each file in the input
RowsByFile = dict[str, list[CuratedClip]]  # the table's rows for each of those files
MeasureRange = Callable[[TimeRange | None, Crop | None, CuratedClip], CuratedClip]  # as `ClipFinder.measure`

_NOT_IN_INPUT_DETAIL = "The input no longer has this footage. The row stays, so that your edits apply if it comes back."
_RANGE_TOLERANCE = 50  # milliseconds


class _Timeline:
    """One video's clips or rows, to be searched by their ranges. A film has thousands."""

    def __init__(self, clips: Clips) -> None:
        self._clips = clips
        self._starts, self._ends = np.array([clip.range or WHOLE_VIDEO for clip in clips], float).reshape(-1, 2).T

    def most_overlapping(self, span: TimeRange) -> CuratedClip:
        return self._clips[int(self._overlaps(span).argmax())]

    def overlapping(self, span: TimeRange | None) -> list[CuratedClip]:
        return [self._clips[int(index)] for index in np.flatnonzero(self._overlaps(span or WHOLE_VIDEO))]

    def _overlaps(self, span: TimeRange) -> NDArray[np.float64]:
        starts: NDArray[np.float64] = np.maximum(self._starts, float(span.start))
        ends: NDArray[np.float64] = np.minimum(self._ends, float(span.end))
        return (ends - starts).clip(0)


def apply_edits(found: ClipsByFile, table: SavedTable, measure: MeasureRange) -> list[CuratedClip]:
    """Return every clip in the table's order, with the edits applied. A deleted row comes back as dropped."""
    by_file, without_video = _match_rows(found, table)
    clips = list[CuratedClip]()
    for name, found_in_file in found.items():
        rows = [replace(row, file_name=name) for row in by_file.get(name, ())]
        clips += _apply_to_video(found_in_file, rows, measure) if rows else found_in_file
    for row in without_video:
        # The user edited a row, then removed its video. A deleted row of a never-read file (no digest) is forgotten.
        if (row.edits or row.other_cells) and (row.digest or not row.was_deleted):
            caption_by = "user" if "caption" in row.edits else row.caption_by
            clips.append(replace(row, reason=NOT_IN_INPUT, detail=_NOT_IN_INPUT_DETAIL, caption_by=caption_by))
    return sorted(clips, key=lambda clip: (clip.file_name, clip.reason != NOT_IN_INPUT, clip.range or TimeRange(0, 0)))


def _apply_to_video(found: Clips, rows: Clips, measure: MeasureRange) -> list[CuratedClip]:
    """Apply one video's saved rows. An edited row keeps its range, and the other clips are trimmed around it."""
    rows = [shot for row in rows for shot in _expand_placeholder(row, found)]
    unedited_rows = _by_origin([row for row in rows if not row.edits])
    unedited_clips = _by_origin(found)  # the loop below removes each clip that an edited row replaces
    found_timeline = _Timeline(found)
    row_timeline = _Timeline(rows)
    edited = []
    orphaned_ranges = list[TimeRange]()  # the original ranges of edited rows that match no clip any more
    for row in filter(lambda row: row.edits, rows):
        # Pair the edited row with the found clip of the same original range, or else the clip that it overlaps most.
        same_clips = unedited_clips.get(row.origin, [])
        # A row without a digest only stood for the video while it could not be read.
        same_rows = [other for other in unedited_rows.get(row.origin, []) if other.digest]
        template = found_timeline.most_overlapping(row.origin or row.range or WHOLE_VIDEO)
        if len(same_clips) > len(same_rows):  # a clip has no unedited row, so the user edited its row in place
            # An input may list the same seconds with several crops.
            other_crops = [other.crop for other in same_rows]
            template = max(same_clips, key=lambda clip: (clip.crop == row.crop, clip.crop not in other_crops))
            same_clips.remove(template)  # this list belongs to `unedited_clips`
        elif row.origin and (same_rows or row.origin == ADDED):
            # A row that the user copied is a separate clip. Other clips are trimmed around it only if it is dropped.
            origin = row.range if row.is_dropped_by_user else ADDED
            row = replace(row, origin=origin, edits={**row.edits, "range": row.range})
        elif row.origin:  # no clip is left for the row, as when this run cuts the video elsewhere
            orphaned_ranges.append(row.origin)
        edited.append(_apply_row_edits(row, template, measure))

    dropped = [clip.range or WHOLE_VIDEO for clip in edited if clip.is_dropped_by_user and "range" in clip.edits]
    clips = []
    for clip in chain.from_iterable(unedited_clips.values()):
        for remainder in _trim(clip, orphaned_ranges + dropped, measure):
            same_rows = [row for row in unedited_rows.get(remainder.origin, ()) if row.crop == remainder.crop]
            same_rows = same_rows or unedited_rows.get(remainder.origin, [])
            source_rows = same_rows[:1] or row_timeline.overlapping(remainder.range)
            clips.append(_copy_from_rows(remainder, same_rows, source_rows))
    for clip in edited:
        is_pinned = "range" in clip.edits or "keep" in clip.edits
        clips += [clip] if is_pinned else _trim(clip, dropped, measure)
    return clips


def _by_origin(clips: Clips) -> dict[TimeRange | None, list[CuratedClip]]:
    groups = defaultdict[TimeRange | None, list[CuratedClip]](list)
    for clip in clips:
        groups[clip.origin].append(clip)
    return groups


def _expand_placeholder(row: CuratedClip, found: Clips) -> list[CuratedClip]:
    """Turn the placeholder row of a video that could not be read into one row for each shot, now that it can be."""
    if row.origin or "range" in row.edits or any(clip.origin is None for clip in found):
        return [row]
    return [replace(row, range=clip.range, origin=clip.origin) for clip in found]


def _apply_row_edits(row: CuratedClip, template: CuratedClip, measure: MeasureRange) -> CuratedClip:
    """Apply a row's edits to `template`, the found clip that is nearest to the row."""
    span = row.edits.get("range", row.origin)
    crop = row.edits.get("crop", template.crop)
    clip = template if (span, crop) == (template.range, template.crop) else measure(span, crop, template)
    clip = replace(_copy_from_rows(clip, [row], [row]), origin=row.origin, edits=row.edits, was_deleted=row.was_deleted)
    if row.is_dropped_by_user:
        clip = replace(clip, duplicate_of=row.duplicate_of)
    if "caption" in row.edits:
        clip = replace(clip, caption=row.edits["caption"], caption_by="user")
    return clip


def _trim(clip: CuratedClip, removed: Sequence[TimeRange], measure: MeasureRange) -> Iterator[CuratedClip]:
    """Yield what is left of a clip once the `removed` ranges are cut out."""
    if not clip.range or clip.shot is None:  # a photo, a folder of frames, or a clip without any frame
        yield clip
        return
    for span in subtract_ranges(clip.range, removed):
        if span == clip.range:
            yield clip
            continue
        remainder = measure(span, clip.crop, clip)
        if remainder.shot is not None:  # it has at least one frame
            yield replace(remainder, origin=span)


def _copy_from_rows(clip: CuratedClip, same_rows: Clips, source_rows: Clips) -> CuratedClip:
    """Give a clip the user's own columns from `source_rows`, and a model's caption from a row of the same range."""
    if same_rows and not clip.caption and same_rows[0].caption_by.startswith("model:"):
        caption = caption_or_none(same_rows[0].caption)  # release 0.2.0 wrote any reply into the table
        if caption:
            clip = replace(clip, caption=caption, caption_by=same_rows[0].caption_by)
    cells = defaultdict[str, dict[str, None]](dict)
    for row in source_rows:
        for column, cell in row.other_cells.items():
            cells[column].update(dict.fromkeys(cell.split("; ") if len(source_rows) > 1 else [cell]))
    clip = clip.with_default_cells({column: "; ".join(values) for column, values in cells.items()})
    return replace(clip, was_kept=bool(source_rows) and all(row.keep for row in source_rows))


def _match_rows(found: ClipsByFile, table: SavedTable) -> tuple[RowsByFile, Clips]:
    """Assign each saved or deleted row to a video, by its content and not its name. Also return the rows left over."""
    written_by_name = defaultdict[str, list[WrittenRow]](list)
    written_names = defaultdict[str, set[str]](set)
    for written in table.written:
        written_by_name[written.file_name].append(written)
        written_names[written.digest].add(name_of(written.file_name))

    by_digest = {clips[0].digest: clips for clips in found.values()}
    rows = []
    for row in table.rows:
        name = row.clip.file_name
        if name not in found and is_local(name) and not name.startswith("/"):
            name = join(table.folder, name)
        clip = replace(row.clip, file_name=name)
        if row.revision is None:  # the user typed a new row, or removed the `as_written` column
            clip = _infer_edits(clip, written_by_name.get(name, ()), found, by_digest)
        elif _names_another_video(row, written_names.get(clip.digest, set()), found.get(name, ())):
            cells = {"caption": clip.caption, "keep": clip.keep, "range": clip.range, "crop": clip.crop}
            clip = _infer_edits(replace(clip, digest="", origin=clip.range, edits=cells), (), found, by_digest)
        rows.append(clip)

    by_file, without_video = _match_by_content([*rows, *_deleted_rows(table.written, rows)], found)
    for name, clips in found.items():
        if clips[0].digest in table.with_unlisted_deletions:  # rows were deleted from a format 2 table, unknown which
            file_rows = by_file.setdefault(name, [])
            file_rows.extend(list(_unlisted_ranges(clips, file_rows)))
    return by_file, without_video


def _names_another_video(row: SavedRow, written_names: set[str], named_clips: Clips) -> bool:
    """Say whether the user has typed the name of another video into the row."""
    if not written_names or not named_clips or not row.clip.digest:
        return False
    return name_of(row.clip.file_name) not in written_names and named_clips[0].digest != row.clip.digest


def _infer_edits(
    row: CuratedClip, written: Sequence[WrittenRow], found: ClipsByFile, by_digest: Mapping[str, Clips]
) -> CuratedClip:
    """Infer a row's video and edits from the clip at its range, when no `as_written` cell records its old values."""
    clips = found.get(row.file_name, ())
    if same_row := next((other for other in written if _is_near(other.range, row.range)), None):
        row = replace(row, digest=same_row.digest, origin=same_row.origin)
        if not clips or clips[0].digest != row.digest:
            clips = by_digest.get(row.digest, ())
    elif clips:
        row = replace(row, digest=clips[0].digest)
    if not clips and not row.digest:  # such as a row of totals
        return replace(row, edits={name: value for name, value in row.edits.items() if name != "keep"})
    clip = next((other for other in clips if _is_near(other.range, row.range)), None)
    if clip is None:
        return row
    our_captions = ("", clip.caption, in_windows_1252(clip.caption))
    is_unchanged = {
        "range": not same_row or same_row.origin == same_row.range,
        "crop": row.crop == clip.crop,
        "keep": row.keep == clip.keep and (not same_row or row.keep == same_row.keep),
        "caption": checksum(row.caption) in map(checksum, our_captions),  # ignores spacing and Unicode normalisation
    }
    edits = {name: value for name, value in row.edits.items() if not is_unchanged[name]}
    return replace(row, origin=row.origin if same_row else clip.origin, edits=edits)


def _is_near(first: TimeRange | None, second: TimeRange | None) -> bool:
    if not first or not second:
        return first == second
    return all(abs(a - b) <= _RANGE_TOLERANCE for a, b in zip(first, second, strict=True))


def _match_by_content(rows: Clips, found: ClipsByFile) -> tuple[RowsByFile, Clips]:
    """Give each file the rows that were written for its content. Among identical files, the name decides."""
    groups = defaultdict[tuple[str, str], list[CuratedClip]](list)
    for row in rows:
        groups[row.file_name, row.digest].append(row)
    names_by_digest = defaultdict[str, list[str]](list)
    for name, clips in found.items():
        names_by_digest[clips[0].digest].append(name)

    by_file: RowsByFile = {}
    without_video: list[CuratedClip] = []
    moved = []
    for (name, digest), group in groups.items():
        if name in found and digest in ("", found[name][0].digest):
            by_file.setdefault(name, []).extend(group)
        else:
            moved.append(group)
    # Rows marked as duplicates go last. If some identical files were removed, the original's rows get a file first.
    for group in sorted(moved, key=lambda group: all(row.duplicate_of for row in group)):
        old_name = group[0].file_name
        digest = group[0].digest
        if not digest or digest not in names_by_digest:
            without_video.extend(group)
            continue
        free_names = [name for name in names_by_digest[digest] if name not in by_file]
        name = max(free_names or names_by_digest[digest], key=lambda name: _common_suffix_length(name, old_name))
        if name in by_file:
            without_video.extend(_transfer_edits(group, by_file[name]))
        else:
            by_file[name] = group
    return by_file, without_video


def _transfer_edits(rows: Clips, target: list[CuratedClip]) -> list[CuratedClip]:
    """Move the edits of a removed file into `target`, the rows of an identical file. Return the conflicting rows."""
    conflicting = []
    original_rows = list(target)
    for row in rows:
        others = [other for other in original_rows if other.overlaps(row.origin)]
        if not row.edits:
            origins = {other.origin for other in others}
            for index, other in enumerate(target):
                if other.origin in origins:
                    target[index] = other.with_default_cells(row.other_cells)
        elif any(other.edits or (other.keep and row.is_dropped_by_user) for other in others):
            conflicting.append(row)
        else:
            replaced = [other for other in others if other.origin == row.origin]
            target[:] = [other for other in target if other.edits or other.origin != row.origin]
            target.append(row.with_default_cells(replaced[0].other_cells) if replaced else row)
    return conflicting


def _unlisted_ranges(clips: Clips, rows: Clips) -> Iterator[CuratedClip]:
    """Yield a dropped clip for each range of a video that no row covers."""
    listed = [row.origin for row in rows]
    for clip in clips:
        if clip.range and None not in listed:
            gaps = subtract_ranges(clip.range, [span for span in listed if span])
            missing: list[TimeRange | None] = [span for span in gaps if span.end - span.start > _RANGE_TOLERANCE]
        else:
            missing = [] if listed else [None]
        for gap in missing:
            yield WrittenRow.of(replace(clip, range=gap, origin=gap)).as_dropped()


def _deleted_rows(written: Sequence[WrittenRow], saved: Sequence[CuratedClip]) -> list[CuratedClip]:
    """Return the written rows that the saved table lacks, as dropped clips, except rows that the user had added."""
    missing = defaultdict[tuple[str, TimeRange | None], list[WrittenRow]](list)
    for row in written:
        missing[row.digest or row.file_name, row.origin].append(row)
    for clip in saved:
        # Identical files have the same digest, and the user may have corrected a file's name in the table.
        if alike := missing.get((clip.digest or clip.file_name, clip.origin)):
            likeness = [(_common_suffix_length(row.file_name, clip.file_name), row.crop == clip.crop) for row in alike]
            del alike[likeness.index(max(likeness))]
    return [row.as_dropped() for rows in missing.values() for row in rows if row.origin != ADDED]


def _common_suffix_length(first: str, second: str) -> int:
    """Return the length of the common suffix of two paths. Equal paths score one more."""
    if first == second:
        return len(first) + 1
    pairs = zip(reversed(first), reversed(second), strict=False)
    return next((count for count, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
