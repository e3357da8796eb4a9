"""The pool of Ray actors that does one stage's jobs.

The pool never retries, since the executor's tasks do. If an actor dies, its call fails and the actor is replaced.
"""

import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, Self, cast

from fastvideo_core.errors import FvflowError, RequestError, WorkError
from fastvideo_core.executor import (
    MethodCalls,
    PoolClosedError,
    Result,
    Worker,
    WorkerError,
    Workers,
    WorkerSpec,
    worker_failure,
)
from fastvideo_core.files.backoff import describe_error
from fastvideo_core.files.locations import is_local
from fastvideo_core.process.identity import ProcessIdentity
from fastvideo_core.version import package_version
from tasks.runtime.cluster import PROGRESS_GROUP, Cluster, actor_class
from tasks.runtime.counters import CallProgress, WorkerCounters
from tasks.runtime.sizing import wait_seconds
from tasks.settings import ClusterSettings

_PROGRESS_SECONDS = 2


def _method_and_arguments(call: Callable[[Any], Any]) -> Any:
    """Run `call` on a stand-in worker, and return the name and arguments of the one method that it calls."""
    return call(MethodCalls(lambda *method_and_arguments: method_and_arguments))


class ActorPool(Workers[Worker]):
    """Ray actors that each hold one worker. A call goes to the next idle actor."""

    def __init__(self, cluster: Cluster, settings: ClusterSettings, spec: WorkerSpec[Worker], jobs: int) -> None:
        self._cluster = cluster
        self._spec = spec
        self._sizing = cluster.size(settings, jobs, spec.host_bytes)
        self.size = self._sizing.actors
        self._counters = WorkerCounters(spec.class_name)
        # A proxy: calling one of its methods calls that method of the next idle actor's worker.
        self.next_idle = cast(Worker, MethodCalls(lambda *call: self._call(*call)[0]))
        self._arguments = spec.arguments(self.size)
        self._max_wait_seconds = wait_seconds()  # how long a call waits while no actor is alive
        self._cpus_were_chosen = settings.gpus_per_worker == 0
        self._idle: queue.Queue[Any] = queue.Queue()
        self._actors: dict[Any, ProcessIdentity] = {}  # each actor's process, which is blank until it has started
        self._ready: set[Any] = set()
        self._lock = threading.Lock()
        self._error: FvflowError | None = None
        self._failed_starts_allowed = 3 * self.size + 3
        self._has_cuda = False
        self._done_by_actor: dict[Any, int] = {}  # for each actor, the samples that are done in its current call

    @property
    def gpus_each(self) -> float:
        return self._sizing.gpus

    def done_in_calls(self) -> int:
        return sum(self._done_by_actor.copy().values())

    def __enter__(self) -> Self:
        for _ in range(self.size):
            self._add_actor()
        return self

    def __exit__(self, *_: object) -> None:
        """Return when the actors on this machine have ended, so that their GPUs are free."""
        import ray

        with self._lock:
            self._error = PoolClosedError("The run was stopped.")
            actors = dict(self._actors)
        if not self._cluster.head_answers():  # as after a signal to the whole job. The actors end by themselves
            return
        for actor in actors:
            ray.kill(actor)
        deadline = time.monotonic() + 30
        processes = [process for process in actors.values() if process.is_on_this_machine]
        while not all(process.has_ended for process in processes) and time.monotonic() < deadline:
            time.sleep(0.05)

    def has_cuda(self) -> bool:
        self._idle.put(self._take_idle_actor())  # waits for an actor to be prepared, which sets `_has_cuda`
        return self._has_cuda

    def call_with_upload(
        self,
        call: Callable[[Worker, bool], Result],
        has_uploaded: Callable[[Worker, Result], bool],
        has_arrived: Callable[[Result], bool],
    ) -> Result:
        import ray

        result: Result
        in_background = True
        result, actor = self._call(*_method_and_arguments(lambda worker: call(worker, in_background)))
        question = _method_and_arguments(lambda worker: has_uploaded(worker, result))
        pending = None
        while not has_arrived(result):
            # The actor answers only between its other calls, which is soon enough to learn of a failure.
            pending = pending or actor.call.remote(self._arguments, *question)
            time.sleep(0.2)
            if ray.wait([pending], timeout=0)[0]:
                try:
                    if ray.get(pending):
                        break
                except ray.exceptions.RayError as error:
                    cause = getattr(error, "cause", None)
                    raise self._error or WorkError(describe_error(cause) if cause else "its worker died") from error
                pending = None
        return result

    def _call(self, method: str, *arguments: Any) -> tuple[Any, Any]:
        """Call a worker's method on the next idle actor. Return the result and that actor."""
        import ray

        actor = self._take_idle_actor()
        progress = CallProgress(self._counters)
        has_succeeded = False
        try:
            answers = [actor.call.remote(self._arguments, method, *arguments), actor.report.remote()]
            self._poll_progress(actor, answers[0], progress)
            result, (samples, notices) = ray.get(answers)
            progress.update(samples)
            has_succeeded = not isinstance(result, FvflowError)
        except ray.exceptions.RayTaskError as error:
            failure = worker_failure(error.cause)
            if isinstance(failure, WorkerError):
                self._replace(actor)  # after a CUDA error, the process is of no further use
            else:
                self._idle.put(actor)
            raise failure from error
        except ray.exceptions.RayError as error:
            self._replace(actor)
            cause = "its worker died; it may have run out of memory, or lost its node"
            raise self._error or WorkerError(cause) from error
        finally:
            self._counters.add("calls")
            if not has_succeeded:
                self._counters.add("failed_calls")
        self._idle.put(actor)
        for notice in notices:
            self._cluster.notice_once(notice)
        if isinstance(result, RequestError):  # such as weights that do not load: every other call would fail alike
            self._error = result
        if isinstance(result, FvflowError):
            raise result
        return result, actor

    def _poll_progress(self, actor: Any, answer: Any, progress: CallProgress) -> None:
        import ray

        try:
            while not ray.wait([answer], timeout=_PROGRESS_SECONDS, fetch_local=False)[0]:
                self._done_by_actor[actor] = ray.get(actor.progress.options(concurrency_group=PROGRESS_GROUP).remote())
                progress.update(self._done_by_actor[actor])
        finally:
            self._done_by_actor.pop(actor, None)

    def _take_idle_actor(self) -> Any:
        """Wait for an idle actor that is alive, or raise the error that has stopped the pool."""
        import ray

        waiting_since = time.monotonic()
        while self._error is None:
            try:
                actor = self._idle.get(timeout=0.2)
                ray.get(actor.__ray_ready__.remote())  # one that died while idle must not cost a shard an attempt
                return actor
            except ray.exceptions.RayError:
                self._replace(actor)
            except queue.Empty:
                if self._ready:
                    waiting_since = time.monotonic()
                elif time.monotonic() - waiting_since > self._max_wait_seconds:
                    message = f"No worker could be placed for {self._max_wait_seconds:g} s. See `ray status`."
                    self._error = WorkError(message)
        raise self._error

    def _replace(self, actor: Any) -> None:
        import ray

        self._ready.discard(actor)
        if self._error is None:
            ray.kill(actor)
            self._counters.add("replaced_workers")
            self._add_actor()

    def _add_actor(self) -> None:
        options = {"num_gpus": self._sizing.gpus, "num_cpus": self._sizing.cpus, "scheduling_strategy": "SPREAD"}
        if self._sizing.host_bytes:
            options["memory"] = self._sizing.host_bytes
        with self._lock:
            if self._error is None:
                actor = actor_class().options(**options).remote(self._cluster.home)
                self._actors[actor] = ProcessIdentity()
                threading.Thread(target=self._admit, args=(actor,), daemon=True).start()

    def _admit(self, actor: Any) -> None:
        """Check a new actor's node, prepare its worker, and add the actor to the idle ones.

        This runs in a thread, since a replacement may have to wait for room while the other actors carry on.
        """
        import ray

        sizing = self._sizing
        try:
            paths = [path for path in self._spec.paths if is_local(path) and os.path.isabs(path)]
            node = ray.get(actor.describe.remote(paths))
            self._actors[actor] = ProcessIdentity.model_validate(node)
            check_node(node)
            self._has_cuda = ray.get(actor.prepare.remote(self._spec.class_name, sizing.threads, sizing.gpus > 0))
            if not self._has_cuda and not self._cpus_were_chosen:
                self._warn_of_unused_gpus(node)
        except RequestError as error:  # if the actor raised it, Ray has wrapped it, and `cause` is the original
            self._error = self._error or getattr(error, "cause", error)
        except ray.exceptions.RayError as error:
            self._failed_starts_allowed -= 1
            if "ModuleNotFoundError" in str(error) or "ImportError" in str(error) or self._failed_starts_allowed < 0:
                cause = str(error).strip().splitlines()[-1]
                message = f"Workers cannot start ({cause}). Every node needs fastvideo-flows {package_version()}."
                self._error = self._error or RequestError(message)
            self._replace(actor)
        else:
            self._ready.add(actor)
            self._idle.put(actor)

    def _warn_of_unused_gpus(self, node: dict[str, Any]) -> None:
        host = node["host"]
        if self._sizing.gpus:
            self._cluster.notice_once(f"CUDA_VISIBLE_DEVICES hides the GPUs of {host}, so its workers run on CPUs.")
        elif node["has_gpu"]:
            self._cluster.notice_once(
                f"{host} has a GPU that Ray does not see, so its workers run on CPUs. Put the driver's "
                "libraries on LD_LIBRARY_PATH before Ray starts, or give --gpus-per-worker 0 if you mean it."
            )


def check_node(node: dict[str, Any]) -> None:
    """Refuse a node that has another version of this package, or that cannot see one of the job's local paths."""
    if node["version"] != package_version():
        raise RequestError(
            f"The node {node['host']} has fastvideo-flows {node['version']} and this machine has {package_version()}. "
            "Install the same on every node."
        )
    if node["unseen"]:
        raise RequestError(
            f"The node {node['host']} cannot see {node['unseen'][0]}. Use a disk that all nodes share, or a URL such "
            "as s3://."
        )
