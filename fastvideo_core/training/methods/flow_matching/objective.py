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
from fastvideo_core.models.audio import split_audio, with_row_audio
from fastvideo_core.models.conditions import KEYFRAMES
from fastvideo_core.models.defaults import FORMAT_1, apply_shift
from fastvideo_core.models.denoiser import Conditions
from fastvideo_core.models.encoders import normalized_latents
from fastvideo_core.models.keyframes import row_keyframes
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.schedule import expert_levels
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
        self._quantiles = list(expert_levels(model, settings.expert, self._shift))  # of the levels that are drawn from
        if settings.timestep_sampling == "logit_normal":
            self._quantiles = list(map(_logit_normal_quantile, self._quantiles))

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
        keeps_first_frame = clean.shape[1] > 1 and torch.rand((), generator=random) < self._first_frame_rate
        conditions = self.conditions(row, clean.shape[1], captioned=captioned)
        conditions = conditions.with_appended(*row_keyframes(row, clean.shape[1], self.model.geometry, random))
        if keeps_first_frame:
            conditions = conditions.with_clean_frames(clean, self.model.geometry)
        return flow_example(row, self.model, clean, noise, sigma, conditions, random)

    def loss(self, velocity: Tensor, example: Example) -> Tensor:
        return example_loss(velocity, example)

    def _draw_sigma(self, tokens: int, random: torch.Generator) -> Tensor:
        if self._uses_family_sigmas:
            return self.model.family.training_sigma(tokens, random)
        low, high = self._quantiles
        level = low + (high - low) * torch.rand((), generator=random)
        if self.settings.timestep_sampling == "logit_normal":
            level = torch.special.ndtri(level).sigmoid()
        return apply_shift(level, self._shift)


def flow_example(
    row: Row,
    model: Model,
    clean: Tensor,
    noise: Tensor,
    sigma: Tensor | float,
    conditions: Conditions,
    random: torch.Generator,
) -> Example:
    """Mix a row's `clean` latents with `noise`, and any sound with noise from `random`. `compare` uses this too."""
    timesteps = torch.as_tensor(1000 * sigma).to(clean)[None]
    example = Example.of(row, model, torch.lerp(clean, noise, sigma), timesteps, noise - clean, conditions)
    video, audio_target = with_row_audio(example.video, row, model, random)
    return replace(example, video=video, audio_target=audio_target)


def example_loss(velocity: Tensor, example: Example) -> Tensor:
    return flow_loss(velocity, example.target, example.given_frames, example.loss_mask, example.audio_target)


def _logit_normal_quantile(level: float) -> float:
    return NormalDist().cdf(math.log(level / (1 - level))) if 0 < level < 1 else level


def flow_loss(
    velocity: Tensor, target: Tensor, given_frames: int, mask: Tensor | None = None, audio_target: Tensor | None = None
) -> Tensor:
    """Return the mean squared error of a velocity [C, t, h, w], without the first frames that the model was given.

    With a `mask` [t or 1, h, w], the mean is weighted by it. So a small subject counts as much as a whole picture.
    With an `audio_target`, the velocity is that of `join_audio`, and the audio's mean squared error is added.
    """
    velocity, audio = split_audio(velocity, target.shape)
    if audio is not None and audio_target is not None:
        return flow_loss(velocity, target, given_frames, mask) + (audio - audio_target.flatten()).square().mean()
    errors = (velocity - target)[:, given_frames:].square()
    if mask is None:
        return errors.mean()
    frames = target.shape[1]  # fewer than the mask's under --num-latent-t
    weights = mask[:frames].to(errors).expand(frames, -1, -1)[given_frames:]
    return (errors.mean(0) * weights).sum() / weights.sum().clamp(min=1e-6)
