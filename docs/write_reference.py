"""Writes reference/flags.md from the code: `make docs`. A test fails while the page is out of date."""

import ast
import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel

import fastvideo_core
from fastvideo_core.config.settings import Settings, flag
from fastvideo_core.dataset.schemas import SCHEMAS, Column, TensorColumn
from fastvideo_core.files.rejections import Reason
from fastvideo_core.inputs.samples.folder_settings import FolderSettings
from fastvideo_core.models.families import FAMILIES
from fastvideo_core.models.model import Feature
from flows.cli.execution import COMMANDS
from flows.cli.registry import app, default_text
from flows.compare import compare
from flows.curate import curate
from flows.distill import distill
from flows.evaluate import evaluate
from flows.generate import generate
from flows.judge import judge
from flows.nightly import nightly
from flows.pipeline import pipeline
from flows.preprocess import preprocess, rerun
from flows.train import train
from flows.validate import validate
from flows.verify import verify

PAGE = Path(__file__).parent / "reference/flags.md"

_INTRODUCTION = """# Flags and public names

Every flag, reason code, schema and public Python name. `make docs` writes this page from the code.

`fvflow COMMAND --help` shows a command's main options, and `--help-all` the same groups as this page.
A flag is also a key of a config and a field of Prefect's form, with underscores. Every command also takes `--json` and
`--verbose`. [Commands](commands.md#output-and-exit-status) has the exit statuses and the fields of `--json`.
"""
_API = """## Python API

These names are public, and no other name of any package is. Those of `fastvideo_core` need neither Prefect nor Ray. A
wrong request raises a `ValueError` that names what is at fault. For examples, see [from Python](../guides/python.md),
[extending it](../guides/extending.md), [formats](formats.md#reading-and-writing-rows) and
[packing](packing.md#the-packed-dataset).
"""
_CONSTANTS = {"SCHEMAS": "The [schemas](#schemas) by name. Each has its `name`, and its fields' `names`."}
_EXTENDS = {"plan": "preprocess", "calibrate": "preprocess"}
_LONGEST_DEFAULT = 40


def _default(argument: Any) -> str:
    if argument.required:
        return "required"
    text = default_text(argument.field_info.default)
    if text is None or not argument.show_default:
        return ""
    return f"`{text if len(text) <= _LONGEST_DEFAULT else text[:_LONGEST_DEFAULT].rstrip() + '...'}`"


def _row(argument: Any, settings: type[Settings]) -> str:
    others = [alias for alias, field in settings.aliases.items() if field == argument.field_info.name]
    names = ", ".join(f"`{each}`" for each in (argument.name, *(f"--{alias}" for alias in others)))
    choices = argument.get_choices()
    listed = f" One of {_spans(choices)}." if choices else ""
    return f"| {names} | {_default(argument)} | {argument.parameter.help}{listed} |"


def _rows(name: str) -> dict[str, list[str]]:
    """Return the rows of a command's flags, under the headings of its `--help-all`."""
    command = COMMANDS[name]
    return {
        heading: [_row(each, command.settings) for each in arguments if each.name.startswith("--")]
        for heading, arguments in command.groups().items()
    }


def _heading(command: str) -> str:
    positional = [each.name for group in COMMANDS[command].groups().values() for each in group if each.name.isupper()]
    return " ".join(["fvflow", command, *positional])


def _command(name: str) -> Iterator[str]:
    yield f"## {_heading(name)}\n\n{_summary(app[name].default_command)}\n"
    shared = set()
    if base := _EXTENDS.get(name):
        shared = {row for rows in _rows(base).values() for row in rows}
        yield f"It takes {_flags_of(base, COMMANDS[name].flags)}, and these.\n"
    for heading, rows in _rows(name).items():
        if rows := [row for row in rows if row not in shared]:
            yield "\n".join([f"### {heading}\n", "| Flag | Default | Meaning |", "|---|---|---|", *rows, ""])


def _flags_of(command: str, taken: Iterable[str]) -> str:
    lacking = _spans(map(flag, sorted(COMMANDS[command].flags.difference(taken))))
    anchor = _heading(command).lower().replace(" ", "-")
    return f"the flags of [{command}](#{anchor}){lacking and f' (without {lacking})'}"


