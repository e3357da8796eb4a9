"""`compare_snapshots`, on a run that was made to overfit and on runs that lack something."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch
import torch.nn.functional as F
from diffusers import WanPipeline

from fastvideo_core import compare_snapshots, generate_from_prompts, open_dataset, train_model
from fastvideo_core.errors import RequestError
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ModelFreeReportSettings
from tests.support import reference
from tests.support.datasets import build
from tests.support.loras import overfitted_run
from tests.support.media import sidecar_folder
from tests.support.published import write_published
from tests.support.training import settings_for

QUICK = {"num_inference_steps": 2, "guidance_scale": 1}


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory):
    run = overfitted_run(tmp_path_factory.mktemp("overfitted"))
    return run, compare_snapshots({"run": run, "num_inference_steps": 6, "guidance_scale": 1})


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return sidecar_folder(tmp_path_factory.mktemp("clips"), 3)


def short_run(root, clips, model="tiny", task="t2v", **options):
    build(clips, root / "data", model_path=model, preprocess_task=task, num_frames=5)
    train_model(settings_for(root / "data", root / "run", **{"model_path": model, "max_train_steps": 2} | options))
    return root / "run"


def losses_by_diffusers(run, steps, sigmas):
    """By step and noise level, with other noise than a comparison's."""
    held_out = json.loads((run / "export/fvflow.json").read_text())["held_out"]
    rows = 2 * [row for row in open_dataset(run.parent / "data") if row["id"] in held_out]
    pipeline = WanPipeline.from_pretrained(reference.T2V)
    mean, std = (torch.tensor(pipeline.vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    clean = torch.stack([(row["vae_latent"] - mean) / std for row in rows])
    text = torch.stack([F.pad(row["text_embedding"], (0, 0, 0, 512 - len(row["text_embedding"]))) for row in rows])
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    losses = {}
    for step in steps:
        pipeline.unload_lora_weights()
        if step:
            pipeline.load_lora_weights(run / f"export-{step}/pytorch_lora_weights.safetensors")
        with torch.no_grad():
            answers = (
                pipeline.transformer(clean.lerp(noise, at), torch.full([len(rows)], 1000 * at), text) for at in sigmas
            )
            losses[step] = [float(F.mse_loss(each.sample, noise - clean)) for each in answers]
    return losses


def test_the_best_step_is_where_diffusers_finds_the_lowest_held_out_loss(overfitted):
    run, found = overfitted
    theirs = losses_by_diffusers(run, (0, 30, 60, 90, 120, 150, 420), found.sigmas)
    means = {step: fmean(levels) for step, levels in theirs.items()}
    assert means[found.best_step] <= 1.015 * min(means.values())  # neighbours differ by as little as the noise does
    assert 1.05 * means[found.best_step] < min(means[0], means[420])
    assert found.best_step in {cell.step for cell in found.cells}
    for step, levels in theirs.items():
        assert found.held_out_loss[step] == pytest.approx(levels, rel=0.15)
    assert "lowest loss on 6 held-out samples" in found.basis
    assert found.best_snapshots == [f"{run}/export-{found.best_step}"]


def test_copies_are_found_late_and_name_the_clip_of_their_caption(overfitted):
    run, found = overfitted
    copies = [cell for cell in found.cells if cell.is_copy]
    assert min(cell.step for cell in copies) > found.best_step
    own = [cell for cell in copies if found.prompts[cell.prompt]["origin"] == "a training caption"]
    assert own
    for cell in own:
        assert (run.parent / "in" / cell.nearest_clip).with_suffix(".txt").read_text() == found.prompts[cell.prompt][
            "text"
        ]
    assert "copies of training clips" in found.warnings[0]


def test_a_cell_is_what_generate_gives_from_the_same_noise_after_other_loras_were_on(overfitted, tmp_path):
    run, found = overfitted
    for cell in [each for each in found.cells if each.prompt == 1][::3]:
        model = {"model_path": f"{run}/export-{cell.step}"} if cell.step else {"model_path": "tiny"}
        size = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 6, "guidance_scale": 1}
        given = model | size | {"prompt": found.prompts[1]["text"], "seed": 43, "output_dir": tmp_path}
        assert Path(generate_from_prompts(given).videos[0].video).read_bytes() == Path(cell.video).read_bytes()


def test_only_new_cells_are_generated(tmp_path, clips, output):
    given = {
        "run": short_run(tmp_path, clips, lora_rank=2, snapshot_steps=1),
        "output_dir": output,
        "prompt": "<b>a",
    } | QUICK
    first = compare_snapshots(given)
    assert [cell.step for cell in first.cells] == [0, 1, 2]
    assert first.generated == 3
    assert first.best_step == 2
    assert "--held-out-samples" in first.basis
    short_run(tmp_path, clips, lora_rank=2, snapshot_steps=1, max_train_steps=3)
    second = compare_snapshots(given | {"strengths": "0.5,1"})
    assert len(second.cells) == 8
    assert second.generated == 4
    assert second.reused == 3
    assert compare_snapshots(given | {"strengths": "0.5,1", "steps": 3}).generated == 0


def test_a_runs_report_has_its_comparison_and_a_prompt_stays_text(tmp_path, clips):
    run = short_run(tmp_path, clips, lora_rank=2)
    shutil.rmtree(tmp_path / "data")
    compare_snapshots({"run": run, "prompt": "<script>a", "height": 32, "width": 32, "num_frames": 1} | QUICK)
    assert write_report(str(run), ModelFreeReportSettings()).sections == ["training", "comparison"]
    assert (run / "report.html").read_text().count("<script>") == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["i2v", "pair", "full"])
def test_other_kinds_of_run(tmp_path, clips, kind):
    options = {"lora_rank": 2, "snapshot_steps": 1}
    if kind == "i2v":
        options |= {"model": "tiny-i2v", "task": "i2v"}
    elif kind == "pair":
        options["model"] = write_published(tmp_path / "model", "2.2-t2v")
    else:
        options = {"weight_only_checkpointing_steps": 1}
    run = short_run(tmp_path, clips, held_out_samples=1, learning_rate=0.01, **options)
    found = compare_snapshots({"run": run, "num_inference_steps": 4})
    assert len({Path(cell.video).read_bytes() for cell in found.cells}) == 9
    assert all(len(set(level)) == 3 for level in zip(*found.held_out_loss.values(), strict=True))
    assert len(found.best_snapshots) == 1 + (kind == "pair")


def test_refusals(tmp_path, clips):
    run = short_run(tmp_path, clips)
    for options, message in [
        ({"run": clips}, "is no training run"),
        ({"run": run, "strengths": 0.5}, "Only a LoRA has a strength"),
        ({"run": run, "steps": 1}, "Choose from 2"),
        ({"run": run, "output_dir": clips}, "holds files that `fvflow compare` did not write"),
    ]:
        with pytest.raises(RequestError, match=message):
            compare_snapshots(options)
