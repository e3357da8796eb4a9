"""Reads a config's values by the types of their settings. YAML alone would make 969 of 16:9, and false of `no`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel

from fastvideo_core.downsample import shortened

if TYPE_CHECKING:
    from fastvideo_core.config.settings import Settings

_NO_VALUE = ("", "~", "null", "Null", "NULL")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_PROSE = ("prompt", "prompts", "negative_prompt", "default_caption", "caption_instruction", "trigger_word")
_LETTER_ESCAPE = re.compile(r"\\[0abtnvfreNLP_]")


@dataclass(frozen=True)
class Scalar:
    """One value of a config as it was typed, before its setting's type is known."""

    text: str
    is_quoted: bool = False
    source: str = ""  # what stands between its double quotes, with any escapes
    comment: str = ""  # the comment that follows an unquoted value on its line, from the #


def values_for(settings: "type[Settings]", section: dict[Any, Any]) -> dict[Any, Any]:
    """Replace each `Scalar` of a section by what it means for its setting."""
    values = {}
    spellings: dict[str, str] = {}
    for key, value in section.items():
        name = settings.field_name(str(key))
        if name in spellings:
            raise ValueError(f"'{spellings[name]}' and '{key}' are the same setting. Remove one")
        spellings[name] = key
        field = settings.model_fields.get(name)
        types = set(_types_in(field.annotation)) if field else {str}
        if name in settings.by_itself:
            types.add(bool)
        values[key] = _converted(name, value, types)
    return values


def _types_in(annotation: Any) -> Iterator[Any]:
    """Yield the containers and plain types that an annotation is made of."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Literal:
        yield Literal
    elif origin is Annotated:
        yield from _types_in(arguments[0])
    else:
        yield origin or annotation
        for argument in arguments:
            yield from _types_in(argument)


def _converted(name: str, value: Any, types: set[Any]) -> Any:
    section: Any = next((each for each in types if isinstance(each, type) and issubclass(each, BaseModel)), None)
    if isinstance(value, dict):
        if section and dict not in types:
            return values_for(section, value)
        return {key: _converted(name, item, types - {dict}) for key, item in value.items()}
    if isinstance(value, list):
        if name in _PROSE and value == [Scalar("trigger")]:
            return "[trigger]"
        return [_converted(name, item, types - {bool}) for item in value]
    if not isinstance(value, Scalar):  # it has a tag of its own, such as !!str
        return value
    if value.is_quoted:
        return value.text if name in _PROSE else _windows_path_or_text(value)
    return _unquoted(name, value, types | {bool} if section else types)


def _windows_path_or_text(scalar: Scalar) -> str:
    r"""Keep the backslashes of "data\new". No path or name is meant to hold a line break or a tab."""
    is_path = "/" not in scalar.source and "\\\\" not in scalar.source
    return scalar.source if is_path and _LETTER_ESCAPE.search(scalar.source) else scalar.text


def _unquoted(name: str, scalar: Scalar, types: set[Any]) -> Any:
    text = scalar.text
    if str in types:
        _check_comment(name, scalar)
    if text in _NO_VALUE:
        is_text = name in _PROSE and text and type(None) not in types
        return text if is_text else None
    if bool in types and text.lower() in _SWITCHES:
        return _SWITCHES[text.lower()]
    if types & {int, float}:
        with suppress(ValueError):
            return int(text, 16 if text.startswith("0x") else 10)
        with suppress(ValueError):
            return float(text)
    return text


def _check_comment(name: str, scalar: Scalar) -> None:
    """Refuse `the #1 cat` or `runs/take #2`, where YAML would drop what may be the rest of the value."""
    continuation = r"#[^\s#]" if name in _PROSE else r"#\d"
    if re.match(continuation, scalar.comment):
        raise ValueError(
            f"YAML takes '{shortened(scalar.comment, 40)}' after {name} for a comment. If it is part of the value, put "
            "quotes around the whole value. If it is a comment, put a space after the #"
        )
