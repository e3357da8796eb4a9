"""Writes reference.md from the code: `make docs`. A test fails while the page is out of date."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fastvideo_core
from fastvideo_core.config.settings import flag
from flows.cli import COMMANDS, app

PAGE = Path(__file__).with_name("reference.md")

_INTRODUCTION = """# Reference

Every flag and every public Python name. `make docs` writes this page from the code.

A flag is also a key of a config and a field of Prefect's form, with underscores. Every command also takes `--json` and
`--verbose`. [Running it](running.md) has the exit statuses and the fields of `--json`.
"""
_API = """## Python API

These names of `fastvideo_core` are public, and no other name of any package is. They need neither Prefect nor Ray, and
raise `ValueError`s that name what is at fault. See [formats](formats.md#reading-and-writing-rows) and
[packing](packing.md#the-packed-dataset) for examples.

| Name | Is |
|---|---|
| `SCHEMAS` | The [schemas](formats.md#schemas) by name. Each has its `name`, and its fields' `names`. |"""
_EXTENDS = {"plan": "preprocess", "calibrate": "preprocess"}
_LONGEST_DEFAULT = 40


def _default(argument: Any) -> str:
    value = argument.field_info.default
    if argument.required:
        return "required"
    if value is None or value is False or value in ((), [], inspect.Parameter.empty):
        return ""
    text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return f"`{text if len(text) <= _LONGEST_DEFAULT else text[:_LONGEST_DEFAULT].rstrip() + '...'}`"


def _arguments(name: str) -> list[Any]:
    return [each for each in app[name].assemble_argument_collection(parse_docstring=True) if each.show]


def _rows(name: str) -> Iterator[str]:
    aliases = COMMANDS[name].settings.aliases
    for argument in (each for each in _arguments(name) if each.name.startswith("--")):
        others = [alias for alias, field in aliases.items() if field == argument.field_info.name]
        names = ", ".join(f"`{each}`" for each in (argument.name, *(f"--{alias}" for alias in others)))
        choices = argument.get_choices()
        listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
        yield f"| {names} | {_default(argument)} | {argument.parameter.help}{listed} |"


def _command(name: str) -> Iterator[str]:
    positional = [each.name for each in _arguments(name) if not each.name.startswith("--")]
    yield f"## {' '.join(['fvflow', name, *positional])}\n\n{_summary(app[name].default_command)}\n"
    rows = list(_rows(name))
    if base := _EXTENDS.get(name):
        lacking = ", ".join(f"`{flag(each)}`" for each in sorted(COMMANDS[base].flags - COMMANDS[name].flags))
        shared = set(_rows(base))
        rows = [row for row in rows if row not in shared]
        yield f"It takes the flags of [{base}](#fvflow-{base}){lacking and f' (without {lacking})'}, and these.\n"
    if rows:
        yield "\n".join(["| Flag | Default | Meaning |", "|---|---|---|", *rows, ""])


def _summary(thing: Any) -> str:
    return " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split())


def _callable(name: str) -> str:
    thing = getattr(fastvideo_core, name)
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(thing).parameters.values()]
    return f"| `{name}{inspect.Signature(bare)}` | {_summary(thing)} |"


def page() -> str:
    commands = [part for name in COMMANDS for part in _command(name)]
    api = [_callable(name) for name in fastvideo_core.__all__ if name != "SCHEMAS"]
    return "\n".join([_INTRODUCTION, *commands, _API, *api, ""])


if __name__ == "__main__":
    PAGE.write_text(page())
