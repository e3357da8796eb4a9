"""The contact sheet of a curation."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fastvideo_core.curation.clip import CuratedClip
from fastvideo_core.curation.folder import TABLE, CurationFolder
from fastvideo_core.curation.previews import Previews
from fastvideo_core.curation.settings import ClipFilterSettings
from fastvideo_core.curation.table import StoredTable
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import in_batches
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.report import charts
from fastvideo_core.report.settings import ReportSettings

_CLIPS_ON_A_PAGE = 240
_FIRST_OF_A_GROUP = 12
_MOST_PAGES = 100  # of each group


def curation_section(location: str, settings: ReportSettings) -> dict[str, Any]:
    """Show the table as it is now, edits included. A long one goes on in `pages`, made one at a time."""
    record = (stored := StoredTable(folder := CurationFolder(location))).record
    if (table := folder.table()) is None:
        raise RequestError(f"{location} has no {TABLE} yet. Run `fvflow curate` to its end.")
    rows = stored.rows(table)
    clips, groups, previews = [row.clip for row in rows], defaultdict[str, list[CuratedClip]](list), Previews(folder)
    by_id = {each.id: each for each in clips}
    for clip in clips:
        groups[clip.reason or "kept"].append(clip)

    def cards(shown: list[CuratedClip]) -> list[list[tuple[CuratedClip, str | None]]]:
        """Give each clip its preview, and a copy the clip that is kept for it."""
        sets = [[each, *filter(None, [by_id.get(each.duplicate_of) if not each.keep else None])] for each in shown]
        return concurrently(lambda each: [(clip, previews.of(clip)) for clip in each], sets, 4)

    is_long, sheets = len(clips) > _CLIPS_ON_A_PAGE, list[dict[str, Any]]()
    for number, name in enumerate(sorted(groups, key=lambda name: (name != "kept", -len(groups[name]), name)), 1):
        batches = (
            list(in_batches(groups[name], _CLIPS_ON_A_PAGE))[:_MOST_PAGES]
            if is_long and len(groups[name]) > _FIRST_OF_A_GROUP
            else []
        )
        pages = {f"{number}-{at}.html": batch for at, batch in enumerate(batches, 1)}
        first = groups[name][:_FIRST_OF_A_GROUP] if pages else groups[name]
        unshown = len(groups[name]) - sum(map(len, batches)) if pages else 0
        sheets.append(
            {"name": name, "count": len(groups[name]), "cards": cards(first), "pages": pages, "unshown": unshown}
        )

    def further_pages() -> Iterator[tuple[str, dict[str, Any]]]:
        for sheet in sheets:
            yield from ((file, sheet | {"cards": cards(batch), "here": file}) for file, batch in sheet["pages"].items())

    kept = groups.get("kept", [])
    return {
        "videos": len({each.file_name for each in clips}),
        "clips": len(clips),
        "kept": len(kept),
        "kept_seconds": sum(each.known_seconds for each in kept),
        "edited": sum(bool(each.edits) for each in clips),
        "is_complete": record.is_final and "failed" not in groups,
        "warnings": record.summary.get("warnings", []),
        "histograms": _histograms(clips, record.settings),
        "sheets": sheets,
        "pages": further_pages(),
        "settings": record.settings,
    }


def _histograms(clips: list[CuratedClip], settings: dict[str, Any]) -> dict[str, str]:
    choice = ClipFilterSettings.parse(
        {name: settings[name] for name in settings.keys() & ClipFilterSettings.model_fields}
    )
    drawn = {}
    for name, bounds in {"seconds": (choice.min_seconds, None), **choice.bounds}.items():
        scored = [
            (each.keep, each.range and each.range.seconds if name == "seconds" else each.scores.get(name))
            for each in clips
            if each.scores
        ]
        kept, dropped = (
            [value for keep, value in scored if keep == wanted and value is not None] for wanted in (True, False)
        )
        if kept or dropped:
            marks = [each for each in bounds if each is not None]
            drawn[name.capitalize()] = charts.histogram(
                kept, dropped, marks, log=name in ("seconds", "motion", "sharpness")
            )
    return drawn
