"""A clip's latents, [C, t, h, w]: the mean of the VAE's posterior, or a seeded sample from it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fastvideo_core.keys import seed_of
from fastvideo_core.preprocess.parts.part import Part, PartInput, stacked

if TYPE_CHECKING:
    from torch import Tensor

    from fastvideo_core.inputs.samples.sample import Sample
    from fastvideo_core.preprocess.parts.loaded_models import LoadedModels
    from fastvideo_core.preprocess.parts.recipe import Recipe


class _Latent(Part):
    name, needs, encoder, cost = "latent", ("frames",), "vae", 5
    columns = ("vae_latent",)

    def shared_key(self, recipe: Recipe) -> list[Any]:
        return [recipe.normalizes, recipe.settings.latent_sampling]

    def sample_key(self, recipe: Recipe, sample: Sample, keys: Mapping[str, str]) -> list[Any]:
        return [sample.key_of("frames"), _posterior_seed(recipe, sample)]

    def elements(self, recipe: Recipe, sample: Sample) -> int:
        return math.prod(recipe.latent_shape(sample))

    def recorded(self, recipe: Recipe) -> dict[str, Any]:
        chosen = recipe.settings.model_dump(include={"latent_sampling", "vae_convolutions"})
        return {"latents_normalized": recipe.normalizes} | chosen

    def compute(self, batch: Sequence[PartInput], models: LoadedModels) -> Iterable[Tensor]:
        from fastvideo_core.models.latents import normalize
        from fastvideo_core.preprocess.parts.loaded_models import seeded_noise

        for each, latents, deviations in zip(batch, *models.vae.encode(stacked(batch, "frames")), strict=True):
            recipe = each.recipe
            if (seed := _posterior_seed(recipe, each.sample)) is not None:
                latents = latents + deviations * seeded_noise(latents.shape, seed)
            yield normalize(latents, recipe.geometry) if recipe.normalizes else latents


def _posterior_seed(recipe: Recipe, sample: Sample) -> int | None:
    is_sampled = recipe.settings.latent_sampling == "sample"
    return seed_of(recipe.settings.seed, sample.key_of("frames"), "posterior") if is_sampled else None


PART = _Latent()
