"""Writes a LoRA in each trainer's file format, and samples with diffusers' pipeline as a reference."""

import re
from unittest import mock

import numpy as np
import peft
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from safetensors.torch import save_file

from fastvideo_core import generate_from_prompts
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.models.defaults import ENGLISH_NEGATIVE_PROMPT
from fastvideo_core.models.tiny.demo import random_scene
from tests.support import reference
from tests.support.datasets import build
from tests.support.training import trained

# Maps diffusers' layer names to those in Wan's own model.py.
ORIGINAL = {
    "attn1.to_q": "self_attn.q",
    "attn1.to_k": "self_attn.k",
    "attn1.to_v": "self_attn.v",
    "attn1.to_out.0": "self_attn.o",
    "attn2.to_q": "cross_attn.q",
    "attn2.to_k": "cross_attn.k",
    "attn2.to_v": "cross_attn.v",
    "attn2.to_out.0": "cross_attn.o",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
}
FORMATS = ("diffusers", "diffusers_with_alpha", "peft", "comfyui", "kohya", "ai_toolkit")
SIZE = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 3}
AS_IN_DIFFUSERS = {"solver": "scheduler", "negative_prompt": ENGLISH_NEGATIVE_PROMPT}  # as `pipeline_frames` samples


def random_lora(rank=4, seed=0, layers=tuple(ORIGINAL)):
    """Return random (down, up) matrices for the tiny transformer, by layer name."""
    transformer = WanTransformer3DModel.from_pretrained(reference.T2V / "transformer")
    random = torch.Generator()
    random.manual_seed(seed)
    return {
        name: tuple(
            0.1 * torch.randn(shape, generator=random)
            for shape in ((rank, layer.in_features), (layer.out_features, rank))
        )
        for name, layer in transformer.named_modules()
        if name.endswith(layers)
    }


def write_lora(folder, pairs, alpha, format):
    """Write a LoRA that changes each weight by alpha / rank * up @ down, and return the path for --lora."""
    folder.mkdir(parents=True, exist_ok=True)
    rank = len(next(iter(pairs.values()))[0])
    tensors = {}
    if format == "peft":
        config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(pairs))
        model = peft.get_peft_model(WanTransformer3DModel.from_pretrained(reference.T2V / "transformer"), config)
        for layer, (down, up) in pairs.items():
            module = model.base_model.model.get_submodule(layer)
            module.lora_A.default.weight.data = down
            module.lora_B.default.weight.data = up
        model.save_pretrained(folder)
        return folder
    for layer, (down, up) in pairs.items():
        original = re.sub(r"(?<=\d\.)[a-z].*", lambda match: ORIGINAL[match[0]], layer, count=1)
        if format in ("comfyui", "kohya"):
            name = f"diffusion_model.{original}" if format == "comfyui" else f"lora_unet_{original.replace('.', '_')}"
            tensors |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
            tensors[f"{name}.alpha"] = torch.tensor(alpha)
        else:
            name = f"diffusion_model.{original}" if format == "ai_toolkit" else f"transformer.{layer}"
            scale = 1 if format == "diffusers_with_alpha" else alpha / rank
            tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": scale * up}
    if format == "diffusers_with_alpha":
        config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(pairs)).to_dict()
        layers = {name.removeprefix("transformer."): each for name, each in tensors.items()}
        WanPipeline.save_lora_weights(folder, layers, transformer_lora_adapter_metadata=config)
        return folder / "pytorch_lora_weights.safetensors"
    save_file(tensors, folder / "lora.safetensors")
    return folder / "lora.safetensors"


def pipeline_frames(pipeline, prompt, seed, **options):
    """Sample a video with a diffusers pipeline, and return it as uint8 [T, H, W, 3]."""
    given = SIZE | {"negative_prompt": ENGLISH_NEGATIVE_PROMPT, "guidance_scale": 6} | options
    pipeline.set_progress_bar_config(disable=True)
    frames = pipeline(prompt=prompt, generator=torch.Generator().manual_seed(seed), **given).frames[0]
    return (frames * 255).round().astype(np.uint8)


def generated_frames(output_dir, **options):
    """Run `generate`, and return each video's frames as they were before mp4 encoding."""
    written = []

    def encode(frames, fps, sound):
        written.append(np.array(frames))
        return encode_mp4(frames, fps, sound=sound)

    with mock.patch("fastvideo_core.sampling.sampler.encode_mp4", encode):
        generate_from_prompts({"model_path": "tiny", "prompt": "a red disc", "output_dir": output_dir} | SIZE | options)
    return written


def assert_same_frames(ours, theirs):
    """Assert that under 2% of the pixel values differ, and each by at most one level."""
    assert np.abs(ours.astype(int) - theirs).max() <= 1
    assert (ours != theirs).mean() < 0.02


def differ(first, second):
    return np.abs(first.astype(int) - second).mean() > 1


def overfitted_run(root):
    """Train a LoRA that first learns the red cast of all clips and then memorises its two training clips."""
    random = np.random.default_rng(0)
    (root / "in").mkdir()
    for number in range(8):
        scene = random_scene(random, ["rings"])
        (root / f"in/{number}.mp4").write_bytes(
            encode_mp4((0.8 * scene.render(5, 32) + (50, 0, 0)).astype(np.uint8), 16)
        )
        (root / f"in/{number}.txt").write_text(scene.caption)
    build(root / "in", root / "data", num_frames=5)
    options = {"lora_rank": 32, "train_batch_size": 2, "training_cfg_rate": 0, "flow_shift": 5, "held_out_samples": 6}
    steps = {"max_train_steps": 420, "snapshot_steps": 30, "lr_warmup_steps": 150, "lr_scheduler": "linear"}
    trained(root / "data", root / "run", learning_rate=8e-3, variants="stock", **options, **steps)
    return root / "run"
