"""Adds LoRAs for a while to a denoiser that is being trained, as branches beside its layers.

No parameter is written, added or renamed. The denoiser may therefore be sharded, quantised or offloaded, and training
goes on as if nothing had happened. The LoRAs stay in host memory, and each layer copies its part while it runs.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fastvideo_core.models.denoiser import Denoiser
from fastvideo_core.models.devices import without_compiling
from fastvideo_core.models.lora.changes import WeightChange
from fastvideo_core.models.lora.weights import LoraWeights, TensorChange

_Changes = list[TensorChange | WeightChange]


def add_side_loras(denoiser: Denoiser, loras: Sequence[LoraWeights], dtype: torch.dtype) -> ExitStack:
    """Add the LoRAs, and return a context that removes them at its end. `dtype` is the precision of computation."""
    modules = defaultdict[str, list[nn.Module]](list)  # by their names in diffusers. A wrapper precedes its layer
    for name, module in denoiser.named_modules():
        modules[denoiser.stored_name(name.removesuffix(".base_layer"))].append(module)
    changes = defaultdict[str, _Changes](list)
    with ExitStack() as undo:
        if loras:  # a compiled graph would not notice the branches
            undo.enter_context(without_compiling())
        for lora in loras:
            for name, pair in lora.pairs.items():
                branch = partial(_add_low_rank, pair.down.to(dtype), (pair.scale * pair.up).to(dtype))
                for layer in modules[name][-1:]:  # none, if the denoiser has no use for the layer
                    undo.enter_context(layer.register_forward_hook(branch))
            for name, differences in lora.differences.items():
                changes[name] += differences

        small_changes = defaultdict[nn.Module, dict[str, _Changes]](dict)
        for name, differences in changes.items():
            owner, _, attribute = name.rpartition(".")
            for module in modules[owner]:
                if isinstance(module, nn.Linear) and attribute == "weight":
                    undo.enter_context(module.register_forward_hook(partial(_add_full_rank, differences)))
                elif attribute in module._parameters:
                    small_changes[module][attribute] = differences
        for module, by_attribute in small_changes.items():
            undo.enter_context(_read_with_changes(module, by_attribute))
        return undo.pop_all()


def _add_low_rank(down: Tensor, up: Tensor, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + F.linear(F.linear(inputs[0].to(output), down.to(output)), up.to(output))


def _add_full_rank(changes: _Changes, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Add changes that depend on the weight. However that is stored, the layer's answer to an identity shows it."""
    tokens = inputs[0]
    identity = torch.eye(layer.in_features, dtype=tokens.dtype, device=tokens.device)
    weight = (layer.forward(identity).float() - layer.forward(0 * identity[:1]).float()).T
    return output + F.linear(tokens.to(output), _total(changes, weight).to(output))


@contextmanager
def _read_with_changes(module: nn.Module, changes: Mapping[str, _Changes]) -> Iterator[None]:
    """Give whoever reads these parameters a changed copy. Norms and tables are read without a call of their module."""
    original = type(module)

    def read(self: nn.Module, name: str) -> Any:
        value: Any = original.__getattr__(self, name)
        if name not in changes or isinstance(value, DTensor):  # only FSDP reads a shard, and it needs the real one
            return value
        return (value + _total(changes[name], value)).to(value.dtype)

    module.__class__ = type(original.__name__, (original,), {"__getattr__": read})
    try:
        yield
    finally:
        module.__class__ = original


def _total(changes: _Changes, weight: Tensor) -> Tensor:
    return torch.stack([change(weight) for change in changes]).sum(0)
