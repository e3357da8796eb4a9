"""Tests of generating with LoRAs from other trainers, checked against diffusers and against merged weights."""

import shutil

import numpy as np
import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors.torch import load_file, save_file

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.command_settings import GenerationSettings
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.families import DEFAULT_FAMILY
from tests.support import reference
from tests.support.loras import (
    AS_IN_DIFFUSERS,
    FORMATS,
    assert_same_frames,
    differ,
    generated_frames,
    pipeline_frames,
    random_lora,
    write_lora,
)
from tests.support.published import edit_weights, write_published

ALPHA = 2.0


@pytest.fixture(scope="module")
def pairs():
    """Return a random LoRA as a mapping from layer name to its (down, up) matrices."""
    return random_lora()


def changed_model(folder, changes):
    """Copy the tiny model and add `changes` to its transformer's weights."""
    shutil.copytree(reference.T2V, folder)
    edit_weights(
        folder / "transformer",
        lambda weights: weights | {name: weights[name].float() + changes[name] for name in changes},
    )
    return folder


@pytest.fixture(scope="module")
def base_and_merged(pairs, tmp_path_factory):
    """Return the frames from the base model and from a copy with the LoRA merged into its weights."""
    root = tmp_path_factory.mktemp("merged")
    merged = changed_model(
        root / "model", {f"{name}.weight": ALPHA / 4 * up @ down for name, (down, up) in pairs.items()}
    )
    base = generated_frames(root)[0]
    adapted = generated_frames(root, model_path=merged)[0]
    assert differ(base, adapted)
    return base, adapted


@pytest.mark.parametrize("format", FORMATS)
def test_strength_0_gives_the_base_model_and_strength_1_the_merged_model(tmp_path, pairs, base_and_merged, format):
    lora = write_lora(tmp_path / "lora", pairs, ALPHA, format)
    assert np.array_equal(generated_frames(tmp_path, lora=f"{lora}:0")[0], base_and_merged[0])
    assert_same_frames(generated_frames(tmp_path, lora=lora)[0], base_and_merged[1])


def test_two_weighted_loras_match_the_diffusers_pipeline(tmp_path, pairs):
    first = write_lora(tmp_path / "a", pairs, ALPHA, "kohya")
    second = write_lora(
        tmp_path / "b", random_lora(2, seed=1, layers=("attn1.to_v", "ffn.net.2")), 8.0, "diffusers_with_alpha"
    )
    pipeline = WanPipeline.from_pretrained(reference.T2V)
    plain = pipeline_frames(pipeline, "a red disc", 7)
    pipeline.load_lora_weights(first, adapter_name="a")
    pipeline.load_lora_weights(second, adapter_name="b")
    pipeline.set_adapters(["a", "b"], [0.5, -0.25])
    ours = generated_frames(tmp_path, lora=[f"{first}:0.5", f"{second}:-.25"], seed=7, num_videos=2)
    for frames, seed in zip(ours, (7, 8), strict=True):
        assert_same_frames(frames, pipeline_frames(pipeline, "a red disc", seed))
    assert differ(ours[0], plain)


def test_full_weight_differences_in_an_extracted_lora_are_applied(tmp_path):
    generator = torch.Generator().manual_seed(0)
    keys = {
        "blocks.1.norm3.diff": ("blocks.1.norm2.weight", [96]),
        "blocks.0.self_attn.norm_q.diff": ("blocks.0.attn1.norm_q.weight", [96]),
        "blocks.2.ffn.2.diff_b": ("blocks.2.ffn.net.2.bias", [96]),
        "blocks.0.diff_m": ("blocks.0.scale_shift_table", [1, 6, 96]),
        "head.head.diff": ("proj_out.weight", [64, 96]),
        "patch_embedding.diff_b": ("patch_embedding.bias", [96]),
    }
    values = {key: 0.1 * torch.randn(shape, generator=generator) for key, (_, shape) in keys.items()}
    save_file({f"diffusion_model.{key}": 2 * each for key, each in values.items()}, tmp_path / "x.safetensors")
    merged = changed_model(tmp_path / "model", {keys[key][0]: each for key, each in values.items()})
    ours = generated_frames(tmp_path, lora=f"{tmp_path}/x.safetensors:0.5")[0]
    assert_same_frames(ours, generated_frames(tmp_path, model_path=merged)[0])


