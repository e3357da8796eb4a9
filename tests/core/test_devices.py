"""Which device a process takes, with torch's answers about the machine replaced."""

import os
import subprocess
import sys

import pytest
import torch

from fastvideo_core.errors import RequestError
from fastvideo_core.process.actor import WorkerActor
from fastvideo_core.training.parallel import join_world
from tests.support.training import settings_for

_TIMEOUTS = """
from fastvideo_core.training.parallel import join_world
from fastvideo_core.training.settings import TrainSettings
settings = TrainSettings.parse({"model_path": "tiny", "data_path": "a", "output_dir": "b", "hsdp_replicate_dim": 2})
with join_world(settings) as world:
    print(*(group._get_backend(world.device).options._timeout for group in world.mesh.get_all_groups()))
"""


def prepare(has_gpu=True):
    return WorkerActor(None).prepare("pathlib.Path", torch.get_num_threads(), has_gpu)


def join():
    with join_world(settings_for("data", "run")):
        pass


@pytest.mark.parametrize(("has_gpu", "visible"), [(True, "2,3"), (False, "")])
def test_an_actor_without_a_gpu_is_kept_from_its_nodes_gpus(monkeypatch, has_gpu, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(os.environ["CUDA_VISIBLE_DEVICES"]))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2 * torch.cuda.is_available())
    monkeypatch.setattr(torch.version, "cuda", None)
    assert prepare(has_gpu=has_gpu) == has_gpu
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


@pytest.mark.parametrize("start", [prepare, join], ids=["actor", "rank"])
def test_gpus_on_which_cuda_cannot_start_are_refused_and_not_left_idle(monkeypatch, start):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(RequestError, match="driver may be too old"):
        start()


@pytest.fixture
def blind_torch(monkeypatch):
    """As a build without CUDA is, or one that cannot load the driver."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize("start", [prepare, join], ids=["actor", "rank"])
@pytest.mark.parametrize(("cuda", "cause"), [(None, "a build without CUDA"), ("13.0", "LD_LIBRARY_PATH")])
def test_a_granted_gpu_that_torch_does_not_see_is_an_error_until_it_is_hidden(
    monkeypatch, blind_torch, start, cuda, cause
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(RequestError, match=f"{cause}.*driver 580.*cu126.*export an empty CUDA_VISIBLE_DEVICES"):
        start()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not start()


def test_a_machine_with_a_gpu_that_torch_does_not_see_gets_a_warning(monkeypatch, blind_torch, tmp_path, caplog):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-0)'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    join()
    assert "Running on CPUs" in caplog.text
    caplog.clear()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    join()
    assert caplog.text == ""


def test_a_gpu_older_than_any_that_torch_was_built_for_is_refused(monkeypatch):
    answers = {"is_available": True, "get_device_capability": (7, 0), "get_device_name": "Tesla V100"}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_90a", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(RequestError, match=r"no code for the Tesla V100.*cu126"):
        prepare()
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_50", "sm_70", "sm_90"])
    assert prepare()


@pytest.mark.slow
def test_replicated_ranks_also_wait_four_hours_for_each_other(tmp_path):
    shared = os.environ | {"WORLD_SIZE": "2", "FVFLOW_INIT_METHOD": f"file://{tmp_path}/ranks"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        subprocess.Popen([sys.executable, "-c", _TIMEOUTS], env=shared | {"RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    assert [rank.communicate(timeout=300)[0].split()[-2:] for rank in ranks] == [[b"4:00:00"] * 2] * 2
