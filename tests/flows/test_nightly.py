"""Runs the nightly regression check on real Prefect, Ray and torchrun, and injects faults that it must catch."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from fastvideo_core.evaluation.nightly.folder import NightlyFolder, new_run
from fastvideo_core.evaluation.nightly.inspector import Inspector
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.models.encoders import normalize
from fastvideo_core.models.families.wan import vae
from fastvideo_core.preprocess.parts.builtin import LATENT
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ReportSettings
from fastvideo_core.sampling.schedule import Schedule
from flows.settings import NightlySettings
from flows.work.nightly import NightlyConfig
from tests.support import reference
from tests.support.datasets import SMALL, build
from tests.support.deployments import Server, fvflow_serve
from tests.support.ltx2 import write_ltx2
from tests.support.manual import shell_blocks
from tests.support.media import sidecar_folder
from tests.support.processes import EMBEDDED, REPORT_IMPORTS, as_flags, fvflow
from tests.support.published import write_published
from tests.support.s3 import wait_until
from tests.support.webhooks import create_webhook_block, webhook_receiver

PROJECT = Path(__file__).parents[2]

pytestmark = pytest.mark.timeout(1800)


def test_nightly_in_s3_passes_against_its_accepted_baseline(tmp_path, bucket, services):
    (tmp_path / "prompts.txt").write_text("a red disc")
    case = SMALL | {"input": str(tmp_path / "prompts.txt"), "num_inference_steps": 4, "guidance_scale": 1}
    (tmp_path / "c.json").write_text(json.dumps({"rollout": case}))
    nightly = ["nightly", "--output-dir", bucket, "--config", tmp_path / "c.json", "--keep-runs", 1, "--json"]
    first = fvflow(*nightly, "--accept", env=services).json
    result = fvflow(*nightly, env=services, program=(sys.executable, "-c", REPORT_IMPORTS))
    second = result.json
    assert result.stderr.endswith("imported: prefect ray\n")
    assert first["status"] == "no_baseline"
    assert second["status"] == "passed"
    assert second["baseline"] == first["run"]
    assert Storage(bucket).children("runs") == [second["run"]]
    assert second["report"] == f"{bucket}/report.html"


def commands_from_guide(folder):
    """Return the arguments of each command in the nightly guide, with `folder` as the output."""
    (block,) = shell_blocks("docs/guides/nightly.md", {"~/fvflow-nightly": folder})
    return [[*shlex.split(line, comments=True)[1:], "--json"] for line in block.splitlines()]


@pytest.fixture(scope="module")
def nightly_with_baseline(tmp_path_factory, services):
    """A nightly folder in which the default nightly has run once and was accepted as the baseline."""
    folder = tmp_path_factory.mktemp("nightly")
    summary = fvflow(*commands_from_guide(folder)[0], env=services).json
    assert summary["status"] == "no_baseline"
    assert summary["accepted"] is True
    return NightlyFolder(str(folder))


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_nightly_passes_when_run_by_hand_and_when_run_by_its_schedule(nightly_with_baseline, services, head, tmp_path):
    root = nightly_with_baseline.storage.root

    # Run from the command line.
    summary = fvflow(*commands_from_guide(root)[1], env=services).json
    assert summary["status"] == "passed"
    assert summary["differences"] == {}
    compared = {(check["case"], check["subject"]) for check in summary["checks"]}
    for case in ("t2v", "i2v"):
        assert {(case, each) for each in ("vae_latent", "loss", "overfit", "video 1", "throughput")} <= compared
    assert {(case, each) for case in ("dmd", "self_forcing") for each in ("gate", "energy_distance")} <= compared
    assert {("rollout", "trajectory_latents"), ("i2v", "clip_feature"), ("i2v", "first_frame_latent")} <= compared

    # Run from a schedule.
    with fvflow_serve(tmp_path, {"RAY_ADDRESS": head.address}) as server:
        nightly = server.deployments()["nightly"]["id"]
        schedule = {"schedule": {"cron": "* * * * *"}, "parameters": {"settings": {"output_dir": root}}}
        (created,) = server.request(f"/deployments/{nightly}/schedules", [schedule])
        query = {"deployments": {"id": {"any_": [nightly]}}, "flow_runs": {"state": {"type": {"any_": ["RUNNING"]}}}}
        (run,) = wait_until(lambda: server.request("/flow_runs/filter", query), interval=0.5)
        server.request(f"/deployments/{nightly}/schedules/{created['id']}", method="DELETE")
        assert run["auto_scheduled"] is True
        assert server.ended(run["id"], seconds=1500)["type"] == "COMPLETED"
        assert {row["outcome"] for row in server.table(run["id"], "checks")} <= {"passed", "warning"}
        (validation,) = server.request("/flow_runs/filter", {"flow_runs": {"name": {"any_": ["i2v validate"]}}})
        assert len(server.table(validation["id"], "ssim")) == 2
        assert server.artifacts(validation["id"])["videos"]["data"].count("data:image/webp") == 2
    assert [result.status for result in nightly_with_baseline.history(9)] == ["no_baseline", "passed", "passed"]
    assert nightly_with_baseline.storage.read("report.html").count(b"<video") == 4


@pytest.mark.slow
def test_report_of_a_nightly_case_has_dataset_training_and_validation_sections(nightly_with_baseline):
    folder = Path(nightly_with_baseline.storage.root, "runs", nightly_with_baseline.runs()[0], "i2v")
    assert write_report(str(folder), ReportSettings()).sections == ["dataset", "training", "validation"]
    assert (folder / "report.html").read_text().count("<video") == 4


def rebuild(settings):
    """Delete a dataset and build it again in this process, so that monkeypatches apply."""
    shutil.rmtree(settings.output_dir)
    options = DatasetSettings.extract_from(settings).model_dump()
    build(options.pop("input"), options.pop("output_dir"), **options)


def no_fault(config, monkeypatch, services):
    """The control case: rebuild the datasets unchanged."""
    rebuild(config.t2v.preprocess)
    rebuild(config.rollout)


def pixels_from_0_to_1(config, monkeypatch, services):
    monkeypatch.setattr(vae, "to_signed", lambda frames: frames / 255)
    rebuild(config.t2v.preprocess)


def latents_normalised_twice(config, monkeypatch, services):
    """Store normalised latents labelled as raw, so that training normalises them again."""
    compute = LATENT.compute

    def normalised(batch, models):
        return [normalize(each, batch[0].recipe.geometry) for each in compute(batch, models)]

    monkeypatch.setattr(LATENT, "compute", normalised)
    rebuild(config.t2v.preprocess)


def labels_off_by_one_step(config, monkeypatch, services):
    late = property(lambda self: [1000 * self.sigmas[min(state + 1, len(self.sigmas) - 1)] for state in self.kept])
    monkeypatch.setattr(Schedule, "timesteps", late)
    rebuild(config.rollout)


def learning_rate_of_zero(config, monkeypatch, services):
    shutil.rmtree(config.t2v.train.output_dir)
    flags = as_flags(config.t2v.train.model_dump(exclude_defaults=True) | {"learning_rate": 0})
    fvflow("train", *flags, env=services)


def frozen_output(config, monkeypatch, services):
    """Replace a validation video with copies of its first frame."""
    path = Path(config.i2v.validation.output_dir, "video_1.mp4")
    first = reference.frames(path, 9)[[0] * 9].permute(0, 2, 3, 1).contiguous()
    path.write_bytes(encode_mp4(first.numpy(), 16))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "caught_by"),
    [
        (no_fault, None),
        (pixels_from_0_to_1, ("t2v", "vae_latent")),
        (latents_normalised_twice, ("t2v", "vae_latent")),
        (labels_off_by_one_step, ("rollout", "trajectory_timesteps")),
        (learning_rate_of_zero, ("t2v", "loss")),
        (frozen_output, ("i2v", "video 1 motion")),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_nightly_catches_a_fault_injected_into_one_stage(
    nightly_with_baseline, services, tmp_path, monkeypatch, plant, caught_by
):
    """The stage's output is rebuilt with the fault, in a copy of the baseline's run."""
    root = shutil.copytree(nightly_with_baseline.storage.root, tmp_path / "nightly")
    work = (root / "runs" / nightly_with_baseline.runs()[0]).rename(root / "runs" / new_run())
    config = NightlyConfig.of(NightlySettings(output_dir=root), str(work))
    with monkeypatch.context() as patches:
        plant(config, patches, services)
    result = Inspector(str(root), config.tolerances, False).judge(work.name, list(map(config.case, config.names)))
    regressed = {(check.case, check.subject) for check in result.with_outcome("regressed")}
    if caught_by:
        assert result.status == "regressed"
        assert caught_by in regressed
        assert {case for case, _ in regressed} == {caught_by[0]}
    else:
        assert result.status == "passed"
        assert regressed == set()


@pytest.fixture
def webhook(prefect_url):
    """Create the Prefect block custom-webhook/alerts, and yield the list of messages that it delivers."""
    with webhook_receiver() as receiver:
        create_webhook_block(Server(prefect_url), "alerts", receiver.port)
        yield receiver.messages


@pytest.mark.slow
def test_bug_in_the_source_fails_the_nightly_and_sends_a_notification(tmp_path, services, webhook):
    case = {"model_path": "tiny", "input": str(sidecar_folder(tmp_path / "in", 1)), "num_inference_steps": 4}
    (tmp_path / "c.yaml").write_text(
        json.dumps({"rollout": case | {"max_height": 32, "max_width": 32, "num_frames": 9}})
    )
    nightly = ["nightly", "--output-dir", tmp_path / "nightly", "--config", tmp_path / "c.yaml", "--json", "--notify"]

    # An unknown notification block is refused.
    assert "has no block custom-webhook/typo" in fvflow(*nightly, "custom-webhook/typo", env=services, status=2).stderr

    # Accepting a baseline sends no notification.
    nightly.append("custom-webhook/alerts")
    assert fvflow(*nightly, "--accept", env=services).json["accepted"] is True
    assert webhook == []

    # Break the pixel scaling in a copy of the source: the nightly regresses and notifies.
    for package in ("fastvideo_core", "flows", "tasks"):
        shutil.copytree(PROJECT / package, tmp_path / "copy" / package)
    pixels = tmp_path / "copy/fastvideo_core/media/pixels.py"
    pixels.write_text(pixels.read_text().replace(".div_(127.5).sub_(1)", ".div_(255)"))
    env = EMBEDDED | {"PREFECT_API_URL": services["PREFECT_API_URL"], "PYTHONPATH": str(tmp_path / "copy")}
    summary = fvflow(*nightly, env=env, status=1).json
    assert summary["status"] == "regressed"
    assert list(summary["differences"]) == ["fastvideo-flows"]
    (message,) = webhook
    assert summary["error"] in message["text"]
    assert "rollout vae_latent" in summary["error"]

    # A nightly that cannot run also notifies.
    shutil.rmtree(tmp_path / "in")
    assert fvflow(*nightly, env=services, status=2).json["status"] == "regressed"
    assert "does not exist" in webhook[1]["text"]


@pytest.mark.slow
def test_ltx2_and_flf2v_models_pass_the_nightly_cases_they_support(tmp_path, services):
    clips = sidecar_folder(tmp_path / "in", 1, height=64, width=64)
    case = {"preprocess": {"input": str(clips), "max_height": 64, "max_width": 64, "num_frames": 9}}
    case |= {"train": {"max_train_steps": 5, "wandb_mode": "disabled"}, "validation": {"num_inference_steps": 2}}
    both_ends = {"preprocess": case["preprocess"] | {"preprocess_task": "flf2v"}}
    config = {
        "t2v": case | {"model_path": str(write_ltx2(tmp_path / "ltx2"))},
        "i2v": case | both_ends | {"model_path": str(write_published(tmp_path / "flf2v", "2.1-flf2v"))},
    }
    (tmp_path / "c.json").write_text(json.dumps(config))
    nightly = ["nightly", "--output-dir", tmp_path / "out", "--config", tmp_path / "c.json", "--json"]
    fvflow(*nightly, "--accept", env=services)
    summary = fvflow(*nightly, env=services).json
    assert summary["status"] == "passed"
    compared = {(check["case"], check["subject"]) for check in summary["checks"]}
    assert {(name, each) for name in config for each in ("vae_latent", "loss", "video 0")} <= compared

    # LTX-2 has no rollouts, so a rollout case is refused.
    config["rollout"] = case["preprocess"] | {"model_path": config["t2v"]["model_path"]}
    (tmp_path / "c.json").write_text(json.dumps(config))
    refused = fvflow(*nightly, env=services, status=2).json
    assert "LTX-2" in refused["error"]
    assert len(list(tmp_path.glob("out/runs/*/t2v"))) == 2  # no case was begun
