"""Resolves the values of --lora, FILE[:STRENGTH][:EXPERT], to files, and reads their headers. It needs no torch."""

import logging
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import quote, unquote

from safetensors import SafetensorError, safe_open

from fastvideo_core.config.file import read_config
from fastvideo_core.config.settings import each_as_text
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.file import File, download
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import absolute, is_http, is_local, join, name_of, parent, redact_url, trim_location
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.control import ControlFormat
from fastvideo_core.models.exports import LoraMetadata, newest_exports
from fastvideo_core.models.hub import HubRepository, local_digest
from fastvideo_core.models.lora.experts import EXPERTS, Expert, ExpertMark, expert_mark
from fastvideo_core.models.lora.formats import SECOND_TRANSFORMER, header_json, read_lora_config
from fastvideo_core.models.vsa import GATE

log = logging.getLogger(__name__)

LoraSource = File | tuple[HubRepository, str]  # a file, or a Hub repository and the file's name in it

DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
COMFYUI_FILE = "comfyui_lora.safetensors"
PEFT_FILE = "adapter_model.safetensors"
_PEFT_CONFIG = "adapter_config.json"

_ARGUMENT = re.compile(
    r"(?P<place>.+?)(:(?P<strength>[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?))?(:(?P<expert>high|low|both))?", re.DOTALL
)
_HUB_FILE = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w.-]+))?(/(?P<name>.+))?")
_HUB_PAGE = re.compile(r"https://huggingface\.co/([^/]+/[^/]+)/(?:blob|resolve)/([^/]+)/([^?]+).*")
_MAX_LISTED_FILES = 8  # in an error message
_BOUNDARY_TIMESTEPS = ("875", "900")  # where Wan2.2's T2V and I2V models, respectively, switch experts


def expert_file_name(file: str, expert: Expert) -> str:
    """Name one expert's LoRA file in the export of two experts."""
    return f"{expert}_noise_{file}"


def hub_download_url(name: str) -> str | None:
    """Return the address of the file that a `LoraFile.name` stands for, if it is on the Hub."""
    match = _HUB_FILE.fullmatch(name)
    if not (match and match["revision"] and match["name"]):
        return None
    return f"https://huggingface.co/{match['repository']}/resolve/{match['revision']}/{quote(match['name'])}"


def _split_argument(argument: str) -> tuple[str, str | None, Any]:
    """Split a value of --lora into its location, strength and expert."""
    match = None if os.path.exists(argument) else _ARGUMENT.fullmatch(argument)
    return (match["place"], match["strength"], match["expert"]) if match else (argument, None, None)


def _absolute_argument(argument: str) -> str:
    """Make the path in a value of --lora absolute. It is a Hub id only if its first part is not a local folder."""
    place, *rest = _split_argument(trim_location(argument))
    place = _HUB_PAGE.sub(r"\1@\2/\3", place)
    match = _HUB_FILE.fullmatch(place)
    if not match or os.path.isdir(place.partition("/")[0]) or match["repository"].endswith(".safetensors"):
        place = absolute(place)
    return ":".join(filter(None, [place, *rest]))


LoraNames = Annotated[tuple[str, ...], each_as_text(_absolute_argument)]


@dataclass(frozen=True)
class LoraFile:
    """One version of a LoRA's file, with its strength. It is small, so it can be sent to workers."""

    name: str  # a location, or a Hub id with its commit and the file's path
    source: LoraSource
    cache: Cache
    strength: float = 1.0
    expert: Expert | None = None  # None if it is for both
    metadata: LoraMetadata = field(default_factory=LoraMetadata)  # what fvflow reads from the header
    config: dict[str, Any] = field(default_factory=dict)  # the LoRA's settings, in PEFT's names
    doubtful_expert: Expert | None = None  # an expert that the file's name may or may not mean
    is_declared_for_both: bool = False  # by the user's :both
    has_gates: bool = False  # whether it was trained with VSA
    _warnings: set[str] = field(default_factory=set, compare=False, repr=False)

    @property
    def as_argument(self) -> str:
        """The value of --lora that gives this choice again, without any secret in its URL."""
        expert = self.expert or ("both" if self.is_declared_for_both else None)
        return ":".join(filter(None, [redact_url(self.name), f"{self.strength:.15g}", expert]))

    def path(self) -> Path:
        """Return the file on this machine."""
        return _fetch(self.source, self.cache)

    def digest(self) -> str:
        return local_digest(self.path(), self.cache)

    def components(self, transformers: Sequence[str]) -> Sequence[str]:
        """Select the transformers that this LoRA changes."""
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
        """Log a warning only once, although the file is read several times."""
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)


