"""Flow matching's examples and loss."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from fastvideo_core.dataset.schemas import Row
from fastvideo_core.errors import RequestError
from fastvideo_core.models.defaults import FORMAT_1, apply_shift
from fastvideo_core.models.encoders import normalized_latents
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.loop import flow_loss, noisy_input_and_target
from fastvideo_core.training.objective import Example, Objective
from fastvideo_core.training.settings import TrainSettings


class FlowMatching(Objective):
    """The objective whose input is x_t = (1 - sigma) x0 + sigma noise, and whose target is noise - x0."""

    def __init__(self, settings: TrainSettings, model: Model, recipe: Mapping[str, Any] | None = None) -> None:
        super().__init__(settings, model, recipe)
        self._shift = settings.flow_shift or FORMAT_1.training_shift or 1  # a run fills in its model's own
        is_open = not settings.flow_shift and settings.timestep_sampling == "uniform"
        self._has_own_levels = is_open and model.defaults.training_shift is None
        self._dropout = settings.caption_dropout(model)
        has_pictures = any(each.task == (recipe or {}).get("schema") for each in model.geometry.conditions.optional)
        self._keeping = float(has_pictures) if settings.first_frame_rate is None else settings.first_frame_rate
        self._has_videos = False
        self._quantiles = 0.0, 1.0
        if settings.expert and (boundary := model.family.boundary(model)):
            level = apply_shift(boundary, 1 / self._shift)
            uniform = settings.timestep_sampling == "uniform"
            edge = level if uniform else NormalDist().cdf(math.log(level / (1 - level)))
            self._quantiles = (edge, 1.0) if settings.expert == "high" else (0.0, edge)

    @property
    def export_fields(self) -> dict[str, Any]:
        return {"first_frame_rate": self._keeping} if self._keeping else {}

    def check(self, row: Row, shapes: Sequence[Sequence[int]]) -> None:
        super().check(row, shapes)
        self._has_videos |= any(shape[1] > 1 for shape in shapes)

    def check_all(self) -> None:
        """A still is never given its frame, so a run on stills alone teaches nothing about starting from a picture."""
        if self._has_videos:
            return
        if self.settings.first_frame_rate:
            raise RequestError(
                "--first-frame-rate needs videos, and every sample has one frame. Add videos, or leave it out."
            )
        self._keeping = 0.0

    def example(self, row: Row, random: torch.Generator, *, held_out: bool = False) -> Example:
        clean = normalized_latents(row, self.model.geometry)[:, : self.settings.num_latent_t]
        sigma = self._sigma(self.model.geometry.tokens(clean.shape), random)
        captioned = bool(torch.rand((), generator=random) >= self._dropout) or held_out
        noise = torch.randn(clean.shape, generator=random)
        noisy, target = noisy_input_and_target(clean, noise, sigma)
        keeps = clean.shape[1] > 1 and torch.rand((), generator=random) < self._keeping
        return self.conditioned(
            row, noisy, 1000 * sigma[None], target, captioned=captioned, clean=clean if keeps else None
        )

    def loss(self, velocity: Tensor, example: Example) -> Tensor:
        return flow_loss(velocity, example.target, example.given_frames)

    def _sigma(self, tokens: int, random: torch.Generator) -> Tensor:
        if self._has_own_levels:
            return self.model.family.training_sigma(tokens, random)
        low, high = self._quantiles
        level = low + (high - low) * torch.rand((), generator=random)
        if self.settings.timestep_sampling == "logit_normal":
            level = torch.special.ndtri(level).sigmoid()
        return apply_shift(level, self._shift)
