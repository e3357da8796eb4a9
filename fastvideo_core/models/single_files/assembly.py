"""Assembles a `Model` from a single-file transformer, and replaces the components of any model."""

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastvideo_core.config.file import read_config
from fastvideo_core.config.settings import flag
from fastvideo_core.errors import RequestError
from fastvideo_core.files.archives import is_archive
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.exports import ExportMetadata
from fastvideo_core.models.headers import read_header
from fastvideo_core.models.location import NO_SECOND_EXPERT, TRANSFORMERS, ModelLocation, is_weight_file
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.models.model import Family, Model
from fastvideo_core.models.repositories import FileRepository
from fastvideo_core.models.single_files import layout
from fastvideo_core.models.single_files.components import (
    announce,
    contents_of,
    find_near,
    local_weight_file,
    open_files,
)
from fastvideo_core.models.single_files.formats import Config, SingleFileFormats, Tensors
from fastvideo_core.models.single_files.repository import AssembledRepository, Component, DerivedFiles
from fastvideo_core.models.stored_files import unused_weight_files

_SMALL_COMPONENTS = {  # the library of each, and the name of its config
    "scheduler": ("diffusers", "scheduler_config.json"),
    "image_processor": ("transformers", "preprocessor_config.json"),
}
_SAMPLING_FIELDS = {"student", "control", "trigger_word", "first_frame_rate"}
_TOKENIZER_FILES = ("tokenizer", "special_tokens_map", "added_tokens", "spiece")  # how their names begin


def is_single_file(location: str) -> bool:
    """Tell whether a location is meant as a single file, under any name."""
    is_local_file = os.path.isabs(location) and os.path.isfile(location)
    return is_weight_file(location) or (is_local_file and not is_archive(os.path.basename(location)))


