"""deployments/prefect.yaml on a real Prefect server with a real worker."""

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
from pathlib import Path

import pytest

from fastvideo_core.files.storage import Storage
from fastvideo_core.store.verify import verify_dataset
from tests.support.datasets import SMALL, assert_same_rows, build, live_files
from tests.support.deployments import (
    DEPLOYMENTS,
    PREFECT,
    Server,
    clips_with_faults,
    fvflow_serve,
    run_id,
    stopped_afterwards,
)
from tests.support.media import sidecar_folder
from tests.support.processes import EMBEDDED, Run, fvflow, marked
from tests.support.s3 import wait_until
from tests.support.web import serve

PROJECT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def worker(services, tmp_path_factory):
    env = services | {"HOME": str(tmp_path_factory.mktemp("worker")), "PREFECT_WORKER_QUERY_SECONDS": "1"}
    arguments = ["worker", "start", "--pool", "fvflow", "--type", "process", "--install-policy", "never"]
    with stopped_afterwards(Run(*arguments, program=PREFECT, env=env)) as run:
        yield run


@pytest.fixture(scope="module")
def server(prefect_url, worker):
    server = Server(prefect_url)
    wait_until(
        lambda: any(pool["base_job_template"] for pool in server.request("/work_pools/filter", {})), interval=0.5
    )
    server.cli("--no-prompt", "deploy", "--all", "--prefect-file", "deployments/prefect.yaml", cwd=PROJECT)
    yield server
    for deployment in server.deployments().values():
        server.request(f"/deployments/{deployment['id']}", method="DELETE")


def stamps(output):
    return {name: (os.stat(name).st_mtime_ns, Path(name).read_bytes()) for name in live_files(output)}


def test_every_flow_is_deployed_with_a_documented_form_and_only_the_nightly_has_a_schedule(server):
    deployments = server.deployments()
    assert deployments.keys() == DEPLOYMENTS
    crons = {name: [each["schedule"]["cron"] for each in it["schedules"]] for name, it in deployments.items()}
    assert crons == {name: ["0 2 * * *"] if name == "nightly" else [] for name in DEPLOYMENTS}
    for deployment in deployments.values():
        schema = deployment["parameter_openapi_schema"]
        form = schema["definitions"][schema["properties"]["settings"]["$ref"].rpartition("/")[2]]["properties"]
        assert "output_dir" in form
        assert [name for name, field in form.items() if not field.get("description")] == []


def test_a_shard_fails_and_the_rerun_deployment_mends_it_without_touching_the_others(server, tmp_path):
    out, refused = tmp_path / "it's out", {"3.mp4"}
    with clips_with_faults(tmp_path / "in", refused) as settings:
        run = server.run_from_cli("preprocess", settings | {"output_dir": out})
        state = server.ended(run)
        assert state["type"] == "FAILED"
        assert shlex.split(state["message"].partition("To try again: ")[2]) == ["fvflow", "rerun", str(out)]
        expected = {f"{node} shard-0000{number}": "COMPLETED" for node in ("encode", "flush") for number in range(3)}
        wait_until(lambda: (expected | {"flush shard-00001": "FAILED"}).items() <= server.task_states(run).items(), 60)

        artifacts, shards = server.artifacts(run), server.table(run, "shards")
        assert [(row["shard"], row["state"], row["rows"]) for row in shards] == [
            ("shard-00001", "failed", 1),
            ("shard-00000", "done", 2),
            ("shard-00002", "done", 2),
        ]
        assert re.search(r"3\.mp4: .*403", shards[0]["error"])
        assert [(row["reason"], row["samples"]) for row in server.table(run, "rejections")] == [("empty", 1)]
        assert (artifacts["progress-encode"]["type"], artifacts["progress-encode"]["data"]) == ("progress", 100)
        assert artifacts["previews"]["data"].count("data:image/webp") == 4

        before = stamps(out)
        refused.clear()
        program, *command = shlex.split(re.search(r"```sh\n(.*)", artifacts["how-to-rerun"]["data"])[1])
        assert (program, json.loads(command[-1].removeprefix("settings="))["shard"]) == ("prefect", ["shard-00001"])
        rerun = run_id(server.cli(*command))
        assert server.ended(rerun)["type"] == "COMPLETED"

    wait_until(lambda: "commit" in server.task_states(rerun), 60)
    assert {name for name in server.task_states(rerun) if "shard-" in name} == {
        "encode shard-00001",
        "flush shard-00001",
    }
    assert "1 written, 5 reused" in server.artifacts(rerun)["shards"]["description"]
    untouched = before.items() & stamps(out).items()
    assert sorted(Path(name).name[:11] for name, _ in untouched) == ["shard-00000", "shard-00002"]
    assert verify_dataset(str(out))["problems"] == []
    build(tmp_path / "in/t.jsonl", tmp_path / "fresh")
    assert_same_rows(out, tmp_path / "fresh")


