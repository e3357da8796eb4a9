"""The table of commands: each one's function, flags and summary."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cyclopts import App, Parameter

from fastvideo_core import __version__
from fastvideo_core.config.flags import normalised
from fastvideo_core.config.settings import Settings, flag
from fastvideo_core.files.text import printable
from flows.cli.summaries import Summary

# As in argparse, the last of a repeated flag wins, and a list takes all that a shell's glob expands to.
Flags = Parameter(name="*", allow_repeating=True, consume_multiple=True)

app = App(
    name="fvflow",
    help="From videos and captions to a fine-tuned, validated Wan model.",
    help_epilogue="Every command takes --json, to print one JSON object, and --verbose, for logs and tracebacks.",
    help_format="plaintext",
    version=__version__,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)


@dataclass(frozen=True)
class Command:
    lines: Callable[[Summary], Iterator[str]]
    settings: type[Settings]
    flags: frozenset[str]

    def describe(self, summary: Summary) -> Iterator[str]:
        """Each line stays one line of plain text, whatever the names and captions in it hold."""
        return (printable(line).replace("\n", r"\n") for line in self.lines(summary))

    def normalised(self, tokens: Sequence[str]) -> list[str]:
        return normalised(tokens, self.settings, self.flags)

    def absent(self, tokens: Sequence[str]) -> list[str]:
        """The required flags that are not among normalised tokens."""
        given = {token.partition("=")[0] for token in tokens}
        required = (flag(name) for name, field in self.settings.model_fields.items() if field.is_required())
        return [name for name in required if name not in given]


COMMANDS: dict[str, Command] = {}


def command(describe: Callable[[Summary], Iterator[str]], settings: type[Settings] = Settings) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        own = {each.name for each in inspect.signature(function).parameters.values() if each.kind is each.KEYWORD_ONLY}
        flags = frozenset(own - {"settings", "cluster"}).union(settings.model_fields)
        COMMANDS[function.__name__] = Command(describe, settings, flags)
        return app.command(function, sort_key=len(COMMANDS))

    return register
