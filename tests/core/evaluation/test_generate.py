"""Tests of `generate_videos`, which generates validation videos and scores them against references."""

import json
import weakref

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from torch.nn.modules.module import register_module_forward_hook

from fastvideo_core.api import generate_videos
from fastvideo_core.errors import RequestError, WorkError
from tests.support import reference
from tests.support.datasets import build, screened
from tests.support.media import numbered, numbers_in, write_sample, write_video
from tests.support.training import trained


def generate(tmp_path, rows=None, on_progress=None, **options):
    if rows:
        (tmp_path / "v.json").write_text(json.dumps(rows))
        options["validation_dataset_file"] = tmp_path / "v.json"
    settings = {"model_path": "tiny", "output_dir": tmp_path / "videos", "num_inference_steps": 2} | options
    return generate_videos(settings, on_progress=on_progress)


def test_summary_matches_ssim_json_and_omits_scores_for_videos_without_a_reference(tmp_path):
    write_sample(tmp_path, "a.mp4", "a")
    rows = [{"caption": "a", "video_path": "a.mp4"}, {"caption": "b"}]
    progress = []
    summary = generate(tmp_path, rows, lambda *now: progress.append(now), height=32, width=32, num_frames=1)
    stored = json.loads((tmp_path / "videos/ssim.json").read_text())
    assert progress == [("validate", done, 2) for done in range(3)]
    assert summary.model_dump() == stored
    scores = [f"{metric}_{statistic}" for metric in ("ssim", "ms_ssim") for statistic in ("mean", "min", "max")]
    other_fields = ["videos", "output_dir", "base_ssim_mean", "metrics", "weights_checksum"]
    assert list(stored) == ["passed", "min_ssim", *scores, *other_fields]
    scored, unscored = map(list, stored["videos"])
    descriptive_fields = ["caption", "video", "tiled", "origin", "size", "size_origin"]
    assert scored == [*descriptive_fields, "beside_reference", *scores, "ssim_by_frame", "sha256", "variants"]
    assert unscored == [*descriptive_fields, "sha256", "variants"]
    names = {".fvflow-videos", "ssim.json", "video_0.mp4", "video_0_beside_reference.mp4", "video_1.mp4"}
    assert {path.name for path in (tmp_path / "videos").iterdir()} == names


def test_failed_ssim_gate_raises_after_writing_the_scores(tmp_path):
    write_sample(tmp_path, "a.mp4", "a")
    with pytest.raises(WorkError, match="The gate did not pass") as failure:
        generate(tmp_path, [{"caption": "a", "video_path": "a.mp4"}], height=32, width=32, num_frames=1, min_ssim=1)
    assert failure.value.summary == json.loads((tmp_path / "videos/ssim.json").read_text())
    assert not failure.value.summary["passed"]


def test_reference_video_uses_the_datasets_frame_rate_crop_length_and_window(tmp_path):
    write_video(tmp_path / "in/a.mp4", numbered(120, 80, 64), 24).with_suffix(".txt").write_text("bars")
    options = {"train_fps": 8, "do_temporal_sample": True}
    build(tmp_path / "in", tmp_path / "out", **options)
    start = screened(tmp_path / "in", tmp_path / "out", **options).screened.samples[0].clip.window.start
    row = {"caption": "bars", "video_path": "in/a.mp4", "height": 480, "width": 832, "num_frames": 77}
    (video,) = generate(tmp_path, [row], data_path=tmp_path / "out").videos
    side_by_side = reference.frames(video.beside_reference, 99)
    assert side_by_side.shape == (9, 3, 32, 64)
    assert start > 0
    assert numbers_in(side_by_side[..., 32:]) == [3 * (start + k) for k in range(9)]


