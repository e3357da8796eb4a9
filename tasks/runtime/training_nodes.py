"""Where a run's torchruns are: one on this machine, or one on each of several nodes of the Ray cluster."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.locations import is_local
from fastvideo_core.process.actor import WorkerActor
from fastvideo_core.process.scratch import ScratchFolder
from fastvideo_core.training.common_settings import mesh_shape
from fastvideo_core.training.settings import TrainSettings
from tasks.runtime.autoscaler import wait_seconds
from tasks.runtime.cluster import Cluster
from tasks.runtime.pool import check_node
from tasks.runtime.processes import free_port
from tasks.runtime.torchrun import FileMeeting, TcpMeeting, Torchrun, gpu_count

Poll = Callable[[], list[tuple[int | None, str]]]


class CrashError(WorkError):
    """Training ended for a reason that may not come again."""


def is_on_cluster(settings: TrainSettings, cluster: Cluster) -> bool:
    return bool(settings.nnodes and (settings.nnodes > 1 or not cluster.is_embedded))


@contextmanager
def torchruns(settings: TrainSettings, cluster: Cluster) -> Iterator[Poll]:
    """Run the torchruns within this block. The result polls each one's exit status and new output."""
    if is_on_cluster(settings, cluster):
        with ScratchFolder() as scratch, _on_cluster(settings, cluster, settings.nnodes or 1, scratch) as poll:
            yield poll
        return
    ranks = settings.ranks_per_node or gpu_count() or 1
    mesh_shape(settings, ranks)
    if not cluster.is_embedded:
        with suppress(RequestError):  # training here needs no cluster
            cluster.connect()
            _notice_idle_nodes(cluster, None)
    with closing(Torchrun()) as torchrun:
        torchrun.start(settings.model_dump_json(), ranks)
        yield lambda: [torchrun.poll()]


class _Node(Torchrun, WorkerActor):
    def address(self) -> tuple[str, int]:
        import ray

        return ray.util.get_node_ip_address(), free_port()


@contextmanager
def _on_cluster(settings: TrainSettings, cluster: Cluster, count: int, scratch: Path) -> Iterator[Poll]:
    cluster.connect()
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    ranks, gpus = _room(settings, cluster, count)
    mesh_shape(settings, ranks * count)
    _notice_idle_nodes(cluster, count)
    bundle = {"GPU": gpus} if gpus else {"CPU": 0.01}
    group = ray.util.placement_group([bundle] * count, "PACK" if cluster.is_embedded else "STRICT_SPREAD")
    nodes: list[Any] = []
    try:
        if not group.wait(patience := wait_seconds()):
            raise WorkError(f"{count} nodes did not come free within {patience:g} s. See `ray status`.")
        for number in range(count):
            placed = PlacementGroupSchedulingStrategy(group, number)
            actor = ray.remote(_Node).options(num_cpus=bundle.get("CPU", 0), num_gpus=gpus, scheduling_strategy=placed)
            nodes.append(actor.remote(os.environ.get("HOME") if cluster.is_embedded else None))
        paths = [settings.model_path, settings.output_dir, *(location for location, _ in settings.datasets)]
        paths += settings.method.starting_paths(settings).values()
        shared = [path for path in paths if is_local(path) and os.path.isabs(path) and os.path.exists(path)]
        for described in ray.get([node.describe.remote(shared) for node in nodes]):
            check_node(described)
        _start(nodes, settings.model_dump_json(), ranks, scratch if cluster.is_embedded else None)
        yield lambda: _results([node.poll.remote() for node in nodes], cluster)
    except ray.exceptions.RayError as error:
        raise CrashError(
            f"A node was lost, or could not start torchrun ({str(error).strip().splitlines()[-1]})."
        ) from error
    finally:
        # All at once, since the ranks save their checkpoint together. Each node bounds its own wait.
        try:
            _results([node.close.remote() for node in nodes], cluster)
            is_whole = cluster.head_answers()
        except (ray.exceptions.RayError, CrashError):
            is_whole = False
        if not is_whole:  # ranks may still be saving. A head that lives on frees the group as we leave
            cluster.disconnect()
        if ray.is_initialized() and (is_whole or cluster.head_answers()):
            ray.util.remove_placement_group(group)


def _start(nodes: list[Any], settings: str, ranks: int, shared_folder: Path | None) -> None:
    """Start each node's torchrun. They open a TCP store only if they are on several machines."""
    import ray

    if len(nodes) == 1:
        ray.get(nodes[0].start.remote(settings, ranks))
    elif shared_folder:
        ray.get([node.start.remote(settings, ranks, FileMeeting(len(nodes), shared_folder)) for node in nodes])
    else:
        addresses = ray.get([node.address.remote() for node in nodes])
        meeting = TcpMeeting(len(nodes), *addresses[0])
        ray.get([node.start.remote(settings, ranks, meeting, at, addresses[at][0]) for at, node in enumerate(nodes)])


def _results(calls: list[Any], cluster: Cluster) -> list[Any]:
    import ray

    while calls and ray.wait(calls, num_returns=len(calls), timeout=1)[1]:
        if not cluster.head_answers():
            raise CrashError("The Ray cluster's head has ended. The run's checkpoints are kept.")
    results: list[Any] = ray.get(calls)
    return results


def _room(settings: TrainSettings, cluster: Cluster, count: int) -> tuple[int, int]:
    """Return the ranks and GPUs on each node. An embedded Ray has one node, which stands for them all."""

    def gpus() -> list[int]:
        return sorted((int(node.get("GPU", 0)) for node in cluster.nodes().values()), reverse=True)

    least = settings.ranks_per_node or 1
    cluster.grow({"GPU": least}, count, lambda: sum(size >= least for size in gpus()) >= count, apart=True)
    if not any(gpus()):
        cluster.grow(
            {"CPU": 1}, count, lambda: sum("CPU" in node for node in cluster.nodes().values()) >= count, apart=True
        )
    sizes = gpus()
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


def _notice_idle_nodes(cluster: Cluster, count: int | None) -> None:
    """Tell the user of GPU nodes that stay idle. Without a `count` of nodes, training runs on this machine."""
    import ray

    with_gpus = {name for name, node in cluster.nodes().items() if node.get("GPU")}
    idle = len(with_gpus) - count if count else len(with_gpus - {ray.get_runtime_context().get_node_id()})
    if idle > 0:
        cluster.notice_once(
            f"Training leaves {idle} of the Ray cluster's {len(with_gpus)} GPU nodes idle. To use them all, give "
            f"--nnodes {len(with_gpus)}."
        )
    elif not count and not with_gpus and cluster.autoscales:
        cluster.notice_once("Training runs on this machine. To have the autoscaler start a GPU node, give --nnodes 1.")
