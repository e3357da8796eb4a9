"""Reads a command line's flags as the keys and values of a settings class, which then validates them.

FastVideo's spellings are accepted: underscores, its names for our flags, its flags that do nothing, and `--flag True`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic.fields import FieldInfo

from fastvideo_core.config.file import SWITCH_WORDS, types_in
from fastvideo_core.config.settings import Settings, flag, warn_ignored_setting
from fastvideo_core.errors import RequestError

ONE_VALUE_PER_FLAG = object()
"""Marks, in `Annotated`, a list setting whose flag takes one word. The flag is repeated to give more values."""


@dataclass
class _FlagWithWords:
    """A flag as it was typed, with the words that follow it up to the next flag."""

    spelling: str
    words: list[str]
    has_equals_sign: bool  # whether it was typed as --flag=word


@dataclass(frozen=True)
class CommandLine:
    """A command line, split into the values of settings and the tokens that the command itself reads."""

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
    other_tokens, flags = _group_by_flag(tokens[:end])
    from_file = {settings_class.field_name(str(key)): value for key, value in (file_values or {}).items()}
    # A flag's value, such as the training method, can add fields to the class. So look at the values first.
    first_words = {
        settings_class.field_name(argument.spelling[2:]): argument.words[0] for argument in flags if argument.words
    }
    settings_class = settings_class.extended_for(from_file | first_words)
    fields = settings_class.model_fields

    values: dict[str, Any] = {}
    for argument in flags:
        name = settings_class.field_name(argument.spelling[2:])
        negated = name.removeprefix("no_")
        if name in settings_class.ignored_keys:
            warn_ignored_setting(name)
            del argument.words[:1]  # drop its value, if it has one
        elif name in other_flags and argument.has_equals_sign:
            other_tokens.append(f"{flag(name)}={argument.words.pop(0)}")
        elif name in other_flags:
            other_tokens.append(flag(name))
        elif name in fields:
            if not argument.words and name in settings_class.bare_flag_values:
                argument.words.append(settings_class.bare_flag_values[name])
            value = _take_value(argument, fields[name])
            values[name] = values.get(name, []) + value if isinstance(value, list) else value
        elif negated in fields and fields[negated].annotation == bool | None and not argument.has_equals_sign:
            values[negated] = False  # --no-X, for a switch that is neither on nor off by default
        else:
            advice = settings_class.advice_for_unknown(name, [*fields, *other_flags], flag) or " See --help-all."
            raise RequestError(f"There is no flag {argument.spelling}.{advice}")
        other_tokens += argument.words  # the words that the flag did not consume
    return CommandLine(settings_class, from_file | values, [*other_tokens, *tokens[end:]])


def _group_by_flag(tokens: Sequence[str]) -> tuple[list[str], list[_FlagWithWords]]:
    """Return the words before the first flag, and the flags."""
    leading_words: list[str] = []
    flags: list[_FlagWithWords] = []
    for token in tokens:
        spelling, equals_sign, value = token.partition("=")
        if spelling.startswith("--") and " " not in spelling:
            flags.append(_FlagWithWords(spelling, [value] if equals_sign else [], bool(equals_sign)))
        elif flags:
            flags[-1].words.append(token)
        else:
            leading_words.append(token)
    return leading_words, flags


def _take_value(argument: _FlagWithWords, field: FieldInfo) -> str | list[str]:
    """Remove a field's value from the words that follow its flag, and return it."""
    words = argument.words
    if field.annotation in (bool, bool | None):
        has_value = argument.has_equals_sign or (words and words[0].lower() in (*SWITCH_WORDS, "0", "1"))
        return words.pop(0) if has_value else "true"
    is_list = not {list, tuple}.isdisjoint(types_in(field.annotation))
    if is_list and ONE_VALUE_PER_FLAG not in field.metadata:
        argument.words = []
        return words
    if not words:
        raise RequestError(f"{argument.spelling} needs a value.")
    return [words.pop(0)] if is_list else words.pop(0)
