"""LoRA training: adding the layers, initialising their weights, and saving them for diffusers and ComfyUI."""

import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fastvideo_core.errors import RequestError
from fastvideo_core.keys import seed_of
from fastvideo_core.models.exports import ExportMetadata, LoraMetadata
from fastvideo_core.models.lora.adding import distinct_loras
from fastvideo_core.models.lora.files import COMFYUI_FILE, DIFFUSERS_FILE, LoraFile, open_loras
from fastvideo_core.models.lora.weights import LoraMatrices, read_lora
from fastvideo_core.models.model import Family, Model
from fastvideo_core.models.vsa import GATE
from fastvideo_core.training.checks import lora_layers
from fastvideo_core.training.network.sparsity import with_sparsity_of
from fastvideo_core.training.settings import TrainSettings

FIRST = "default"  # the name of a denoiser's first adapter. Any other is named after its network
DOWN = f".lora_A.{FIRST}.weight"
UP = f".lora_B.{FIRST}.weight"

# The fields of an export's metadata that each LoRA file carries too.
_ALSO_IN_HEADER = {"base_model", "trigger_word", "expert", "student", "base_weights", "weights_checksum", "trained_on"}
_ALSO_IN_HEADER |= {"vsa_sparsity", "control", "first_frame_rate"}
_PLAIN_IN_HEADER = ("base_model", "trigger_word", "step", "expert")  # for other programs to show


def alpha_of(settings: TrainSettings) -> float:
    return settings.lora_alpha or settings.lora_rank


def add_lora(denoiser: nn.Module, layers: Sequence[str], settings: TrainSettings, further: Sequence[str] = ()) -> None:
    """Freeze the denoiser, and add LoRA layers on the meta device. Each `further` network gets its own adapter."""
    import peft  # takes seconds

    present = sorted({name for name, _ in denoiser.named_modules()}.intersection(layers))
    if all(GATE in name for name in present):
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
def use_adapter(denoiser: nn.Module, network: str | None) -> Iterator[None]:
    """Temporarily activate only the network's adapter, or none. peft's own switch would freeze the other adapters."""
    modules = denoiser.modules() if hasattr(denoiser, "peft_config") else ()
    layers: list[Any] = [module for module in modules if "_active_adapter" in vars(module)]
    previous = [layer._active_adapter for layer in layers]
    for layer in layers:
        layer._active_adapter = [] if network is None else [adapter_for(denoiser, network)]
    try:
        yield
    finally:
        for layer, active in zip(layers, previous, strict=True):
            layer._active_adapter = active


