"""The table of commands: how each one's command line is read, and what its help shows.

cyclopts finds the command and reads the arguments of its function. The flags of the function's `settings` are read by
the library, as they are for `python -m fastvideo_core.training`.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from cyclopts import App, Argument, ArgumentCollection, CycloptsError, Group, Parameter
from cyclopts.help import DefaultFormatter, create_parameter_help_panel

from fastvideo_core import __version__
from fastvideo_core.config.flags import read_command_line
from fastvideo_core.config.settings import Settings, flag
from fastvideo_core.errors import RequestError
from fastvideo_core.summary import Summary

HELP_FLAGS = frozenset({"--help", "-h", "--help-all"})
MAIN_HEADING = "Main options"
_MAX_MAIN_OPTIONS = 12
_TOPICS = {
    Group.create_ordered("Get started"): ("demo", "doctor", "init", "run", "distill"),
    Group.create_ordered("Build a dataset"): ("curate", "plan", "calibrate", "preprocess"),
    Group.create_ordered("Maintain a dataset"): ("status", "rerun", "verify", "gc"),
    Group.create_ordered("Train and evaluate"): (
        "train",
        "compare",
        "evaluate",
        "generate",
        "validate",
        "judge",
        "ssim",
        "report",
    ),
    Group.create_ordered("Share"): ("export",),
    Group.create_ordered("Run unattended"): ("nightly", "serve"),
}
_EPILOGUE = "Every command takes --json, to print one JSON object, and --verbose, for logs and tracebacks."


def default_text(value: Any) -> str | None:
    """Write a default as it would be typed, or return None for a switch that is off and for a value that is unset."""
    if value is None or value is False or value in ((), [], inspect.Parameter.empty):
        return None
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


app = App(
    name="fvflow",
    help="From videos and captions to a fine-tuned, validated video model.",
    help_epilogue=_EPILOGUE,
    help_format="plaintext",
    version=__version__,
    default_parameter=Parameter(
        negative=(),
        show_default=default_text,
        parse="^(?!settings$)",  # all but `settings`
        name_transform=lambda name: name.replace("_", "-"),  # the default would lower the capitals of --VSA-sparsity
    ),
    group_commands=Group.create_ordered("Other"),
)


def parse_arguments(tokens: Sequence[str]) -> partial[Any]:
    """Return the function that cyclopts chooses for `tokens`, with the arguments that it reads from them."""
    try:
        function, bound, _ = app.parse_args(tokens, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        raise RequestError(str(error)) from None
    return partial(function, *bound.args, **bound.kwargs)


@dataclass(frozen=True)
class Command:
    """A command of `fvflow`. A positional argument with the name of a setting gives that setting its value."""

    name: str
    settings: type[Settings]
    positional: tuple[str, ...]
    own_flags: frozenset[str]  # the keyword arguments of its function

    @property
    def flags(self) -> frozenset[str]:
        return self.own_flags.union(self.settings.model_fields).difference(self.positional)

    def parse(self, tokens: Sequence[str]) -> partial[Any]:
        """Return the command's function with its arguments. `tokens` are those after the command's name."""
        line = read_command_line(tokens, self.settings, other_flags=self.own_flags)
        call = parse_arguments([self.name, *line.other_tokens])
        if self.settings is Settings:  # the command has no `settings` parameter
            return call
        fields = line.settings_class.model_fields
        arguments = zip(self.positional, call.args, strict=True)
        values = line.values | {name: value for name, value in arguments if name in fields}
        missing = [flag(name) for name, field in fields.items() if field.is_required() and name not in values]
        if missing:
            raise RequestError(f"{self.name} needs {', '.join(missing)}. See `fvflow {self.name} --help`.")
        return partial(call, settings=self.settings.parse(values, flag))

    def groups(self, settings_class: type[Settings] | None = None) -> dict[str, list[Argument]]:
        """Return the arguments by heading. The main ones are the required ones, `main_flags` and the function's own."""
        settings_class = settings_class or self.settings
        settings_arguments = _shown_arguments(App(default_command=settings_class))
        remaining = {name: settings_arguments[name] for name in settings_class.model_fields}
        function_arguments = _shown_arguments(app[self.name])
        remaining |= function_arguments
        required = [name for name, argument in remaining.items() if argument.required]
        main = dict.fromkeys([*self.positional, *required, *settings_class.main_flags, *function_arguments])
        if len(remaining) <= _MAX_MAIN_OPTIONS:
            main |= dict.fromkeys(remaining)
        groups = {MAIN_HEADING: [remaining.pop(name) for name in main]}
        for name, argument in remaining.items():
            groups.setdefault(settings_class.heading_of(name), []).append(argument)
        return groups

    def print_help(self, tokens: Sequence[str]) -> None:
        """Show the main options, or all with --help-all. With --objective, that method's options are included."""
        try:
            line = read_command_line([token for token in tokens if token not in HELP_FLAGS], self.settings)
            groups = self.groups(line.settings_class)
        except RequestError:  # people also ask for help by adding --help to a wrong line
            groups = self.groups()
        required = [argument.name for argument in groups[MAIN_HEADING] if argument.required]
        usage = [f"{name} VALUE" if name.startswith("--") else name for name in required]
        show = partial(app.console.print, markup=False, highlight=False)
        show(f"Usage: fvflow {' '.join([self.name, *usage])} [OPTIONS]\n", style="bold")
        show(app[self.name].help.partition("\n\n")[0] + "\n")

        shown = groups if "--help-all" in tokens else {MAIN_HEADING: groups[MAIN_HEADING]}
        for heading, arguments in shown.items():
            collection = ArgumentCollection(arguments)  # type: ignore[no-untyped-call]
            panel = create_parameter_help_panel(Group(heading), collection, "plaintext")
            DefaultFormatter()(app.console, app.console.options, panel)
        hidden = sum(len(arguments) for heading, arguments in groups.items() if heading not in shown)
        if hidden:
            show(f"\n`fvflow {self.name} --help-all` shows {hidden} more flags.")
        show(f"\n{_EPILOGUE}")


def _shown_arguments(source: App) -> dict[str, Argument]:
    arguments = source.assemble_argument_collection(default_parameter=app.default_parameter, parse_docstring=True)
    for argument in arguments:
        if "Default: " in (argument.parameter.help or ""):  # it depends on other settings, so one value would mislead
            argument.parameter = Parameter.combine(argument.parameter, Parameter(show_default=False))
    return {argument.field_info.name: argument for argument in arguments if argument.show}


COMMANDS: dict[str, Command] = {}


def command(function: Callable[..., Summary]) -> Callable[..., Summary]:
    """Register a function as the command of its name. The fields of its `settings` are among its flags."""
    name = function.__name__
    parameters = dict(inspect.signature(function).parameters)
    settings = parameters.pop("settings").annotation if "settings" in parameters else Settings
    positional = tuple(key for key, parameter in parameters.items() if parameter.kind is parameter.POSITIONAL_ONLY)
    COMMANDS[name] = Command(name, settings, positional, frozenset(parameters).difference(positional))
    topics = [topic for topic, names in _TOPICS.items() if name in names]
    return app.command(function, group=topics, sort_key=len(COMMANDS))
