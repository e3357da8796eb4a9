"""The image encoder's features of the first frame, [tokens, D]."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from fastvideo_core.preprocess.parts.part import Part, PartInput, stacked

if TYPE_CHECKING:
    from torch import Tensor

    from fastvideo_core.inputs.samples.sample import Sample
    from fastvideo_core.preprocess.parts.loaded_models import LoadedModels
    from fastvideo_core.preprocess.parts.recipe import Recipe


class _Clip(Part):
    name, needs, encoder, cost = "clip", ("first_frame",), "clip", 2
    columns = ("clip_feature",)

    def elements(self, recipe: Recipe, sample: Sample) -> int:
        return recipe.geometry.image_tokens * recipe.geometry.image_dim

    def compute(self, batch: Sequence[PartInput], models: LoadedModels) -> Iterable[Tensor]:
        return models.image_encoder.encode(stacked(batch, "first_frame"))


PART = _Clip()
