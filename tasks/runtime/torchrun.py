"""Starts the torchrun processes of a training run: one on this machine, or one in a Ray actor on each node."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from fastvideo_core.errors import FvflowError, RequestError, WorkError
from fastvideo_core.files.locations import is_local
from fastvideo_core.models.location import ModelLocation
from fastvideo_core.process.actor import WorkerActor
from fastvideo_core.process.hardware import machine_has_gpu, out_of_memory_kills
from fastvideo_core.process.lifetime import SAVING_SECONDS, SHORT_SPINNING
from fastvideo_core.process.scratch import ScratchFolder
from fastvideo_core.training.common_settings import mesh_shape
from fastvideo_core.training.messages import SUPERVISED, RankMessage
from fastvideo_core.training.settings import TrainSettings
from tasks.runtime.accounts import charging_for
from tasks.runtime.cluster import Cluster
from tasks.runtime.pool import check_node
from tasks.runtime.processes import LOOPBACK, listen_on, python_child
from tasks.runtime.sizing import wait_seconds

_OUT_OF_HOST_MEMORY = (
    "The kernel killed a rank for lack of host memory. The checkpoints are kept. Ask for more memory, or lower "
    "--nproc-per-node or --dataloader-num-workers; --dry-run shows what a node needs."
)
Poll = Callable[[], list[tuple[int | None, str]]]  # gives each torchrun's exit status (None if running) and new output
# Where a run's torchruns find each other: in a private folder on one machine, or else at the host and port of a TCP
# store, which has no authentication. A single torchrun needs neither.
Rendezvous = Path | tuple[str, int] | None


class Torchrun:
    """A torchrun process with one node's ranks, and their output."""

    def __init__(self) -> None:
        self._environment = dict(os.environ.items() - {SHORT_SPINNING})  # it would override the ranks' OMP_WAIT_POLICY
        self._cleanup = ExitStack()
        self._was_killed = False
        self._earlier_oom_kills = out_of_memory_kills()

    def start(
        self, settings: str, ranks: int, nodes: int = 1, store: Rendezvous = None, node: int = 0, host: str = LOOPBACK
    ) -> None:
        """Start the ranks. `settings` is JSON, and `host` is this node's address."""
        scratch_folder = ScratchFolder()
        scratch = self._cleanup.enter_context(scratch_folder)
        (scratch / "settings.json").write_text(settings)
        cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        defaults = {
            "OMP_NUM_THREADS": str(cpus // ranks or 1),
            "OMP_WAIT_POLICY": "PASSIVE",  # spinning threads make a busy machine several times slower
            "TORCHELASTIC_ENABLE_FILE_TIMER": "1",
            "TORCHELASTIC_TIMER_FILE": str(scratch / "timer"),
            "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SAVING_SECONDS),
            SUPERVISED: "1",
        }
        for interface, addresses in psutil.net_if_addrs().items():  # by default, gloo would resolve the host's name
            if any(address.address == host for address in addresses):
                defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
        arguments = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--local-addr={host}"]
        arguments += [f"--log-dir={scratch}", f"--nnodes={nodes}"]
        if isinstance(store, tuple):
            master_host, master_port = store
            arguments += [f"--node-rank={node}", f"--master-addr={master_host}", f"--master-port={master_port}"]
        else:  # torch's TCP store would listen on every interface and send DNS queries
            folder = store or scratch
            arguments += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/agent"]
            defaults["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
            defaults["FVFLOW_INIT_METHOD"] = f"file://{folder}/ranks"
        arguments += ["-m", "fastvideo_core.training", str(scratch / "settings.json")]
        log = scratch / "log"
        log.touch()
        self._output = self._cleanup.enter_context(log.open("rb"))
        self._unread = b""
        self._cleanup.callback(self._read)  # keep the last output for `poll`, before the log is closed
        # With the lock, torchrun keeps the folder while the ranks of a killed driver save their checkpoint.
        self._process = self._cleanup.enter_context(
            python_child(arguments, defaults | self._environment, log, SAVING_SECONDS, pass_fds=[scratch_folder.lock])
        )

    def poll(self) -> tuple[int | None, str]:
        """Wait briefly. Return the exit status, or None while torchrun runs, and the new whole lines of its output."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        status = self._process.returncode
        output = self._read()
        end = len(output) if status is not None else output.rfind(b"\n") + 1
        self._unread = output[end:]
        lines = output[:end].decode(errors="replace")
        self._was_killed |= status == -signal.SIGKILL or "failed (exitcode: -9)" in lines
        if self._was_killed and out_of_memory_kills() > self._earlier_oom_kills:
            lines += RankMessage("failed", _OUT_OF_HOST_MEMORY).line()
        return status, lines

    def close(self) -> None:
        """Stop the ranks, which first end their step and save, within SAVING_SECONDS. `poll` still works."""
        self._cleanup.close()

    def _read(self) -> bytes:
        if not self._output.closed:
            self._unread += self._output.read()
        return self._unread


def gpu_count() -> int:
    """Count the GPUs in a child process, so that the driver never loads torch."""
    if not machine_has_gpu():
        return 0
    program = "import torch; print(torch.cuda.device_count())"
    result = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, check=True)
    return int(result.stdout.split()[-1])


class CrashError(WorkError):
    """Training ended for a reason that may not recur, so it is worth a retry."""


def is_on_cluster(settings: TrainSettings, cluster: Cluster) -> bool:
    return bool(settings.nnodes and (settings.nnodes > 1 or not cluster.is_embedded))


@contextmanager
def start_torchruns(settings: TrainSettings, cluster: Cluster) -> Iterator[Poll]:
    """Run the torchruns within the block. Yield a function that polls each one's exit status and new output."""
    if is_on_cluster(settings, cluster):
        with ScratchFolder() as scratch, _start_on_cluster(settings, cluster, settings.nnodes or 1, scratch) as poll:
            yield poll
        return
    ranks = settings.ranks_per_node or gpu_count() or 1
    mesh_shape(settings, ranks)  # raises if the parallel layout does not suit this many ranks
    if not cluster.is_embedded:
        with suppress(RequestError):  # training here needs no cluster
            cluster.connect()
            _warn_of_idle_nodes(cluster, count=None)
    with charging_for(ranks, gpus_each=float(machine_has_gpu())), closing(Torchrun()) as torchrun:
        torchrun.start(settings.model_dump_json(), ranks)
        yield lambda: [torchrun.poll()]


class _Node(Torchrun):
    """One node's torchrun, which a Ray actor holds as its worker."""

    def address(self) -> tuple[str, int]:
        import ray

        with listen_on(remedy="Free some ports on that node.") as listener:  # to find a free port
            return ray.util.get_node_ip_address(), listener.getsockname()[1]


def _call(node: Any, method: str, *arguments: Any) -> Any:
    """Start a call of a `_Node`'s method in its actor."""
    return node.call.remote((), method, *arguments)


@contextmanager
def _start_on_cluster(settings: TrainSettings, cluster: Cluster, count: int, scratch: Path) -> Iterator[Poll]:
    cluster.connect()
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    ranks, gpus = _ranks_and_gpus(settings, cluster, count)
    mesh_shape(settings, ranks * count)  # raises if the parallel layout does not suit this many ranks
    _warn_of_idle_nodes(cluster, count)
    bundle = {"GPU": gpus} if gpus else {"CPU": 0.01}
    group = ray.util.placement_group([bundle] * count, "PACK" if cluster.is_embedded else "STRICT_SPREAD")
    nodes: list[Any] = []
    charges = ExitStack()
    try:
        timeout = wait_seconds()
        if not group.wait(timeout):
            raise WorkError(f"{count} nodes did not come free within {timeout:g} s. See `ray status`.")
        charges.enter_context(charging_for(ranks * count, gpus_each=gpus / ranks))
        for number in range(count):
            placed = PlacementGroupSchedulingStrategy(group, number)
            options = {"num_cpus": bundle.get("CPU", 0), "num_gpus": gpus, "scheduling_strategy": placed}
            nodes.append(ray.remote(WorkerActor).options(**options).remote(cluster.home))
        holding = [node.hold.remote(f"{__name__}:{_Node.__name__}") for node in nodes]
        paths = [settings.output_dir, *(location for location, _ in settings.datasets)]
        for model in (settings.model_path, *settings.method.starting_paths(settings).values()):
            paths += ModelLocation.parse(model).parts
        shared = [path for path in paths if is_local(path) and os.path.isabs(path) and os.path.exists(path)]
        for described in ray.get([node.describe.remote(shared) for node in nodes]):
            check_node(described)
        ray.get(holding)
        _start(nodes, settings.model_dump_json(), ranks, scratch if cluster.is_embedded else None)
        yield lambda: _wait_for_results([_call(node, "poll") for node in nodes], cluster)
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise CrashError(f"A node was lost, or could not start torchrun ({cause}).") from error
    finally:
        # Close all nodes at once, since the ranks save their checkpoint together. Each node has its own timeout.
        try:
            _wait_for_results([_call(node, "close") for node in nodes], cluster)
            closed_cleanly = cluster.head_answers()
        except (ray.exceptions.RayError, FvflowError):
            closed_cleanly = False
        finally:
            charges.close()
        if not closed_cleanly:  # the ranks may still be saving. If the head is alive, it frees the group when we leave
            cluster.disconnect()
        if ray.is_initialized() and (closed_cleanly or cluster.head_answers()):
            ray.util.remove_placement_group(group)


def _start(nodes: list[Any], settings: str, ranks: int, shared_folder: Path | None) -> None:
    """Start each node's torchrun. They open a TCP store only if they are on several machines."""
    if shared_folder or len(nodes) == 1:
        _results([_call(node, "start", settings, ranks, len(nodes), shared_folder) for node in nodes])
    else:
        addresses = _results([_call(node, "address") for node in nodes])
        starts = []
        for number, (host, _) in enumerate(addresses):
            starts.append(_call(nodes[number], "start", settings, ranks, len(nodes), addresses[0], number, host))
        _results(starts)


def _wait_for_results(calls: list[Any], cluster: Cluster) -> list[Any]:
    """Wait for the results of Ray calls, and raise an error instead of hanging if Ray's head ends."""
    import ray

    while calls and ray.wait(calls, num_returns=len(calls), timeout=1)[1]:  # [1] lists the unfinished calls
        if not cluster.head_answers():
            raise CrashError("The Ray cluster's head has ended. The run's checkpoints are kept.")
    return _results(calls)


def _results(calls: list[Any]) -> list[Any]:
    """Return the results of `_call`s. An actor returns an expected error as its result, so raise that."""
    import ray

    results: list[Any] = ray.get(calls)
    for result in results:
        if isinstance(result, FvflowError):
            raise result
    return results


def _ranks_and_gpus(settings: TrainSettings, cluster: Cluster, count: int) -> tuple[int, int]:
    """Return the ranks and GPUs on each node. An embedded Ray's one node is divided into `count` equal parts."""

    def gpus() -> list[int]:
        return sorted((int(node.get("GPU", 0)) for node in cluster.nodes().values()), reverse=True)

    min_gpus = settings.ranks_per_node or 1
    cluster.grow({"GPU": min_gpus}, count, lambda: sum(size >= min_gpus for size in gpus()) >= count, apart=True)
    if not any(gpus()):
        cluster.grow(
            {"CPU": 1}, count, lambda: sum("CPU" in node for node in cluster.nodes().values()) >= count, apart=True
        )
    gpu_counts = gpus()
    if cluster.is_embedded:
        gpu_counts = [] if 0 < gpu_counts[0] < count else [gpu_counts[0] // count] * count
    on_gpus = any(gpu_counts)
    ranks = settings.ranks_per_node or (gpu_counts[count - 1] if len(gpu_counts) >= count else 0) or 1
    fitting = sum(size >= ranks or not on_gpus for size in gpu_counts)
    if fitting < count:
        wanted = f" with {ranks} GPUs" if on_gpus else ""
        raise RequestError(
            f"--nnodes is {count}, and the Ray cluster has {fitting} nodes{wanted}. Lower --nnodes or "
            "--nproc-per-node, or give the --ray-address of a larger cluster."
        )
    return ranks, ranks if on_gpus else 0


def _warn_of_idle_nodes(cluster: Cluster, count: int | None) -> None:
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
