"""The pages that `fvflow serve` shows: the list of folders, a folder as it changes, and the editable contact sheet.

A browser asks for its page every few seconds, and names the digests of the parts that it has. Those are not sent again.
"""

import threading
import time
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from cachetools import LRUCache
from markupsafe import Markup

from fastvideo_core.curation.folder import TABLE, curation_status
from fastvideo_core.dataset.activity import Activity, Costs
from fastvideo_core.errors import FvflowError, RequestError
from fastvideo_core.files.backoff import describe_error, message_of, storage_errors
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import is_within, join
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of
from fastvideo_core.report.choice import ComparedRun
from fastvideo_core.report.curation import ServedSheet
from fastvideo_core.report.page import render_page, render_section, render_template, title_of
from fastvideo_core.report.sections import MARKERS, Section, find_folders, find_sections
from fastvideo_core.report.settings import ServedReportSettings

_REDRAW_FACTOR = 8  # a running section is redrawn after this many times the CPU time that drawing it took
_LISTING_SECONDS = 15  # for which the list of folders trusts what it knows of one that is not running

served_sheet = lru_cache(4)(ServedSheet)


class Job(NamedTuple):
    """The latest flow run that has worked on a folder."""

    name: str
    state: str  # as Prefect names it, in lower case
    url: str
    activity: Activity | None = None  # as the job has last reported it


class _Drawing(NamedTuple):
    version: object  # changes whenever what the section shows does
    state: str
    html: Markup
    fresh_until: float


_last_drawings = LRUCache[tuple[str, str], _Drawing](32)  # by a section's address and kind
_drawings_lock = threading.Lock()


def login_page() -> str:
    """Return the page that a browser gets without the password. Its script asks again, with the password."""
    return render_page("login.html", name="fvflow", live=True)


def index_page(jobs: Mapping[str, Job | None], urls: Mapping[str, str]) -> str:
    """List the folders, in the order of `jobs`. A stage is listed only within its pipeline."""
    busy = _busy_folders(jobs)
    found = dict(zip(jobs, concurrently(partial(_listed_sections, busy), list(jobs)), strict=True))
    stages = {each.location for folder in found for each in found[folder][0] if each.location != folder}
    rows = [
        {"name": title_of(folder), "location": folder, "url": urls[folder], "job": jobs[folder]}
        | {"sections": sections, "problem": problem, "activities": _activities_of_jobs(folder, sections, jobs)}
        for folder, (sections, problem) in found.items()
        if folder not in stages and (sections or problem or folder in busy)
    ]
    return render_page("index.html", name="Datasets and runs", live=True, rows=rows)


def folder_page(location: str, url: str, jobs: Mapping[str, Job | None], known: Collection[str]) -> str:
    sections = find_sections(location, _busy_folders(jobs))
    drawn = [_draw(section, f"{url}/{key_of(section.location)}") for section in sections]
    parts = [_part("section", f"section-{number}", html, known) for number, html in enumerate(drawn, 1)]
    values: dict[str, Any] = {"sections": sections, "parts": parts, "job": jobs.get(location)}
    values["activities"] = _activities_of_jobs(location, sections, jobs)
    values["is_busy"] = bool(_busy_folders(jobs))
    return render_page("folder.html", name=title_of(location), live=True, **values)


def sheet_page(location: str, url: str, group: str, number: int, known: Collection[str]) -> str:
    data = served_sheet(location).page(group, number)
    parts = []
    for cards in data["cards"]:
        key = cards[0].clip.sheet_key
        html = render_template("judged_clip.html", cards=cards, replaced=data["replaced_captions"].get(key), url=url)
        parts.append(_part("div", key, html, known))
    values: dict[str, Any] = {"data": data, "parts": parts, "location": location, "url": url}
    values["status"] = curation_status(location)
    return render_page("served_sheet.html", name=title_of(location), live=True, **values)


def section_folder(location: str, key: str, kind: str) -> str:
    """Return the folder of a page's section, by the key in its address."""
    for found_kind, folder in find_folders(location):
        if found_kind == kind and key_of(folder) == key:
            return folder
    raise RequestError(f"{location} no longer has this {kind}.")


def _busy_folders(jobs: Mapping[str, Job | None]) -> frozenset[str]:
    return frozenset(folder for folder, job in jobs.items() if job and job.state in ("running", "cancelling"))


def _activities_of_jobs(location: str, sections: Sequence[Section], jobs: Mapping[str, Job | None]) -> list[Activity]:
    """List the progress of the jobs in a folder that their own folders do not record, such as a validation's."""
    recording = [section.location for section in sections if section.activity]
    activities = []
    for folder, job in jobs.items():
        is_recorded = any(is_within(other, folder) for other in recording)
        if job and job.state == "running" and job.activity and is_within(folder, location) and not is_recorded:
            activities.append(job.activity)
    return activities


def _listed_sections(busy: frozenset[str], location: str) -> tuple[Sequence[Section], str]:
    """Return a folder's sections, or else why they cannot be read."""
    try:
        sections = _recent_sections(location, busy, time.monotonic() // _LISTING_SECONDS)
        is_running = location in busy or any(section.state == "running" for section in sections)
        return find_sections(location, busy) if is_running else sections, ""
    except storage_errors(FvflowError) as error:
        return [], describe_error(error)


@lru_cache(200)
def _recent_sections(location: str, busy: frozenset[str], period: float) -> Sequence[Section]:
    return find_sections(location, busy)


def _draw(section: Section, url: str) -> Markup:
    """Render a section, unless it has not changed. Charts and videos are slow, and the server has other work."""
    cpu_time_before = time.thread_time()
    with _drawings_lock:
        last = _last_drawings.get((url, section.kind))
    try:
        version = _version_of(section)
        if last:
            is_fresh = last.state == section.state == "running" and time.monotonic() < last.fresh_until
            if is_fresh or last.version == version:
                return last.html
        html = render_section(section, ServedReportSettings(), url)
    except storage_errors(FvflowError, ValueError, KeyError) as error:
        return render_template("unreadable.html", section=section, cause=message_of(error))
    fresh_until = time.monotonic() + _REDRAW_FACTOR * (time.thread_time() - cpu_time_before)
    with _drawings_lock:
        _last_drawings[url, section.kind] = _Drawing(version, section.state, html, fresh_until)
    return html


def _version_of(section: Section) -> list[Any]:
    version: list[Any] = [section.badge, section.outdated]
    version += [stat(join(section.location, name)) for name in (MARKERS[section.kind], TABLE, "report.html")]
    if section.status:
        version.append(section.status.model_dump(exclude={"activity", *Costs.model_fields}))
    if section.activity:
        version.append(section.activity.step)
    if section.kind in ("validation", "generation"):
        version.append(Storage(section.location).children())
    if section.kind == "comparison":
        run = ComparedRun(section.location)
        version += [run.choosable, run.chosen]
    return version


def _part(tag: str, id: str, html: Markup, known: Collection[str]) -> Markup:
    """Wrap a part of a page. It is left empty if the browser has it."""
    digest = key_of(id, html)[:12]
    content = "" if digest in known else html
    return Markup('<{0} id="{1}" data-digest="{2}">{3}</{0}>').format(tag, id, digest, content)
