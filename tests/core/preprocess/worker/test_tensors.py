"""Checks the tensors of every preprocessing task against diffusers and transformers."""

import json
import shutil

import pyarrow.parquet as pq
import pytest
import torch
from diffusers import AutoencoderKLWan
from PIL import Image

from fastvideo_core.dataset.manifest import LatentStatistics
from fastvideo_core.dataset.status import dataset_status
from fastvideo_core.errors import RequestError
from fastvideo_core.models.defaults import ENGLISH_NEGATIVE_PROMPT
from fastvideo_core.preprocess.manifests import latent_statistics_warning
from fastvideo_core.preprocess.worker.missing_parts import Batcher
from tests.support import reference
from tests.support.datasets import assert_same_rows, build, live_files, raw_rows
from tests.support.media import sidecar_folder, textured, write_sample
from tests.support.reference import I2V, T2V, assert_close


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return sidecar_folder(tmp_path_factory.mktemp("clips"), 3)


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "p.txt").write_text("a red disc\nblue dots &amp;  cafÃ©\na red disc\n")
    return tmp_path / "p.txt"


def cleaned_caption(row):
    return row["caption"].replace("&amp;  cafÃ©", "& café")


def edit_model_index(model, **changes):
    index = json.loads((model / "model_index.json").read_text())
    (model / "model_index.json").write_text(json.dumps(index | changes))


def test_t2v_row_holds_the_unnormalised_posterior_mean_and_source_metadata(tmp_path):
    path = write_sample(tmp_path / "in", "a.mp4", "a red disc", count=24, height=64, width=128)
    build(tmp_path / "in", tmp_path / "out", max_width=64)
    (row,) = raw_rows(tmp_path / "out")
    assert_close(row.pop("vae_latent"), reference.posterior(reference.frames(path, 9, 32, 64)).mean[0])
    assert_close(row.pop("text_embedding"), reference.text("a red disc"))
    metadata = {"file_name": "a.mp4", "caption": "a red disc", "media_type": "video", "width": 64, "height": 32}
    assert row == {"id": row["id"], **metadata, "num_frames": 3, "duration_sec": 1.5, "fps": 16}


def test_i2v_rows_add_clip_features_and_the_normalised_first_frame_condition(clips, tmp_path):
    summary = build(clips, tmp_path / "out", model_path="tiny-i2v", preprocess_task="i2v")
    assert summary["encoded"] == {"vae": 3, "text": 3, "clip": 3, "rollout": 0}
    for row in raw_rows(tmp_path / "out"):
        video = reference.frames(clips / row["file_name"], 9)
        assert_close(row["vae_latent"], reference.posterior(video).mean[0])
        assert_close(row["first_frame_latent"], reference.condition(video))
        assert_close(row["clip_feature"], reference.clip_feature(video))
        assert row["pil_image"] is None


def test_ti2v_5b_style_vae_sets_the_geometry_and_i2v_needs_no_clip_encoder(tmp_path):
    model = shutil.copytree(T2V, tmp_path / "model")
    torch.manual_seed(0)
    statistics = {"latents_mean": [0.1] * 48, "latents_std": [2.0] * 48, "scale_factor_spatial": 16}
    vae = AutoencoderKLWan(
        base_dim=8, z_dim=48, is_residual=True, patch_size=2, in_channels=12, out_channels=12, **statistics
    )
    vae.save_pretrained(model / "vae")
    path = write_sample(tmp_path / "in", "a.mp4", "a")
    with pytest.raises(RequestError, match=r"multiple of 32\. Use 704 or 736"):
        build(tmp_path / "in", tmp_path / "out", model_path=model, max_height=720)
    build(tmp_path / "in", tmp_path / "out", model_path=model, preprocess_task="i2v", train_fps=16)
    (row,) = raw_rows(tmp_path / "out")
    assert row["vae_latent"].shape == (48, 3, 2, 2)
    assert row["clip_feature"] is None
    assert_close(row["vae_latent"], reference.posterior(reference.frames(path, 9), model).mean[0])
    assert_close(row["first_frame_latent"], reference.condition(reference.frames(path, 9), model))


def test_text_only_task_needs_only_the_text_encoder_and_does_not_pad(prompts, tmp_path):
    model = shutil.copytree(T2V, tmp_path / "model", ignore=shutil.ignore_patterns("diffusion_pytorch_model*"))
    prompts.write_text(prompts.read_text() + "disc " * 600 + "\n" + "disc " * 511)
    summary = build(prompts, tmp_path / "out", model_path=model, preprocess_task="text")
    assert summary["rows"] == 5
    assert summary["encoded"]["text"] == 4
    assert summary["truncated_captions"] == 1
    rows = raw_rows(tmp_path / "out")
    assert len({row["id"] for row in rows}) == 5
    for row in rows:
        assert_close(row["text_embedding"], reference.text(cleaned_caption(row)))