@pytest.mark.slow
def test_a_schedule_starts_the_nightly_by_itself_which_refuses_a_relative_path(server):
    """The refusal keeps this short. The nightly's own tests let a scheduled run go to its end."""
    nightly = server.deployments()["nightly"]["id"]
    schedule = {"schedule": {"interval": 15}, "parameters": {"settings": {"output_dir": "nightly"}}}
    (created,) = server.request(f"/deployments/{nightly}/schedules", [schedule])
    query = {"deployments": {"id": {"any_": [nightly]}}, "flow_runs": {"state": {"type": {"any_": ["FAILED"]}}}}
    try:
        run = wait_until(lambda: server.request("/flow_runs/filter", query), interval=0.5)[0]
    finally:
        server.request(f"/deployments/{nightly}/schedules/{created['id']}", method="DELETE")
    assert run["auto_scheduled"]
    assert "output_dir is the relative path nightly" in run["state"]["message"]
    assert "start a new run" in server.artifacts(run["id"])["how-to-rerun"]["data"]


def test_a_nightly_in_s3_is_accepted_and_then_passes(tmp_path, bucket, services):
    (tmp_path / "prompts.txt").write_text("a red disc")
    case = SMALL | {"input": str(tmp_path / "prompts.txt"), "num_inference_steps": 4, "guidance_scale": 1}
    (tmp_path / "c.json").write_text(json.dumps({"rollout": case}))
    nightly = ["nightly", "--output-dir", bucket, "--config", tmp_path / "c.json", "--keep-runs", 1, "--json"]
    first, second = (fvflow(*nightly, *flags, env=services).json for flags in (["--accept"], []))
    assert (first["status"], second["status"], second["baseline"]) == ("no_baseline", "passed", first["run"])
    assert (Storage(bucket).children("runs"), second["report"]) == ([second["run"]], f"{bucket}/report.html")


def test_a_wrong_parameter_is_refused_when_the_run_is_created(server):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        server.start("rerun", {"output_dir": "/out", "shards": ["shard-00001"]})
    assert "'shards' was unexpected" in refusal.value.read().decode()


def cancel(server, run):
    server.request(f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})
    assert server.ended(run)["type"] == "CANCELLED"


@pytest.mark.slow
def test_cancelling_commits_the_finished_shards_and_ends_the_actors(server, head, tmp_path):
    sidecar_folder(tmp_path / "in", 2)
    (tmp_path / "in/t.csv").write_text("path,text\n0.mp4,a clip\n1.mp4,another\n")
    fetching, finished, fetches = threading.Event(), threading.Event(), itertools.count()

    def hold(request, path):
        if path.suffix == ".mp4" and "Range" not in request.headers and next(fetches):
            fetching.set()
            finished.wait(400)

    with serve(tmp_path / "in", before=hold) as web:
        settings = {"input": [f"{web.url}/t.csv"], "output_dir": tmp_path / "out", "samples_per_file": 1}
        run = server.start("preprocess", SMALL | settings)
        assert fetching.wait(240)
        wait_until(lambda: Storage(str(tmp_path / "out")).children("_fvflow/staged/receipts"))
        assert head.actors(busy=True)
        cancel(server, run)
        wait_until(lambda: not head.actors(), 60)
        finished.set()
    assert len(live_files(tmp_path / "out")) == 1


