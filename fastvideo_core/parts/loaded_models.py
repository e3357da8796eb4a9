"""The computation behind each part. A model is loaded when a part first needs it, and only once."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastvideo_core.families.wan.encoders import ImageEncoder, TextEncoder
from fastvideo_core.families.wan.vae import Vae
from fastvideo_core.media.pixels import to_signed
from fastvideo_core.models.geometry import TEXT_LENGTH
from fastvideo_core.models.latents import normalize
from fastvideo_core.models.modules import default_device, load_tokenizer
from fastvideo_core.models.racing import Racer
from fastvideo_core.models.settings import Convolutions
from fastvideo_core.parts.part import Part
from fastvideo_core.parts.recipe import Recipe
from fastvideo_core.rollout.schedule import Schedule
from fastvideo_core.rollout.teacher import Conditions, Teacher
from fastvideo_core.samples.sample import Sample


def seeded_noise(shape: Sequence[int], seed: int) -> Tensor:
    """Drawn on the CPU, whose generator gives the same numbers whatever GPU the model is on."""
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed))


class LoadedModels:
    def __init__(self, recipe: Recipe, samples: int = 0) -> None:
        """About so many `samples` will come to this worker, which decides whether a race is worth its time."""
        self._recipe, self._samples, self._has_encoded = recipe, samples, False
        self.racer = Racer(recipe.settings.variants, recipe.settings.cache, default_device())

    @cached_property
    def _text_encoder(self) -> TextEncoder:
        return TextEncoder(self._recipe.model, self._recipe.precision("text"), default_device())

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._recipe.model)

    @cached_property
    def vae(self) -> Vae:
        recipe, convolutions = self._recipe, self._recipe.settings.vae_convolutions
        return Vae(recipe.model, recipe.precision("vae"), default_device(), convolutions, self.racer, self._samples)

    @cached_property
    def _image_encoder(self) -> ImageEncoder:
        return ImageEncoder(self._recipe.model, self._recipe.precision("clip"), default_device())

    @cached_property
    def _teacher(self) -> Teacher:
        calls = self._samples * self._recipe.settings.rollout_steps
        return Teacher(self._recipe.model, self._recipe.precision("rollout"), self.racer, calls)

    @property
    def convolutions(self) -> Convolutions | None:
        """Those that the VAE has encoded with, if it has."""
        return self.vae.convolutions if self._has_encoded else None

    def texts(self, captions: Sequence[str]) -> list[Tensor]:
        return self._text_encoder.encode(captions)

    def is_truncated(self, caption: str, embedding: Tensor) -> bool:
        return len(embedding) == TEXT_LENGTH and len(self._tokenizer(caption, verbose=False).input_ids) > TEXT_LENGTH

    def from_pixels(self, part: Part, samples: Sequence[Sample], frames: Tensor) -> Iterable[Tensor]:
        """One part for each sample, from uint8 [B, T, 3, H, W]."""
        if part is Part.IMAGE:
            return to_signed(frames[:, :1])
        if part is Part.CLIP:
            return self._image_encoder.encode(frames[:, 0])
        self._has_encoded = True
        if part is Part.CONDITION:
            return self.vae.encode_condition(frames[:, 0], frames.shape[1])
        assert part is Part.LATENT
        recipe = self._recipe
        latents, deviations = self.vae.encode(frames)
        if recipe.settings.latent_sampling == "sample":
            noise = [seeded_noise(latents.shape[1:], recipe.posterior_seed(sample)) for sample in samples]
            latents = latents + deviations * torch.stack(noise)
        return normalize(latents, recipe.geometry) if recipe.settings.normalize_latents else latents

    def rollout(self, sample: Sample, conditions: Conditions, schedule: Schedule | None = None) -> Tensor:
        recipe = self._recipe
        noise = seeded_noise(recipe.latent_shape(sample), recipe.noise_seed(sample))
        return self._teacher.roll_out(noise, conditions, schedule or recipe.schedule, recipe.guidance)[None]
