"""Compares our preprocessing with FastVideo's, given the same clips, model and flags."""

import shutil

import pytest
import torch
from transformers import CLIPVisionConfig, CLIPVisionModel

from benchmarks.fastvideo_launcher import model_for_fastvideo, run_fastvideo, write_merge
from fastvideo_core import DatasetSettings, build_dataset
from fastvideo_core.preprocess.parts.recipe import Recipe
from tests.support import reference
from tests.support.datasets import raw_rows
from tests.support.media import textured, write_video

pytestmark = pytest.mark.slow

CAPTIONS = ["a red disc moves left over blue and white dots", "a cyan disc moves up", "green waves", "a disc"]
FLAGS = {"max_height": 32, "max_width": 48, "num_frames": 9, "train_fps": 16, "dataloader_num_workers": 1}
FLAGS |= {"samples_per_file": 2, "flush_frequency": 2, "preprocess_video_batch_size": 1}
THEIR_NOISE_SEED = 1024  # whatever --seed says
# Measured: 2e-6 at most, but 0.044 for CLIP, whose values reach 3.5. FastVideo takes CLIP's picture back from floats by
# truncation, which darkens a sixth of its values by one level, and resizes it with torchvision rather than Pillow.
TOLERANCES = {"vae_latent": 2e-5, "text_embedding": 1e-5, "first_frame_latent": 2e-5, "clip_feature": 0.1}


def write_clips(folder):
    """Write four clips: an exact fit, too wide at 25 fps, too tall at 30 fps, and too small at 12 fps."""
    shapes = [(16, 9, 32, 48), (25, 20, 54, 100), (30, 24, 70, 90), (12, 10, 24, 40)]
    paths = [write_video(folder / f"{fps}.mp4", textured(fps, *size), fps) for fps, *size in shapes]
    return write_merge(dict(zip(paths, CAPTIONS, strict=True)))


def write_prompts(folder, count):
    (folder / "prompts.txt").write_text("\n".join(CAPTIONS[:count]))
    return folder / "prompts.txt"


def paired_rows(folder, task, source, model=reference.T2V, only_ours=None, **flags):
    """Run both preprocessors, and return (our row, FastVideo's row) for each caption."""
    model = model_for_fastvideo(model, folder, task)
    flags = FLAGS | {"model_path": model, "data_merge_path": source, "preprocess_task": task} | flags
    run_fastvideo(flags | {"output_dir": folder / "theirs"})
    build_dataset(DatasetSettings.parse(flags | {"output_dir": folder / "ours"} | (only_ours or {})))
    sides = [sorted(raw_rows(folder / side), key=lambda row: row["caption"]) for side in ("ours", "theirs")]
    pairs = list(zip(*sides, strict=True))
    assert pairs
    assert all(ours["caption"] == theirs["caption"] for ours, theirs in pairs)
    return pairs


def assert_same_tensors(pairs, *names):
    assert len(pairs) == len(CAPTIONS)
    for ours, theirs in pairs:
        assert {name for name, value in theirs.items() if isinstance(value, torch.Tensor)} == set(names)
        for name in names:
            torch.testing.assert_close(ours[name], theirs[name], atol=TOLERANCES[name], rtol=0)


def assert_same_text_but_padded(ours, theirs):
    padded = torch.nn.functional.pad(ours["text_embedding"], (0, 0, 0, 512 - len(ours["text_embedding"])))
    torch.testing.assert_close(padded, theirs["text_embedding"], atol=TOLERANCES["text_embedding"], rtol=0)


def test_t2v_rows_match_fastvideo_except_for_its_swapped_width_and_height(tmp_path):
    pairs = paired_rows(tmp_path, "t2v", write_clips(tmp_path / "in"))
    assert_same_tensors(pairs, "vae_latent", "text_embedding")
    for ours, theirs in pairs:
        assert (ours["width"], ours["height"]) == (theirs["height"], theirs["width"]) == (48, 32)
        for name in ("media_type", "num_frames", "fps", "duration_sec"):
            assert ours[name] == pytest.approx(theirs[name]), name


def test_i2v_rows_match_fastvideo(tmp_path):
    model = shutil.copytree(reference.I2V, tmp_path / "model")
    torch.manual_seed(0)
    full_depth_config = CLIPVisionConfig.from_pretrained(model / "image_encoder", num_hidden_layers=32)
    CLIPVisionModel(full_depth_config).save_pretrained(model / "image_encoder")
    pairs = paired_rows(tmp_path, "i2v", write_clips(tmp_path / "in"), model)
    assert_same_tensors(pairs, "vae_latent", "text_embedding", "first_frame_latent", "clip_feature")


def test_text_only_rows_match_fastvideo_except_for_padding(tmp_path):
    for ours, theirs in paired_rows(tmp_path, "text_only", write_prompts(tmp_path, 4)):
        assert_same_text_but_padded(ours, theirs)


def test_trajectory_matches_fastvideo_shifted_by_one_state(tmp_path, monkeypatch):
    monkeypatch.setattr(Recipe, "noise_seed", lambda *_: THEIR_NOISE_SEED)
    # FastVideo rolls out 81 frames whatever --num_frames says.
    flags = {"flow_shift": 5, "num_frames": 81, "max_width": 32, "only_ours": {"keep_states": "all"}}
    ((ours, theirs),) = paired_rows(tmp_path, "ode_trajectory", write_prompts(tmp_path, 1), **flags)
    our_states = ours["trajectory_latents"][0]
    their_states = theirs["trajectory_latents"][0]
    error = (our_states[1:] - their_states).flatten(1).norm(dim=1) / their_states.flatten(1).norm(dim=1)
    unshifted = (our_states[:-1] - their_states).flatten(1).norm(dim=1) / their_states.flatten(1).norm(dim=1)
    assert error.max() < 0.02  # measured: 0.007, as FastVideo's transformer runs in bfloat16
    assert (error < unshifted / 4).all()
    torch.testing.assert_close(ours["trajectory_timesteps"][:-1], theirs["trajectory_timesteps"], atol=1e-3, rtol=0)
    assert_same_text_but_padded(ours, theirs)
