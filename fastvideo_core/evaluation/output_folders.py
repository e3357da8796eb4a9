"""The output folders of `validate`, `compare` and `judge`. Only files that fvflow wrote are replaced or removed."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.locations import join, name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.exports import read_json_object

if TYPE_CHECKING:
    from fastvideo_core.sampling.cases import Case

SCORES_FILE = "ssim.json"  # not validation.json, which is what people call their input
JUDGEMENT_FILE = "judgement.json"  # a student's scores
COMPARISON_FILE = "comparison.json"

# Where each command has its store of videos, unless --video-store names another.
COMPARISON_STORE = "cells"
JUDGEMENT_STORE = "samples"
HIDDEN_STORE = ".fvflow-videos"  # of `validate` and `generate`, whose videos have names of their own

_SUMMARY_FIELDS = {"generated", "reused", "report"}
_BASE = "base"  # the subfolder for the videos of the base model
_PLANNED = ".fvflow-planned.json"  # names the videos of a validation until its scores do
_VIDEO = re.compile(r"video_\d+(_beside_reference)?\.mp4")


def claim_folder(location: str, cases: Sequence[Case], base_cases: Sequence[Case] = ()) -> None:
    """Remove an earlier validation's videos and scores, and refuse to overwrite anyone else's files."""
    inputs = {clip.file.url for case in cases for clip in case.clips}
    planned = {location: _video_names(cases), join(location, _BASE): _video_names(base_cases)}
    with refusing_unwritable(location):
        earlier = {folder: _own_files(Storage(folder)) for folder in planned}
        for folder, names in planned.items():
            _check_free(folder, names, earlier[folder], inputs)
        for folder, names in planned.items():
            storage = Storage(folder)
            for name in sorted(earlier[folder], key=lambda name: not name.endswith(".mp4")):  # the records last
                storage.delete(name)
            if names:
                storage.write(_PLANNED, json.dumps(names).encode())
                storage.write(SCORES_FILE, b"{}")


def check_result_folder(location: str, videos: str, summary: str) -> None:
    """Refuse a folder that is someone else's, or in which a file of theirs has a name that the results need."""
    names = Storage(location).children()
    if not names or read_json_object(location, summary).keys() >= _SUMMARY_FIELDS:
        return
    in_the_way = {summary, "report.html"}.intersection(names) if videos in names else names
    if in_the_way:
        raise RequestError(f"{location} holds other files, such as {min(in_the_way)}. Choose another --output-dir.")


def write_scores(location: str, scores: dict[str, Any]) -> None:
    storage = Storage(location)
    storage.write(SCORES_FILE, json.dumps(scores, indent=2).encode())
    storage.delete(_PLANNED)


def video_digest(storage: Storage, name: str) -> str:
    return hashlib.sha256(storage.read(name)).hexdigest()


@contextmanager
def refusing_unwritable(location: str) -> Iterator[None]:
    """Turn a failure to write to the output folder into a refusal."""
    try:
        yield
    except storage_errors() as error:
        raise RequestError(
            f"Cannot write to {location} ({describe_error(error)}). Choose a folder that you can write to as --output-dir."
        ) from None


def _video_names(cases: Sequence[Case]) -> list[str]:
    names = [f"video_{case.number}.mp4" for case in cases]
    return names + [f"video_{case.number}_beside_reference.mp4" for case in cases if case.reference or case.rollout]


def _check_free(folder: str, planned: list[str], own: set[str], inputs: set[str]) -> None:
    foreign = set(Storage(folder).children()) - own
    if planned and (taken := foreign.intersection([*planned, SCORES_FILE])):
        raise RequestError(
            f"{join(folder, min(taken))} was not written by fvflow, and is never overwritten. "
            "Choose another --output-dir."
        )
    if needed := inputs.intersection(join(folder, name) for name in own):
        raise RequestError(f"{min(needed)} is a reference, and would be replaced. Choose another --output-dir.")


def _own_files(storage: Storage) -> set[str]:
    """Name the files that an earlier validation wrote here, and that nobody has replaced since."""
    present = set(storage.children())
    scores = _read_json(storage, SCORES_FILE) if SCORES_FILE in present else None
    is_finished = isinstance(scores, dict) and {"passed", "videos"} <= scores.keys()
    if is_finished:
        assert isinstance(scores, dict)
        videos = {name for video in scores["videos"] for name in _unchanged_files(storage, video, present)}
    elif _PLANNED in present:
        videos = set(_read_json(storage, _PLANNED) or ())
    else:  # an unfinished validation of an earlier release has only its empty scores
        videos = present if scores == {} else set()
    records = {_PLANNED, SCORES_FILE} if is_finished or scores == {} else {_PLANNED}
    return present & {*filter(_VIDEO.fullmatch, videos), *records}


def _unchanged_files(storage: Storage, video: dict[str, Any], present: set[str]) -> list[str]:
    names = present.intersection(name_of(video[key]) for key in ("video", "beside_reference") if video.get(key))
    digests = video.get("sha256")  # which earlier releases did not record
    return [name for name in names if not digests or digests.get(name) == video_digest(storage, name)]


def _read_json(storage: Storage, name: str) -> Any:
    try:
        return json.loads(storage.read(name))
    except ValueError:
        return None
