"""Adding the LoRAs that a user names to a model, so that none takes effect twice."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import is_http, join, name_of, parent, scheme
from fastvideo_core.models.exports import is_export_folder, read_metadata
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.models.lora.files import COMFYUI_FILE, DIFFUSERS_FILE, LoraFile, open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.models.places import has_weights

log = logging.getLogger(__name__)


def with_loras(model: Model, given: Sequence[LoraFile], cache: Cache) -> Model:
    """Return the model with these LoRAs. One that it has already takes the strength that is given."""
    given = distinct_loras(model, given, cache)
    kept = [own for own in model.loras if not any(_are_same(own, lora, model, cache) for lora in given)]
    for own in kept:
        for lora in given:
            if _are_of_one_run(own, lora) and _overlap(own, lora, model):
                raise RequestError(
                    f"{lora.name} is another step of the LoRA that --model-path brings, and the two would add up. "
                    f"Give --model-path {parent(lora.name)} for that step alone, or for both, the base model "
                    "and each as --lora."
                )
    return replace(model, loras=(*kept, *given))


def distinct_loras(model: Model, given: Sequence[LoraFile], cache: Cache) -> list[LoraFile]:
    """Return each of the LoRAs once. Refuse one that has two strengths, or that is merged into the model's weights."""
    distinct: list[LoraFile] = []
    for lora in given:
        if _is_merged(lora, model, cache):
            raise RequestError(
                f"The LoRA {lora.name} is merged into the weights of {model.name} already, and would take effect "
                "twice. Leave it out, or give its base model as --model-path."
            )
        twin = next((each for each in distinct if _are_same(each, lora, model, cache)), None)
        if twin is None:
            _check_base(lora, model, cache)
            distinct.append(lora)
        elif (twin.strength, twin.expert) != (lora.strength, lora.expert):
            raise RequestError(f"{twin.name} and {lora.name} are the same LoRA. Give it once, with one strength.")
    return distinct


def _is_merged(lora: LoraFile, model: Model, cache: Cache) -> bool:
    if model.merged_loras:
        return not _keys(lora, cache).isdisjoint(model.merged_loras)
    # The first release noted no checksum, so only the file's place tells.
    is_exports_own = parent(lora.name) == model.name and name_of(lora.name) in (DIFFUSERS_FILE, COMFYUI_FILE)
    return is_exports_own and bool(model.metadata) and not model.loras


def _check_base(lora: LoraFile, model: Model, cache: Cache) -> None:
    """The user has named both, and LoRAs are often meant for a fine-tune of their base, so this is only told."""
    weights = lora.metadata.base_weights
    if weights and model.has_weights and not has_weights(model, weights, cache):
        log.warning("%s was trained on other weights than those of %s.", lora.name, model.name)


def _overlap(one: LoraFile, other: LoraFile, model: Model) -> bool:
    return not set(one.components(model.transformers)).isdisjoint(other.components(model.transformers))


def _are_same(one: LoraFile, other: LoraFile, model: Model, cache: Cache) -> bool:
    return _overlap(one, other, model) and not _keys(one, cache).isdisjoint(_keys(other, cache))


def _are_of_one_run(one: LoraFile, other: LoraFile) -> bool:
    exports = parent(one.name), parent(other.name)
    return all(map(is_export_folder, exports)) and parent(exports[0]) == parent(exports[1])


def _keys(lora: LoraFile, cache: Cache) -> set[str | int]:
    """Return what a LoRA is known by, in either of its two formats: its files' digests, and its weights' checksum."""
    if isinstance(lora.metadata.weights_checksum, int):
        return {lora.digest(), lora.metadata.weights_checksum}
    keys: set[str | int] = {lora.digest()}
    is_in_folder = lora.name.startswith("/") or (scheme(lora.name) and not is_http(lora.name))
    if not (is_in_folder and lora.name.endswith((DIFFUSERS_FILE, COMFYUI_FILE))):
        return keys
    # The headers of earlier releases lack the checksum, which the export's metadata has.
    folder = parent(lora.name)
    metadata = read_metadata(folder)
    if not metadata:
        return keys
    checksum = metadata.weights_checksum
    if isinstance(checksum, list):  # a pair's
        checksum = checksum[1 if name_of(lora.name).startswith(EXPERTS[1]) else 0]
    if checksum is not None:
        keys.add(checksum)
    twin = join(folder, name_of(lora.name).replace(DIFFUSERS_FILE, COMFYUI_FILE))
    if stat(twin):
        keys.add(open_loras([twin], cache)[0].digest())
    return keys
