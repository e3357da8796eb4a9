"""Reads a prompt file for validation or generation: lines of text, a table, or JSON, YAML or TOML with a list.

Every field in the file either takes effect or is refused.
"""

import logging
import math
import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import yaml

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files import limits
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.listing import Folder, stat
from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.rejections import Failure
from fastvideo_core.files.text import parse_json, storable
from fastvideo_core.inputs.captions.destroyed import why_destroyed
from fastvideo_core.inputs.entry import Entry, InputFile, InputReader, check_table_size, explain_read_errors, suffix_of
from fastvideo_core.inputs.file_lookup import ListedClip, find_listed_files
from fastvideo_core.inputs.prompts import options
from fastvideo_core.inputs.prompts.options import (
    FIELD_BY_NAME,
    PromptOptions,
    content_lines,
    is_descriptive,
    is_path_option,
    keyframe_of,
)
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.inputs.tables import formats
from fastvideo_core.inputs.tables.columns import by_column_key, captions_in, column_key, is_blank, unwrap_single

log = logging.getLogger(__name__)

_COUNT_FIELDS = ("height", "width", "num_frames", "num_inference_steps")
_SPREADSHEET_NUMBER = re.compile(r"\d+(\.\d\d?|(\.\d+)?[eE]\+?0?\d)?")
_NO_VALUE = ("", "none", "nan", "na", "n/a", "null", "~", "false", "[]", "{}")
_ANY_SEED = ("-1", "-1.0")  # how other tools ask for a seed of their own choosing
_TITLE_ROWS = 5  # a text file is read as a table if one of this many first lines is a header
_HEADER_NAMES = ("caption", *(name for name in FIELD_BY_NAME if len(name) > 2 and name != "caption"))
_LISTS_OF_PROMPTS = ("data", "prompts", "samples", "subset")  # the keys under which a file may list its prompts


class _RawPrompt(NamedTuple):
    """One prompt as its file gives it, before its fields are checked."""

    where: str  # the file and the line or row, for messages
    content: str | dict[str, Any]  # a line with any options, or a row's fields
    shared: dict[str, Any]  # the fields that the file gives to all of its prompts


@dataclass(frozen=True)
class ValidationRow:
    """One prompt of a file, with what the file says of its media, its size and its sampling."""

    where: str  # the file and row, for messages
    caption: str
    image_path: Entry | None = None
    video_path: Entry | None = None
    last_image_path: Entry | None = None
    control_path: Entry | None = None
    height: int | None = None
    width: int | None = None
    num_frames: int | None = None
    fps: float | None = None
    seed: int | None = None
    options: PromptOptions = field(default_factory=PromptOptions)
    keyframes: Mapping[int, Entry] = field(default_factory=dict, hash=False)  # pictures, by their frames

    @property
    def media(self) -> list[Entry]:
        entries = (self.image_path, self.video_path, self.last_image_path, self.control_path, *self.keyframes.values())
        return [entry for entry in entries if entry]


@explain_read_errors("The validation file")
def read_validation_file(location: str, cache: Cache, charset: str | None = None) -> list[ValidationRow]:
    """Read the rows. A faulty row raises an error, since scores over fewer prompts would not be comparable."""
    if (file := stat(location)) is None:
        raise RequestError(f"The file of prompts {location} does not exist. Check its path.")
    document = InputFile(name_of(location), file, Folder(parent(location)))
    reader = InputReader(SourceSettings(input=[location], charset=charset), cache)
    prompts = _read_raw_prompts(document, reader)
    for name, warning in reader.encoding_warnings.items():
        log.warning("%s: %s", name, warning)
    if not prompts:
        raise RequestError(f"{document.name} has no rows. Add at least one with a caption.")
    return _parse_prompts(prompts, document.folder, "the file")


def read_listed_prompts(
    prompts: Sequence[Any], name: str = "--validation-prompts", **shared: Any
) -> list[ValidationRow]:
    """Read the prompts that a config lists under `name`. `shared` fields apply to all."""
    return _parse_prompts(_numbered_prompts(list(prompts), shared, name), Folder(os.getcwd()), "the working directory")


