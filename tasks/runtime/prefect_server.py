"""Connects a command to the Prefect server that the user configured, and starts the server of `fvflow serve`.

That server has a password. A running `fvflow serve` writes a file by which the same user's commands find its password.
"""

import os
import re
import secrets
import socket
import sys
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import ValidationError

from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import describe_error
from fastvideo_core.files.locations import redact
from fastvideo_core.process.identity import ProcessIdentity, this_process
from fastvideo_core.process.lifetime import imports_without_gc
from tasks.runtime.processes import LOOPBACK, python_child, wait_until_ready

REPORTS_FOLDER = "FVFLOW_SERVED_REPORTS"  # in the environment of `fvflow serve`'s server and runs

SERVER_PASSWORD = "PREFECT_SERVER_API_AUTH_STRING"  # the variable that Prefect's server reads
CLIENT_PASSWORD = "PREFECT_API_AUTH_STRING"  # the variable that its clients read

_LOCAL_API = re.compile(r"http://(?:127\.0\.0\.1|localhost):(\d+)/api/?")


def configured_server() -> str | None:
    """Return the URL of the user's Prefect server, from the environment, a profile or any other source of Prefect's."""
    if not _may_have_settings():
        return None
    with imports_without_gc():
        from prefect.settings import PREFECT_API_URL

    url: str | None = PREFECT_API_URL.value()
    return url


def _may_have_settings() -> bool:
    """Say whether any source of Prefect's settings exists. Importing Prefect to ask it takes most of a second."""
    has_variable = any(name.upper().startswith(("PREFECT_API", "PREFECT_PROFILE")) for name in os.environ)
    home = os.path.expanduser(os.environ.get("PREFECT_HOME") or "~/.prefect")
    files = (".env", "prefect.toml", "pyproject.toml", f"{home}/profiles.toml")
    return "prefect" in sys.modules or has_variable or any(map(os.path.exists, files))


@contextmanager
def logged_in(url: str) -> Iterator[None]:
    """Use the configured server within the block. A password stays out of the environment, which children inherit."""
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    changes: dict[Any, str] = {}
    if own_server := find_own_server(url):
        own_url, password = own_server
        changes = {PREFECT_API_URL: own_url, PREFECT_API_AUTH_STRING: password}
        _bypass_proxy()
    with temporary_settings(changes):
        _check_access(url)
        yield


@contextmanager
def running_server(
    listeners: Sequence[socket.socket], environment: Mapping[str, str], logs: Path
) -> Iterator[Callable[[], str]]:
    """Start a Prefect server on open sockets. Yield a function that waits until it answers, and returns its local URL.

    Given only a port, the server would leave it free for seconds, in which another user could take its place.
    """
    descriptors = [listener.fileno() for listener in listeners]
    arguments = ["-m", "tasks.runtime.server_app", *map(str, descriptors)]
    address = f"http://{LOOPBACK}:{listeners[0].getsockname()[1]}/api"
    log = logs / "server.log"
    with python_child(arguments, environment, log, pass_fds=descriptors) as server:

        def url() -> str:
            wait_until_ready(server, lambda: _answers(address), "The Prefect server did not start, or has stopped", log)
            return address

        _bypass_proxy()
        yield url


def _bypass_proxy() -> None:
    """Exempt loopback from any HTTP proxy, which could not reach our server and must not see the password."""
    hosts = os.getenv("no_proxy") or os.getenv("NO_PROXY") or ""
    if hosts != "*" and LOOPBACK not in hosts.split(","):
        os.environ["no_proxy"] = f"{LOOPBACK},{hosts}".rstrip(",")


def _answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


def _check_access(url: str) -> None:
    with imports_without_gc():
        import httpx
        from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise RequestError(
                f"The Prefect server at {redact(url)} does not answer ({describe_error(error)}). Start it, or unset "
                "PREFECT_API_URL to run without one."
            )
        try:
            client.hello()  # unlike the health check, this needs the password
        except httpx.HTTPStatusError as refusal:
            if refusal.response.status_code == HTTPStatus.UNAUTHORIZED:
                raise RequestError(
                    f"The Prefect server at {redact(url)} wants a password that we do not have. Set {CLIENT_PASSWORD} "
                    "to it, or unset PREFECT_API_URL to run without a server. `fvflow serve` keeps its password in "
                    "the file `password` of its --state-dir."
                ) from None


class _RunningServer(ProcessIdentity):
    """A `fvflow serve`, which holds its port for as long as it lives."""

    password_file: Path


def new_password() -> str:
    """Generate a password as name:secret, the form of HTTP basic authentication that Prefect's login page takes."""
    return f"fvflow:{secrets.token_hex(24)}"


@contextmanager
def announce_server(port: int, password_file: Path) -> Iterator[None]:
    """Within the block, this user's commands find the password. This process must hold the port."""
    record = _announcement_file(port)
    record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    record.write_text(_RunningServer(**this_process(), password_file=password_file).model_dump_json())
    try:
        yield
    finally:
        record.unlink(missing_ok=True)


def find_own_server(api_url: str) -> tuple[str, str] | None:
    """If this user's `fvflow serve` is running at `api_url`, return the URL to use and its generated password.

    That URL has 127.0.0.1 in place of localhost, which also names an IPv6 address where someone else could listen.
    """
    local = _LOCAL_API.fullmatch(api_url)
    if not local:
        return None
    port = int(local[1])
    with suppress(OSError, ValidationError):
        server = _RunningServer.model_validate_json(_announcement_file(port).read_bytes())
        # A killed server leaves this file behind, and another user may since have taken its port.
        if server.is_on_this_machine and not server.has_ended:
            return f"http://127.0.0.1:{port}/api", server.password_file.read_text().strip()
    return None


def _announcement_file(port: int) -> Path:
    """Return the file that announces the server on a port. Its name has the host, since machines may share a home."""
    return platformdirs.user_data_path("fvflow") / "running" / f"{socket.gethostname()}-{port}.json"
