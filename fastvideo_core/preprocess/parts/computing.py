"""Calling a part: it is given what it needs and no more, and what it returns is checked."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.samples.sample import Sample
from fastvideo_core.preprocess.parts.loaded_models import LoadedModels
from fastvideo_core.preprocess.parts.part import Part, PartInput
from fastvideo_core.preprocess.parts.recipe import Recipe


def part_input(
    part: Part, recipe: Recipe, sample: Sample, frames: Tensor | None, tensor_of: Callable[[str], Tensor | None]
) -> PartInput:
    """`tensor_of` gives another part of this sample by its name, or None if the recipe has no such part."""
    own = {"caption": sample.caption, "frames": frames, "first_frame": None if frames is None else frames[0]}
    needed = {need: own[need] if need in own else tensor_of(need) for need in part.needs}
    # Copies for a user's part, since a change in place would reach the rows and the other parts.
    return PartInput(needed if part.encoder else copy.deepcopy(needed), sample, recipe)


@torch.no_grad()
def compute(part: Part, batch: Sequence[PartInput], models: LoadedModels) -> list[Tensor]:
    tensors = list(part.compute(batch, models))
    if len(tensors) != len(batch) or not all(isinstance(each, Tensor) and each.numel() for each in tensors):
        raise RequestError(f"The part '{part.name}' must return one tensor for each sample of its batch, none empty.")
    return [tensor.cpu() for tensor in tensors]
