"""The flow-matching objective: add noise to a clip's latents, and compare the predicted velocity with the true one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from fastvideo_core.dataset.schemas import Row, task_of
from fastvideo_core.errors import RequestError
from fastvideo_core.models.audio import with_row_audio
from fastvideo_core.models.conditions import KEYFRAMES
from fastvideo_core.models.defaults import FORMAT_1, apply_shift
from fastvideo_core.models.encoders import normalized_latents
from fastvideo_core.models.keyframes import row_keyframes
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.loop import flow_loss, noisy_input_and_target
from fastvideo_core.training.objective import Example, Objective
from fastvideo_core.training.settings import TrainSettings


class FlowMatching(Objective):
    """The objective whose input is x_t = (1 - sigma) x0 + sigma noise, and whose target is noise - x0."""

    uses_masks = True

    def __init__(self, settings: TrainSettings, model: Model, recipe: Mapping[str, Any] | None = None) -> None:
        super().__init__(settings, model, recipe)
        self._shift = settings.flow_shift or FORMAT_1.training_shift or 1  # `resolve_run` sets the model's shift
        has_default_sampling = not settings.flow_shift and settings.timestep_sampling == "uniform"
        self._uses_family_sigmas = has_default_sampling and model.defaults.training_shift is None
        self._caption_dropout = settings.caption_dropout(model)
        self._first_frame_rate = settings.first_frame_rate_for(model, task_of(recipe or {}))
        self._has_videos = False
        self._has_keyframes = False
        self._quantiles = 0.0, 1.0  # the part of the noise-level distribution to draw from
        boundary = model.family.boundary(model) if settings.expert else None
        if boundary:  # an expert is trained only on its side of the boundary
            level = apply_shift(boundary, 1 / self._shift)  # the boundary before the shift
            is_uniform = settings.timestep_sampling == "uniform"
            boundary_quantile = level if is_uniform else NormalDist().cdf(math.log(level / (1 - level)))
            self._quantiles = (boundary_quantile, 1.0) if settings.expert == "high" else (0.0, boundary_quantile)

    @property
    def export_fields(self) -> dict[str, Any]:
        fields = {"first_frame_rate": self._first_frame_rate, "has_keyframes": self._has_keyframes}
        return {name: value for name, value in fields.items() if value}

    def check(self, row: Row, shapes: Sequence[Sequence[int]]) -> None:
        super().check(row, shapes)
        has_videos = any(shape[1] > 1 for shape in shapes)
        self._has_videos |= has_videos
        self._has_keyframes |= has_videos and KEYFRAMES.column_in(row) in row

    def check_all(self) -> None:
        """Turn first-frame conditioning off if every sample is a still, or refuse a flag that asks for it."""
        if self._has_videos:
            return
        if self.settings.first_frame_rate:
            raise RequestError(
                "--first-frame-rate needs videos, and every sample has one frame. Add videos, or leave it out."
            )
        self._first_frame_rate = 0.0

    def example(self, row: Row, random: torch.Generator, *, held_out: bool = False) -> Example:
        clean = normalized_latents(row, self.model.geometry)[:, : self.settings.num_latent_t]
        sigma = self._draw_sigma(self.model.geometry.tokens(clean.shape), random)
        captioned = bool(torch.rand((), generator=random) >= self._caption_dropout) or held_out
        noise = torch.randn(clean.shape, generator=random)
        noisy, target = noisy_input_and_target(clean, noise, sigma)
        keeps_first_frame = clean.shape[1] > 1 and torch.rand((), generator=random) < self._first_frame_rate
        clean_frames = clean if keeps_first_frame else None
        keyframes = row_keyframes(row, clean.shape[1], self.model.geometry, random)
        timesteps = 1000 * sigma[None]
        example = self.conditioned(
            row, noisy, timesteps, target, captioned=captioned, clean=clean_frames, keyframes=keyframes
        )
        video, audio_target = with_row_audio(example.video, row, self.model, random)
        return replace(example, video=video, audio_target=audio_target)

    def loss(self, velocity: Tensor, example: Example) -> Tensor:
        return flow_loss(velocity, example.target, example.given_frames, example.loss_mask, example.audio_target)

    def _draw_sigma(self, tokens: int, random: torch.Generator) -> Tensor:
        if self._uses_family_sigmas:
            return self.model.family.training_sigma(tokens, random)
        low, high = self._quantiles
        level = low + (high - low) * torch.rand((), generator=random)
        if self.settings.timestep_sampling == "logit_normal":
            level = torch.special.ndtri(level).sigmoid()
        return apply_shift(level, self._shift)
