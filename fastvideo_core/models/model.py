"""A pinned Wan model: its configs and geometry, without its weights."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastvideo_core.config.file import read_config
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.keys import key_of
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.repositories import Repository, open_repository
from fastvideo_core.records.version import check_format_version

INDEX = "model_index.json"
EXPORT_NOTE = "fvflow.json"
ENCODER_COMPONENTS = {
    "text": ["tokenizer", "text_encoder"],
    "vae": ["vae"],
    "clip": ["image_processor", "image_encoder"],
}

_CLASSES = {"vae": "AutoencoderKLWan", "text_encoder": "UMT5EncoderModel", "transformer": "WanTransformer3DModel"}
_WEIGHTED = (*_CLASSES, "image_encoder", "transformer_2")
_USED_SUFFIXES = (".json", ".safetensors", ".model")
_NUMBERED = re.compile(r"([^.]+)-\d{5}-of-(\d{5})\.safetensors")
_SUITED = "Use a Wan T2V, I2V or TI2V model."


@dataclass(frozen=True)
class Model:
    repository: Repository
    index: dict[str, Any]
    files: dict[str, list[str]]  # by component
    configs: dict[str, dict[str, Any]]  # of the components that have weights
    geometry: Geometry
    note: dict[str, Any]  # how it was trained, if it is an export

    @property
    def name(self) -> str:
        return self.repository.pinned

    @property
    def transformers(self) -> list[str]:
        """One component, or the high-noise and the low-noise expert."""
        return [name for name in ("transformer", "transformer_2") if name in self.files]

    @property
    def has_weights(self) -> bool:
        """Not if only its configs were downloaded."""
        return any(name.endswith(".safetensors") for names in self.files.values() for name in names)

    def fetch(self, components: Iterable[str]) -> Path:
        """The model's folder on this machine, with at least these components in it."""
        return self.repository.fetch([INDEX, *(name for each in components for name in self._names(each))])

    def check_complete(self) -> None:
        """From the list of files alone."""
        for component in self.files:
            self._names(component)

    def identity(self, *components: str) -> str:
        """A key of the components' weights and configs, whatever their location or the version that saved them."""
        parts = []
        for component in components:
            names = [name for name in self._names(component) if not name.endswith(("/config.json", ".index.json"))]
            config = self.configs.get(component, {})
            settings = {key: value for key, value in config.items() if key[0] != "_" and not key.endswith("_version")}
            parts.append([settings, self.repository.digests(names)])
        return key_of(parts)

    def _names(self, component: str) -> list[str]:
        names = self.files.get(component, [])
        if not names or (component in _WEIGHTED and not any(name.endswith(".safetensors") for name in names)):
            raise RequestError(
                f"The model {self.name} has no files for its {component}, or no safetensors among them. "
                "Finish downloading it; pickled .bin weights are never loaded."
            )
        if missing := sorted({each for name in names for each in _companions(name)}.difference(names)):
            raise RequestError(f"The model {self.name} lacks {missing[0]}. Finish downloading it.")
        return names


def _companions(name: str) -> list[str]:
    """If the file is one of several that share a component's weights: all of them, and their index."""
    if not (match := _NUMBERED.fullmatch(name)):
        return []
    stem, count = match.groups()
    numbered = (f"{stem}-{number + 1:05d}-of-{count}.safetensors" for number in range(int(count)))
    return [*numbered, f"{stem}.safetensors.index.json"]


def _config(path: Path) -> dict[str, Any]:
    try:
        return read_config(path)
    except RequestError as error:
        raise RequestError(f"A config of the model is missing or damaged. Download it again. {error}") from None


def open_model(model_path: str, cache: Cache) -> Model:
    repository = open_repository(model_path, cache)
    names = repository.names()
    if INDEX not in names and EXPORT_NOTE in names and "pytorch_lora_weights.safetensors" in names:
        raise RequestError(
            f"{model_path} holds only a LoRA. For the merged model, repeat its `fvflow train` command without "
            "--export-adapter-only."
        )
    if INDEX not in names:
        raise RequestError(
            f"The model {model_path} has no {INDEX}, so it is not in diffusers format. For Wan, use the repository "
            "whose name ends in -Diffusers; for a training run, its export folder."
        )
    config_names = {each: f"{each}/config.json" for each in _WEIGHTED if f"{each}/config.json" in names}
    folder = repository.fetch([INDEX, *config_names.values(), *{EXPORT_NOTE}.intersection(names)])
    try:
        index = _config(folder / INDEX)
        components = [name for name, value in index.items() if isinstance(value, list) and value and value[-1]]
        for component, expected in _CLASSES.items():
            if (found := index[component][-1] if component in components else None) != expected:
                raise RequestError(f"Cannot use {model_path}: its {component} is {found}, not {expected}. {_SUITED}")
        configs = {each: _config(folder / name) for each, name in config_names.items() if each in components}
        if configs["transformer"].get("pos_embed_seq_len"):
            raise RequestError(f"{model_path} cannot be trained or run: it takes a first and a last frame. {_SUITED}")
        geometry = Geometry.from_configs(configs)
        note = _config(folder / EXPORT_NOTE) if EXPORT_NOTE in names else {}
    except KeyError as error:
        raise RequestError(f"A config of {model_path} is missing or damaged ({error!r}). Download it again.") from None
    check_format_version(note, model_path)
    used = [name for name in names if name.endswith(_USED_SUFFIXES)]
    files = {component: [name for name in used if name.startswith(f"{component}/")] for component in components}
    return Model(repository, index, files, configs, geometry, note)
