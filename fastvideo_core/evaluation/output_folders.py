"""Guards the output folders of the commands that score videos: only files that fvflow wrote are ever replaced."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.locations import join, name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.exports import read_json_object
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.video_store import VideoRequest

SCORES_FILE = "ssim.json"  # not validation.json, which is what people call their input
JUDGEMENT_FILE = "judgement.json"  # a student's scores
COMPARISON_FILE = "comparison.json"
EVALUATION_FILE = "evaluation.json"
SOME_STEPS = "some-steps"  # the subfolder for a comparison of --steps, if its folder has one of the whole run

# Where each command has its store of videos, unless --video-store names another.
COMPARISON_STORE = "cells"
JUDGEMENT_STORE = "samples"
EVALUATION_STORE = "store"
HIDDEN_STORE = ".fvflow-videos"  # of `validate` and `generate`, whose videos have names of their own
KEY_IN_NAME = 8  # `generate` ends a video's name with this many digits of its key
GENERATED_NAME = re.compile(rf"(?P<prompt_and_seed>.+-\d+)(?P<draft>-draft)?-[0-9a-f]{{{KEY_IN_NAME}}}\.mp4")
_UNUSED_VIDEO_SECONDS = 7 * 24 * 3600  # how long the hidden store keeps a video that nothing needs
_STORED_FILE = re.compile(r"([0-9a-f]{24})(\.json|\.safetensors|(-beside-[\w-]+)?\.mp4)")

_SUMMARY_FIELDS = {"generated", "reused", "report"}
BASE_FOLDER = "base"  # the subfolder for the videos of the base model
_PLAN_FILE = ".fvflow-planned.json"  # lists a validation's videos, each with its prompt, until ssim.json does
_VIDEO_NAME = re.compile(r"video_\d+(_beside_reference|_beside_control)?\.mp4")


def claim_folder(location: str, cases: Sequence[Case], base_cases: Sequence[Case]) -> None:
    """Remove an earlier validation's videos and scores, and refuse to overwrite anyone else's files."""
    inputs = {clip.file.url for case in cases for clip in case.clips}
    planned = {location: _video_names(cases), join(location, BASE_FOLDER): _video_names(base_cases)}
    with refusing_unwritable(location):
        earlier = {folder: _files_of_earlier_validation(Storage(folder)) for folder in planned}
        for folder, names in planned.items():
            _check_free(folder, names, earlier[folder], inputs)
        for folder, names in planned.items():
            storage = Storage(folder)
            for name in sorted(earlier[folder], key=lambda name: not name.endswith(".mp4")):  # the JSON files last
                storage.delete(name)
            if names:
                storage.write(_PLAN_FILE, json.dumps(names).encode())
                storage.write(SCORES_FILE, b"{}")


def check_result_folder(location: str, command: str, store_name: str, summary_file: str) -> None:
    """Refuse a folder with other content than this command's finished results, or its unfinished store of videos."""

    def is_ours(names: list[str]) -> bool:
        is_finished = read_json_object(location, summary_file).keys() >= _SUMMARY_FIELDS
        return is_finished or (store_name in names and summary_file not in names and "report.html" not in names)

    Storage(location).check_is_ours(command, is_ours)


def prune_hidden_store(location: str, requests: Sequence[VideoRequest]) -> None:
    """Delete the old videos of an output folder's hidden store that neither the requests nor the folder have.

    Newer ones stay, since the user may go back to them, and another command may be at work in the folder.
    """
    store = Storage(join(location, HIDDEN_STORE))
    requested = {request.key for request in requests}
    files_by_key = defaultdict[str, list[str]](list)

    def delete_if_old(names: list[str]) -> None:
        if min(map(store.age, names)) > _UNUSED_VIDEO_SECONDS:
            for name in names:
                store.delete(name)

    with suppress(*storage_errors()):  # the command's results are complete, and the next one tries again
        videos = (name.removesuffix(".mp4") for name in Storage(location).children() if name.endswith(".mp4"))
        in_folder = {name[-KEY_IN_NAME:] for name in videos}
        for match in filter(None, map(_STORED_FILE.fullmatch, store.children())):
            key = match[1]
            if key not in requested and key[:KEY_IN_NAME] not in in_folder:
                files_by_key[key].append(match[0])
        concurrently(delete_if_old, list(files_by_key.values()))


