"""Running and parsing `fvflow` command lines in the test's own process."""

import io
import json
import shlex
from contextlib import redirect_stdout

from flows.cli import COMMANDS, app, main


def parsed(line):
    """The settings that a command line gives its command, as JSON. The command does not run."""
    tokens = shlex.split(line)
    _, bound, _ = app.parse_args(COMMANDS[tokens[0]].normalised(tokens), exit_on_error=False)
    return bound.kwargs["settings"].model_dump(mode="json")


def printed_by(*arguments, status=0):
    """What a command prints with --json."""
    with redirect_stdout(io.StringIO()) as output:
        assert main([*map(str, arguments), "--json"]) == status, output.getvalue()
    return json.loads(output.getvalue())
