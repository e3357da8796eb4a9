"""`fvflow serve`: runs a Prefect server with its UI, a worker and our deployments, behind a password.

The server's database, password and logs are in a --state-dir that only this user can read.
"""

import itertools
import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
import psutil
from filelock import FileLock, Timeout

from fastvideo_core.config.file import read_config
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.locations import is_local
from fastvideo_core.files.storage import Storage
from fastvideo_core.process.lifetime import SAVING_SECONDS
from fastvideo_core.summary import Block, Summary
from flows.cli.shipped import shipped_folder
from flows.settings import ServeSettings
from tasks.runtime import prefect_server
from tasks.runtime.prefect_server import CLIENT_PASSWORD, REPORTS_FOLDER, SERVER_PASSWORD
from tasks.runtime.processes import LOOPBACK, listen_on, python_child, tail, wait_until_ready
from tasks.ui.banner import add_banner
from tasks.ui.terminal import console

POOL = "fvflow"

_POLLS_BETWEEN_DEAD_RUN_CHECKS = 10
_NOT_INHERITED = (
    "PREFECT_API_KEY",
    "PREFECT_PROFILE",
    "PREFECT_PROFILES_PATH",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL",
)
_DATABASE = "prefect.db"
_UI_FOLDER = "ui"
_ALL_ADDRESSES = "0.0.0.0"


class ServeSummary(Summary):
    """Where the server was, and where it keeps its state."""

    ui_url: str
    api_url: str
    state_dir: str

    def describe(self) -> Iterator[Block]:
        yield f"Stopped. The runs and settings are kept in {self.state_dir}."


def serve(settings: ServeSettings) -> ServeSummary:
    shipped_file = shipped_folder() / "prefect.yaml"
    file = Path(settings.deployments) if settings.deployments else shipped_file
    entries = read_config(file).get("deployments")
    if not entries:
        raise RequestError(f"{file} has no deployments. Start from a copy of {shipped_file}.")
    local_url = f"http://{LOOPBACK}:{settings.port}"
    ui = settings.public_url or local_url
    with _listening(settings) as listeners:
        folder = claim_state_folder(settings.state_dir)
        _point_prefect_at(local_url, ui, folder)
        with (
            suppress(KeyboardInterrupt),
            _lock_state_folder(folder),
            _set_password(folder, settings.port) as how_to_log_in,
            prefect_server.running_server(listeners, os.environ, folder) as wait_for_api,
        ):
            from tasks.runtime.dead_runs import crash_dead_runs  # Prefect reads its settings when it is imported

            wait_for_api()
            add_banner(folder / _UI_FOLDER)
            crash_dead_runs(idle_pool=POOL)
            with _start_worker(settings, file, entries, folder) as worker:
                console.print(f"UI: {ui}\nDatasets and runs: {ui}/pages/\nLogs: {folder}")
                if settings.host not in (None, LOOPBACK):
                    console.print(f"It listens on {settings.host} too, unencrypted. Let only your proxy reach that.")
                console.print(f"To use it from another shell: export PREFECT_API_URL={wait_for_api()}")
                console.print(f"{how_to_log_in}\nCtrl-C stops it.")
                for poll_count in itertools.count(1):
                    wait_for_api()  # raises if the server has stopped
                    if worker.poll() is not None:
                        raise WorkError(f"The Prefect worker has stopped:\n{tail(folder / 'worker.log')}")
                    if poll_count % _POLLS_BETWEEN_DEAD_RUN_CHECKS == 0:
                        crash_dead_runs()
                    time.sleep(2)
    return ServeSummary(ui_url=ui, api_url=f"{local_url}/api", state_dir=str(folder))


@contextmanager
def _listening(settings: ServeSettings) -> Iterator[list[socket.socket]]:
    """Listen on --host, and always on loopback, where the worker and this user's commands connect."""
    with ExitStack() as cleanup:
        listeners = []
        if settings.host != _ALL_ADDRESSES:
            listeners.append(cleanup.enter_context(listen_on(settings.port)))
        if settings.host and settings.host != LOOPBACK:
            remedy = "Give an address of this machine as --host, and a free --port."
            listeners.append(cleanup.enter_context(listen_on(settings.port, settings.host, remedy)))
        yield listeners


