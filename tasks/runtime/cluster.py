"""Connects to the Ray cluster that the user named, or starts an embedded one, but only once there is work for it."""

import importlib.util
import logging
import os
import secrets
import signal
import site
import socket
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import describe_error
from fastvideo_core.files.locations import redact
from fastvideo_core.process.actor import WorkerActor
from fastvideo_core.process.lifetime import imports_without_gc
from fastvideo_core.process.scratch import SHORT_PARENT, ScratchFolder
from fastvideo_core.summary import format_count
from tasks.runtime.processes import RAY_ON_LOOPBACK, listen_on, python_child, turn_off_telemetry, wait_until_ready
from tasks.runtime.sizing import Resources, Sizing, actors_on_gpus, has_autoscaler, request_nodes, size_pool
from tasks.settings import ClusterSettings, RaySettings

log = logging.getLogger("fastvideo_core.cluster")

PROGRESS_GROUP = "progress"  # the concurrency group in which an actor reports progress during a call

_METRICS_PORT = "FVFLOW_RAY_METRICS_PORT"
_MAX_TEMP_DIR_LENGTH = 16  # Ray puts Unix sockets below it, and their paths may have 107 bytes


@cache
def actor_class() -> Any:
    """Create the actor class once. Ray sends each new class to its head, and kills the driver if the head has ended."""
    import ray

    options: dict[str, Any] = {"concurrency_groups": {PROGRESS_GROUP: 1}}
    return ray.remote(**options)(WorkerActor)


class Cluster:
    """The Ray that a flow runs on, which is started or joined only when it is needed."""

    def __init__(self, address: str | None, cleanup: ExitStack) -> None:
        self.is_embedded = address in (None, "local")
        # An embedded Ray runs under a private HOME. Its actors switch back to the user's, which is this one.
        self.home = os.environ.get("HOME") if self.is_embedded else None
        self._address = address
        self._cleanup = cleanup
        self._embedded_address: Callable[[], str] | None = None
        self._connection = ExitStack()
        self._unmet_requests: set[str] = set()
        self._logged_warnings: set[str] = set()

    def start(self) -> None:
        """Begin starting an embedded Ray, without waiting for it."""
        if self.is_embedded and self._embedded_address is None:
            self._embedded_address = self._cleanup.enter_context(embedded_ray())

    def connect(self) -> None:
        self.start()
        with imports_without_gc():
            import ray

        if ray.is_initialized():
            return
        address = self._embedded_address() if self._embedded_address else self._reachable_address()
        on_terminate = signal.getsignal(signal.SIGTERM)
        # Ray puts the driver's working directory first on its workers' import path, where it could shadow a package.
        # A temporary folder will not do: once it is gone, another user could put modules at its path.
        with chdir(sysconfig.get_path("stdlib")):
            try:
                ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                raise RequestError(f"Cannot join the Ray cluster at {address}: {describe_error(error)}") from None
        self._connection.callback(ray.shutdown)
        self._cleanup.callback(self.disconnect)
        if threading.current_thread() is threading.main_thread():  # Ray's handler would abort instead of cleaning up
            signal.signal(signal.SIGTERM, on_terminate)

    def disconnect(self) -> None:
        """Leave Ray. Call this before a long wait: Ray kills a driver that has not reached its head for a minute."""
        self._connection.close()

    def head_answers(self) -> bool:
        """Check with a plain socket whether Ray's head is alive. Ray's own calls would hang if it has ended."""
        import ray

        try:
            _try_connecting(ray.get_runtime_context().gcs_address)
        except OSError:
            return False
        return True

    def size(self, settings: ClusterSettings, jobs: int, host_bytes: int = 0) -> Sizing:
        """Size a pool of actors that each need `host_bytes` of memory, after asking any autoscaler for nodes."""
        self.connect()
        count = min(settings.workers or 1, jobs)
        gpus = settings.gpus_per_worker

        def nodes() -> list[Resources]:
            return [node for node in self.nodes().values() if node.get("CPU")]

        share = 1.0 if gpus is None else gpus
        if share:
            bundle = {"GPU": share} | ({"memory": host_bytes} if host_bytes else {})
            self.grow(bundle, count, lambda: sum(actors_on_gpus(node, share) for node in nodes()) >= count)
        if not gpus and (gpus == 0 or not any(node.get("GPU") for node in nodes())):
            self.grow({"CPU": 1}, count, lambda: sum(node["CPU"] for node in nodes()) >= count)
        if count < (settings.workers or 1) and self.autoscales:  # the autoscaler was asked for only `count` workers
            settings = settings.model_copy(update={"workers": count})
        return size_pool(nodes(), settings, jobs, host_bytes)

    def cpus(self) -> int:
        self.connect()
        return int(sum(node.get("CPU", 0) for node in self.nodes().values()))

    def nodes(self) -> dict[str, Resources]:
        """Return the resources of each living node, by the node's id."""
        import ray

        return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}

    @cached_property
    def autoscales(self) -> bool:
        return not self.is_embedded and has_autoscaler()

    def grow(self, bundle: dict[str, float], count: int, is_enough: Callable[[], bool], *, apart: bool = False) -> None:
        """Ask the autoscaler for `count` workers, on separate nodes if `apart`. It may provide fewer."""
        kind = "GPU" if "GPU" in bundle else "CPU"
        request = f"{format_count(count, 'node' if apart else 'worker')} of {bundle[kind]:g} {kind}"
        if request in self._unmet_requests or is_enough() or not self.autoscales:
            return
        request_nodes([bundle] * count, "STRICT_SPREAD" if apart else "PACK", request, is_enough)
        if not is_enough():
            self._unmet_requests.add(request)
            log.warning("The autoscaler does not provide %s.", request)

    def notice_once(self, text: str) -> None:
        """Log a warning only once, although every actor, stage or attempt may raise it."""
        if text not in self._logged_warnings:
            self._logged_warnings.add(text)
            log.warning("%s", text)

    def _reachable_address(self) -> str:
        assert self._address is not None
        if "://" in self._address:
            raise RequestError(
                f"{redact(self._address)} is an address for Ray Client or Ray's dashboard, and fvflow must run on a "
                "node of the cluster. Run it there with --ray-address auto, or send it there with "
                "`ray job submit -- fvflow ... --ray-address auto`."
            )
        if "://" in os.environ.get("RAY_ADDRESS", ""):  # set for `ray job`; Ray would take it for `auto`
            del os.environ["RAY_ADDRESS"]
        if self._address.rpartition(":")[2].isdigit():
            try:
                _try_connecting(self._address)
            except (OSError, OverflowError, ValueError) as error:
                raise RequestError(
                    f"No Ray cluster answers at {self._address} ({error}). Check --ray-address, or give `local`."
                ) from None
        return self._address


