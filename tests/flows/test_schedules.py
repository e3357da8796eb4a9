"""Which schedules are on under `fvflow serve`, at its first start and at later ones."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml
from prefect.client.orchestration import SyncPrefectClient

from flows.cli.schedules import Schedules
from tests.support.deployments import fvflow_serve
from tests.support.s3 import wait_until

SHIPPED = Path(__file__).parents[2] / "deployments/prefect.yaml"


def is_on(server):
    nightly = server.deployments()["nightly"]
    return nightly["schedules"][0]["active"] and not nightly["paused"]


def switch(server, active):
    """As the UI's toggle does."""
    nightly = server.deployments()["nightly"]
    path = f"/deployments/{nightly['id']}/schedules/{nightly['schedules'][0]['id']}"
    server.request(path, {"active": active}, "PATCH")


def scheduled_runs(server):
    query = {"flows": {"name": {"any_": ["nightly"]}}, "flow_runs": {"state": {"type": {"any_": ["SCHEDULED"]}}}}
    return server.request("/flow_runs/filter", query)


def shipped_entries():
    return yaml.safe_load(SHIPPED.read_text())["deployments"]


def test_nothing_is_scheduled_unasked(served):
    assert not is_on(served)
    assert scheduled_runs(served) == []
    assert "--nightly" in served.run.stderr_so_far()


@pytest.fixture
def client(served):
    """The suite's server, whose nightly is put back afterwards. Its worker takes no run meanwhile."""
    nightly = served.deployments()["nightly"]
    served.request("/work_pools/fvflow", {"is_paused": True}, "PATCH")
    with SyncPrefectClient(served.url, auth_string=served.password) as client:
        yield client
    switch(served, False)
    served.request(f"/deployments/{nightly['id']}", {"parameters": nightly["parameters"]}, "PATCH")
    for run in served.request("/flow_runs/filter", {"flow_runs": {"tags": {"all_": ["auto-scheduled"]}}}):
        served.request(f"/flow_runs/{run['id']}", method="DELETE")
    served.request("/work_pools/fvflow", {"is_paused": False}, "PATCH")


def run_by_schedule(server):
    """Have the server's scheduler make the runs of the coming days, and return one."""
    now = datetime.now(UTC)
    period = {"start_time": now.isoformat(), "end_time": (now + timedelta(days=3)).isoformat(), "max_runs": 1}
    server.request(f"/deployments/{server.deployments()['nightly']['id']}/schedule", period)
    return wait_until(lambda: scheduled_runs(server))[0]["id"]


def test_an_upgrade_turns_off_a_nightly_that_nobody_took_up(served, client, tmp_path):
    switch(served, True)
    assert Schedules(client, shipped_entries(), tmp_path).turn_off_inherited_nightly()
    assert not is_on(served)


def test_an_upgrade_drops_the_run_that_fell_due_meanwhile(served, client, tmp_path):
    switch(served, True)
    last_night = (datetime.now(UTC) - timedelta(days=1)).isoformat()
    overdue = {"type": "SCHEDULED", "name": "Late", "state_details": {"scheduled_time": last_night}}
    run = run_by_schedule(served)
    served.request(f"/flow_runs/{run}/set_state", {"state": overdue, "force": True})
    Schedules(client, shipped_entries(), tmp_path).turn_off_inherited_nightly()
    assert run not in [each["id"] for each in scheduled_runs(served)]


def test_an_upgrade_keeps_a_nightly_that_has_passed_by_its_schedule(served, client, tmp_path):
    switch(served, True)
    served.request(f"/flow_runs/{run_by_schedule(served)}/set_state", {"state": {"type": "COMPLETED"}, "force": True})
    Schedules(client, shipped_entries(), tmp_path).turn_off_inherited_nightly()
    assert is_on(served)


def test_an_upgrade_keeps_a_nightly_that_the_user_edited(served, client, tmp_path):
    switch(served, True)
    edited = {"parameters": {"settings": {"output_dir": str(tmp_path)}}}
    served.request(f"/deployments/{served.deployments()['nightly']['id']}", edited, "PATCH")
    Schedules(client, shipped_entries(), tmp_path).turn_off_inherited_nightly()
    assert is_on(served)


def test_a_schedule_that_the_user_turns_off_in_their_file_goes_off(served, client, tmp_path):
    for active in (True, False):
        entries = [{"name": "nightly", "schedules": [{"slug": "nightly", "active": active}]}]
        with Schedules(client, entries, tmp_path).preserve_on_off_state():
            switch(served, active)  # as deploying the file does
    assert not is_on(served)


@pytest.mark.slow
def test_a_schedule_stays_on_over_restarts_until_it_is_turned_off(tmp_path):
    with fvflow_serve(tmp_path, flags=["--nightly"]) as server:
        assert is_on(server)
        wait_until(lambda: scheduled_runs(server), interval=0.5)
    with fvflow_serve(tmp_path) as server:
        assert is_on(server)
    with fvflow_serve(tmp_path, flags=["--deployments", SHIPPED]) as server:  # which has `active: false`
        assert is_on(server)
    with fvflow_serve(tmp_path, flags=["--no-nightly"]) as server:
        assert not is_on(server)
        assert scheduled_runs(server) == []
