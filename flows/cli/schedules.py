"""Which schedules are on under `fvflow serve`: only those that the user turned on, and those also after a restart."""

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
        self._record = state_folder / "schedules.json"  # which schedules the file had on and off at the last start

    def turn_off_inherited_nightly(self) -> bool:
        """Release 0.2.0 turned the nightly on unasked. Turn it off unless the user took it up, and say if we did."""
        if self._record.exists():
            return False
        nightly = self._nightly()
        if nightly is None or not _is_scheduled(nightly) or self._was_taken_up(nightly):
            return False
        self.turn_nightly_off()
        return True

    def turn_nightly_off(self) -> None:
        """Call it before the worker starts, which would take a run that fell due while the server was stopped."""
        nightly = self._nightly()
        if nightly is None:
            return
        for schedule in nightly.schedules:
            self._client.update_deployment_schedule(nightly.id, schedule.id, active=False)
        for run in self._runs_by_schedule(nightly, "SCHEDULED"):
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
        last_in_file = json.loads(self._record.read_text()) if self._record.exists() else {}
        now_in_file = {
            f"{entry.get('name')}/{schedule['slug']}": schedule.get("active", True)
            for entry in self._entries
            for schedule in entry.get("schedules") or []
            if isinstance(schedule, dict) and "slug" in schedule
        }
        before = {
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
                    is_unchanged = key in now_in_file and now_in_file[key] == last_in_file.get(key, now_in_file[key])
                    if is_unchanged and before.get(key, schedule.active) != schedule.active:
                        self._client.update_deployment_schedule(deployment.id, schedule.id, active=before[key])
        Storage(str(self._record.parent)).write(self._record.name, json.dumps(now_in_file).encode())

    def describe(self) -> str:
        scheduled = sorted(each.name for each in self._client.read_deployments() if _is_scheduled(each))
        text = f"On a schedule: {', '.join(scheduled) or 'nothing'}."
        nightly = self._nightly()
        if nightly and nightly.schedules and not _is_scheduled(nightly):
            text += " To turn the nightly on, start with --nightly, or switch its schedule on in the UI."
        return text

    def _nightly(self) -> DeploymentResponse | None:
        deployments = self._client.read_deployments()
        return next((each for each in deployments if (each.name, each.entrypoint) == ("nightly", _NIGHTLY)), None)

    def _was_taken_up(self, nightly: DeploymentResponse) -> bool:
        """Whether the user edited the deployment, or a scheduled run has passed, which takes an accepted baseline."""
        shipped_parameters = [entry.get("parameters") for entry in self._entries if entry["name"] == nightly.name]
        crons = [getattr(each.schedule, "cron", None) for each in nightly.schedules]
        is_edited = crons != [_SHIPPED_CRON] or nightly.parameters not in shipped_parameters
        return is_edited or bool(self._runs_by_schedule(nightly, "COMPLETED"))

    def _runs_by_schedule(self, deployment: DeploymentResponse, state: str) -> list[FlowRun]:
        runs = self._client.read_flow_runs(
            deployment_filter=DeploymentFilter(id={"any_": [deployment.id]}),
            flow_run_filter=FlowRunFilter(state={"type": {"any_": [state]}}),
        )
        return [run for run in runs if run.auto_scheduled]


def _is_scheduled(deployment: DeploymentResponse) -> bool:
    return not deployment.paused and any(schedule.active for schedule in deployment.schedules)
