"""Running and parsing `fvflow` command lines in the test's own process."""

import io
import json
import shlex
from contextlib import redirect_stdout

from flows.cli import main
from flows.cli.execution import COMMANDS


def parsed_call(tokens):
    """Parse a command line, and return the command's function with its arguments bound, without running it."""
    name, *rest = tokens
    return COMMANDS[name].parse(rest)


def parsed_settings(tokens):
    return parsed_call(tokens).keywords["settings"]


def parsed(line):
    """Parse a command line, and return its settings as a JSON-compatible dict."""
    return parsed_settings(shlex.split(line)).model_dump(mode="json")


def printed_by(*arguments, status=0):
    """Run a command with --json in this process, check its exit status, and return the parsed output."""
    with redirect_stdout(io.StringIO()) as output:
        assert main([*map(str, arguments), "--json"]) == status, output.getvalue()
    return json.loads(output.getvalue())