def _lock_state_folder(folder: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(folder / "serve.lock").acquire(timeout=0)
    except Timeout:
        raise RequestError(f"Another `fvflow serve` uses {folder}. Stop it, or choose another --state-dir.") from None


@contextmanager
def _set_password(folder: Path, port: int) -> Iterator[str]:
    """Give the password to the server, its worker and this process. Yield the text that tells how to log in."""
    if user_password := os.environ.get(SERVER_PASSWORD):
        os.environ[CLIENT_PASSWORD] = user_password
        yield f"The password is your {SERVER_PASSWORD}. Log in to the UI with it, and set {CLIENT_PASSWORD} to it."
        return
    file = password_file(folder)
    os.environ[SERVER_PASSWORD] = os.environ[CLIENT_PASSWORD] = file.read_text().strip()
    with prefect_server.announce_server(port, file):
        yield (
            f"The password is in {file}. Paste its whole line into the UI's login page.\n"
            "Your fvflow commands find it themselves. For `prefect` and your own flows:\n"
            f'  export {CLIENT_PASSWORD}="$(cat {shlex.quote(str(file))})"'
        )


@contextmanager
def _start_worker(
    settings: ServeSettings, file: Path, entries: list[Mapping[str, Any]], folder: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Start the worker, deploy the file, and say what is served and what is scheduled."""
    from prefect.client.orchestration import get_client

    from flows.cli.schedules import Schedules

    def has_pool() -> bool:
        return any(pool.name == POOL and pool.base_job_template for pool in client.read_work_pools())

    command = ["-m", "prefect", "worker", "start", "--pool", POOL, "--type", "process", "--install-policy", "never"]
    command += ["--limit", str(settings.limit)]
    with get_client(sync_client=True) as client:
        schedules = Schedules(client, entries, folder)
        if settings.nightly is False:
            schedules.turn_nightly_off()
        elif not settings.nightly and not settings.deployments and schedules.turn_off_inherited_nightly():
            console.print("The nightly's schedule is off now. An earlier release had turned it on unasked.")
        with python_child(command, os.environ, folder / "worker.log") as worker, _wait_for_checkpoints(worker):
            # The worker makes its own pool, since `prefect work-pool create` would fetch a list from GitHub.
            wait_until_ready(worker, has_pool, "The Prefect worker did not start", folder / "worker.log", interval=0.3)
            with schedules.preserve_on_off_state():
                _deploy(client, file, entries, folder, keep_edits=not settings.deployments)
            if settings.nightly:
                schedules.turn_nightly_on()
            elif settings.nightly is False:  # again, since the user's own file may just have turned it on
                schedules.turn_nightly_off()
            names = sorted(deployment.name for deployment in client.read_deployments())
            console.print(f"Serving {', '.join(names)}.\n{schedules.describe()}")
            yield worker


@contextmanager
def _wait_for_checkpoints(worker: subprocess.Popen[bytes]) -> Iterator[None]:
    """When the block ends, stop any training and wait for its checkpoint. The Prefect worker would not wait."""
    try:
        yield
    finally:
        ranks = []
        descendants = psutil.Process(worker.pid).children(recursive=True) if worker.poll() is None else []
        for process in descendants:
            with suppress(psutil.Error):
                # Both ranks and torchrun end their command with `fastvideo_core.training SETTINGS`. Pick the ranks.
                if process.cmdline()[-2:-1] == ["fastvideo_core.training"] and "LOCAL_RANK" in process.environ():
                    process.terminate()
                    ranks.append(process)
        if ranks:
            console.print("Stopping. Training first ends its step and saves; a second signal ends it at once.")
            psutil.wait_procs(ranks, SAVING_SECONDS)


def _point_prefect_at(local_url: str, ui: str, folder: Path) -> None:
    """Aim this process and its children at our server. The user's own profile and database are left alone."""
    for name in list(os.environ):
        if name in _NOT_INHERITED or (name.startswith("PREFECT_") and "DATABASE" in name):
            del os.environ[name]
    os.environ.update(
        PREFECT_HOME=str(folder),
        PREFECT_API_URL=f"{local_url}/api",
        PREFECT_UI_URL=ui,
        PREFECT_SERVER_UI_API_URL="/api",
        PREFECT_SERVER_UI_STATIC_DIRECTORY=str(folder / _UI_FOLDER),  # the default is within the installed package
        # By default, Prefect would accept requests from any web page in the user's browser.
        PREFECT_SERVER_CORS_ALLOWED_ORIGINS=ui,
    )
    if ui != local_url:  # so that a redirect keeps the scheme of a proxy on another machine. It grants no access
        os.environ.setdefault("FORWARDED_ALLOW_IPS", "*")
    (folder / "reports").mkdir(exist_ok=True)
    os.environ[REPORTS_FOLDER] = str(folder / "reports")
    os.environ.setdefault("PREFECT_WORKER_QUERY_SECONDS", "2")


def _deploy(client: Any, file: Path, entries: list[Mapping[str, Any]], folder: Path, *, keep_edits: bool) -> None:
    """Deploy the file. With `keep_edits`, a deployment that exists keeps its parameters and schedule."""
    from prefect.client.schemas.actions import DeploymentUpdate
    from prefect.flows import load_flow_from_entrypoint

    deployments = client.read_deployments() if keep_edits else []
    existing = {(deployment.name, deployment.entrypoint): deployment.id for deployment in deployments}
    missing = []
    for entry in entries:
        if keep_edits and (entry["name"], entry["entrypoint"]) in existing:
            form = load_flow_from_entrypoint(entry["entrypoint"]).parameters.model_dump_for_openapi()
            update = DeploymentUpdate(parameter_openapi_schema=form)
            client.update_deployment(existing[entry["name"], entry["entrypoint"]], update)
        else:
            missing.append(entry.get("name"))
    if not missing:
        return
    command = [sys.executable, "-P", "-m", "prefect", "--no-prompt", "deploy", f"--prefect-file={file}"]
    command += [f"--name={name}" for name in missing] if existing else ["--all"]
    result = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if result.returncode:
        cause = "\n".join((result.stdout + result.stderr).splitlines()[-8:])
        raise RequestError(f"Prefect could not deploy {file}:\n{cause}")


def claim_state_folder(location: str | None) -> Path:
    """Create the state folder, or make an existing one private. A folder that holds other files is refused."""
    if location and not is_local(location):
        raise RequestError("The server's database must be on a disk. Give a folder as --state-dir.")
    folder = Path(location or platformdirs.user_data_path("fvflow") / "serve").absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if location:
        Storage(str(folder)).check_is_ours("`fvflow serve`", lambda names: _DATABASE in names, "--state-dir")
    _make_private(folder)
    if not (folder / _DATABASE).exists():
        (folder / _DATABASE).touch(mode=0o600)  # SQLite takes an empty file, and gives its journals the same mode
    for file in folder.glob(f"{_DATABASE}*"):
        _make_private(file)
    return folder


def password_file(folder: Path) -> Path:
    """Return the file that holds the server's password, which is generated at the first start."""
    file = folder / "password"
    file.touch(mode=0o600)
    _make_private(file)
    if not file.read_text().strip():
        file.write_text(f"{prefect_server.new_password()}\n")
    return file


def _make_private(path: Path) -> None:
    if path.stat().st_uid != os.getuid():
        raise RequestError(f"{path} belongs to another user. Give a new folder as --state-dir.")
    path.chmod(0o700 if path.is_dir() else 0o600)
    if path.stat().st_mode & 0o077:
        raise RequestError(
            f"The filesystem of {path} cannot close it to other users. Give a --state-dir on another disk."
        )
