"""A model's transformers, loaded for sampling."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastvideo_core.models.denoiser import DenoiserInput
from fastvideo_core.models.encoders import Vae
from fastvideo_core.models.loading import DTYPES, fitting, load_module
from fastvideo_core.models.lora.weights import adapt, read_loras
from fastvideo_core.models.model import Model
from fastvideo_core.models.offloading import must_offload, offload_blocks
from fastvideo_core.models.settings import Precision


class VelocityModel(ABC):
    """What a sampler calls."""

    @abstractmethod
    def __call__(self, component: str, videos: Sequence[DenoiserInput]) -> list[Tensor]:
        """Return one expert's velocity for each branch of guidance."""

    @abstractmethod
    def take_loras_of(self, model: Model) -> bool:
        """Change to the LoRAs of a model that is otherwise the same. False if it must be loaded anew for that."""

    def is_stock(self, shape: Sequence[int], branches: int) -> bool:
        """Tell whether to sample with `run_pipeline`. The first latents' shape decides that for all."""
        return False

    def run_pipeline(
        self,
        vae: Vae,
        *,
        texts: tuple[Tensor, Tensor],
        pictures: Tensor | None,
        size: tuple[int, int, int],
        scheduler: Any,
        scales: tuple[float, float],
        random: torch.Generator,
    ) -> Tensor:
        """Generate normalised latents with diffusers' own pipeline.

        `texts` are the prompt's and the negative prompt's embeddings, `pictures` are the given frames as uint8
        [N, 3, H, W], `size` is the frames, height and width, and `scales` are the first and the last expert's guidance.
        The `scheduler` has been set up.
        """
        raise NotImplementedError


class DenoiserVelocities(VelocityModel):
    """Samples with the family's denoiser. Weights that it does without never reach the device."""

    def __init__(self, model: Model, precision: Precision, device: torch.device, tokens: int = 0) -> None:
        self._is_offloaded = must_offload(model, precision, device, tokens)
        self._precision, self._device = precision, device
        self._undo: Callable[[], None] = lambda: None
        self._transformer = load_module(model, "transformer", precision, torch.device("cpu"))
        self.take_loras_of(model)

    def take_loras_of(self, model: Model) -> bool:
        self._undo()
        self._undo = adapt(self._transformer, read_loras(model)["transformer"])
        with fitting("transformer", self._precision):
            self._denoiser = model.family.denoiser(self._transformer)
            if self._is_offloaded:
                offload_blocks(self._denoiser, self._device)
            else:
                self._denoiser.to(self._device)
        return True

    def __call__(self, component: str, videos: Sequence[DenoiserInput]) -> list[Tensor]:
        with torch.autocast(self._device.type, DTYPES[self._precision], enabled=self._precision != "fp32"):
            return [self._denoiser([video])[0] for video in videos]
