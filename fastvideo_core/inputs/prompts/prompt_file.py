"""A file of prompts, for validation or generation. Whatever it says of a prompt takes effect or is refused."""

import logging
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files import limits
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.listing import Folder, stat
from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.rejections import Failure
from fastvideo_core.files.text import storable
from fastvideo_core.inputs.captions.destroyed import why_destroyed
from fastvideo_core.inputs.entry import Entry, InputFile, InputReader, explaining_refusals
from fastvideo_core.inputs.file_lookup import ListedClip, listed_entries
from fastvideo_core.inputs.prompts.formats import RawPrompt, read_raw_prompts
from fastvideo_core.inputs.prompts.options import PromptOptions, field_for, has_options, split_options
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.inputs.tables import columns

log = logging.getLogger(__name__)

_PATHS = ("image_path", "video_path", "last_image_path")
_COUNTS = ("height", "width", "num_frames", "num_inference_steps")
_SPREADSHEET_NUMBER = re.compile(r"\d+(\.\d\d?|(\.\d+)?[eE]\+?0?\d)?")
_NO_VALUE = ("", "none", "nan", "na", "n/a", "null", "~", "false", "[]", "{}")
_ANY_SEED = ("-1", "-1.0")  # how other tools ask for a seed of their own choosing


@dataclass(frozen=True)
class ValidationRow:
    """One prompt of a file, with what the file says of its media, its size and its sampling."""

    where: str  # the file and row, for messages
    caption: str
    image_path: Entry | None = None
    video_path: Entry | None = None
    last_image_path: Entry | None = None
    height: int | None = None
    width: int | None = None
    num_frames: int | None = None
    fps: float | None = None
    seed: int | None = None
    options: PromptOptions = field(default_factory=PromptOptions)

    @property
    def media(self) -> list[Entry]:
        return [entry for name in _PATHS if (entry := getattr(self, name))]


@explaining_refusals("The validation file")
def read_validation_file(location: str, cache: Cache, charset: str | None = None) -> list[ValidationRow]:
    """Read the rows, refusing any faulty one: a set that silently shrank would change what its score means."""
    if (file := stat(location)) is None:
        raise RequestError(f"The file of prompts {location} does not exist. Check its path.")
    document = InputFile(name_of(location), file, Folder(parent(location)))
    reader = InputReader(SourceSettings(input=[location], charset=charset), cache)
    prompts = read_raw_prompts(document, reader)
    for name, said in reader.encoding_warnings.items():
        log.warning("%s: %s", name, said)
    if not prompts:
        raise RequestError(f"{document.name} has no rows. Add at least one with a caption.")
    parsed = [(prompt.where, values) for prompt in prompts for values in _values_by_caption(prompt)]
    paths = list({values[name] for _, values in parsed for name in _PATHS if name in values})
    entries = dict(zip(paths, listed_entries(document.folder, [ListedClip(path, ()) for path in paths]), strict=True))
    return [_row(where, values, entries) for where, values in parsed]


def _values_by_caption(prompt: RawPrompt) -> list[dict[str, Any]]:
    """Return the values of our fields: once for a line, and for a row once for each of its captions."""
    where = prompt.where
    is_line = isinstance(prompt.own, str)
    own = {"caption": prompt.own} if isinstance(prompt.own, str) else prompt.own
    shared = _values(prompt.shared.items(), where)
    captions = (shared | _values(own.items(), where)).get("caption")
    if not captions:
        raise RequestError(f"{where} has no caption. Give it one in the column 'caption'.")
    found = []
    for caption in captions:
        # In a cell, only a known option shows that two dashes are not just part of the text.
        text, options = split_options(caption) if is_line or has_options(caption) else (caption, [])
        if not text:
            raise RequestError(f"{where} has options but no prompt. Put the prompt before them.")
        if len(text) > limits.MAX_CAPTION_CHARACTERS:
            raise RequestError(
                f"{where} has a caption past the limit of {limits.MAX_CAPTION_CHARACTERS:,} characters. Shorten it."
            )
        if why := why_destroyed(text):
            raise RequestError(f"{where}: {why}")
        found.append(shared | _values([*own.items(), *options], where) | {"caption": text})
    return found


