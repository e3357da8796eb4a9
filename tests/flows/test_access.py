"""Tests access control for the Prefect servers that fvflow starts: passwords, file modes and listening addresses."""

import json
import os
import stat
import sys
from contextlib import suppress

import psutil
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from fastvideo_core.errors import RequestError
from flows.cli.serve import claim_state_folder, password_file
from tasks.runtime.prefect_server import announce_server, find_own_server, logged_in
from tests.support.datasets import build
from tests.support.deployments import Server, fvflow_serve, stopped_afterwards
from tests.support.media import sidecar_folder
from tests.support.processes import EMBEDDED, Run, as_flags, marked
from tests.support.s3 import free_port
from tests.support.training import ENDLESS, QUICK
from tests.support.web import http_status

ANNOUNCE_THEN_CRASH_SCRIPT = """
import os, sys
from tasks.runtime.prefect_server import announce_server

with announce_server(int(sys.argv[1]), sys.argv[2]):
    os._exit(0)
"""


def permissions(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("path", "body"), [("/api/deployments/filter", b"{}"), ("/reports/private.html", None), ("/pages/", None)]
)
def test_serve_requires_its_password_for_the_api_and_reports(served, path, body):
    (served.state / "reports/private.html").write_text("captions")
    url = served.url.removesuffix("/api") + path
    password = (served.state / "password").read_text().strip()
    assert http_status(url, body=body) == 401
    assert http_status(url, Server(served.url, "fvflow:wrong").headers, body) == 401
    assert http_status(url, Server(served.url, password).headers, body) == 200


@pytest.mark.parametrize(
    "path",
    ["events/in", "events/out", "logs/out", "task_runs/subscriptions/scheduled", "work_pools/fvflow/workers/connect"],
)
def test_a_websocket_without_the_password_is_closed(served, path):
    with connect(f"{served.url.replace('http', 'ws')}/{path}", subprotocols=["prefect"], proxy=None) as websocket:
        websocket.send(json.dumps({"type": "auth", "token": None}))
        with pytest.raises(ConnectionClosed):
            websocket.recv()


def test_serve_prints_the_path_of_its_password_file_at_startup(served):
    assert str(served.state / "password") in served.run.stderr_so_far()


def test_password_does_not_leak_into_output_command_lines_or_other_files(served):
    secret = served.password.partition(":")[2]
    assert secret not in served.run.stderr_so_far()
    for process in marked(served.mark):
        with suppress(psutil.NoSuchProcess):
            assert secret not in " ".join(process.cmdline())
    files = [file for file in served.state.iterdir() if file.is_file()]
    assert [file.name for file in files if secret.encode() in file.read_bytes()] == ["password"]


def test_state_folder_of_a_running_server_is_readable_only_by_its_owner(served):
    assert permissions(served.state) == 0o700
    assert {permissions(file) for file in [served.state / "password", *served.state.glob("prefect.db*")]} == {0o600}


def test_state_folder_from_an_earlier_release_is_made_private_and_keeps_its_database(tmp_path):
    database = tmp_path / "prefect.db"
    database.write_bytes(b"runs")
    database.chmod(0o644)
    tmp_path.chmod(0o755)
    claim_state_folder(str(tmp_path))
    assert permissions(tmp_path) == 0o700
    assert permissions(database) == 0o600
    assert database.read_bytes() == b"runs"


def test_folder_with_unrelated_files_is_refused_as_a_state_folder(tmp_path):
    (tmp_path / "server.log").write_text("mine")
    tmp_path.chmod(0o755)
    with pytest.raises(RequestError, match="new or empty --state-dir"):
        claim_state_folder(str(tmp_path))
    assert permissions(tmp_path) == 0o755


def test_another_users_state_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(RequestError, match="belongs to another user"):
        claim_state_folder(str(tmp_path))


def test_a_state_folder_keeps_its_password(tmp_path):
    first = password_file(tmp_path).read_text()
    assert password_file(tmp_path).read_text() == first


def test_deleting_the_password_file_generates_a_new_password(tmp_path):
    first = password_file(tmp_path).read_text()
    (tmp_path / "password").unlink()
    assert password_file(tmp_path).read_text() != first


@pytest.fixture
def announced_port(tmp_path):
    """Register a server with the password `me:secret` as the user's own, and yield its port."""
    (tmp_path / "password").write_text("me:secret\n")
    port = free_port()
    with announce_server(port, tmp_path / "password"):
        yield port


@pytest.mark.parametrize("url", ["http://127.0.0.1:{}/api", "http://localhost:{}/api/"])
def test_the_password_is_found_for_the_users_own_server(announced_port, url):
    assert find_own_server(url.format(announced_port)) == (f"http://127.0.0.1:{announced_port}/api", "me:secret")


@pytest.mark.parametrize(
    "url", ["http://example.test:{}/api", "http://127.0.0.1:{}/api@example.test", "http://127.0.0.1:1{}/api"]
)
def test_the_password_is_not_found_for_another_server(announced_port, url):
    assert find_own_server(url.format(announced_port)) is None


def test_the_password_is_not_found_once_its_server_was_killed(tmp_path):
    port = free_port()
    assert (
        Run(port, password_file(tmp_path), program=(sys.executable, "-c", ANNOUNCE_THEN_CRASH_SCRIPT)).finish().status
        == 0
    )
    assert find_own_server(f"http://127.0.0.1:{port}/api") is None


def test_command_logs_in_to_the_users_own_server_despite_another_configured_password(served):
    from prefect.client.orchestration import get_client
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    configured = {PREFECT_API_URL: served.url, PREFECT_API_AUTH_STRING: "for:another-server"}
    with temporary_settings(configured), logged_in(served.url), get_client(sync_client=True) as client:
        assert client.read_work_pool("fvflow").type == "process"


def test_command_without_the_password_is_told_to_set_the_auth_variable(served, tmp_path, monkeypatch):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))  # as for another user
    with (
        temporary_settings({PREFECT_API_URL: served.url}),
        pytest.raises(RequestError, match="Set PREFECT_API_AUTH_STRING"),
        logged_in(served.url),
    ):
        pass


@pytest.mark.slow
def test_the_users_own_password_is_used_and_not_stored(tmp_path):
    with fvflow_serve(tmp_path, EMBEDDED | {"PREFECT_SERVER_API_AUTH_STRING": "me:my-own"}) as server:
        assert Server(server.url, "me:my-own").is_deployed()
        assert http_status(f"{server.url}/deployments/filter", body=b"{}") == 401
    assert not (server.state / "password").exists()
    assert "my-own" not in server.run.result.stderr


@pytest.mark.slow
def test_two_nodes_on_one_machine_listen_only_on_loopback(tmp_path, prefect_url):
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "data")
    options = {"data_path": tmp_path / "data", "output_dir": tmp_path / "run", "nnodes": 2}
    run = Run("train", *as_flags(QUICK | ENDLESS | options), env=EMBEDDED | {"PREFECT_API_URL": prefect_url})
    metrics = tmp_path / "run/metrics.jsonl"
    with stopped_afterwards(run):
        run.wait_for(lambda: metrics.exists() and metrics.stat().st_size)
        sockets = [each for process in marked(run.mark) for each in process.net_connections()]
    listening = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}
    assert listening == {"127.0.0.1"}
    assert run.result.status == 130, run.result.stderr
