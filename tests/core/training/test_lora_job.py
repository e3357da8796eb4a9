"""Snapshots, chosen layers, other trainers' LoRAs as a start, epochs, and a pair for two experts."""

import json
import shutil

import numpy as np
import pytest
import torch
from diffusers import WanPipeline
from safetensors import safe_open
from safetensors.torch import load_file

from fastvideo_core import compare_snapshots, generate_videos, train_model
from fastvideo_core.errors import RequestError
from fastvideo_core.report.status import folder_status
from tests.support import reference
from tests.support.datasets import build
from tests.support.loras import (
    AS_IN_DIFFUSERS,
    assert_same_frames,
    differ,
    generated_frames,
    pipeline_frames,
    random_lora,
    write_lora,
)
from tests.support.published import write_published
from tests.support.training import column, forecast, interrupted_in_step, metrics, on_ranks, settings_for, trained

FILES = {"pytorch_lora_weights.safetensors", "comfyui_lora.safetensors"}


def changes(export, name="pytorch_lora_weights.safetensors"):
    tensors = load_file(export / name)
    layers = [key.removesuffix(".lora_A.weight") for key in tensors if "lora_A" in key]
    return {
        each.removeprefix("transformer."): tensors[f"{each}.lora_B.weight"] @ tensors[f"{each}.lora_A.weight"]
        for each in layers
    }


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    root = tmp_path_factory.mktemp("lora")
    build(data / "in", root / "data", trigger_word="ohwx")
    options = {"lora_rank": 4, "lora_alpha": 2, "learning_rate": 0.03, "max_train_steps": 5, "checkpointing_steps": 2}
    trained(root / "data", root / "run", **options)
    return root / "run"


def test_a_snapshot_is_the_lora_alone_and_each_file_says_what_it_is(run):
    assert sorted(path.name for path in run.glob("export*")) == ["export", "export-2", "export-4"]
    assert {path.name for path in (run / "export-4").iterdir()} == {*FILES, "fvflow.json"}
    assert (run / "export/model_index.json").exists()
    for name in FILES:
        with safe_open(run / "export-4" / name, "pt") as file:
            assert file.metadata().items() >= {"base_model": "tiny", "trigger_word": "ohwx", "step": "4"}.items()


def test_our_own_files_at_strength_1_give_the_merged_export(run, tmp_path, caplog):
    merged = generated_frames(tmp_path, model_path=run)[0]
    base = generated_frames(tmp_path)[0]
    assert differ(merged, base)
    assert "lack the trigger word 'ohwx'" in caplog.text
    for name in FILES:
        assert_same_frames(generated_frames(tmp_path / name, lora=run / "export" / name)[0], merged)
        assert np.array_equal(generated_frames(tmp_path / name, lora=f"{run}/export/{name}:0")[0], base)


def test_a_snapshot_serves_as_a_model_for_generate_and_validate(run, tmp_path):
    pipeline = WanPipeline.from_pretrained(reference.T2V)
    pipeline.load_lora_weights(run / "export-2")
    ours = generated_frames(tmp_path, model_path=run / "export-2", prompt="[trigger] moves")[0]
    assert_same_frames(ours, pipeline_frames(pipeline, "ohwx moves", 42))
    options = {"num_inference_steps": 2, "max_samples": 1, "compare_with_base": True}
    scores = generate_videos({"model_path": run / "export-2", "output_dir": tmp_path / "v", **options})
    assert scores.ssim_mean != scores.base_ssim_mean
    with pytest.raises(RequestError, match="give its base model and --init-lora"):
        trained(run.parent / "data", tmp_path / "on", model_path=run / "export-2")


def test_a_merged_export_of_a_step_stays_merged_when_the_run_goes_on_with_snapshots(data, tmp_path):
    trained(data / "t2v", tmp_path, lora_rank=2, max_train_steps=2, weight_only_checkpointing_steps=2)
    trained(data / "t2v", tmp_path, lora_rank=2, max_train_steps=4, snapshot_steps=2)
    assert [(tmp_path / f"export-{step}/model_index.json").exists() for step in (2, 4)] == [True, False]


