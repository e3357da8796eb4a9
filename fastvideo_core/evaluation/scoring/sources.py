"""Tells the models among the things to evaluate from the inputs, and names each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.scoring.settings import EvaluationSettings
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import is_http, join, parent
from fastvideo_core.inputs.entry import is_media
from fastvideo_core.models.exports import EXPORT_NAME, INDEX, METADATA_FILE, newest_exports
from fastvideo_core.models.location import ModelLocation, is_weight_file
from fastvideo_core.models.places import is_public


@dataclass(frozen=True)
class Source:
    """Where one set of videos comes from."""

    name: str
    kind: Literal["input", "model", "lora"]
    locations: tuple[str, ...]  # several only for single video files, such as those of a shell's glob


def find_sources(settings: EvaluationSettings) -> list[Source]:
    """List the sources in the order given, after any --model-path. Single video files together form one set."""
    given = [*filter(None, [settings.model_path]), *settings.videos]
    for location, count in Counter(given).items():
        if count > 1:
            raise RequestError(f"{location} is given twice. Give each set of videos, and each model, once.")
    single_files = tuple(location for location in settings.videos if is_media(location) and stat(location))
    later_files = set(single_files[1:])
    given = [location for location in given if location not in later_files]
    paths = [parent(location) if later_files and location == single_files[0] else location for location in given]
    sources = []
    for location, name in zip(given, _distinct_names(paths), strict=True):
        if location in single_files[:1]:
            sources.append(Source(name, "input", single_files))
        elif location == settings.model_path:
            sources.append(Source(name, "model", (location,)))
        elif settings.model_path and is_weight_file(location):
            sources.append(Source(name, "lora", (location,)))
        else:
            sources.append(Source(name, "model" if _is_model(location) else "input", (location,)))
    return sources


def _is_model(location: str) -> bool:
    main = ModelLocation.parse(location).main
    if is_public(main) or is_weight_file(main):
        return True
    if stat(main) or any(character in main for character in "*?{"):  # a file, or a pattern
        return False
    if any(stat(join(main, marker)) for marker in (INDEX, METADATA_FILE)):
        return True
    return not is_http(main) and bool(newest_exports(main))


def _distinct_names(locations: Sequence[str]) -> list[str]:
    """Name each location by as few of its last parts as tell it from the others. "export" alone says too little."""
    parts = [ModelLocation.parse(location).main.strip("/").split("/") for location in locations]
    names = list[str]()
    for number, own in enumerate(parts):
        others = parts[:number] + parts[number + 1 :]
        length = 2 if EXPORT_NAME.fullmatch(own[-1]) else 1
        while length < len(own) and any(other[-length:] == own[-length:] for other in others):
            length += 1
        name = "/".join(own[-length:])
        names.append(f"{name} ({number + 1})" if name in names else name)
    return names
