"""Where a run's torchruns are: one on this machine, or one on each of several nodes of the Ray cluster."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.locations import is_local
from fastvideo_core.hosting import Host
from fastvideo_core.training.checks import mesh_shape
from fastvideo_core.training.settings import TrainSettings
from tasks.runtime.cluster import Cluster
from tasks.runtime.pool import check_node
from tasks.runtime.ports import free_port
from tasks.runtime.torchrun import Meeting, Torchrun, gpu_count

Poll = Callable[[], list[tuple[int | None, str]]]

_PATIENCE_SECONDS = 600


class CrashError(WorkError):
    """Training ended for a reason that may not come again."""


@contextmanager
def torchruns(settings: TrainSettings, cluster: Cluster) -> Iterator[Poll]:
    """Call the result for each node's exit status and new output. No torchrun outlives the block."""
    if settings.nnodes and (settings.nnodes > 1 or not cluster.is_embedded):
        with _on_cluster(settings, cluster, settings.nnodes) as poll:
            yield poll
        return
    ranks = settings.ranks_per_node or gpu_count() or 1
    mesh_shape(settings, ranks)
    with closing(Torchrun()) as torchrun:
        torchrun.start(settings.model_dump_json(), ranks)
        yield lambda: [torchrun.poll()]


class _Node(Torchrun, Host):
    def address(self) -> tuple[str, int]:
        import ray

        return ray.util.get_node_ip_address(), free_port()


@contextmanager
def _on_cluster(settings: TrainSettings, cluster: Cluster, count: int) -> Iterator[Poll]:
    cluster.connect()
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    ranks, gpus = _room(settings, cluster, count)
    mesh_shape(settings, ranks * count)
    bundle = {"GPU": gpus} if gpus else {"CPU": 0.01}
    group = ray.util.placement_group([bundle] * count, "PACK" if cluster.is_embedded else "STRICT_SPREAD")
    nodes: list[Any] = []
    try:
        if not group.wait(_PATIENCE_SECONDS):
            raise WorkError(f"{count} nodes did not come free within {_PATIENCE_SECONDS} s. See `ray status`.")
        for number in range(count):
            placed = PlacementGroupSchedulingStrategy(group, number)
            actor = ray.remote(_Node).options(num_cpus=bundle.get("CPU", 0), num_gpus=gpus, scheduling_strategy=placed)
            nodes.append(actor.remote(os.environ.get("HOME") if cluster.is_embedded else None))
        paths = [settings.model_path, settings.output_dir, *(location for location, _ in settings.datasets)]
        shared = [path for path in paths if is_local(path) and os.path.isabs(path) and os.path.exists(path)]
        for described in ray.get([node.describe.remote(shared) for node in nodes]):
            check_node(described)
        addresses = ray.get([node.address.remote() for node in nodes])
        meeting, given = Meeting(count, *addresses[0]), settings.model_dump_json()
        ray.get([node.start.remote(given, ranks, meeting, at, addresses[at][0]) for at, node in enumerate(nodes)])
        yield lambda: ray.get([node.poll.remote() for node in nodes])
    except ray.exceptions.RayError as error:
        raise CrashError(
            f"A node was lost, or could not start torchrun ({str(error).strip().splitlines()[-1]})."
        ) from error
    finally:
        for closed in [node.close.remote() for node in nodes]:
            with suppress(ray.exceptions.RayError):
                ray.get(closed, timeout=60)
        ray.util.remove_placement_group(group)


def _room(settings: TrainSettings, cluster: Cluster, count: int) -> tuple[int, int]:
    """Ranks and GPUs on each node. An embedded Ray has one node, which stands for them all."""
    import ray

    sizes = sorted((int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]), reverse=True)
    if cluster.is_embedded:
        sizes = [sizes[0] // count] * count * (not 0 < sizes[0] < count)
    on_gpus = any(sizes)
    ranks = settings.ranks_per_node or (sizes[count - 1] if len(sizes) >= count else 0) or 1
    if (fitting := sum(size >= ranks or not on_gpus for size in sizes)) < count:
        wanted = f" with {ranks} GPUs" if on_gpus else ""
        raise RequestError(
            f"--nnodes is {count}, and the Ray cluster has {fitting} nodes{wanted}. Lower --nnodes or "
            "--nproc-per-node, or give the --ray-address of a larger cluster."
        )
    return ranks, ranks if on_gpus else 0