class _UnopenedLora(NamedTuple):
    name: str
    source: LoraSource
    peft_config: LoraSource | None  # the adapter_config.json that belongs to the file
    siblings: Collection[str] = ()  # the other files of its Hub repository


def open_loras(arguments: Sequence[str], cache: Cache) -> list[LoraFile]:
    """Find the files that values of --lora name, and read their headers. A folder may hold one for each expert."""
    requests = [
        (_find_files(place, cache), strength, expert) for place, strength, expert in map(_split_argument, arguments)
    ]
    all_files = [file for files, _, _ in requests for file in files]
    names = {_decoded_path(name) for file in all_files for name in (file.name, *file.siblings)}

    def exists(name: str) -> bool:
        return name in names or (os.path.isabs(name) and os.path.isfile(name))

    loras = []
    for files, strength, expert in requests:
        opened = [_open_lora(file, cache, float(strength or 1), exists) for file in files]
        if expert == "both":
            opened = [replace(lora, expert=None, doubtful_expert=None, is_declared_for_both=True) for lora in opened]
        elif expert:
            # Of a folder with a file for each expert, only that expert's file is used.
            matching = [lora for lora in opened if expert in (lora.expert, lora.doubtful_expert)]
            opened = [replace(lora, expert=expert) for lora in matching or opened]
        loras += opened
    return loras


def lora_identity(lora: LoraFile) -> list[Any]:
    """Return [short digest, strength], which a run stores to identify a LoRA that it starts from."""
    return [lora.digest()[:16], lora.strength]


def check_experts(loras: Sequence[LoraFile], transformers: Sequence[str]) -> None:
    """Refuse a high-noise and a low-noise LoRA on a model with one transformer, where the two would add up."""
    by_expert = {lora.expert: lora for lora in loras if lora.expert and lora.strength}
    if len(transformers) == 1 and len(by_expert) == len(EXPERTS):
        raise RequestError(
            f"{by_expert['high'].name} and {by_expert['low'].name} are for two experts, and the model has only one "
            "transformer. Give one of them, or add :both to each to apply them together."
        )


def _open_lora(file: _UnopenedLora, cache: Cache, strength: float, exists: Callable[[str], bool]) -> LoraFile:
    """Read a file's header, and work out which expert it is for."""
    path = _fetch(file.source, cache)
    try:
        with safe_open(path, "numpy") as opened:
            header = opened.metadata() or {}
            keys = opened.keys()
    except SafetensorError as error:
        raise RequestError(
            f"The LoRA {file.name} is no safetensors file, or is cut short ({error}). Download it again; pickled .pt "
            "and .bin files are never loaded."
        ) from None
    metadata = LoraMetadata.from_stored(header_json(file.name, header, "fvflow"))
    if not metadata.control and (control := ControlFormat.in_header(file.name, header)):
        metadata = metadata.replace(control=control)
    config_source = file.peft_config or _config_of_renamed(file.name, keys)
    peft_config = read_config(_fetch(config_source, cache)) if config_source else {}
    config = read_lora_config(file.name, header, peft_config)
    lora = LoraFile(file.name, file.source, cache, strength, expert=metadata.expert, metadata=metadata, config=config)
    lora = replace(lora, has_gates=any(GATE in key for key in keys))
    second_expert_keys = [key for key in keys if key.startswith(SECOND_TRANSFORMER)]
    if second_expert_keys:  # diffusers' keys name each tensor's expert
        return replace(lora, expert="low" if len(second_expert_keys) == len(keys) else None)
    mark = expert_mark(_decoded_path(file.name), exists)
    if not mark or not mark.is_certain:
        mark = _mark_in_header(header) or mark
    if lora.expert or not mark:
        return lora
    return replace(lora, expert=mark.expert) if mark.is_certain else replace(lora, doubtful_expert=mark.expert)


