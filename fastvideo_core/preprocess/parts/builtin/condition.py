"""The normalised latents of the first frame followed by zeros, [C, t, h, w], which I2V is conditioned on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fastvideo_core.preprocess.parts.part import Part, PartInput, stacked

if TYPE_CHECKING:
    from torch import Tensor

    from fastvideo_core.inputs.samples.sample import Sample
    from fastvideo_core.preprocess.parts.loaded_models import LoadedModels
    from fastvideo_core.preprocess.parts.recipe import Recipe


class _Condition(Part):
    name, needs, encoder, cost = "condition", ("first_frame",), "vae", 4
    columns = ("first_frame_latent", "image_condition_latents")

    def sample_key(self, recipe: Recipe, sample: Sample, keys: Mapping[str, str]) -> list[Any]:
        return [sample.key_of("first_frame"), recipe.size_of(sample).frames]

    def elements(self, recipe: Recipe, sample: Sample) -> int:
        return math.prod(recipe.latent_shape(sample))

    def compute(self, batch: Sequence[PartInput], models: LoadedModels) -> Iterable[Tensor]:
        length = batch[0].recipe.size_of(batch[0].sample).frames
        return models.vae.encode_condition(stacked(batch, "first_frame"), length)


PART = _Condition()
