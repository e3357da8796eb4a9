"""Running one command: its output, its errors and its exit status."""

import json
import logging
import os
import sys
from collections import deque
from contextlib import nullcontext, redirect_stdout, suppress
from typing import Any

from pydantic import BaseModel

from fastvideo_core.errors import FvflowError, StoppedError, WorkError
from fastvideo_core.files.backoff import describe, is_storage_error
from fastvideo_core.process.scratch import remove_abandoned_folders
from fastvideo_core.summary import Summary as TypedSummary
from flows.cli import commands
from flows.cli.registry import COMMANDS, HELP_FLAGS, parse_arguments
from flows.cli.summaries import Summary
from tasks.runtime.quiet import turn_off_telemetry
from tasks.ui.progress import Bar
from tasks.ui.terminal import console, plain_lines

_INTERRUPTED = "Interrupted. Finished work is kept; run the command again."


class _Notices(logging.Handler):
    """What a command finds before its flow begins, the flow finds again, and that is said once."""

    def __init__(self) -> None:
        super().__init__()
        self._last = deque[str](maxlen=20)

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._last:
            self._last.append(message)
            console.print(f"note: {message}", style="yellow")


def execute(tokens: list[str]) -> int:
    as_json, verbose = "--json" in tokens, "--verbose" in tokens
    tokens = [token for token in tokens if token not in ("--json", "--verbose")]
    turn_off_telemetry()
    _set_up_logging(verbose=verbose)
    command = COMMANDS.get(tokens[0]) if tokens else None

    summary: Any
    typed = None
    try:
        summary, status = _summary_of(tokens, verbose=verbose), 0
        typed = summary if isinstance(summary, TypedSummary) else getattr(summary, "summary", None)
        summary = typed.as_dict() if typed else summary
    except FvflowError as error:
        typed = error.result
        summary, status = error.summary | {"error": str(error)}, error.exit_status
    except KeyboardInterrupt as interrupt:  # a flow may have noted what it saved
        summary, status = {"error": getattr(interrupt, "__notes__", [_INTERRUPTED])[-1]}, StoppedError.exit_status
    if summary is None:  # help or the version was shown
        return status

    if as_json:
        print(json.dumps(summary))
    elif typed:
        for line in plain_lines(typed.describe()):
            print(line, flush=True)
    elif command:
        with suppress(KeyError):  # a run that failed early has only part of its summary
            for line in command.describe(summary):
                print(line, flush=True)
    for warning in summary.get("warnings", []):
        console.print(f"warning: {warning}", style="yellow")
    if status:
        console.print(f"error: {summary['error']}", style="red")
    return status


def _summary_of(tokens: list[str], *, verbose: bool) -> Any:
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
            summary: Summary | BaseModel = call()
    except Exception as error:
        if verbose:
            console.print_exception()
        if is_storage_error(error):
            raise WorkError(f"{describe(error)}. Check the storage and your access to it, then run again.") from None
        raise
    return (
        summary.model_dump(mode="json")
        if isinstance(summary, BaseModel) and not isinstance(summary, TypedSummary)
        else summary
    )


def _set_up_logging(*, verbose: bool) -> None:
    ours = logging.getLogger("fastvideo_core")
    ours.handlers, ours.propagate = [_Notices()], False
    if not verbose:  # Prefect's log lines and tracebacks still reach its server
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
