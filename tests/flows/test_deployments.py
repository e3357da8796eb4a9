"""Tests deployments/prefect.yaml on a real Prefect server and worker, started by `fvflow serve` or by hand."""

import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import threading
import urllib.error
import urllib.request
import zipfile
from functools import partial
from pathlib import Path

import pytest

from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.files.storage import Storage
from tasks.runtime.processes import python_child
from tests.support.datasets import SMALL, assert_same_rows, build, live_files, raw_rows
from tests.support.deployments import (
    DEPLOYMENTS,
    PREFECT,
    Server,
    clips_with_faults,
    fvflow_serve,
    run_id,
    stopped_afterwards,
)
from tests.support.manual import run_shell, shell_blocks, start_shell
from tests.support.media import sidecar_folder, write_sample
from tests.support.processes import EMBEDDED, Run, fvflow, marked
from tests.support.s3 import free_port, is_listening, wait_until
from tests.support.web import serve

PROJECT = Path(__file__).parents[2]
SERVE, PREPROCESS, RERUN, WORKER, DEPLOY = shell_blocks("docs/guides/prefect.md")


def shard_times_and_bytes(output):
    return {name: (os.stat(name).st_mtime_ns, Path(name).read_bytes()) for name in live_files(output)}


@pytest.fixture
def self_hosted_server(head, tmp_path):
    """Start a server and a worker and create the deployments, all with Prefect's own command line."""
    server = Server(f"http://127.0.0.1:{(port := free_port())}/api")
    start = f"-m prefect server start --host 127.0.0.1 --port {port} --no-ui --analytics-off".split()
    work, deploy = (shlex.split(block)[1:] for block in (WORKER, DEPLOY))
    env = {"PREFECT_API_URL": server.url, "RAY_ADDRESS": head.address, "HOME": str(tmp_path)}
    with python_child(start, os.environ | {"PREFECT_HOME": str(tmp_path / "prefect")}, tmp_path / "log") as process:
        wait_until(lambda: is_listening(port) or process.poll() is not None, interval=0.2)
        assert process.poll() is None, (tmp_path / "log").read_text()
        with stopped_afterwards(Run(*work, program=PREFECT, env=env | {"PREFECT_WORKER_QUERY_SECONDS": "1"})):
            pools = partial(server.request, "/work_pools/filter", {})
            wait_until(lambda: any(pool["base_job_template"] for pool in pools()), interval=0.5)
            server.cli(*deploy, cwd=PROJECT)
            yield server


def assert_deployed(server):
    """Assert that every flow is deployed with described form fields, and only the nightly has a schedule (off)."""
    deployments = server.deployments()
    assert deployments.keys() == DEPLOYMENTS
    crons = {name: [each["schedule"]["cron"] for each in it["schedules"]] for name, it in deployments.items()}
    assert crons == {name: ["0 2 * * *"] if name == "nightly" else [] for name in DEPLOYMENTS}
    assert not deployments["nightly"]["schedules"][0]["active"]
    for deployment in deployments.values():
        schema = deployment["parameter_openapi_schema"]
        form = schema["definitions"][schema["properties"]["settings"]["$ref"].rpartition("/")[2]]["properties"]
        assert {"output_dir", "run"} & form.keys()
        assert [name for name, field in form.items() if not field.get("description")] == []


def test_serve_deploys_every_flow_with_a_documented_form(served):
    assert_deployed(served)


@pytest.mark.slow
def test_self_hosted_server_gets_the_same_deployments_and_runs_preprocess(self_hosted_server, tmp_path):
    assert_deployed(self_hosted_server)
    settings = SMALL | {"input": [sidecar_folder(tmp_path / "in", 2)], "output_dir": tmp_path / "out"}
    assert self_hosted_server.ended(self_hosted_server.run_from_cli("preprocess", settings))["type"] == "COMPLETED"
    assert len(raw_rows(tmp_path / "out")) == 2


