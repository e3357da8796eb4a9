"""The Prefect server that the user configured, or else an embedded one for the length of a command."""

import os
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.backoff import describe
from fastvideo_core.files.locations import redact
from fastvideo_core.process.imports import lasting_imports
from tasks.runtime.ports import free_port
from tasks.runtime.processes import GRACE_SECONDS, python_child, tail

REPORTS_FOLDER = "FVFLOW_SERVED_REPORTS"  # in the environment of `fvflow serve`'s server and runs

_STARTUP_SECONDS = 300
_SERVER_SETTINGS = {
    "PREFECT_UI_ENABLED": "0",
    "PREFECT__SERVER_EPHEMERAL": "1",
    "PREFECT__SERVER_FINAL": "1",
    "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
}

_embedded: list[str] = []


def is_embedded() -> bool:
    """Whether runs go to a server without a UI, whose database ends with the command."""
    return bool(_embedded)


@contextmanager
def prefect_server(meanwhile: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Prefect's own temporary server would outlive a killed driver, and would write to the user's database."""
    with lasting_imports():
        from prefect.settings import PREFECT_API_URL, temporary_settings

    if url := PREFECT_API_URL.value():
        _check_reachable(url)
        yield
        return
    with _embedded_server() as url:
        with lasting_imports():
            import prefect.flow_engine  # noqa: F401 - slow, and the server is starting meanwhile

        meanwhile()
        with temporary_settings({PREFECT_API_URL: url()}):
            _embedded.append(url())
            try:
                yield
            finally:
                _embedded.clear()
                _flush_clients()


@contextmanager
def _embedded_server() -> Iterator[Callable[[], str]]:
    """Start a server on loopback with a database of its own. Call the result to wait for its API's URL."""
    with tempfile.TemporaryDirectory(prefix="fvflow-prefect-") as home:
        ours = {name: value for name, value in os.environ.items() if "DATABASE" not in name or "PREFECT" not in name}
        # Had it ended on a signal to the whole job, each of Prefect's calls would be retried for a minute.
        with loopback_server(free_port(), ours | _SERVER_SETTINGS | {"PREFECT_HOME": home}, Path(home), grace=0) as url:
            yield url


@contextmanager
def loopback_server(
    port: int, environment: Mapping[str, str], logs: Path, grace: float = GRACE_SECONDS
) -> Iterator[Callable[[], str]]:
    """Start a Prefect server. Call the result to wait until it answers, for its API's URL."""
    arguments = ["-m", "uvicorn", "--factory", "tasks.runtime.server_app:create_app", "--log-level", "warning"]
    arguments += ["--host", "127.0.0.1", "--port", str(port), "--timeout-graceful-shutdown", "1"]
    arguments += ["--app-dir", os.devnull]  # or a tasks.py in the working directory would be taken for our package
    log = logs / "server.log"
    with python_child(arguments, environment, log, grace) as process:

        def url() -> str:
            address, deadline = f"http://127.0.0.1:{port}/api", time.monotonic() + _STARTUP_SECONDS
            while process.poll() is not None or not _answers(address):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise WorkError(f"The Prefect server did not start, or has stopped:\n{tail(log)}")
                time.sleep(0.1)
            return address

        # An HTTP proxy cannot reach our loopback.
        os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", os.getenv("no_proxy") or os.getenv("NO_PROXY")]))
        yield url


def _answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


def _check_reachable(url: str) -> None:
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise RequestError(
                f"The Prefect server at {redact(url)} does not answer ({describe(error)}). Start it, or unset "
                "PREFECT_API_URL to use an embedded one."
            )


def _flush_clients() -> None:
    """Otherwise they would try at exit, when the server has gone."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=10)
    EventsWorker.drain_all(timeout=10)
