"""Tests of nightly baselines, history and regression checks, on real datasets and fake training results."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.nightly import inspector
from fastvideo_core.evaluation.nightly.cases import NightlyCase
from fastvideo_core.evaluation.nightly.comparison import distance
from fastvideo_core.evaluation.nightly.evidence import CaseEvidence, EvidenceVideo, Tolerances
from fastvideo_core.evaluation.nightly.folder import (
    NightlyFolder,
    NightlySummary,
    add_to_history,
    crashed_run_result,
    failure_message,
    new_run,
)
from fastvideo_core.evaluation.nightly.inspector import Inspector
from fastvideo_core.evaluation.nightly.video_measures import VideoMeasurer
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.storage import Storage
from fastvideo_core.measures.features import FeatureStore
from fastvideo_core.measures.settings import MeasureSettings
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ReportSettings
from flows.settings import NightlySettings
from flows.work.nightly import NightlyConfig
from tests.support.datasets import build
from tests.support.media import sidecar_folder, textured, write_video
from tests.support.runs import write_training, write_validation
from tests.support.vision import picture_model, text_model

FALLING_LOSSES = [1 / step for step in range(1, 51)]
SETTINGS = {"preprocess.model_path": "tiny", "preprocess.cache_dir": None, "preprocess.seed": 42}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = sidecar_folder(tmp_path_factory.mktemp("clips") / "in", 2)
    build(folder, folder.with_name("dataset"))
    return folder


@pytest.fixture
def run_nightly(tmp_path, clips):
    """Return a function that fakes a nightly run, checks it against the baseline and adds it to the history."""
    nightly_folder = NightlyFolder(str(tmp_path / "nightly"))
    nightly_folder.claim()

    def run(
        *,
        accept=False,
        gate=False,
        losses=FALLING_LOSSES,
        frames=None,
        step_time=0.5,
        ssim=0.8,
        settings=None,
        models=None,
        **data,
    ):
        name = new_run()
        folder = tmp_path / "nightly/runs" / name / "t2v"
        if data:
            build(clips, folder / "dataset", **data)
        else:
            shutil.copytree(clips.with_name("dataset"), folder / "dataset")
        write_training(folder / "train", losses, step_time)
        write_validation(folder / "validation", textured(1) if frames is None else frames, ssim=ssim)
        case = NightlyCase("t2v", SETTINGS | {"train.mixed_precision": "no"} | (settings or {}), min_ssim=0.5)
        if models:
            write_video(folder / "validation/video_0_beside_reference.mp4", np.dstack([textured(3), textured(1)]))
            case = replace(case, measures=MeasureSettings(**models))
        return add_to_history(
            nightly_folder,
            Inspector(nightly_folder.storage.root, Tolerances(), gate).judge(name, [case]),
            accept=accept,
        )

    run.home = nightly_folder
    return run


def regressed_subjects(result):
    return {check.subject for check in result.with_outcome("regressed")}


def test_distance_is_relative_to_the_baseline():
    baseline = torch.tensor([3.0, 4.0])
    assert distance(torch.tensor([3.0, 5.0]), baseline) == pytest.approx(1 / 5)


def test_distance_is_infinite_for_missing_misshapen_or_nan_values():
    baseline = torch.tensor([3.0, 4.0])
    assert [distance(each, baseline) for each in (None, baseline[:1], baseline * torch.nan)] == [float("inf")] * 3


def test_runs_pass_only_after_a_baseline_is_accepted(run_nightly):
    first = run_nightly()
    assert first.status == "no_baseline"
    assert "--accept" in failure_message(first, "d")

    # Accept the second run as the baseline.
    accepted = run_nightly(accept=True)
    assert accepted.status == "no_baseline"
    assert accepted.accepted is True
    assert failure_message(accepted, "d") is None

    # An identical third run passes.
    third = run_nightly()
    assert third.status == "passed"
    assert third.baseline == accepted.run
    assert third.differences == {}
    assert failure_message(third, "d") is None
    assert run_nightly.home.runs() == [first.run, accepted.run, third.run]


def test_suggested_accept_command_includes_the_config_file(run_nightly):
    message = failure_message(run_nightly(), "nights", "my cases.yaml")
    assert message.endswith("fvflow nightly --output-dir nights --config 'my cases.yaml' --accept")


@pytest.mark.parametrize("changed", ["device", "precision", "attention"])
def test_baseline_is_specific_to_device_precision_and_attention_backend(run_nightly, monkeypatch, changed):
    run_nightly(accept=True)
    if changed == "device":
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    if changed == "attention":
        monkeypatch.setattr(inspector, "DIFFUSERS_ATTN_BACKEND", "flash")
    assert (
        run_nightly(settings={"train.mixed_precision": "bf16"} if changed == "precision" else {}).status
        == "no_baseline"
    )


def test_changed_versions_and_settings_are_reported_and_the_run_is_still_compared(run_nightly, monkeypatch, tmp_path):
    run_nightly(accept=True)
    installed = inspector.metadata.version
    monkeypatch.setattr(inspector.metadata, "version", lambda name: "99.1" if name == "numpy" else installed(name))
    result = run_nightly(losses=[1.0] * 50, settings={"train.learning_rate": 0})
    assert result.differences == {"numpy": (np.__version__, "99.1"), "t2v.train.learning_rate": ("absent", "0")}
    assert result.status == "regressed"
    assert regressed_subjects(result) == {"loss"}
    write_report(run_nightly.home.storage.root, ReportSettings())
    page = (tmp_path / "nightly/report.html").read_text()
    assert f'<td data-label="baseline">{np.__version__}</td><td data-label="this run">99.1</td>' in page
    assert "Loss of t2v" in page
    assert "Mean flicker" in page
    assert page.count("<video") == 1


@pytest.mark.parametrize(
    ("fault", "subjects"),
    [
        ({"normalize_latents": True}, {"vae_latent"}),
        ({"num_frames": 5}, {"vae_latent"}),
        ({"losses": FALLING_LOSSES[:40]}, {"loss"}),
        ({"frames": textured(2)}, {"video 0"}),
        ({"frames": textured(1)[[4] * 9]}, {"video 0", "video 0 motion"}),
        ({"frames": textured(1, count=5)}, {"video 0"}),
    ],
    ids=["normalised", "shorter clips", "fewer steps", "another video", "frozen", "shorter video"],
)
def test_regression_names_the_output_that_changed(run_nightly, fault, subjects):
    run_nightly(accept=True)
    result = run_nightly(**fault)
    assert result.status == "regressed"
    assert regressed_subjects(result) == subjects


def outcomes(result):
    return {check.subject: check.outcome for check in result.checks}


def forget_fields(home, *names):
    """Make the baseline one of an earlier release, which stored none of these fields."""
    file = max(Path(home.storage.root).glob("baselines/*/*/evidence.json"))
    stored = json.loads(file.read_text())
    for case in stored["cases"].values():
        for name in names:
            del case[name]
    file.write_text(json.dumps(stored))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {"picture_model": picture_model(root / "dino"), "text_model": text_model(root / "siglip")}


def test_a_video_is_measured_against_its_reference(run_nightly, models):
    measures = run_nightly(models=models).evidence.cases["t2v"].measures
    assert measures.keys() >= {"motion", "smoothness", "flicker", "subject_consistency", "text_alignment", "likeness"}
    assert measures["copying"] > 0.9  # the video is its own reference


def test_frozen_videos_are_further_from_the_distribution_of_the_references(tmp_path, models):
    videos = []
    for number in range(3):
        write_video(tmp_path / f"video_{number}_beside_reference.mp4", np.dstack([textured(9), textured(number)]))
        write_video(tmp_path / f"same/{number}.mp4", textured(number))
        write_video(tmp_path / f"frozen/{number}.mp4", textured(number)[[0] * 9])
        videos.append(EvidenceVideo(caption="a", file=f"{number}.mp4"))
    store = FeatureStore.open(str(tmp_path / "features"), MeasureSettings(**models), Cache())
    measurer = VideoMeasurer(store, Storage(str(tmp_path)))
    case = CaseEvidence(settings={}, rows=3, tensors={}, videos=videos)
    same, frozen = (measurer.means(case, Storage(str(tmp_path / name))) for name in ("same", "frozen"))
    assert same["distribution_distance"] < frozen["distribution_distance"]


def test_a_baseline_without_measures_has_its_videos_measured(run_nightly):
    run_nightly(accept=True)
    forget_fields(run_nightly.home, "measures", "motion_version")
    assert outcomes(run_nightly())["motion"] == "passed"
    assert outcomes(run_nightly(frames=textured(1)[[4] * 9]))["motion"] == "warning"


def test_a_measure_of_the_baseline_that_cannot_be_taken_is_a_warning(run_nightly, models):
    run_nightly(accept=True, models=models)
    result = run_nightly()
    assert result.status == "passed"
    assert outcomes(result)["likeness"] == "warning"


def test_throughput_drop_only_warns_unless_gating_is_enabled(run_nightly):
    run_nightly(accept=True)
    warned = run_nightly(step_time=1)
    gated = run_nightly(step_time=1, gate=True)
    assert warned.status == "passed"
    assert [check.finding for check in warned.with_outcome("warning")] == [
        "1 training steps per second against 2 (at least 1.4)"
    ]
    assert gated.status == "regressed"
    assert regressed_subjects(gated) == {"throughput"}


def test_accept_updates_the_baseline_unless_the_run_is_broken(run_nightly):
    run_nightly(accept=True)

    # A run that merely differs from the baseline can be accepted.
    changed = run_nightly(accept=True, frames=textured(2))
    assert changed.status == "regressed"
    assert changed.accepted is True

    # A run below the minimum SSIM and a crashed run cannot.
    low_ssim = run_nightly(accept=True, ssim=0.2)
    crashed = add_to_history(run_nightly.home, crashed_run_result(new_run(), "t2v", "an error"), accept=True)
    for result in (low_ssim, crashed):
        assert result.accepted is False
        assert "cannot be accepted" in failure_message(result, "d")
    assert run_nightly(frames=textured(2)).baseline == changed.run


def test_pruning_keeps_history_baselines_and_user_files(run_nightly, tmp_path):
    runs = [run_nightly(accept=True).run, run_nightly().run]
    (tmp_path / "nightly/runs/0 mine").mkdir()
    run_nightly.home.prune(1)
    assert sorted(path.name for path in (tmp_path / "nightly/runs").iterdir()) == ["0 mine", runs[1]]
    assert run_nightly.home.runs() == runs
    assert run_nightly().status == "passed"

    # A baseline with a missing file counts as a regression.
    next((tmp_path / "nightly/baselines").rglob("*.safetensors")).unlink()
    assert regressed_subjects(run_nightly()) == {"baseline"}

    # A folder with other files cannot become a nightly folder.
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
def test_invalid_nightly_config_is_refused(tmp_path, config, message):
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    with pytest.raises(RequestError, match=message):
        NightlyConfig.of(NightlySettings(output_dir="/n", config=tmp_path / "c.yaml"), "/n/runs/1")


def test_student_is_checked_against_its_gate_and_its_baseline(run_nightly):
    def run_with_student(distance, *, passed=True, accept=False, motion=1):
        """Fake a run with a distillation case. Return whether it was accepted, and the checks that did not pass."""
        work = Path(run_nightly.home.storage.root, "runs", name := new_run())
        shutil.copytree(work.with_name(first.run) / "t2v", work / "t2v")
        shutil.copytree(work / "t2v", work / "dmd")
        scores = {"student": {"energy_distance": distance, "detail": 1, "motion": motion, "diversity": 1}}
        judged = {"scores": scores, "criteria": [{"passed": passed, "finding": "so it is"}]}
        Storage(str(work / "dmd/judgement")).write("judgement.json", json.dumps(judged).encode())
        cases = [
            NightlyCase("t2v", SETTINGS | {"train.mixed_precision": "no"}),
            NightlyCase("dmd", {"judge.vae_precision": "bf16"}),
        ]
        result = add_to_history(
            run_nightly.home,
            Inspector(run_nightly.home.storage.root, Tolerances(), False).judge(name, cases),
            accept=accept,
        )
        return result.accepted, [(each.subject, each.outcome) for each in result.checks if each.outcome != "passed"]

    # The first baseline has no distillation case, which is only a warning.
    first = run_nightly(accept=True)
    assert run_with_student(0.2, passed=False, accept=True) == (False, [("gate", "regressed"), ("case", "warning")])
    assert run_with_student(0.2, accept=True) == (True, [("case", "warning")])

    # Against the accepted distance of 0.2, 0.25 passes and 0.4 regresses.
    assert [run_with_student(each)[1] for each in (0.25, 0.4)] == [[], [("energy_distance", "regressed")]]

    # An earlier release measured motion in another way.
    assert run_with_student(0.2, motion=2)[1] == [("motion", "regressed")]
    forget_fields(run_nightly.home, "motion_version")
    assert run_with_student(0.2, motion=2)[1] == [("motion", "warning")]


def test_config_with_only_tolerances_keeps_the_default_cases(tmp_path):
    (tmp_path / "c.yaml").write_text("tolerances: {loss: 0.5}")
    config = NightlyConfig.of(NightlySettings(output_dir="/n", config=tmp_path / "c.yaml", workers=2), "/n/runs/1")
    assert config.names == ["t2v", "i2v", "rollout", "dmd", "self_forcing"]
    assert config.tolerances.loss == 0.5
    stages = config.i2v
    assert stages.preprocess.preprocess_task == "i2v"
    assert stages.train.output_dir == "/n/runs/1/i2v/train"
    assert stages.validation.workers == 2
    assert config.rollout.workers == 2


def test_rollouts_never_take_a_solver_that_may_change_between_nights(tmp_path):
    source = "model_path: tiny, input: prompts.txt"
    student = "model_path: tiny, prompts: [a disc], train: {block_frames: 1}"
    (tmp_path / "c.yaml").write_text(f"rollout: {{{source}}}\nself_forcing: {{{student}}}")
    config = NightlyConfig.of(NightlySettings(output_dir="/n", config=tmp_path / "c.yaml"), "/n/runs/1")
    assert not config.rollout.has_automatic_solver
    assert not config.self_forcing.rollouts.has_automatic_solver


def test_baseline_key_includes_only_the_precision_settings_of_earlier_releases():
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


def test_baseline_key_on_cuda_is_still_that_of_a_vae_in_tf32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    assert inspector.current_environment([("preprocess.vae_precision", "auto")]).precision == "vae tf32"


def test_summary_of_a_crashed_run_has_every_field():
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


@pytest.mark.slow
def test_pruning_on_s3_takes_brackets_in_the_path_literally(bucket):
    runs = ["20270101-000000-000aaa", "20270102-000000-000aaa"]
    ours, neighbour = (Storage(f"{bucket}/{name}") for name in ("nightly[1]", "nightly1"))
    for run in runs:
        ours.write(f"runs/{run}/video", b"ours")
        neighbour.write(f"runs/{run}/video", b"theirs")
    NightlyFolder(ours.root).prune(1)
    assert list(ours.children("runs")) == runs[1:]
    assert sorted(neighbour.children("runs")) == runs