def _try_connecting(address: str) -> None:
    host, _, port = address.rpartition(":")
    socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


_open_clusters: list[Cluster] = []


@contextmanager
def ray_cluster(settings: RaySettings) -> Iterator[Cluster]:
    """Open the cluster that `settings` name. A flow within another shares the outer flow's cluster."""
    if _open_clusters:
        yield _open_clusters[0]
        return
    turn_off_telemetry()
    with ExitStack() as cleanup:
        _open_clusters.append(Cluster(settings.ray_address or os.environ.get("RAY_ADDRESS") or None, cleanup))
        cleanup.callback(_open_clusters.clear)
        yield _open_clusters[0]


def private_home(folder: Path) -> dict[str, str]:
    """Prepare a HOME in `folder`, and return the environment under which Ray contacts nothing beyond this machine."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return RAY_ON_LOOPBACK | {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase(), "RAY_TMPDIR": str(folder)}


def _metrics_port() -> int:
    """Return the port that the user chose for an embedded Ray's Prometheus endpoint, or 0 to let Ray choose."""
    port = os.environ.get(_METRICS_PORT)
    if not port:
        return 0
    if not port.isdecimal() or not 1024 <= int(port) <= 65535:
        raise RequestError(f"{_METRICS_PORT} must be a port from 1024 to 65535.")
    if not importlib.util.find_spec("opencensus"):  # without it, Ray silently exports nothing
        raise RequestError(f"{_METRICS_PORT} needs Ray's exporter. Run `pip install 'ray[default]'`, or unset it.")
    if not os.environ.get("RAY_AUTH_TOKEN"):
        raise RequestError(
            f"{_METRICS_PORT} needs RAY_AUTH_TOKEN, since Ray's metrics ask for its token. Set it to a long secret, "
            "and give that to Prometheus as the bearer token."
        )
    listen_on(int(port), remedy=f"Choose another {_METRICS_PORT}.").close()
    return int(port)


@contextmanager
def embedded_ray() -> Iterator[Callable[[], str]]:
    """Run a single-node Ray on loopback during the block. Yield a function that waits for its address."""
    # The driver's Ray reads these when it is imported. The token keeps other users of this machine out.
    if "ray" in sys.modules and not RAY_ON_LOOPBACK.items() <= os.environ.items():
        raise RequestError("Ray was imported too early for an embedded one to stay on loopback. Give a ray_address.")
    metrics_port = _metrics_port()  # before a random token is set
    os.environ.update(RAY_ON_LOOPBACK, RAY_AUTH_MODE="token")
    os.environ["RAY_AUTH_TOKEN"] = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
    scratch = ScratchFolder(None if len(tempfile.gettempdir()) <= _MAX_TEMP_DIR_LENGTH else SHORT_PARENT)
    with scratch as folder:
        arguments = ["-m", "tasks.runtime.ray_head", str(folder), str(metrics_port)]
        environment = os.environ | private_home(folder)
        with python_child(arguments, environment, folder / "log", pass_fds=[scratch.lock]) as head:

            def address() -> str:
                wait_until_ready(head, (folder / "address").exists, "The embedded Ray did not start", folder / "log")
                return (folder / "address").read_text()

            yield address
