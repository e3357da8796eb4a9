"""The Ray cluster that the user named, or else an embedded one. Neither is touched until there is work for it."""

import contextlib
import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.backoff import describe
from fastvideo_core.hosting import Host
from tasks.runtime.processes import python_child, tail
from tasks.runtime.quiet import RAY_ON_LOOPBACK, turn_off_telemetry
from tasks.settings import ClusterSettings, RaySettings

_STARTUP_SECONDS = 300
_LONGEST_TEMP_DIR = 20  # Ray puts Unix sockets below it, and their paths may have 107 bytes


@dataclass(frozen=True)
class Sizing:
    actors: int
    gpus: float  # each
    cpus: float
    threads: int


class Cluster:
    def __init__(self, address: str | None, cleanup: ExitStack) -> None:
        self.is_embedded = address in (None, "local")
        self._address, self._cleanup = address, cleanup
        self._embedded_address: Callable[[], str] | None = None
        self._spare: tuple[str, float, Any] | None = None

    def start(self) -> None:
        """Begin starting an embedded Ray, without waiting for it."""
        if self.is_embedded and self._embedded_address is None:
            self._embedded_address = self._cleanup.enter_context(embedded_ray())

    def connect(self) -> None:
        self.start()
        import ray

        if ray.is_initialized():
            return
        address = self._embedded_address() if self._embedded_address else self._reachable_address()
        on_terminate = signal.getsignal(signal.SIGTERM)
        # Ray puts the driver's working directory first on its workers' import path, where it could shadow a package.
        with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
            try:
                ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
                raise RequestError(f"Cannot join the Ray cluster at {address}: {describe(error)}") from None
        self._cleanup.callback(ray.shutdown)
        if threading.current_thread() is threading.main_thread():  # Ray's handler would abort instead of cleaning up
            signal.signal(signal.SIGTERM, on_terminate)

    def start_spare(self, settings: ClusterSettings, worker: str) -> None:
        """Start the first actor of the next pool, which spends seconds on its imports while other things start."""
        sizing = self.size(settings, 1)
        import ray

        actor: Any = ray.remote(Host).options(num_gpus=sizing.gpus, num_cpus=0).remote(os.environ.get("HOME"))
        actor.prepare.remote(worker, sizing.threads, sizing.gpus > 0)
        self._spare = worker, sizing.gpus, actor

    def take_spare(self, worker: str, gpus: float) -> Any:
        """None if there is no spare that suits. One that does not is let go, which ends it."""
        spare, self._spare = self._spare, None
        return spare[2] if spare and spare[:2] == (worker, gpus) else None

    def size(self, settings: ClusterSettings, jobs: int) -> Sizing:
        """Refuses at once what Ray would wait for without end."""
        self.connect()
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not nodes:
            raise RequestError("The Ray cluster has no node with CPUs for actors. Start its workers first.")
        total = sum(node.get("GPU", 0) for node in nodes)
        gpus = float(total > 0) if settings.gpus_per_worker is None else settings.gpus_per_worker
        room = int(total * int(1 / gpus + 1e-6)) if gpus else None
        if room is not None and (settings.workers or 1) > room:
            raise RequestError(
                f"{settings.workers or 1} workers of {gpus:g} GPU each do not fit the cluster's {total:g} GPUs. "
                "Lower --workers or --gpus-per-worker (0 runs on CPUs), or add nodes."
            )
        actors = min(settings.workers or room or len(nodes), jobs)
        usable = [node for node in nodes if node.get("GPU") or not gpus]
        cpus_each = min(node["CPU"] for node in usable) / -(-actors // len(usable))
        # GPUs alone place the actors that have them. The others reserve half of their share, to leave room for spares.
        return Sizing(actors, gpus, 0 if gpus else min(1, int(cpus_each * 50) / 100), max(1, int(cpus_each)))

    def _reachable_address(self) -> str:
        assert self._address is not None
        host, _, port = self._address.rpartition("://")[2].rpartition(":")
        if port.isdigit():
            try:
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            except OSError as error:
                raise RequestError(
                    f"No Ray cluster answers at {self._address} ({error}). Check --ray-address, or give `local`."
                ) from None
        return self._address


_open: list[Cluster] = []


@contextmanager
def ray_cluster(settings: RaySettings) -> Iterator[Cluster]:
    """A flow within another shares the outer one's cluster."""
    if _open:
        yield _open[0]
        return
    turn_off_telemetry()
    with ExitStack() as cleanup:
        _open.append(Cluster(settings.ray_address or os.environ.get("RAY_ADDRESS"), cleanup))
        cleanup.callback(_open.clear)
        yield _open[0]


def private_home(folder: Path) -> dict[str, str]:
    """The environment under which Ray's own processes stay on this machine."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return RAY_ON_LOOPBACK | {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase(), "RAY_TMPDIR": str(folder)}


@contextmanager
def embedded_ray() -> Iterator[Callable[[], str]]:
    """Call the result to wait for Ray's address."""
    # The driver's Ray reads these when it is imported. The token keeps other users of this machine out.
    if "ray" in sys.modules and not RAY_ON_LOOPBACK.items() <= os.environ.items():
        raise RequestError("Ray was imported too early for an embedded one to stay on loopback. Give a ray_address.")
    os.environ.update(RAY_ON_LOOPBACK, RAY_AUTH_MODE="token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    short = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_DIR else "/tmp"
    with tempfile.TemporaryDirectory(prefix="fvr", dir=short, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        with python_child(
            ["-m", "tasks.runtime.ray_head", name], os.environ | private_home(folder), folder / "log"
        ) as head:

            def address() -> str:
                deadline = time.monotonic() + _STARTUP_SECONDS
                while not (folder / "address").exists():
                    if head.poll() is not None or time.monotonic() > deadline:
                        raise WorkError(f"The embedded Ray did not start:\n{tail(folder / 'log')}")
                    time.sleep(0.1)
                return (folder / "address").read_text()

            yield address