def _parse_prompts(prompts: Sequence[_RawPrompt], folder: Folder, start: str) -> list[ValidationRow]:
    """Paths start at `folder`, which messages call `start`."""
    parsed = [(prompt.where, values) for prompt in prompts for values in _values_by_caption(prompt)]
    paths = list({values[name] for _, values in parsed for name in filter(is_path_option, values)})
    entries = find_listed_files(folder, [ListedClip(path, ()) for path in paths])
    entry_by_path = dict(zip(paths, entries, strict=True))
    return [_make_row(where, values, entry_by_path, start) for where, values in parsed]


def _values_by_caption(prompt: _RawPrompt) -> list[dict[str, Any]]:
    """Parse a prompt's fields, and return one set of values for each of its captions."""
    where = prompt.where
    is_line = isinstance(prompt.content, str)
    content = {"caption": prompt.content} if isinstance(prompt.content, str) else prompt.content
    shared = _parse_fields(prompt.shared.items(), where)
    captions = (shared | _parse_fields(content.items(), where)).get("caption")
    if not captions:
        raise RequestError(f"{where} has no caption. Give it one in the column 'caption'.")
    found = []
    for caption in captions:
        # A table's cell is split only if it has a known option. Otherwise its two dashes are part of the prompt.
        is_split = is_line or options.has_options(caption)
        text, line_options = options.split_options(caption) if is_split else (caption, [])
        if not text:
            raise RequestError(f"{where} has options but no prompt. Put the prompt before them.")
        if len(text) > limits.MAX_CAPTION_CHARACTERS:
            raise RequestError(
                f"{where} has a caption past the limit of {limits.MAX_CAPTION_CHARACTERS:,} characters. Shorten it."
            )
        if why := why_destroyed(text):
            raise RequestError(f"{where}: {why}")
        found.append(shared | _parse_fields([*content.items(), *line_options], where) | {"caption": text})
    return found


def _parse_fields(cells: Iterable[tuple[str, Any]], where: str) -> dict[str, Any]:
    """Parse fields and options under any of their names."""
    values = dict[str, Any]()
    original_names = dict[str, str]()
    for name, cell in cells:
        is_option = name.startswith("--")
        is_empty = not is_option and str(cell).strip().lower() in _NO_VALUE
        try:
            field_name = options.field_for(name, cell, where)
        except RequestError:
            if is_empty:
                continue
            raise
        if field_name is None or (is_empty and field_name not in ("caption", "negative_prompt")):
            continue
        value = _parse_value(field_name, cell, where, name)
        if value is None:
            continue
        if values.setdefault(field_name, value) != value:
            raise RequestError(f"{where} has both {original_names[field_name]} and {name}, which disagree. Keep one.")
        original_names[field_name] = name
    # musubi-tuner and sd-scripts call classifier-free guidance cfg_scale, so it becomes our guidance_scale. Where both
    # are given, their guidance_scale is the embedded guidance of distilled models, which a value of 1 turns off.
    if "cfg_scale" in values:
        scale = values.pop("cfg_scale")
        if values.get("guidance_scale", 1) not in (1, scale):
            embedded = original_names["guidance_scale"]
            raise RequestError(
                f"{where} has both {embedded} and {original_names['cfg_scale']}, but no supported model "
                f"has an embedded guidance. Remove {embedded}."
            )
        values["guidance_scale"] = scale
    return values


