"""Tests of behaviour specific to LTX-2. The conformance suite covers what all model families share."""

import json
import math

import diffusers
import pytest
import torch
from scipy import stats

from benchmarks.published import write_configs
from fastvideo_core import generate_from_prompts, open_dataset
from fastvideo_core.dataset.parquet import write_rows
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families import open_model
from fastvideo_core.models.loading import empty_transformer
from fastvideo_core.models.velocities import random_video
from fastvideo_core.training.data.datasets import TrainingData
from tests.support.datasets import build
from tests.support.ltx2 import write_ltx2
from tests.support.media import sidecar_folder, write_sample
from tests.support.published import stored_weights
from tests.support.training import assert_same_update, forecast, on_ranks, settings_for, slow, trained

SIZE = {"max_height": 64, "max_width": 64, "num_frames": 9, "train_fps": 20}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Return a folder with clips (in/), a tiny LTX-2 model (model/) and a dataset built from them (data/)."""
    root = tmp_path_factory.mktemp("ltx2")
    clips = sidecar_folder(root / "in", 2, height=64, width=64)
    write_sample(clips, "short.mp4", "a red disc", count=3, height=64, width=64)
    build(clips, root / "data", model_path=write_ltx2(root / "model"), frame_buckets="1", **SIZE)
    return root


def test_rows_store_normalised_latents_full_length_text_and_the_training_fps(root):
    rows = list(open_dataset(root / "data"))
    assert {(row["latents_normalized"], row["fps"], row["text_embedding"].shape) for row in rows} == {
        (True, 20, (1024, 16))
    }
    rebuilt = build(
        root / "in", root / "data", model_path=root / "model", frame_buckets="1", normalize_latents=True, **SIZE
    )
    assert rebuilt["reused"] == 3
    assert rebuilt["written"] == 0


def test_latents_written_by_fastvideo_are_not_normalised_twice(root, tmp_path):
    row = open_dataset(root / "data")[0]
    write_rows(tmp_path / "part.parquet", "t2v", [{name: row[name] for name in row if name != "latents_normalized"}])
    data = TrainingData(
        settings_for(tmp_path, "unused", model_path=root / "model"), open_model(str(root / "model"), Cache())
    )
    example = data.objective.example(data.sources[0].dataset[0], torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        example.video.latents - example.video.timesteps / 1000 * example.target, row["vae_latent"]
    )


@pytest.mark.parametrize(("tokens", "mean"), [(1024, 0.95), (7168, 3.15)])
def test_training_sigmas_follow_the_stretched_logit_normal_distribution(root, tokens, mean):
    family = open_model(str(root / "model"), Cache()).family
    generator = torch.Generator().manual_seed(0)
    sigmas = [float(family.training_sigma(tokens, generator)) for _ in range(2000)]
    low, high = (1 / (1 + math.exp(-mean - z)) for z in (-2.5758, 3.0902))

    def expected_cdf(sigma):
        unstretched = low + sigma * (high - low)
        return 0.9 * stats.norm.cdf(stats.logistic.ppf(unstretched) - mean) + 0.1 * sigma

    assert stats.kstest(sigmas, expected_cdf).statistic < 0.035
    assert 0 < min(sigmas) <= max(sigmas) <= 1


def test_caption_dropout_uses_the_empty_prompt_embedding_and_is_off_by_default(root):
    model = open_model(str(root / "model"), Cache())
    pipeline = diffusers.LTX2Pipeline.from_pretrained(root / "model")
    empty = pipeline.connectors(*pipeline.encode_prompt("", do_classifier_free_guidance=False)[:2])[0][0].detach()
    for options, is_dropped in (({"training_cfg_rate": 1}, True), ({}, False)):
        data = TrainingData(settings_for(root / "data", "unused", model_path=model.name, **options), model)
        objective = data.objective.prepared(torch.device("cpu"))
        row = data.sources[0].dataset[0]
        for seed in range(30):
            text = objective.example(row, torch.Generator().manual_seed(seed)).video.text
            torch.testing.assert_close(text, empty if is_dropped else row["text_embedding"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"mixed_precision": "bf16", "gradient_checkpointing": True},
        slow({"lora_rank": 2, "base_precision": "fp8", "mixed_precision": "bf16"}),
        slow({"validation_steps": 3, "validation_sampling_steps": "1,2", "held_out_samples": 1}),
    ],
)
def test_export_leaves_the_audio_weights_unchanged(root, tmp_path, options):
    trained(root / "data", tmp_path, model_path=root / "model", **options)
    before, after = (stored_weights(folder / "transformer") for folder in (root / "model", tmp_path / "export"))
    changed = {name for name in before if not before[name].equal(after[name])}
    assert before.keys() == after.keys()
    assert "transformer_blocks.1.attn2.to_k.weight" in changed
    assert [name for name in changed if "audio" in name or "av_cross" in name] == []


@pytest.mark.slow
def test_sharded_training_on_mixed_video_sizes_matches_a_single_process(root, tmp_path):
    kinds = {"full": {"model_path": root / "model"}, "lora": {"model_path": root / "model", "lora_rank": 2}}
    layout = {"train_batch_size": 2, "gradient_checkpointing": True}
    on_ranks(2, *(settings_for(root / "data", tmp_path / name, **options, **layout) for name, options in kinds.items()))
    for name, options in kinds.items():
        trained(root / "data", tmp_path / f"{name} alone", **options, train_batch_size=4)
        assert_same_update(tmp_path / name, tmp_path / f"{name} alone", root / "model")


def test_generation_uses_the_published_defaults(root, tmp_path):
    settings = {"model_path": root / "model", "output_dir": tmp_path, "prompt": "a disc", "num_frames": 1}
    (video,) = generate_from_prompts(settings | {"height": 64, "width": 64}).videos
    saved_settings = json.loads((tmp_path / video.settings).read_text())
    assert saved_settings["num_inference_steps"] == 40
    assert saved_settings["guidance_scale"] == 3
    assert saved_settings["fps"] == 24
    assert saved_settings["negative_prompt"] == diffusers.pipelines.ltx2.utils.DEFAULT_NEGATIVE_PROMPT
    with pytest.raises(RequestError, match="needs at least 64"):
        generate_from_prompts(settings | {"height": 32})


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(1, [1.0]), (2, [1.0, 0.1]), (4, [1.0, 0.86708, 0.63157, 0.1])],  # from Lightricks' scheduler, except for steps=1
)
def test_sampling_sigmas_match_the_lightricks_scheduler(root, steps, expected):
    model = open_model(str(root / "model"), Cache())
    levels = model.family.noise_levels(model, steps, model.defaults.sampling_shift, model.defaults.solver)
    assert levels == pytest.approx(expected, abs=1e-4)


def test_queries_and_keys_are_normalised_outside_autocast(root, monkeypatch):
    """Under CUDA autocast, rms_norm would return float32, which the memory estimate does not allow for."""
    model = open_model(str(root / "model"), Cache())
    denoiser = model.family.denoiser(empty_transformer(model, "transformer", "cpu"))
    stock = torch.nn.functional.rms_norm
    under_autocast = set()

    def rms_norm(*given):
        under_autocast.add(torch.is_autocast_enabled("cpu"))
        return stock(*given)

    monkeypatch.setattr(torch.nn.functional, "rms_norm", rms_norm)
    with torch.autocast("cpu"):
        denoiser([random_video(model, (1, 2, 2), torch.device("cpu"))])
    assert under_autocast == {False}


@pytest.mark.parametrize("name", ["LTX-2", "LTX-2.3"])
def test_text_encoder_parameter_count_includes_the_connectors(tmp_path, name):
    model = open_model(str(write_configs(name, tmp_path / "model")), Cache())
    connectors = sum(each.numel() for each in empty_transformer(model, "connectors").parameters())
    gemma = 11_766_034_176  # the language model of Gemma 3 12B
    assert model.family.text_encoder_weights(model) == pytest.approx(gemma + connectors, rel=1e-3)


@pytest.mark.parametrize("name", ["LTX-2", slow("LTX-2.3")])
def test_transformer_parameter_count_matches_diffusers(tmp_path, name):
    model = open_model(str(write_configs(name, tmp_path / "model")), Cache())
    size = model.family.transformer_size(model)
    stock = empty_transformer(model, "transformer")
    for counted, module in ((size.total, model.family.denoiser(stock)), (size.total + size.unused, stock)):
        assert counted == pytest.approx(sum(each.numel() for each in module.parameters()), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "feature"),
    [({"pack_tokens": 99}, "packing"), ({"objective": "dmd"}, "students")],
)
def test_unsupported_training_options_are_refused_without_loading_weights(tmp_path, options, feature):
    model = write_configs("LTX-2", tmp_path / "model")
    with pytest.raises(RequestError, match=rf"LTX-2 does not support {feature}: diffusers' .*Leave out --"):
        forecast(settings_for("unused", tmp_path / "run", model_path=model, dry_run=True, **options))


def test_rollouts_are_refused_without_loading_weights(tmp_path):
    model = write_configs("LTX-2", tmp_path / "model")
    with pytest.raises(RequestError, match="LTX-2 does not support rollouts: "):
        build("unused", tmp_path / "out", model_path=model, preprocess_task="ode_trajectory")


def test_wan_and_ltx2_refuse_each_others_datasets(root, tmp_path):
    build(root / "in", tmp_path / "wan", frame_buckets="1", **SIZE)
    with pytest.raises(RequestError, match="was made for LTX-2, and tiny is of the family Wan"):
        trained(root / "data", tmp_path / "run")
    with pytest.raises(RequestError, match=r"was made for Wan, and .* is of the family LTX-2"):
        trained(tmp_path / "wan", tmp_path / "run", model_path=root / "model")
    with pytest.raises(RequestError, match="would be made again with other settings"):
        build(root / "in", tmp_path / "wan", model_path=root / "model", frame_buckets="1", **SIZE)
