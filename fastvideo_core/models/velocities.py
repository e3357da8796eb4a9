"""A model's transformers, loaded for sampling."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastvideo_core.models.defaults import Precision
from fastvideo_core.models.denoiser import Conditions, DenoiserInput, VelocityModel
from fastvideo_core.models.loading import DTYPES, fitting, load_module
from fastvideo_core.models.lora.weights import apply_loras, read_loras
from fastvideo_core.models.model import Model
from fastvideo_core.models.offloading import must_offload, offload_blocks
from fastvideo_core.models.racing import Racer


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
        self._undo = apply_loras(self._transformer, read_loras(model)["transformer"])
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


def load_velocity_model(
    model: Model, precision: Precision, racer: Racer, calls: int = 0, tokens: int = 0
) -> VelocityModel:
    """Load the transformers for sampling, in a job of about so many guided `calls`.

    The job's largest video has so many `tokens`. At 0, it has the model's own size.
    """
    own = model.family.velocity_model(model, precision, racer, calls, tokens)
    return own or DenoiserVelocities(model, precision, racer.device, tokens)


def random_video(
    model: Model, sides: Sequence[int], device: torch.device, seed: int = 0, spans: int = 1
) -> DenoiserInput:
    """Make an input of so many latent frames, rows and columns, on which to try the model."""
    random = torch.Generator().manual_seed(seed)
    geometry = model.geometry

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random).to(device)

    state = drawn(geometry.channels, *sides)
    shapes = {"channels": tuple(state.shape), "features": (geometry.image_tokens, geometry.image_dim)}
    tensors = {condition: drawn(*shapes[condition.role]) for condition in geometry.conditions.required}
    conditions = Conditions(drawn(geometry.text_length, geometry.text_dim), None, tensors)
    return model.family.condition(model, state, state.new_full([spans], 700.0), conditions)
