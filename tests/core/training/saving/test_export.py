"""Tests of the model and LoRA files that a training run exports."""

import filecmp
import os
import shutil

import pytest
import torch
from diffusers import WanImageToVideoPipeline, WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.denoiser import DenoiserInput
from fastvideo_core.models.families import open_model
from fastvideo_core.training.network import sharding
from fastvideo_core.training.optimiser import Optimiser
from fastvideo_core.training.saving import export
from fastvideo_core.training.saving.checkpoints import load_checkpoint
from fastvideo_core.training.saving.history import read_checkpoint
from tests.support import reference
from tests.support.training import CPU, settings_for, slow, trained, weights

TASKS = pytest.mark.parametrize(
    ("task", "model", "pipeline"),
    [slow("t2v", reference.T2V, WanPipeline), ("i2v", reference.I2V, WanImageToVideoPipeline)],
    ids=["t2v", "i2v"],
)


@TASKS
def test_export_loads_in_diffusers_and_copies_frozen_files_byte_for_byte(data, tmp_path, task, model, pipeline):
    model = shutil.copytree(model, tmp_path / "model")
    trained(data / task, tmp_path / "run", model_path=model, mixed_precision="bf16")
    weight = pipeline.from_pretrained(tmp_path / "run/export").transformer.proj_out.weight
    assert 0 < (weight - weights(model)["proj_out.weight"]).abs().max() < 4e-3
    scheduler = "scheduler/scheduler_config.json"
    encoder = "text_encoder/model.safetensors"
    assert (tmp_path / "run/export" / scheduler).read_bytes() == (model / scheduler).read_bytes()
    assert (tmp_path / "run/export" / encoder).read_bytes() == (model / encoder).read_bytes()


def test_large_export_is_sharded_into_files_that_diffusers_and_the_trainer_load(data, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "FILE_BYTES", 500_000)
    trained(data / "t2v", tmp_path / "split", max_train_steps=4, weight_only_checkpointing_steps=3)
    assert len(list((tmp_path / "split/export-3/transformer").glob("*.safetensors"))) > 2
    loaded = WanTransformer3DModel.from_pretrained(tmp_path / "split/export-3/transformer")
    torch.testing.assert_close(loaded.state_dict(), weights(plain / "export"), atol=0, rtol=0)
    first, second = (
        trained(data / "t2v", tmp_path / f"{at}", model_path=base, max_train_steps=1)[0]
        for at, base in enumerate((tmp_path / "split/export-3", plain / "export"))
    )
    assert first["train_loss"] == second["train_loss"]


@TASKS
@torch.no_grad()
def test_every_lora_export_format_matches_the_trainer_when_alpha_differs_from_rank(
    data, tmp_path, task, model, pipeline
):
    options = {"model_path": model, "lora_rank": 4, "lora_alpha": 12, "learning_rate": 1e-2}
    with torch.enable_grad():
        trained(data / task, tmp_path, **options)
    settings = settings_for(data / task, tmp_path, **options)
    denoiser = sharding.load(settings, open_model(str(model), Cache()), "transformer", CPU)
    tensors = Optimiser(sharding.named_weights(denoiser), settings.with_method_defaults()).tensors()
    load_checkpoint(read_checkpoint(f"{tmp_path}/checkpoints/checkpoint-3"), tensors, CPU)
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(1, 36 if task == "i2v" else 16, 3, 4, 4, generator=generator)
    text = torch.randn(1, 512, 32, generator=generator)
    image = torch.randn(1, 17, 32, generator=generator) if task == "i2v" else None
    timestep = torch.tensor([700.0])
    (expected,) = denoiser([DenoiserInput(latents[0], timestep, text[0], None if image is None else image[0])])

    def output(loaded):
        return loaded.transformer(latents, timestep, text, image).sample[0]

    # The merged export matches the trainer, and the base model does not.
    assert (output(pipeline.from_pretrained(model)) - expected).abs().max() > 0.1
    reference.assert_close(output(pipeline.from_pretrained(tmp_path / "export")), expected)

    # Both LoRA files match the trainer too. The ComfyUI file has a third key per layer, its alpha.
    layers = 3 * (12 if task == "i2v" else 10)
    for name, keys in (("pytorch_lora_weights.safetensors", 2), ("comfyui_lora.safetensors", 3)):
        loaded = pipeline.from_pretrained(model)
        loaded.load_lora_weights(tmp_path / "export", weight_name=name)
        reference.assert_close(output(loaded), expected)
        ups = [weight for key, weight in loaded.transformer.named_parameters() if "lora_B" in key]
        assert sum(bool(weight.any()) for weight in ups) == layers == len(load_file(tmp_path / "export" / name)) / keys
    comfyui = load_file(tmp_path / "export/comfyui_lora.safetensors")
    assert comfyui["diffusion_model.blocks.2.self_attn.o.alpha"] == 12
    assert comfyui["diffusion_model.blocks.0.ffn.0.lora_up.weight"].shape == (256, 4)


