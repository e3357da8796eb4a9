"""Tracks the flow runs of this process that have a page in Prefect, and publishes logs and artifacts to those pages.

A page is only a view, so a failure to publish never fails the run.
"""

import contextvars
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from fastvideo_core.files.backoff import describe_error
from fastvideo_core.files.text import printable, storable
from tasks.ui.wording import FormWording, without_backticks

log = logging.getLogger(__name__)


@dataclass(eq=False)
class WatchedRun:
    """A flow run on a Prefect server, where somebody may be looking at its page."""

    id: UUID
    shows_stages: bool  # whether its page repeats the logs and artifacts of its subflows
    wording: FormWording | None = None  # if it, or the job of which it is a stage, was started from a form
    # Prefect keeps its settings in context variables. With this copy, any thread can log to the run's server.
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    warnings: dict[str, None] = field(default_factory=dict)
    stages: dict[str, UUID] = field(default_factory=dict)  # its subflow runs, by their stage's name
    kept: dict[str, UUID] = field(default_factory=dict)  # the artifacts of an earlier attempt, by their key
    has_live_page: bool = False  # whether `fvflow serve` shows its folder, and takes its progress


_open_runs: list[WatchedRun] = []


class _WarningForwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


_FORWARDER = _WarningForwarder(logging.WARNING)


@contextmanager
def publish_to_page(name: str, id: UUID, *, shows_stages: bool, wording: FormWording | None) -> Iterator[None]:
    """Within the block, artifacts, progress and the library's warnings go to this run's page."""
    if _open_runs:
        _open_runs[-1].stages[name] = id
        of_job = _open_runs[-1].wording
        wording = of_job.for_stage(name) if of_job else None
    run = WatchedRun(id, shows_stages, wording)
    _open_runs.append(run)
    logging.getLogger("fastvideo_core").addHandler(_FORWARDER)
    try:
        yield
    finally:
        _open_runs.remove(run)
        if not _open_runs:
            logging.getLogger("fastvideo_core").removeHandler(_FORWARDER)


def current_run() -> WatchedRun | None:
    """Return the innermost flow run, or None if no server shows it."""
    return _open_runs[-1] if _open_runs else None


def watched_runs(*, only_here: bool = False) -> list[WatchedRun]:
    """Return the current run, and unless `only_here`, the enclosing runs that show their stages."""
    return [*_open_runs[-1:], *(run for run in _open_runs[:-1] if run.shows_stages and not only_here)]


def worded_for_page(message: str) -> str:
    """Return an error or a warning as the current run's page shows it."""
    wording = _open_runs[-1].wording if _open_runs else None
    return without_backticks(wording.reword(message) if wording else message)


def warn(text: str) -> None:
    """Log a warning to each watched run that has not had it yet, and keep it for that run's list of warnings."""
    text = worded_for_page(text)
    for run in watched_runs():
        if text not in run.warnings:
            run.warnings[text] = None
            _log(run, text, logging.WARNING)


def log_line(text: str, level: int = logging.INFO, *, only_here: bool = False) -> None:
    for run in watched_runs(only_here=only_here):
        _log(run, text, level)


def _log(run: WatchedRun, text: str, level: int) -> None:
    """Send a log line straight to the server. Prefect's run logger would print it to the terminal a second time."""
    from prefect.logging.handlers import APILogHandler

    record = logging.LogRecord("prefect.flow_runs", level, "", 0, printable(storable(text)), None, None)
    record.flow_run_id = run.id
    run.context.copy().run(APILogHandler().handle, record)


class Artifact:
    """An item on the run's page. Create it within the flow or a task; any thread can then publish and update it."""

    def __init__(self, kind: str, key: str, *, only_here: bool = False) -> None:
        """Unless `only_here` is set, the artifact of a stage also appears on the page of its pipeline."""
        self._kind = kind
        self._key = "-".join(re.findall(r"[a-z0-9]+", key.lower()))
        runs = watched_runs(only_here=only_here)
        self._ids: dict[UUID, UUID | None] = {run.id: run.kept.pop(self._key, None) for run in runs}  # in each run

    def publish(self, data: Any, description: str) -> None:
        """Create or update the artifact. `description` is Markdown."""
        ids = self._ids
        if not ids:
            return
        from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate

        self._ids = {}  # stays empty if `_client` swallows an error below, so that later calls return early
        with _client() as client:
            content = {"data": data, "description": description}
            for run, id in ids.items():
                if id:
                    client.update_artifact(id, ArtifactUpdate(**content))
                else:
                    new = ArtifactCreate(type=self._kind, key=self._key, flow_run_id=run, **content)
                    ids[run] = client.create_artifact(new).id
            self._ids = ids


def run_url() -> str | None:
    """Return the address of the current run's page, if it has one."""
    if not _open_runs:
        return None
    from prefect.utilities.urls import url_for

    return url_for("flow-run", _open_runs[-1].id)


def deployment_url(name: str) -> str | None:
    """Return the address of a deployment's page, if the server has it."""
    from prefect.exceptions import ObjectNotFound
    from prefect.utilities.urls import url_for

    if watched_runs():
        with _client() as client, suppress(ObjectNotFound):
            return url_for("deployment", client.read_deployment_by_name(name).id)
    return None


def set_label(name: str, value: str) -> None:
    if run := current_run():
        with _client() as client:
            client.update_flow_run_labels(run.id, {name: value})


def clear_artifacts() -> None:
    """Remove an earlier attempt's artifacts. Previews stay until they are replaced, since only new rows get any."""
    if run := current_run():
        from prefect.client.schemas.filters import ArtifactFilter

        with _client() as client:
            for artifact in client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [run.id]})):
                if artifact.key == "previews":
                    run.kept[artifact.key] = artifact.id
                else:
                    client.delete_artifact(artifact.id)


@contextmanager
def _client() -> Iterator[Any]:
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        try:
            yield client
        except Exception as error:  # noqa: BLE001 - whatever the server does, the work goes on
            log.warning("Could not publish to Prefect (%s).", describe_error(error))