@pytest.mark.slow
def test_prefect_guide_commands_build_and_repair_a_dataset(head, tmp_path):
    for number in range(2):
        write_sample(tmp_path / "clips", f"{number}.mp4", f"clip {number}", number, count=17, height=64, width=112)
    port = free_port()
    env = {"HOME": str(tmp_path), "XDG_DATA_HOME": None}
    password_file = tmp_path / ".local/share/fvflow/serve/password"
    script = f"exec {SERVE.strip()} --port {port}"
    with stopped_afterwards(start_shell(script, tmp_path, env | {"RAY_ADDRESS": head.address})):
        password = wait_until(lambda: password_file.exists() and password_file.read_text().strip())
        server = Server(f"http://127.0.0.1:{port}/api", password)
        wait_until(server.is_deployed, interval=0.5)

        # Build the dataset.
        run_shell(PREPROCESS.replace("4200", str(port)), tmp_path, env)
        assert len(raw_rows(tmp_path / "out")) == 2

        # Damage a shard, and repair it with the rerun deployment.
        Path(live_files(tmp_path / "out")[0]).write_bytes(b"damaged")
        started = run_shell(RERUN, tmp_path, env | server.env)
        assert server.ended(run_id(started.stdout))["type"] == "COMPLETED"
    assert len(raw_rows(tmp_path / "out")) == 2
    assert verify_dataset(str(tmp_path / "out")).problems == []


def test_rerun_deployment_repairs_a_failed_shard_without_touching_the_others(served, head, tmp_path):
    out = tmp_path / "it's out"
    forbidden_clips = {"3.mp4"}
    with clips_with_faults(tmp_path / "in", forbidden_clips) as settings:
        # One clip cannot be downloaded, so its shard fails.
        run = served.start("preprocess", settings | {"output_dir": out, "ray_address": head.address})
        state = served.ended(run)
        assert state["type"] == "FAILED"
        assert shlex.split(state["message"].partition("To try again: ")[2]) == ["fvflow", "rerun", str(out)]
        expected = {f"{node} shard-0000{number}": "COMPLETED" for node in ("encode", "flush") for number in range(3)}
        wait_until(lambda: (expected | {"flush shard-00001": "FAILED"}).items() <= served.task_states(run).items(), 60)

        # The run's artifacts show the shards, the rejections, the progress and the previews.
        artifacts = served.artifacts(run)
        shards = served.table(run, "shards")
        assert [(row["shard"], row["state"], row["rows"]) for row in shards] == [
            ("shard-00001", "failed", 1),
            ("shard-00000", "done", 2),
            ("shard-00002", "done", 2),
        ]
        assert re.search(r"3\.mp4: .*403", shards[0]["error"])
        assert [(row["reason"], row["samples"]) for row in served.table(run, "rejections")] == [("empty", 1)]
        assert artifacts["progress-encode"]["type"] == "progress"
        assert artifacts["progress-encode"]["data"] == 100
        assert artifacts["previews"]["data"].count("data:image/webp") == 4

        # Allow the download, and run the command that the `how-to-rerun` artifact gives.
        before = shard_times_and_bytes(out)
        forbidden_clips.clear()
        _, *command = shlex.split(re.search(r"```sh\n(prefect.*)", artifacts["how-to-rerun"]["data"])[1])
        assert json.loads(command[-1].removeprefix("settings="))["shard"] == ["shard-00001"]
        rerun = run_id(served.cli(*command))
        assert served.ended(rerun)["type"] == "COMPLETED"

    # Only the failed shard was rebuilt, and the dataset equals a fresh build.
    wait_until(lambda: "commit" in served.task_states(rerun), 60)
    assert {name for name in served.task_states(rerun) if "shard-" in name} == {
        "encode shard-00001",
        "flush shard-00001",
    }
    assert "1 written, 5 reused" in served.artifacts(rerun)["shards"]["description"]
    untouched = before.items() & shard_times_and_bytes(out).items()
    assert sorted(Path(name).name[:11] for name, _ in untouched) == ["shard-00000", "shard-00002"]
    assert verify_dataset(str(out)).problems == []
    build(tmp_path / "in/t.jsonl", tmp_path / "fresh")
    assert_same_rows(out, tmp_path / "fresh")


