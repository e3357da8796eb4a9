"""Baselines, history and comparison, on real datasets and made-up training. tests/flows has real nightlies."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.nightly import inspector
from fastvideo_core.evaluation.nightly.cases import NightlyCase
from fastvideo_core.evaluation.nightly.comparison import distance
from fastvideo_core.evaluation.nightly.evidence import Tolerances
from fastvideo_core.evaluation.nightly.folder import (
    NightlyFolder,
    NightlySummary,
    add_to_history,
    crashed_run_result,
    failure_message,
    new_run,
)
from fastvideo_core.evaluation.nightly.inspector import Inspector
from fastvideo_core.files.storage import Storage
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ReportSettings
from flows.nightly import NightlyConfig
from flows.settings import NightlySettings
from tests.support.datasets import build
from tests.support.media import sidecar_folder, textured
from tests.support.runs import write_training, write_validation

FALLING = [1 / step for step in range(1, 51)]
SETTINGS = {"preprocess.model_path": "tiny", "preprocess.cache_dir": None, "preprocess.seed": 42}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = sidecar_folder(tmp_path_factory.mktemp("clips") / "in", 2)
    build(folder, folder.with_name("dataset"))
    return folder


@pytest.fixture
def night(tmp_path, clips):
    home = NightlyFolder(str(tmp_path / "nightly"))
    home.claim()

    def run(*, accept=False, gate=False, losses=FALLING, frames=None, step_time=0.5, ssim=0.8, settings=None, **data):
        name = new_run()
        folder = tmp_path / "nightly/runs" / name / "t2v"
        if data:
            build(clips, folder / "dataset", **data)
        else:
            shutil.copytree(clips.with_name("dataset"), folder / "dataset")
        write_training(folder / "train", losses, step_time)
        write_validation(folder / "validation", textured(1) if frames is None else frames, ssim=ssim)
        case = NightlyCase("t2v", SETTINGS | {"train.mixed_precision": "no"} | (settings or {}), min_ssim=0.5)
        return add_to_history(
            home,
            Inspector(home.storage.root, Tolerances(), gate).judge(name, [case]),
            accept=accept,
        )

    run.home = home
    return run


def regressed(result):
    return {check.subject for check in result.with_outcome("regressed")}


def test_a_distance_is_relative_and_what_cannot_be_compared_is_infinitely_far():
    baseline = torch.tensor([3.0, 4.0])
    assert distance(torch.tensor([3.0, 5.0]), baseline) == pytest.approx(1 / 5)
    assert [distance(each, baseline) for each in (None, baseline[:1], baseline * torch.nan)] == [float("inf")] * 3


def test_without_a_baseline_nothing_passes_until_one_is_accepted(night):
    first = night()
    assert first.status == "no_baseline"
    assert "--accept" in failure_message(first, "d")
    accepted = night(accept=True)
    assert accepted.status == "no_baseline"
    assert accepted.accepted is True
    assert failure_message(accepted, "d") is None
    third = night()
    assert third.status == "passed"
    assert third.baseline == accepted.run
    assert third.differences == {}
    assert failure_message(third, "d") is None
    assert night.home.runs() == [first.run, accepted.run, third.run]


def test_the_advice_to_accept_a_run_keeps_its_config(night):
    message = failure_message(night(), "nights", "my cases.yaml")
    assert message.endswith("fvflow nightly --output-dir nights --config 'my cases.yaml' --accept")


@pytest.mark.parametrize("changed", ["device", "precision", "attention"])
def test_another_device_precision_or_attention_backend_has_no_baseline(night, monkeypatch, changed):
    night(accept=True)
    if changed == "device":
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    if changed == "attention":
        monkeypatch.setattr(inspector, "DIFFUSERS_ATTN_BACKEND", "flash")
    assert night(settings={"train.mixed_precision": "bf16"} if changed == "precision" else {}).status == "no_baseline"


def test_an_upgrade_or_another_setting_is_shown_and_compared_all_the_same(night, monkeypatch, tmp_path):
    night(accept=True)
    installed = inspector.metadata.version
    monkeypatch.setattr(inspector.metadata, "version", lambda name: "99.1" if name == "numpy" else installed(name))
    result = night(losses=[1.0] * 50, settings={"train.learning_rate": 0})
    assert result.differences == {"numpy": (np.__version__, "99.1"), "t2v.train.learning_rate": ("absent", "0")}
    assert result.status == "regressed"
    assert regressed(result) == {"loss"}
    write_report(night.home.storage.root, ReportSettings())
    page = (tmp_path / "nightly/report.html").read_text()
    assert f'<td data-label="baseline">{np.__version__}</td><td data-label="this run">99.1</td>' in page
    assert "Loss of t2v" in page
    assert page.count("<video") == 1


@pytest.mark.parametrize(
    ("fault", "subjects"),
    [
        ({"normalize_latents": True}, {"vae_latent"}),
        ({"num_frames": 5}, {"vae_latent"}),
        ({"losses": FALLING[:40]}, {"loss"}),
        ({"frames": textured(2)}, {"video 0"}),
        ({"frames": textured(1)[[4] * 9]}, {"video 0", "video 0 motion"}),
        ({"frames": textured(1, count=5)}, {"video 0"}),
    ],
    ids=["normalised", "shorter clips", "fewer steps", "another video", "frozen", "shorter video"],
)
def test_a_fault_is_named(night, fault, subjects):
    night(accept=True)
    result = night(**fault)
    assert result.status == "regressed"
    assert regressed(result) == subjects


def test_throughput_warns_unless_it_is_asked_to_gate(night):
    night(accept=True)
    warned = night(step_time=1)
    gated = night(step_time=1, gate=True)
    assert warned.status == "passed"
    assert [check.finding for check in warned.with_outcome("warning")] == [
        "1 training steps per second against 2 (at least 1.4)"
    ]
    assert gated.status == "regressed"
    assert regressed(gated) == {"throughput"}


def test_accepting_a_change_moves_the_baseline_but_not_to_a_run_that_is_broken(night):
    night(accept=True)
    changed = night(accept=True, frames=textured(2))
    assert changed.status == "regressed"
    assert changed.accepted is True
    unlearned = night(accept=True, ssim=0.2)
    crashed = add_to_history(night.home, crashed_run_result(new_run(), "t2v", "an error"), accept=True)
    for result in (unlearned, crashed):
        assert result.accepted is False
        assert "cannot be accepted" in failure_message(result, "d")
    assert night(frames=textured(2)).baseline == changed.run


def test_pruning_keeps_history_baselines_and_other_peoples_files(night, tmp_path):
    runs = [night(accept=True).run, night().run]
    (tmp_path / "nightly/runs/0 mine").mkdir()
    night.home.prune(1)
    assert sorted(path.name for path in (tmp_path / "nightly/runs").iterdir()) == ["0 mine", runs[1]]
    assert night.home.runs() == runs
    assert night().status == "passed"
    next((tmp_path / "nightly/baselines").rglob("*.safetensors")).unlink()
    assert regressed(night()) == {"baseline"}
    with pytest.raises(RequestError, match="did not write"):
        NightlyFolder(str(tmp_path)).claim()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"t2vv": {}}, "Did you mean 't2v'"),
        ({"t2v": {"model_path": "tiny", "train": {"output-dir": "/old"}}}, "Remove output-dir from 't2v'"),
        ({"i2v": None}, "must hold keys and values"),
        ({"rollout": {"model_path": "tiny"}}, "rollout.input is required"),
    ],
)
def test_a_wrong_config_is_refused(tmp_path, config, message):
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    with pytest.raises(RequestError, match=message):
        NightlyConfig.of(NightlySettings(output_dir="/n", config=tmp_path / "c.yaml"), "/n/runs/1")


def test_a_student_is_held_to_its_gate_and_its_baseline_and_an_earlier_baseline_still_serves(night):
    def distilled(distance, *, passed=True, accept=False):
        work = Path(night.home.storage.root, "runs", name := new_run())
        shutil.copytree(work.with_name(first.run) / "t2v", work / "t2v")
        shutil.copytree(work / "t2v", work / "dmd")
        scores = {"student": {"energy_distance": distance, "detail": 1, "motion": 1, "diversity": 1}}
        judged = {"scores": scores, "criteria": [{"passed": passed, "finding": "so it is"}]}
        Storage(str(work / "dmd/judgement")).write("judgement.json", json.dumps(judged).encode())
        cases = [
            NightlyCase("t2v", SETTINGS | {"train.mixed_precision": "no"}),
            NightlyCase("dmd", {"judge.vae_precision": "bf16"}),
        ]
        result = add_to_history(
            night.home, Inspector(night.home.storage.root, Tolerances(), False).judge(name, cases), accept=accept
        )
        return result.accepted, [(each.subject, each.outcome) for each in result.checks if each.outcome != "passed"]

    first = night(accept=True)
    assert distilled(0.2, passed=False, accept=True) == (False, [("gate", "regressed"), ("case", "warning")])
    assert distilled(0.2, accept=True) == (True, [("case", "warning")])
    assert [distilled(each)[1] for each in (0.25, 0.4)] == [[], [("energy_distance", "regressed")]]


def test_a_config_of_tolerances_alone_keeps_the_tiny_cases(tmp_path):
    (tmp_path / "c.yaml").write_text("tolerances: {loss: 0.5}")
    config = NightlyConfig.of(NightlySettings(output_dir="/n", config=tmp_path / "c.yaml", workers=2), "/n/runs/1")
    assert config.names == ["t2v", "i2v", "rollout", "dmd", "self_forcing"]
    assert config.tolerances.loss == 0.5
    stages = config.i2v
    assert stages.preprocess.preprocess_task == "i2v"
    assert stages.train.output_dir == "/n/runs/1/i2v/train"
    assert stages.validation.workers == 2
    assert config.rollout.workers == 2


def test_a_baselines_key_holds_the_released_precisions_and_no_new_flag():
    released = {
        "preprocess.vae_precision": "auto",
        "preprocess.image_encoder_precision": "fp32",
        "preprocess.text_encoder_precision": "bf16",
        "validation.text_encoder_precision": "fp16",
        "validation.transformer_precision": "fp32",
        "train.mixed_precision": "no",
        "train.dit_precision": "fp32",
        "train.base_precision": None,
    }
    expected = "dit fp32, image_encoder fp32, text_encoder bf16/fp16, training fp32, transformer fp32, vae fp32"
    for more, prefix in (({"train.critic_precision": "bf16"}, ""), ({"train.base_precision": "fp8"}, "base fp8, ")):
        assert inspector.current_environment((released | more).items()).precision == prefix + expected


def test_the_summary_of_a_run_that_broke_off_has_every_field():
    summary = NightlySummary.of(crashed_run_result("run-1", "t2v", "an error"), "/nightly")
    assert summary.model_dump(mode="json") == {
        "run": "run-1",
        "status": "regressed",
        "checks": [{"case": "t2v", "subject": "run", "outcome": "regressed", "finding": "it broke off with an error"}],
        "baseline": None,
        "differences": {},
        "accepted": False,
        "environment": None,
        "output_dir": "/nightly",
        "report": None,
        "warnings": [],
    }