class Assembly:
    """Collects the components of one model. `open_model` opens the other models that it borrows from."""

    def __init__(
        self, location: ModelLocation, families: Sequence[Family], open_model: Callable[[str], Model], cache: Cache
    ) -> None:
        self._location = location
        self._families = [family for family in families if family.single_files]
        self._open_model = open_model
        self._cache = cache
        self._components: dict[str, Component] = {}
        self._tokenizer: Component | None = None  # one that came with the text encoder
        self._family: Family

    def from_transformer_file(self) -> Model:
        """Open the model whose main location is a single file."""
        path = local_weight_file(self._location.main)
        for family in self._families:
            self._family = family
            if transformer := open_files(self._formats, "transformer", [path], self._cache):
                break
        else:
            names = " or ".join(family.name for family in self._families)
            raise RequestError(f"{path} holds {self._contents_of(path)}. --model-path takes a transformer of {names}.")
        self._add_experts(path, transformer)
        self._add_given()
        for component in self._formats.companions(self._configs["transformer"]):
            if component not in self._components:
                self._components[component] = self._find(component, path)
        self._add_audio_components(path)
        self._components["tokenizer"] = self._tokenizer or self._stored_tokenizer() or self._download("tokenizer", path)
        self._check_fit()
        self._components |= _small_components(self._formats, self._configs, path.name, self._cache)
        empty = Model(self._family, DerivedFiles(self._cache), {}, {}, {}, ExportMetadata(**self._recorded_training()))
        return self._assembled(empty, self._formats.index_fields(self._configs))

    def on_top_of(self, model: Model) -> Model:
        """Replace the components of a model in diffusers format."""
        self._family = model.family
        self._components = {component: _component_of(model, component) for component in model.files}
        self._add_given()
        index = dict(model.index)
        if model.family.single_files:
            self._check_fit()
            if ("transformer_2" in self._components) != ("transformer_2" in model.files):
                index |= {"transformer_2": [None, None], "boundary_ratio": None}
                index["boundary_ratio"] = self._formats.index_fields(self._configs).get("boundary_ratio")

        def is_kept(name: str) -> bool:
            return name.partition("/")[0] not in self._location.components

        metadata = model.metadata
        if metadata.unused_files:
            kept = {name: digest for name, digest in metadata.unused_files.items() if is_kept(name)}
            metadata = metadata.replace(unused_files=kept)
        model = replace(model, metadata=metadata, unused_files=tuple(filter(is_kept, model.unused_files)))
        if not all(map(is_kept, TRANSFORMERS)):  # what an export says of its training is no longer true
            of_files = metadata.model_dump(include={"original_digests", "unused_files"}, exclude_defaults=True)
            metadata = ExportMetadata(**of_files, **self._recorded_training())
            model = replace(model, metadata=metadata, merged_loras=(), base_sparsity=None)
        return self._assembled(model, index)

    @property
    def _formats(self) -> SingleFileFormats:
        if not self._family.single_files:
            raise RequestError(f"{self._family.name} has no single files. Give each component as a diffusers folder.")
        return self._family.single_files

    @property
    def _configs(self) -> dict[str, Config]:
        return {name: part.config for name, part in self._components.items() if part.config is not None}

    def _contents_of(self, path: Path) -> str:
        return contents_of(path, [family.single_files for family in self._families if family.single_files])

    def _recorded_training(self) -> dict[str, Any]:
        """Return what the transformers' files say of how to sample them. Refuse a student beside another model."""
        transformers = [self._components[name] for name in TRANSFORMERS if name in self._components]
        first, *others = (_recorded_in(part.single_files[0]) if part.single_files else {} for part in transformers)
        if any(other.get("student") != first.get("student") for other in others):
            names = " and ".join(str(part.origin) for part in transformers)
            raise RequestError(f"{names} are not experts of the same few-step student. Give both files of one export.")
        return first

    def _assembled(self, model: Model, fields: dict[str, Any]) -> Model:
        name = ModelLocation(model.name or self._location.main, self._location.components)
        return _with_components(model, str(name), fields, self._components, self._cache)

    def _add_experts(self, path: Path, transformer: Component) -> None:
        """Add the main file. If it is one of two experts, add its partner too, unless a flag gives that."""
        given = self._location.components
        config = transformer.config or {}
        has_experts = self._formats.has_experts(config)
        self._components["transformer"] = transformer
        if has_experts is False or given.get("transformer_2") == NO_SECOND_EXPERT:
            return
        expert = layout.expert_named_by(path)
        alone = f"To use this file alone, at every noise level, give --transformer-2-path {NO_SECOND_EXPERT}."
        if not expert:
            if given.keys() & TRANSFORMERS:
                return
            if has_experts or self._formats.says_expert(path.name, config):
                raise RequestError(
                    f"{path} seems to be one of two experts, and its name says neither high nor low. Give the "
                    f"high-noise expert as --model-path, and the low-noise one as --transformer-2-path. {alone}"
                )
            return
        own = EXPERTS.index(expert)
        other = 1 - own
        self._components = {TRANSFORMERS[own]: transformer}
        if TRANSFORMERS[other] in given:
            return
        other_flag = flag(f"{TRANSFORMERS[other]}_path")
        partners = layout.partners(path, EXPERTS[other])
        if len(partners) != 1:
            found = f"{' and '.join(map(str, partners))} could each be" if partners else "no file near it is named as"
            raise RequestError(
                f"By its name, {path} is the {expert}-noise expert, and {found} its {EXPERTS[other]}-noise partner. "
                f"Give the partner as {other_flag}. {alone}"
            )
        self._components[TRANSFORMERS[other]] = self._open_file(TRANSFORMERS[other], partners[0])
        announce(f"The {EXPERTS[other]}-noise expert is {partners[0]}.")

    def _add_given(self) -> None:
        for component, location in self._location.components.items():
            if location == NO_SECOND_EXPERT:
                self._components.pop(component, None)
            elif component not in self._family.weighted:
                raise RequestError(f"{self._family.name} has no {component}. Leave out {flag(f'{component}_path')}.")
            elif is_single_file(location):
                self._components[component] = self._open_file(component, local_weight_file(location))
            elif os.path.isfile(os.path.join(location, "config.json")):
                self._components[component] = self._open_folder(component, location)
            else:
                self._components[component] = self._borrow(component, location)

    def _open_file(self, component: str, path: Path) -> Component:
        opened = open_files(self._formats, component, [path], self._cache)
        if not opened:
            wanted = self._formats.format_of(component).description
            raise RequestError(f"{path} holds {self._contents_of(path)}. {flag(f'{component}_path')} takes a {wanted}.")
        return opened

    def _open_folder(self, component: str, location: str) -> Component:
        """Open the folder of one component in diffusers format."""
        config = read_config(Path(location, "config.json"))
        class_name = config.get("_class_name") or next(iter(config.get("architectures") or []), None)
        library = "diffusers" if "_class_name" in config else "transformers"
        expected = self._family.classes.get(component.removesuffix("_2")) or self._formats.format_of(component).entry[1]
        if self._family.successor_classes.get(str(class_name)) == expected:
            expected = str(class_name)
        if expected not in str(class_name):  # a causal transformer and CLIP with its projection have longer names
            raise RequestError(f"{location} holds a {class_name}. {flag(f'{component}_path')} takes a {expected}.")
        folder = Path(location)
        repository = FileRepository(str(folder), self._cache)
        names = [name for name in repository.names() if "/" not in name and name.endswith((".json", ".safetensors"))]
        unused = unused_weight_files(repository, "", library, names)
        of_tokenizer = sorted(path.name for path in folder.iterdir() if path.name.startswith(_TOKENIZER_FILES))
        if of_tokenizer and component == "text_encoder" and self._family.single_files:
            self._tokenizer = Component(("transformers", self._formats.tokenizer_class), repository, "", of_tokenizer)
        used = [name for name in names if name not in (*unused, *of_tokenizer)]
        return Component((library, expected), repository, "", used, config)

    def _borrow(self, component: str, location: str) -> Component:
        """Take a component from another whole model."""
        model = self._open_model(location)
        if model.family.name != self._family.name or component not in model.files:
            raise RequestError(
                f"{location} has no {component} of {self._family.name}. Give another {flag(f'{component}_path')}."
            )
        if component == "text_encoder" and "tokenizer" in model.files:
            self._tokenizer = _component_of(model, "tokenizer")
        return _component_of(model, component)

    def _add_audio_components(self, transformer: Path) -> None:
        """Add those that are on this machine. Without them the model still makes pictures, so none is downloaded."""
        for component in self._family.audio_components:
            try:
                if found := self._find_locally(component, transformer):
                    self._components[component] = found
            except RequestError as error:
                announce(f"The model has no {component}. {error}", logging.WARNING)

    def _find(self, component: str, transformer: Path) -> Component:
        return self._find_locally(component, transformer) or self._download(component, transformer)

    def _find_locally(self, component: str, transformer: Path) -> Component | None:
        """Take a component from the transformer's own file, or else from a file near it."""

        def fits(config: Config) -> bool:
            return not self._misfit(component, self._configs | {component: config})

        own = open_files(self._formats, component, [transformer], self._cache)
        return own or find_near(self._formats, component, transformer, fits, self._cache)

    def _stored_tokenizer(self) -> Component | None:
        sources = self._components["text_encoder"].single_files
        extracted = self._formats.tokenizer_files(sources[0]) if sources else {}
        files = DerivedFiles(self._cache, sources=sources, extracted=extracted)
        entry = ("transformers", self._formats.tokenizer_class)
        return Component(entry, files, "", files.names()) if extracted else None

    def _download(self, component: str, transformer: Path) -> Component:
        """Borrow a component from the published model. Its weights are fetched only when they are used."""
        folder = layout.models_folder(transformer) or transformer.parent
        missing = f"Found no {component} for {transformer.name} in {folder}."
        remedy = f"Put it there, or give {flag(f'{component}_path')}."
        if component == "tokenizer":
            remedy = "Give a --text-encoder-path that holds its tokenizer, as Comfy-Org's files do."
        elif component not in self._family.weighted or self._formats.format_of(component).is_split:
            remedy = "Put its file there."
        published = self._formats.published(self._configs["transformer"])
        if not published:
            raise RequestError(f"{missing} {remedy}")
        try:
            borrowed = self._borrow(component, published)
        except RequestError as error:
            raise RequestError(f"{missing} {remedy} It cannot be downloaded either: {error}") from None
        level = logging.INFO if component == "tokenizer" else logging.WARNING
        announce(f"{missing} That of {published} is used, and downloaded when it is needed.", level)
        return borrowed

    def _misfit(self, component: str, configs: Mapping[str, Config]) -> str | None:
        for quantity, (own, needed) in self._formats.needs(component, configs).items():
            if own != needed:
                return f"its {quantity} is {own}, and the transformer needs {needed}"
        return None

    def _check_fit(self) -> None:
        """Refuse components that do not go together."""
        configs = self._configs
        transformer = self._components["transformer"]
        companions = self._formats.companions(configs["transformer"])
        if "image_encoder" in self._location.components and "image_encoder" not in companions:
            raise RequestError(f"{transformer.origin} takes no image features. Leave out --image-encoder-path.")
        for component in (*companions, *(["transformer_2"] if "transformer_2" in configs else [])):
            if component not in configs:
                raise RequestError(f"{transformer.origin} needs a {component}. Give it alone as --model-path.")
            if misfit := self._misfit(component, configs):
                raise RequestError(
                    f"{self._components[component].origin} cannot be the {component} for {transformer.origin}: "
                    f"{misfit}. Use files of the same model."
                )
        if "transformer_2" in configs:
            self._check_expert_order()

    def _check_expert_order(self) -> None:
        files = [self._components[component].single_files for component in TRANSFORMERS]
        if files[0] == files[1]:  # the user wants one expert at every noise level
            return
        for component, paths, expert in zip(TRANSFORMERS, files, EXPERTS, strict=True):
            named = layout.expert_named_by(paths[0]) if paths else None
            if named not in (None, expert):
                raise RequestError(
                    f"By its name, {paths[0]} is the {named}-noise expert, and the {component} is the {expert}-noise "
                    "one. Give the high-noise expert as --transformer-path, and the other as --transformer-2-path."
                )


