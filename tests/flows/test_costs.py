"""Tests GPU-hours and their cost. Most of these jobs hold pretended workers, on a clock that the test moves."""

import json
from types import SimpleNamespace

import pytest

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.executor import JobTask
from fastvideo_core.summary import StagedSummary
from flows.settings import DemoSettings, PipelineSettings
from flows.work.jobs import run_job
from tasks.runtime import accounts
from tasks.ui.terminal import plain_lines
from tests.support.commands import printed_by
from tests.support.datasets import build
from tests.support.media import sidecar_folder
from tests.support.processes import fvflow
from tests.support.s3 import wait_until
from tests.support.training import QUICK


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(hours=0)
    monkeypatch.setattr(accounts, "time", SimpleNamespace(monotonic=lambda: 3600 * clock.hours))
    return clock


@pytest.fixture
def hold(clock):
    """Return a function that holds workers for some hours, and then raises any `error`."""

    def hold_workers(hours, workers=1, gpus_each=1, error=None):
        with accounts.charging_for(workers, gpus_each):
            clock.hours += hours
            if error:
                raise error

    return hold_workers


def job(name, folder, work=lambda: None, price=None):
    def work_and_summarise():
        work()
        return StagedSummary(output_dir=str(folder))

    return run_job(name, DemoSettings(output_dir=str(folder), gpu_hour_price=price), work_and_summarise)


def column(summary, period, field="gpu_hours"):
    fields = summary if isinstance(summary, dict) else summary.as_dict_with_footer()
    return {stage: hours[field] for stage, hours in fields["costs"][period].items()}


def test_each_stage_costs_its_workers_times_their_gpus_times_the_price(tmp_path, hold):
    def stages():
        job("curate", tmp_path / "curation", lambda: hold(5, workers=8, gpus_each=0))
        job("preprocess", tmp_path / "dataset", lambda: hold(2, workers=3, gpus_each=0.5))
        job("train", tmp_path / "train", lambda: hold(10, workers=4))

    summary = job("pipeline", tmp_path, stages, price=2.5)
    assert column(summary, "spent") == {"curate": 0, "preprocess": 3, "train": 40, "total": 43}
    assert column(summary, "spent", "cost") == {"curate": 0, "preprocess": 7.5, "train": 100, "total": 107.5}


def test_failed_attempt_is_charged_and_the_wait_for_its_retry_is_not(tmp_path, hold, clock):
    def attempt(number):
        clock.hours += 100
        hold(number, error=WorkError("crashed") if number == 1 else None)

    summary = job("train", tmp_path, JobTask("train", "train", attempt, 1, retry_delays=(0,)).run_with_retries)
    assert column(summary, "spent")["train"] == 1 + 2


def test_resumed_job_adds_to_the_hours_of_the_interrupted_one(output, hold):
    with pytest.raises(KeyboardInterrupt):
        job("train", output, lambda: hold(7, error=KeyboardInterrupt()))
    summary = job("train", output, lambda: hold(3), price=2)
    assert [line.split() for line in plain_lines(summary.footer.describe())][1:] == [
        ["train", "3", "6.00", "10", "20.00"]
    ]


def test_stage_with_nothing_to_do_costs_nothing_and_keeps_its_earlier_hours(tmp_path, hold):
    job("validate", tmp_path, lambda: hold(4))
    summary = job("validate", tmp_path)
    assert column(summary, "spent")["total"] == 0
    assert column(summary, "spent_in_all")["total"] == 4


def test_hours_are_saved_while_the_job_runs_in_case_it_is_killed(tmp_path, clock, monkeypatch):
    def work():
        with accounts.charging_for(workers=2, gpus_each=1):
            clock.hours += 3
            wait_until(lambda: json.loads((tmp_path / ".fvflow-hours.json").read_text())["gpu_hours"] == 6, 30)

    monkeypatch.setattr(accounts, "_SAVE_SECONDS", 0.01)
    assert column(job("train", tmp_path, work), "spent_in_all")["train"] == 6


def test_failed_job_reports_its_costs(tmp_path, hold):
    with pytest.raises(WorkError) as failure:
        job("judge", tmp_path, lambda: hold(2, error=WorkError("gate", StagedSummary(output_dir=""))))
    assert column(failure.value.result, "spent")["judge"] == 2


def test_job_on_cpus_prints_no_table(tmp_path, hold):
    assert list(job("train", tmp_path, lambda: hold(1, gpus_each=0)).footer.describe()) == []


def test_job_succeeds_although_its_hours_cannot_be_saved(tmp_path, hold):
    (tmp_path / ".fvflow-hours.json").mkdir()
    assert column(job("train", tmp_path, lambda: hold(1)), "spent")["train"] == 1


def test_status_adds_up_the_stages_with_the_hours_of_a_dataset_from_before_the_ledger(tmp_path, hold):
    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "run/dataset")
    newest = max((tmp_path / "run/dataset/_fvflow/manifests").iterdir())
    manifest = json.loads(newest.read_text())
    manifest["usage"]["spent_in_all"] = {"worker_hours": 100, "gpu_hours": 100}
    newest.write_text(json.dumps(manifest))
    job("preprocess", tmp_path / "run/dataset", lambda: hold(1))
    job("validate", tmp_path / "run/validation", lambda: hold(2))

    status = printed_by("status", tmp_path / "run", "--gpu-hour-price", 3)
    assert column(status, "spent_in_all", "cost") == {"preprocess": 303, "validate": 6, "total": 309}
    assert status["spent_in_all"]["gpu_hours"] == 101


def test_price_within_a_section_is_refused():
    config = {"model_path": "tiny", "output_dir": "/out", "preprocess": {"input": "/in", "gpu_hour_price": 2}}
    with pytest.raises(RequestError, match="move it from 'preprocess' to the top level"):
        PipelineSettings.parse(config)


@pytest.mark.slow
def test_pipeline_on_ray_charges_each_stage_once(tmp_path, head):
    small = {"max_height": 32, "max_width": 32, "num_frames": 9}
    config = {"model_path": "tiny", "output_dir": str(tmp_path / "run"), "gpus_per_worker": 0.5, "workers": 1}
    config |= {"preprocess": {"input": str(sidecar_folder(tmp_path / "in", 1)), **small}, "train": QUICK}
    config |= {"validation": {"num_inference_steps": 2}, "ray_address": head.address}
    (tmp_path / "run.json").write_text(json.dumps(config))

    first = fvflow("run", tmp_path / "run.json", "--gpu-hour-price", 4, "--json").json
    spent = first["costs"]["spent"]
    assert list(spent) == ["preprocess", "train", "validate", "total"]
    assert spent["validate"]["cost"] == pytest.approx(4 * 0.5 * spent["validate"]["worker_hours"])
    assert spent["validate"]["cost"] > 0
    assert spent["train"]["gpu_hours"] == 0  # the ranks run on this machine's CPU
    ranks_own_count = printed_by("status", tmp_path / "run")["spent"]["worker_hours"]
    assert spent["train"]["worker_hours"] >= ranks_own_count > 0

    again = fvflow("run", tmp_path / "run.json", "--gpu-hour-price", 8, "--json").json
    assert column(again, "spent")["preprocess"] == 0
    assert column(again, "spent_in_all", "cost")["preprocess"] == pytest.approx(2 * spent["preprocess"]["cost"])
    assert column(printed_by("status", tmp_path / "run"), "spent_in_all") == column(again, "spent_in_all")
