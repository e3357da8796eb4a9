"""From what a user names, FILE[:STRENGTH][:EXPERT], to pinned LoRA files. Nothing here needs torch."""

import logging
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import unquote

from safetensors import SafetensorError, safe_open

from fastvideo_core.config.file import read_config
from fastvideo_core.config.settings import each_as_text
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.file import File, download
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import absolute, is_http, is_local, join, name_of, parent, redact_url, trim_location
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.exports import LoraMetadata, newest_exports
from fastvideo_core.models.hub import HubRepository, local_digest
from fastvideo_core.models.lora.experts import EXPERTS, Expert, ExpertMark, expert_mark
from fastvideo_core.models.lora.formats import SECOND_TRANSFORMER, header_json, read_lora_config

log = logging.getLogger(__name__)

LoraSource = File | tuple[HubRepository, str]

DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
COMFYUI_FILE = "comfyui_lora.safetensors"
PEFT_FILE, _PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"

_CHOICE = re.compile(r"(?P<place>.+?)(:(?P<strength>[-+]?(\d+\.?\d*|\.\d+)))?(:(?P<expert>high|low|both))?", re.DOTALL)
_ON_THE_HUB = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w.-]+))?(/(?P<name>.+))?")
_HUB_PAGE = re.compile(r"https://huggingface\.co/([^/]+/[^/]+)/(?:blob|resolve)/([^/]+)/([^?]+).*")
_NAMED = 8
_PEFT_PREFIX = "base_model.model."
_BOUNDARY_TIMESTEPS = ("875", "900")  # between the two experts of the T2V and of the I2V model


def expert_file_name(file: str, expert: Expert) -> str:
    """Name a file of a pair."""
    return f"{expert}_noise_{file}"


def _split(given: str) -> tuple[str, str | None, Any]:
    match = None if os.path.exists(given) else _CHOICE.fullmatch(given)
    return (match["place"], match["strength"], match["expert"]) if match else (given, None, None)


def _located(given: str) -> str:
    """Make a path absolute. A name is on the Hub only if its first part is not a folder here."""
    place, *rest = _split(trim_location(given))
    place = _HUB_PAGE.sub(r"\1@\2/\3", place)
    match = _ON_THE_HUB.fullmatch(place)
    if not match or os.path.isdir(place.partition("/")[0]) or match["repository"].endswith(".safetensors"):
        place = absolute(place)
    return ":".join(filter(None, [place, *rest]))


LoraNames = Annotated[tuple[str, ...], each_as_text(_located)]


@dataclass(frozen=True)
class LoraFile:
    """One version of a LoRA's file, with its strength. It is small, so it can be sent to workers."""

    name: str  # a location, or a Hub id with its commit and the file's path
    source: LoraSource
    cache: Cache
    strength: float = 1.0
    expert: Expert | None = None  # None if it is for both
    metadata: LoraMetadata = field(default_factory=LoraMetadata)  # what fvflow wrote into it
    config: dict[str, Any] = field(default_factory=dict)  # its settings, in PEFT's names
    doubtful_expert: Expert | None = None  # one that its name may or may not mean
    is_declared_for_both: bool = False  # by the user's :both
    _warnings: set[str] = field(default_factory=set, compare=False, repr=False)

    @property
    def as_argument(self) -> str:
        """The value of --lora that gives this choice again, without any secret in its URL."""
        expert = self.expert or ("both" if self.is_declared_for_both else None)
        return ":".join(filter(None, [redact_url(self.name), f"{self.strength:g}", expert]))

    def path(self) -> Path:
        """Return the file on this machine."""
        return _fetched(self.source, self.cache)

    def digest(self) -> str:
        return local_digest(self.path(), self.cache)

    def components(self, transformers: Sequence[str]) -> Sequence[str]:
        """Name those of a model's transformers that it changes."""
        if len(transformers) == 1:
            return transformers
        if self.expert:
            return [transformers[EXPERTS.index(self.expert)]]
        if self.doubtful_expert:
            raise RequestError(
                f"The name of the LoRA {self.name} may or may not mean that it is for the {self.doubtful_expert}-noise "
                "expert. Say which it is for: add :high, :low or :both to it."
            )
        return transformers

    def warn_once(self, message: str) -> None:
        """Log a warning about the file, which is read several times."""
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)


class _Found(NamedTuple):
    """A LoRA's file, before it is opened."""

    name: str
    source: LoraSource
    peft_config: LoraSource | None  # the adapter_config.json that belongs to it
    siblings: Collection[str] = ()  # the names of the files that are known to lie around it


def open_loras(given: Sequence[str], cache: Cache) -> list[LoraFile]:
    """Find the files that `LoraNames` name, and read their headers. A folder may give a pair."""
    requests = [(_files(place, cache), strength, expert) for place, strength, expert in map(_split, given)]
    names = {_plain(name) for files, _, _ in requests for file in files for name in (file.name, *file.siblings)}

    def exists(name: str) -> bool:
        return name in names or (os.path.isabs(name) and os.path.isfile(name))

    choices = []
    for files, strength, expert in requests:
        found = [_opened(file, cache, float(strength or 1), exists) for file in files]
        if expert == "both":
            found = [replace(each, expert=None, doubtful_expert=None, is_declared_for_both=True) for each in found]
        elif expert:
            of_this_expert = [each for each in found if expert in (each.expert, each.doubtful_expert)]  # of a pair
            found = [replace(each, expert=expert) for each in of_this_expert or found]
        choices += found
    return choices


def lora_identity(lora: LoraFile) -> list[Any]:
    """Return what a run records of a LoRA that it starts from."""
    return [lora.digest()[:16], lora.strength]


