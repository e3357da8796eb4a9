import json
import weakref

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from skimage.metrics import structural_similarity
from torch.nn.modules.module import register_module_forward_hook

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.cases import plan_cases
from fastvideo_core.evaluation.folder import claim
from fastvideo_core.evaluation.gate import judge
from fastvideo_core.evaluation.generator import Generator
from fastvideo_core.evaluation.settings import ValidationSettings
from fastvideo_core.evaluation.ssim import score
from fastvideo_core.models.model import open_model
from tests.support import reference
from tests.support.datasets import build, survey_of
from tests.support.media import numbered, numbers_in, textured, write_sample, write_video


def as_video(frames):
    return torch.from_numpy(np.ascontiguousarray(frames)).permute(0, 3, 1, 2)


def test_ssim_is_scikit_images_for_each_frame():
    first = textured(0, 3, 48, 64)
    second = (first + np.random.default_rng(0).normal(0, 20, first.shape)).clip(0, 255).astype(np.uint8)
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1, "channel_axis": 2}
    expected = [structural_similarity(a / 255, b / 255, **options) for a, b in zip(first, second, strict=True)]
    scores = score(as_video(first), as_video(second))
    assert scores.ssim == pytest.approx(expected, abs=1e-4)
    assert scores.summary()["ms_ssim_mean"] is None


def test_ms_ssim_of_two_flat_frames_is_their_luminance_term_to_the_last_scales_weight():
    dark, light = (torch.full((1, 3, 176, 176), level, dtype=torch.uint8) for level in (51, 153))
    luminance = (2 * 0.2 * 0.6 + 1e-4) / (0.2**2 + 0.6**2 + 1e-4)
    assert score(dark, light).ms_ssim == pytest.approx([luminance**0.1333], abs=2e-3)


def test_the_gate_is_on_the_mean_and_not_on_the_best_frame():
    videos = [
        {"ssim_mean": 0.25, "ssim_min": 0.1, "ssim_max": 0.99},
        {"ssim_mean": 0.75, "ssim_min": 0.7, "ssim_max": 0.8},
        {},
    ]
    assert [judge(videos, bar)["passed"] for bar in (None, 0.5, 0.51)] == [True, True, False]
    assert (judge(videos, None)["ssim_min"], judge(videos, None)["ssim_max"]) == (0.1, 0.99)


def generator(tmp_path, rows=None, **options):
    if rows:
        (tmp_path / "v.json").write_text(json.dumps(rows))
        options["validation_dataset_file"] = tmp_path / "v.json"
    settings = ValidationSettings.parse(
        {"model_path": "tiny", "output_dir": tmp_path / "videos", "num_inference_steps": 2} | options
    )
    model = open_model(settings.model_path, settings.cache)
    cases = plan_cases(settings, model)
    return Generator(settings, model, cases), cases


def test_a_reference_takes_the_datasets_rate_crop_length_and_window(tmp_path):
    write_video(tmp_path / "in/a.mp4", numbered(120, 80, 64), 24).with_suffix(".txt").write_text("bars")
    options = {"train_fps": 8, "do_temporal_sample": True}
    build(tmp_path / "in", tmp_path / "out", **options)
    start = survey_of(tmp_path / "in", tmp_path / "out", **options).screening.samples[0].clip.window.start
    row = {"caption": "bars", "video_path": "in/a.mp4", "height": 480, "width": 832, "num_frames": 77}
    worker, (case,) = generator(tmp_path, [row], data_path=tmp_path / "out")
    beside = reference.frames(worker.run(case)["beside_reference"], 99)
    assert beside.shape == (9, 3, 32, 64)
    assert start > 0
    assert numbers_in(beside[..., 32:]) == [3 * (start + k) for k in range(9)]