@pytest.mark.parametrize(
    ("chosen", "layers"),
    [
        ("feed_forward", {f"blocks.{at}.ffn.net.{end}" for at in range(3) for end in ("0.proj", "2")}),
        (
            "blocks.[12].attn1.to_q,2.ffn",
            {"blocks.1.attn1.to_q", "blocks.2.attn1.to_q", "blocks.2.ffn.net.0.proj", "blocks.2.ffn.net.2"},
        ),
    ],
)
def test_only_the_chosen_layers_are_adapted(data, tmp_path, chosen, layers):
    trained(data / "t2v", tmp_path, lora_layers=chosen, max_train_steps=1)
    assert {name for name, change in changes(tmp_path / "export").items() if change.any()} == layers
    assert changes(tmp_path / "export").keys() == layers


@pytest.mark.parametrize(("options", "rank", "alpha"), [({}, 4, 2), ({"lora_rank": 6}, 6, 6)])
def test_a_run_begins_where_someone_elses_lora_ended(data, tmp_path, options, rank, alpha):
    pairs = random_lora(layers=("attn1.to_q", "ffn.net.2"))
    file = write_lora(tmp_path, pairs, 2.0, "kohya")
    trained(data / "t2v", tmp_path / "run", init_lora=file, learning_rate=0, max_train_steps=1, **options)
    found = changes(tmp_path / "run/export")
    for layer, change in found.items():
        down, up = pairs.get(layer, (torch.zeros(1, change.shape[1]), torch.zeros(len(change), 1)))
        torch.testing.assert_close(change, 0.5 * up @ down)
    with safe_open(tmp_path / "run/export/comfyui_lora.safetensors", "pt") as stored:
        assert json.loads(stored.metadata()["fvflow"]).items() >= {"rank": rank, "alpha": alpha}.items()


@pytest.mark.slow
def test_each_of_two_ranks_takes_its_own_part_of_the_lora(data, tmp_path):
    file = write_lora(tmp_path, random_lora(3), 2.0, "comfyui")
    options = {"init_lora": file, "lora_layers": "blocks.*", "max_train_steps": 2}
    on_ranks(2, settings_for(data / "t2v", tmp_path / "two", **options))
    trained(data / "t2v", tmp_path / "one", train_batch_size=2, **options)
    torch.testing.assert_close(changes(tmp_path / "two/export"), changes(tmp_path / "one/export"), atol=1e-4, rtol=0)


def test_a_run_from_a_lora_resumes_and_notices_another_file(data, tmp_path):
    file = write_lora(tmp_path, random_lora(), 2.0, "comfyui")
    with interrupted_in_step(2):
        trained(data / "t2v", tmp_path / "run", init_lora=file)
    moved = shutil.copy(file, tmp_path / "moved.safetensors")
    assert train_model(settings_for(data / "t2v", tmp_path / "run", init_lora=moved)).resumed_from == 2
    write_lora(tmp_path, random_lora(seed=1), 2.0, "comfyui")
    with pytest.raises(RequestError, match="--init-lora is another file"):
        trained(data / "t2v", tmp_path / "run", init_lora=file, max_train_steps=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_rank": 2}, "has rank 4. Leave out --lora-rank"),
        ({"lora_layers": "feed_forward"}, "would not train. Leave out --lora-layers"),
        ({"lora_layers": "attention"}, "names no layer. Choose from self_attention"),
    ],
)
def test_a_lora_that_the_run_could_not_hold_is_refused(data, tmp_path, options, message):
    with pytest.raises(RequestError, match=message):
        trained(data / "t2v", tmp_path / "run", init_lora=write_lora(tmp_path, random_lora(), 2.0, "kohya"), **options)


