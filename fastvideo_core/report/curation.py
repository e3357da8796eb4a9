"""Gathers the values for the pages on a curation: a contact sheet of its clips, and score histograms."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cachetools import LRUCache

from fastvideo_core.curation.clip import CAPTION_FIT, CuratedClip
from fastvideo_core.curation.folder import TABLE, CurationFolder, CurationRecord
from fastvideo_core.curation.previews import Previews
from fastvideo_core.curation.settings import ClipFilterSettings, ContentSettings
from fastvideo_core.curation.sheet import Sheet
from fastvideo_core.curation.table import SavedRow, StoredTable
from fastvideo_core.downsample import evenly_spaced, first_of_each_kind
from fastvideo_core.errors import RequestError
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.inputs.tables.rows import checksum
from fastvideo_core.report import charts
from fastvideo_core.report.settings import ReportSettings

_CLIPS_IN_A_REPORT = 400
_CLIPS_ON_A_SERVED_PAGE = 48
_PAGE_LINKS = 8
_CACHED_PREVIEWS = 1000
_KEPT = "kept"
_DOUBTFUL = "kept, with a doubtful caption"


class _Thresholds(ContentSettings, ClipFilterSettings):
    """The settings of a curation that decide which clips are kept."""

    @classmethod
    def of(cls, record: CurationRecord) -> "_Thresholds":
        return cls.parse({name: record.settings[name] for name in record.settings.keys() & cls.model_fields})


class _Card(NamedTuple):
    clip: CuratedClip
    preview: str | None
    size: str


class _CardMaker:
    """Makes the cards of a curation's clips, and keeps their previews. Threads may share one."""

    def __init__(self, folder: CurationFolder) -> None:
        self._folder = folder
        self._pictures = LRUCache[object, tuple[str | None, str]](_CACHED_PREVIEWS)
        self._lock = threading.Lock()

    def cards(self, shown: Sequence[CuratedClip], by_id: dict[str, CuratedClip]) -> list[list[_Card]]:
        """Make each clip's card. That of a dropped duplicate is followed by that of the clip kept in its place."""
        previews = Previews(self._folder)

        def card(clip: CuratedClip) -> _Card:
            key = clip.digest, clip.range, clip.crop
            with self._lock:
                preview, size = self._pictures.get(key, (None, ""))
            if not preview:
                preview = previews.of(clip)
                size = previews.size_of(clip)
                with self._lock:
                    self._pictures[key] = preview, size
            return _Card(clip, preview, size)

        def with_original(clip: CuratedClip) -> list[_Card]:
            original = by_id.get(clip.duplicate_of)
            return [card(clip), card(original)] if original else [card(clip)]

        return concurrently(with_original, shown, 4)


def curation_section(location: str, settings: ReportSettings) -> dict[str, Any]:
    """Group the clips by verdict, after the user's edits. Of many clips, only the first of each group are shown."""
    folder = CurationFolder(location)
    stored = StoredTable(folder)
    record = stored.record
    table = folder.table()
    if table is None:
        raise RequestError(f"{location} has no {TABLE} yet. Run `fvflow curate` to its end.")
    rows = stored.rows(table)
    clips = [row.clip for row in rows]
    filters = _Thresholds.of(record)
    verdicts = [_verdict(clip, filters) for clip in clips]
    groups = _grouped(clips, verdicts)
    sheets = []
    if settings.shows_clips:
        first = first_of_each_kind(clips, lambda clip: _verdict(clip, filters), _CLIPS_IN_A_REPORT)
        by_id = {clip.id: clip for clip in clips}
        maker = _CardMaker(folder)
        sheets = [(name, maker.cards(first[name], by_id)) for name in groups]
    else:  # the groups are links to the served sheet
        groups = _grouped(clips, (_written_verdict(row, filters) for row in rows))
    return _counts(clips) | {
        "warnings": record.summary.get("warnings", []),
        "histograms": _histograms(clips, filters),
        "groups": {name: len(group) for name, group in groups.items()},
        "sheets": sheets,
        "shown": sum(len(cards) for _, cards in sheets),
        "settings": record.settings,
    }


