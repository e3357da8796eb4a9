"""Marks flow runs as crashed whose process has died.

Prefect would show them as running for ever if their worker died with them. So each run is labelled with its process.
"""

from contextlib import suppress
from typing import Any

import psutil
from prefect.client.orchestration import get_client
from prefect.client.schemas import FlowRun
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.states import Crashed
from pydantic import ValidationError

from fastvideo_core.process.identity import ProcessIdentity, this_process

_LABEL = "fvflow.process"
_UNFINISHED = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}


class _RunProcess(ProcessIdentity):
    run_count: int


def label_with_process(run: FlowRun) -> None:
    with get_client(sync_client=True) as client:
        attempt = _RunProcess(**this_process(), run_count=run.run_count)
        client.update_flow_run_labels(run.id, {_LABEL: attempt.model_dump_json()})


def crash_dead_runs(idle_pool: str | None = None) -> None:
    """Mark this machine's dead runs as crashed. Call it with `idle_pool` before that work pool's worker starts.

    Every unfinished run of `idle_pool` then counts as dead, unless a process on this machine has the run's id.
    """
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=FlowRunFilter(state=_UNFINISHED)):
            is_unattended = idle_pool is not None and run.work_pool_name == idle_pool and not _has_process(run)
            if is_unattended or (run.state and run.state.is_running() and _has_ended(run)):
                _mark_crashed(client, run)


def _has_ended(run: FlowRun) -> bool:
    with suppress(ValidationError):
        attempt = _RunProcess.model_validate_json(str(run.labels.get(_LABEL)))
        return attempt.run_count == run.run_count and attempt.has_ended
    return False


def _has_process(run: FlowRun) -> bool:
    environments = (process.info["environ"] or {} for process in psutil.process_iter(["environ"]))
    return any(env.get("PREFECT__FLOW_RUN_ID", "").replace("-", "") == run.id.hex for env in environments)


def _mark_crashed(client: Any, run: FlowRun) -> None:
    if run.parent_task_run_id:
        advice = "Retry its parent"
    else:
        advice = "Choose Retry in its menu" if run.deployment_id else "Run the same command again"
    message = f"The process of this run has died. {advice}: finished work is kept."
    run_filter = FlowRunFilter(id={"any_": [run.id]})
    for task in client.read_task_runs(flow_run_filter=run_filter, task_run_filter=TaskRunFilter(state=_UNFINISHED)):
        client.set_task_run_state(task.id, Crashed(message=message), force=True)
    client.set_flow_run_state(run.id, Crashed(message=message), force=True)