def _recorded_in(transformer: Path) -> dict[str, Any]:
    """Read what sampling needs of the metadata that `export` writes into a transformer's file."""
    stored = None
    with suppress(KeyError, TypeError, ValueError):
        stored = json.loads(read_header(transformer).metadata["fvflow"])
    recorded = ExportMetadata.from_stored(stored).model_dump(include=_SAMPLING_FIELDS, exclude_defaults=True)
    if Tensors.of(transformer).stated_config("transformer").get("causal_ar") and "student" not in recorded:
        raise RequestError(
            f"{transformer} is a causal model, and does not record its blocks and noise levels. Sample it in ComfyUI, "
            "or give its FastVideo folder as --model-path."
        )
    return recorded


def with_component_folders(model: Model, folders: Mapping[str, str | None], cache: Cache) -> Model:
    """Take components from other folders of the model's repository, or leave them out, as its family asks."""
    repository = model.repository
    parts = {component: _component_of(model, component) for component in model.files if component not in folders}
    for component, folder in folders.items():
        if folder:
            names = [name for name in repository.names() if name.startswith(f"{folder}/")]
            names = [name for name in names if name.endswith((".json", ".safetensors"))]
            unused = unused_weight_files(repository, folder, model.index[component][0], names)
            used = [name.removeprefix(f"{folder}/") for name in names if name not in unused]
            config = read_config(repository.fetch([f"{folder}/config.json"]) / folder / "config.json")
            parts[component] = Component(model.index[component], repository, f"{folder}/", used, config)
            announce(f"The {component} of {model.name} is that in {folder}/.")
    transformer_folder = folders.get("transformer")
    if transformer_folder and model.family.single_files:  # the repository's scheduler suits the other transformer
        parts |= _small_components(model.family.single_files, model.configs, transformer_folder, cache)
    fields = {name: value for name, value in model.index.items() if name not in folders}
    unused_files = tuple(name for name in model.unused_files if name.partition("/")[0] not in folders)
    return _with_components(replace(model, unused_files=unused_files), model.name, fields, parts, cache)


