"""Publishing to a flow run's page in Prefect. It is only ever a view, so a failure here never fails the run."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from uuid import UUID

from fastvideo_core.downsample import shortened
from fastvideo_core.files.backoff import describe
from fastvideo_core.files.text import storable
from tasks.ui.runs import watched_runs

log = logging.getLogger(__name__)

_LONGEST_CELL = 1000
_MARKUP = re.compile(r"""[^\w ,.:;()'"/=%+-]|\b_|_\b|://|www\.|^\W|^\d+[.)] """)


class Artifact:
    """An item on the run's page. Make it in the flow or a task; any thread can then publish it, again and again."""

    def __init__(self, kind: str, key: str, *, only_here: bool = False) -> None:
        """Unless `only_here`, it is on a pipeline's page as well as on its stage's."""
        self._kind, self._key = kind, "-".join(re.findall(r"[a-z0-9]+", key.lower()))
        self._ids: dict[UUID, UUID | None] = {run.id: None for run in watched_runs()[: 1 if only_here else None]}

    def publish(self, data: Any, description: str) -> None:
        """Create or update it. `description` is Markdown."""
        if not (ids := self._ids):
            return
        from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate

        self._ids = {}  # a server that does not answer is waited for only once
        with _client() as client:
            content = {"data": data, "description": description}
            for run, id in ids.items():
                if id:
                    client.update_artifact(id, ArtifactUpdate(**content))
                else:
                    new = ArtifactCreate(type=self._kind, key=self._key, flow_run_id=run, **content)
                    ids[run] = client.create_artifact(new).id
            self._ids = ids


def publish_table(key: str, rows: Sequence[dict[str, Any]], description: str) -> None:
    cells = [{name: _cell(value) for name, value in row.items()} for row in rows]
    Artifact("table", key).publish(json.dumps(cells), description)


def publish_markdown(key: str, paragraphs: Sequence[str], description: str, *, only_here: bool = False) -> None:
    Artifact("markdown", key, only_here=only_here).publish("\n\n".join(paragraphs), description)


def literal(text: str) -> str:
    """Quote text for Markdown, on one line. Unlike backslashes, a code span also stops bare links."""
    text = storable(" ".join(text.split()))
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if text else ""


def command_block(command: str) -> str:
    fence = _fence(command, 3)
    return f"{fence}sh\n{storable(command)}\n{fence}"


def deployment_url(name: str) -> str | None:
    """Return the address of a deployment's page, if the server has it."""
    from prefect.exceptions import ObjectNotFound
    from prefect.utilities.urls import url_for

    if watched_runs():
        with _client() as client, suppress(ObjectNotFound):
            return url_for("deployment", client.read_deployment_by_name(name).id)
    return None


def clear_artifacts() -> None:
    for run in watched_runs()[:1]:
        from prefect.client.schemas.filters import ArtifactFilter

        with _client() as client:
            for artifact in client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [run.id]})):
                client.delete_artifact(artifact.id)


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(ticks) + 1 for ticks in re.findall("`+", text))])


def _cell(value: Any) -> Any:
    """Quote a cell only if need be: one of Prefect's two UIs takes it as Markdown, and the other shows backticks."""
    if not isinstance(value, str):
        return value
    text = shortened(value, _LONGEST_CELL)
    return literal(text) if _MARKUP.search(text) else text


@contextmanager
def _client() -> Iterator[Any]:
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        try:
            yield client
        except Exception as error:  # noqa: BLE001 - whatever the server does, the work goes on
            log.warning("Could not publish to Prefect (%s).", describe(error))
