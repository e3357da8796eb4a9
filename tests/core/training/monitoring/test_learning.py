"""Tests of validation during training, and that training improves the model."""

import json
import shutil

import pytest
import torch

from fastvideo_core.api import generate_videos
from fastvideo_core.errors import WorkError
from fastvideo_core.models.families.wan import Wan
from fastvideo_core.models.tiny.demo import DEMO_SCENES
from tests.support import reference
from tests.support.datasets import build
from tests.support.media import write_video
from tests.support.training import assert_identical, trained


def validation_summary(model, output, **options):
    """Return the summary of `fvflow validate`, even if its gate fails."""
    try:
        return generate_videos({"model_path": model, "output_dir": output} | options).model_dump()
    except WorkError as error:  # the gate
        return error.summary


def scores_at_step(run, step):
    return json.loads((run / f"validation/step_{step}.json").read_text())


def frame_ssims(videos):
    return [value for video in videos for value in video["ssim_by_frame"]]


@pytest.mark.parametrize(
    "kind", ["i2v", *(pytest.param(each, marks=pytest.mark.slow) for each in ("t2v", "low expert"))]
)
def test_validation_during_training_matches_the_export_and_does_not_affect_training(data, two_experts, tmp_path, kind):
    options = {
        "t2v": {},
        "i2v": {"model_path": "tiny-i2v"},
        "low expert": {"model_path": two_experts, "expert": "low"},
    }[kind]
    dataset = data / ("i2v" if kind == "i2v" else "t2v")
    options = options | {"ema_decay": 0.5}
    trained(dataset, tmp_path / "plain", **options)
    state = torch.get_rng_state()
    trained(
        dataset,
        tmp_path / "run",
        validation_steps=2,
        validation_sampling_steps="1,4",
        validation_guidance_scale=2,
        **options,
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert_identical(tmp_path / "plain", tmp_path / "run")
    assert {path.name for path in (tmp_path / "run/validation").glob("*_video_?.mp4")} == {
        f"validation_step_{step}_inference_steps_{steps}_video_{video}.mp4"
        for step in (0, 2, 3)
        for steps in (1, 4)
        for video in range(3)
    }
    expected = validation_summary(tmp_path / "run/export", tmp_path / "videos", num_inference_steps=4, guidance_scale=2)
    ours = [video for video in scores_at_step(tmp_path / "run", 3)["videos"] if video["inference_steps"] == 4]
    assert frame_ssims(ours) == pytest.approx(frame_ssims(expected["videos"]), abs=2e-3)


def test_preprocessed_validation_prompts_need_no_encoders(data, tmp_path, monkeypatch):
    parquet = shutil.copytree(data / "i2v/validation_parquet_dataset", tmp_path / "prompts")
    for encoder in ("text_encoder", "image_encoder"):
        monkeypatch.setattr(Wan, encoder, None)
    trained(
        data / "i2v",
        tmp_path / "run",
        model_path="tiny-i2v",
        validation_preprocessed_path=parquet,
        validation_sampling_steps="2",
        max_train_steps=1,
    )
    result = scores_at_step(tmp_path / "run", 1)
    assert result["ssim_mean"] is None
    assert [reference.frames(video["video"], 99).shape for video in result["videos"]] == [(9, 3, 32, 32)] * 3


@pytest.mark.slow
def test_raw_validation_file_is_encoded_and_decodes_with_or_without_tiling(data, tmp_path):
    (tmp_path / "prompts.json").write_text('[{"caption": "a red disc"}]')
    size = {"num_height": 272, "num_width": 32, "num_frames": 1, "validation_sampling_steps": "1", "max_train_steps": 1}
    for tiled in (False, True):
        trained(
            data / "one",
            tmp_path / f"{tiled}",
            validation_dataset_file=tmp_path / "prompts.json",
            vae_tiling=tiled,
            **size,
        )
    whole, tiled = (
        reference.frames(scores_at_step(tmp_path / name, 0)["videos"][0]["video"], 9) for name in ("False", "True")
    )
    assert tiled.shape == (1, 3, 272, 32)
    assert 0 < (whole.float() - tiled).abs().mean() < 8


@pytest.mark.slow
@pytest.mark.parametrize(("task", "model"), [("t2v", "tiny"), ("i2v", "tiny-i2v")])
def test_overfitting_one_clip_passes_the_gate_that_the_untrained_model_fails(tmp_path, task, model):
    scene = DEMO_SCENES[0]
    write_video(tmp_path / "in/a.mp4", scene.render(9, 64)).with_suffix(".txt").write_text(scene.caption)
    build(tmp_path / "in", tmp_path / "data", preprocess_task=task, model_path=model, max_height=64, max_width=64)
    schedule = {"max_train_steps": 300, "learning_rate": 6e-3, "lr_scheduler": "linear", "lr_warmup_steps": 10}
    trained(tmp_path / "data", tmp_path / "run", model_path=model, flow_shift=8, cfg=0, train_batch_size=2, **schedule)
    gate = {"data_path": tmp_path / "data", "num_inference_steps": 10, "guidance_scale": 1, "min_ssim": 0.6}
    before, after = (validation_summary(each, tmp_path / "videos", **gate) for each in (model, tmp_path / "run/export"))
    assert before["passed"] is False
    assert after["passed"] is True
    assert len(after["videos"][0]["ssim_by_frame"]) == (8 if task == "i2v" else 9)


@pytest.mark.slow
def test_ode_init_brings_four_step_samples_closer_to_the_teacher(data, tmp_path):
    schedule = {"max_train_steps": 150, "learning_rate": 3e-3, "lr_scheduler": "linear", "train_batch_size": 2}
    trained(data / "ode", tmp_path / "run", objective="ode_init", validation_steps=1000, **schedule)
    before, after = (scores_at_step(tmp_path / "run", step)["videos"] for step in (0, 150))
    assert [each["inference_steps"] for each in after] == [4, 4]
    for first, last in zip(before, after, strict=True):
        assert last["latent_error"] < 0.85 * first["latent_error"]
        assert last["ssim_mean"] > first["ssim_mean"] + 0.1
    exported = validation_summary(tmp_path / "run/export", tmp_path / "videos")["videos"]
    assert frame_ssims(exported) == pytest.approx(frame_ssims(after), abs=2e-3)


@pytest.mark.slow
def test_i2v_student_learns_from_clip_trajectories(data, tmp_path):
    build(
        data / "one-in",
        tmp_path / "data",
        preprocess_task="ode_trajectory",
        model_path="tiny-i2v",
        num_inference_steps=4,
    )
    options = {"objective": "ode_init", "block_frames": 1, "max_train_steps": 40, "log_validation": True}
    trained(tmp_path / "data", tmp_path / "run", model_path="tiny-i2v", **options)
    before, after = (scores_at_step(tmp_path / "run", step)["videos"][0]["latent_error"] for step in (0, 40))
    assert after < 0.8 * before
