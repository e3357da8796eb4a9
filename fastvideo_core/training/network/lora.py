"""LoRA layers, the weights that they begin with, and the files in which diffusers, ComfyUI and others expect them."""

import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fastvideo_core.errors import RequestError
from fastvideo_core.keys import seed_of
from fastvideo_core.models.exports import ExportMetadata, LoraMetadata
from fastvideo_core.models.lora.adding import distinct_loras
from fastvideo_core.models.lora.files import COMFYUI_FILE, DIFFUSERS_FILE, LoraFile, lora_identity, open_loras
from fastvideo_core.models.lora.weights import LoraMatrices, read_lora
from fastvideo_core.models.model import Family, Model
from fastvideo_core.training.checks import lora_layers
from fastvideo_core.training.settings import TrainSettings

FIRST = "default"  # a denoiser's first adapter. Any other has the name of its network
DOWN, UP = f".lora_A.{FIRST}.weight", f".lora_B.{FIRST}.weight"

_REPEATED_IN_HEADER = {
    "base_model",
    "trigger_word",
    "expert",
    "student",
    "base_weights",
    "weights_checksum",
    "trained_on",
}
_PLAIN_IN_HEADER = ("base_model", "trigger_word", "step", "expert")  # for other programs to show


def alpha_of(settings: TrainSettings) -> float:
    return settings.lora_alpha or settings.lora_rank


def add_lora(denoiser: nn.Module, layers: Sequence[str], settings: TrainSettings, further: Sequence[str] = ()) -> None:
    """Freeze the denoiser, and give it LoRA layers on the meta device, with an adapter more for each of `further`."""
    import peft  # takes seconds

    if not (present := sorted({name for name, _ in denoiser.named_modules()}.intersection(layers))):
        raise RequestError("This model has none of the layers that --lora-layers names. Choose others.")
    config = peft.LoraConfig(r=settings.lora_rank, lora_alpha=alpha_of(settings), target_modules=present)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        for adapter in (*further, FIRST):  # the last stays active
            peft.inject_adapter_in_model(config, denoiser, adapter, low_cpu_mem_usage=True)
    for name, weight in denoiser.named_parameters():
        weight.requires_grad_(is_lora(name))
    for module in denoiser.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):  # under autocast, the fp32 copy would only cost memory
            module.cast_input_dtype_enabled = False


def adapter_for(denoiser: nn.Module, network: str) -> str:
    return network if network in getattr(denoiser, "peft_config", ()) else FIRST


@contextmanager
def adapter_of(denoiser: nn.Module, network: str | None) -> Iterator[None]:
    """Within this, only the network's adapter is active, or none. peft's own switch would freeze the others."""
    has_adapters = hasattr(denoiser, "peft_config")
    layers: list[Any] = [each for each in denoiser.modules() if "_active_adapter" in vars(each)] if has_adapters else []
    before = [layer._active_adapter for layer in layers]
    for layer in layers:
        layer._active_adapter = [] if network is None else [adapter_for(denoiser, network)]
    try:
        yield
    finally:
        for layer, active in zip(layers, before, strict=True):
            layer._active_adapter = active


