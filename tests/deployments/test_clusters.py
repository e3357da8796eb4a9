"""The Slurm script and the KubeRay manifest, as far as they can be checked without such a cluster."""

import os
import re
import shlex
import shutil
import signal
import stat
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml
from kubernetes_validate import validate

from flows.settings import PipelineSettings
from tests.support.commands import parsed_call
from tests.support.datasets import build, raw_rows
from tests.support.media import sidecar_folder
from tests.support.processes import EMBEDDED, FVFLOW, Run, as_flags, marked, preprocess
from tests.support.training import ENDLESS, QUICK, metrics

PROJECT = Path(__file__).parents[2]
SCRIPT = PROJECT / "deployments/slurm/ray.sbatch"
KUBERNETES = "1.34"

# Fake Slurm commands that run every job step on this machine. The script and Ray are real, and each "node" is an
# address in a private network namespace.
FAKE_COMMANDS = {
    "scontrol": 'case $2 in hostnames) tr , "\\n" <<<"$3" ;; job) echo JobState=RUNNING ;; *) echo "$*" ;; esac',
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@" --num-cpus=1 --object-store-memory=100000000',
    "isolated": 'ip link set lo up; for n in 1 2; do ip address add 10.99.0.$n/32 dev lo; done; exec "$@"',
}


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_the_slurm_script_passes_shellcheck():
    result = subprocess.run(["shellcheck", SCRIPT], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("env", "message"), [({"SLURM_JOB_ID": None}, "Submit it with sbatch"), ({"SLURM_JOB_ID": "1"}, "Give an fvflow")]
)
def test_slurm_script_refuses_to_start_outside_sbatch_or_without_a_command(env, message):
    result = Run(program=(SCRIPT,), env=env).finish()
    assert result.status == 2
    assert message in result.stderr


def submit(folder, *arguments):
    """Start the Slurm script with these fvflow arguments, as a two-node job in a private network namespace."""
    if subprocess.run("unshare -rn ip link", shell=True, capture_output=True, check=False).returncode:
        pytest.skip("this needs iproute2 and network namespaces")
    for name, line in FAKE_COMMANDS.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{line}\n")
        (folder / name).chmod(0o755)
    env = EMBEDDED | {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "10.99.0.1,10.99.0.2", "HOME": str(folder)}
    env["PATH"] = f"{folder}:{FVFLOW.parent}:{os.environ['PATH']}"
    return Run(*arguments, env=env, program=("unshare", "-rn", folder / "isolated", SCRIPT))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["warning", "every process"])
def test_signalled_two_node_slurm_job_checkpoints_its_last_step_and_requeues(tmp_path, how):
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "data")
    options = {"data_path": tmp_path / "data", "output_dir": (output := tmp_path / "run"), "nnodes": 2}
    run = submit(tmp_path, "train", *as_flags(QUICK | ENDLESS | options | {"checkpointing_steps": 0}))
    run.wait_for(lambda: (output / "metrics.jsonl").exists() and (output / "metrics.jsonl").stat().st_size)
    if how == "warning":
        run.process.send_signal(signal.SIGUSR1)
    else:
        run.signal_everything()
    result = run.finish()
    run.assert_nothing_is_left()
    saved = [path.parent.name for path in output.glob("checkpoints/*/checkpoint.json")]
    assert saved == [f"checkpoint-{metrics(output)[-1]['step']}"], result.stderr
    assert result.status == 130, result.stderr
    assert result.stdout.endswith("requeue 7\n"), result.stderr


def ray_home_folder(run):
    """Return the HOME of the job's Ray head, or None if the head has not started yet."""
    for process in marked(run.mark):
        with suppress(psutil.Error):
            if process.name() == "gcs_server":
                return Path(process.environ()["HOME"])
    return None


@pytest.mark.slow
def test_slurm_script_preprocesses_on_two_nodes_and_shuts_ray_down(tmp_path):
    arguments = preprocess(sidecar_folder(tmp_path / "my clips", 2), tmp_path / "out", "--samples-per-file", 1)
    run = submit(tmp_path, *arguments)
    home = run.wait_for(lambda: ray_home_folder(run))
    run.wait_for(lambda: list(home.glob("**/session_*/sockets")))
    mode = stat.S_IMODE(home.stat().st_mode)
    result = run.finish()
    run.assert_nothing_is_left()
    assert result.status == 0, result.stderr
    assert mode == 0o700
    assert "Ray is up on 2 nodes at 10.99.0.1:20007" in result.stderr
    assert result.json["written"] == len(raw_rows(tmp_path / "out")) == 2


