"""Finds the datasets, runs and evaluations in a folder, with their states. Each is a section of a page."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from fastvideo_core.curation.folder import RECORD, CurationStatus, curation_status
from fastvideo_core.dataset import paths
from fastvideo_core.dataset.activity import Activity, FolderStatus
from fastvideo_core.dataset.lease import current_holder
from fastvideo_core.dataset.status import DatasetStatus, dataset_status
from fastvideo_core.errors import FvflowError, RequestError
from fastvideo_core.evaluation.nightly.folder import MARKER_FILE, NightlyFolder
from fastvideo_core.evaluation.output_folders import (
    COMPARISON_FILE,
    EVALUATION_FILE,
    JUDGEMENT_FILE,
    SCORES_FILE,
    generated_videos,
)
from fastvideo_core.files.backoff import storage_errors
from fastvideo_core.files.listing import RECORDS_FOLDER, is_clutter
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.exports import EXPORT, read_json_object, read_metadata
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.report.choice import ComparedRun
from fastvideo_core.training.run_folder import SETTINGS
from fastvideo_core.training.status import holds_run, pair_status, training_status

# For each kind of folder, the file that identifies it.
MARKERS = {
    "nightly": MARKER_FILE,
    "curation": RECORD,
    "dataset": paths.MANIFESTS,
    "training": SETTINGS,
    "validation": SCORES_FILE,
    "comparison": COMPARISON_FILE,
    "judgement": JUDGEMENT_FILE,
    "evaluation": EVALUATION_FILE,
    "generation": "*.mp4",  # stands for any video of `generate`
}

_MAX_FOLDERS_SEARCHED = 50
_MAX_SECTIONS = 8
_READ_STATUS: dict[str, Callable[[str], FolderStatus]] = {
    "curation": curation_status,
    "dataset": dataset_status,
    "training": training_status,
}
_RESULTS_OF_A_RUN = ("validation", "judgement", "evaluation")  # a comparison knows itself which snapshots it shows
_BEING_REPLACED = "A job is at work on this folder, so these results may be replaced."


@dataclass(frozen=True)
class Section:
    kind: str
    location: str
    state: str  # running, complete or incomplete
    status: FolderStatus | None = None  # of the kinds that `fvflow status` knows
    activity: Activity | None = None  # for an expert of a pair, that of both experts
    outdated: str = ""  # why its results are not those of the run as it is now
    badge: str = ""  # the word that pages show for it, which also tells how it ended. It may be empty
    is_one_of_several: bool = False  # the page has another section of this kind

    @property
    def title(self) -> str:
        name = name_of(self.location)
        if self.kind == "training" and name in EXPERTS:
            return f"Training, {name} noise"
        if self.is_one_of_several and name not in (self.kind, "train"):
            return f"{self.kind.capitalize()}, {name}"
        return self.kind.capitalize()


def find_folders(location: str) -> list[tuple[str, str]]:
    """Return (kind, location) for the folder itself and for its subfolders, as `fvflow run` leaves them."""
    folders = {location: _kinds_of(location)}
    if not {"nightly", "dataset", "curation"} & folders[location]:
        inner = [name for name in Storage(location).children() if not is_clutter(name)][:_MAX_FOLDERS_SEARCHED]
        if "train" in inner:  # train/ may hold one run for each expert
            inner += [f"train/{expert}" for expert in EXPERTS]
        folders |= {join(location, name): _kinds_of(join(location, name)) for name in inner}
    return [(kind, folder) for kind in MARKERS for folder in folders if kind in folders[folder]][:_MAX_SECTIONS]


def find_sections(location: str, busy_folders: Collection[str] = ()) -> list[Section]:
    """Describe what the folder holds. A job is known to be at work on each of `busy_folders`."""
    sections = list[Section]()
    folders = find_folders(location)
    counts = Counter(kind for kind, _ in folders)
    for kind, folder in folders:
        section = _section(kind, folder, location)
        has_results = section.state == "complete" and kind not in _READ_STATUS
        if folder in busy_folders:
            outdated = _BEING_REPLACED if has_results and kind != "nightly" else ""
            section = replace(section, state="running", outdated=outdated)
        elif has_results and kind in _RESULTS_OF_A_RUN:
            runs = [other for other in sections if other.kind == "training" and _is_the_run_of(location, other)]
            section = replace(section, outdated=_why_outdated(section, runs))
        elif kind == "comparison":
            section = replace(section, outdated=_why_comparison_is_outdated(folder))
        sections.append(replace(section, badge=_badge(section), is_one_of_several=counts[kind] > 1))
    return sections


def _section(kind: str, folder: str, page_folder: str) -> Section:
    """Describe a folder from its own files alone."""
    if kind not in _READ_STATUS:
        is_unfinished = kind == "generation" or (kind == "validation" and not read_json_object(folder, SCORES_FILE))
        return Section(kind, folder, "incomplete" if is_unfinished else "complete")
    try:
        status = _READ_STATUS[kind](folder)
    except (ValueError, KeyError):  # a damaged folder. Showing its section gives the cause
        return Section(kind, folder, "incomplete")
    is_expert = kind == "training" and folder != page_folder and name_of(folder) in EXPERTS
    activity = pair_status(parent(folder)).activity if status.activity and is_expert else status.activity
    return Section(kind, folder, status.state, status, activity)


def nothing_found(location: str) -> RequestError:
    return RequestError(
        f"{location} holds nothing to report on. Give the --output-dir of curate, preprocess, train, validate, "
        "generate, compare, judge, evaluate, run, distill or nightly."
    )


def _badge(section: Section) -> str:
    """Say in one word that the work in a folder goes on, or how it has ended."""
    status = section.status
    if section.state == "running":
        return "running"
    if section.outdated:
        return "outdated"
    if section.kind == "generation":  # its folder gathers the videos of any number of requests, and records no end
        return ""
    if section.kind == "nightly":
        return _outcome_of_nightly(section.location)
    results = _results(section)
    if section.kind == "judgement" or results.get("min_ssim") is not None:
        return "passed" if results.get("passed") else "failed"
    if section.kind == "training" and status and section.state == "incomplete":
        return "stopped"
    if isinstance(status, CurationStatus) and status.failed:
        return "failed"
    if isinstance(status, DatasetStatus) and any(shard.state == "failed" for shard in status.shards):
        return "failed"
    return section.state


def _results(section: Section) -> dict[str, Any]:
    """Read the results of a validation or a judgement. Other kinds pass no gate, and give none."""
    has_gate = section.kind in ("validation", "judgement")
    return read_json_object(section.location, MARKERS[section.kind]) if has_gate else {}


def _outcome_of_nightly(folder: str) -> str:
    try:
        history = NightlyFolder(folder).history(1)
    except RequestError:  # showing its section gives the cause
        return "damaged"
    if not history:
        return "incomplete"
    return "accepted" if history[0].accepted else history[0].status


def _is_the_run_of(location: str, run: Section) -> bool:
    """Say whether this is the folder's own run, and not just one of several that lie in it."""
    return all(name in ("", "train", *EXPERTS) for name in run.location.removeprefix(location).split("/"))


