"""Runs exported workflows in ComfyUI itself, whose source is in the folder that FVFLOW_TEST_COMFYUI names."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file, save_file
from transformers import UMT5Config, UMT5EncoderModel

from fastvideo_core import GenerationSettings, compare_snapshots, train_model
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families.wan.names import original_name
from fastvideo_core.sampling import student
from fastvideo_core.sampling.origins import open_trained
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.sampler import Sampler
from tests.support import reference
from tests.support.datasets import build
from tests.support.manual import PROJECT
from tests.support.media import sidecar_folder
from tests.support.published import edit_json, write_published
from tests.support.sharing import Exported
from tests.support.training import settings_for

COMFYUI = os.environ.get("FVFLOW_TEST_COMFYUI")
TRAINING = {"learning_rate": 0.01, "max_train_steps": 2, "variants": "stock"}
LORA = {"lora_rank": 2, "lora_alpha": 6, "export_adapter_only": True}
VIDEO = {"prompt": "a red disc", "negative_prompt": "stripes", "seed": 5, "solver": "euler", "num_inference_steps": 5}
VIDEO |= {"flow_shift": 5, "guidance_scale": 3}

pytestmark = pytest.mark.skipif(not COMFYUI, reason="FVFLOW_TEST_COMFYUI is not set")


def write_wide_model(folder, experts):
    """Write a small Wan with the sizes that ComfyUI takes for granted."""
    shutil.copytree(reference.T2V, folder)
    sizes = {"num_attention_heads": 1, "attention_head_dim": 128, "text_dim": 4096, "freq_dim": 256, "num_layers": 1}
    config = WanTransformer3DModel.load_config(folder / "transformer") | sizes | {"rope_max_seq_len": 1024}
    torch.manual_seed(0)
    for component in ("transformer", "transformer_2")[:experts]:
        WanTransformer3DModel.from_config(config).save_pretrained(folder / component)
    encoder = UMT5Config.from_pretrained(folder / "text_encoder", d_model=4096, d_ff=8, num_layers=1)
    UMT5EncoderModel(encoder).save_pretrained(folder / "text_encoder")
    if experts == 2:
        edit_json(folder / "model_index.json", transformer_2=["diffusers", "WanTransformer3DModel"])
        edit_json(folder / "model_index.json", boundary_ratio=0.875)
    return folder


def install(exported, models):
    """Make a folder of ComfyUI's models, with the exported weights and an empty file for each other model."""
    folders = {
        "UNETLoader": "diffusion_models",
        "LoraLoaderModelOnly": "loras",
        "CLIPLoader": "text_encoders",
        "VAELoader": "vae",
        "CLIPVisionLoader": "clip_vision",
    }
    for kind, folder in folders.items():
        (models / folder).mkdir(parents=True)
        for name, *_ in exported.widgets(kind):
            (models / folder / name).touch()
            if name in exported.summary.weights:
                shutil.copy(exported.folder / name, models / folder / name)
    return {
        "workflow": str(exported.folder / exported.summary.workflow),
        "models": str(models),
        "result": str(models.parent / "result.json"),
    }


def run_in_comfyui(jobs):
    packages = [COMFYUI, PROJECT / ".venv/peer-packages"]
    command = [sys.executable, Path(__file__).with_name("comfyui_jobs.py"), json.dumps(jobs)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, packages))}
    subprocess.run(command, cwd=COMFYUI, env=environment, check=True)
    return [json.loads(Path(job["result"]).read_text()) for job in jobs]


def sampled_in_comfyui(exported, base, tmp_path, prompts):
    """Give ComfyUI the base model's transformers and the prompts' embeddings, and run the exported workflow."""
    job = install(exported, tmp_path / "models") | {"texts": str(tmp_path / "texts.safetensors")}
    for (name, _), component in zip(exported.widgets("UNETLoader"), ("transformer", "transformer_2"), strict=False):
        if name not in exported.summary.weights:
            weights = load_file(base / component / "diffusion_pytorch_model.safetensors")
            renamed = {original_name(key): weight for key, weight in weights.items()}
            save_file(renamed, tmp_path / "models/diffusion_models" / name)
    texts = {text: reference.text(text, base) for text in prompts}
    padded = {text: torch.nn.functional.pad(each, (0, 0, 0, 512 - len(each))) for text, each in texts.items()}
    save_file(padded, job["texts"])
    (result,) = run_in_comfyui([job])
    return result