def test_i2v_scoring_excludes_the_conditioning_frame(tmp_path):
    write_sample(tmp_path, "a.mp4", "a")
    rows = [{"caption": "a", "video_path": "a.mp4", "height": 32, "width": 32, "num_frames": 9}]
    (video,) = generate(tmp_path, rows, model_path="tiny-i2v").videos
    assert len(video.ssim_by_frame) == 8


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (None, {}, "nothing to generate"),
        ([{"caption": "a"}], {"min_ssim": 0.5}, "needs references"),
        ([{"caption": "a", "video_path": "a.mp4"}], {}, "gives 9 frames at 16 fps, and 21 are to be generated"),
        ([{"caption": "a", "num_frames": 80}], {}, "row 1: num_frames is 80"),
    ],
)
def test_invalid_validation_requests_are_refused(tmp_path, rows, options, message):
    write_sample(tmp_path, "a.mp4", "a")
    with pytest.raises(RequestError, match=message):
        generate(tmp_path, rows, **options)


def test_rejected_clip_is_not_used_as_a_reference_even_with_a_cold_cache(tmp_path):
    write_sample(tmp_path / "in", "sound.mp4", "sound")
    write_video(write_sample(tmp_path / "in", "blank.mp4", "blank"), np.zeros((9, 32, 32, 3), np.uint8))
    build(tmp_path / "in", tmp_path / "data", reject_blank=True)
    summary = generate(tmp_path, data_path=tmp_path / "data", cache_dir=tmp_path / "cold")
    assert [video.caption for video in summary.videos] == ["sound"]


@pytest.mark.parametrize(("fits_from", "tiled"), [(1, False), (2, True)])
def test_decode_oom_frees_the_transformer_then_tiles_without_resampling(tmp_path, monkeypatch, fits_from, tiled):
    decode = AutoencoderKLWan.decode
    attempts = []
    transformers = []

    def raise_out_of_memory(vae, latents):
        attempts.append((vae.use_tiling, any(each() is not None for each in transformers)))
        if len(attempts) <= fits_from:
            raise torch.OutOfMemoryError
        return decode(vae, latents)

    def record_transformer(module, *_):
        if isinstance(module, WanTransformer3DModel):
            transformers.append(weakref.ref(module))

    monkeypatch.setattr(AutoencoderKLWan, "decode", raise_out_of_memory)
    with register_module_forward_hook(record_transformer):
        (video,) = generate(tmp_path, [{"caption": "a", "height": 16, "width": 16, "num_frames": 1}]).videos
    assert video.tiled == tiled

    # Each attempt is (tiling is on, the transformer is still in memory).
    assert attempts == [(False, True), (False, False), (True, False)][: fits_from + 1]
    assert len(transformers) == 4  # two steps with guidance


def test_sampling_oom_error_suggests_flags_that_shrink_the_video(tmp_path, monkeypatch):
    forward = WanTransformer3DModel.forward

    def raise_out_of_memory(model, hidden_states, *given):
        if hidden_states.shape[2] > 1:
            torch.empty(1 << 60, dtype=torch.uint8)
        return forward(model, hidden_states, *given)

    monkeypatch.setattr(WanTransformer3DModel, "forward", raise_out_of_memory)
    rows = [{"caption": "a", "height": 16, "width": 16, "num_frames": 5}]
    with pytest.raises(RequestError, match="Lower --num-frames"):
        generate(tmp_path, rows)
    (video,) = generate(tmp_path, rows, num_frames=1).videos
    assert len(reference.frames(video.video, 9)) == 1


def test_compare_with_base_scores_the_base_model_on_the_same_inputs(tmp_path):
    build(write_sample(tmp_path / "in", "a.mp4", "a").parent, tmp_path / "data")
    trained(tmp_path / "data", tmp_path / "run", max_train_steps=1, learning_rate=0.01)
    base_summary = generate(tmp_path, data_path=tmp_path / "data", output_dir=tmp_path / "alone")
    summary = generate(tmp_path, model_path=tmp_path / "run/export", compare_with_base=True)
    assert summary.base_ssim_mean == summary.videos[0].base_ssim_mean == pytest.approx(base_summary.ssim_mean, abs=1e-6)
    assert summary.ssim_mean != pytest.approx(base_summary.ssim_mean, abs=1e-4)
    assert (tmp_path / "videos/base/video_0.mp4").exists()
    with pytest.raises(RequestError, match="Leave out --compare-with-base"):
        generate(tmp_path, data_path=tmp_path / "data", compare_with_base=True)
