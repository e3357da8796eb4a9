"""What all our Prefect tasks have in common."""

from collections.abc import Callable
from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE

from fastvideo_core.errors import RequestError
from fastvideo_core.executor import PoolClosedError


def _may_pass(_task: Any, _run: Any, state: Any) -> bool:
    return not isinstance(state.data, RequestError | PoolClosedError)


def task(name: str, **options: Any) -> Callable[[Callable[..., Any]], Task[..., Any]]:
    """Storage decides what is finished, so Prefect neither caches nor stores results."""
    shared: dict[str, Any] = {
        "task_run_name": name,
        "cache_policy": NO_CACHE,
        "persist_result": False,
        "retry_condition_fn": _may_pass,
    }
    return lambda function: Task(function, name=name, **shared | options)
