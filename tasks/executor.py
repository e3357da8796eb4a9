"""The executor that flows use. Its workers are Ray actors, and on a Prefect server each step and job is a task run.

prefect-ray does not serve, since it has no actors to keep a model loaded. Ray Data would give no task run for each
shard.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from fastvideo_core.errors import RequestError
from fastvideo_core.executor import Executor, Job, JobTask, Result, Worker, Workers, WorkerSpec
from tasks.runtime.accounts import charged
from tasks.runtime.cluster import Cluster, ray_cluster
from tasks.runtime.pool import ActorPool
from tasks.settings import ClusterSettings, RaySettings
from tasks.ui.progress import show_progress
from tasks.ui.runs import watched_runs

MAX_THREADS = 4096  # effectively no limit: threads only wait for actors, whose number bounds how many tasks run

# A task under way: a future that ends with it, and a function that then gives its result or its last attempt's error.
Submitted = tuple[Future[Any], Callable[[], Any]]


class TaskRunner(Protocol):
    """Runs tasks in the driver, and retries them."""

    def run(self, task: JobTask) -> Any:
        """Run a task in this thread. Return its result, or raise its last attempt's error."""

    def submit(self, task: JobTask) -> Submitted:
        """Start a task in another thread."""


class UnrecordedTasks:
    """The `TaskRunner` of a command that has no Prefect server."""

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads = threads

    def run(self, task: JobTask) -> Any:
        return task.run_with_retries()

    def submit(self, task: JobTask) -> Submitted:
        future = self._threads.submit(task.run_with_retries)
        return future, lambda: future.exception() or future.result()


class RayExecutor(Executor):
    """Runs a stage within a flow. Ray is started or joined only when the stage has a job for a worker."""

    def __init__(self, cluster: Cluster, settings: RaySettings, tasks: TaskRunner) -> None:
        self.cluster = cluster
        self._settings = settings  # only some flows' settings have `workers` and `gpus_per_worker`
        self._tasks = tasks

    def step(self, kind: str, function: Callable[[], Result], name: str | None = None) -> Result:
        result: Result = self.run(JobTask(kind, name or kind, lambda attempt: function(), retries=0))
        return result

    def run(self, task: JobTask) -> Any:
        """Run a step that may be retried."""
        return self._tasks.run(task)

    progress = staticmethod(show_progress)

    def expect_jobs(self) -> None:
        self.cluster.start()

    def start(self, spec: WorkerSpec[Worker], jobs: int) -> AbstractContextManager[Workers[Worker]]:
        workers = getattr(self._settings, "workers", None)
        if not workers and spec.cpus_each:
            workers = max(1, self.cluster.cpus() // spec.cpus_each)
        gpus = getattr(self._settings, "gpus_per_worker", None) if spec.uses_gpu else 0
        return charged(ActorPool(self.cluster, ClusterSettings(workers=workers, gpus_per_worker=gpus), spec, jobs))

    def outcomes(
        self, waiting: deque[Job], as_task: Callable[[Job], JobTask], window: int
    ) -> Iterator[tuple[Job, Any]]:
        for job, outcome in submit_in_window(lambda job: self._tasks.submit(as_task(job)), waiting, window):
            if isinstance(outcome, RequestError):
                raise outcome
            yield job, outcome


@contextmanager
def ray_executor(settings: RaySettings) -> Iterator[RayExecutor]:
    """Open an executor on the Ray that `settings` name. A flow within another shares the outer flow's cluster."""
    with ray_cluster(settings) as cluster, ThreadPoolExecutor(MAX_THREADS) as threads:
        tasks: TaskRunner = UnrecordedTasks(threads)
        if watched_runs():
            from tasks.prefect_tasks import PrefectTasks

            tasks = PrefectTasks()
        yield RayExecutor(cluster, settings, tasks)


def submit_in_window(submit: Callable[[Job], Submitted], waiting: deque[Job], window: int) -> Iterator[tuple[Job, Any]]:
    """Run at most `window` jobs at once, and yield each with its task's result or exception as it ends.

    Thousands of pending tasks would stall Prefect. The caller may add or remove `waiting` jobs meanwhile.
    """
    running: dict[Future[Any], tuple[Job, Callable[[], Any]]] = {}
    while waiting or running:
        while waiting and len(running) < window:
            job = waiting.popleft()
            future, outcome = submit(job)
            running[future] = job, outcome
        for finished in wait(running, return_when=FIRST_COMPLETED).done:
            job, outcome = running.pop(finished)
            yield job, outcome()