def _parse_value(field_name: str, cell: Any, where: str, name: str) -> Any:
    """Parse the value of a field, which the file calls `name`. Return None if the cell gives no value."""
    label = f"{where}: {name}"
    if field_name == "caption":
        return captions_in(cell, where) or None
    cell = unwrap_single(cell)
    if cell is None:
        return None
    if field_name == "negative_prompt":
        if cell != cell or cell is False or cell in ("null", "~", "false", "NaN"):  # only NaN != NaN
            return None
        if not isinstance(cell, str) or len(cell) > limits.MAX_CAPTION_CHARACTERS:
            raise RequestError(f"{label} must be one text of at most {limits.MAX_CAPTION_CHARACTERS:,} characters.")
        return storable(cell.strip())
    if is_path_option(field_name):
        if not isinstance(cell, str | int) or cell == "":
            raise RequestError(f"{label} must be the path of one file.")
        return str(cell)
    if field_name == "seed":
        return _parse_seed(cell, label)
    number = _parse_count(cell, label) if field_name in _COUNT_FIELDS else _parse_decimal(cell, label)
    try:
        limits.check_number("guidance_scale" if field_name == "cfg_scale" else field_name, number)
    except ValueError as error:
        raise RequestError(f"{label} is {cell}; {error}. Change it.") from None
    return number


def _parse_count(cell: Any, label: str) -> int:
    """Parse 480 as spreadsheets and pandas write it: 480.0, 480,00 or 4.80E+02. "1,024" is ambiguous, so refused."""
    text = str(cell).strip().lstrip("'+").replace(",", ".")
    if not _SPREADSHEET_NUMBER.fullmatch(text) or float(text) < 1 or not float(text).is_integer():
        raise RequestError(f"{label} is {cell!r}. It must be a positive whole number, without separators.")
    return int(float(text))


def _parse_seed(cell: Any, label: str) -> int | None:
    """Parse a seed exactly. One such as 1.23E+15 is refused, since a spreadsheet has dropped some of its digits."""
    text = str(cell).strip().lstrip("'+")
    if text in _ANY_SEED:
        return None
    match = re.fullmatch(r"(\d{1,20})([.,]00?)?", text)
    if not match or int(match[1]) >= 2**64:
        raise RequestError(f"{label} is {cell!r}. It must be a whole number from 0 to 2^64 - 1, with all its digits.")
    return int(match[1])