def our_latents(model_path, tmp_path, video=VIDEO):
    settings = GenerationSettings.parse(video | {"model_path": model_path, "output_dir": tmp_path})
    model = open_trained(str(model_path), Cache())
    (case,) = prompt_cases(settings.model_copy(update={"height": 32, "width": 32, "num_frames": 9}), model)
    case = type(case)(**vars(case) | {"seed": VIDEO["seed"]})
    return Sampler(settings, model, [case]).latents(case)


@pytest.mark.parametrize(("experts", "options"), [(1, LORA), (2, LORA), (1, {})], ids=["lora", "pair", "fine-tune"])
def test_comfyui_samples_the_same_latents_as_we_do(tmp_path, experts, options):
    base = write_wide_model(tmp_path / "base", experts)
    build(sidecar_folder(tmp_path / "clips", 1), tmp_path / "data", model_path=base)
    train_model(settings_for(tmp_path / "data", tmp_path / "run", model_path=str(base), **TRAINING, **options))
    compare_snapshots(VIDEO | {"run": tmp_path / "run"})
    exported = Exported(tmp_path / "run")

    result = sampled_in_comfyui(exported, base, tmp_path, [VIDEO["prompt"], VIDEO["negative_prompt"]])
    ours = our_latents(tmp_path / "run", tmp_path)
    error = (torch.tensor(result["latents"]) - ours).norm()
    effect = (our_latents(base, tmp_path) - ours).norm()
    assert result["errors"] is None
    assert error < 0.01 * effect


def test_comfyui_samples_a_students_pair_of_loras_as_we_do(tmp_path, monkeypatch):
    base = write_wide_model(tmp_path / "base", 2)
    build(sidecar_folder(tmp_path / "clips", 1), tmp_path / "data", model_path=base, preprocess_task="text_only")
    options = TRAINING | LORA | {"objective": "dmd", "student_every": 1, "model_path": str(base)}
    options |= {"validation_prompts": f"{VIDEO['prompt']} --d {VIDEO['seed']}"}
    train_model(settings_for(tmp_path / "data", tmp_path / "run", **options))
    result = sampled_in_comfyui(Exported(tmp_path / "run"), base, tmp_path, [VIDEO["prompt"], ""])

    def latents_of(model_path):
        # ComfyUI's first sampler draws twice with the video's seed, and its second sampler once with the seed 0.
        first = torch.Generator().manual_seed(VIDEO["seed"])
        generators = iter([first, first, torch.Generator().manual_seed(0)])
        monkeypatch.setattr(student, "add_noise", lambda clean, sigma, _: add_noise(clean, sigma, next(generators)))
        return our_latents(model_path, tmp_path, {"prompt": VIDEO["prompt"]})

    add_noise = student.add_noise
    train_model(settings_for(tmp_path / "data", tmp_path / "idle", **options | {"learning_rate": 0}))
    ours = latents_of(tmp_path / "run")
    assert result["errors"] is None
    assert (torch.tensor(result["latents"]) - ours).norm() < 0.01 * (latents_of(tmp_path / "idle") - ours).norm()


def test_comfyui_accepts_the_workflow_of_each_model_that_takes_images(tmp_path):
    jobs = []
    for layout, task in {"2.1-i2v": "i2v", "2.1-flf2v": "flf2v", "2.2-i2v": "i2v", "2.2-ti2v": "t2v"}.items():
        root = tmp_path / layout
        model = str(write_published(root / "base", layout))
        build(sidecar_folder(root / "clips", 1), root / "data", model_path=model, preprocess_task=task)
        train_model(settings_for(root / "data", root / "run", model_path=model, **TRAINING, **LORA))
        jobs.append(install(Exported(root / "run"), root / "models"))
    assert [result["errors"] for result in run_in_comfyui(jobs)] == [None] * len(jobs)