class ServedSheet:
    """The contact sheet on which a user judges clips, one page of one group at a time."""

    def __init__(self, location: str) -> None:
        self.sheet = Sheet(location)
        self._maker = _CardMaker(self.sheet.folder)

    def page(self, group: str, number: int) -> dict[str, Any]:
        """Gather a page's values. A group or a number that does not exist gives the nearest page that does."""
        content = self.sheet.content()
        clips = [row.clip for row in content.rows]
        filters = _Thresholds.of(content.table.record)
        groups = _grouped(clips, (_written_verdict(row, filters) for row in content.rows))
        group = group if group in groups else next(iter(groups))
        last = math.ceil(len(groups[group]) / _CLIPS_ON_A_SERVED_PAGE)
        number = max(1, min(number, last))
        shown = groups[group][(number - 1) * _CLIPS_ON_A_SERVED_PAGE : number * _CLIPS_ON_A_SERVED_PAGE]
        by_key = {clip.sheet_key: clip for clip in shown}  # rows that are copies of each other are edited as one
        typed = {edit.clip: edit.new for edit in content.edits if edit.column == "caption" and edit.clip in by_key}
        replaced = {
            key: caption for key, caption in typed.items() if checksum(caption) != checksum(by_key[key].caption)
        }
        by_id = {clip.id: clip for clip in clips} if any(clip.duplicate_of for clip in shown) else {}
        numbers = {
            *evenly_spaced(range(1, last + 1), _PAGE_LINKS),
            *range(max(1, number - 1), min(last, number + 1) + 1),
        }
        return _counts(clips) | {
            "groups": {name: len(members) for name, members in groups.items()},
            "group": group,
            "cards": self._maker.cards(list(by_key.values()), by_id),
            "replaced_captions": replaced,
            "page": number,
            "last_page": last,
            "page_links": sorted(numbers),
        }


def _verdict(clip: CuratedClip, filters: _Thresholds) -> str:
    return _DOUBTFUL if clip.has_doubtful_caption(filters.match_threshold) else clip.verdict


def _written_verdict(row: SavedRow, filters: _Thresholds) -> str:
    """Return the verdict that the last run wrote. Grouped by it, a clip stays on its page when the user judges it."""
    reason = row.cells.get("reason", "")
    if not reason and CAPTION_FIT not in row.clip.scores:  # most rows, for which the rest is needlessly slow
        return _KEPT
    edits = {"caption": ""} if "caption" in row.cells.get("edited", "") else {}
    return _verdict(replace(row.clip, reason=reason, edits=edits), filters)


def _grouped(clips: Sequence[CuratedClip], verdicts: Iterable[str]) -> dict[str, list[CuratedClip]]:
    """Group the clips: the kept ones first, and then from the largest group down."""
    groups = defaultdict[str, list[CuratedClip]](list)
    for clip, verdict in zip(clips, verdicts, strict=True):
        groups[verdict].append(clip)
    order = sorted(groups, key=lambda name: (name != _KEPT, name != _DOUBTFUL, -len(groups[name]), name))
    return {name: groups[name] for name in order}


def _counts(clips: Sequence[CuratedClip]) -> dict[str, Any]:
    kept = [clip for clip in clips if clip.keep]
    return {
        "videos": len({clip.file_name for clip in clips}),
        "clips": len(clips),
        "kept": len(kept),
        "kept_seconds": sum(clip.known_seconds for clip in kept),
        "edited": sum(bool(clip.edits) for clip in clips),
    }


def _histograms(clips: list[CuratedClip], filters: _Thresholds) -> dict[str, str]:
    """Chart the clips' lengths and each of their scores, with the thresholds that they were filtered by."""
    content_bounds = {name: (threshold, None) for name, threshold in filters.content_thresholds.items()}
    histograms = {}
    for name, bounds in {"seconds": (filters.min_seconds, None), **filters.bounds, **content_bounds}.items():
        kept: list[float] = []
        dropped: list[float] = []
        for clip in clips:
            value = clip.range.seconds if name == "seconds" and clip.range else clip.scores.get(name)
            if clip.scores and value is not None:
                (kept if clip.keep else dropped).append(value)
        if kept or dropped:
            thresholds = [bound for bound in bounds if bound is not None]
            is_log = name in ("seconds", "motion", "sharpness")
            label = name.replace("_", " ")
            histograms[label.capitalize()] = charts.histogram(kept, dropped, thresholds, label, log=is_log)
    return histograms
