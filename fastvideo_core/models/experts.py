"""A model's transformers for sampling."""

from functools import partial
from typing import Any

import torch

from fastvideo_core.models.model import Model
from fastvideo_core.models.modules import load_module, move_module
from fastvideo_core.models.settings import Precision


def load_experts(model: Model, precision: Precision, device: torch.device) -> dict[str, Any]:
    """By component. Only the one last called is on the device: two of 14B parameters do not fit beside activations."""
    experts = {name: load_module(model, name, precision, torch.device("cpu")) for name in model.transformers}

    def bring(name: str, expert: Any, _inputs: Any) -> None:
        if expert.device.type != device.type:
            for other in experts.values():
                other.to("cpu")
            move_module(expert, name, precision, device)

    for name, each in experts.items():
        each.register_forward_pre_hook(partial(bring, name))
    return experts
