"""The seam through which a tensor gets into a row."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fastvideo_core.config.extensions import Extensions

if TYPE_CHECKING:
    from torch import Tensor

    from fastvideo_core.inputs.samples.sample import Sample
    from fastvideo_core.preprocess.parts.loaded_models import LoadedModels
    from fastvideo_core.preprocess.parts.recipe import Recipe

PIXEL_NEEDS = frozenset({"frames", "first_frame"})
SAMPLE_NEEDS = PIXEL_NEEDS | {"caption"}
NEGATIVE_TEXT = "negative_text"  # a need that the text part of the negative prompt meets


@dataclass(frozen=True)
class PartInput:
    """One sample, as a part is given it. It holds only what the part `needs`, so that the part's key covers it all."""

    needed: Mapping[str, Any]
    sample: Sample
    recipe: Recipe

    def __getitem__(self, need: str) -> Any:
        return self.needed[need]


def stacked(batch: Sequence[PartInput], need: str) -> Tensor:
    import torch

    return torch.stack([each[need] for each in batch])


class Part(ABC):
    """One tensor of each row: what it is computed from, and how.

    `needs` names its inputs: "caption"; "frames", uint8 [T, 3, H, W]; "first_frame", uint8 [3, H, W]; or other parts.
    Its content key covers them and `version`, so a stored tensor is reused until one of them changes.
    """

    name: str
    needs: tuple[str, ...]
    version: int = 1  # raise it when the same inputs give another tensor
    encoder: str | None = None  # which of the model's components computes it: text, vae, clip or rollout
    cost: int = 0  # a stored row counts as lost when its part of the highest cost is

    @abstractmethod
    def compute(self, batch: Sequence[PartInput], models: LoadedModels) -> Iterable[Tensor]:
        """Return one tensor for each sample of the batch, whose frames are all of one size."""

    @property
    def columns(self) -> tuple[str, ...]:
        """Where it is stored. A schema that has none of these gets the first as an extra column."""
        return (self.name,)

    @property
    def needs_pixels(self) -> bool:
        return not PIXEL_NEEDS.isdisjoint(self.needs)

    @property
    def counted_as(self) -> str:
        """Its name in a summary's `encoded` and `model_seconds`."""
        return self.encoder or self.name

    def shared_key(self, recipe: Recipe) -> list[Any]:
        """List the settings that decide its value, beside its encoder's weights and precision."""
        return []

    def sample_key(self, recipe: Recipe, sample: Sample, keys: Mapping[str, str]) -> list[Any]:
        """List what decides its value for this sample. `keys` are those of the parts before it."""
        return [sample.key_of(need) if need in SAMPLE_NEEDS else keys[need] for need in self.needs]

    def elements(self, recipe: Recipe, sample: Sample) -> int:
        """Estimate how many numbers it holds, for the size of shards and the disk space."""
        return 0

    def recorded(self, recipe: Recipe) -> dict[str, Any]:
        """Return what the manifest and the parquet files say of how it was made."""
        return {}

    def other_columns(self, recipe: Recipe) -> dict[str, Any]:
        """Return the values of further columns that go with it, and are the same in every row."""
        return {}


PARTS = Extensions("part", Part, "fastvideo_core.preprocess.parts.builtin")  # type: ignore[type-abstract]