def test_epochs_count_the_repeats_and_the_batch(data, tmp_path):
    options = {"max_train_epochs": 2, "snapshot_epochs": 1, "lora_rank": 2, "train_batch_size": 2}
    assert forecast(settings_for(f"{data}/t2v:2", tmp_path, **options))["steps"] == 6  # 2 x 3 x 2 / 2
    assert column(trained(f"{data}/t2v:2", tmp_path, **options), "step")[-1] == 6
    assert sorted(path.name for path in tmp_path.glob("export-*")) == ["export-3", "export-6"]
    assert train_model(settings_for(f"{data}/t2v:2", tmp_path, **options)).resumed_from == 6


def test_one_command_trains_a_pair_and_resumes_within_its_second_run(data, tmp_path):
    model = write_published(tmp_path / "model", "2.2-t2v")
    build(data / "in", tmp_path / "data", model_path=model)
    options = {"model_path": model, "lora_rank": 2, "learning_rate": 0.03, "max_train_steps": 2}
    trained(tmp_path / "data", tmp_path / "alone", expert="low", export_adapter_only=True, **options)
    trained(tmp_path / "data", tmp_path / "run/high", expert="high", export_adapter_only=True, **options)
    with interrupted_in_step(1):
        trained(tmp_path / "data", tmp_path / "run", **options)
    assert folder_status(str(tmp_path / "run")).state == "incomplete"
    summary = train_model(settings_for(tmp_path / "data", tmp_path / "run", **options))
    assert [summary.experts[each]["resumed_from"] for each in ("high", "low")] == [2, 1]
    assert column(metrics(tmp_path / "run/low"), "train_loss") == column(metrics(tmp_path / "alone"), "train_loss")

    export = tmp_path / "run/export"
    assert {path.name for path in export.glob("*.safetensors")} == {
        f"{at}_noise_{name}" for at in ("high", "low") for name in FILES
    }
    pipeline = WanPipeline.from_pretrained(model, dtype=torch.float32)
    guidance = {"guidance_scale": 4, "guidance_scale_2": 3}
    pipeline.load_lora_weights(export / "high_noise_comfyui_lora.safetensors", "high")
    pipeline.load_lora_weights(export / "low_noise_comfyui_lora.safetensors", "low", load_into_transformer_2=True)
    ours = generated_frames(tmp_path, model_path=tmp_path / "run", **AS_IN_DIFFUSERS, **guidance)[0]
    assert_same_frames(ours, pipeline_frames(pipeline, "a red disc", 42, **guidance))

    train_model(
        settings_for(
            tmp_path / "data",
            tmp_path / "on",
            model_path=model,
            init_lora=tmp_path / "run",
            learning_rate=0,
            max_train_steps=1,
        )
    )
    for expert in ("high", "low"):
        torch.testing.assert_close(
            changes(tmp_path / f"on/{expert}/export"), changes(tmp_path / f"run/{expert}/export")
        )


@pytest.mark.slow
def test_a_pair_whose_restart_was_stopped_never_mixes_the_new_expert_with_the_old(data, tmp_path):
    model = write_published(tmp_path / "model", "2.2-t2v")
    build(data / "in", tmp_path / "data", model_path=model)
    options = {"model_path": model, "lora_rank": 2, "max_train_steps": 2, "snapshot_steps": 1}
    train_model(settings_for(tmp_path / "data", tmp_path / "run", **options))
    restart = settings_for(tmp_path / "data", tmp_path / "run", **options | {"lora_rank": 4, "on_change": "restart"})
    with interrupted_in_step(1):
        train_model(restart)
    with pytest.raises(RequestError, match="low-noise LoRA is still the earlier one"):
        generated_frames(tmp_path, model_path=tmp_path / "run", **AS_IN_DIFFUSERS)
    train_model(restart)
    assert compare_snapshots({"run": tmp_path / "run", "prompt": "a disc", "num_inference_steps": 1}).generated == 3