def is_lora(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name


def base_name(name: str) -> str:
    """Return the name that a weight had before peft wrapped its layer."""
    return name.replace(".base_layer.", ".")


class TrainedLora:
    """A trained LoRA, from the whole trainable weights."""

    def __init__(self, weights: Mapping[str, Tensor], settings: TrainSettings) -> None:
        layers = [name.removesuffix(DOWN) for name in weights if name.endswith(DOWN)]
        self._pairs = {layer: (weights[layer + DOWN], weights[layer + UP]) for layer in layers}
        self._rank, self._alpha = settings.lora_rank, alpha_of(settings)

    def merged(self, name: str, base: Tensor) -> Tensor:
        """Return a base weight with its change, in float32, since bfloat16 would round much of that away."""
        if not (pair := self._pairs.get(name.removesuffix(".weight"))):
            return base
        return torch.addmm(base.float(), pair[1], pair[0], alpha=self._alpha / self._rank)

    def save(self, folder: Path, family: Family, export: ExportMetadata) -> None:
        """Write the files for diffusers and for ComfyUI. Each says what it is, since it travels without its export."""
        if family.has_original_lora_form:
            diffusers = comfyui = self._with_alpha_multiplied_in("diffusion_model", family.original_name)
        else:
            diffusers = self._with_alpha_multiplied_in("transformer", lambda layer: layer)
            comfyui = self._with_alpha_apart("diffusion_model", family.original_name)
        repeated = export.model_dump(include=_REPEATED_IN_HEADER)
        metadata = LoraMetadata(**repeated, step=export.steps, rank=self._rank, alpha=self._alpha)
        fields = metadata.model_dump(mode="json", exclude_defaults=True)
        header = {name: str(fields[name]) for name in _PLAIN_IN_HEADER if name in fields}
        header |= {"format": "pt", "fvflow": json.dumps(fields)}
        save_file(diffusers, folder / DIFFUSERS_FILE, header)
        save_file(comfyui, folder / COMFYUI_FILE, header)

    def _with_alpha_multiplied_in(self, prefix: str, name_of: Callable[[str], str]) -> dict[str, Tensor]:
        """Name the tensors as PEFT does. Most readers of that form take alpha to be the rank."""
        tensors = {}
        for layer, (down, up) in self._pairs.items():
            tensors[f"{prefix}.{name_of(layer)}.lora_A.weight"] = down
            tensors[f"{prefix}.{name_of(layer)}.lora_B.weight"] = up * (self._alpha / self._rank)
        return tensors

    def _with_alpha_apart(self, prefix: str, name_of: Callable[[str], str]) -> dict[str, Tensor]:
        """Name the tensors as kohya's trainers do."""
        tensors = {}
        for layer, (down, up) in self._pairs.items():
            tensors[f"{prefix}.{name_of(layer)}.lora_down.weight"] = down
            tensors[f"{prefix}.{name_of(layer)}.lora_up.weight"] = up
            tensors[f"{prefix}.{name_of(layer)}.alpha"] = torch.tensor(float(self._alpha))
        return tensors


def save_file(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Write tensors as any other file. safetensors alone ignores the umask, and hides a full disk's errno."""
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(tensors, path, metadata)
    except safetensors.SafetensorError as error:
        if number := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from error
        raise
    if path.stat().st_mode != mode:  # mounts without modes refuse the call
        path.chmod(mode)


@dataclass(frozen=True)
class InitialLora:
    """Several files stand side by side along the rank. What they leave free starts as a new LoRA does."""

    settings: TrainSettings  # with the rank and alpha of the files, if none were given
    pairs: dict[str, LoraMatrices] = field(default_factory=dict)
    choices: tuple[LoraFile, ...] = ()

    @classmethod
    def of(cls, settings: TrainSettings, model: Model, component: str) -> "InitialLora":
        if not settings.init_lora:
            return cls(settings)
        given = distinct_loras(model, open_loras(settings.init_lora, settings.cache), settings.cache)
        if not (choices := tuple(each for each in given if component in each.components(model.transformers))):
            raise RequestError(f"{given[0].name} is for the other expert. To use it anyway, add :{settings.expert}.")
        pairs, adapted = dict[str, LoraMatrices](), set(lora_layers(settings, model))
        for choice in choices:
            lora = read_lora(choice, model, component)
            if outside := sorted({*lora.differences, *lora.pairs.keys() - adapted}):
                could = not lora.differences and {*outside} <= {*lora_layers(settings, model, every=True)}
                remedy = "Leave out --lora-layers" if could else "Such a LoRA serves only `fvflow generate --lora`"
                raise RequestError(f"{choice.name} changes {outside[0]}, which this run would not train. {remedy}.")
            pairs |= {layer: _beside(pairs.get(layer), pair) for layer, pair in lora.pairs.items()}
        widest = max(pairs.values(), key=lambda pair: len(pair.down))
        if not settings.lora_rank:
            alpha = settings.lora_alpha or abs(widest.scale) * len(widest.down) or None
            settings = settings.model_copy(update={"lora_rank": len(widest.down), "lora_alpha": alpha})
        if settings.lora_rank < (rank := len(widest.down)):
            raise RequestError(f"--init-lora has rank {rank}. Leave out --lora-rank, or raise it to {rank}.")
        return cls(settings, pairs, choices)

    @property
    def identity(self) -> list[list[object]]:
        return list(map(lora_identity, self.choices))

    def value(self, name: str, shape: torch.Size) -> Tensor:
        """Return a weight, the same on every rank and for any sharding."""
        settings, pair = self.settings, self.pairs.get(name.removesuffix(UP).removesuffix(DOWN))
        if name.endswith(UP):
            up = torch.zeros(shape)
            if pair:
                up[:, : len(pair.down)] = pair.up * (pair.scale * settings.lora_rank / alpha_of(settings))
            return up
        generator = torch.Generator().manual_seed(seed_of(settings.seed, name, "lora"))
        down = nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5), generator=generator)
        if pair:
            down[: len(pair.down)] = pair.down
        return down


def _beside(first: LoraMatrices | None, second: LoraMatrices) -> LoraMatrices:
    if first is None:
        return second
    ups = [first.scale * first.up, second.scale * second.up]
    return LoraMatrices(torch.cat([first.down, second.down]), torch.cat(ups, dim=1), 1.0)
