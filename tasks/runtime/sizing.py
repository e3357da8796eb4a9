"""Decides how many actors fit a Ray cluster and what each of them gets, and asks the cluster's autoscaler for nodes."""

import json
import logging
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.models.geometry import FILE_BYTES
from fastvideo_core.summary import format_bytes
from tasks.settings import ClusterSettings

log = logging.getLogger("fastvideo_core.cluster")

Resources = Mapping[str, float]  # of one node, as Ray declares them

_FIRST_REPORT_SECONDS = 15
_AUTOSCALER_ROUNDS_TO_WAIT = 6  # an autoscaler that launches nothing in this many updates has no suitable node


@dataclass(frozen=True)
class Sizing:
    """How many actors a pool has, and what each asks of the cluster."""

    actors: int
    gpus: float  # for each actor, like the fields below
    cpus: float
    threads: int
    host_bytes: int = 0


def actors_on_gpus(node: Resources, gpus: float) -> int:
    """Count the actors that a node's GPUs hold, if each actor takes the share `gpus` of one GPU."""
    return int(node.get("GPU", 0) * int(1 / gpus + 1e-6))


def size_pool(nodes: Sequence[Resources], settings: ClusterSettings, jobs: int, host_bytes: int) -> Sizing:
    """Size a pool for `jobs` jobs. A request that cannot fit is refused at once, since Ray would wait for ever."""
    if not nodes:
        raise RequestError("The Ray cluster has no node with CPUs for actors. Start its workers first.")
    total = sum(node.get("GPU", 0) for node in nodes)
    gpus = float(total > 0) if settings.gpus_per_worker is None else settings.gpus_per_worker
    usable = [node for node in nodes if node.get("GPU") or not gpus]
    capacities = [actors_on_gpus(node, gpus) if gpus else settings.workers or 1 for node in usable]
    if (settings.workers or 1) > sum(capacities):
        raise RequestError(
            f"{settings.workers or 1} workers of {gpus:g} GPU each do not fit the cluster's {total:g} GPUs. "
            "Lower --workers or --gpus-per-worker (0 runs on CPUs), or add nodes."
        )
    actors = min(settings.workers or sum(capacities), jobs)
    if host_bytes > FILE_BYTES and all(node.get("memory", 0) < host_bytes for node in usable):
        # All but one file of that is an idle expert, which a worker on such a node loads only when its turn comes.
        host_bytes = FILE_BYTES
        capacities = [min(count, 1) for count in capacities]
    if host_bytes:
        capacities = [
            min(count, int(node.get("memory", 0) // host_bytes)) for node, count in zip(usable, capacities, strict=True)
        ]
        if actors > sum(capacities):
            _report_low_memory(usable, host_bytes, sum(capacities), actors, user_set_workers=bool(settings.workers))
            actors = sum(capacities)
        usable = [node for node, count in zip(usable, capacities, strict=True) if count]
    cpus_each = min(node["CPU"] for node in usable) / math.ceil(actors / len(usable))
    # GPU actors reserve no CPU. The others reserve half their CPUs, at most 1, which leaves room for replacements.
    cpus = 0 if gpus else min(1, int(cpus_each * 50) / 100)
    return Sizing(actors, gpus, cpus, max(1, int(cpus_each)), host_bytes)


def _report_low_memory(
    nodes: Sequence[Resources], bytes_each: int, room: int, wanted: int, *, user_set_workers: bool
) -> None:
    """Handle host memory that holds only `room` of the `wanted` actors: warn, or refuse if that cannot be adjusted."""
    need = f"Each worker needs {format_bytes(bytes_each)} of host memory for the model"
    if not room:
        largest = format_bytes(int(max(node.get("memory", 0) for node in nodes)))
        raise RequestError(
            f"{need}, and the largest node has {largest} for Ray's actors. Use a node with more memory, or declare "
            "more of it with `ray start --memory`."
        )
    if user_set_workers:
        raise RequestError(f"{need}, so the nodes hold {room} and not {wanted}. Give --workers {room}.")
    log.warning("%s, so the nodes hold %d and not %d. Using %d.", need, room, wanted, room)


@dataclass(frozen=True)
class _AutoscalerState:
    node_types: list[str]
    is_launching: bool


def has_autoscaler() -> bool:
    """Whether the cluster has an autoscaler. Ray has no API for this, but without one, node types are node_<id>."""
    import ray

    deadline = time.monotonic() + _FIRST_REPORT_SECONDS
    while not (types := _autoscaler_state().node_types) and time.monotonic() < deadline:
        time.sleep(0.2)
    return bool(set(types) - {""} - {f"node_{node['NodeID']}" for node in ray.nodes()})


def request_nodes(bundles: Sequence[dict[str, float]], strategy: str, goal: str, is_enough: Callable[[], bool]) -> None:
    """Ask the autoscaler for `bundles` of resources, and wait until `is_enough` holds or it adds no more nodes.

    The demand is a placement group, which ends with this process. `request_resources` would outlive a killed command,
    keeping its nodes, and would replace the requests of other jobs.
    """
    import ray

    timeout = wait_seconds()
    reaction_seconds = _AUTOSCALER_ROUNDS_TO_WAIT * float(os.environ.get("AUTOSCALER_UPDATE_INTERVAL_S", 5))
    log.warning("Asking the Ray cluster's autoscaler for %s, and waiting up to %g s.", goal, timeout)
    group = ray.util.placement_group(list(bundles), strategy)
    try:
        began = last_launch = time.monotonic()
        while not is_enough() and time.monotonic() - last_launch < reaction_seconds:
            if _autoscaler_state().is_launching:
                last_launch = time.monotonic()
            if time.monotonic() - began > timeout:
                raise WorkError(
                    f"The Ray cluster did not grow to {goal} within {timeout:g} s. See `ray status`, and run the "
                    "command again, with a larger FVFLOW_RAY_WAIT_SECONDS if its nodes start slowly."
                )
            time.sleep(0.5)
    finally:
        ray.util.remove_placement_group(group)


def wait_seconds() -> float:
    """Return how long a command waits for nodes to start, or to come free."""
    text = os.environ.get("FVFLOW_RAY_WAIT_SECONDS") or "600"
    if not (text.isdecimal() and len(text) < 10):
        raise RequestError(f"FVFLOW_RAY_WAIT_SECONDS is '{text}'. Give a whole number of seconds, such as 1800.")
    return float(text)


def _autoscaler_state() -> _AutoscalerState:
    """Read the autoscaler's state as `ray status` does, from either of Ray's two autoscalers."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.experimental.internal_kv import _internal_kv_get

    if is_autoscaler_v2(fetch_from_server=True):
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        types = [node.ray_node_type_name for node in (*status.active_nodes, *status.idle_nodes)]
        return _AutoscalerState(types, bool(status.pending_launches or status.pending_nodes))
    report = json.loads(_internal_kv_get("__autoscaling_status") or "{}").get("autoscaler_report", {})
    is_launching = bool(report.get("pending_launches") or report.get("pending_nodes"))
    return _AutoscalerState(list(report.get("active_nodes", ())), is_launching)