def test_original_weight_names_round_trip_through_the_diffusers_converter():
    names = list(WanTransformer3DModel.from_pretrained(reference.I2V / "transformer").state_dict())
    converted = convert_wan_transformer_to_diffusers({DEFAULT_FAMILY.original_name(name): name for name in names})
    assert converted == {name: name for name in names}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tensors: tensors | {"lora_unet_blocks_9_ffn_0.lora_up.weight": torch.ones(1)},
            "1 keys .* match nothing .*blocks_9",
        ),
        (lambda tensors: tensors | {"lora_unet_blocks_0_ffn_0.on_input": torch.ones(1)}, "match nothing .*on_input"),
        (lambda tensors: tensors | {"lora_unet_blocks_0_ffn_0.dora_scale": torch.ones(7, 1)}, "another size"),
        (lambda tensors: tensors | {"lora_te_layer_0.lora_down.weight": torch.ones(1)}, "match nothing .*lora_te"),
        (lambda tensors: tensors | {"lora_unet_blocks_0_ffn_0.lora_up.weight": torch.ones(9, 4)}, "another size"),
        (
            lambda tensors: {key: tensors[key] for key in tensors if "0_ffn_0.lora_up" not in key},
            "only a part of blocks.0.ffn",
        ),
    ],
)
def test_lora_with_an_unusable_key_is_refused_even_at_strength_0(tmp_path, pairs, change, message):
    save_file(change(load_file(file := write_lora(tmp_path, pairs, ALPHA, "kohya"))), file)
    with pytest.raises(RequestError, match=message):
        generated_frames(tmp_path / "out", lora=f"{file}:0")
    assert not list(tmp_path.glob("out/*"))


def test_invalid_lora_files_are_refused_with_the_reason(tmp_path, pairs):
    torch.save({"a": torch.ones(1)}, tmp_path / "old.pt")
    whole = write_lora(tmp_path / "two", pairs, ALPHA, "kohya")
    (tmp_path / "two/cut.safetensors").write_bytes(whole.read_bytes()[:-9])
    for given, message in {
        "old.pt": "never loaded",
        "two/cut.safetensors": "cut short",
        "two": "several files .cut.safetensors, lora.safetensors",
        "absent.safetensors": "no LoRA at",
    }.items():
        with pytest.raises(RequestError, match=message):
            generated_frames(tmp_path / "out", lora=tmp_path / given)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("owner/name", "owner/name"),
        ("owner/name@v2/sub/a b.safetensors:0.5:low", "owner/name@v2/sub/a b.safetensors:0.5:low"),
        ("https://huggingface.co/owner/name/blob/main/a.safetensors", "owner/name@main/a.safetensors"),
        ("loras/a.safetensors:1", "{}/loras/a.safetensors:1"),
        ("here/name", "{}/here/name"),
        ("s3://bucket/a.safetensors:.5", "s3://bucket/a.safetensors:.5"),
    ],
)
def test_lora_argument_is_normalised_to_a_path_url_or_hub_id(tmp_path, monkeypatch, given, stored):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    settings = GenerationSettings.parse({"model_path": "tiny", "output_dir": "o", "prompt": "a", "lora": given})
    assert settings.lora == (stored.format(tmp_path),)


def test_high_and_low_noise_loras_each_apply_to_their_own_expert(tmp_path, pairs):
    model = write_published(tmp_path / "model", "2.2-t2v")
    high = write_lora(tmp_path / "a", pairs, ALPHA, "comfyui")
    low = write_lora(tmp_path / "b", random_lora(seed=1), ALPHA, "comfyui")
    pipeline = WanPipeline.from_pretrained(model, dtype=torch.float32)
    options = {"guidance_scale": 4, "guidance_scale_2": 3}
    pipeline.load_lora_weights(high, adapter_name="high")
    pipeline.load_lora_weights(low, adapter_name="low", load_into_transformer_2=True)
    loras = [f"{high}:high", f"{low}:1:low"]
    ours = generated_frames(tmp_path, model_path=model, lora=loras, **AS_IN_DIFFUSERS, **options)[0]
    assert_same_frames(ours, pipeline_frames(pipeline, "a red disc", 42, **options))


@pytest.mark.slow
def test_lora_loads_from_object_storage(tmp_path, bucket, pairs, base_and_merged):
    for file in write_lora(tmp_path / "lora", pairs, ALPHA, "peft").glob("adapter_*"):
        Storage(bucket).upload(file, file.name)
    assert_same_frames(generated_frames(tmp_path, lora=bucket)[0], base_and_merged[1])
