"""Where the models, LoRAs and datasets that exports name by content are on this machine.

An export is made to be shared, so it holds no location. Its run's folder records them, and so does the cache.
"""

import json
import os
from collections.abc import Iterable, Mapping

from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.exports import is_export_folder, read_json_object
from fastvideo_core.models.families import TINY_MODELS
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.models.model import Model
from fastvideo_core.models.repositories import HUB_ID, CombinedRepository

_RECORD = "_fvflow/places.json"
_MOST_PLACES = 8  # for one key


def is_public(model_path: str) -> bool:
    """Whether a model's name means the same to everyone, as a Hub id does."""
    return model_path in TINY_MODELS or bool(HUB_ID.fullmatch(model_path))


def shared_name(model_path: str) -> str:
    """Return what a shared file may call a model or a LoRA: its Hub id, or else only the last part of its location."""
    return model_path if is_public(model_path) else name_of(model_path)


def transformer_keys(model: Model, components: Iterable[str], cache: Cache) -> dict[str, str]:
    """Key some of a model's transformers by content, and remember where they are."""
    keys = {component: model.identity(component) for component in components}
    if not isinstance(model.repository, CombinedRepository):  # whose name is an export's, and not the base model's
        remember_locations(dict.fromkeys(keys.values(), model.name), cache)
    return keys


def has_weights(model: Model, weights: Mapping[str, str], cache: Cache) -> bool:
    """Whether a model has the transformers of these keys."""
    return weights.keys() <= set(model.transformers) and transformer_keys(model, weights, cache) == weights


def remember_locations(places: Mapping[str, str], cache: Cache) -> None:
    """Note in the cache where the content of each key is."""
    names = {f"places:{key}": place for key, place in places.items()}
    known = cache.recall(names)
    cache.remember({name: _newest_first([place], known.get(name, [])) for name, place in names.items()})


def record_locations(run: str, places: Mapping[str, str], cache: Cache) -> None:
    """Note the same in a run's folder too. A path from the run still holds when a project is moved as a whole."""
    remember_locations(places, cache)
    before = read_json_object(run, _RECORD)
    record = dict(before)
    for key, place in places.items():
        spellings = [place]
        if os.path.isabs(run) and os.path.isabs(place):
            spellings.insert(0, f"./{os.path.relpath(place, run)}")
        record[key] = _newest_first(spellings, before.get(key, []))
    if record != before:
        Storage(run).write(_RECORD, json.dumps(record, indent=2).encode())


def export_run_folders(export: str) -> list[str]:
    """Return the folders that may have an export's records: its run's, and those of a pair's two runs."""
    if not is_export_folder(export):
        return []
    run = parent(export)
    return [run, *(join(run, expert) for expert in EXPERTS)]


def recorded_locations(export: str, key: str) -> list[str]:
    """Return where the export's own run has had the content of this key."""
    places = []
    for run in export_run_folders(export):
        for place in read_json_object(run, _RECORD).get(key, []):
            places.append(join(run, place) if place.startswith("./") else place)
    return places


def remembered_locations(key: str, cache: Cache) -> list[str]:
    """Return where any command on this machine has seen the content of this key."""
    places: list[str] = cache.get(f"places:{key}") or []
    return places


def relocate_with_run(place: str, run_then: str, run_now: str) -> str:
    """Return where a place is now if it has moved together with a run."""
    if not all(map(os.path.isabs, (place, run_then, run_now))):
        return place
    return join(run_now, os.path.relpath(place, run_then))


def _newest_first(new: list[str], old: list[str]) -> list[str]:
    return list(dict.fromkeys([*new, *old]))[:_MOST_PLACES]
