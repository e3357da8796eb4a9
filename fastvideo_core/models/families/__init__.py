"""Opens a model and finds its family. Each subfolder implements one family, and nothing else names its classes."""

import importlib
import pkgutil
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from fastvideo_core.config.extensions import Extensions
from fastvideo_core.config.file import read_config
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.format_version import check_format_version
from fastvideo_core.models.exports import INDEX, METADATA_FILE, ExportMetadata
from fastvideo_core.models.location import ModelLocation
from fastvideo_core.models.lora.files import DIFFUSERS_FILE
from fastvideo_core.models.model import Family, Model
from fastvideo_core.models.repositories import FileRepository, Repository, open_repository
from fastvideo_core.models.single_files.assembly import Assembly, is_single_file, with_component_folders
from fastvideo_core.models.stored_files import unused_weight_files

FAMILIES: dict[str, Family] = {
    folder.name: importlib.import_module(f"{__name__}.{folder.name}").FAMILY
    for folder in pkgutil.iter_modules(__path__)
    if folder.ispkg
}
DEFAULT_FAMILY = FAMILIES["wan"]
"""The family that `init` suggests, and that of a dataset which names none."""
TINY_MODELS = {name: folder for family in FAMILIES.values() for name, folder in family.tiny_models.items()}

_PLUGINS = Extensions("family", Family)  # type: ignore[type-abstract]
_USED_SUFFIXES = (".json", ".safetensors", ".model")


def repository_of(model_path: str, cache: Cache) -> Repository:
    """Open the files of a model, of a tiny model, or of an export that holds only a LoRA."""
    tiny = TINY_MODELS.get(model_path)
    return FileRepository(model_path, cache, bundled=tiny) if tiny else open_repository(model_path, cache)


def metadata_of(repository: Repository) -> ExportMetadata:
    """Return how an export was trained. It is empty for any other model."""
    if METADATA_FILE not in repository.names():
        return ExportMetadata()
    stored = _read_model_config(repository.fetch([METADATA_FILE]) / METADATA_FILE)
    check_format_version(stored, repository.pinned)
    metadata = ExportMetadata.from_stored(stored)
    if stored and not metadata:
        raise RequestError(f"The {METADATA_FILE} of {repository.pinned} is damaged. Download or export it again.")
    return metadata


def open_model(model_path: str, cache: Cache) -> Model:
    """Fetch a model's configs and find its family. No weights are read."""
    location = ModelLocation.parse(model_path)
    assembly = Assembly(location, list(FAMILIES.values()), partial(open_model, cache=cache), cache)
    if is_single_file(location.main):
        return assembly.from_transformer_file()
    model = _open_diffusers_model(location.main, cache)
    if folders := model.family.component_folders(model):
        model = with_component_folders(model, folders, cache)
    return assembly.on_top_of(model) if location.components else model


def _open_diffusers_model(model_path: str, cache: Cache) -> Model:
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
            "whose name ends in -Diffusers, or a transformer's single file; for a training run, its export folder."
        )
    index = _read_model_config(repository.fetch([INDEX]) / INDEX)
    classes = {name: value[-1] for name, value in index.items() if isinstance(value, list) and value and value[-1]}
    family = _find_family(model_path, classes)
    config_names = {name: f"{name}/config.json" for name in family.weighted if f"{name}/config.json" in names}
    folder = repository.fetch([INDEX, *config_names.values()])
    configs = {name: _read_model_config(folder / file) for name, file in config_names.items() if name in classes}
    files = {}
    unused: list[str] = []
    for component in classes:
        component_files = [name for name in names if name.startswith(f"{component}/") and name.endswith(_USED_SUFFIXES)]
        unused += unused_weight_files(repository, component, index[component][0], component_files)
        files[component] = [name for name in component_files if name not in unused]
    merged = tuple(metadata.loras_in_base)
    if has_lora and isinstance(metadata.weights_checksum, int):
        merged += (metadata.weights_checksum,)
    model = Model(family, repository, index, files, configs, metadata, merged_loras=merged, unused_files=tuple(unused))
    model = replace(model, base_sparsity=metadata.vsa_sparsity)
    try:
        _ = model.geometry  # computed now as a check of the configs
    except KeyError as error:
        raise RequestError(f"A config of {model_path} is missing or damaged ({error!r}). Download it again.") from None
    return model


def _find_family(model_path: str, classes: dict[str, Any]) -> Family:
    """Return the family that has these classes. If none does, say how the model differs from the nearest family."""
    families = list[Family]()
    # Plug-ins are loaded one at a time, so a broken plug-in affects only the families after it.
    for family in chain(FAMILIES.values(), map(_PLUGINS.load, _PLUGINS.names)):
        as_first_version = {
            component: family.successor_classes.get(str(name), name) for component, name in classes.items()
        }
        if family.classes.items() <= as_first_version.items():
            return family
        families.append(family)
    nearest = max(families, key=lambda known: (len(known.classes.items() & classes.items()), known is DEFAULT_FAMILY))
    component, expected = next(item for item in nearest.classes.items() if item not in classes.items())
    raise RequestError(
        f"Cannot use {model_path}: its {component} is {classes.get(component)}, not {expected}. {nearest.advice} "
        f"The known families are {', '.join(candidate.name for candidate in families)}."
    )


def _read_model_config(path: Path) -> dict[str, Any]:
    try:
        return read_config(path)
    except RequestError as error:
        raise RequestError(f"A config of the model is missing or damaged. Download it again. {error}") from None
