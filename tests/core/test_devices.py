"""Tests of device selection in Ray actors and training ranks, with torch's CUDA queries mocked."""

import os
import subprocess
import sys

import pytest
import torch

from fastvideo_core.errors import RequestError
from fastvideo_core.process.actor import WorkerActor
from fastvideo_core.training.parallel import join_world
from tests.support.training import settings_for

_PRINT_TIMEOUTS = """
from fastvideo_core.training.parallel import join_world
from fastvideo_core.training.settings import TrainSettings
settings = TrainSettings.parse({"model_path": "tiny", "data_path": "a", "output_dir": "b", "hsdp_replicate_dim": 2})
with join_world(settings) as world:
    print(*(group._get_backend(world.device).options._timeout for group in world.mesh.get_all_groups()))
"""


def prepare_actor(has_gpu=True):
    return WorkerActor(None).prepare("pathlib.Path", torch.get_num_threads(), has_gpu)


def start_rank():
    with join_world(settings_for("data", "run")):
        pass


@pytest.mark.parametrize(("has_gpu", "visible"), [(True, "2,3"), (False, "")])
def test_actor_sees_gpus_only_if_it_was_granted_one(monkeypatch, has_gpu, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(os.environ["CUDA_VISIBLE_DEVICES"]))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2 * torch.cuda.is_available())
    monkeypatch.setattr(torch.version, "cuda", None)
    assert prepare_actor(has_gpu=has_gpu) == has_gpu
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


@pytest.mark.parametrize("start", [prepare_actor, start_rank], ids=["actor", "rank"])
def test_cuda_startup_failure_is_an_error_rather_than_a_cpu_fallback(monkeypatch, start):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(RequestError, match="driver may be too old"):
        start()


@pytest.fixture
def torch_without_gpus(monkeypatch):
    """Simulate a torch build without CUDA, or a build that cannot load the driver."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize("start", [prepare_actor, start_rank], ids=["actor", "rank"])
@pytest.mark.parametrize(("cuda", "cause"), [(None, "a build without CUDA"), ("13.0", "LD_LIBRARY_PATH")])
def test_assigned_gpu_that_torch_cannot_see_is_an_error_unless_hidden(
    monkeypatch, torch_without_gpus, start, cuda, cause
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(RequestError, match=f"{cause}.*driver 580.*cu126.*export an empty CUDA_VISIBLE_DEVICES"):
        start()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not start()


def test_cpu_fallback_on_a_gpu_machine_warns_unless_gpus_are_hidden(monkeypatch, torch_without_gpus, tmp_path, caplog):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-0)'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    start_rank()
    assert "Running on CPUs" in caplog.text
    caplog.clear()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    start_rank()
    assert caplog.text == ""


def test_gpu_too_old_for_the_torch_build_is_refused(monkeypatch):
    answers = {"is_available": True, "get_device_capability": (7, 0), "get_device_name": "Tesla V100"}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_90a", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(RequestError, match=r"no code for the Tesla V100.*cu126"):
        prepare_actor()
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_50", "sm_70", "sm_90"])
    assert prepare_actor()


@pytest.mark.slow
def test_every_hsdp_process_group_has_a_four_hour_timeout(tmp_path):
    shared = os.environ | {"WORLD_SIZE": "2", "FVFLOW_INIT_METHOD": f"file://{tmp_path}/ranks"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        subprocess.Popen([sys.executable, "-c", _PRINT_TIMEOUTS], env=shared | {"RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    assert [rank.communicate(timeout=300)[0].split()[-2:] for rank in ranks] == [[b"4:00:00"] * 2] * 2