def test_i2v_is_not_scored_on_the_frame_that_it_was_given(tmp_path):
    write_sample(tmp_path, "a.mp4", "a")
    rows = [{"caption": "a", "video_path": "a.mp4", "height": 32, "width": 32, "num_frames": 9}]
    worker, (case,) = generator(tmp_path, rows, model_path="tiny-i2v")
    assert len(worker.run(case)["ssim_by_frame"]) == 8


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (None, {}, "nothing to generate"),
        ([{"caption": "a"}], {"min_ssim": 0.5}, "needs references"),
        ([{"caption": "a", "video_path": "a.mp4"}], {}, "gives 9 frames at 16 fps, and 81 are to be generated"),
        ([{"caption": "a", "num_frames": 80}], {}, "row 1: num_frames is 80"),
    ],
)
def test_a_validation_that_cannot_mean_anything_is_refused(tmp_path, rows, options, message):
    write_sample(tmp_path, "a.mp4", "a")
    with pytest.raises(RequestError, match=message):
        generator(tmp_path, rows, **options)


def test_someone_elses_videos_are_left_alone_and_earlier_scores_are_not(tmp_path):
    (tmp_path / "video_0.mp4").write_bytes(b"theirs")
    with pytest.raises(RequestError, match=r"video_0\.mp4 was not written by fvflow"):
        claim(str(tmp_path))
    (tmp_path / "ssim.json").write_text('{"passed": true}')
    claim(str(tmp_path))
    assert json.loads((tmp_path / "ssim.json").read_text()) == {}


def test_a_clip_that_decoding_rejected_is_no_reference_on_a_machine_that_never_saw_it(tmp_path):
    write_sample(tmp_path / "in", "sound.mp4", "sound")
    write_video(write_sample(tmp_path / "in", "blank.mp4", "blank"), np.zeros((9, 32, 32, 3), np.uint8))
    build(tmp_path / "in", tmp_path / "data", reject_blank=True)
    _, cases = generator(tmp_path, data_path=tmp_path / "data", cache_dir=tmp_path / "cold")
    assert [case.caption for case in cases] == ["sound"]


@pytest.mark.parametrize(("fits_from", "tiled"), [(1, False), (2, True)])
def test_a_decode_that_runs_out_of_memory_frees_the_transformer_then_tiles_and_never_samples_again(
    tmp_path, monkeypatch, fits_from, tiled
):
    decode, attempts, transformers = AutoencoderKLWan.decode, [], []

    def short_of_memory(vae, latents):
        attempts.append((vae.use_tiling, any(each() is not None for each in transformers)))
        if len(attempts) <= fits_from:
            raise torch.OutOfMemoryError
        return decode(vae, latents)

    def watch(module, *_):
        if isinstance(module, WanTransformer3DModel):
            transformers.append(weakref.ref(module))

    monkeypatch.setattr(AutoencoderKLWan, "decode", short_of_memory)
    worker, (case,) = generator(tmp_path, [{"caption": "a", "height": 16, "width": 16, "num_frames": 1}])
    with register_module_forward_hook(watch):
        assert worker.run(case)["tiled"] == tiled
    assert attempts == [(False, True), (False, False), (True, False)][: fits_from + 1]
    assert len(transformers) == 4  # two steps with guidance


def test_a_video_that_never_fits_is_refused_with_the_flags_that_shrink_it(tmp_path, monkeypatch):
    forward = WanTransformer3DModel.forward

    def short_of_memory(model, hidden_states, **given):
        if hidden_states.shape[2] > 1:
            torch.empty(1 << 60, dtype=torch.uint8)
        return forward(model, hidden_states, **given)

    monkeypatch.setattr(WanTransformer3DModel, "forward", short_of_memory)
    rows = [{"caption": "a", "height": 16, "width": 16, "num_frames": 5}]
    worker, (case,) = generator(tmp_path, rows)
    with pytest.raises(RequestError, match="Lower --num-frames"):
        worker.run(case)
    worker, (case,) = generator(tmp_path, rows, num_frames=1)
    assert len(reference.frames(worker.run(case)["video"], 9)) == 1