@pytest.mark.slow
def test_rollout_states_and_timesteps_match_the_reference(prompts, tmp_path):
    build(prompts, tmp_path / "all", preprocess_task="ode_trajectory", keep_states="all")
    build(prompts, tmp_path / "student", preprocess_task="ode_trajectory", solver="euler")
    rows = raw_rows(tmp_path / "all")
    assert len({row["noise_seed"] for row in rows}) == 3
    for row, student_row in zip(rows, raw_rows(tmp_path / "student"), strict=True):
        states, timesteps = reference.trajectory(
            cleaned_caption(row), ENGLISH_NEGATIVE_PROMPT, row["noise_seed"], steps=48
        )
        assert_close(row["trajectory_latents"][0], states)
        torch.testing.assert_close(row["trajectory_timesteps"], timesteps)
        assert torch.equal(student_row["trajectory_latents"], row["trajectory_latents"][:, [0, 12, 24, 36, 48]])
        assert student_row["trajectory_timesteps"].tolist() == pytest.approx([1000, 937.5, 833.33, 625, 0], abs=0.01)


@pytest.mark.parametrize("model", [T2V, I2V], ids=["t2v", "i2v"])
def test_rollout_from_a_video_is_conditioned_as_the_teacher_model_expects(tmp_path, model):
    video = reference.frames(write_sample(tmp_path / "in", "a.mp4", "a red disc"), 9)
    options = {"num_inference_steps": 4, "guidance_scale": 2.5, "flow_shift": 3, "negative_prompt": "dots"}
    build(tmp_path / "in", tmp_path / "out", model_path=model, preprocess_task="ode_trajectory", **options)
    (row,) = raw_rows(tmp_path / "out")
    given = video if model == I2V else None
    states, _ = reference.trajectory(
        "a red disc", "dots", row["noise_seed"], steps=4, guidance=2.5, shift=3, model=model, first_frames=given
    )
    assert_close(row["trajectory_latents"][0], states)
    assert_close(row["vae_latent"], reference.posterior(video).mean[0])
    assert_close(row["image_condition_latents"], reference.condition(video) if model == I2V else None)
    assert_close(row["clip_feature"], reference.clip_feature(video) if model == I2V else None)


def test_two_expert_model_switches_transformers_at_its_boundary(prompts, tmp_path):
    model = reference.altered(T2V, tmp_path / "model", "transformer")
    shutil.copytree(T2V / "transformer", model / "transformer_2")
    edit_model_index(model, transformer_2=["diffusers", "WanTransformer3DModel"], boundary_ratio=0.9375)
    build(
        prompts,
        tmp_path / "out",
        model_path=model,
        preprocess_task="ode_trajectory",
        num_inference_steps=4,
        guidance_scale=1,
        flow_shift=5,
    )
    row = raw_rows(tmp_path / "out")[0]
    states, _ = reference.trajectory(cleaned_caption(row), "", row["noise_seed"], steps=4, guidance=1, model=model)
    assert_close(row["trajectory_latents"][0], states)


@pytest.mark.parametrize("task", ["t2v", "i2v"])
def test_validation_set_starts_with_the_negative_prompt_and_keeps_the_file_order(clips, tmp_path, task):
    Image.fromarray(textured(5, 1, 32, 64)[0]).save(tmp_path / "first.png")
    listed = [
        {"caption": "z", "image_path": "first.png", "width": 64, "num_inference_steps": 7},
        {"caption": "a", "video_path": str(clips / "0.mp4")},
    ]
    options = {"model_path": "tiny-i2v", "preprocess_task": task, "validation_dataset_file": tmp_path / "v.json"}
    for order in (listed[::-1], listed):
        (tmp_path / "v.json").write_text(json.dumps(order))
        summary = build(clips, tmp_path / "out", **options)
    assert summary["rows"] == 3
    assert summary["validation_rows"] == 3
    rows = raw_rows(tmp_path / "out", "validation_parquet_dataset")
    assert [(row["caption"], row["width"], row["num_inference_steps"]) for row in rows] == [
        (ENGLISH_NEGATIVE_PROMPT, 0, 0),
        ("z", 64, 7),
        ("a", 32, 0),
    ]
    for row in rows:
        assert_close(row["text_embedding"], reference.text(row["caption"]))
    assert ("pil_image" in rows[0]) == (task == "i2v")
    if task == "i2v":
        first_frames = (
            torch.from_numpy(textured(5, 1, 32, 64)).permute(0, 3, 1, 2),
            reference.frames(clips / "0.mp4", 1),
        )
        for row, first in zip(rows[1:], first_frames, strict=True):
            assert_close(row["pil_image"], first / 127.5 - 1)
            assert_close(row["clip_feature"], reference.clip_feature(first))


