"""Pools and training nodes on real Ray clusters: ones that grow, that lack memory, or whose GPUs are of no use."""

import json
import os
import re
import socket
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.autoscaler import autoscaling_ray
from tests.support.processes import EMBEDDED, Run, marked, ray_node
from tests.support.s3 import wait_until

NO_CUDA = {"CUDA_VISIBLE_DEVICES": "-1,-1"}
QUICK = {"AUTOSCALER_UPDATE_INTERVAL_S": "1"}

# In a process of its own, since a driver joins one Ray. It prints what each step returned or raised.
_DRIVER = """
import json, logging, sys
from fastvideo_core.errors import FvflowError
from fastvideo_core.executor import WorkerSpec
from fastvideo_core.training.settings import TrainSettings
from tasks.runtime.torchrun import start_torchruns
from tasks.runtime.cluster import ray_cluster
from tasks.runtime.pool import ActorPool
from tasks.settings import ClusterSettings

def size(jobs=9, **settings):
    sizing = cluster.size(ClusterSettings(**settings), jobs)
    return [sizing.actors, sizing.gpus]

def pool(*host_bytes, **settings):
    spec = WorkerSpec("pathlib:Path", lambda workers: (), [], *host_bytes)
    with ActorPool(cluster, ClusterSettings(**settings), spec, 9) as pool:
        return [pool.size, pool.has_cuda()]

def train(**settings):
    settings = TrainSettings(model_path="tiny", data_path="/absent/data", output_dir=sys.argv[2], **settings)
    with start_torchruns(settings, cluster) as poll:
        return len(poll())

def rank():
    settings = TrainSettings(model_path="tiny", data_path="/absent/data", output_dir=sys.argv[2], nnodes=1)
    said, status = "", None
    with start_torchruns(settings, cluster) as poll:
        while status is None:
            ((status, output),) = poll()
            said += output
    return said

def demands():
    import ray
    return sorted({group["state"] for group in ray.util.placement_group_table().values()})

with ray_cluster(ClusterSettings(ray_address=sys.argv[1])) as cluster:
    for step in sys.argv[3:]:
        print("step", step, file=sys.stderr, flush=True)
        try:
            print(json.dumps(eval(step)))
        except FvflowError as error:
            print(json.dumps(f"{error.exit_status}: {error}"))
"""


@pytest.fixture
def drive(tmp_path):
    def run(address, *steps, env=None):
        """What each step gave, and what it said meanwhile."""
        result = Run(address, tmp_path / "run", *steps, program=(sys.executable, "-c", _DRIVER), env=env).finish()
        assert result.status == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()], result.stderr.split("step ")[1:]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_an_autoscaling_cluster_grows_to_what_the_flags_ask_and_no_further(drive, report_sink, version):
    with autoscaling_ray(version, {"CPU": 1, "GPU": 1}, 2, report_sink | NO_CUDA | QUICK) as head:
        steps = ["size()", "size(workers=9, jobs=1)", "size(workers=2)", "size(workers=3)", "demands()"]
        (default, one_job, two, three, demands), _ = drive(head.address, *steps, env=QUICK)
    assert default == [1, 1]
    assert one_job == [1, 1]
    assert two == [2, 1]
    assert three.startswith("2: 3 workers of 1 GPU each do not fit the cluster's 2 GPUs")
    assert demands == ["REMOVED"]


@pytest.mark.slow
def test_training_gets_its_nodes_from_the_autoscaler_and_says_when_it_leaves_some_idle(drive, report_sink):
    with autoscaling_ray(1, {"CPU": 1, "GPU": 1}, 2, report_sink | NO_CUDA | QUICK) as head:
        _, (alone, advised) = drive(head.address, "train()", "train(nnodes=1)")
        (hurried,), _ = drive(head.address, "train(nnodes=2)", env=QUICK | {"FVFLOW_RAY_WAIT_SECONDS": "0"})
        steps = ["train(nnodes=2)", "train(nnodes=1)", "train()"]
        started, said = drive(head.address, *steps, env={"FVFLOW_RAY_WAIT_SECONDS": "300"})
    assert "give --nnodes 1" in alone
    assert "autoscaler for 1 node of 1 GPU" in advised
    assert hurried.startswith("1: The Ray cluster did not grow to 2 nodes of 1 GPU within 0 s")
    assert started == [2, 1, 1]
    assert "idle" not in said[0]
    assert "leaves 1 of the Ray cluster's 2 GPU nodes idle. To use them all, give --nnodes 2" in said[1]
    assert "leaves 2 of the Ray cluster's 2 GPU nodes idle" in said[2]


@pytest.mark.slow
def test_an_autoscaler_without_gpus_leaves_the_work_to_cpus_and_says_so(drive, report_sink):
    with autoscaling_ray(1, {"CPU": 1}, 1, report_sink | QUICK) as head:
        sizes, said = drive(head.address, "size()", "size(workers=2, gpus_per_worker=0)", env=QUICK)
    assert sizes == [[1, 0], [2, 0]]
    assert "does not provide 1 worker of 1 GPU" in said[0]
    assert "Asking the Ray cluster's autoscaler for 2 workers of 1 CPU" in said[1]


