"""Tests of single-process training: optimisation, data order, held-out loss and invalid requests."""

import json
import math
import shutil

import pytest
import torch
from diffusers import WanTransformer3DModel

from fastvideo_core import open_dataset, write_rows
from fastvideo_core.errors import RequestError, WorkError
from tests.support import reference
from tests.support.datasets import build
from tests.support.training import (
    assert_identical,
    assert_same_update,
    column,
    forecast,
    settings_for,
    slow,
    steps_of,
    trained,
    weights,
)


def test_trainer_weights_and_ema_match_a_plain_diffusers_loop(data, tmp_path):
    options = {
        "train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_train_steps": 4,
        "max_grad_norm": 0.5,
        "weight_decay": 0.1,
    }
    lines = trained(data / "mixed", tmp_path / "plain", **options)
    trained(data / "mixed", tmp_path / "averaged", ema_decay=0.125, ema_start_step=2, **options)

    model = WanTransformer3DModel.from_pretrained(reference.T2V / "transformer")
    adam = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
    history = []
    for examples, line in zip(steps_of(settings_for(data / "mixed", tmp_path, **options)), lines, strict=True):
        outputs = [model(e.video.latents[None], e.video.timesteps, e.video.text[None]).sample[0] for e in examples]
        loss = sum((output - each.target).square().mean() for output, each in zip(outputs, examples, strict=True)) / 4
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assert (line["train_loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
        adam.step()
        adam.zero_grad()
        history.append({name: weight.detach().clone() for name, weight in model.named_parameters()})
    torch.testing.assert_close(weights(tmp_path / "plain/export"), history[3], atol=1e-4, rtol=0)
    # The decay is 1/10 in the average's first step. In its second it would be 2/11, which is over the limit of 1/8.
    third = {name: history[1][name] / 10 + 9 / 10 * history[2][name] for name in history[0]}
    average = {name: third[name] / 8 + 7 / 8 * history[3][name] for name in history[0]}
    torch.testing.assert_close(weights(tmp_path / "averaged/export"), average, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["full", slow("ops"), slow("block_skip")])
def test_gradient_accumulation_with_checkpointing_matches_one_large_batch(data, tmp_path, kind):
    trained(data / "mixed", tmp_path / "whole", train_batch_size=4)
    trained(data / "mixed", tmp_path / "parts", gradient_accumulation_steps=4, enable_gradient_checkpointing_type=kind)
    assert_same_update(tmp_path / "whole", tmp_path / "parts", reference.T2V)


def test_bf16_training_keeps_updates_too_small_for_bf16_weights(data, tmp_path):
    exact = trained(data / "t2v", tmp_path / "fp32", learning_rate=1e-6)
    rounded = trained(data / "t2v", tmp_path / "bf16", learning_rate=1e-6, mixed_precision="bf16")
    assert (
        column(exact, "train_loss")
        != column(rounded, "train_loss")
        == pytest.approx(column(exact, "train_loss"), rel=0.03)
    )
    change = weights(tmp_path / "bf16/export")["proj_out.weight"] - weights(reference.T2V)["proj_out.weight"]
    assert 5e-7 < change.abs().median() < change.abs().max() < 4e-6


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        slow("constant", [1] * 4),
        slow("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.5 + 0.5**1.5, 0.5, 0.5 - 0.5**1.5]),
    ],
)
def test_learning_rate_follows_its_warm_up_and_schedule(data, tmp_path, schedule, factors):
    lines = trained(data / "t2v", tmp_path, max_train_steps=6, lr_warmup_steps=2, lr_scheduler=schedule)
    assert column(lines, "learning_rate") == pytest.approx([1e-3 * factor for factor in (0.5, 1, *factors)])


def test_noise_and_caption_dropout_vary_across_epochs_and_repeats(data):
    examples = [
        each for step in steps_of(settings_for(f"{data}/one:2", "unused", cfg=0.5, max_train_steps=20)) for each in step
    ]
    assert len({float(each.target.sum()) for each in examples}) == 20
    assert {bool(each.video.text.any()) for each in examples} == {True, False}


@pytest.mark.parametrize("loader", ["map", "streaming"])
def test_epoch_includes_each_dataset_as_often_as_its_repeat_count(data, output, loader):
    build(data / "mixed-in", output, frame_buckets="1,5", samples_per_file=2)
    settings = settings_for(
        f"{data}/one:3,{output}/combined_parquet_dataset", "unused", loader=loader, max_train_steps=14
    )
    names = [each.name for step in steps_of(settings) for each in step]
    assert sorted(names[:7]) == sorted(names[7:]) == [*["0.mp4"] * 4, "1.mp4", "short.mp4", "single.mp4"]


def test_held_out_samples_are_never_trained_on_and_scoring_them_has_no_side_effects(data, tmp_path):
    options = {"held_out_samples": 1, "max_train_steps": 4}
    assert len({each.name for step in steps_of(settings_for(data / "t2v", "unused", **options)) for each in step}) == 2
    every_step = trained(data / "t2v", tmp_path / "often", held_out_steps=1, **options)
    at_end = trained(data / "t2v", tmp_path / "once", **options)
    assert_identical(tmp_path / "often", tmp_path / "once")
    assert [line.get("held_out_loss") for line in at_end] == [None, None, None, every_step[-1]["held_out_loss"]]
    frozen = trained(data / "t2v", tmp_path / "frozen", held_out_steps=1, learning_rate=0, **options)
    assert len(set(column(frozen, "held_out_loss"))) == 1
    assert len(set(column(every_step, "held_out_loss"))) == 4


def test_packing_keeps_every_sample_and_averages_the_loss_over_tokens(data, tmp_path):
    options = {"pack_tokens": 60, "max_train_steps": 30, "gradient_accumulation_steps": 2, "learning_rate": 0}
    steps = steps_of(settings_for(f"{data}/mixed,{data}/one:4", "unused", **options))
    shapes = [each.target.shape[1:] for step in steps for each in step]
    assert shapes.count((3, 4, 4)) / len(shapes) == pytest.approx(0.5, abs=0.1)
    assert set(shapes) == {(3, 4, 4), (3, 6, 6), (2, 6, 6), (1, 6, 6)}

    model = WanTransformer3DModel.from_pretrained(reference.T2V / "transformer").requires_grad_(False)
    lines = trained(f"{data}/mixed,{data}/one:4", tmp_path, **options | {"max_train_steps": 2})
    for examples, line in zip(steps, lines, strict=False):
        errors = [
            model(e.video.latents[None], e.video.timesteps, e.video.text[None]).sample[0] - e.target for e in examples
        ]
        assert 100 < sum(math.prod(each.shape[1:]) // 4 for each in errors) <= 120
        assert line["train_loss"] == pytest.approx(
            torch.cat([each.flatten() for each in errors]).square().mean().item(), rel=1e-4
        )


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ("t2v", {"model_path": "tiny-i2v"}, "holds t2v rows.* needs i2v"),
        ("i2v", {}, "holds i2v rows.* needs t2v"),
        ("ode", {}, "train with --objective ode_init"),
        ("t2v", {"objective": "ode_init"}, "--preprocess-task ode_trajectory"),
        ("ode", {"objective": "ode_init", "block_frames": 4}, "6 latent frames.* --num-latent-t 4"),
        ("ode", {"objective": "ode_init", "flow_shift": 8}, "no state at timestep 960"),
        ("one", {"held_out_samples": 1}, "left to train on"),
        ("mixed", {"pack_tokens": 20}, r"2 samples .* over --pack-tokens 20\. The longest is 0.mp4, with 27"),
        ("t2v", {"expert": "low"}, "one transformer"),
        ("t2v", {"sp_size": 2}, "does not divide the 1 ranks"),
        ("t2v:0", {}, "repeat count"),
    ],
)
def test_invalid_request_is_refused_before_anything_is_written(data, tmp_path, dataset, options, message):
    with pytest.raises(RequestError, match=message):
        trained(data / dataset, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_sequence_parallel_size_must_divide_the_attention_heads(data, tmp_path):
    with pytest.raises(RequestError, match=r"4 attention heads\. Use one of 1, 2, 4"):
        forecast(settings_for(data / "t2v", tmp_path / "run", sp_size=3, nproc_per_node=3))


@pytest.mark.parametrize(("component", "message"), [("vae", "another VAE"), ("text_encoder", "another text encoder")])
def test_dataset_from_a_different_encoder_is_refused(data, tmp_path, component, message):
    with pytest.raises(RequestError, match=message):
        trained(
            data / "t2v", tmp_path / "run", model_path=reference.altered(reference.T2V, tmp_path / "model", component)
        )


@pytest.mark.parametrize("change", [{"pos_embed_seq_len": 514}, {"in_channels": 48}, {"patch_size": [2, 2, 2]}])
def test_untrainable_architecture_is_refused_without_loading_weights(data, tmp_path, change):
    model = shutil.copytree(reference.I2V, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = model / "transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(RequestError, match="cannot be trained"):
        trained(data / "i2v", tmp_path / "run", model_path=model)


def test_dataset_with_a_failed_shard_is_refused_unless_allowed(data, tmp_path):
    build(data / "in", tmp_path / "data", samples_per_file=2, failing=["shard-00001"])
    with pytest.raises(RequestError, match=r"such as shard-00001.* --allow-failed-shards"):
        trained(tmp_path / "data", tmp_path / "run")
    assert (
        len(trained(tmp_path / "data", tmp_path / "data/combined_parquet_dataset/run", allow_failed_shards=True)) == 3
    )


def test_non_finite_loss_names_its_sample_and_keeps_the_last_checkpoint(data, tmp_path):
    rows = [
        {name: row[name] for name in ("id", "file_name", "vae_latent", "text_embedding")}
        for row in open_dataset(data / "t2v")
    ]
    write_rows(tmp_path / "rows.parquet", "t2v", rows)
    last = steps_of(settings_for(tmp_path / "rows.parquet", "unused"))[2][0].name
    write_rows(
        tmp_path / "rows.parquet",
        "t2v",
        [row | {"vae_latent": row["vae_latent"] * (1e30 if row["file_name"] == last else 1)} for row in rows],
    )
    with pytest.raises(WorkError, match=rf"not finite at step 3, on {last}\. "):
        trained(tmp_path / "rows.parquet", tmp_path / "run", checkpointing_steps=1)
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["checkpoint-1", "checkpoint-2"]
    assert not (tmp_path / "run/export").exists()


def test_checkpoints_not_written_by_fvflow_are_never_overwritten(data, tmp_path):
    (tmp_path / "checkpoints/checkpoint-5").mkdir(parents=True)
    with pytest.raises(RequestError, match="not written by fvflow"):
        trained(data / "t2v", tmp_path)


def test_a_single_rank_saves_and_resumes_without_torchs_warning(data, tmp_path, recwarn):
    for steps in (1, 2):
        trained(data / "t2v", tmp_path, max_train_steps=steps)
    assert not [warning for warning in recwarn if "torch.distributed" in str(warning.message)]


def test_non_finite_loss_gives_the_command_that_checks_its_dataset(data, tmp_path):
    with pytest.raises(WorkError, match="not finite") as raised:
        trained(data / "t2v", tmp_path, learning_rate=1e18)
    assert f"`fvflow verify {data / 't2v'}`" in str(raised.value)