@pytest.mark.slow
def test_scheduled_nightly_starts_automatically_and_refuses_a_relative_path(served):
    """The refusal keeps this test short. In test_nightly.py, a scheduled run goes to completion."""
    nightly = served.deployments()["nightly"]["id"]
    schedule = {"schedule": {"interval": 15}, "parameters": {"settings": {"output_dir": "nightly"}}}
    (created,) = served.request(f"/deployments/{nightly}/schedules", [schedule])
    query = {"deployments": {"id": {"any_": [nightly]}}, "flow_runs": {"state": {"type": {"any_": ["FAILED"]}}}}
    try:
        run = wait_until(lambda: served.request("/flow_runs/filter", query), interval=0.5)[0]
    finally:
        served.request(f"/deployments/{nightly}/schedules/{created['id']}", method="DELETE")
    assert run["auto_scheduled"]
    assert '"Output Dir" is the relative path nightly' in run["state"]["message"]
    assert "Copy to new run" in served.artifacts(run["id"])["how-to-rerun"]["data"]


def test_a_wrong_parameter_is_refused_when_the_run_is_created(served):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        served.start("rerun", {"output_dir": "/out", "shards": ["shard-00001"]})
    assert "'shards' is not one of" in refusal.value.read().decode()


def cancel(server, run):
    server.request(f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})
    assert server.ended(run)["type"] == "CANCELLED"


@pytest.mark.slow
def test_cancelling_preprocess_commits_finished_shards_and_stops_the_actors(served, head, tmp_path):
    sidecar_folder(tmp_path / "in", 2)
    (tmp_path / "in/t.csv").write_text("path,text\n0.mp4,a clip\n1.mp4,another\n")
    fetching = threading.Event()
    finished = threading.Event()
    fetches = itertools.count()

    def block_second_download(request, path):
        if path.suffix == ".mp4" and "Range" not in request.headers and next(fetches):
            fetching.set()
            finished.wait(400)

    with serve(tmp_path / "in", before=block_second_download) as web:
        settings = {"input": [f"{web.url}/t.csv"], "output_dir": tmp_path / "out", "samples_per_file": 1}
        run = served.start("preprocess", SMALL | settings | {"ray_address": head.address})
        assert fetching.wait(240)
        wait_until(lambda: Storage(str(tmp_path / "out")).children("_fvflow/staged/receipts"))
        assert head.actors(busy=True)
        cancel(served, run)
        wait_until(lambda: not head.actors(), 60)
        finished.set()
    assert len(live_files(tmp_path / "out")) == 1


@pytest.mark.slow
def test_retried_pipeline_continues_and_cancelling_it_checkpoints_and_stops_torchrun(served, head, tmp_path):
    def trainers():
        processes = [*marked(served.mark), *marked(head.mark)]
        return [each for each in processes if "fastvideo_core.training" in " ".join(each.cmdline())]

    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "out/dataset")
    stages = {
        "preprocess": {name: SMALL[name] for name in SMALL if name != "model_path"} | {"input": [tmp_path / "in"]}
    }
    stages["train"] = {"max_train_steps": 10**6, "nproc_per_node": 2}

    # The first attempt fails, since the training folder holds a foreign file.
    (tmp_path / "out/train").mkdir()
    (tmp_path / "out/train/metrics.jsonl").write_text("someone else's, so the first attempt fails after preprocess")
    shared = {"model_path": "tiny", "output_dir": tmp_path / "out", "ray_address": head.address}
    run = served.start("pipeline", shared | stages)
    state = served.ended(run)
    assert state["type"] == "FAILED"
    assert '"Output Dir"' in state["message"]

    # Remove the file and retry. The three processes are torchrun and its two ranks.
    (tmp_path / "out/train/metrics.jsonl").unlink()
    served.request(f"/flow_runs/{run}/set_state", {"state": {"type": "SCHEDULED", "name": "AwaitingRetry"}})
    steps = tmp_path / "out/train/metrics.jsonl"
    wait_until(lambda: steps.exists() and steps.read_text())
    assert len(trainers()) >= 3

    # Cancel: the processes exit, and the last step is in a checkpoint.
    cancel(served, run)
    wait_until(lambda: not trainers(), 60, 0.5)
    last = len(steps.read_text().splitlines())
    assert (tmp_path / f"out/train/checkpoints/checkpoint-{last}/checkpoint.json").exists()