def write_scores(location: str, scores: dict[str, Any]) -> None:
    storage = Storage(location)
    storage.write(SCORES_FILE, json.dumps(scores, indent=2).encode())
    storage.delete(_PLAN_FILE)


def planned_prompts(location: str) -> dict[str, str]:
    """Return the prompts of an unfinished validation, by the file name of each one's video."""
    return {name: prompt for name, prompt in read_json_object(location, _PLAN_FILE).items() if "_beside_" not in name}


def generated_videos(names: Sequence[str]) -> list[str]:
    """Select the videos of `generate` from a folder's file names. Each has a .json of its settings."""
    present = set(names)
    return [name for name in names if GENERATED_NAME.fullmatch(name) and name.replace(".mp4", ".json") in present]


def video_digest(storage: Storage, name: str) -> str:
    return hashlib.sha256(storage.read(name)).hexdigest()


@contextmanager
def refusing_unwritable(location: str) -> Iterator[None]:
    try:
        yield
    except storage_errors() as error:
        raise RequestError(
            f"Cannot write to {location} ({describe_error(error)}). Choose a writable folder as --output-dir."
        ) from None


def _video_names(cases: Sequence[Case]) -> dict[str, str]:
    """Name the cases' videos, each with its prompt."""
    names = {}
    for case in cases:
        names[f"video_{case.number}.mp4"] = case.caption
        if case.has_control:
            names[f"video_{case.number}_beside_control.mp4"] = case.caption
        if case.reference or case.rollout:
            names[f"video_{case.number}_beside_reference.mp4"] = case.caption
    return names


def _check_free(folder: str, planned: Collection[str], our_files: set[str], inputs: set[str]) -> None:
    """Refuse to overwrite a file that is not ours, or to remove an earlier video that is now an input."""
    conflicts = {*planned, SCORES_FILE}.intersection(Storage(folder).children()) - our_files
    if planned and conflicts:
        raise RequestError(
            f"{join(folder, min(conflicts))} was not written by fvflow, and is never overwritten. "
            "Choose another --output-dir."
        )
    if needed := inputs.intersection(join(folder, name) for name in our_files):
        raise RequestError(f"{min(needed)} is a reference, and would be replaced. Choose another --output-dir.")


def _files_of_earlier_validation(storage: Storage) -> set[str]:
    """Name the files that an earlier validation wrote here, and that nobody has replaced since."""
    present = set(storage.children())
    scores: Any = _read_json(storage, SCORES_FILE) if SCORES_FILE in present else None
    # While a validation runs, ssim.json holds {} and the plan file lists the videos.
    is_finished = isinstance(scores, dict) and {"passed", "videos"} <= scores.keys()
    if is_finished:
        videos = {name for video in scores["videos"] for name in _unchanged_files(storage, video, present)}
    elif _PLAN_FILE in present:
        videos = set(_read_json(storage, _PLAN_FILE) or ())
    else:  # earlier releases wrote no plan file, so an empty ssim.json is the only sign of an unfinished validation
        videos = present if scores == {} else set()
    records = {_PLAN_FILE, SCORES_FILE} if is_finished or scores == {} else {_PLAN_FILE}
    return present & {*filter(_VIDEO_NAME.fullmatch, videos), *records}


def _unchanged_files(storage: Storage, video: dict[str, Any], present: set[str]) -> list[str]:
    keys = ("video", "beside_reference", "beside_control")
    names = present.intersection(name_of(video[key]) for key in keys if video.get(key))
    digests = video.get("sha256")  # which earlier releases did not record
    return [name for name in names if not digests or digests.get(name) == video_digest(storage, name)]


def _read_json(storage: Storage, name: str) -> Any:
    try:
        return json.loads(storage.read(name))
    except ValueError:
        return None
