"""Signals to `fvflow train` and `fvflow preprocess`, on real Prefect, Ray and torchrun."""

import os
import signal
import time

import pytest

from tests.support.datasets import build
from tests.support.media import sidecar_folder
from tests.support.processes import EMBEDDED, Run, as_flags, marked, preprocess, ray_node
from tests.support.s3 import wait_until
from tests.support.training import (
    ENDLESS,
    QUICK,
    assert_identical,
    metrics,
    passed_in_own_network,
    ranks_of,
    trained,
)

UNSAVED = ENDLESS | {"checkpointing_steps": 0, "ema_decay": 0.5}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("preemption")
    build(sidecar_folder(root / "in", 2), root / "data")
    return root / "data"


def started(dataset, output, options=None, **how):
    flags = as_flags(QUICK | UNSAVED | {"data_path": dataset, "output_dir": output} | (options or {}))
    return Run("train", "--json", *flags, **how)


def in_training(dataset, output, **how):
    run = started(dataset, output, **how)
    run.wait_for(lambda: (output / "metrics.jsonl").exists() and (output / "metrics.jsonl").read_text().count("\n") > 2)
    return run


def assert_saved(run, output):
    """Every step is in the one checkpoint by the time that the command has ended. Returns the last."""
    result = run.finish()
    last = metrics(output)[-1]["step"]
    assert result.status == 130, result.stderr
    assert result.json["error"] == f"Interrupted with a checkpoint at step {last}. The same command goes on from there."
    assert [path.parent.name for path in output.glob("checkpoints/*/checkpoint.json")] == [f"checkpoint-{last}"]
    assert "Traceback" not in result.stderr
    assert "ended early" not in result.stderr
    run.assert_nothing_is_left()
    return last


@pytest.mark.parametrize("embedded", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["served", "embedded"])
def test_sigterm_to_every_process_saves_and_the_run_resumes_bit_for_bit(dataset, tmp_path, prefect_url, embedded):
    """An embedded Prefect server and W&B's service get the signal too."""
    options, env = ({"wandb_mode": "offline"}, EMBEDDED) if embedded else ({}, {"PREFECT_API_URL": prefect_url})
    run = in_training(dataset, tmp_path / "run", options=options, env=env)
    run.signal_everything()
    run.process.terminate()  # as a batch script's trap does too
    last = assert_saved(run, tmp_path / "run")
    assert f"stopped: Interrupted with a checkpoint at step {last}" in (tmp_path / "run/train.log").read_text()
    for name in ("run", "straight"):
        trained(dataset, tmp_path / name, **UNSAVED | {"max_train_steps": last + 2})
    assert_identical(tmp_path / "straight", tmp_path / "run")


RECIPIENTS = {
    "ctrl-c": lambda run: os.killpg(run.process.pid, signal.SIGINT),
    "one-rank": lambda run: ranks_of(run.mark)[1].terminate(),
}


@pytest.mark.slow
@pytest.mark.parametrize("recipient", RECIPIENTS)
def test_two_ranks_save_whoever_gets_the_signal(dataset, tmp_path, prefect_url, recipient):
    run = in_training(dataset, tmp_path, options={"nproc_per_node": 2}, env={"PREFECT_API_URL": prefect_url})
    RECIPIENTS[recipient](run)
    assert_saved(run, tmp_path)


@pytest.mark.slow
def test_a_signal_while_loading_is_no_crash_and_claims_no_checkpoint(dataset, tmp_path, prefect_url):
    run = started(dataset, tmp_path, env={"PREFECT_API_URL": prefect_url})
    run.wait_for(lambda: ranks_of(run.mark))[0].terminate()
    result = run.finish()
    assert result.status == 130, result.stderr
    assert "before any checkpoint" in result.json["error"], result.stderr
    run.assert_nothing_is_left()


@pytest.mark.slow
def test_a_second_signal_ends_a_rank_that_cannot_save(dataset, tmp_path, prefect_url):
    run = in_training(dataset, tmp_path, options={"checkpointing_steps": 2}, env={"PREFECT_API_URL": prefect_url})
    ranks_of(run.mark)[0].suspend()
    run.process.terminate()
    time.sleep(3)
    assert run.process.poll() is None
    run.process.terminate()
    result = run.finish()
    saved = max(int(path.parent.name.split("-")[1]) for path in tmp_path.glob("checkpoints/*/checkpoint.json"))
    assert result.status == 130
    assert f"checkpoint at step {saved}." in result.json["error"]
    assert ("were not saved" in result.json["error"]) == (metrics(tmp_path)[-1]["step"] > saved)
    run.assert_nothing_is_left()


@pytest.mark.slow
def test_a_slow_checkpoint_outlasts_torchruns_30_s_and_the_kill_that_prefects_cancel_then_sends(
    dataset, tmp_path, prefect_url
):
    run = in_training(dataset, tmp_path, env={"PREFECT_API_URL": prefect_url})
    rank = ranks_of(run.mark)[0]
    rank.suspend()
    run.process.terminate()
    time.sleep(33)
    assert run.process.poll() is None
    run.process.kill()
    run.finish()
    time.sleep(2)
    rank.resume()
    run.assert_nothing_is_left()
    assert (tmp_path / f"checkpoints/checkpoint-{metrics(tmp_path)[-1]['step']}/checkpoint.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("recipient", ["command", "job"])
def test_two_nodes_save_and_the_command_waits_for_them_although_ray_has_ended(
    request, tmp_path, report_sink, recipient
):
    if passed_in_own_network(request, tmp_path):
        return
    env = report_sink | {
        "RAY_gcs_rpc_server_reconnect_timeout_s": "15"
    }  # after which Ray kills its driver; 60 by default
    with ray_node("--num-cpus=1", env=env) as head, ray_node(head=head, env=env) as other:
        options = {"nnodes": 2, "ray_address": head.address}
        run = in_training(request.getfixturevalue("dataset"), tmp_path, options=options, env=env)
        if recipient == "job":
            (slow := ranks_of(head.mark, other.mark)[1]).suspend()
            run.signal_everything(others=[head.mark, other.mark])
            time.sleep(30)
            slow.resume()
        else:
            run.process.terminate()
        assert_saved(run, tmp_path)
        wait_until(lambda: not ranks_of(head.mark, other.mark), 30)


@pytest.mark.slow
def test_sigterm_to_every_process_of_preprocess_ends_it_as_an_interruption(tmp_path):
    run = Run(*preprocess(sidecar_folder(tmp_path / "in", 12), tmp_path / "out", "--samples-per-file", 1), env=EMBEDDED)
    run.wait_for(lambda: list(tmp_path.glob("out/_fvflow/**/shard-*")))
    assert any("tasks.runtime.server_app" in process.cmdline() for process in marked(run.mark))
    run.signal_everything()
    result = run.finish()
    assert result.status == 130, result.stderr
    assert result.json["error"].startswith("Interrupted"), result.stderr
    assert "Traceback" not in result.stderr
    run.assert_nothing_is_left()