@pytest.mark.slow
def test_training_checkpoints_when_cancelled_and_when_serve_is_stopped(tmp_path):
    def logged_steps():
        return len(metrics.read_text().splitlines()) if metrics.exists() else 0

    def checkpoint_steps():
        return {int(path.parent.name.split("-")[1]) for path in tmp_path.glob("run/checkpoints/*/checkpoint.json")}

    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "data")
    settings = {"model_path": "tiny", "data_path": tmp_path / "data", "output_dir": tmp_path / "run"}
    settings |= {"max_train_steps": 10**6, "checkpointing_steps": 0, "wandb_mode": "disabled"}
    metrics = tmp_path / "run/metrics.jsonl"

    # Cancel a first run.
    with fvflow_serve(tmp_path) as server:
        run = server.start("train", settings)
        wait_until(logged_steps)
        cancel(server, run)
        cancelled_at = logged_steps()

        # Only the step at which the run was cancelled has a checkpoint.
        assert checkpoint_steps() == {cancelled_at}

        # Start a second run, which is still training when the server stops.
        server.start("train", settings)
        wait_until(lambda: logged_steps() > cancelled_at)
    assert checkpoint_steps() == {cancelled_at, logged_steps()}


@pytest.mark.slow
def test_serve_works_from_a_wheel_and_keeps_ui_edits_across_restarts(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, PROJECT], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    env = EMBEDDED | {"PYTHONPATH": str(tmp_path / "site")}
    edited = {"settings": {"output_dir": "/elsewhere"}}

    # Edit one deployment and delete another.
    with fvflow_serve(tmp_path, env) as server:
        server.request(f"/deployments/{server.deployments()['nightly']['id']}", {"parameters": edited}, "PATCH")
        server.request(f"/deployments/{server.deployments()['train']['id']}", method="DELETE")

        # A second server cannot take the port, and other origins get no CORS header.
        port = server.url.split(":")[2].removesuffix("/api")
        assert (
            "Choose another --port" in fvflow("serve", "--port", port, "--state-dir", tmp_path / "x", status=2).stderr
        )
        foreign = urllib.request.Request(f"{server.url}/health", headers={"Origin": "http://example.test"})
        with urllib.request.urlopen(foreign) as response:
            assert "Access-Control-Allow-Origin" not in response.headers

    # After a restart, the edit is still there.
    with fvflow_serve(tmp_path, env) as server:
        nightly = server.deployments()["nightly"]
        assert nightly["parameters"] == edited
        assert len(nightly["schedules"]) == 1

    # The wheel has the example configs, and a command says where.
    example = tmp_path / "site/flows/deployments/configs/tiny-dmd.yaml"
    assert str(example) in fvflow("distill", "tiny-dmd.yaml", env=env, cwd=tmp_path, status=2).stderr
    assert example.read_text() == (PROJECT / "deployments/configs/tiny-dmd.yaml").read_text()

    # Reports work from the wheel too.
    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "out")
    assert fvflow("report", tmp_path / "out", "--previews", 0, "--json", env=env).json["sections"] == ["dataset"]
