"""Gathers the values for the report's section on a curation: a contact sheet of its clips, and score histograms."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fastvideo_core.curation.clip import CuratedClip
from fastvideo_core.curation.folder import TABLE, CurationFolder
from fastvideo_core.curation.previews import Previews
from fastvideo_core.curation.settings import ClipFilterSettings, ContentSettings
from fastvideo_core.curation.table import StoredTable
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import in_batches
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.report import charts
from fastvideo_core.report.settings import ReportSettings

_CLIPS_ON_A_PAGE = 240
_CLIPS_ON_MAIN_PAGE = 12  # of each group that has further pages
_MAX_PAGES = 100  # of each group
_DOUBTFUL = "kept, with a doubtful caption"


class _Thresholds(ContentSettings, ClipFilterSettings):
    """The settings of a curation that decide which clips are kept."""


def curation_section(location: str, settings: ReportSettings) -> dict[str, Any]:
    """Group the clips by verdict, after the user's edits. Long groups continue in `pages`, which are built lazily."""
    folder = CurationFolder(location)
    stored = StoredTable(folder)
    record = stored.record
    table = folder.table()
    if table is None:
        raise RequestError(f"{location} has no {TABLE} yet. Run `fvflow curate` to its end.")
    clips = [row.clip for row in stored.rows(table)]
    groups = defaultdict[str, list[CuratedClip]](list)
    previews = Previews(folder)
    by_id = {clip.id: clip for clip in clips}
    names = record.settings.keys() & _Thresholds.model_fields
    filters = _Thresholds.parse({name: record.settings[name] for name in names})
    for clip in clips:
        groups[_DOUBTFUL if clip.has_doubtful_caption(filters.match_threshold) else clip.reason or "kept"].append(clip)

    def cards(shown: list[CuratedClip]) -> list[list[tuple[CuratedClip, str | None]]]:
        """Pair each clip with its preview. A dropped duplicate is followed by the clip that was kept in its place."""
        clips_by_card = []
        for clip in shown:
            original = None if clip.keep else by_id.get(clip.duplicate_of)
            clips_by_card.append([clip, original] if original else [clip])
        return concurrently(lambda members: [(clip, previews.of(clip)) for clip in members], clips_by_card, 4)

    sheets = list[dict[str, Any]]()  # one for each group: the kept clips first, then from the largest group down
    order = sorted(groups, key=lambda name: (name != "kept", name != _DOUBTFUL, -len(groups[name]), name))
    for number, name in enumerate(order, 1):
        group = groups[name]
        has_pages = len(clips) > _CLIPS_ON_A_PAGE and len(group) > _CLIPS_ON_MAIN_PAGE
        batches = list(in_batches(group, _CLIPS_ON_A_PAGE))[:_MAX_PAGES] if has_pages else []
        pages = {f"{number}-{page}.html": batch for page, batch in enumerate(batches, 1)}
        first = group[:_CLIPS_ON_MAIN_PAGE] if has_pages else group
        unshown = len(group) - sum(map(len, batches)) if has_pages else 0
        sheets.append({"name": name, "count": len(group), "cards": cards(first), "pages": pages, "unshown": unshown})

    def further_pages() -> Iterator[tuple[str, dict[str, Any]]]:
        for sheet in sheets:
            yield from ((file, sheet | {"cards": cards(batch), "here": file}) for file, batch in sheet["pages"].items())

    kept = [clip for clip in clips if clip.keep]
    return {
        "videos": len({clip.file_name for clip in clips}),
        "clips": len(clips),
        "kept": len(kept),
        "kept_seconds": sum(clip.known_seconds for clip in kept),
        "edited": sum(bool(clip.edits) for clip in clips),
        "is_complete": record.is_final and "failed" not in groups,
        "warnings": record.summary.get("warnings", []),
        "histograms": _histograms(clips, filters),
        "sheets": sheets,
        "pages": further_pages(),
        "settings": record.settings,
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
            histograms[name.replace("_", " ").capitalize()] = charts.histogram(kept, dropped, thresholds, log=is_log)
    return histograms
