"""The formats of a file of prompts: lines of text, tables, and JSON, YAML or TOML that lists them."""

import re
import tomllib
from typing import Any, NamedTuple

import yaml

from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.text import parse_json
from fastvideo_core.inputs.entry import InputFile, InputReader, check_table_size, suffix_of
from fastvideo_core.inputs.prompts.options import FIELD_BY_NAME, is_descriptive, prompt_lines
from fastvideo_core.inputs.tables.columns import column_key, is_blank
from fastvideo_core.inputs.tables.formats import (
    COLUMNAR_SUFFIXES,
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    NoHeaderError,
    read_table,
)

_TITLE_ROWS = 5
_HEADER_NAMES = ("caption", *(name for name in FIELD_BY_NAME if len(name) > 2 and name != "caption"))
_LISTS_OF_PROMPTS = ("data", "prompts", "samples", "subset")


class RawPrompt(NamedTuple):
    """One prompt as its file has it."""

    where: str  # the file and the line or row, for messages
    own: str | dict[str, Any]  # a line with any options, or a row's fields
    shared: dict[str, Any]  # the fields that the file gives to all of its prompts


def read_raw_prompts(document: InputFile, reader: InputReader) -> list[RawPrompt]:
    name = document.name
    suffix = suffix_of(name)
    if suffix in COLUMNAR_SUFFIXES | WORKBOOK_SUFFIXES:
        return _table(document, reader)
    text = reader.text(name, document.file)
    if suffix in (".toml", ".yaml", ".yml"):
        content = _parse_toml_or_yaml(text, name)
        return _find_prompts(content, name) or _numbered([content] if content else [], {}, name)
    if suffix in (".json", ".jsonl", ".ndjson"):
        content = _parse_json_or_lines(text, name)
        if prompts := _find_prompts(content, name):
            return prompts
        is_one_row = suffix != ".json" and isinstance(content, dict)
        return _numbered([content], {}, name) if is_one_row else _table(document, reader)
    lines = prompt_lines(text)
    if suffix in TABLE_SUFFIXES or any(_is_header(line) for _, line in lines[:_TITLE_ROWS]):
        return [each for each in map(_without_blank_cells, _table(document, reader)) if not _is_comment(each)]
    return [RawPrompt(f"{name}, line {number}", line, {}) for number, line in lines]


def _is_header(line: str) -> bool:
    names = [column_key(cell) for cell in re.split("[,;|\t]", line)]
    has_caption = any(FIELD_BY_NAME.get(name) == "caption" for name in names)
    known = sum(name in FIELD_BY_NAME or is_descriptive(name) for name in names)
    return has_caption and ("\t" in line or 2 * known > len(names))


def _table(document: InputFile, reader: InputReader) -> list[RawPrompt]:
    try:
        rows = read_table(document, reader, _HEADER_NAMES, lambda name, _: not is_descriptive(name))
    except NoHeaderError:
        raise RequestError(
            f"{document.name} has no header. Begin it with the line 'caption', and any of image_path, video_path; "
            "or save one prompt on each line, as a .txt."
        ) from None
    return _numbered(rows, {}, document.name)


def _without_blank_cells(prompt: RawPrompt) -> RawPrompt:
    """In a spreadsheet, a blank cell says nothing. In JSON, "" may be an empty negative prompt."""
    assert isinstance(prompt.own, dict)
    return prompt._replace(own={name: cell for name, cell in prompt.own.items() if not is_blank(cell)})


def _is_comment(prompt: RawPrompt) -> bool:
    assert isinstance(prompt.own, dict)
    cells = list(prompt.own.values())
    return len(cells) == 1 and cells[0].startswith("# ")


def _parse_toml_or_yaml(text: str, name: str) -> Any:
    try:
        # The base loader leaves every value as text, so a prompt such as `no` or `16:9` stays as it was typed.
        content = tomllib.loads(text) if suffix_of(name) == ".toml" else yaml.load(text, yaml.BaseLoader)
        limits.check_extent(content)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise RequestError(f"Cannot read {name}: {' '.join(str(error).split())}. Mend it there.") from None
    return content


def _parse_json_or_lines(text: str, name: str) -> Any:
    """Parse one JSON value, or else one on each line."""
    lines = prompt_lines(text)
    try:
        values = [parse_json(line.rstrip(","), name) for _, line in lines[:1]]
    except RequestError:  # the first line is only the beginning of a value
        return parse_json(text, name)
    values += [parse_json(line.rstrip(","), name, number) for number, line in lines[1:]]
    return values[0] if len(values) == 1 and not isinstance(values[0], str) else values


def _find_prompts(content: Any, name: str, shared: dict[str, Any] | None = None) -> list[RawPrompt]:
    """Find the list of prompts, at the top or below keys. What stands beside it applies to each of them."""
    if isinstance(content, list):
        return _numbered(content, shared or {}, name)
    if not isinstance(content, dict) or "columns" in content:  # pandas' own form, which is a table
        return []
    fields = _by_column_key(content)
    keys = [key for key in fields if key in _LISTS_OF_PROMPTS]
    keys += [key for key, value in fields.items() if _holds_prompts(key, value)]
    if not keys:
        return []
    inner = fields.pop(keys[0])
    return _find_prompts(inner, name, (shared or {}) | fields)


def _holds_prompts(key: str, value: Any) -> bool:
    if isinstance(value, dict):
        return any(isinstance(value.get(name), list) for name in _LISTS_OF_PROMPTS)
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and not is_descriptive(key)


def _numbered(rows: list[Any], shared: dict[str, Any], name: str) -> list[RawPrompt]:
    check_table_size(name, rows=len(rows))
    prompts = []
    for number, row in enumerate(rows, 1):
        where = f"{name}, row {number}"
        if not isinstance(row, str | dict):
            raise RequestError(f"{where} is neither a prompt nor an object with a caption. Make it one of those.")
        prompts.append(RawPrompt(where, row if isinstance(row, str) else _by_column_key(row), shared))
    return prompts


def _by_column_key(fields: dict[Any, Any]) -> dict[str, Any]:
    return {column_key(str(name)): value for name, value in fields.items()}
