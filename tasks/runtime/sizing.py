"""How many actors a cluster's nodes hold, and what each of them gets."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.filesize import decimal

from fastvideo_core.errors import RequestError
from tasks.settings import ClusterSettings

log = logging.getLogger("fastvideo_core.cluster")

Resources = Mapping[str, float]  # of one node, as Ray declares them


@dataclass(frozen=True)
class Sizing:
    """How many actors a pool has, and what each asks of the cluster."""

    actors: int
    gpus: float  # each
    cpus: float
    threads: int
    host_bytes: int = 0


def gpu_places(node: Resources, gpus: float) -> int:
    return int(node.get("GPU", 0) * int(1 / gpus + 1e-6))


def size_pool(nodes: Sequence[Resources], settings: ClusterSettings, jobs: int, host_bytes: int) -> Sizing:
    """Refuses at once what Ray would wait for without end."""
    if not nodes:
        raise RequestError("The Ray cluster has no node with CPUs for actors. Start its workers first.")
    total = sum(node.get("GPU", 0) for node in nodes)
    gpus = float(total > 0) if settings.gpus_per_worker is None else settings.gpus_per_worker
    usable = [node for node in nodes if node.get("GPU") or not gpus]
    places = [gpu_places(node, gpus) if gpus else settings.workers or 1 for node in usable]
    if (settings.workers or 1) > sum(places):
        raise RequestError(
            f"{settings.workers or 1} workers of {gpus:g} GPU each do not fit the cluster's {total:g} GPUs. "
            "Lower --workers or --gpus-per-worker (0 runs on CPUs), or add nodes."
        )
    actors = min(settings.workers or sum(places), jobs)
    if host_bytes:
        places = [
            min(most, int(node.get("memory", 0) // host_bytes)) for node, most in zip(usable, places, strict=True)
        ]
        if actors > sum(places):
            _object_to_memory(usable, host_bytes, sum(places), actors, is_chosen=bool(settings.workers))
            actors = sum(places)
        usable = [node for node, most in zip(usable, places, strict=True) if most]
    cpus_each = min(node["CPU"] for node in usable) / -(-actors // len(usable))
    # GPUs alone place the actors that have them. The others reserve half their share, to leave room for replacements.
    cpus = 0 if gpus else min(1, int(cpus_each * 50) / 100)
    return Sizing(actors, gpus, cpus, max(1, int(cpus_each)), host_bytes)


def _object_to_memory(nodes: Sequence[Resources], each: int, room: int, wanted: int, *, is_chosen: bool) -> None:
    need = f"Each worker needs {decimal(each)} of host memory for the model"
    if not room:
        largest = decimal(int(max(node.get("memory", 0) for node in nodes)))
        raise RequestError(
            f"{need}, and the largest node has {largest} for Ray's actors. Use a node with more memory, or declare "
            "more of it with `ray start --memory`."
        )
    if is_chosen:
        raise RequestError(f"{need}, so the nodes hold {room} and not {wanted}. Give --workers {room}.")
    log.warning("%s, so the nodes hold %d and not %d. Using %d.", need, room, wanted, room)
