"""Running and parsing `fvflow` command lines in the test's own process."""

import io
import json
import shlex
from contextlib import redirect_stdout

from flows.cli import main
from flows.cli.execution import COMMANDS


def parsed_call(tokens):
    """The function of a command with its arguments, as a `partial`. The command does not run."""
    name, *rest = tokens
    return COMMANDS[name].parse(rest)


def parsed_settings(tokens):
    return parsed_call(tokens).keywords["settings"]


def parsed(line):
    """The settings that a command line gives its command, as JSON."""
    return parsed_settings(shlex.split(line)).model_dump(mode="json")


def printed_by(*arguments, status=0):
    """What a command prints with --json."""
    with redirect_stdout(io.StringIO()) as output:
        assert main([*map(str, arguments), "--json"]) == status, output.getvalue()
    return json.loads(output.getvalue())
