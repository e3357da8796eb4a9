"""The table of commands: each one's function, flags and summary."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from cyclopts import App, Argument, Group, Parameter

from fastvideo_core import __version__
from fastvideo_core.config.flags import normalised
from fastvideo_core.config.settings import Settings, flag
from fastvideo_core.files.text import printable
from flows.cli.summaries import Summary

# As in argparse, the last of a repeated flag wins, and a list takes all that a shell's glob expands to.
Flags = Parameter(name="*", allow_repeating=True, consume_multiple=True)

_MAIN = "Main options"
_TOPICS = {
    Group.create_ordered("Get started"): ("demo", "doctor", "init", "run", "distill"),
    Group.create_ordered("Build a dataset"): ("curate", "plan", "calibrate", "preprocess"),
    Group.create_ordered("Maintain a dataset"): ("status", "rerun", "verify", "gc"),
    Group.create_ordered("Train and evaluate"): ("train", "compare", "generate", "validate", "judge", "ssim", "report"),
    Group.create_ordered("Run unattended"): ("nightly", "serve"),
}

_new_app = partial(
    App,
    name="fvflow",
    help="From videos and captions to a fine-tuned, validated video model.",
    help_epilogue="Every command takes --json, to print one JSON object, and --verbose, for logs and tracebacks.",
    help_format="plaintext",
    version=__version__,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
app = _new_app(group_commands=Group.create_ordered("Other"))


@dataclass(frozen=True)
class Command:
    """A command of `fvflow`: the flags that it takes, and the lines that sum up its result."""

    name: str
    lines: Callable[[Summary], Iterator[str]]
    settings: type[Settings]
    flags: frozenset[str]

    def describe(self, summary: Summary) -> Iterator[str]:
        """Yield the summary for people. Each line stays one line of plain text, whatever its names hold."""
        return (printable(line).replace("\n", r"\n") for line in self.lines(summary))

    def normalised(self, tokens: Sequence[str]) -> list[str]:
        return normalised(tokens, self.settings, self.flags)

    def absent(self, tokens: Sequence[str]) -> list[str]:
        """Return the required flags that are not among normalised tokens."""
        given = {token.partition("=")[0] for token in tokens}
        required = (flag(name) for name, field in self.settings.model_fields.items() if field.is_required())
        return [name for name in required if name not in given]

    def grouped(self) -> dict[str, list[Argument]]:
        """Return the arguments by heading. The required ones, the main flags and the function's own come first."""
        shown = app[self.name].assemble_argument_collection(parse_docstring=True).filter_by(show=True)
        rest = {each.field_info.name: each for each in shown}
        first = [name for name, each in rest.items() if each.required] + list(self.settings.main_flags)
        first += [name for name in rest if name not in self.settings.model_fields]
        groups = {_MAIN: [rest.pop(name) for name in dict.fromkeys(first)]}
        for name, argument in rest.items():
            groups.setdefault(self.settings.heading_of(name), []).append(argument)
        return {heading: arguments for heading, arguments in groups.items() if arguments}

    def print_help(self) -> None:
        """Show a flat copy of the signature. cyclopts takes groups from annotations, which commands share."""
        parameters = []
        for heading, arguments in self.grouped().items():
            group = Group.create_ordered(heading)
            for each in arguments:
                field, hint = each.field_info, each.hint
                has_default = not each.required and field.default not in (None, (), []) and field.default is not False
                shown = Parameter(group=group, help=each.parameter.help, show_default=has_default)
                kind = field.KEYWORD_ONLY if each.name.startswith("--") else field.POSITIONAL_ONLY
                parameters.append(
                    inspect.Parameter(field.name, kind, default=field.default, annotation=Annotated[hint, shown])
                )

        def flat() -> None: ...

        vars(flat)["__signature__"] = inspect.Signature(parameters)
        page = _new_app()
        page.command(flat, name=self.name, help=app[self.name].help)
        page.help_print([self.name])


COMMANDS: dict[str, Command] = {}


def command(describe: Callable[[Summary], Iterator[str]], settings: type[Settings] = Settings) -> Callable[[Any], Any]:
    """Register a function as the command of its name, with the fields of `settings` among its flags."""

    def register(function: Any) -> Any:
        name = function.__name__
        own = {each.name for each in inspect.signature(function).parameters.values() if each.kind is each.KEYWORD_ONLY}
        flags = frozenset(own - {"settings", "cluster"}).union(settings.model_fields)
        COMMANDS[name] = Command(name, describe, settings, flags)
        topics = [topic for topic, names in _TOPICS.items() if name in names]
        return app.command(function, group=topics, sort_key=len(COMMANDS))

    return register
