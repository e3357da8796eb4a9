"""Manages the schedules of `fvflow serve`. A schedule is on only if the user turned it on, and stays so on restart."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.responses import DeploymentResponse

from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage

_NIGHTLY = "flows.nightly.nightly"
_SHIPPED_CRON = "0 2 * * *"


class Schedules:
    """The schedules on the server. `entries` are the deployments in the prefect.yaml that is being served."""

    def __init__(self, client: SyncPrefectClient, entries: Sequence[Mapping[str, Any]], state_folder: Path) -> None:
        self._client = client
        self._entries = entries
        self._state_file = state_folder / "schedules.json"  # which schedules the file had on and off at the last start

    def turn_off_inherited_nightly(self) -> bool:
        """Turn off the nightly's schedule, which release 0.2.0 turned on unasked, and return whether that was done.

        A schedule that the user has since put to use is left on.
        """
        if self._state_file.exists():
            return False
        nightly = self._nightly()
        if nightly is None or not _is_scheduled(nightly) or self._is_in_use(nightly):
            return False
        self.turn_nightly_off()
        return True

    def turn_nightly_off(self) -> None:
        """Turn the schedule off. Call this before the worker starts, or the worker would start an overdue run."""
        nightly = self._nightly()
        if nightly is None:
            return
        for schedule in nightly.schedules:
            self._client.update_deployment_schedule(nightly.id, schedule.id, active=False)
        for run in self._scheduled_runs(nightly, "SCHEDULED"):
            self._client.delete_flow_run(run.id)

    def turn_nightly_on(self) -> None:
        nightly = self._nightly()
        if nightly is None or not nightly.schedules:
            raise RequestError(
                "--nightly finds no schedule to turn on. Start without it, and add one to the nightly's deployment."
            )
        self._client.resume_deployment(nightly.id)
        if not any(schedule.active for schedule in nightly.schedules):
            for schedule in nightly.schedules:
                self._client.update_deployment_schedule(nightly.id, schedule.id, active=True)

    @contextmanager
    def preserve_on_off_state(self) -> Iterator[None]:
        """Deploying within the block leaves each schedule on or off, unless its `active` was changed in the file."""
        previous_in_file = json.loads(self._state_file.read_text()) if self._state_file.exists() else {}
        current_in_file = {
            f"{entry.get('name')}/{schedule['slug']}": schedule.get("active", True)
            for entry in self._entries
            for schedule in entry.get("schedules") or []
            if isinstance(schedule, dict) and "slug" in schedule
        }
        active_before = {
            f"{deployment.name}/{schedule.slug}": schedule.active
            for deployment in self._client.read_deployments()
            for schedule in deployment.schedules
        }
        try:
            yield
        finally:
            for deployment in self._client.read_deployments():
                for schedule in deployment.schedules:
                    key = f"{deployment.name}/{schedule.slug}"
                    in_file = current_in_file.get(key)
                    is_unchanged = key in current_in_file and in_file == previous_in_file.get(key, in_file)
                    if is_unchanged and active_before.get(key, schedule.active) != schedule.active:
                        self._client.update_deployment_schedule(deployment.id, schedule.id, active=active_before[key])
        Storage(str(self._state_file.parent)).write(self._state_file.name, json.dumps(current_in_file).encode())

    def describe(self) -> str:
        scheduled = sorted(deployment.name for deployment in filter(_is_scheduled, self._client.read_deployments()))
        text = f"On a schedule: {', '.join(scheduled) or 'nothing'}."
        nightly = self._nightly()
        if nightly and nightly.schedules and not _is_scheduled(nightly):
            text += " To turn the nightly on, start with --nightly, or switch its schedule on in the UI."
        return text

    def _nightly(self) -> DeploymentResponse | None:
        deployments = self._client.read_deployments()
        return next((found for found in deployments if (found.name, found.entrypoint) == ("nightly", _NIGHTLY)), None)

    def _is_in_use(self, nightly: DeploymentResponse) -> bool:
        """Whether the user edited the deployment, or accepted a baseline, as a successful scheduled run shows."""
        shipped_parameters = [entry.get("parameters") for entry in self._entries if entry["name"] == nightly.name]
        crons = [getattr(scheduled.schedule, "cron", None) for scheduled in nightly.schedules]
        is_edited = crons != [_SHIPPED_CRON] or nightly.parameters not in shipped_parameters
        return is_edited or bool(self._scheduled_runs(nightly, "COMPLETED"))

    def _scheduled_runs(self, deployment: DeploymentResponse, state: str) -> list[FlowRun]:
        runs = self._client.read_flow_runs(
            deployment_filter=DeploymentFilter(id={"any_": [deployment.id]}),
            flow_run_filter=FlowRunFilter(state={"type": {"any_": [state]}}),
        )
        return [run for run in runs if run.auto_scheduled]


def _is_scheduled(deployment: DeploymentResponse) -> bool:
    return not deployment.paused and any(schedule.active for schedule in deployment.schedules)
