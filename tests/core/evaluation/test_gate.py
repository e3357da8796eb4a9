"""Tests of the quality gate for distilled students (`judge_student`): its metrics and its verdict."""

import json
import math
import shutil
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.distillation import distilled
from fastvideo_core import judge_student
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.evaluation.judging import energy_distance, mean_distance
from fastvideo_core.models.families import open_model
from fastvideo_core.sampling.metrics import detail
from fastvideo_core.sampling.video_worker import VideoWorker
from fastvideo_core.training.methods.dmd import CRITIC
from fastvideo_core.training.methods.dmd.trainer import Distiller
from tests.support.datasets import build
from tests.support.deployments import HOSTILE
from tests.support.training import trained
from tests.support.vision import picture_model

QUICK = {"num_videos": 2, "num_inference_steps": 4, "variants": "stock"}


def test_energy_distance_of_two_gaussians_matches_the_analytic_value():
    """E|X - Y| for X - Y ~ N(m, 2) is the mean of a folded normal."""
    noise, other = np.random.default_rng(0).normal(size=(2, 1500, 1))
    folded = 2 / math.sqrt(math.pi) * math.exp(-1 / 4) + math.erf(1 / 2)
    assert mean_distance(noise, noise) == pytest.approx(2 / math.sqrt(math.pi), rel=0.04)
    assert energy_distance(noise + 1, noise) == pytest.approx(2 * folded - 4 / math.sqrt(math.pi), rel=0.04)
    small_sample_distances = [
        energy_distance(*pair) for pair in zip(noise.reshape(-1, 3, 1), other.reshape(-1, 3, 1), strict=True)
    ]
    assert np.mean(small_sample_distances) == pytest.approx(0, abs=0.08)


