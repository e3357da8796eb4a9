"""Opening the model that a user means by an export, a snapshot or a run's folder."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

from fastvideo_core.errors import RequestError
from fastvideo_core.files.archives import is_archive
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import is_http, name_of
from fastvideo_core.models.exports import INDEX, changed_files, newest_exports
from fastvideo_core.models.families import metadata_of, open_model, repository_of
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.models.lora.files import DIFFUSERS_FILE, LoraFile, open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.models.places import has_weights, is_public
from fastvideo_core.models.repositories import CombinedRepository, Repository
from fastvideo_core.sampling.origins import MissingOriginError, Origins, weights_of_base

log = logging.getLogger(__name__)


def open_trained(model_path: str, cache: Cache) -> Model:
    """Open a model to sample from: a base model, an export, a snapshot, or the folder of a run or a pipeline.

    A LoRA's export gives its base model's transformer with that LoRA, since merged weights lose much of it in 16 bits.
    """
    newest = newest_exports(model_path) if _is_folder(model_path) else []
    exports = [repository_of(each, cache) for each in newest or [model_path]]
    export, names = exports[0], exports[0].names()
    metadata = metadata_of(export)
    origins = Origins(export.pinned, metadata, cache)
    if not (metadata and any(name.endswith(DIFFUSERS_FILE) for name in names)):
        model = open_model(export.pinned, cache)
        return replace(model, metadata=origins.metadata_with_dataset())
    if INDEX not in names:
        return _base_with_loras(exports, origins, cache)
    merged = replace(open_model(export.pinned, cache), metadata=origins.metadata_with_dataset())
    if changed := _changed_transformer_files(merged):
        return _as_merged(merged, f"Its {changed[0]} has been changed since it was written.")
    try:
        return _unmerged(merged, _base_with_loras(exports, origins, cache))
    except RequestError as error:
        if newest and not isinstance(error, MissingOriginError):
            raise RequestError(f"{error} For the merged model, which needs no base, give {export.pinned}.") from None
        return _as_merged(merged, str(error))


def loras_of(export: Repository, cache: Cache) -> list[LoraFile]:
    """Open an export's LoRA, or its pair. The first release named the expert only in the export's metadata."""
    place = str(export.fetch([])) if is_archive(name_of(export.pinned)) else export.pinned
    expert = metadata_of(export).expert
    return [replace(lora, expert=expert or lora.expert) for lora in open_loras([place], cache)]


def _is_folder(model_path: str) -> bool:
    return not (is_public(model_path) or is_http(model_path) or is_archive(name_of(model_path)))


def _base_with_loras(exports: Sequence[Repository], origins: Origins, cache: Cache) -> Model:
    """`exports` are one, or the two of a pair that is still being trained."""
    location = exports[0].pinned
    loras = [lora for export in exports for lora in loras_of(export, cache)]
    base = origins.base(
        f"run `fvflow generate --model-path BASE --lora {location}` once. That also tries the LoRA on any other base"
    )
    if not has_weights(base, weights_of_base(loras), cache):
        raise RequestError(
            f"{base.name} is no longer the base model of both LoRAs of {location}: an expert's weights differ. Put "
            "those weights back, or train again. To use the LoRAs on it all the same, give each as --lora."
        )
    metadata = origins.metadata_with_dataset()
    if len(exports) == len(EXPERTS):
        metadata = metadata.replace(expert=None)
    return replace(base, metadata=metadata, export=location, loras=tuple(loras))


def _unmerged(merged: Model, base: Model) -> Model:
    """Take only the trained transformer from the base, since the user may have given the export another VAE."""
    trained = tuple({component for lora in base.loras for component in lora.components(base.transformers)})
    return replace(
        merged,
        repository=CombinedRepository(merged.repository, base.repository, trained),
        files=merged.files | {component: base.files[component] for component in trained},
        loras=base.loras,
        merged_loras=base.merged_loras,
    )


def _changed_transformer_files(merged: Model) -> list[str]:
    if not _is_folder(merged.name):
        return []
    written = merged.metadata.files or {}
    weights = {name: key for name, key in written.items() if re.fullmatch(r"transformer(_2)?/.*\.safetensors", name)}
    return changed_files(merged.name, weights)


def _as_merged(merged: Model, reason: str) -> Model:
    log.warning("The merged weights of %s are sampled, in place of its base model and LoRA. %s", merged.name, reason)
    return replace(merged, why_merged=reason)
