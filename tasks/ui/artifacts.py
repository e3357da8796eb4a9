"""Publishing to a flow run's page in Prefect. It is only ever a view, so a failure here never fails the run."""

import json
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from fastvideo_core.downsample import shortened
from fastvideo_core.files.backoff import describe
from tasks.runtime.prefect_server import is_embedded

log = logging.getLogger(__name__)

_LONGEST_CELL = 1000
_MARKUP = re.compile(r"""[^\w ,.:;()'"/=%+-]|\b_|_\b|://|www\.|^\W|^\d+[.)] """)


def watched_run() -> UUID | None:
    """Return the flow run that we are in, unless nobody could look at its page."""
    if "prefect" not in sys.modules or is_embedded():
        return None
    from prefect.runtime import flow_run

    return UUID(run) if (run := flow_run.get_id()) else None


class Artifact:
    """An item on the run's page. Make it in the flow or a task; any thread can then publish it, again and again."""

    def __init__(self, kind: str, key: str) -> None:
        self._kind, self._key = kind, "-".join(re.findall(r"[a-z0-9]+", key.lower()))
        self._run = watched_run()
        self._id: UUID | None = None

    def publish(self, data: Any, description: str) -> None:
        """Create or update it. `description` is Markdown."""
        if (run := self._run) is None:
            return
        from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate

        self._run = None  # a server that does not answer is waited for only once
        with _client() as client:
            content = {"data": data, "description": description}
            if self._id:
                client.update_artifact(self._id, ArtifactUpdate(**content))
            else:
                new = ArtifactCreate(type=self._kind, key=self._key, flow_run_id=run, **content)
                self._id = client.create_artifact(new).id
            self._run = run


def publish_table(key: str, rows: Sequence[dict[str, Any]], description: str) -> None:
    cells = [{name: _cell(value) for name, value in row.items()} for row in rows]
    Artifact("table", key).publish(json.dumps(cells), description)


def publish_markdown(key: str, paragraphs: Sequence[str], description: str) -> None:
    Artifact("markdown", key).publish("\n\n".join(paragraphs), description)


def literal(text: str) -> str:
    """Quote text for Markdown, on one line. Unlike backslashes, a code span also stops bare links."""
    text = _encodable(" ".join(text.split()))
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if text else ""


def command_block(command: str) -> str:
    fence = _fence(command, 3)
    return f"{fence}sh\n{_encodable(command)}\n{fence}"


def clear_artifacts() -> None:
    if run := watched_run():
        from prefect.client.schemas.filters import ArtifactFilter

        with _client() as client:
            for artifact in client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [run]})):
                client.delete_artifact(artifact.id)


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(ticks) + 1 for ticks in re.findall("`+", text))])


def _cell(value: Any) -> Any:
    """Quote a cell only if need be: one of Prefect's two UIs takes it as Markdown, and the other shows backticks."""
    if not isinstance(value, str):
        return value
    text = shortened(value, _LONGEST_CELL)
    return literal(text) if _MARKUP.search(text) else text


def _encodable(text: str) -> str:
    """Escape the surrogates of a file name that is not UTF-8, which the server refuses."""
    return text.encode(errors="backslashreplace").decode()


@contextmanager
def _client() -> Iterator[Any]:
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        try:
            yield client
        except Exception as error:  # noqa: BLE001 - whatever the server does, the work goes on
            log.warning("Could not publish to Prefect (%s).", describe(error))