def _decoded_path(name: str) -> str:
    """Return a location without what a URL adds to the file's path: its query, and percent-encoding."""
    return unquote(redact_url(name)) if is_http(name) else name


def _mark_in_header(metadata: Mapping[str, str]) -> ExpertMark | None:
    """Infer the expert from the range of training timesteps, which musubi-tuner records."""
    if metadata.get("ss_min_timestep") in _BOUNDARY_TIMESTEPS:
        return ExpertMark("high", is_certain=True)
    if metadata.get("ss_max_timestep") in _BOUNDARY_TIMESTEPS:
        return ExpertMark("low", is_certain=True)
    return None


def _config_of_renamed(name: str, keys: Sequence[str]) -> File | None:
    """Find PEFT's config beside a local file that PEFT wrote and that has another name now."""
    is_from_peft = os.path.isabs(name) and any(key.startswith("base_model.model.") for key in keys)
    if not is_from_peft or stat(join(parent(name), PEFT_FILE)):
        return None
    return stat(join(parent(name), _PEFT_CONFIG))


def _find_files(place: str, cache: Cache) -> list[_UnopenedLora]:
    """Find the LoRA files at a location: a file, a folder, a run or a Hub id."""
    if match := _HUB_FILE.fullmatch(place):
        hub = HubRepository.pin(match["repository"], match["revision"] or "main", cache)
        return _find_hub_files(place, hub, match["name"] or "")
    locations = [place]
    if not stat(place):
        children = [] if is_http(place) else Storage(place).children()
        exports = newest_exports(place) if children and DIFFUSERS_FILE not in children else []
        if exports:  # the folder is a run
            return [file for export in exports for file in _find_files(export, cache)]
        locations = [join(place, name) for name in _pick_lora_files(place, children)]
    found = []
    for location in locations:
        source = stat(location)
        if not source:
            raise RequestError(f"The LoRA {location} cannot be read. Check that it is a file, and no broken link.")
        config = stat(join(parent(location), _PEFT_CONFIG)) if name_of(location) == PEFT_FILE else None
        found.append(_UnopenedLora(location, source, config))
    return found


def _find_hub_files(place: str, hub: HubRepository, wanted: str) -> list[_UnopenedLora]:
    names = hub.names()
    folder_files = [name for name in names if name.startswith(f"{wanted}/".lstrip("/"))]
    siblings = [f"{hub.pinned}/{name}" for name in names]
    found = []
    for name in [wanted] if wanted in names else _pick_lora_files(place, folder_files):
        config = name.replace(PEFT_FILE, _PEFT_CONFIG)
        config_source = (hub, config) if name.endswith(PEFT_FILE) and config in names else None
        found.append(_UnopenedLora(f"{hub.pinned}/{name}", (hub, name), config_source, siblings))
    return found


def _pick_lora_files(place: str, names: Sequence[str]) -> list[str]:
    """Pick a folder's only LoRA, or its one LoRA for each expert."""
    names = [name for name in names if name.endswith(".safetensors") and not name_of(name).startswith(".")]
    candidates = [name for name in names if name.endswith((DIFFUSERS_FILE, PEFT_FILE))] or names
    if len(candidates) == 1:
        return candidates
    marks = [expert_mark(name, candidates.__contains__) for name in candidates]
    if len(candidates) == 2 and {mark.expert for mark in marks if mark and mark.is_certain} == {*EXPERTS}:
        return candidates
    if not names:
        raise RequestError(
            f"There is no LoRA at {place}. Give a .safetensors file, a folder with one, or owner/name/FILE on the Hub."
        )
    listed = ", ".join(names[:_MAX_LISTED_FILES])
    raise RequestError(f"{place} holds several files ({listed}). Add the name of one to it.")


def _fetch(source: LoraSource, cache: Cache) -> Path:
    if not isinstance(source, File):
        hub, name = source
        return hub.fetch([name]) / name
    if is_local(source.url):
        return Path(source.url)
    suffix = Path(name_of(source.url)).suffix
    return cache.get_or_create(f"loras/{source.fingerprint}{suffix}", partial(download, source))
