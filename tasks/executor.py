"""The executor that flows use: workers are Ray actors, and each step and job is a Prefect task run."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import contextmanager
from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture
from prefect.runtime import task_run
from prefect.utilities.annotations import quote

from fastvideo_core.errors import RequestError
from fastvideo_core.executor import RETRY_DELAYS, Executor, Job, JobTask, Result, Worker, WorkerSpec, can_retry
from tasks.runtime.cluster import Cluster, ray_cluster
from tasks.runtime.pool import ActorPool
from tasks.settings import ClusterSettings, RaySettings
from tasks.ui.progress import show_progress


def task(name: str, **options: Any) -> Callable[[Callable[..., Any]], Task[..., Any]]:
    """Make a Prefect task that neither caches nor stores its result, since the storage decides what is finished."""
    shared: dict[str, Any] = {
        "task_run_name": name,
        "cache_policy": NO_CACHE,
        "persist_result": False,
        "retry_condition_fn": lambda _task, _run, state: can_retry(state.data),
    }
    return lambda function: Task(function, name=name, **shared | options)


class RayExecutor(Executor):
    """Runs a stage within a flow. Ray is started or joined only when the stage has a job for a worker."""

    def __init__(self, cluster: Cluster, settings: RaySettings) -> None:
        self.cluster = cluster
        self._settings = settings  # only some flows' settings have `workers` and `gpus_per_worker`

    def step(self, kind: str, function: Callable[[], Result], name: str | None = None) -> Result:
        result: Result = _prefect_task(kind, retries=0)(name or kind, lambda attempt: function()).unquote()
        return result

    progress = staticmethod(show_progress)

    def start(self, spec: WorkerSpec[Worker], jobs: int) -> ActorPool[Worker]:
        workers = getattr(self._settings, "workers", None)
        if not workers and spec.cpus_each:
            workers = max(1, self.cluster.cpus() // spec.cpus_each)
        gpus = getattr(self._settings, "gpus_per_worker", None) if spec.uses_gpu else 0
        return ActorPool(self.cluster, ClusterSettings(workers=workers, gpus_per_worker=gpus), spec, jobs)

    def outcomes(
        self, waiting: deque[Job], as_task: Callable[[Job], JobTask], window: int
    ) -> Iterator[tuple[Job, Any]]:
        def submit(job: Job) -> PrefectFuture[Any]:
            work = as_task(job)
            return _prefect_task(work.kind, work.retries).submit(work.name, work.run)

        for job, outcome in submit_in_window(submit, waiting, window):
            if isinstance(outcome, RequestError):
                raise outcome
            yield job, outcome.unquote() if isinstance(outcome, quote) else outcome


@contextmanager
def ray_executor(settings: RaySettings) -> Iterator[RayExecutor]:
    """Open an executor on the Ray that `settings` name. A flow within another shares the outer flow's cluster."""
    with ray_cluster(settings) as cluster:
        yield RayExecutor(cluster, settings)


def submit_in_window(
    submit: Callable[[Job], PrefectFuture[Any]], waiting: deque[Job], window: int
) -> Iterator[tuple[Job, Any]]:
    """Run at most `window` jobs at once, and yield each with its task's result or exception as it ends.

    Thousands of pending tasks would stall Prefect. The caller may add or remove `waiting` jobs meanwhile.
    """
    running: dict[Any, tuple[Job, Any]] = {}
    while waiting or running:
        while waiting and len(running) < window:
            job = waiting.popleft()
            future: Any = submit(job)
            running[future.wrapped_future] = job, future
        for finished in wait(running, return_when=FIRST_COMPLETED).done:
            job, future = running.pop(finished)
            yield job, future.result(raise_on_failure=False)


@functools.cache
def _prefect_task(kind: str, retries: int) -> Task[[str, Callable[[int], Any]], quote]:
    def run(name: str, function: Callable[[int], Any]) -> quote:
        # Prefect searches arguments and results for futures. A closure hides the arguments, and `quote` the result.
        return quote(function(task_run.get_run_count()))

    run.__name__ = run.__qualname__ = kind.replace(" ", "_")  # from which Prefect derives the task's key
    return task(kind, task_run_name="{name}", retries=retries, retry_delay_seconds=RETRY_DELAYS)(run)
