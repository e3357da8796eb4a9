"""A caption's embedding, [L, D], without padding."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fastvideo_core.preprocess.parts.part import Part, PartInput

if TYPE_CHECKING:
    from torch import Tensor

    from fastvideo_core.inputs.samples.sample import Sample
    from fastvideo_core.preprocess.parts.loaded_models import LoadedModels
    from fastvideo_core.preprocess.parts.recipe import Recipe


class _Text(Part):
    name, needs, encoder, cost = "text", ("caption",), "text", 3
    columns = ("text_embedding",)

    def sample_key(self, recipe: Recipe, sample: Sample, keys: Mapping[str, str]) -> list[Any]:
        return [recipe.text_in_key(sample.caption)]

    def elements(self, recipe: Recipe, sample: Sample) -> int:
        geometry = recipe.geometry
        tokens = geometry.text_length if geometry.fills_text else len(sample.caption.encode()) // 3 + 2
        return min(geometry.text_length, tokens) * geometry.text_dim

    def compute(self, batch: Sequence[PartInput], models: LoadedModels) -> Iterable[Tensor]:
        return models.text_encoder.encode([each.recipe.cleaned(each["caption"]) for each in batch])


PART = _Text()
