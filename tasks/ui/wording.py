"""Rewrites the library's messages, which are written for a terminal, for somebody who has filled in a form."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from fastvideo_core.config.settings import Settings, flag

# A flag, or a key with an underscore. A word in a path or in quotes is the user's, and a command keeps its flags.
_SETTING = re.compile(r"`[^`]*`|(?<![^\s(])(--[A-Za-z][\w-]*|[A-Za-z]+(?:_\w+)+)(?![\w/=-]|\.\w)")
_CLOSING_COMMAND = re.compile(r"(?<=: )fvflow .*$")
_INVALID_SECTION = re.compile(r"Invalid (?:\S+ of )?(\w+):")
_COMMAND_IN_BACKTICKS = re.compile(r"`((?:fvflow|ray|prefect|hf|pip|git|[a-z_]+:) [^`]+)`")
_REPEATING_THE_COMMAND = {
    "The same command goes": '"Retry" goes',
    "The same command starts": '"Retry" starts',
    "run the same command again": 'choose "Retry"',
}


def without_backticks(text: str) -> str:
    """Put quotes in place of the backticks around a command, which a page would show as they are."""
    return _COMMAND_IN_BACKTICKS.sub(r'"\1"', text)


def help_for_form(text: str, fields: Collection[str]) -> str:
    """Rewrite a flag's help as the description of its field, in a form that has these fields."""

    def label_of(match: re.Match[str]) -> str:
        name = (match[1] or "").removeprefix("--").replace("-", "_")
        return _label(name) if match[0].startswith("--") and name in fields else match[0]

    return _SETTING.sub(label_of, text).replace("`", '"')


def _label(name: str) -> str:
    return f'"{name.replace("_", " ").title()}"'  # as pydantic makes a field's title


class FormWording:
    """Names settings as the form of one deployment labels them."""

    def __init__(self, settings_class: type[Settings], stage: str = "") -> None:
        self._settings_class = settings_class
        self._section = settings_class.field_name(stage)

    def for_stage(self, stage: str) -> "FormWording":
        """Return the wording for the messages of one stage, which mean the fields in that stage's section."""
        return FormWording(self._settings_class, stage)

    def spell(self, setting: str) -> str:
        """Write a setting such as `train.seed` so that `reword` finds it: as `--seed of train`."""
        section, _, name = setting.rpartition(".")
        spelled = flag(name) if name in self._places else name
        return f"{spelled} of {section}" if section else spelled

    def reword(self, text: str) -> str:
        """Replace each flag by its field's label, and add where the form hides that field. Other flags stay.

        A command at the end of the text stays as it is and at the end, so that it can be pasted.
        """
        directions: dict[str, str] = {}
        sections = {self._section, *_INVALID_SECTION.findall(text)}

        def label_of(match: re.Match[str]) -> str:
            name = self._settings_class.field_name((match[1] or "").removeprefix("--"))
            if name not in self._places:
                return match[0]
            label = _label(name)
            places = [place for place in self._places[name] if sections.intersection(place)] or self._places[name]
            if all(places):
                directions[label] = " or ".join(" / ".join(place) for place in places)
            return label

        text, lead_in, command = _split_closing_command(text)
        text = _SETTING.sub(label_of, text)
        lead_in = _SETTING.sub(label_of, lead_in)
        for phrase, replacement in _REPEATING_THE_COMMAND.items():
            text = text.replace(phrase, replacement)
        sentences = [text, *(f"{label} is under {place}." for label, place in directions.items()), lead_in + command]
        return " ".join(filter(None, sentences))

    @cached_property
    def _places(self) -> dict[str, list[tuple[str, ...]]]:
        """The sections that lead to each field. Several stages of a pipeline may have a field of one name."""
        places = defaultdict(list)
        for name, place in _fields(self._settings_class.model_json_schema(), ()):
            places[name].append(place)
        return dict(places)


def _split_closing_command(text: str) -> tuple[str, str, str]:
    """Split "It failed. To go on: fvflow rerun X" into "It failed.", "To go on: " and the command, if it has one."""
    match = _CLOSING_COMMAND.search(text)
    if not match:
        return text, "", ""
    earlier, stop, lead_in = text[: match.start()].rpartition(". ")
    return earlier + stop.strip(), lead_in, match[0]


def _fields(section: dict[str, Any], place: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
    for name, field in section["properties"].items():
        inner = [choice for choice in field.get("anyOf", [field]) if "properties" in choice]
        if inner:
            yield from _fields(inner[0], (*place, field["title"]))
        else:
            yield name, place
