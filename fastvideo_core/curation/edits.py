"""Laying the user's edits over the clips that were found. An edit belongs to seconds of a video's content."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fastvideo_core.curation.clip import ADDED, NOT_IN_INPUT, WHOLE_VIDEO, CuratedClip, TimeRange, remaining_seconds
from fastvideo_core.curation.table import SavedRow, SavedTable, WrittenRow, common_ending, deleted_rows, in_windows_1252
from fastvideo_core.files.locations import is_local, join, name_of
from fastvideo_core.inputs.captions.replies import caption_or_none
from fastvideo_core.inputs.tables.rows import checksum
from fastvideo_core.media.probe import Crop

Measure = Callable[[TimeRange | None, Crop | None, CuratedClip], CuratedClip]

_WAITING = "The input no longer has this footage. The row stays, so that your edits apply if it comes back."
Found = Mapping[str, Sequence[CuratedClip]]  # the clips of each file in the input

_SAME_RANGE = 50  # milliseconds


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
    return sorted(clips, key=lambda clip: (clip.file_name, clip.reason != NOT_IN_INPUT, clip.range or TimeRange(0, 0)))


def _clips_of_video(found: Sequence[CuratedClip], rows: Sequence[CuratedClip], measure: Measure) -> list[CuratedClip]:
    """An edited row keeps its seconds whatever cuts are found later, and the other clips are trimmed around it."""
    rows = [each for row in rows for each in _for_each_shot(row, found)]
    untouched = _by_origin([row for row in rows if not row.edits])
    unclaimed = _by_origin(found)
    edited = []
    claimed = list[TimeRange]()  # the seconds of edited rows that are no longer one of the clips found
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


def _by_origin(clips: Sequence[CuratedClip]) -> dict[TimeRange | None, list[CuratedClip]]:
    groups = defaultdict[TimeRange | None, list[CuratedClip]](list)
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


def _trimmed(clip: CuratedClip, taken: Sequence[TimeRange], measure: Measure) -> Iterator[CuratedClip]:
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


class MatchedRows(NamedTuple):
    """A table's rows, the deleted ones included."""

    by_file: dict[str, list[CuratedClip]]
    without_video: list[CuratedClip]


def match_rows(found: Found, table: SavedTable) -> MatchedRows:
    written_by_name = defaultdict[str, list[WrittenRow]](list)
    written_names = defaultdict[str, set[str]](set)
    for written in table.written:
        written_by_name[written.file_name].append(written)
        written_names[written.digest].add(name_of(written.file_name))

    by_digest = {clips[0].digest: clips for clips in found.values()}
    rows = []
    for row in table.rows:
        name = _full_name(row.clip.file_name, found, table.folder)
        clip = replace(row.clip, file_name=name)
        if row.revision is None:
            clip = _without_checksums(clip, written_by_name.get(name, ()), found, by_digest)
        elif _names_another_video(row, written_names.get(clip.digest, set()), found.get(name, ())):
            cells = {"caption": clip.caption, "keep": clip.keep, "range": clip.range, "crop": clip.crop}
            clip = _without_checksums(replace(clip, digest="", origin=clip.range, edits=cells), (), found, by_digest)
        rows.append(clip)

    matched = _by_content([*rows, *deleted_rows(table.written, rows)], found)
    for name, clips in found.items():
        if clips[0].digest in table.with_unlisted_deletions:
            own = matched.by_file.setdefault(name, [])
            own += list(_unlisted_seconds(clips, own))
    return matched


def _full_name(name: str, found: Found, folder: str) -> str:
    is_relative = name not in found and is_local(name) and not name.startswith("/")
    return join(folder, name) if is_relative else name


def _names_another_video(row: SavedRow, written_names: set[str], named: Sequence[CuratedClip]) -> bool:
    """Say whether the user has typed the name of another video into the row."""
    if not written_names or not named or not row.clip.digest:
        return False
    return name_of(row.clip.file_name) not in written_names and named[0].digest != row.clip.digest