def _why_outdated(section: Section, runs: list[Section]) -> str:
    if any(run.state != "complete" for run in runs):
        return "These results are of earlier weights, since the training has not reached its end."
    folders = {folder for run in runs for folder in (run.location, parent(run.location))}  # a pair's is one level up
    checksums = [read_metadata(join(folder, EXPORT)).weights_checksum for folder in folders]
    if runs and _results(section).get("weights_checksum") not in (None, *checksums):
        return "These results are of other weights than the run has now. Validate it again."
    return ""


def _why_comparison_is_outdated(folder: str) -> str:
    try:
        return ComparedRun(folder).outdated
    except storage_errors(FvflowError, ValueError, KeyError):  # showing its section gives the cause
        return ""


def _kinds_of(location: str) -> set[str]:
    """Return the kinds that the folder is. Markers that lie in subfolders are first added to its list of names."""
    storage = Storage(location)
    names = storage.children()
    if holds_run(storage, names):
        names.append(SETTINGS)
    has_manifests = RECORDS_FOLDER in names and storage.children(paths.MANIFESTS)  # runs have RECORDS_FOLDER too
    if has_manifests or (paths.TRAINING in names and paths.holds_data(storage)):
        names.append(paths.MANIFESTS)
    if RECORDS_FOLDER in names and storage.size(RECORD):
        names.append(RECORD)
    if generated_videos(names):
        names.append(MARKERS["generation"])
    kinds = {kind for kind, marker in MARKERS.items() if marker in names}
    if not kinds and RECORDS_FOLDER in names and current_holder(storage)[1].is_active:
        return {"dataset"}  # before its first manifest
    return kinds