def test_detail_of_a_blinking_chequerboard():
    time, row, column = np.mgrid[:3, :8, :8]
    frames = np.repeat(((time + row + column) % 2 * 10).astype(np.uint8)[..., None], 3, axis=3)
    assert detail(frames) == 40**2
    assert detail(frames * 0 + 200) == 0


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Return a distillation run with learning rate 0, whose student has therefore learned nothing."""
    root = tmp_path_factory.mktemp("student")
    (root / "prompts.txt").write_text(f"a red disc\na blue disc\n{HOSTILE}\n")
    build(root / "prompts.txt", root / "text", preprocess_task="text_only", num_frames=5)
    options = {"student_every": 1, "student_timesteps": "1000,500", "guidance_scale": 3, "held_out_samples": 1}
    trained(root / "text", root / "run", objective="dmd", lora_rank=2, snapshot_steps=1, learning_rate=0, **options)
    return root / "run"


def judge_expecting_failure(settings):
    with pytest.raises(WorkError, match="did not pass") as error:
        judge_student(QUICK | settings)
    return error.value.summary


def test_untrained_student_fails_and_a_second_judgement_reuses_teacher_videos(run, tmp_path):
    first = judge_expecting_failure({"model_path": run, "output_dir": tmp_path})
    assert {each["name"] for each in first["criteria"] if not each["passed"]} >= {"unguided", "guided"}
    assert {name: each["passes"] for name, each in first["scores"].items()} == {
        "teacher": 8,
        "guided": 4,
        "unguided": 2,
        "student": 2,
    }
    assert len(first["prompts"]) == 1
    assert first["generated"] == 8  # 4 samplers x 2 videos of the held-out prompt
    assert first == json.loads((tmp_path / "judgement.json").read_text())
    assert (tmp_path / "report.html").read_text().count("<video") == 8

    # Judging another snapshot generates only the student's videos.
    second = judge_expecting_failure({"model_path": run / "export-1", "output_dir": tmp_path})
    assert second["generated"] == 2
    assert second["reused"] == 6
    assert second["scores"]["student"]["energy_distance"] == pytest.approx(
        first["scores"]["student"]["energy_distance"], rel=0.01
    )


def test_judgement_report_escapes_html_in_prompts(run, tmp_path):
    judge_expecting_failure({"model_path": run, "output_dir": tmp_path, "prompt": HOSTILE})
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;window.hacked" in page
    assert "<script>window.hacked" not in page


def unchanged(frames, first):
    return frames


def grainy(frames, first):
    return (frames + np.random.default_rng(0).normal(0, 12, frames.shape[1:])).clip(0, 255).astype(np.uint8)


def one_scene(frames, first):
    return first


@pytest.mark.parametrize(
    ("seeds", "change", "failed"),
    [
        (3, unchanged, set()),
        (3, grainy, {"detail"}),
        (3, one_scene, {"content_diversity"}),
        (1, unchanged, {"diversity", "content_diversity"}),
    ],
    ids=["good", "noisy", "collapsed in content", "collapsed"],
)
def test_a_perfect_student_passes_until_it_is_noisy_or_collapsed(run, tmp_path, monkeypatch, seeds, change, failed):
    """The student is replaced by its teacher, with only this many different seeds, and with changed frames."""
    sample = VideoWorker._sample
    decode = VideoWorker._decode
    videos = []

    def sample_teacher(worker, request, record):
        if request.label.startswith("student"):
            settings = request.settings.model_copy(update={"guidance_scale": 3})
            case = replace(request.case, steps=8, seed=42 + request.case.seed % seeds)
            request = replace(request, model=open_model("tiny", settings.cache), settings=settings, case=case)
        sample(worker, request, record)

    def decode_changed(worker, request, record):
        video = decode(worker, request, record)
        if not request.label.startswith("student"):
            return video
        videos.append(video.frames)
        return replace(video, frames=change(video.frames, videos[0]))

    monkeypatch.setattr(VideoWorker, "_sample", sample_teacher)
    monkeypatch.setattr(VideoWorker, "_decode", decode_changed)
    settings = {"model_path": run, "output_dir": tmp_path / "out", "picture_model": picture_model(tmp_path / "dino")}
    with suppress(WorkError):
        judge_student(QUICK | settings | {"num_videos": 3, "num_inference_steps": 8})
    criteria = json.loads((tmp_path / "out/judgement.json").read_text())["criteria"]
    failures = {each["name"] for each in criteria if not each["passed"]}
    assert failures >= failed
    assert bool(failures) == bool(failed)
    assert failures.isdisjoint({"diversity", "content_diversity"} - failed)


def test_invalid_judge_requests_are_refused(run, tmp_path):
    with pytest.raises(RequestError, match="no few-step student"):
        judge_student({"model_path": "tiny", "output_dir": tmp_path})
    with pytest.raises(RequestError, match="Raise --max-detail"):
        judge_student({"model_path": run, "output_dir": tmp_path, "min_detail": 2})
    with pytest.raises(RequestError, match="holds files that `fvflow judge` did not write"):
        judge_student({"model_path": run, "output_dir": run})
    export = shutil.copytree(run / "export", tmp_path / "export")
    metadata = json.loads((export / "fvflow.json").read_text())
    (export / "fvflow.json").write_text(json.dumps(metadata | {"data_key": "of a dataset that is not here"}))
    with pytest.raises(RequestError, match="Give --prompt or --prompt-file"):
        judge_student({"model_path": export, "output_dir": tmp_path / "out"})


def flipped_sign(patch):
    gradients = Distiller.gradients
    patch.setattr(Distiller, "gradients", lambda *given: [-each for each in gradients(*given)])


def frozen_critic(patch):
    settings = Distiller.optimiser_settings

    def with_zero_critic_learning_rate(self, network):
        return settings(self, network).model_copy(update={"learning_rate": 0} if network == CRITIC else {})

    patch.setattr(Distiller, "optimiser_settings", with_zero_critic_learning_rate)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("plant", [flipped_sign, frozen_critic])
def test_injected_distillation_bug_fails_the_gate(folder, monkeypatch, plant):
    """The test of the distillation guide checks that the same config passes without an injected bug."""
    plant(monkeypatch)
    judged, _ = distilled("tiny-dmd", folder, wandb_run_name=plant.__name__)
    assert not judged["passed"]
    assert judged["scores"]["student"]["energy_distance"] > judged["scores"]["guided"]["energy_distance"]
