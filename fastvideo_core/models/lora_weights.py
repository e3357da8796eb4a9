"""A LoRA's tensors by the layers that they change, whichever trainer named them, and their use on a transformer.

diffusers' converters are not used: they drop keys that they do not know, ignore some alphas, and need every layer.
"""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from fastvideo_core.errors import RequestError
from fastvideo_core.models.lora_choice import LoraChoice
from fastvideo_core.models.model import Model
from fastvideo_core.models.modules import empty_transformer

warnings.filterwarnings("ignore", "Already found a `peft_config`")  # of a second LoRA, which is meant

_PREFIXES = re.compile(
    r"^(base_model\.|model\.|diffusion_model\.|transformer\.|lora_unet_|lora_transformer_|lycoris_)*"
)
_ADAPTER = r"(\.default(_\d+)?)?"
_ROLES = {
    "down": rf"lora(_A|_down|\.down){_ADAPTER}(\.weight)?",
    "up": rf"lora(_B|_up|\.up){_ADAPTER}(\.weight)?",
    "up_bias": rf"lora_B{_ADAPTER}\.bias",
    "alpha": "(lora_)?alpha",
    "weight": "diff",  # these three are added to the parameter of that name
    "bias": "diff_b",
    "modulation": "diff_m",
}
_KEY = re.compile(rf"(?P<layer>.+?)\.(?:{'|'.join(f'(?P<{role}>{form})' for role, form in _ROLES.items())})")


class Pair(NamedTuple):
    """A layer's weight changes by `scale * up @ down`."""

    down: Tensor
    up: Tensor
    scale: float


@dataclass(frozen=True)
class LoraWeights:
    """What a LoRA changes at its strength, by diffusers' names."""

    pairs: dict[str, Pair]  # by layer
    differences: dict[str, Tensor]  # by parameter. LoRAs that were extracted from a fine-tune have these


def read_lora(choice: LoraChoice, model: Model, component: str) -> LoraWeights:
    """Refuse a file unless every one of its keys fits the transformer. No weights of the model are needed."""
    transformer = empty_transformer(model, component)
    shapes = {name: tuple(each.shape) for name, each in transformer.named_parameters()}
    linear = {name for name, module in transformer.named_modules() if isinstance(module, nn.Linear)}
    # kohya's names have underscores for dots.
    known = {
        spelled.replace(".", "_"): name
        for name in {*shapes, *(name.rpartition(".")[0] for name in shapes)}
        for spelled in (name, model.family.original_name(name))
    }
    layers, differences, unknown = defaultdict[str, dict[str, Tensor]](dict), dict[str, Tensor](), list[str]()
    for key, tensor in load_file(choice.path()).items():
        match = _KEY.fullmatch(_PREFIXES.sub("", key))
        role, layer = (match.lastgroup, match["layer"].replace(".", "_")) if match else (None, "")
        changed = known.get(f"{layer}_{role}") or (known.get(layer, "") if role == "weight" else "")
        if role in ("weight", "bias", "modulation") and changed in shapes:
            _check_shape(choice, key, tensor.numel() == math.prod(shapes[changed]), model)
            differences[changed] = choice.strength * tensor.float().reshape(shapes[changed])
        elif role in ("down", "up", "up_bias", "alpha") and known.get(layer) in linear:
            layers[known[layer]][role] = tensor.float()
        else:
            unknown.append(key)
    if unknown or not (layers or differences):
        raise RequestError(
            f"{len(unknown):,} keys of the LoRA {choice.name} match nothing in {model.name}, such as "
            f"{min(unknown, default='none')}. Use the model that it was trained on; DoRA, LoKr and LoHa files and "
            "whole models are no LoRAs."
        )
    pairs = {}
    for layer, found in layers.items():
        if not {"down", "up"} <= found.keys():
            raise RequestError(f"The LoRA {choice.name} has only a part of {layer}. Download it again.")
        (rows, columns), rank = shapes[f"{layer}.weight"], len(found["down"])
        _check_shape(choice, layer, (found["down"].shape, found["up"].shape) == ((rank, columns), (rows, rank)), model)
        scale = choice.strength * _scale(layer, rank, found.get("alpha"), choice.config)
        pairs[layer] = Pair(found["down"], found["up"], scale)
        if "up_bias" in found:
            differences[f"{layer}.bias"] = scale * found["up_bias"]
    return LoraWeights(pairs, differences)


def read_loras(model: Model) -> dict[str, list[LoraWeights]]:
    """Read the LoRAs that a model is sampled with, by transformer. One at strength 0 is checked, and left out."""
    found: dict[str, list[LoraWeights]] = {component: [] for component in model.transformers}
    for choice in model.loras:
        for component in choice.components(model.transformers):
            found[component] += [read_lora(choice, model, component)] * bool(choice.strength)
    return found


def _check_shape(choice: LoraChoice, where: str, fits: bool, model: Model) -> None:
    if not fits:
        raise RequestError(
            f"The LoRA {choice.name} is for a model of another size than {model.name}: {where} does not fit. Use the "
            "model that it was trained on."
        )


def _scale(layer: str, rank: int, alpha: Tensor | None, config: Mapping[str, Any]) -> float:
    if alpha is not None:
        return (float(alpha) or rank) / rank  # kohya's 0 means the rank
    from peft.utils.other import get_pattern_key

    patterns = config.get("alpha_pattern") or {}
    configured = patterns.get(get_pattern_key(patterns, layer), config.get("lora_alpha", rank))
    return float(configured / (math.sqrt(rank) if config.get("use_rslora") else rank))


@torch.no_grad()
def adapt(transformer: Any, loras: Sequence[LoraWeights]) -> Callable[[], None]:
    """Give diffusers' transformer the LoRAs, and return what takes them off again.

    They stay peft's layers: merged into weights of 16 bits, much of a small change would be rounded away.
    """
    parameters = dict(transformer.named_parameters())
    before = {name: parameters[name].to("cpu", copy=True) for lora in loras for name in lora.differences}
    for number, lora in enumerate(loras):
        for name, difference in lora.differences.items():
            parameters[name].add_(difference.to(parameters[name].device))
        if not lora.pairs:
            continue
        tensors = {f"{layer}.lora_A.weight": pair.down for layer, pair in lora.pairs.items()}
        tensors |= {f"{layer}.lora_B.weight": pair.scale * pair.up for layer, pair in lora.pairs.items()}
        ranks = {f"^{layer}": len(pair.down) for layer, pair in lora.pairs.items()}
        config = {"target_modules": [*lora.pairs], "rank_pattern": ranks, "alpha_pattern": ranks}
        transformer.load_lora_adapter(tensors, prefix=None, adapter_name=f"lora_{number}", metadata=config)
    if names := [f"lora_{number}" for number, lora in enumerate(loras) if lora.pairs]:
        transformer.set_adapters(names)
        transformer.requires_grad_(False)

    @torch.no_grad()
    def undo() -> None:
        if names:
            transformer.unload_lora()
        for name, value in before.items():
            transformer.get_parameter(name).copy_(value)

    return undo