@pytest.mark.slow
def test_a_node_that_declares_gpus_which_torch_cannot_use_fails_its_workers_and_ranks(drive, report_sink):
    with ray_node("--num-cpus=1", "--num-gpus=1", env=report_sink | {"CUDA_VISIBLE_DEVICES": "99"}) as head:
        steps = ["pool()", "pool(gpus_per_worker=0)", "size(workers=2)", "rank()"]
        (given, on_cpus, many, rank), said = drive(head.address, *steps)
    assert re.search("refused: torch .* cannot start CUDA", rank)
    assert given.startswith("2: torch")
    assert "cannot start CUDA" in given
    assert "--gpus-per-worker 0" in given
    assert on_cpus == [1, False]
    assert "do not fit" in many
    assert "autoscaler" not in "".join(said)


@pytest.mark.slow
def test_a_node_with_a_gpu_that_ray_does_not_see_gets_a_warning_unless_cpus_were_chosen(drive, report_sink, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-0)'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = report_sink | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0"}
    with ray_node("--num-cpus=1", "--num-gpus=0", env=env) as head:
        pools, (chosen, default) = drive(head.address, "pool(gpus_per_worker=0)", "pool()")
    assert pools == [[1, False]] * 2
    assert ["has a GPU that Ray does not see" in said for said in (chosen, default)] == [False, True]


@pytest.mark.slow
def test_a_pool_keeps_within_the_memory_that_its_node_declares(drive, report_sink):
    with ray_node("--num-cpus=2", "--num-gpus=2", f"--memory={40 * 10**9}", env=report_sink | NO_CUDA) as head:
        (fitting, too_large), said = drive(head.address, "pool(29 * 10**9)", "pool(58 * 10**9)")
    assert fitting == [1, False]
    assert "hold 1 and not 2" in said[0]
    assert "CUDA_VISIBLE_DEVICES hides the GPUs" in said[0]
    assert too_large.startswith(
        "2: Each worker needs 58.0 GB of host memory for the model, and the largest node has 40"
    )


@pytest.mark.parametrize("address", ["ray://127.0.0.1", "http://name:secret@127.0.0.1"])
def test_an_address_of_ray_client_or_the_dashboard_is_refused_with_the_way_to_submit(drive, address):
    with socket.create_server(("127.0.0.1", 0)) as server:
        (refusal,), _ = drive(f"{address}:{server.getsockname()[1]}", "size()")
    assert refusal.startswith("2: ")
    assert "ray job submit" in refusal
    assert "secret" not in refusal


def test_auto_joins_the_nodes_cluster_even_if_the_environment_names_a_client_address(drive, head):
    folder = psutil.Process(head.process.pid).environ()["RAY_TMPDIR"]
    wait_until(Path(folder, "ray/ray_current_cluster").exists)  # or `auto` would take any Ray on this machine
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = {"RAY_ADDRESS": f"ray://127.0.0.1:{server.getsockname()[1]}", "RAY_TMPDIR": folder}
        assert drive("auto", "size()", env=env)[0] == [[1, 1]]


_HOLDS_RAY = """
import pathlib, sys, time
from tasks.runtime.cluster import embedded_ray
with embedded_ray() as address:
    pathlib.Path(sys.argv[1]).write_text(address())
    time.sleep(600)
"""


@pytest.mark.slow
def test_a_killed_drivers_ray_leaves_nothing_although_its_raylet_is_too_slow_to_end(tmp_path):
    run = Run(tmp_path / "address", env=EMBEDDED, program=(sys.executable, "-c", _HOLDS_RAY))
    run.wait_for((tmp_path / "address").exists)
    (raylet,) = (process for process in marked(run.mark) if process.name() == "raylet")
    raylet.suspend()
    run.process.kill()
    run.finish()
    run.assert_nothing_is_left()


_LOSES_RAY_DURING_A_CALL = """
import contextlib, threading, psutil
from fastvideo_core.executor import WorkerSpec
from tasks.runtime.cluster import ray_cluster
from tasks.runtime.pool import ActorPool
from tasks.settings import ClusterSettings

settings = ClusterSettings(ray_address="local")
spec = WorkerSpec("threading:Event", lambda workers: ())
with ray_cluster(settings) as cluster:
    with ActorPool(cluster, settings, spec, 1) as pool:
        pool.has_cuda()
        call = threading.Thread(target=pool.next_idle.wait)
        call.start()
        call.join(1)
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        call.join(6)  # in which the pool tries to replace its actor
    call.join()
print("ended")
"""


@pytest.mark.slow
def test_a_driver_outlives_a_ray_that_ended_during_a_call():
    env = EMBEDDED | {"RAY_gcs_rpc_server_reconnect_timeout_s": "20"}  # after which Ray kills a driver that waits
    result = Run(env=env, program=(sys.executable, "-c", _LOSES_RAY_DURING_A_CALL)).finish()
    assert result.stdout == "ended\n", result.stderr