def _small_components(
    formats: SingleFileFormats, configs: Mapping[str, Config], transformer_name: str, cache: Cache
) -> dict[str, Component]:
    """Derive the scheduler, and any image processor, for a transformer that comes without them."""
    parts = {}
    for component, (class_name, config) in formats.small_components(configs, transformer_name).items():
        library, file_name = _SMALL_COMPONENTS[component]
        files = DerivedFiles(cache, {file_name: config})
        parts[component] = Component((library, class_name), files, "", files.names())
    return parts


def _with_components(
    model: Model, name: str, fields: dict[str, Any], parts: Mapping[str, Component], cache: Cache
) -> Model:
    index = fields | {component: list(part.entry) for component, part in parts.items()}
    return replace(
        model,
        repository=AssembledRepository(name, cache, index, parts),
        index=index,
        files={folder: [f"{folder}/{file}" for file in part.names] for folder, part in parts.items()},
        configs={component: part.config for component, part in parts.items() if part.config is not None},
        single_files={component: part.single_files for component, part in parts.items() if part.single_files},
    )


def _component_of(model: Model, component: str) -> Component:
    names = [name.removeprefix(f"{component}/") for name in model.files[component]]
    config = model.configs.get(component)
    single_files = model.single_files.get(component, ())
    return Component(model.index[component], model.repository, f"{component}/", names, config, single_files)