def _spans(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _summary(thing: Any) -> str:
    return " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split())


def _fields(model: type[BaseModel]) -> str:
    if not model.model_fields:
        return ""
    for name, command in COMMANDS.items():
        if name not in _EXTENDS and issubclass(command.settings, model):
            return f"Its fields are {_flags_of(name, model.model_fields)}."
    return f"Its fields are {_spans([*model.model_fields, *model.model_computed_fields])}."


def _public(name: str, thing: Any) -> str:
    if name in _CONSTANTS:
        return f"| `{name}` | {_CONSTANTS[name]} |"
    if inspect.isclass(thing) and issubclass(thing, BaseModel):
        return f"| `{name}` | {f'{_summary(thing)} {_fields(thing)}'.strip()} |"
    if dataclasses.is_dataclass(thing):
        return f"| `{name}({', '.join(field.name for field in dataclasses.fields(thing))})` | {_summary(thing)} |"
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(thing).parameters.values()]
    return f"| `{name}{inspect.Signature(bare)}` | {_summary(thing)} |"


def _library() -> str:
    rows = [_public(name, getattr(fastvideo_core, name)) for name in fastvideo_core.__all__]
    return "\n".join(["### fastvideo_core\n", "| Name | Is |", "|---|---|", *rows, ""])


def _flows() -> Iterator[str]:
    yield "### flows\n\n| Prefect flow | Its settings | Does |\n|---|---|---|"
    for each in (
        curate,
        preprocess,
        rerun,
        verify,
        train,
        validate,
        compare,
        generate,
        pipeline,
        distill,
        judge,
        evaluate,
        nightly,
    ):
        kind = each.fn.__annotations__["settings"]
        settings = f"{kind.__module__}.{kind.__name__}"
        yield f"| `{each.fn.__module__}.{each.name}(settings)` | `{settings}` | {_summary(each.fn)} |"


def _families() -> Iterator[str]:
    families = list(FAMILIES.values())
    yield "## Families\n\nEach trains from text, in full or as a LoRA, and samples."
    yield "What it lacks is refused before any weights load.\n"
    yield f"| | {' | '.join(each.name for each in families)} |\n|---|{'---|' * len(families)}"
    for feature in get_args(Feature):
        cells = ("yes" if feature in each.supports else f"no: {each.obstacles[feature]}" for each in families)
        yield f"| {feature} | {' | '.join(cells)} |"
    yield ""


def _table(heading: str, introduction: str, columns: tuple[str, str], cells: Mapping[str, str | None]) -> str:
    rows = [f"| `{name}` | {cell} |" for name, cell in cells.items()]
    return "\n".join([f"## {heading}\n", f"{introduction}\n", f"| {' | '.join(columns)} |", "|---|---|", *rows, ""])


def _folder_keys() -> str:
    meanings = {name: field.description for name, field in FolderSettings.model_fields.items()}
    return _table("Keys of a folder", "An item of [`folders`](folders.md) takes these.", ("Key", "Meaning"), meanings)


def _reason_codes() -> str:
    """Python discards the docstrings of an enum's members, so they are read from the source."""
    (definition,) = ast.parse(inspect.getsource(Reason)).body
    assert isinstance(definition, ast.ClassDef)
    meanings = {
        ast.literal_eval(member.value): ast.literal_eval(docstring.value)
        for member, docstring in pairwise(definition.body)
        if isinstance(member, ast.Assign) and isinstance(docstring, ast.Expr)
    }
    introduction = "A sample that is rejected from an [input](inputs.md) gets one of these codes."
    return _table("Reason codes", introduction, ("Code", "Meaning"), meanings)


def _column(column: Column) -> str:
    if isinstance(column, TensorColumn):
        shape = ", ".join(map(str, column.dims or ()))
        return f"`{column.name}` [{shape}]{'?' if column.optional else ''}"
    kind = column.kind.__name__
    return f"`{column.name}` {f'list of {kind}' if column.is_list else kind}"


def _schemas() -> str:
    introduction = (
        "These are the columns of each kind of row, in order. [Formats](formats.md#schemas) explains them.\n"
        "A tensor has its shape in brackets, and a question mark if it may be absent."
    )
    columns = {name: ", ".join(map(_column, schema.columns)) for name, schema in SCHEMAS.items()}
    return _table("Schemas", introduction, ("Schema", "Columns"), columns)


def page() -> str:
    commands = [part for name in COMMANDS for part in _command(name)]
    data = [_folder_keys(), _reason_codes(), _schemas()]
    return "\n".join([_INTRODUCTION, *commands, *_families(), *data, _API, _library(), *_flows(), ""])


if __name__ == "__main__":
    PAGE.write_text(page())
