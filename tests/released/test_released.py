"""Tests that files of each released format still open, update and resume, and that newer formats are refused."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from fastvideo_core import PackedDataset, open_dataset
from fastvideo_core.dataset.status import dataset_status
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.nightly import inspector
from fastvideo_core.evaluation.nightly.cases import NightlyCase
from fastvideo_core.evaluation.nightly.evidence import Tolerances
from fastvideo_core.evaluation.nightly.folder import NightlyFolder, new_run
from fastvideo_core.files.cache import Cache
from fastvideo_core.format_version import FORMAT_VERSION
from fastvideo_core.models.families import open_model
from fastvideo_core.preflight.calibration_file import Calibration
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ReportSettings
from flows.settings import RerunSettings
from tests.released.recipes import CLIPS, PACKING, ROLLOUTS, TRAINING, packed_samples
from tests.support import reference
from tests.support.datasets import NOTHING, assert_same_rows, build
from tests.support.media import write_sample
from tests.support.training import column, metrics, slow, trained


@pytest.fixture(params=[*range(1, FORMAT_VERSION), slow(FORMAT_VERSION)], ids="format-{}".format, autouse=True)
def stored(request, tmp_path, monkeypatch):
    """Run each test inside a copy of the stored files of one released format."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(f"format-{request.param}"), tmp_path / "stored"))


def absolute(name):
    return str(Path(name).resolve())


def test_released_dataset_opens_with_rows_that_match_diffusers():
    rows = open_dataset("clips")
    assert sorted(row["file_name"] for row in rows) == ["0.mp4", "1.mp4", "2.mp4"]
    for row in rows:
        video = reference.frames(Path("input", row["file_name"]), 9)
        reference.assert_close(row["vae_latent"], reference.posterior(video).mean[0])
        reference.assert_close(row["text_embedding"], reference.text(row["caption"]))
    assert open_dataset("clips/validation_parquet_dataset")[1]["caption"] == "a clip"
    assert [verify_dataset(absolute(name)).problems for name in ("clips", "rollouts")] == [[], []]
    assert dataset_status(absolute("clips")).rejections == {"empty": 1}
    assert RerunSettings(output_dir="rollouts").merge_with_stored().num_inference_steps == 4


@pytest.mark.parametrize(
    ("name", "options", "cost"),
    [("clips", CLIPS, {"vae": 1, "text": 2}), ("rollouts", ROLLOUTS, {"vae": 1, "text": 2, "clip": 1, "rollout": 2})],
)
def test_update_of_a_released_dataset_encodes_only_what_changed(name, options, cost):
    assert build("input", name, **options)["encoded"] == NOTHING

    # Edit one caption and add one clip.
    Path("input/1.txt").write_text("another caption")
    write_sample(Path("input"), "new.mp4", "a new clip")
    summary = build("input", name, **options)
    assert summary["reused"] == 2
    assert summary["written"] == 2
    assert summary["encoded"] == NOTHING | cost
    build("input", "fresh", **options)
    assert_same_rows(absolute(name), absolute("fresh"))


def test_released_checkpoint_resumes_like_an_uninterrupted_run():
    resumed = trained("clips", "run", **TRAINING, max_train_steps=4)
    assert json.loads(Path("run/summary.json").read_text())["resumed_from"] == 2
    for name in ("train_loss", "grad_norm"):
        assert column(resumed, name) == pytest.approx(column(metrics(absolute("longer-run")), name), rel=1e-3)


def test_released_nightly_baseline_is_still_compared_against_and_reported(monkeypatch):
    folder = NightlyFolder(absolute("nightly"))
    run = new_run()
    (accepted,) = folder.history(9)
    monkeypatch.setattr(inspector, "current_environment", lambda _: accepted.evidence.environment)
    build("input", f"nightly/runs/{run}/rollout/dataset", **ROLLOUTS)
    result = inspector.Inspector(absolute("nightly"), Tolerances(), False).judge(run, [NightlyCase("rollout", {})])
    assert result.status == "passed"
    assert result.baseline == accepted.run
    assert "trajectory_latents" in {check.subject for check in result.checks}
    assert write_report(absolute("nightly"), ReportSettings()).sections == ["nightly"]


def restored_packs():
    packs = iter(PackedDataset(PACKING, {"mine": packed_samples()}))
    packs.load_state_dict(json.loads(Path("packs.json").read_text())["state"])
    return packs


def test_packed_dataset_resumes_from_its_released_state():
    packs = restored_packs()
    following = json.loads(Path("packs.json").read_text())["following"]
    assert [list(next(packs).sample_ids) for _ in following] == following


NEWER_FORMAT_RECORD = {"format_version": FORMAT_VERSION + 1, "whatever": "it holds"}
REFUSAL = f"format version {FORMAT_VERSION + 1}, .* Upgrade fastvideo-flows"


def resume():
    trained("clips", "run", **TRAINING, max_train_steps=4)


@pytest.mark.parametrize(
    ("file", "content", "use"),
    [
        ("clips/_fvflow/manifests/00000099.json", NEWER_FORMAT_RECORD, lambda: open_dataset("clips")),
        (
            "clips/_fvflow/manifests/00000099.json",
            NEWER_FORMAT_RECORD,
            lambda: build("input", "clips", **CLIPS, force=True),
        ),
        ("run/checkpoints/checkpoint-2/checkpoint.json", NEWER_FORMAT_RECORD, resume),
        ("nightly/fvflow-nightly.json", NEWER_FORMAT_RECORD, lambda: NightlyFolder(absolute("nightly"))),
        ("calibration.json", NEWER_FORMAT_RECORD, lambda: Calibration.read(absolute("calibration.json"))),
        ("packs.json", {"state": NEWER_FORMAT_RECORD}, restored_packs),
    ],
    ids=["reading", "updating", "checkpoint", "nightly", "calibration", "packs"],
)
def test_newer_format_is_refused_without_changing_any_file(file, content, use):
    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and "leases" not in path.parts}

    Path(file).write_text(json.dumps(content))
    before = contents()
    with pytest.raises(RequestError, match=REFUSAL):
        use()
    assert contents() == before


def test_parquet_file_or_export_of_a_newer_format_is_refused():
    table = pq.read_table(next(Path("clips/combined_parquet_dataset").iterdir()))
    pq.write_table(table.replace_schema_metadata({"fvflow": json.dumps(NEWER_FORMAT_RECORD)}), "alone.parquet")
    with pytest.raises(RequestError, match=REFUSAL):
        open_dataset("alone.parquet")
    resume()
    Path("run/export/fvflow.json").write_text(json.dumps(NEWER_FORMAT_RECORD))
    with pytest.raises(RequestError, match=REFUSAL):
        open_model(absolute("run/export"), Cache())
