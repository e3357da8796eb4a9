"""`fvflow report`: finds the datasets, runs and evaluations in a folder, and renders them as one HTML page."""

import base64
import hashlib
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

import jinja2

from fastvideo_core.curation.folder import RECORD
from fastvideo_core.dataset import paths
from fastvideo_core.downsample import shorten
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.nightly.folder import MARKER_FILE
from fastvideo_core.evaluation.output_folders import COMPARISON_FILE, EVALUATION_FILE, JUDGEMENT_FILE, SCORES_FILE
from fastvideo_core.files.listing import RECORDS_FOLDER, is_clutter
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.report import charts
from fastvideo_core.report.curation import curation_section
from fastvideo_core.report.dataset import dataset_section
from fastvideo_core.report.evaluation import comparison_section, judgement_section, validation_section
from fastvideo_core.report.nightly import nightly_section
from fastvideo_core.report.scoring import evaluation_section
from fastvideo_core.report.settings import ReportSettings
from fastvideo_core.report.training import training_section
from fastvideo_core.sampling.results import Preview
from fastvideo_core.summary import Block, Summary, format_bytes
from fastvideo_core.training.run_folder import SETTINGS
from fastvideo_core.version import __version__

_SIGNATURE = b'<meta name="generator" content="fvflow'
_MAX_FOLDERS_SEARCHED = 50
_MAX_SECTIONS = 8

# For each kind of folder: the file that identifies it, and the function that gathers the values for its template.
_KINDS: dict[str, tuple[str, Callable[[str, ReportSettings], dict[str, Any]]]] = {
    "nightly": (MARKER_FILE, nightly_section),
    "curation": (RECORD, curation_section),
    "dataset": (paths.MANIFESTS, dataset_section),
    "training": (SETTINGS, training_section),
    "validation": (SCORES_FILE, validation_section),
    "comparison": (COMPARISON_FILE, comparison_section),
    "judgement": (JUDGEMENT_FILE, judgement_section),
    "evaluation": (EVALUATION_FILE, evaluation_section),
}


class ReportSummary(Summary):
    report: str
    bytes: int
    sections: list[str]  # the kind of each

    def describe(self) -> Iterator[Block]:
        yield f"Report: {self.report} ({format_bytes(self.bytes)})"


def write_report(location: str, settings: ReportSettings) -> ReportSummary:
    """Write one self-contained page about whatever fvflow left in the folder."""
    folders = _find_sections(location)
    file = settings.output_file or join(location, "report.html")
    target = Storage(parent(file))
    _check_ours(target, name_of(file))
    sections = list[dict[str, Any]]()
    for kind, folder in folders:
        _, gather_values = _KINDS[kind]
        try:
            sections.append({"kind": kind, "location": folder, "data": gather_values(folder, settings)})
        except (ValueError, KeyError) as error:
            if isinstance(error, RequestError):
                raise
            raise RequestError(f"A file of the {kind} in {folder} is damaged ({error!r}). Restore it.") from None
    page = _templates().get_template("page.html")
    pages_folder = f"{name_of(file).removesuffix('.html')}-clips"
    variables = {"name": name_of(location), "main_page": name_of(file), "pages_folder": pages_folder}
    has_grid = any(kind in ("comparison", "judgement") for kind, _ in folders)
    script = files(__package__).joinpath("templates/player.js").read_text() if has_grid else ""
    script_digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    variables |= {"script": script, "script_digest": script_digest, "now": f"{datetime.now(UTC):%Y-%m-%d %H:%M UTC}"}

    def write(name: str, page_sections: list[dict[str, Any]]) -> bytes:
        data = page.render(variables, sections=page_sections, version=__version__).encode(errors="backslashreplace")
        target.write(name, data)
        return data

    for number, section in enumerate(sections, 1):
        for name, page_data in section["data"].get("pages", ()):
            path = f"{pages_folder}/{number}-{name}"
            _check_ours(target, path)
            write(path, [section | {"kind": "clips", "data": page_data | {"prefix": f"{number}-"}}])
    data = write(name_of(file), sections)
    return ReportSummary(report=file, bytes=len(data), sections=[kind for kind, _ in folders])


def _find_sections(location: str) -> list[tuple[str, str]]:
    """Return (kind, location) for the folder itself and for its subfolders, as `fvflow run` leaves them."""
    folders = {location: _kinds_of(location)}
    if not {"nightly", "dataset", "curation"} & folders[location]:
        inner = [name for name in Storage(location).children() if not is_clutter(name)][:_MAX_FOLDERS_SEARCHED]
        if "train" in inner:  # train/ may hold one run for each expert
            inner += [f"train/{expert}" for expert in EXPERTS]
        folders |= {join(location, name): _kinds_of(join(location, name)) for name in inner}
    found = [(kind, folder) for kind in _KINDS for folder in folders if kind in folders[folder]]
    if not found:
        raise RequestError(
            f"{location} holds nothing to report on. Give the --output-dir of curate, preprocess, train, validate, "
            "compare, judge, evaluate, run, distill or nightly."
        )
    return found[:_MAX_SECTIONS]


def _kinds_of(location: str) -> set[str]:
    """Return the kinds that the folder is. Markers that lie in subfolders are first added to its list of names."""
    storage = Storage(location)
    names = storage.children()
    has_manifests = RECORDS_FOLDER in names and storage.children(paths.MANIFESTS)  # runs have RECORDS_FOLDER too
    if has_manifests or (paths.TRAINING in names and paths.holds_data(storage)):
        names.append(paths.MANIFESTS)
    if RECORDS_FOLDER in names and storage.size(RECORD):
        names.append(RECORD)
    return {kind for kind, (mark, _) in _KINDS.items() if mark in names}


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


def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__)
    templates = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"number": _number, "duration": _duration, "bytes": format_bytes, "short": shorten}
    templates.filters |= {"quoted": shlex.quote, "ssim_chart": _ssim_chart}
    return templates


def _number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if value == round(value, 0) or abs(value) >= 1000 else f"{value:.3g}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    for unit, length in (("h", 3600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"


def _ssim_chart(preview: Preview) -> str:
    assert preview.film is not None
    scores = preview.ssim_by_frame
    first = int(len(scores) < len(preview.film.frames))  # a given first frame has no score
    series = {"": (range(first, first + len(scores)), scores)}
    return charts.lines(series, "SSIM by frame", span=(min(0, *scores), 1.05), size=(3.6, 1.25))
