"""A model's transformers for sampling."""

from functools import partial
from typing import Any

import torch

from fastvideo_core.models.model import Model
from fastvideo_core.models.modules import fitting, load_module
from fastvideo_core.models.settings import Precision

_HOST = torch.device("cpu")


def load_experts(model: Model, precision: Precision, device: torch.device) -> dict[str, Any]:
    """By component. Only the one last called is on the device: two of 14B parameters do not fit beside activations."""
    first, *others = model.transformers
    experts = {first: load_module(model, first, precision, device)}
    experts |= {name: load_module(model, name, precision, _HOST) for name in others}
    on_device: str | None = first

    def bring(name: str, expert: Any, _inputs: Any) -> None:
        nonlocal on_device
        if name == on_device:
            return
        on_device, other = None, next(each for each in experts.values() if each is not expert)
        with fitting(name, precision):
            for leaving, coming in zip(other.blocks, expert.blocks, strict=False):  # so the host never holds both
                leaving.to(_HOST)
                coming.to(device)
            other.to(_HOST)
            expert.to(device)
        on_device = name

    for name, each in experts.items():
        each.register_forward_pre_hook(partial(bring, name))
    return experts
