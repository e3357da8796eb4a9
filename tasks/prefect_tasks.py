"""Makes a Prefect task run of each step and job of a flow run."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from prefect import State, Task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run
from prefect.states import Cancelled
from prefect.utilities.annotations import quote

from fastvideo_core.executor import JobTask
from tasks.runtime.signals import signal_errors


class PrefectTasks:
    """The `TaskRunner` of a flow run. Prefect does the retries, so that its UI shows them."""

    def run(self, task: JobTask) -> Any:
        signals: list[BaseException] = []

        def run_until_signal(attempt: int) -> Any:
            try:
                return task.run(attempt)
            except signal_errors() as signal:  # Prefect would call the task run Crashed
                signals.append(signal)
                return Cancelled(message="Its flow run was stopped.")

        result = _declared(task)(task.name, run_until_signal)
        if signals:
            raise signals[0]
        return result.unquote()

    def submit(self, task: JobTask) -> tuple[Future[Any], Callable[[], Any]]:
        future: Any = _declared(task).submit(task.name, task.run)

        def outcome() -> Any:
            result = future.result(raise_on_failure=False)
            return result.unquote() if isinstance(result, quote) else result

        return future.wrapped_future, outcome


def _declared(task: JobTask) -> Task[[str, Callable[[int], Any]], quote]:
    return _prefect_task(task.kind, task.retries, task.may_retry, task.retry_delays)


@functools.cache
def _prefect_task(
    kind: str, retries: int, may_retry: Callable[[BaseException], bool], retry_delays: tuple[float, ...]
) -> Task[[str, Callable[[int], Any]], quote]:
    """Make a Prefect task that neither caches nor stores its result, since the storage decides what is finished."""

    def run(name: str, function: Callable[[int], Any]) -> Any:
        # Prefect searches arguments and results for futures. A closure hides the arguments, and `quote` the result.
        result = function(task_run.get_run_count())
        return result if isinstance(result, State) else quote(result)

    run.__name__ = run.__qualname__ = kind.replace(" ", "_")  # from which Prefect derives the task's key
    options: dict[str, Any] = {
        "task_run_name": "{name}",
        "cache_policy": NO_CACHE,
        "persist_result": False,
        "retries": retries,
        "retry_delay_seconds": list(retry_delays),
        "retry_condition_fn": lambda _task, _run, state: may_retry(state.data),
    }
    return Task(run, name=kind, **options)
