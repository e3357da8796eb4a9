"""Tests that stored masks, repeats, sound, controls, pairs of experts and edits of the contact sheet are still read."""

import json
import shutil
from pathlib import Path

import pytest

from fastvideo_core import curate_clips, open_dataset
from fastvideo_core.files.cache import Cache
from fastvideo_core.format_version import FORMAT_VERSION
from fastvideo_core.models.exports import ExportMetadata
from fastvideo_core.training.run import train_model
from tests.released.recipes import CURATION, FOLDERS, LTX2, PAIR, TRAINING, write_experts
from tests.support.datasets import assert_same_rows, build
from tests.support.footage import rows_of
from tests.support.ltx2 import write_ltx2
from tests.support.training import column, metrics, trained


@pytest.fixture(params=range(3, FORMAT_VERSION + 1), ids="format-{}".format, autouse=True)
def stored(request, tmp_path, monkeypatch):
    """Run each test inside a copy of the stored files of one released format."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(f"format-{request.param}-jobs"), tmp_path / "stored"))


def test_released_rows_keep_their_repeats_and_their_mark_for_regularisation():
    uses = [(row.repeats, row.is_reg) for row in open_dataset("weighted").identities(Cache())]
    assert sorted(uses) == [(1, True), (3, False), (3, False)]


def test_released_mask_keeps_its_weights():
    row = next(row for row in open_dataset("weighted") if row["caption"] == "rex" and row["width"] == 32)
    assert row["loss_mask"][0, 0].tolist() == pytest.approx([1, 1, 0.25, 0.25], abs=0.03)


def test_released_rows_with_masks_and_repeats_are_not_written_again():
    assert build("folders", "weighted", **FOLDERS)["written"] == 0


def test_released_run_with_masks_and_repeats_resumes_like_an_uninterrupted_one():
    resumed = trained("weighted", Path("weighted-run").resolve(), **TRAINING, max_train_steps=4)
    assert json.loads(Path("weighted-run/summary.json").read_text())["resumed_from"] == 2
    whole = metrics(Path("longer-weighted-run").resolve())
    assert column(resumed, "train_loss") == pytest.approx(column(whole, "train_loss"), rel=1e-3)


def test_released_sound_and_control_match_a_fresh_build():
    """Reuse is not checked: the seeded weights differ in their last bits between CPUs, and so do the content keys."""
    (row,) = open_dataset("sound-and-control")
    assert row["audio_latent"].any()
    assert row["control_latent"].shape == row["vae_latent"].shape
    write_ltx2(Path("ltx2"))
    build("paired", "fresh", **LTX2)
    assert_same_rows(*(Path(name).resolve() for name in ("sound-and-control", "fresh")), tolerance=1e-3)


def test_released_in_context_lora_still_asks_for_its_control():
    metadata = ExportMetadata.model_validate_json(Path("in-context/export/fvflow.json").read_text())
    assert metadata.control.downscale == 1


def test_released_pair_of_experts_resumes():
    write_experts(Path("experts"))
    train_model(PAIR | {"max_train_steps": 2})
    summaries = [json.loads(Path("pair", expert, "summary.json").read_text()) for expert in ("high", "low")]
    assert [summary["resumed_from"] for summary in summaries] == [1, 1]


def test_released_edit_of_the_contact_sheet_is_restored():
    curate_clips({"input": CURATION["input"], "output_dir": "judged"})
    assert rows_of("judged")[2]["caption"] == "from the sheet"
