"""The first frame's pixels, [1, 3, H, W] from -1 to 1. Validation rows of I2V hold them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from fastvideo_core.preprocess.parts.part import Part, PartInput, stacked

if TYPE_CHECKING:
    from torch import Tensor

    from fastvideo_core.inputs.samples.sample import Sample
    from fastvideo_core.preprocess.parts.loaded_models import LoadedModels
    from fastvideo_core.preprocess.parts.recipe import Recipe


class _Image(Part):
    name, needs, cost = "image", ("first_frame",), 1
    columns = ("pil_image",)

    def elements(self, recipe: Recipe, sample: Sample) -> int:
        return 3 * sample.clip.window.height * sample.clip.window.width if sample.clip else 0

    def compute(self, batch: Sequence[PartInput], models: LoadedModels) -> Iterable[Tensor]:
        from fastvideo_core.media.pixels import to_signed

        return to_signed(stacked(batch, "first_frame")[:, None])


PART = _Image()
