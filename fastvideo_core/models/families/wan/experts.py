"""A model's one transformer, or Wan2.2's two experts, loaded for sampling."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from fastvideo_core.models.loading import fitting, load_module
from fastvideo_core.models.lora.weights import LoraWeights, adapt, read_loras
from fastvideo_core.models.model import Model
from fastvideo_core.models.offloading import must_offload
from fastvideo_core.models.settings import Precision

_HOST = torch.device("cpu")


class Experts:
    """The transformers, of which only the one last called is on the device: two of 14B do not fit beside activations.

    Where not even one fits, its blocks wait in host memory, and each is fetched while the one before it works.
    """

    def __init__(self, model: Model, precision: Precision, device: torch.device, tokens: int = 0) -> None:
        """The largest video that they are to sample has so many `tokens`."""
        loras = read_loras(model)  # first, since they may be refused
        first, *others = model.transformers
        self.are_offloaded = must_offload(model, precision, device, tokens)
        self.by_component = {first: load_module(model, first, precision, _HOST if self.are_offloaded else device)}
        self.by_component |= {name: load_module(model, name, precision, _HOST) for name in others}
        self._precision, self._device, self._undo = precision, device, list[Callable[[], None]]()
        self.change_loras(loras)
        self._on_device: str | None = first
        for name, expert in self.by_component.items():
            if self.are_offloaded:
                expert.enable_group_offload(device, num_blocks_per_group=1, use_stream=True, low_cpu_mem_usage=True)
            else:  # for diffusers' pipelines, which call them directly
                expert.register_forward_pre_hook(partial(self._before_forward, name))

    def change_loras(self, loras: Mapping[str, Sequence[LoraWeights]]) -> None:
        """Put these in the place of any others. That is not possible once the blocks wait in host memory."""
        for undo in self._undo:
            undo()
        self._undo = [adapt(expert, loras[name]) for name, expert in self.by_component.items()]

    def bring(self, component: str) -> Any:
        """Return an expert, having swapped it onto the device."""
        expert = self.by_component[component]
        if component != self._on_device and not self.are_offloaded:
            self._on_device, other = None, next(each for each in self.by_component.values() if each is not expert)
            with fitting(component, self._precision):
                for leaving, coming in zip(other.blocks, expert.blocks, strict=False):  # so the host never holds both
                    leaving.to(_HOST)
                    coming.to(self._device)
                other.to(_HOST)
                expert.to(self._device)
            self._on_device = component
        return expert

    def _before_forward(self, component: str, *_: Any) -> None:
        self.bring(component)
