"""Adds the LoRAs that a user names to a model, and makes sure that none of them takes effect twice."""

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
from fastvideo_core.models.places import shared_name, transformer_keys

log = logging.getLogger(__name__)


def with_loras(model: Model, loras: Sequence[LoraFile], cache: Cache) -> Model:
    """Return the model with these LoRAs added. A LoRA that the model already has takes the new strength."""
    loras = distinct_loras(model, loras, cache)
    kept = [existing for existing in model.loras if not any(_are_same(existing, lora, model, cache) for lora in loras)]
    for existing in kept:
        for lora in loras:
            if _are_from_same_run(existing, lora) and _share_a_transformer(existing, lora, model):
                raise RequestError(
                    f"{lora.name} is another step of the LoRA that --model-path brings, and the two would add up. "
                    f"Give --model-path {parent(lora.name)} for that step alone, or for both, the base model "
                    "and each as --lora."
                )
    return replace(model, loras=(*kept, *loras))


def distinct_loras(model: Model, loras: Sequence[LoraFile], cache: Cache) -> list[LoraFile]:
    """Remove duplicate LoRAs. Refuse a LoRA that has two strengths, or that is merged into the model's weights."""
    distinct: list[LoraFile] = []
    for lora in loras:
        if _is_merged(lora, model, cache):
            raise RequestError(
                f"The LoRA {lora.name} is merged into the weights of {model.name} already, and would take effect "
                "twice. Leave it out, or give its base model as --model-path."
            )
        duplicate = next((other for other in distinct if _are_same(other, lora, model, cache)), None)
        if duplicate is None:
            if warning := _check_base(lora, model, cache):
                log.warning("%s", warning)
            distinct.append(lora)
        elif (duplicate.strength, duplicate.expert) != (lora.strength, lora.expert):
            raise RequestError(f"{duplicate.name} and {lora.name} are the same LoRA. Give it once, with one strength.")
    return distinct


def other_base_warnings(model: Model, cache: Cache) -> list[str]:
    """Name the model's LoRAs that were trained on other weights, for the summary of a command that samples it."""
    return list(filter(None, (_check_base(lora, model, cache) for lora in model.loras)))


def _check_base(lora: LoraFile, model: Model, cache: Cache) -> str | None:
    """Return a warning if the LoRA records other base weights. Refuse a model whose experts are exchanged.

    Other weights are no error. A hash cannot tell a wrong model from a fine-tune or an fp8 copy, where LoRAs work.
    """
    trained_on = set(lora.metadata.base_weights.values())
    if not (trained_on and model.has_weights):
        return None
    changed = lora.components(model.transformers)
    if trained_on.issuperset(transformer_keys(model, changed, cache).values()):
        return None
    if trained_on.issuperset(map(model.metadata.base_weights.get, changed)):  # the model was trained from those weights
        return None
    unchanged = set(model.transformers).difference(changed)
    if lora.expert == lora.metadata.expert and trained_on.intersection(map(model.identity, unchanged)):
        raise RequestError(
            f"{lora.name} was trained on the {lora.expert}-noise expert, and {model.name} has those weights as its "
            "other expert. Exchange the files of its two transformers."
        )
    name = shared_name(lora.metadata.base_model or "its base model")
    return (
        f"{lora.name} was trained on '{name}', and is applied to other weights in {model.name}. That works on a "
        "fine-tune or a quantised copy of that model. On any other model or expert, the result is wrong."
    )


def _is_merged(lora: LoraFile, model: Model, cache: Cache) -> bool:
    if model.merged_loras:
        return not _identifiers(lora, cache).isdisjoint(model.merged_loras)
    # Release 0.1.0 stored no checksum, so count the LoRA as merged if its file lies in the model's own export folder.
    is_in_export = parent(lora.name) == model.name and name_of(lora.name) in (DIFFUSERS_FILE, COMFYUI_FILE)
    return is_in_export and bool(model.metadata) and not model.loras


def _share_a_transformer(one: LoraFile, other: LoraFile, model: Model) -> bool:
    return not set(one.components(model.transformers)).isdisjoint(other.components(model.transformers))


def _are_same(one: LoraFile, other: LoraFile, model: Model, cache: Cache) -> bool:
    return _share_a_transformer(one, other, model) and bool(_identifiers(one, cache) & _identifiers(other, cache))


def _are_from_same_run(one: LoraFile, other: LoraFile) -> bool:
    exports = parent(one.name), parent(other.name)
    return all(map(is_export_folder, exports)) and parent(exports[0]) == parent(exports[1])


def _identifiers(lora: LoraFile, cache: Cache) -> set[str | int]:
    """Return digests and a checksum by which a LoRA is recognised, whether in its diffusers or its ComfyUI file."""
    if isinstance(lora.metadata.weights_checksum, int):
        return {lora.digest(), lora.metadata.weights_checksum}
    keys: set[str | int] = {lora.digest()}
    is_in_folder = lora.name.startswith("/") or (scheme(lora.name) and not is_http(lora.name))
    if not (is_in_folder and lora.name.endswith((DIFFUSERS_FILE, COMFYUI_FILE))):
        return keys
    # Up to release 0.2.0, the file's header had no checksum. Read it from the export's metadata.
    folder = parent(lora.name)
    metadata = read_metadata(folder)
    if not metadata:
        return keys
    checksum = metadata.weights_checksum
    if isinstance(checksum, list):  # the export of two experts has a checksum for each
        checksum = checksum[1 if name_of(lora.name).startswith(EXPERTS[1]) else 0]
    if checksum is not None:
        keys.add(checksum)
    comfyui_file = join(folder, name_of(lora.name).replace(DIFFUSERS_FILE, COMFYUI_FILE))
    if stat(comfyui_file):
        keys.add(open_loras([comfyui_file], cache)[0].digest())
    return keys
