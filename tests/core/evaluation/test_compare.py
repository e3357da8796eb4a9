"""Tests of `compare_snapshots`: choosing the best step, detecting memorised clips and reusing videos."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch
import torch.nn.functional as F
from diffusers import WanPipeline
from PIL import Image

from fastvideo_core import compare_snapshots, export_run, generate_from_prompts, open_dataset, train_model
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.comparison_worker import ComparisonWorker
from fastvideo_core.media.encoding import decode_mp4, encode_mp4
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ModelFreeReportSettings
from tests.support import reference
from tests.support.datasets import build
from tests.support.loras import overfitted_run
from tests.support.media import sidecar_folder, textured
from tests.support.published import write_published
from tests.support.training import settings_for
from tests.support.vision import picture_model, text_model

QUICK = {"num_inference_steps": 2, "guidance_scale": 1}


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory):
    """Return a run that was trained until it overfits, and the comparison of its snapshots."""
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
    """Compute the held-out loss for each step and noise level with diffusers, using independent noise."""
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
            predictions = (
                pipeline.transformer(clean.lerp(noise, sigma), torch.full([len(rows)], 1000 * sigma), text)
                for sigma in sigmas
            )
            losses[step] = [float(F.mse_loss(each.sample, noise - clean)) for each in predictions]
    return losses


def test_best_step_has_the_lowest_held_out_loss_according_to_diffusers(overfitted):
    run, comparison = overfitted
    diffusers_losses = losses_by_diffusers(run, (0, 30, 60, 90, 120, 150, 420), comparison.sigmas)
    means = {step: fmean(levels) for step, levels in diffusers_losses.items()}
    assert means[comparison.best_step] <= 1.015 * min(
        means.values()
    )  # neighbours differ by as little as the noise does
    assert 1.05 * means[comparison.best_step] < min(means[0], means[420])
    assert comparison.best_step in {cell.step for cell in comparison.cells}
    for step, levels in diffusers_losses.items():
        assert comparison.held_out_loss[step] == pytest.approx(levels, rel=0.15)
    assert "lowest loss on 6 held-out samples" in comparison.basis
    assert comparison.best_snapshots == [f"{run}/export-{comparison.best_step}"]


def test_memorised_videos_appear_after_the_best_step_and_name_their_source_clip(overfitted):
    run, comparison = overfitted
    copies = [cell for cell in comparison.cells if cell.is_copy]
    assert min(cell.step for cell in copies) > comparison.best_step
    from_training_captions = [
        cell for cell in copies if comparison.prompts[cell.prompt]["origin"] == "a training caption"
    ]
    assert from_training_captions
    for cell in from_training_captions:
        assert (run.parent / "in" / cell.nearest_clip).with_suffix(".txt").read_text() == comparison.prompts[
            cell.prompt
        ]["text"]
    assert "copies of training clips" in comparison.warnings[0]


def test_export_takes_another_step_if_the_one_of_the_lowest_loss_is_frozen(overfitted, tmp_path):
    run, comparison = overfitted
    store = shutil.copytree(run / "comparison/cells", tmp_path / "store", ignore=shutil.ignore_patterns("features"))
    for cell in comparison.cells:
        if cell.step == comparison.best_step:
            frames, fps = decode_mp4(Path(cell.video).read_bytes())
            (store / Path(cell.video).name).write_bytes(encode_mp4(frames[[0] * len(frames)], fps))
    places = {"run": run, "output_dir": tmp_path / "out", "video_store": store}
    again = compare_snapshots(places | {"num_inference_steps": 6, "guidance_scale": 1})
    assert again.ruled_out[again.leaders["loss"]] == "frozen videos"
    assert again.best_step != comparison.best_step
    assert export_run({"run": run, "output_dir": tmp_path / "shared"}).step == str(again.best_step)


def test_a_tiny_model_is_compared_without_asking_the_hub(overfitted):
    _, comparison = overfitted
    assert "without downloads" in comparison.not_measured["likeness"]


@pytest.fixture(scope="module")
def stills(tmp_path_factory):
    """Return a LoRA of still pictures, on a model that is not called tiny, and random models that measure it."""
    root = tmp_path_factory.mktemp("stills")
    (root / "in").mkdir()
    for number in range(2):
        Image.fromarray(textured(number)[0]).save(root / f"in/{number}.png")
        (root / f"in/{number}.txt").write_text(f"picture {number}")
    run = short_run(root, root / "in", shutil.copytree(reference.T2V, root / "model"), lora_rank=2, snapshot_steps=1)
    return run, {"picture_model": picture_model(root / "dino"), "text_model": text_model(root / "siglip")}


def test_a_lora_of_stills_gets_a_best_step_from_its_pictures(stills):
    run, models = stills
    comparison = compare_snapshots({"run": run} | QUICK | models)
    assert comparison.measures[comparison.best_step].keys() == {"likeness", "text_alignment", "copying", "shortfall"}
    assert list(comparison.not_measured) == ["motion"]


def test_a_repeated_comparison_starts_no_worker(stills, monkeypatch):
    run, models = stills
    first = compare_snapshots({"run": run} | QUICK | models)
    monkeypatch.setattr(ComparisonWorker, "__init__", None)
    assert compare_snapshots({"run": run} | QUICK | models).measures == first.measures


def test_without_a_network_a_comparison_says_what_it_could_not_measure(stills):
    comparison = compare_snapshots({"run": stills[0], "num_frames": 5} | QUICK)
    assert comparison.measures[comparison.best_step].keys() == {"motion", "copying"}
    assert list(comparison.not_measured) == ["likeness", "text_alignment"]
    for text in (Path(comparison.report).read_text(), str(list(comparison.describe()))):
        assert "Not measured: likeness. Cannot get the model facebook/dinov2-base" in text


def test_comparison_video_equals_generate_output_despite_earlier_loras(overfitted, tmp_path):
    run, comparison = overfitted
    for cell in [each for each in comparison.cells if each.prompt == 1][::3]:
        model = {"model_path": f"{run}/export-{cell.step}"} if cell.step else {"model_path": "tiny"}
        size = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 6, "guidance_scale": 1}
        settings = model | size | {"prompt": comparison.prompts[1]["text"], "seed": 43, "output_dir": tmp_path}
        assert Path(generate_from_prompts(settings).videos[0].video).read_bytes() == Path(cell.video).read_bytes()


def test_repeated_comparison_generates_only_the_missing_videos(tmp_path, clips, output):
    settings = {
        "run": short_run(tmp_path, clips, lora_rank=2, snapshot_steps=1),
        "output_dir": output,
        "prompt": "<b>a",
    } | QUICK
    first = compare_snapshots(settings)
    assert [cell.step for cell in first.cells] == [0, 1, 2]
    assert first.generated == 3
    assert first.best_step == 2
    assert "--held-out-samples" in first.basis

    # One more training step and a second strength add videos.
    short_run(tmp_path, clips, lora_rank=2, snapshot_steps=1, max_train_steps=3)
    second = compare_snapshots(settings | {"strengths": "0.5,1"})
    assert len(second.cells) == 8
    assert second.generated == 4
    assert second.reused == 3

    # A subset of the existing videos needs no generation.
    assert compare_snapshots(settings | {"strengths": "0.5,1", "steps": 3}).generated == 0


def test_run_report_includes_the_comparison_with_prompts_html_escaped(tmp_path, clips):
    run = short_run(tmp_path, clips, lora_rank=2)
    shutil.rmtree(tmp_path / "data")
    compare_snapshots({"run": run, "prompt": "<script>a", "height": 32, "width": 32, "num_frames": 1} | QUICK)
    assert write_report(str(run), ModelFreeReportSettings()).sections == ["training", "comparison"]
    assert (run / "report.html").read_text().count("<script>") == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["i2v", "pair", "full"])
def test_comparison_supports_i2v_two_expert_and_full_fine_tuning_runs(tmp_path, clips, kind):
    options = {"lora_rank": 2, "snapshot_steps": 1}
    if kind == "i2v":
        options |= {"model": "tiny-i2v", "task": "i2v"}
    elif kind == "pair":
        options["model"] = write_published(tmp_path / "model", "2.2-t2v")
    else:
        options = {"weight_only_checkpointing_steps": 1}
    run = short_run(tmp_path, clips, held_out_samples=1, learning_rate=0.01, **options)
    comparison = compare_snapshots({"run": run, "num_inference_steps": 4})
    assert len({Path(cell.video).read_bytes() for cell in comparison.cells}) == (12 if kind == "pair" else 9)
    assert all(len(set(level)) == 3 for level in zip(*comparison.held_out_loss.values(), strict=True))
    assert len(comparison.best_snapshots) == 1 + (kind == "pair")


def test_invalid_comparison_requests_are_refused(tmp_path, clips):
    run = short_run(tmp_path, clips)
    for options, message in [
        ({"run": clips}, "is no training run"),
        ({"run": run, "strengths": 0.5}, "Only a LoRA has a strength"),
        ({"run": run, "steps": 1}, "Choose from 2"),
        ({"run": run, "output_dir": clips}, "holds files that `fvflow compare` did not write"),
    ]:
        with pytest.raises(RequestError, match=message):
            compare_snapshots(options)