def _values(given: Iterable[tuple[str, Any]], where: str) -> dict[str, Any]:
    """Parse fields and options under any of their names."""
    values = dict[str, Any]()
    given_as = dict[str, str]()
    for name, cell in given:
        is_option = name.startswith("--")
        is_empty = not is_option and str(cell).strip().lower() in _NO_VALUE
        try:
            ours = field_for(name, cell, where)
        except RequestError:
            if is_empty:
                continue
            raise
        if ours is None or (is_empty and ours not in ("caption", "negative_prompt")):
            continue
        value = _parsed(ours, cell, where, name)
        if value is None:
            continue
        if values.setdefault(ours, value) != value:
            raise RequestError(f"{where} has both {given_as[ours]} and {name}, which disagree. Keep one.")
        given_as[ours] = name
    # musubi-tuner and sd-scripts call classifier-free guidance cfg_scale. Beside that, their guidance_scale is
    # the embedded guidance of distilled models, which 1 turns off.
    if "cfg_scale" in values:
        scale = values.pop("cfg_scale")
        if values.get("guidance_scale", 1) not in (1, scale):
            raise RequestError(
                f"{where} has both {given_as['guidance_scale']} and {given_as['cfg_scale']}, but no supported model "
                f"has an embedded guidance. Remove {given_as['guidance_scale']}."
            )
        values["guidance_scale"] = scale
    return values


def _parsed(ours: str, cell: Any, where: str, name: str) -> Any:
    """Parse the value of one of our fields, which the file calls `name`. None means that it has none."""
    what = f"{where}: {name}"
    if ours == "caption":
        return columns.captions_in(cell, where) or None
    cell = columns.single(cell)
    if cell is None:
        return None
    if ours == "negative_prompt":
        return _negative_prompt(cell, what)
    if ours in _PATHS:
        if not isinstance(cell, str | int) or cell == "":
            raise RequestError(f"{what} must be the path of one file.")
        return str(cell)
    if ours == "seed":
        return _seed(cell, what)
    number = _count(cell, what) if ours in _COUNTS else _decimal(cell, what)
    try:
        limits.check_number("guidance_scale" if ours == "cfg_scale" else ours, number)
    except ValueError as error:
        raise RequestError(f"{what} is {cell}; {error}. Change it.") from None
    return number


def _negative_prompt(cell: Any, what: str) -> str | None:
    if cell != cell or cell is False or cell in ("null", "~", "false", "NaN"):
        return None
    if not isinstance(cell, str) or len(cell) > limits.MAX_CAPTION_CHARACTERS:
        raise RequestError(f"{what} must be one text of at most {limits.MAX_CAPTION_CHARACTERS:,} characters.")
    return storable(cell.strip())


def _count(cell: Any, what: str) -> int:
    """Parse 480 as spreadsheets and pandas write it: 480.0, 480,00 or 4.80E+02. What 1,024 means cannot be known."""
    text = str(cell).strip().lstrip("'+").replace(",", ".")
    if not _SPREADSHEET_NUMBER.fullmatch(text) or float(text) < 1 or not float(text).is_integer():
        raise RequestError(f"{what} is {cell!r}. It must be a positive whole number, without separators.")
    return int(float(text))


def _seed(cell: Any, what: str) -> int | None:
    """Parse the digits exactly. A seed such as 1.23E+15 has lost some to a spreadsheet."""
    text = str(cell).strip().lstrip("'+")
    if text in _ANY_SEED:
        return None
    match = re.fullmatch(r"(\d{1,20})([.,]00?)?", text)
    if not match or int(match[1]) >= 2**64:
        raise RequestError(f"{what} is {cell!r}. It must be a whole number from 0 to 2^64 - 1, with all its digits.")
    return int(match[1])


def _decimal(cell: Any, what: str) -> float:
    try:
        number = float(str(cell).strip().lstrip("'").replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise RequestError(f"{what} is {cell!r}. It must be a number that is not negative.")
    return number


def _row(where: str, values: dict[str, Any], entries: dict[str, Entry]) -> ValidationRow:
    media = {name: entries[values[name]] for name in _PATHS if name in values}
    for entry in media.values():
        if isinstance(entry.problem, Failure):
            raise WorkError(f"{where}: could not read {entry.file_name} ({entry.problem}). Check your access to it.")
        if entry.file is None:
            raise RequestError(f"{where}: {entry.file_name} does not exist. Paths are relative to the file.")
    if "image_path" in media and "video_path" in media:
        raise RequestError(f"{where} has both an image_path and a video_path. Keep one.")
    options = {each.name: values.pop(each.name, None) for each in fields(PromptOptions)}
    values |= media
    return ValidationRow(where, **values, options=PromptOptions(**options))
