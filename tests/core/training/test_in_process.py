"""Tests of calling `train_model` from a user's own Python program."""

import json
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch
import torch.distributed as dist

from fastvideo_core.errors import RequestError
from fastvideo_core.training.run import train_model
from tests.support.training import QUICK, crashed_in_step, metrics, summary


@pytest.fixture
def train_options(data, tmp_path):
    return QUICK | {"data_path": data / "t2v", "output_dir": tmp_path / "run"}


def process_state():
    """Return the process-wide state that training must leave unchanged."""
    return {
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "environment": dict(os.environ),
        "threads": set(threading.enumerate()),
        "children": set(psutil.Process().children()),
        "group": dist.is_initialized(),
        "hook": sys.excepthook,
        "tf32": torch.backends.cuda.matmul.allow_tf32,
        "random": torch.get_rng_state().tolist(),
    }


def test_train_model_reports_progress_and_returns_the_stored_summary(train_options, capsys):
    calls = []
    first = train_model(train_options | {"max_train_steps": 2})
    second = train_model(train_options, on_progress=lambda *call: calls.append(call))
    assert calls == [("train", 3, 3)]
    assert first.steps == 2
    assert first.resumed_from == 0
    assert second.steps == 3
    assert second.resumed_from == 2
    assert second.train_loss == metrics(train_options["output_dir"])[-1]["train_loss"]
    assert second.model_dump(mode="json") == summary(train_options["output_dir"])
    assert not capsys.readouterr().out


def test_single_rank_listens_on_no_port(train_options):
    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}

    before = listening()
    opened = []
    train_model(train_options | {"max_train_steps": 1}, on_progress=lambda *_: opened.append(listening() - before))
    assert opened == [set()]


def test_train_model_restores_process_state_after_success_and_failure(train_options, tmp_path, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    train_model(
        train_options | {"output_dir": tmp_path / "first"}
    )  # libraries set variables and start threads on first use
    for name in ("GLOO_SOCKET_IFNAME", "WANDB_ERROR_REPORTING"):
        monkeypatch.delenv(name, raising=False)
    before = process_state()
    train_options = train_options | {"allow_tf32": True, "wandb_mode": "offline"}
    with crashed_in_step(2):
        train_model(train_options)
    assert process_state() == before
    train_model(train_options)
    assert process_state() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dry_run": True}, "call forecast_training"),
        ({"nproc_per_node": 2}, "ask for 2 ranks, and this program runs as 1. Start it under a torchrun"),
        ({"nnodes": 3}, "ask for 3 ranks"),
        ({"max_train_step": 3}, "Did you mean 'max_train_steps'"),
    ],
)
def test_train_model_refuses_unsupported_options(train_options, options, message):
    with pytest.raises(RequestError, match=message):
        train_model(train_options | options)
    assert not train_options["output_dir"].exists()


def test_train_model_refuses_to_run_inside_the_callers_process_group(train_options, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(RequestError, match=r"Call torch\.distributed\.destroy_process_group"):
            train_model(train_options)
        assert dist.is_initialized()
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
def test_train_model_imports_neither_prefect_nor_ray(train_options):
    program = (
        "import json, sys; from fastvideo_core.training.run import train_model; "
        "assert train_model(json.loads(sys.argv[1])).steps == 3; assert not {'prefect', 'ray'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, json.dumps(train_options, default=str)], check=True)