def _without_checksums(
    row: CuratedClip, written: Sequence[WrittenRow], found: Found, by_digest: Mapping[str, Sequence[CuratedClip]]
) -> CuratedClip:
    """Work out the video and the edits of a row without `as_written`, by comparing it with the clip at its range."""
    clips = found.get(row.file_name, ())
    if same_row := next((each for each in written if _is_near(each.range, row.range)), None):
        row = replace(row, digest=same_row.digest, origin=same_row.origin)
        if not clips or clips[0].digest != row.digest:
            clips = by_digest.get(row.digest, ())
    elif clips:
        row = replace(row, digest=clips[0].digest)
    if not clips and not row.digest:  # such as a row of totals
        return replace(row, edits={name: value for name, value in row.edits.items() if name != "keep"})
    clip = next((each for each in clips if _is_near(each.range, row.range)), None)
    if clip is None:
        return row
    our_captions = ("", clip.caption, in_windows_1252(clip.caption))
    is_unchanged = {
        "range": not same_row or same_row.origin == same_row.range,
        "crop": row.crop == clip.crop,
        "keep": row.keep == clip.keep,
        "caption": checksum(row.caption) in map(checksum, our_captions),
    }
    edits = {name: value for name, value in row.edits.items() if not is_unchanged[name]}
    return replace(row, origin=row.origin if same_row else clip.origin, edits=edits)


def _is_near(first: TimeRange | None, second: TimeRange | None) -> bool:
    if not first or not second:
        return first == second
    return all(abs(a - b) <= _SAME_RANGE for a, b in zip(first, second, strict=True))


def _by_content(rows: Sequence[CuratedClip], found: Found) -> MatchedRows:
    """Give each file the rows that were written for its content. Among identical files, the name decides."""
    groups = defaultdict[tuple[str, str], list[CuratedClip]](list)
    for row in rows:
        groups[row.file_name, row.digest].append(row)
    names_by_digest = defaultdict[str, list[str]](list)
    for name, clips in found.items():
        names_by_digest[clips[0].digest].append(name)

    matched = MatchedRows({}, [])
    moved = []
    for (name, digest), group in groups.items():
        if name in found and digest in ("", found[name][0].digest):
            matched.by_file.setdefault(name, []).extend(group)
        else:
            moved.append(group)
    # Where fewer identical files are left than there were, the one whose rows were in use gets its rows first.
    for group in sorted(moved, key=lambda group: all(row.duplicate_of for row in group)):
        old_name, digest = group[0].file_name, group[0].digest
        if not digest or digest not in names_by_digest:
            matched.without_video.extend(group)
            continue
        name = max(
            names_by_digest[digest], key=lambda each: (each not in matched.by_file, common_ending(each, old_name))
        )
        if name in matched.by_file:
            matched.without_video.extend(_hand_over(group, matched.by_file[name]))
        else:
            matched.by_file[name] = group
    return matched


def _hand_over(rows: Sequence[CuratedClip], own: list[CuratedClip]) -> list[CuratedClip]:
    """Move the edits of a file that has gone into `own`, the rows of an identical one. Return those that conflict."""
    conflicting = []
    before = list(own)
    for row in rows:
        others = [each for each in before if each.shares_seconds(row.origin)]
        if not row.edits:
            for other in others:
                own[:] = [each.with_cells(row.other_cells) if each.origin == other.origin else each for each in own]
        elif any(each.edits or (each.keep and row.is_dropped_by_user) for each in others):
            conflicting.append(row)
        else:
            replaced = [each for each in others if each.origin == row.origin]
            own[:] = [each for each in own if each.edits or each.origin != row.origin]
            own.append(row.with_cells(replaced[0].other_cells) if replaced else row)
    return conflicting


def _unlisted_seconds(clips: Sequence[CuratedClip], rows: Sequence[CuratedClip]) -> Iterator[CuratedClip]:
    """Return as dropped whatever of a video no row stands for."""
    listed = [row.origin for row in rows]
    for clip in clips:
        if clip.range and None not in listed:
            pieces = remaining_seconds(clip.range, [each for each in listed if each])
            missing: list[TimeRange | None] = [each for each in pieces if each.end - each.start > _SAME_RANGE]
        else:
            missing = [] if listed else [None]
        for piece in missing:
            yield WrittenRow.of(replace(clip, range=piece, origin=piece)).as_dropped()
