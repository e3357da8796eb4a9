"""Tests what `fvflow serve` adds to Prefect's server: no submission is lost, and dead runs are marked Crashed."""

import json
import signal
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.datasets import build
from tests.support.deployments import Server, fvflow_serve
from tests.support.media import sidecar_folder
from tests.support.processes import EMBEDDED, Run, marked
from tests.support.s3 import free_port, wait_until

CRASHING_FLOW_SCRIPT = """
import os
from flows.flow import flow
from flows.settings import VerifySettings

@flow(name="dies")
def dies(settings: VerifySettings):
    os._exit(1)

dies(VerifySettings(output_dir="/"))
"""


def test_concurrent_submissions_each_create_exactly_one_run(served):
    url = f"{served.url}/deployments/{served.deployments()['rerun']['id']}/create_flow_run"
    body = {"parameters": {"settings": {"output_dir": "/out"}}, "state": {"type": "PAUSED"}, "tags": ["at once"]}

    def submit(_):
        request = urllib.request.Request(url, json.dumps(body).encode(), served.headers)
        with urllib.request.urlopen(request) as response:
            return response.status

    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(submit, range(24))) == [201] * 24
    assert served.request("/flow_runs/count", {"flow_runs": {"tags": {"all_": ["at once"]}}}) == 24


@pytest.mark.slow
def test_flow_run_whose_process_died_is_marked_crashed(served):
    Run(program=(sys.executable, "-c", CRASHING_FLOW_SCRIPT), env=served.env).finish()
    (run,) = served.request("/flow_runs/filter", {"flows": {"name": {"any_": ["dies"]}}})
    state = served.ended(run["id"], seconds=120)
    assert state["type"] == "CRASHED"
    assert "Run the same command again" in state["message"]


@pytest.mark.slow
def test_flow_run_killed_together_with_serve_is_marked_crashed_at_the_next_start(tmp_path):
    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "data")
    settings = {"model_path": "tiny", "data_path": tmp_path / "data", "output_dir": tmp_path / "run"}
    server = Server(f"http://127.0.0.1:{(port := free_port())}/api")
    env = EMBEDDED | {"HOME": str(tmp_path)}
    first = Run("serve", "--port", port, "--state-dir", tmp_path / "state", env=env)
    try:
        wait_until(server.is_deployed, interval=0.5)
        run = server.start("train", settings | {"max_train_steps": 10**6})
        wait_until(lambda: server.task_states(run).get("train") == "RUNNING", interval=0.5)
    finally:
        first.signal_everything(signal.SIGKILL)
        first.finish()
    wait_until(lambda: first.signal_everything(signal.SIGKILL) or not marked(first.mark))
    with fvflow_serve(tmp_path) as server:
        state = server.ended(run, seconds=60)
        assert state["type"] == "CRASHED"
        assert "Choose Retry" in state["message"]
        assert server.task_states(run)["train"] == "CRASHED"