@pytest.mark.slow
def test_a_retried_pipeline_goes_on_and_cancelling_saves_and_ends_torchrun(server, worker, head, tmp_path):
    def trainers():
        processes = [*marked(worker.mark), *marked(head.mark)]
        return [each for each in processes if "fastvideo_core.training" in " ".join(each.cmdline())]

    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "out/dataset")
    stages = {
        "preprocess": {name: SMALL[name] for name in SMALL if name != "model_path"} | {"input": [tmp_path / "in"]}
    }
    stages["train"] = {"max_train_steps": 10**6, "nproc_per_node": 2}
    (tmp_path / "out/train").mkdir()
    (tmp_path / "out/train/metrics.jsonl").write_text("someone else's, so the first attempt fails after preprocess")
    run = server.start("pipeline", {"model_path": "tiny", "output_dir": tmp_path / "out", **stages})
    assert server.ended(run)["type"] == "FAILED"
    (tmp_path / "out/train/metrics.jsonl").unlink()
    server.request(f"/flow_runs/{run}/set_state", {"state": {"type": "SCHEDULED", "name": "AwaitingRetry"}})
    steps = tmp_path / "out/train/metrics.jsonl"
    wait_until(lambda: steps.exists() and steps.read_text())
    assert len(trainers()) >= 3
    cancel(server, run)
    wait_until(lambda: not trainers(), 60, 0.5)
    last = len(steps.read_text().splitlines())
    assert (tmp_path / f"out/train/checkpoints/checkpoint-{last}/checkpoint.json").exists()


@pytest.mark.slow
def test_training_saves_when_it_is_cancelled_and_when_serve_is_stopped(tmp_path):
    def steps():
        return len(metrics.read_text().splitlines()) if metrics.exists() else 0

    def saved():
        return {int(path.parent.name.split("-")[1]) for path in tmp_path.glob("run/checkpoints/*/checkpoint.json")}

    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "data")
    settings = {"model_path": "tiny", "data_path": tmp_path / "data", "output_dir": tmp_path / "run"}
    settings |= {"max_train_steps": 10**6, "checkpointing_steps": 0, "wandb_mode": "disabled"}
    metrics = tmp_path / "run/metrics.jsonl"
    with fvflow_serve(tmp_path) as server:
        run = server.start("train", settings)
        wait_until(steps)
        cancel(server, run)
        cancelled_at = steps()
        assert saved() == {cancelled_at}
        server.start("train", settings)
        wait_until(lambda: steps() > cancelled_at)
    assert saved() == {cancelled_at, steps()}


@pytest.mark.slow
def test_serve_works_from_a_wheel_and_keeps_what_was_changed_in_the_ui(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, PROJECT], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    env = EMBEDDED | {"PYTHONPATH": str(tmp_path / "site")}
    edited = {"settings": {"output_dir": "/elsewhere"}}
    with fvflow_serve(tmp_path, env) as server:
        server.request(f"/deployments/{server.deployments()['nightly']['id']}", {"parameters": edited}, "PATCH")
        server.request(f"/deployments/{server.deployments()['train']['id']}", method="DELETE")
        port = server.url.split(":")[2].removesuffix("/api")
        assert (
            "Choose another --port" in fvflow("serve", "--port", port, "--state-dir", tmp_path / "x", status=2).stderr
        )
        foreign = urllib.request.Request(f"{server.url}/health", headers={"Origin": "http://example.test"})
        with urllib.request.urlopen(foreign) as response:
            assert "Access-Control-Allow-Origin" not in response.headers
    with fvflow_serve(tmp_path, env) as server:
        nightly = server.deployments()["nightly"]
        assert (nightly["parameters"], len(nightly["schedules"])) == (edited, 1)
    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "out")
    assert fvflow("report", tmp_path / "out", "--previews", 0, "--json", env=env).json["sections"] == ["dataset"]
