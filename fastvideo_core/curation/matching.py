"""Finding the video that each saved row belongs to. That goes by the video's content, not by its name."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fastvideo_core.curation.clip import CuratedClip, Range, remaining_seconds
from fastvideo_core.curation.stored_table import SavedTable, WrittenRow, common_ending, deleted_rows
from fastvideo_core.curation.table import SavedRow, in_windows_1252
from fastvideo_core.files.locations import is_local, join, name_of
from fastvideo_core.inputs.tables.curated import checksum

Found = Mapping[str, Sequence[CuratedClip]]  # the clips of each file in the input

_SAME_RANGE = 50  # milliseconds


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


def _is_near(first: Range | None, second: Range | None) -> bool:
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
            missing: list[Range | None] = [each for each in pieces if each.end - each.start > _SAME_RANGE]
        else:
            missing = [] if listed else [None]
        for piece in missing:
            yield WrittenRow.of(replace(clip, range=piece, origin=piece)).as_dropped()
