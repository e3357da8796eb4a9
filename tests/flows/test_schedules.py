"""Tests which schedules are active under `fvflow serve`, at the first start, after an upgrade and after restarts."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml
from prefect.client.orchestration import SyncPrefectClient

from flows.cli.schedules import Schedules
from tests.support.deployments import fvflow_serve
from tests.support.s3 import wait_until

SHIPPED = Path(__file__).parents[2] / "deployments/prefect.yaml"


def nightly_is_active(server):
    nightly = server.deployments()["nightly"]
    return nightly["schedules"][0]["active"] and not nightly["paused"]


def set_nightly_active(server, active):
    """Turn the nightly's schedule on or off, as the UI's toggle does."""
    nightly = server.deployments()["nightly"]
    path = f"/deployments/{nightly['id']}/schedules/{nightly['schedules'][0]['id']}"
    server.request(path, {"active": active}, "PATCH")


def scheduled_runs(server):
    query = {"flows": {"name": {"any_": ["nightly"]}}, "flow_runs": {"state": {"type": {"any_": ["SCHEDULED"]}}}}
    return server.request("/flow_runs/filter", query)


def shipped_entries():
    return yaml.safe_load(SHIPPED.read_text())["deployments"]


def test_nothing_is_scheduled_by_default(served):
    assert not nightly_is_active(served)
    assert scheduled_runs(served) == []
    assert "--nightly" in served.run.stderr_so_far()


@pytest.fixture
def client(served):
    """Yield a client of the shared server with its work pool paused, and restore the nightly afterwards."""
    nightly = served.deployments()["nightly"]
    served.request("/work_pools/fvflow", {"is_paused": True}, "PATCH")
    with SyncPrefectClient(served.url, auth_string=served.password) as client:
        yield client
    set_nightly_active(served, False)
    served.request(f"/deployments/{nightly['id']}", {"parameters": nightly["parameters"]}, "PATCH")
    for run in served.request("/flow_runs/filter", {"flow_runs": {"tags": {"all_": ["auto-scheduled"]}}}):
        served.request(f"/flow_runs/{run['id']}", method="DELETE")
    served.request("/work_pools/fvflow", {"is_paused": False}, "PATCH")


def create_scheduled_run(server):
    """Make the server schedule the nightly's next run, and return that run's id."""
    now = datetime.now(UTC)
    period = {"start_time": now.isoformat(), "end_time": (now + timedelta(days=3)).isoformat(), "max_runs": 1}
    server.request(f"/deployments/{server.deployments()['nightly']['id']}/schedule", period)
    return wait_until(lambda: scheduled_runs(server))[0]["id"]


def test_upgrade_turns_off_a_nightly_that_was_never_used(served, client, tmp_path):
    set_nightly_active(served, True)
    assert Schedules(client, shipped_entries(), tmp_path).turn_off_inherited_nightly()
    assert not nightly_is_active(served)


def test_upgrade_deletes_an_overdue_nightly_run(served, client, tmp_path):
    set_nightly_active(served, True)
    last_night = (datetime.now(UTC) - timedelta(days=1)).isoformat()
    overdue = {"type": "SCHEDULED", "name": "Late", "state_details": {"scheduled_time": last_night}}
    run = create_scheduled_run(served)
    served.request(f"/flow_runs/{run}/set_state", {"state": overdue, "force": True})
    Schedules(client, shipped_entries(), tmp_path).turn_off_inherited_nightly()
    assert run not in [each["id"] for each in scheduled_runs(served)]


def test_upgrade_keeps_a_nightly_whose_scheduled_run_has_succeeded(served, client, tmp_path):
    set_nightly_active(served, True)
    served.request(
        f"/flow_runs/{create_scheduled_run(served)}/set_state", {"state": {"type": "COMPLETED"}, "force": True}
    )
    Schedules(client, shipped_entries(), tmp_path).turn_off_inherited_nightly()
    assert nightly_is_active(served)


def test_an_upgrade_keeps_a_nightly_that_the_user_edited(served, client, tmp_path):
    set_nightly_active(served, True)
    edited = {"parameters": {"settings": {"output_dir": str(tmp_path)}}}
    served.request(f"/deployments/{served.deployments()['nightly']['id']}", edited, "PATCH")
    Schedules(client, shipped_entries(), tmp_path).turn_off_inherited_nightly()
    assert nightly_is_active(served)


def test_schedule_turned_off_in_the_deployments_file_becomes_inactive(served, client, tmp_path):
    for active in (True, False):
        entries = [{"name": "nightly", "schedules": [{"slug": "nightly", "active": active}]}]
        with Schedules(client, entries, tmp_path).preserve_on_off_state():
            set_nightly_active(served, active)  # as deploying the file does
    assert not nightly_is_active(served)


@pytest.mark.slow
def test_a_schedule_stays_on_over_restarts_until_it_is_turned_off(tmp_path):
    with fvflow_serve(tmp_path, flags=["--nightly"]) as server:
        assert nightly_is_active(server)
        wait_until(lambda: scheduled_runs(server), interval=0.5)
    with fvflow_serve(tmp_path) as server:
        assert nightly_is_active(server)
    with fvflow_serve(tmp_path, flags=["--deployments", SHIPPED]) as server:  # which has `active: false`
        assert nightly_is_active(server)
    with fvflow_serve(tmp_path, flags=["--no-nightly"]) as server:
        assert not nightly_is_active(server)
        assert scheduled_runs(server) == []
