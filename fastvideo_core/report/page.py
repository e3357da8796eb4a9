"""`fvflow report`: renders what a folder holds as one HTML file. The served pages are made of the same sections."""

import base64
import hashlib
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from fastvideo_core.downsample import shorten
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.output_folders import SOME_STEPS
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.files.text import storable
from fastvideo_core.keys import key_of
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.report import charts
from fastvideo_core.report.curation import curation_section
from fastvideo_core.report.dataset import dataset_section
from fastvideo_core.report.evaluation import (
    comparison_section,
    generation_section,
    judgement_section,
    validation_section,
)
from fastvideo_core.report.nightly import nightly_section
from fastvideo_core.report.scoring import evaluation_section
from fastvideo_core.report.sections import Section, find_sections, nothing_found
from fastvideo_core.report.settings import ReportSettings
from fastvideo_core.report.status import STAGE_FOLDERS
from fastvideo_core.report.training import training_section
from fastvideo_core.sampling.results import Preview
from fastvideo_core.summary import Block, Summary, format_bytes, format_duration
from fastvideo_core.version import __version__

_SIGNATURE = b'<meta name="generator" content="fvflow'
_USUAL_NAMES = {*STAGE_FOLDERS.values(), *EXPERTS, SOME_STEPS}

# For each kind of section, the function that gathers the values for its template.
_GATHER_VALUES: dict[str, Callable[[str, ReportSettings], dict[str, Any]]] = {
    "nightly": nightly_section,
    "curation": curation_section,
    "dataset": dataset_section,
    "training": training_section,
    "validation": validation_section,
    "comparison": comparison_section,
    "judgement": judgement_section,
    "evaluation": evaluation_section,
    "generation": generation_section,
}


class ReportSummary(Summary):
    report: str
    bytes: int
    sections: list[str]  # the kind of each

    def describe(self) -> Iterator[Block]:
        yield f"Report: {self.report} ({format_bytes(self.bytes)})"


def write_report(location: str, settings: ReportSettings) -> ReportSummary:
    """Write one self-contained page about whatever fvflow left in the folder."""
    sections = find_sections(location)
    if not sections:
        raise nothing_found(location)
    file = settings.output_file or join(location, "report.html")
    target = Storage(parent(file))
    _check_ours(target, name_of(file))
    parts = [
        Markup('<section id="section-{}">{}</section>').format(number, render_section(section, settings))
        for number, section in enumerate(sections, 1)
    ]
    has_grid = any(section.kind in ("comparison", "judgement") for section in sections)
    page = render_page("folder.html", name=title_of(location), has_grid=has_grid, sections=sections, parts=parts)
    data = page.encode()
    target.write(name_of(file), data)
    return ReportSummary(report=file, bytes=len(data), sections=[section.kind for section in sections])


def render_page(template: str, *, live: bool = False, has_grid: bool = False, **values: Any) -> str:
    """Render a whole page. Only one that is `live` has the script that talks to a server."""
    names = ["player.js"] if live or has_grid else []
    if live:
        names += ["live.js", "judging.js"]
    script = "".join(files(__package__).joinpath("templates", name).read_text() for name in names)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    now = f"{datetime.now(UTC):%Y-%m-%d %H:%M UTC}"
    page = render_template(template, live=live, script=script, script_digest=digest, now=now, **values)
    return storable(str(page))


def render_section(section: Section, settings: ReportSettings, url: str = "") -> Markup:
    """Render a section's content. With the `url` at which it is served, it has the controls that change something."""
    try:
        data = _GATHER_VALUES[section.kind](section.location, settings)
    except (ValueError, KeyError) as error:
        if isinstance(error, RequestError):
            raise
        where = f"the {section.kind} in {section.location}"
        raise RequestError(f"A file of {where} is damaged ({error!r}). Restore it.") from None
    values = {"section": section, "location": section.location, "anchor": key_of(section.location)[:6]}
    return render_template(f"{section.kind}.html", data=data, url=url, **values)


def render_template(template: str, **values: Any) -> Markup:
    return Markup(_templates().get_template(template).render(values, version=__version__))


def title_of(location: str) -> str:
    """Name a folder. One with the usual name of a stage is named together with its run."""
    name = name_of(location)
    above = parent(location)
    return f"{title_of(above)} / {name}" if name in _USUAL_NAMES and name_of(above) else name


def _check_ours(storage: Storage, name: str) -> None:
    if storage.size(name) is None:
        return
    with suppress(IsADirectoryError), storage.open(name) as stream:
        if _SIGNATURE in stream.read(1024):
            return
    raise RequestError(
        f"{storage.root}/{name} is not a report of fvflow's, and is never overwritten. Move it away, or name another "
        "file with `fvflow report --output-file`."
    )


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__)
    templates = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"number": _number, "duration": _duration, "bytes": format_bytes, "short": shorten}
    templates.filters |= {"quoted": shlex.quote, "ssim_chart": _ssim_chart}
    templates.tests["with_sound"] = lambda uri: bool(uri) and uri.startswith("data:video/mp4;sound=")
    return templates


def _number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if value == round(value, 0) or abs(value) >= 1000 else f"{value:.3g}"


def _duration(seconds: float | None) -> str:
    return "–" if seconds is None else format_duration(seconds)


def _ssim_chart(preview: Preview) -> str:
    assert preview.film is not None
    scores = preview.ssim_by_frame
    first = int(len(scores) < len(preview.film.frames))  # a given first frame has no score
    series = {"": (range(first, first + len(scores)), scores)}
    return charts.lines(series, "frame", "SSIM", span=(min(0, *scores), 1.05), size=(3.6, 1.25))
