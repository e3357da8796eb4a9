"""From what a user names, FILE[:STRENGTH], to pinned LoRA files. Nothing here needs torch."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from safetensors import SafetensorError, safe_open

from fastvideo_core.config.file import read_config
from fastvideo_core.config.settings import each_as_text
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.file import File, stat
from fastvideo_core.files.locations import absolute, is_http, is_local, join, name_of, parent, trimmed
from fastvideo_core.files.storage import Storage
from fastvideo_core.files.streams import download
from fastvideo_core.models.digests import local_digest
from fastvideo_core.models.hub import HubRepository

Expert = Literal["high", "low"]

EXPERTS: tuple[Expert, ...] = ("high", "low")
DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
COMFYUI_FILE = "comfyui_lora.safetensors"
PEFT_FILE, _PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"

_CHOICE = re.compile(r"(?P<place>.+?)(:(?P<strength>[-+]?(\d+\.?\d*|\.\d+)))?(:(?P<expert>high|low))?", re.DOTALL)
_ON_THE_HUB = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w.-]+))?(/(?P<name>.+))?")
_HUB_PAGE = re.compile(r"https://huggingface\.co/([^/]+/[^/]+)/(?:blob|resolve)/([^/]+)/([^?]+).*")
_NAMED = 8


def of_expert(file: str, expert: Expert) -> str:
    """Name a file of a pair."""
    return f"{expert}_noise_{file}"


def _split(given: str) -> tuple[str, str | None, Any]:
    match = None if os.path.exists(given) else _CHOICE.fullmatch(given)
    return (match["place"], match["strength"], match["expert"]) if match else (given, None, None)


def _located(given: str) -> str:
    """Make a path absolute. A name is on the Hub only if its first part is not a folder here."""
    place, *rest = _split(trimmed(given))
    place = _HUB_PAGE.sub(r"\1@\2/\3", place)
    match = _ON_THE_HUB.fullmatch(place)
    if not match or os.path.isdir(place.partition("/")[0]) or match["repository"].endswith(".safetensors"):
        place = absolute(place)
    return ":".join(filter(None, [place, *rest]))


LoraNames = Annotated[tuple[str, ...], each_as_text(_located)]


@dataclass(frozen=True)
class LoraChoice:
    """One version of a LoRA's file, with its strength. It is small, so it can be sent to workers."""

    name: str  # a location, or a Hub id with its commit and the file's path
    source: File | tuple[HubRepository, str]
    cache: Cache
    strength: float = 1.0
    expert: Expert | None = None  # None where nothing tells
    note: dict[str, Any] = field(default_factory=dict)  # what fvflow wrote into it
    config: dict[str, Any] = field(default_factory=dict)  # peft's

    def path(self) -> Path:
        """Return the file on this machine."""
        return _fetched(self.source, self.cache)

    def digest(self) -> str:
        return local_digest(self.path(), self.cache)

    def components(self, transformers: Sequence[str]) -> Sequence[str]:
        """Name those of a model's transformers that it changes."""
        return [transformers[EXPERTS.index(self.expert)]] if self.expert and len(transformers) > 1 else transformers


def open_loras(given: Sequence[str], cache: Cache) -> list[LoraChoice]:
    """Find the files that `LoraNames` name, and read their headers. A folder may give a pair."""
    found = []
    for place, strength, expert in map(_split, given):
        for name, source, config in _files(place, cache):
            metadata = _metadata(name, _fetched(source, cache))
            note = json.loads(metadata.get("fvflow", "{}"))
            settings = read_config(_fetched(config, cache)) if config else _diffusers_config(metadata)
            own = expert or note.get("expert") or _expert_in(name_of(name)) or _expert_in(name_of(parent(name)))
            found.append(LoraChoice(name, source, cache, float(strength or 1), own, note, settings))
    return found


def _files(place: str, cache: Cache) -> list[tuple[str, Any, Any]]:
    """Return each file's name and source, and the source of the config that peft keeps beside it."""
    if match := _ON_THE_HUB.fullmatch(place):
        hub = HubRepository.pin(match["repository"], match["revision"] or "main", cache)
        names, wanted = hub.names(), match["name"] or ""
        below = [name for name in names if name.startswith(f"{wanted}/".lstrip("/"))]
        chosen = [wanted] if wanted in names else _chosen(place, below)
        configs = [name.replace(PEFT_FILE, _PEFT_CONFIG) if name.endswith(PEFT_FILE) else "" for name in chosen]
        return [
            (f"{hub.pinned}/{name}", (hub, name), config in names and (hub, config))
            for name, config in zip(chosen, configs, strict=True)
        ]
    locations = [place]
    if not stat(place):
        children = [] if is_http(place) else Storage(place).children()
        if "export" in children and DIFFUSERS_FILE not in children:  # a run
            return _files(join(place, "export"), cache)
        locations = [join(place, name) for name in _chosen(place, children)]
    return [
        (each, stat(each), name_of(each) == PEFT_FILE and stat(join(parent(each), _PEFT_CONFIG))) for each in locations
    ]


def _chosen(place: str, names: Sequence[str]) -> list[str]:
    names = [name for name in names if name.endswith(".safetensors") and not name_of(name).startswith(".")]
    usual = [name for name in names if name.endswith((DIFFUSERS_FILE, PEFT_FILE))] or names
    if len(usual) == 1 or (len(usual) == 2 and {_expert_in(name) for name in usual} == {*EXPERTS}):
        return usual
    if not names:
        raise RequestError(
            f"There is no LoRA at {place}. Give a .safetensors file, a folder with one, or owner/name/FILE on the Hub."
        )
    raise RequestError(f"{place} holds several files ({', '.join(names[:_NAMED])}). Add the name of one to it.")


def _expert_in(name: str) -> Expert | None:
    """Read high or low from a name such as wan22_HighNoise_v2, but not from slow or highway."""
    words = re.sub("noise", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    found = [expert for expert in EXPERTS if re.search(rf"(?<![a-z]){expert}(?![a-z])", words)]
    return found[0] if len(found) == 1 else None


def _fetched(source: File | tuple[HubRepository, str], cache: Cache) -> Path:
    if not isinstance(source, File):
        return source[0].fetch([source[1]]) / source[1]
    if is_local(source.url):
        return Path(source.url)
    return cache.once(f"loras/{source.fingerprint}{Path(name_of(source.url)).suffix}", partial(download, source))


def _metadata(name: str, path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise RequestError(
            f"The LoRA {name} is no safetensors file, or is cut short ({error}). Download it again; pickled .pt and "
            ".bin files are never loaded."
        ) from None


def _diffusers_config(metadata: dict[str, str]) -> dict[str, Any]:
    stored = json.loads(metadata.get("lora_adapter_metadata", "{}"))
    return {key.removeprefix("transformer."): value for key, value in stored.items()}