def is_lora(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name


class TrainedLora:
    """A trained LoRA, built from the gathered trainable weights, that can be merged into the base or saved."""

    def __init__(self, weights: Mapping[str, Tensor], settings: TrainSettings) -> None:
        layers = [name.removesuffix(DOWN) for name in weights if name.endswith(DOWN)]
        self._pairs = {layer: (weights[layer + DOWN], weights[layer + UP]) for layer in layers}
        self._rank = settings.lora_rank
        self._alpha = alpha_of(settings)

    def merged(self, name: str, base: Tensor) -> Tensor:
        """Add the LoRA's update to a base weight, in float32, since bfloat16 would round much of the update away."""
        pair = self._pairs.get(name.removesuffix(".weight"))
        if not pair:
            return base
        down, up = pair
        return torch.addmm(base.float(), up, down, alpha=self._alpha / self._rank)

    def save(self, folder: Path, family: Family, export: ExportMetadata) -> None:
        """Write the files for diffusers and for ComfyUI. Each carries metadata, since it may be shared alone."""
        if family.has_original_lora_form:
            diffusers = comfyui = self._peft_tensors("diffusion_model", family.original_name)
        else:
            diffusers = self._peft_tensors("transformer", lambda layer: layer)
            comfyui = self._kohya_tensors(family.original_name)
        repeated = export.model_dump(include=_ALSO_IN_HEADER)
        metadata = LoraMetadata(**repeated, step=export.steps, rank=self._rank, alpha=self._alpha)
        fields = metadata.model_dump(mode="json", exclude_defaults=True)
        header = {name: str(fields[name]) for name in _PLAIN_IN_HEADER if name in fields}
        header |= {"format": "pt", "fvflow": json.dumps(fields)}
        if export.control:
            header |= export.control.header
        save_file(diffusers, folder / DIFFUSERS_FILE, header)
        save_file(comfyui, folder / COMFYUI_FILE, header)

    def _peft_tensors(self, prefix: str, name_of: Callable[[str], str]) -> dict[str, Tensor]:
        """Name the tensors as PEFT does. The scale is folded into lora_B, since most readers assume alpha = rank."""
        tensors = {}
        for layer, (down, up) in self._pairs.items():
            tensors[f"{prefix}.{name_of(layer)}.lora_A.weight"] = down
            tensors[f"{prefix}.{name_of(layer)}.lora_B.weight"] = up * (self._alpha / self._rank)
        return tensors

    def _kohya_tensors(self, name_of: Callable[[str], str]) -> dict[str, Tensor]:
        tensors = {}
        for layer, (down, up) in self._pairs.items():
            tensors[f"diffusion_model.{name_of(layer)}.lora_down.weight"] = down
            tensors[f"diffusion_model.{name_of(layer)}.lora_up.weight"] = up
            tensors[f"diffusion_model.{name_of(layer)}.alpha"] = torch.tensor(float(self._alpha))
        return tensors


def save_file(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Write a safetensors file. Unlike the library, this respects the umask and reports a full disk's errno."""
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(tensors, path, metadata)
    except safetensors.SafetensorError as error:
        if number := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from error
        raise
    if len(metadata) > 1:
        _sort_metadata(path)
    if path.stat().st_mode != mode:  # only if needed, since some mounts refuse chmod
        path.chmod(mode)


@dataclass(frozen=True)
class InitialLora:
    """A LoRA's initial weights. `--init-lora` files are concatenated along the rank, and spare ranks start fresh."""

    settings: TrainSettings  # with the rank and alpha of the files, if none were given
    pairs: dict[str, LoraMatrices] = field(default_factory=dict)  # the down and up matrices, by layer
    choices: tuple[LoraFile, ...] = ()  # the --init-lora files that apply to the trained transformer

    @classmethod
    def of(cls, settings: TrainSettings, model: Model, component: str) -> "InitialLora":
        """Read the `--init-lora` files that apply to this transformer, and check that the run can train them."""
        if not settings.init_lora:
            return cls(settings)
        files = distinct_loras(model, open_loras(settings.init_lora, settings.cache), settings.cache)
        choices = tuple(file for file in files if component in file.components(model.transformers))
        if not choices:
            raise RequestError(f"{files[0].name} is for the other expert. To use it anyway, add :{settings.expert}.")
        pairs = dict[str, LoraMatrices]()
        adapted = set(lora_layers(settings, model))
        for choice in choices:
            lora = read_lora(choice, model, component)
            if untrained := sorted({*lora.differences, *lora.pairs.keys() - adapted}):
                remedy = "Such a LoRA serves only `fvflow generate --lora`"
                if not lora.differences:
                    remedy = _how_to_train(set(untrained), settings, model) or remedy
                raise RequestError(f"{choice.name} changes {untrained[0]}, which this run would not train. {remedy}.")
            pairs |= {layer: _concatenate(pairs.get(layer), pair) for layer, pair in lora.pairs.items()}
        widest = max(pairs.values(), key=lambda pair: len(pair.down))
        rank = len(widest.down)
        if not settings.lora_rank:
            alpha = settings.lora_alpha or abs(widest.scale) * rank or None
            settings = settings.model_copy(update={"lora_rank": rank, "lora_alpha": alpha})
        if settings.lora_rank < rank:
            raise RequestError(f"--init-lora has rank {rank}. Leave out --lora-rank, or raise it to {rank}.")
        if not settings.VSA_sparsity and any(choice.has_gates for choice in choices):
            settings = with_sparsity_of(settings, replace(model, loras=choices))
        return cls(settings, pairs, choices)

    def value(self, name: str, shape: torch.Size) -> Tensor:
        """Return the initial value of a LoRA weight, which is the same on every rank and for any sharding."""
        settings = self.settings
        pair = self.pairs.get(name.removesuffix(UP).removesuffix(DOWN))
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


def _how_to_train(layers: set[str], settings: TrainSettings, model: Model) -> str | None:
    """Say how a run would have to change to train these layers too. None if no run can."""
    if layers <= set(lora_layers(settings, model, every=True)):
        return "Leave out --lora-layers"
    if layers <= set(lora_layers(settings, replace(model, uses_audio=True), every=True)):
        remedy = "It was trained with sound, so give --with-audio and a dataset that has sound"
        return f"{remedy}, and leave out --lora-layers" if settings.lora_layers else remedy
    return None


def _concatenate(first: LoraMatrices | None, second: LoraMatrices) -> LoraMatrices:
    if first is None:
        return second
    ups = [first.scale * first.up, second.scale * second.up]
    return LoraMatrices(torch.cat([first.down, second.down]), torch.cat(ups, dim=1), 1.0)


def _sort_metadata(path: Path) -> None:
    """Undo the random order in which the library writes metadata, so that equal files have equal digests."""
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        assert len(text) <= length  # the library writes JSON as compactly, and pads it with spaces
        file.seek(8)
        file.write(text.ljust(length))