def check_experts(loras: Sequence[LoraFile], transformers: Sequence[str]) -> None:
    """Refuse a pair of LoRAs on a model with one transformer, where the two would add up."""
    by_expert = {each.expert: each for each in loras if each.expert and each.strength}
    if len(transformers) == 1 and len(by_expert) == len(EXPERTS):
        raise RequestError(
            f"{by_expert['high'].name} and {by_expert['low'].name} are for two experts, and the model has only one "
            "transformer. Give one of them, or add :both to each to apply them together."
        )


def _opened(file: _Found, cache: Cache, strength: float, exists: Callable[[str], bool]) -> LoraFile:
    header, keys = _header(file.name, _fetched(file.source, cache))
    metadata = LoraMetadata.from_stored(header_json(file.name, header, "fvflow"))
    config_source = file.peft_config or _config_of_renamed(file.name, keys)
    peft_config = read_config(_fetched(config_source, cache)) if config_source else {}
    config = read_lora_config(file.name, header, peft_config)
    choice = LoraFile(file.name, file.source, cache, strength, metadata.expert, metadata, config)
    second = [key for key in keys if key.startswith(SECOND_TRANSFORMER)]
    if second:  # diffusers' keys name each tensor's expert
        return replace(choice, expert="low" if len(second) == len(keys) else None)
    mark = expert_mark(_plain(file.name), exists)
    if not mark or not mark.is_certain:
        mark = _mark_in_header(header) or mark
    if choice.expert or not mark:
        return choice
    return replace(choice, expert=mark.expert) if mark.is_certain else replace(choice, doubtful_expert=mark.expert)


def _plain(name: str) -> str:
    """Return a location without what a URL adds to the file's path: its query, and percent-encoding."""
    return unquote(redact_url(name)) if is_http(name) else name


def _mark_in_header(metadata: Mapping[str, str]) -> ExpertMark | None:
    """musubi-tuner records the timesteps that it trained on."""
    if metadata.get("ss_min_timestep") in _BOUNDARY_TIMESTEPS:
        return ExpertMark("high", is_certain=True)
    if metadata.get("ss_max_timestep") in _BOUNDARY_TIMESTEPS:
        return ExpertMark("low", is_certain=True)
    return None


def _config_of_renamed(name: str, keys: Sequence[str]) -> File | None:
    """Find PEFT's config beside a local file that PEFT wrote and that has another name now."""
    is_from_peft = os.path.isabs(name) and any(key.startswith(_PEFT_PREFIX) for key in keys)
    if not is_from_peft or stat(join(parent(name), PEFT_FILE)):
        return None
    return stat(join(parent(name), _PEFT_CONFIG))


def _files(place: str, cache: Cache) -> list[_Found]:
    if match := _ON_THE_HUB.fullmatch(place):
        hub = HubRepository.pin(match["repository"], match["revision"] or "main", cache)
        return _files_on_the_hub(place, hub, match["name"] or "")
    locations = [place]
    if not stat(place):
        children = [] if is_http(place) else Storage(place).children()
        if children and DIFFUSERS_FILE not in children and (exports := newest_exports(place)):  # a run
            return [file for export in exports for file in _files(export, cache)]
        locations = [join(place, name) for name in _chosen(place, children)]
    found = []
    for location in locations:
        source = stat(location)
        if not source:
            raise RequestError(f"The LoRA {location} cannot be read. Check that it is a file, and no broken link.")
        config = stat(join(parent(location), _PEFT_CONFIG)) if name_of(location) == PEFT_FILE else None
        found.append(_Found(location, source, config))
    return found


def _files_on_the_hub(place: str, hub: HubRepository, wanted: str) -> list[_Found]:
    names = hub.names()
    below = [name for name in names if name.startswith(f"{wanted}/".lstrip("/"))]
    siblings = [f"{hub.pinned}/{name}" for name in names]
    found = []
    for name in [wanted] if wanted in names else _chosen(place, below):
        config = name.replace(PEFT_FILE, _PEFT_CONFIG)
        has_config = name.endswith(PEFT_FILE) and config in names
        found.append(_Found(f"{hub.pinned}/{name}", (hub, name), (hub, config) if has_config else None, siblings))
    return found


def _chosen(place: str, names: Sequence[str]) -> list[str]:
    """Pick a folder's one LoRA, or its pair."""
    names = [name for name in names if name.endswith(".safetensors") and not name_of(name).startswith(".")]
    usual = [name for name in names if name.endswith((DIFFUSERS_FILE, PEFT_FILE))] or names
    if len(usual) == 1:
        return usual
    marks = [expert_mark(name, usual.__contains__) for name in usual]
    if len(usual) == 2 and {mark.expert for mark in marks if mark and mark.is_certain} == {*EXPERTS}:
        return usual
    if not names:
        raise RequestError(
            f"There is no LoRA at {place}. Give a .safetensors file, a folder with one, or owner/name/FILE on the Hub."
        )
    raise RequestError(f"{place} holds several files ({', '.join(names[:_NAMED])}). Add the name of one to it.")


def _fetched(source: LoraSource, cache: Cache) -> Path:
    if not isinstance(source, File):
        return source[0].fetch([source[1]]) / source[1]
    if is_local(source.url):
        return Path(source.url)
    return cache.get_or_create(
        f"loras/{source.fingerprint}{Path(name_of(source.url)).suffix}", partial(download, source)
    )


def _header(name: str, path: Path) -> tuple[dict[str, str], list[str]]:
    """Return the file's metadata and its keys."""
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}, file.keys()
    except SafetensorError as error:
        raise RequestError(
            f"The LoRA {name} is no safetensors file, or is cut short ({error}). Download it again; pickled .pt and "
            ".bin files are never loaded."
        ) from None
