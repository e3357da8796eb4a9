"""Runs every flow but the demo through its command, in a folder that holds format 1's `input`."""

import json
import re
from pathlib import Path

from tests.released.recipes import CLIPS, ROLLOUTS, TRAINING
from tests.support.deployments import Server
from tests.support.processes import as_flags, fvflow


def run_flows(env):
    """What each command prints with --json, and a function that lists its task runs and artifacts in Prefect."""
    server, printed, shown = Server(env["PREFECT_API_URL"]), {}, {}
    env = env | {"FVFLOW_CACHE_DIR": str(Path("cache").resolve())}  # files that are known show no progress

    def flow_runs():
        return {run["id"] for run in server.request("/flow_runs/filter", {"sort": "START_TIME_DESC"})}

    def run(command, *arguments, status=0):
        before = flow_runs()
        printed[command] = fvflow(command, *arguments, "--json", env=env, status=status).json
        shown[command] = flow_runs() - before

    run("preprocess", *as_flags(ROLLOUTS | {"input": "input", "output_dir": "rolled"}), "--save-trajectory-videos")
    Path("rolled/_fvflow/last_result.json").unlink(missing_ok=True)  # with which it would end at its first task
    run("rerun", "rolled")

    preprocess = {name: value for name, value in CLIPS.items() if name != "model_path"} | {"input": "input"}
    training = TRAINING | {"max_train_steps": 2}
    stages = {"preprocess": preprocess, "train": training, "validation": {"num_inference_steps": 2}}
    Path("run.json").write_text(json.dumps({"model_path": "tiny", "output_dir": "whole", **stages}))
    run("run", "run.json")
    run(
        "train", *as_flags(training | {"data_path": "whole/dataset", "output_dir": "whole/train", "max_train_steps": 3})
    )
    gate = {"model_path": "whole/train/export", "output_dir": "videos", "num_inference_steps": 2, "min_ssim": 1}
    run("validate", *as_flags(gate), status=1)

    for retries, flags in ((1, ["--accept"]), (2, [])):
        Path("case.json").write_text(json.dumps({"rollout": ROLLOUTS | {"input": "input", "retries": retries}}))
        run("nightly", "--output-dir", "nights", "--config", "case.json", *flags)
    return printed, lambda: {command: _names(server, runs) for command, runs in shown.items()}


def _names(server, runs):
    """Leaves out the digest in a data file's name, and artifacts without a key."""
    tasks = {re.sub(r"-[0-9a-f]{12}$", "", name) for run in runs for name in server.task_states(run)}
    artifacts = {f"{key} ({each['type']})" for run in runs for key, each in server.artifacts(run).items() if key}
    return {"task_runs": sorted(tasks), "artifacts": sorted(artifacts)}
