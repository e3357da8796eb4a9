"""The flow runs of this process that have a page, and what they write to its Logs tab."""

import contextvars
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from uuid import UUID

from fastvideo_core.files.text import printable, storable
from tasks.runtime.prefect_server import is_embedded


@dataclass(eq=False)
class Run:
    """A flow run that somebody may be looking at."""

    id: UUID
    shows_stages: bool  # whether its page repeats what those of its subflows show
    context: contextvars.Context = field(default_factory=contextvars.copy_context)  # which has Prefect's settings
    warnings: dict[str, None] = field(default_factory=dict)
    stages: dict[str, UUID] = field(default_factory=dict)  # its subflow runs, by their stage's name


_open: list[Run] = []


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


_FORWARDING = _Warnings(logging.WARNING)


@contextmanager
def shown(name: str, id: UUID, *, shows_stages: bool) -> Iterator[None]:
    """Within the block, artifacts, progress and the library's warnings go to this run's page."""
    if is_embedded():
        yield
        return
    for outer in _open[-1:]:
        outer.stages[name] = id
    _open.append(run := Run(id, shows_stages))
    logging.getLogger("fastvideo_core").addHandler(_FORWARDING)
    try:
        yield
    finally:
        _open.remove(run)
        if not _open:
            logging.getLogger("fastvideo_core").removeHandler(_FORWARDING)


def watched_runs() -> list[Run]:
    """Return the run that we are in, and then those around it that show their stages; or none, if none has a page."""
    return [*_open[-1:], *(run for run in _open[:-1] if run.shows_stages)]


def warn(text: str) -> None:
    """Log a warning, and keep it for the run's list of them. A run gets each only once."""
    for run in watched_runs():
        if text not in run.warnings:
            run.warnings[text] = None
            _log(run, text, logging.WARNING)


def log_line(text: str) -> None:
    for run in watched_runs():
        _log(run, text, logging.INFO)


def _log(run: Run, text: str, level: int) -> None:
    """Past Prefect's run logger, which would print what the terminal has shown already."""
    from prefect.logging.handlers import APILogHandler

    record = logging.LogRecord("prefect.flow_runs", level, "", 0, printable(storable(text)), None, None)
    record.flow_run_id = run.id
    run.context.copy().run(APILogHandler().handle, record)