def test_only_trainable_weights_are_kept_in_fp32(data):
    settings = settings_for(data / "t2v", "unused", lora_rank=2, mixed_precision="bf16")
    blocks = sharding.load(settings, open_model("tiny", Cache()), "transformer", CPU).blocks
    kinds = {("lora_" in name, weight.requires_grad, weight.dtype) for name, weight in blocks.named_parameters()}
    assert kinds == {(True, True, torch.float32), (False, False, torch.bfloat16)}


@pytest.mark.parametrize(
    ("expert", "changed", "kept"),
    [slow("high", "transformer", "transformer_2"), ("low", "transformer_2", "transformer")],
)
def test_training_one_expert_leaves_the_other_unchanged_in_the_export(
    data, two_experts, tmp_path, expert, changed, kept
):
    with pytest.raises(RequestError, match="--expert high or --expert low"):
        trained(data / "t2v", tmp_path, model_path=two_experts)
    trained(data / "t2v", tmp_path, model_path=two_experts, expert=expert)
    loaded = WanPipeline.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(getattr(loaded, kept).state_dict(), weights(two_experts, kept), atol=0, rtol=0)
    change = getattr(loaded, changed).proj_out.weight - weights(two_experts, changed)["proj_out.weight"]
    assert 0 < change.abs().max() < 4e-3


@pytest.mark.parametrize("options", [slow({}), {"lora_rank": 2}], ids=["full", "lora"])
def test_exported_file_permissions_follow_the_umask(data, tmp_path, options):
    model = shutil.copytree(reference.T2V, tmp_path / "model")
    for path in model.rglob("*.safetensors"):
        path.chmod(0o600)
    before = os.umask(0o027)
    try:
        trained(data / "t2v", tmp_path / "run", model_path=model, **options)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("run/export/**/*.*")} == {0o640}


def test_adapter_only_export_can_be_merged_later(data, tmp_path):
    with pytest.raises(RequestError, match=r"is for a LoRA\. Give --lora-rank"):
        trained(data / "t2v", tmp_path, export_adapter_only=True)
    lines = trained(data / "t2v", tmp_path, export_adapter_only=True, lora_rank=2)
    adapter_files = {path.name: load_file(path) for path in tmp_path.glob("export/**/*.safetensors")}
    assert adapter_files.keys() == {"pytorch_lora_weights.safetensors", "comfyui_lora.safetensors"}
    with pytest.raises(RequestError, match="repeat its `fvflow train` command without --export-adapter-only"):
        open_model(str(tmp_path / "export"), Cache())
    assert trained(data / "t2v", tmp_path, lora_rank=2) == lines
    open_model(str(tmp_path / "export"), Cache()).check_complete()
    torch.testing.assert_close(
        adapter_files, {name: load_file(tmp_path / "export" / name) for name in adapter_files}, atol=0, rtol=0
    )


def test_training_a_lora_again_gives_the_same_bytes(data, tmp_path):
    """The keys of its stored videos hold the file's digest."""
    for run in ("a", "b"):
        trained(data / "t2v", tmp_path / run, lora_rank=2, export_adapter_only=True, max_train_steps=1)
    for name in ("pytorch_lora_weights.safetensors", "comfyui_lora.safetensors"):
        assert filecmp.cmp(tmp_path / "a/export" / name, tmp_path / "b/export" / name, shallow=False)
