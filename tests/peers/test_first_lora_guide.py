"""Runs the first-LoRA guide exactly as printed, and loads the files that it ends with into DiffSynth-Studio."""

import json
import re
from dataclasses import replace

import torch
from PIL import Image
from safetensors.torch import save_file

from fastvideo_core import open_dataset
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.denoiser import DenoiserInput
from fastvideo_core.models.families import open_model
from fastvideo_core.models.lora.files import open_loras
from fastvideo_core.models.racing import Racer
from fastvideo_core.models.velocities import load_velocity_model
from tests.support import comfyui
from tests.support.diffsynth_wan import diffsynth
from tests.support.manual import run_shell, shell_blocks
from tests.support.media import textured, write_sample

LATENTS = torch.randn(16, 2, 4, 4, generator=torch.Generator().manual_seed(0))
TEXT = torch.randn(512, 32, generator=torch.Generator().manual_seed(1))
TIMESTEP = torch.tensor([900.0])


def write_users_files(home):
    comfy = comfyui.ComfyUi(home / "ComfyUI").with_two_experts()
    lightning = comfy.models / "loras/lightning"
    lightning.mkdir(parents=True)
    layer = "diffusion_model.blocks.0.self_attn.q"
    shapes = {f"{layer}.lora_down.weight": (2, 128), f"{layer}.lora_up.weight": (128, 2)}
    for seed, expert in enumerate(("high", "low")):
        save_file(comfyui.random_weights(shapes, seed), lightning / f"{expert}_noise_model.safetensors")
    (home / "rex/photos").mkdir(parents=True)
    for number in range(3):
        write_sample(home / "rex/clips", f"{number}.mp4", f"clip {number}", height=16, width=32)
        Image.fromarray(textured(number, 1, 32, 32)[0]).save(home / f"rex/photos/{number}.jpg")
        (home / f"rex/photos/{number}.txt").write_text(f"photo {number}")
    return comfy


@torch.no_grad()
def their_velocity(weights, lora=None):
    transformer = diffsynth().dit.WanModel(**comfyui.TRANSFORMER)
    transformer.load_state_dict(weights)
    wan = diffsynth().pipeline
    if lora:
        wan.WanVideoPipeline(device="cpu", torch_dtype=torch.float32).load_lora(transformer, str(lora))
    return wan.model_fn_wan_video(transformer, latents=LATENTS[None], timestep=TIMESTEP, context=TEXT[None])[0]


def test_guide_goes_from_comfyuis_folder_to_loras_that_diffsynth_loads_to_the_same_effect(tmp_path, services):
    comfy = write_users_files(tmp_path)
    script = "".join(shell_blocks("docs/guides/first-lora.md"))
    assert len(re.findall(r"(?m)^\w", script)) < 10
    result = run_shell(script, tmp_path, services)

    # The trial's rows are not encoded again, and the photos are larger than the clips.
    assert re.findall(r"Encoded: (vae \d, text \d)", result.stdout) == ["vae 4, text 4", "vae 2, text 2"]
    shapes = {tuple(row["vae_latent"].shape[1:]) for row in open_dataset(tmp_path / "runs/rex/dataset")}
    assert shapes == {(1, 4, 4), (3, 2, 4)}
    assert len(list(tmp_path.glob("videos/ohwx-*.mp4"))) == 2
    assert len(list(tmp_path.glob("more/export/*.safetensors"))) == 4

    shared = tmp_path / "rex-lora"
    assert "ohwx walks on a beach" in (shared / "README.md").read_text()
    for file in filter(lambda path: path.is_file(), shared.rglob("*")):
        assert tmp_path.name.encode() not in file.read_bytes()

    # Each shared file does in DiffSynth what the float32 snapshot of the best step does here.
    comparison = json.loads((tmp_path / "runs/rex/comparison/comparison.json").read_text())
    model = open_model(str(comfy.high), Cache())
    model = replace(model, loras=tuple(open_loras(comparison["best_snapshots"], Cache())))
    ours = load_velocity_model(model, "fp32", Racer(["stock"], Cache(), torch.device("cpu")))
    for expert, component, base in (("high", "transformer", comfy.high), ("low", "transformer_2", comfy.low)):
        step = comparison["experts"][expert]["best_step"]
        theirs = their_velocity(comfy.values[base], shared / f"rex_step{step}_{expert}_noise.safetensors")
        effect = theirs - their_velocity(comfy.values[base])
        error = ours(component, [DenoiserInput(LATENTS, TIMESTEP, TEXT)])[0] - theirs
        assert error.norm() < 0.01 * effect.norm()
