"""Computing a part: the models that it may use, the inputs that it is given, and the check of its result."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.samples.sample import Sample
from fastvideo_core.models.devices import default_device
from fastvideo_core.models.encoders import ImageEncoder, TextEncoder, Vae
from fastvideo_core.models.racing import Racer
from fastvideo_core.preprocess.parts.recipe import Part, PartInput, Recipe
from fastvideo_core.sampling.loop import Teacher


class LoadedModels:
    """The `PartModels` of a worker."""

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
        precision = self._recipe.precision("vae")
        return self._model.family.vae(self._model, precision, self.device, self.racer, self._samples)

    @cached_property
    def teacher(self) -> Teacher:
        calls = self._samples * self._recipe.settings.rollout_steps
        geometry, framing = self._recipe.geometry, self._recipe.framing
        tokens = geometry.tokens(geometry.latent_shape(framing.frames, framing.height, framing.width))
        return Teacher(self._model, self._recipe.precision("rollout"), self.racer, calls, tokens=tokens)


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
