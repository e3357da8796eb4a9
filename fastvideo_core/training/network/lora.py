"""LoRA layers, and the files in which diffusers and ComfyUI expect them."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fastvideo_core.keys import seed_of
from fastvideo_core.models.family import Family
from fastvideo_core.training.saving.tensor_files import save_file
from fastvideo_core.training.settings import TrainSettings

DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
COMFYUI_FILE = "comfyui_lora.safetensors"

_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"


def alpha_of(settings: TrainSettings) -> float:
    return settings.lora_alpha or settings.lora_rank


def add_lora(denoiser: nn.Module, layers: Sequence[str], settings: TrainSettings) -> None:
    """Freeze the denoiser, and give it LoRA layers on the meta device."""
    import peft  # takes seconds

    config = peft.LoraConfig(r=settings.lora_rank, lora_alpha=alpha_of(settings), target_modules=list(layers))
    peft.inject_adapter_in_model(config, denoiser, low_cpu_mem_usage=True)
    for name, weight in denoiser.named_parameters():
        weight.requires_grad_(is_lora(name))
    for module in denoiser.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):  # under autocast, the fp32 copy would only cost memory
            module.cast_input_dtype_enabled = False


def is_lora(name: str) -> bool:
    return name.endswith((_DOWN, _UP))


def base_name(name: str) -> str:
    """Return the name that a weight had before peft wrapped its layer."""
    return name.replace(".base_layer.", ".")


def initial_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Return peft's initialisation, but the same on every rank and for any sharding."""
    if name.endswith(_UP):
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(seed_of(seed, name, "lora"))
    return nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5), generator=generator)


class Lora:
    """A trained LoRA, from the whole trainable weights."""

    def __init__(self, weights: Mapping[str, Tensor], settings: TrainSettings) -> None:
        layers = [name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)]
        self._pairs = {layer: (weights[layer + _DOWN], weights[layer + _UP]) for layer in layers}
        self._rank, self._alpha = settings.lora_rank, alpha_of(settings)

    def merged(self, name: str, base: Tensor) -> Tensor:
        """Return a base weight with its change, in float32, since bfloat16 would round much of that away."""
        if not (pair := self._pairs.get(name.removesuffix(".weight"))):
            return base
        return torch.addmm(base.float(), pair[1], pair[0], alpha=self._alpha / self._rank)

    def save(self, folder: Path, family: Family) -> None:
        """Write the files for diffusers and for ComfyUI."""
        diffusers, comfyui = dict[str, Tensor](), dict[str, Tensor]()
        for layer, (down, up) in self._pairs.items():
            # Scaled here, since most readers of this format take alpha to be the rank.
            scaled = up * (self._alpha / self._rank)
            diffusers |= {f"transformer.{layer}.lora_A.weight": down, f"transformer.{layer}.lora_B.weight": scaled}
            theirs = family.comfyui_layer(layer)
            comfyui |= {f"{theirs}.lora_down.weight": down, f"{theirs}.lora_up.weight": up}
            comfyui[f"{theirs}.alpha"] = torch.tensor(float(self._alpha))
        metadata = {"format": "pt", "fvflow": json.dumps({"rank": self._rank, "alpha": self._alpha})}
        save_file(diffusers, folder / DIFFUSERS_FILE, metadata)
        save_file(comfyui, folder / COMFYUI_FILE, metadata)