def test_normalisation_sampling_and_precision_options_are_applied_and_recorded(clips, tmp_path):
    options = {"normalize_latents": True, "latent_sampling": "sample", "text_encoder_precision": "bf16"}
    build(clips, tmp_path / "out", **options)
    for row in raw_rows(tmp_path / "out"):
        posterior = reference.posterior(reference.frames(clips / row["file_name"], 9))
        mean = reference.normalised(posterior.mean[0])
        shifted = reference.normalised((posterior.mean + posterior.std)[0])
        draws = (row["vae_latent"] - mean) / (shifted - mean)
        assert (draws.mean().item(), draws.std().item()) == pytest.approx((0, 1), abs=0.15)
        assert 1e-4 < (row["text_embedding"] - reference.text(row["caption"])).abs().mean() < 0.05
    recorded = json.loads(pq.read_schema(live_files(tmp_path / "out")[0]).metadata[b"fvflow"])
    assert recorded["latents_normalized"] is True
    assert recorded["latent_sampling"] == "sample"
    assert recorded["storage_dtype"] == "float32"
    assert recorded["precision"] == {"text": "bf16", "vae": "fp32"}


def test_batch_and_shard_sizes_do_not_change_the_rows(clips, tmp_path):
    options = {
        "model_path": "tiny-i2v",
        "preprocess_task": "ode_trajectory",
        "num_inference_steps": 4,
        "guidance_scale": 2,
    }
    options |= {"latent_sampling": "sample"}
    build(clips, tmp_path / "one", samples_per_file=1, text_batch_size=1, dataloader_num_workers=0, **options)
    build(clips, tmp_path / "all", preprocess_video_batch_size=3, **options)
    assert len(live_files(tmp_path / "one")) == 3
    assert len(live_files(tmp_path / "all")) == 1
    assert_same_rows(tmp_path / "one", tmp_path / "all")


def test_nan_output_fails_its_sample_and_is_not_written(clips, tmp_path):
    model = reference.altered(T2V, tmp_path / "model", "vae", lambda weight: weight * torch.nan)
    summary = build(clips, tmp_path / "out", model_path=model)
    assert summary["failed"] == 3
    assert summary["rejected"] == 0
    assert live_files(tmp_path / "out") == []
    assert "NaN" in summary["examples"]["failed"]


def test_latent_statistics_match_the_rows_and_warn_when_out_of_range(clips, tmp_path):
    model = shutil.copytree(T2V, tmp_path / "model")
    config = json.loads((model / "vae/config.json").read_text())
    (model / "vae/config.json").write_text(
        json.dumps(config | {"latents_std": [std / 5 for std in config["latents_std"]]})
    )
    (warning,) = build(clips, tmp_path / "out", model_path=model, samples_per_file=2)["warnings"]
    assert "check the VAE" in warning
    values = torch.cat(
        [reference.normalised(row["vae_latent"], model).flatten(1) for row in raw_rows(tmp_path / "out")], dim=1
    )
    statistics = dataset_status(str(tmp_path / "out")).latent_statistics
    assert statistics.mean == pytest.approx(values.mean(1).tolist(), abs=1e-3)
    assert statistics.variance == pytest.approx(values.var(1, correction=0).tolist(), rel=1e-3)


@pytest.mark.parametrize(
    ("mean", "variance", "rows", "warns"),
    [
        (0, [0.7, 1.4], 5000, False),
        (0, [0.05, 1.9], 5000, True),
        (0, [3.0, 4.0], 5000, True),
        (0, [0.05, 0.3], 30, False),
        (0.6, [1.5, 2.5], 30, False),
        (0, [20, 30], 1, True),
        (0, [0.02, 0.04], 1, True),
        (3, [1, 1], 1, True),
    ],
)
def test_a_small_dataset_is_warned_only_of_latents_that_are_far_off(mean, variance, rows, warns):
    warning = latent_statistics_warning(LatentStatistics(mean=[mean + 0.1, mean - 0.1], variance=variance), rows)
    assert ("--vae-path" in (warning or "")) == warns


def test_out_of_memory_halves_the_batch_and_fails_only_the_item_that_never_fits():
    sizes = []

    def model(batch):
        sizes.append(len(batch))
        torch.empty(2**60 if len(batch) > 2 or 9 in batch else 1, dtype=torch.uint8)  # a real allocation failure
        return [-item for item in batch]

    outputs = dict(Batcher(8).map(model, range(10)))
    assert isinstance(outputs.pop(9), MemoryError)
    assert outputs == {item: -item for item in range(9)}
    assert sizes[:4] == [8, 4, 2, 2]