def test_kuberay_manifest_has_valid_pods_that_mount_the_config_it_runs():
    config, job, _ = yaml.safe_load_all((PROJECT / "deployments/kuberay/rayjob.yaml").read_text())

    # The ConfigMap holds valid settings, and the job's entrypoint is `fvflow run`.
    validate(config, KUBERNETES, strict=True)
    settings = PipelineSettings.parse(yaml.safe_load(config["data"]["run.yaml"]))
    program, *tokens = shlex.split(job["spec"]["entrypoint"])
    call = parsed_call(tokens)
    assert program == "fvflow"
    assert call.func.__name__ == "run"
    assert settings.ray_address == "auto"

    # The cluster has the pinned Ray version, and every pod mounts the config and a persistent output volume.
    cluster = job["spec"]["rayClusterSpec"]
    assert f"ray=={cluster['rayVersion']}" in (PROJECT / "requirements.txt").read_text().split()
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        validate({"apiVersion": "v1", "kind": "Pod", **group["template"]}, KUBERNETES, strict=True)
        pod = group["template"]["spec"]
        mounts = {each["name"]: Path(each["mountPath"]) for each in pod["containers"][0]["volumeMounts"]}
        volumes = {each["name"]: each for each in pod["volumes"]}
        assert volumes["config"]["configMap"]["name"] == config["metadata"]["name"]
        assert call.args == (mounts["config"] / "run.yaml",)
        assert "persistentVolumeClaim" in volumes["runs"]
        assert Path(settings.output_dir).is_relative_to(mounts["runs"])


def test_kuberay_cluster_requires_token_authentication():
    _, job, _ = yaml.safe_load_all((PROJECT / "deployments/kuberay/rayjob.yaml").read_text())
    assert job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}


def test_other_pods_reach_only_the_dashboard_of_the_kuberay_cluster():
    _, job, policy = yaml.safe_load_all((PROJECT / "deployments/kuberay/rayjob.yaml").read_text())
    validate(policy, KUBERNETES, strict=True)
    cluster = job["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        own_pods = {"matchLabels": group["template"]["metadata"]["labels"]}
        assert policy["spec"]["podSelector"] == own_pods
        assert policy["spec"]["ingress"] == [{"from": [{"podSelector": own_pods}]}, {"ports": [{"port": 8265}]}]


def test_cluster_examples_train_on_every_gpu_they_request():
    # The Slurm examples.
    for page in (SCRIPT, PROJECT / "docs/guides/clusters.md"):
        nodes, gpus, path = re.search(
            r"sbatch --nodes (\d+) --gpus-per-node (\d+) .* run (\S+)", page.read_text()
        ).groups()
        train = PipelineSettings.from_file(PROJECT / path).train
        assert train.nnodes == int(nodes)
        assert train.ranks_per_node == int(gpus)

    # The KubeRay example.
    config, job, _ = yaml.safe_load_all((PROJECT / "deployments/kuberay/rayjob.yaml").read_text())
    train = PipelineSettings.parse(yaml.safe_load(config["data"]["run.yaml"])).train
    cluster = job["spec"]["rayClusterSpec"]
    gpus_per_pod = [
        int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
        for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])
        for _ in range(group.get("replicas", 1))
    ]
    assert gpus_per_pod == [train.ranks_per_node] * train.nnodes


def test_docker_image_has_gkes_nvidia_driver_folders_on_its_search_paths():
    variables = dict(re.findall(r"(?m)^ENV (\w+)=(\S+)", (PROJECT / "deployments/kuberay/Dockerfile").read_text()))
    assert {"/usr/local/nvidia/bin", "$PATH"} <= set(variables["PATH"].split(":"))
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")


def test_docker_image_runs_as_a_numbered_user_who_may_write_to_the_jobs_volume():
    (user,) = re.findall(r"(?m)^USER (\d+)$", (PROJECT / "deployments/kuberay/Dockerfile").read_text())
    documents = yaml.safe_load_all((PROJECT / "deployments/kuberay/rayjob.yaml").read_text())
    job = next(document for document in documents if document["kind"] == "RayJob")
    pod = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
    assert int(user) != 0
    assert pod["securityContext"] == {"runAsNonRoot": True, "fsGroup": int(user)}
