"""The normalised latents of the first and the last frame with zeros between them, [C, t, h, w], for FLF2V."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from fastvideo_core.preprocess.parts.part import Part, PartInput, stacked

if TYPE_CHECKING:
    from torch import Tensor

    from fastvideo_core.inputs.samples.sample import Sample
    from fastvideo_core.preprocess.parts.loaded_models import LoadedModels
    from fastvideo_core.preprocess.parts.recipe import Recipe


class _EndsCondition(Part):
    name, needs, encoder, cost = "ends_condition", ("frames",), "vae", 4
    columns = ("first_frame_latent",)

    def elements(self, recipe: Recipe, sample: Sample) -> int:
        return math.prod(recipe.latent_shape(sample))

    def compute(self, batch: Sequence[PartInput], models: LoadedModels) -> Iterable[Tensor]:
        frames = stacked(batch, "frames")
        return models.vae.encode_condition(frames[:, 0], frames.shape[1], frames[:, -1])


PART = _EndsCondition()