def _parse_decimal(cell: Any, label: str) -> float:
    try:
        number = float(str(cell).strip().lstrip("'").replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise RequestError(f"{label} is {cell!r}. It must be a number that is not negative.")
    return number


def _make_row(where: str, values: dict[str, Any], entries: dict[str, Entry], start: str) -> ValidationRow:
    media = {name: entries[values[name]] for name in filter(is_path_option, values)}
    for entry in media.values():
        if isinstance(entry.problem, Failure):
            raise WorkError(f"{where}: could not read {entry.file_name} ({entry.problem}). Check your access to it.")
        if entry.file is None:
            raise RequestError(f"{where}: {entry.file_name} does not exist. Paths are relative to {start}.")
    if "image_path" in media and "video_path" in media:
        raise RequestError(f"{where} has both an image_path and a video_path. Keep one.")
    sampling = {option.name: values.pop(option.name, None) for option in fields(PromptOptions)}
    values.update(media)
    keyframes = {frame: values.pop(name) for name in media if (frame := keyframe_of(name)) is not None}
    return ValidationRow(where, **values, keyframes=keyframes, options=PromptOptions(**sampling))


def _read_raw_prompts(document: InputFile, reader: InputReader) -> list[_RawPrompt]:
    name = document.name
    suffix = suffix_of(name)
    if suffix in formats.COLUMNAR_SUFFIXES | formats.WORKBOOK_SUFFIXES:
        return _table_prompts(document, reader)
    text = reader.text(name, document.file)
    if suffix in (".toml", ".yaml", ".yml"):
        content = _parse_toml_or_yaml(text, name)
        return _find_prompts(content, name, {}) or _numbered_prompts([content] if content else [], {}, name)
    if suffix in (".json", ".jsonl", ".ndjson"):
        content = _parse_json_or_lines(text, name)
        if prompts := _find_prompts(content, name, {}):
            return prompts
        is_one_row = suffix != ".json" and isinstance(content, dict)
        return _numbered_prompts([content], {}, name) if is_one_row else _table_prompts(document, reader)
    lines = content_lines(text)
    if suffix not in formats.TABLE_SUFFIXES and not any(_is_header(line) for _, line in lines[:_TITLE_ROWS]):
        return [_RawPrompt(f"{name}, line {number}", line, {}) for number, line in lines]
    prompts = []
    for prompt in _table_prompts(document, reader):
        assert isinstance(prompt.content, dict)
        # In a spreadsheet a blank cell means nothing, whereas in JSON "" may be an empty negative prompt.
        cells = {column: cell for column, cell in prompt.content.items() if not is_blank(cell)}
        is_comment = len(cells) == 1 and next(iter(cells.values())).startswith("# ")
        if not is_comment:
            prompts.append(prompt._replace(content=cells))
    return prompts


def _is_header(line: str) -> bool:
    """Recognise a header: it names a caption column, and has tabs or else consists mostly of known field names."""
    names = [column_key(cell) for cell in re.split("[,;|\t]", line)]
    has_caption = any(FIELD_BY_NAME.get(name) == "caption" for name in names)
    known = sum(name in FIELD_BY_NAME or is_descriptive(name) or is_path_option(name) for name in names)
    return has_caption and ("\t" in line or 2 * known > len(names))


def _table_prompts(document: InputFile, reader: InputReader) -> list[_RawPrompt]:
    try:
        rows = formats.read_table(document, reader, _HEADER_NAMES, lambda name, _: not is_descriptive(name))
    except formats.NoHeaderError:
        raise RequestError(
            f"{document.name} has no header. Begin it with the line 'caption', and any of image_path, video_path; "
            "or save one prompt on each line, as a .txt."
        ) from None
    return _numbered_prompts(rows, {}, document.name)


def _parse_toml_or_yaml(text: str, name: str) -> Any:
    try:
        # The base loader leaves every value as text, so a prompt such as `no` or `16:9` stays as it was typed.
        content = tomllib.loads(text) if suffix_of(name) == ".toml" else yaml.load(text, yaml.BaseLoader)
        limits.check_extent(content)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise RequestError(f"Cannot read {name}: {' '.join(str(error).split())}. Fix it there.") from None
    return content


def _parse_json_or_lines(text: str, name: str) -> Any:
    lines = content_lines(text)
    try:
        values = [parse_json(line.rstrip(","), name) for _, line in lines[:1]]
    except RequestError:  # the first line is only the beginning of a value
        return parse_json(text, name)
    values += [parse_json(line.rstrip(","), name, number) for number, line in lines[1:]]
    return values[0] if len(values) == 1 and not isinstance(values[0], str) else values


def _find_prompts(content: Any, name: str, shared: dict[str, Any]) -> list[_RawPrompt]:
    """Find the list of prompts, at the top or under keys. The fields beside the list apply to all of its prompts."""
    if isinstance(content, list):
        return _numbered_prompts(content, shared, name)
    if not isinstance(content, dict) or "columns" in content:  # pandas' orient="split", which is read as a table
        return []
    fields = by_column_key(content)
    keys = [key for key in fields if key in _LISTS_OF_PROMPTS]
    keys += [key for key, value in fields.items() if _holds_prompts(key, value)]
    if not keys:
        return []
    inner = fields.pop(keys[0])
    return _find_prompts(inner, name, shared | fields)


def _holds_prompts(key: str, value: Any) -> bool:
    if isinstance(value, dict):
        return any(isinstance(value.get(name), list) for name in _LISTS_OF_PROMPTS)
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and not is_descriptive(key)


def _numbered_prompts(rows: list[Any], shared: dict[str, Any], name: str) -> list[_RawPrompt]:
    check_table_size(name, rows=len(rows))
    prompts = []
    for number, row in enumerate(rows, 1):
        where = f"{name}, row {number}"
        if not isinstance(row, str | dict):
            raise RequestError(f"{where} is neither a prompt nor an object with a caption. Make it one of those.")
        prompts.append(_RawPrompt(where, row if isinstance(row, str) else by_column_key(row), shared))
    return prompts
