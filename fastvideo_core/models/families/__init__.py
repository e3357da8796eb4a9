"""One folder for each model family, found by listing this one. Nothing else names a model's classes."""

import importlib
import pkgutil
from itertools import chain
from pathlib import Path
from typing import Any

from fastvideo_core.config.extensions import Extensions
from fastvideo_core.config.file import read_config
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.format_version import check_format_version
from fastvideo_core.models.exports import INDEX, METADATA_FILE, ExportMetadata
from fastvideo_core.models.lora.files import DIFFUSERS_FILE
from fastvideo_core.models.model import Family, Model
from fastvideo_core.models.repositories import FileRepository, Repository, open_repository
from fastvideo_core.models.stored_files import unused_weight_files

FAMILIES: dict[str, Family] = {
    folder.name: importlib.import_module(f"{__name__}.{folder.name}").FAMILY
    for folder in pkgutil.iter_modules(__path__)
    if folder.ispkg
}
DEFAULT_FAMILY = FAMILIES["wan"]
"""The family that `init` suggests, and that of a dataset which names none."""
TINY_MODELS = {name: folder for family in FAMILIES.values() for name, folder in family.tiny_models.items()}

_OF_USERS = Extensions("family", Family)  # type: ignore[type-abstract]
_USED_SUFFIXES = (".json", ".safetensors", ".model")


def repository_of(model_path: str, cache: Cache) -> Repository:
    """Pin the files of a model, or of an export that is a LoRA alone."""
    tiny = TINY_MODELS.get(model_path)
    return FileRepository(model_path, cache, bundled=tiny) if tiny else open_repository(model_path, cache)


def metadata_of(repository: Repository) -> ExportMetadata:
    """Return how an export was trained. It is empty for any other model."""
    if METADATA_FILE not in repository.names():
        return ExportMetadata()
    stored = _config(repository.fetch([METADATA_FILE]) / METADATA_FILE)
    check_format_version(stored, repository.pinned)
    metadata = ExportMetadata.from_stored(stored)
    if stored and not metadata:
        raise RequestError(f"The {METADATA_FILE} of {repository.pinned} is damaged. Download or export it again.")
    return metadata


def open_model(model_path: str, cache: Cache) -> Model:
    """Pin a model, fetch its configs and find its family. No weights are read."""
    repository = repository_of(model_path, cache)
    names = repository.names()
    metadata = metadata_of(repository)
    has_lora = bool(metadata) and any(name.endswith(DIFFUSERS_FILE) for name in names)
    if INDEX not in names and has_lora:
        raise RequestError(
            f"{model_path} holds only a LoRA. To train on from it, give its base model and --init-lora. For the "
            "merged model, repeat its `fvflow train` command without --export-adapter-only."
        )
    if INDEX not in names:
        raise RequestError(
            f"The model {model_path} has no {INDEX}, so it is not in diffusers format. For Wan, use the repository "
            "whose name ends in -Diffusers; for a training run, its export folder."
        )
    index = _config(repository.fetch([INDEX]) / INDEX)
    classes = {name: value[-1] for name, value in index.items() if isinstance(value, list) and value and value[-1]}
    family = _family_of(model_path, classes)
    config_names = {each: f"{each}/config.json" for each in family.weighted if f"{each}/config.json" in names}
    folder = repository.fetch([INDEX, *config_names.values()])
    configs = {each: _config(folder / name) for each, name in config_names.items() if each in classes}
    files, unused = {}, list[str]()
    for component in classes:
        own = [name for name in names if name.startswith(f"{component}/") and name.endswith(_USED_SUFFIXES)]
        unused += unused_weight_files(repository, component, index[component][0], own)
        files[component] = [name for name in own if name not in unused]
    merged_loras = list(metadata.loras_in_base)
    if has_lora and isinstance(metadata.weights_checksum, int):
        merged_loras.append(metadata.weights_checksum)
    model = Model(
        family,
        repository,
        index,
        files,
        configs,
        metadata,
        merged_loras=tuple(merged_loras),
        unused_files=tuple(unused),
    )
    try:
        _ = model.geometry
    except KeyError as error:
        raise RequestError(f"A config of {model_path} is missing or damaged ({error!r}). Download it again.") from None
    return model


def _family_of(model_path: str, classes: dict[str, Any]) -> Family:
    """Return the family that has these classes, or say how the model differs from the nearest one."""
    known = list[Family]()
    for family in chain(FAMILIES.values(), map(_OF_USERS.load, _OF_USERS.names)):  # a broken one harms only later ones
        if family.classes.items() <= classes.items():
            return family
        known.append(family)
    nearest = max(known, key=lambda each: (len(each.classes.items() & classes.items()), each is DEFAULT_FAMILY))
    component, expected = next(pair for pair in nearest.classes.items() if pair not in classes.items())
    raise RequestError(
        f"Cannot use {model_path}: its {component} is {classes.get(component)}, not {expected}. {nearest.advice} "
        f"The known families are {', '.join(each.name for each in known)}."
    )


def _config(path: Path) -> dict[str, Any]:
    try:
        return read_config(path)
    except RequestError as error:
        raise RequestError(f"A config of the model is missing or damaged. Download it again. {error}") from None
