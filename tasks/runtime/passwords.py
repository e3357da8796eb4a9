"""The passwords of our Prefect servers, and how a user's commands find that of their own `fvflow serve`."""

import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from pydantic import ValidationError

from fastvideo_core.process.identity import ProcessIdentity, this_process

SERVER_PASSWORD = "PREFECT_SERVER_API_AUTH_STRING"  # the variable that Prefect's server reads
CLIENT_PASSWORD = "PREFECT_API_AUTH_STRING"  # the variable that its clients read

_LOCAL_API = re.compile(r"http://(?:127\.0\.0\.1|localhost):(\d+)/api/?")


class _RunningServer(ProcessIdentity):
    """A `fvflow serve`, which holds its port for as long as it lives."""

    password_file: Path


def new_password() -> str:
    """Return it as name:secret, the form of HTTP basic authentication. Prefect's login page takes all of that."""
    return f"fvflow:{secrets.token_hex(24)}"


@contextmanager
def announced(port: int, password_file: Path) -> Iterator[None]:
    """Within the block, this user's commands find the password. This process must hold the port."""
    record = _record_of(port)
    record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    record.write_text(_RunningServer(**this_process(), password_file=password_file).model_dump_json())
    try:
        yield
    finally:
        record.unlink(missing_ok=True)


def find_own_server(api_url: str) -> tuple[str, str] | None:
    """If this user's `fvflow serve` is running at `api_url`, return the URL to use and its generated password.

    That URL has 127.0.0.1 for localhost, which also names an IPv6 address where someone else could listen.
    """
    local = _LOCAL_API.fullmatch(api_url)
    if not local:
        return None
    port = int(local[1])
    with suppress(OSError, ValidationError):
        server = _RunningServer.model_validate_json(_record_of(port).read_bytes())
        # A killed server leaves its record behind, and its port to anyone.
        if server.is_on_this_machine and not server.has_ended:
            return f"http://127.0.0.1:{port}/api", server.password_file.read_text().strip()
    return None


def _record_of(port: int) -> Path:
    """The name has the host in it, since machines may share a home folder."""
    return platformdirs.user_data_path("fvflow") / "running" / f"{socket.gethostname()}-{port}.json"
