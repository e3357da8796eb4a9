"""Opens one component from single files, or finds its files near the transformer."""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from fastvideo_core.config.settings import flag
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import is_local
from fastvideo_core.keys import key_of
from fastvideo_core.models.location import REPLACEABLE
from fastvideo_core.models.single_files import layout
from fastvideo_core.models.single_files.formats import Config, NumberFormatError, SingleFileFormats, Tensors
from fastvideo_core.models.single_files.repository import Component, DerivedFiles

log = logging.getLogger(__name__)

_PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


def local_weight_file(location: str) -> Path:
    """Refuse a location that cannot be a single file of weights."""
    if not is_local(location):
        raise RequestError(f"{location} is a single file, which must be on this machine. Download it first.")
    path = Path(location)
    if not path.is_file():
        raise RequestError(f"There is no file {location}. Check the path.")
    if path.suffix.lower() in _PICKLE_SUFFIXES:
        raise RequestError(f"{location} is pickled, and could run code when loaded. Use its .safetensors version.")
    return path


def open_files(formats: SingleFileFormats, component: str, paths: Sequence[Path], cache: Cache) -> Component | None:
    """Open a component from single files. None if they do not hold it."""
    tensors = formats.tensors(component, paths)
    if tensors is None:
        return None
    tensors.check_readable()
    stored_as = formats.format_of(component)
    config = _config(formats, component, tensors)
    used = tuple(path for path in paths if any(tensor.path == path for tensor in tensors.values()))
    files = DerivedFiles(cache, {"config.json": config}, used)
    library, usual_class = stored_as.entry
    class_name = config.get("_class_name") or config.get("architectures", [usual_class])[0]
    return Component((library, class_name), files, "", files.names(), config, used)


def _config(formats: SingleFileFormats, component: str, tensors: Tensors) -> Config:
    stored_as = formats.format_of(component)
    try:
        return stored_as.config(tensors)
    except RequestError:
        raise
    except (IndexError, ValueError, ZeroDivisionError):
        raise tensors.refusal(f"its tensors lack the shapes of a {stored_as.description}", "Use another.") from None


def find_near(
    formats: SingleFileFormats, component: str, transformer: Path, fits: Callable[[Config], bool], cache: Cache
) -> Component | None:
    """Open the best file near the transformer that holds a fitting component. None if there is no such file.

    Best is a usual name, and then the most precise. The choice is kept, so that a later download changes no dataset.
    """
    candidates = _candidates(formats, component, transformer, fits, cache)
    if not candidates:
        return None
    if variant := formats.format_of(component).variant:
        is_variant = variant in transformer.name.lower()
        agreeing = [name for name in candidates if (variant in Path(name).name.lower()) == is_variant]
        candidates = {name: candidates[name] for name in agreeing or candidates}

    key = f"found:{key_of(str(layout.models_folder(transformer) or transformer.parent), component)}"
    earlier = cache.get(key) or []  # for all the models in this folder
    chosen = next((name for name in earlier if name in candidates), None)
    if not chosen:
        chosen = max(candidates, key=lambda name: Path(name).stat().st_size)
        cache.remember({key: [*earlier, chosen]})
    announce(f"The {component} is {chosen}.")
    return candidates[chosen]


def _candidates(
    formats: SingleFileFormats, component: str, transformer: Path, fits: Callable[[Config], bool], cache: Cache
) -> dict[str, Component]:
    """Open the fitting files with a usual name, by their paths, or else the only fitting file with another name."""
    stored_as = formats.format_of(component)
    usual: dict[str, Component] = {}
    others: dict[str, Component] = {}
    problems = []
    for path in layout.files_near(transformer, component):
        if stored_as.lookalike and re.search(stored_as.lookalike, path.name, re.IGNORECASE):
            continue
        has_usual_name = re.search(stored_as.usual_name, path.name, re.IGNORECASE)
        try:
            found = open_files(formats, component, [transformer, path] if stored_as.is_split else [path], cache)
        except RequestError as error:
            if has_usual_name:
                problems.append(error)
            continue
        if found and fits(found.config or {}):
            (usual if has_usual_name else others)[str(found.single_files[-1])] = found
    if usual:
        return usual

    remedy = f"Give the one to use as {flag(f'{component}_path')}."
    if component not in REPLACEABLE:
        remedy = "Leave only the one to use in that folder."
    for problem in problems:
        if not isinstance(problem, NumberFormatError):
            raise RequestError(f"{problem} {remedy}")
        announce(str(problem), logging.WARNING)  # it counts as missing
    if len(others) > 1:
        raise RequestError(f"{' and '.join(others)} could each be the {component} of {transformer}. {remedy}")
    return others


def contents_of(path: Path, all_formats: Sequence[SingleFileFormats]) -> str:
    """Say what a file holds, to a user who gave it as something else."""
    tensors = Tensors.of(path)
    if any(re.search(r"lora[._]|lokr_|hada_", name) for name in tensors):
        return "a LoRA, which --lora and --init-lora take"
    for formats in all_formats:
        for component, stored_as in formats.formats.items():
            with suppress(RequestError):
                if component in REPLACEABLE and stored_as.select(tensors) is not None:
                    return f"a {stored_as.description}"
    return f"an unknown model, with tensors such as {min(tensors)}" if tensors else "no tensors"


@cache  # so that each process says it once, however often it opens the model
def announce(message: str, level: int = logging.INFO) -> None:
    log.log(level, message)
