"""Reading a command line's flags as the keys and values of a settings class, which then validates them.

FastVideo's command lines carry over: underscores, its names for our flags, flags that do nothing, and `--flag True`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic.fields import FieldInfo

from fastvideo_core.config.file import SWITCH_WORDS, types_in
from fastvideo_core.config.settings import Settings, flag, warn_ignored_setting
from fastvideo_core.errors import RequestError

ONE_VALUE_PER_FLAG = object()
"""In the annotation of a list whose flag takes one word, and is repeated for more."""


@dataclass
class _TypedFlag:
    """A flag as it was typed, with the words that follow it up to the next flag."""

    spelling: str
    words: list[str]
    has_equals_sign: bool  # before its first word


@dataclass(frozen=True)
class CommandLine:
    """The tokens of a command line, sorted by who reads them."""

    settings_class: type[Settings]  # with any fields that the values add, such as those of a user's training method
    values: dict[str, Any]  # as text, by the name of their field
    other_tokens: list[str]  # positional arguments, and the flags that are no settings


def read_command_line(
    tokens: Sequence[str],
    settings_class: type[Settings],
    *,
    other_flags: Collection[str] = (),
    file_values: Mapping[str, Any] | None = None,
) -> CommandLine:
    """Read the settings among `tokens`. Flags outrank `file_values`, and the last of a repeated flag wins.

    A list takes every word up to the next flag, such as those of a shell's glob, and grows if its flag is repeated.
    """
    end = tokens.index("--") if "--" in tokens else len(tokens)
    other_tokens, typed_flags = _split(tokens[:end])
    from_file = {settings_class.field_name(str(key)): value for key, value in (file_values or {}).items()}
    first_words = {settings_class.field_name(each.spelling[2:]): each.words[0] for each in typed_flags if each.words}
    settings_class = settings_class.extended_for(from_file | first_words)
    fields = settings_class.model_fields

    values: dict[str, Any] = {}
    for typed in typed_flags:
        name = settings_class.field_name(typed.spelling[2:])
        negated = name.removeprefix("no_")
        if name in settings_class.ignored_keys:
            warn_ignored_setting(name)
            del typed.words[:1]
        elif name in other_flags and typed.has_equals_sign:
            other_tokens.append(f"{flag(name)}={typed.words.pop(0)}")
        elif name in other_flags:
            other_tokens.append(flag(name))
        elif name in fields:
            if not typed.words and name in settings_class.by_itself:
                typed.words.append(settings_class.by_itself[name])
            value = _take_value(typed, fields[name])
            values[name] = values.get(name, []) + value if isinstance(value, list) else value
        elif negated in fields and fields[negated].annotation == bool | None and not typed.has_equals_sign:
            values[negated] = False  # --no-X, for a switch that is neither on nor off by default
        else:
            advice = settings_class.advice_for_unknown(name, [*fields, *other_flags], flag) or " See --help-all."
            raise RequestError(f"There is no flag {typed.spelling}.{advice}")
        other_tokens += typed.words
    return CommandLine(settings_class, from_file | values, [*other_tokens, *tokens[end:]])


def _split(tokens: Sequence[str]) -> tuple[list[str], list[_TypedFlag]]:
    """Return the words before the first flag, and the flags."""
    leading_words: list[str] = []
    flags: list[_TypedFlag] = []
    for token in tokens:
        spelling, equals_sign, value = token.partition("=")
        if spelling.startswith("--") and " " not in spelling:
            flags.append(_TypedFlag(spelling, [value] if equals_sign else [], bool(equals_sign)))
        elif flags:
            flags[-1].words.append(token)
        else:
            leading_words.append(token)
    return leading_words, flags


def _take_value(typed: _TypedFlag, field: FieldInfo) -> str | list[str]:
    """Remove a field's value from the words that follow its flag, and return it."""
    words = typed.words
    if field.annotation in (bool, bool | None):
        has_value = typed.has_equals_sign or (words and words[0].lower() in (*SWITCH_WORDS, "0", "1"))
        return words.pop(0) if has_value else "true"
    is_list = not {list, tuple}.isdisjoint(types_in(field.annotation))
    if is_list and ONE_VALUE_PER_FLAG not in field.metadata:
        typed.words = []
        return words
    if not words:
        raise RequestError(f"{typed.spelling} needs a value.")
    return [words.pop(0)] if is_list else words.pop(0)
