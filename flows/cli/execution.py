"""Runs one command line of `fvflow`: calls the command, prints its summary or its error, and gives the exit status."""

import json
import logging
import os
import sys
from collections import deque
from contextlib import nullcontext, redirect_stdout

from fastvideo_core.errors import FvflowError, StoppedError, WorkError
from fastvideo_core.files.backoff import describe_error, is_storage_error
from fastvideo_core.process.scratch import remove_abandoned_folders
from fastvideo_core.summary import Summary
from flows.cli import commands
from flows.cli.registry import COMMANDS, HELP_FLAGS, parse_arguments
from flows.work.notifications import run_and_notify
from tasks.runtime.processes import turn_off_telemetry
from tasks.settings import NotifySettings
from tasks.ui.progress import Bar
from tasks.ui.terminal import console, plain_lines

_INTERRUPTED = "Interrupted. Finished work is kept; run the command again."


class _NoticePrinter(logging.Handler):
    """Prints the library's warnings, without repeats: a flow often warns of what its command has already found."""

    def __init__(self) -> None:
        super().__init__()
        self._recent = deque[str](maxlen=20)

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno == logging.DEBUG:  # only with --verbose
            console.print(self.format(record))
        elif message not in self._recent:
            self._recent.append(message)
            console.print(f"note: {message}", style="yellow")


def execute(tokens: list[str]) -> int:
    as_json = "--json" in tokens
    verbose = "--verbose" in tokens
    tokens = [token for token in tokens if token not in ("--json", "--verbose")]
    turn_off_telemetry()
    library_log = logging.getLogger("fastvideo_core")
    library_log.handlers = [_NoticePrinter()]
    library_log.propagate = False
    logging.getLogger("fastvideo_core.executor").setLevel(logging.DEBUG if verbose else logging.NOTSET)
    if not verbose:  # Prefect's log lines and tracebacks still reach its server
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")

    summary = failure = None
    try:
        summary = _run_command(tokens, verbose=verbose)
    except FvflowError as error:
        summary = error.result
        failure = error
    except KeyboardInterrupt as interrupt:  # training adds a note that names its last checkpoint
        failure = StoppedError(getattr(interrupt, "__notes__", [_INTERRUPTED])[-1])
    if summary or failure:  # there is neither after help or the version was shown
        _print_outcome(summary, failure, as_json=as_json)
    return failure.exit_status if failure else 0


def _print_outcome(summary: Summary | None, failure: FvflowError | None, *, as_json: bool) -> None:
    if as_json:
        fields = summary.as_dict_with_footer() if summary else {}
        if failure:
            fields = fields | {"error": str(failure)}
        print(json.dumps(fields))
    elif summary:
        for line in plain_lines(summary.describe()):
            print(line, flush=True)
        for line in plain_lines(summary.footer.describe() if summary.footer else ()):
            print(line, flush=True)
    for warning in summary.all_warnings() if summary else ():
        console.print(f"warning: {warning}", style="yellow")
    if failure:
        console.print(f"error: {failure}", style="red")


def _run_command(tokens: list[str], *, verbose: bool) -> Summary | None:
    """Run the command and return its summary, or print help or the version and return None."""
    named = [COMMANDS[token] for token in tokens if token in COMMANDS]
    if named and not HELP_FLAGS.isdisjoint(tokens):
        named[0].print_help(tokens)
        return None
    if not tokens or tokens[0] not in COMMANDS:  # the list of commands, the version, or a misspelled command
        parse_arguments(["--help" if token in HELP_FLAGS else token for token in tokens])()
        return None
    call = COMMANDS[tokens[0]].parse(tokens[1:])
    remove_abandoned_folders()
    try:
        with redirect_stdout(sys.stderr), nullcontext() if call.func is commands.serve else Bar(tokens[0]):
            settings = call.keywords.get("settings")
            if isinstance(settings, NotifySettings):  # a flow notifies too, but a refusal may come before the flow
                return run_and_notify(tokens[0], settings, call)
            summary: Summary = call()
    except Exception as error:
        if verbose:
            console.print_exception()
        if is_storage_error(error):
            remedy = "Check the storage and your access to it, then run again."
            raise WorkError(f"{describe_error(error)}. {remedy}") from None
        raise
    return summary
