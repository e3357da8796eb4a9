"""What all our Prefect tasks have in common."""

from collections.abc import Callable
from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE

from fastvideo_core.executor import can_retry


def task(name: str, **options: Any) -> Callable[[Callable[..., Any]], Task[..., Any]]:
    """Storage decides what is finished, so Prefect neither caches nor stores results."""
    shared: dict[str, Any] = {
        "task_run_name": name,
        "cache_policy": NO_CACHE,
        "persist_result": False,
        "retry_condition_fn": lambda _task, _run, state: can_retry(state.data),
    }
    return lambda function: Task(function, name=name, **shared | options)
