"""The models with which parts are computed."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from fastvideo_core.models.devices import default_device
from fastvideo_core.models.encoders import ImageEncoder, TextEncoder, Vae
from fastvideo_core.models.racing import Racer
from fastvideo_core.preprocess.parts.recipe import Recipe
from fastvideo_core.sampling.teacher import Teacher


class LoadedModels:
    """A worker's `device`, and the model's components on it. Each is loaded when a part first asks for it."""

    def __init__(self, recipe: Recipe, samples: int = 0) -> None:
        """About so many `samples` will come to this worker, which decides whether a race is worth its time."""
        self._recipe, self._model, self._samples = recipe, recipe.model, samples
        self.device = default_device()
        self.racer = Racer(recipe.settings.variants, recipe.settings.cache, self.device)

    @cached_property
    def text_encoder(self) -> TextEncoder:
        return self._model.family.text_encoder(self._model, self._recipe.precision("text"), self.device)

    @cached_property
    def image_encoder(self) -> ImageEncoder:
        family = self._model.family
        load = family.image_encoder if self._recipe.like_makers else family.stock_image_encoder
        return load(self._model, self._recipe.precision("clip"), self.device)

    @cached_property
    def vae(self) -> Vae:
        precision, convolutions = self._recipe.precision("vae"), self._recipe.settings.vae_convolutions
        return self._model.family.vae(self._model, precision, self.device, convolutions, self.racer, self._samples)

    @cached_property
    def teacher(self) -> Teacher:
        calls = self._samples * self._recipe.settings.rollout_steps
        geometry, framing = self._recipe.geometry, self._recipe.framing
        tokens = geometry.tokens(geometry.latent_shape(framing.frames, framing.height, framing.width))
        return Teacher(self._model, self._recipe.precision("rollout"), self.racer, calls, tokens=tokens)

    @property
    def convolutions(self) -> str | None:
        """Those that the VAE has encoded with, if it has."""
        return self.vae.convolutions if "vae" in self.racer.chosen else None


def seeded_noise(shape: Sequence[int], seed: int) -> Tensor:
    """Draw on the CPU, whose generator gives the same numbers whatever GPU the model is on."""
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed))
